//! Chooses the extended attributes that an image keeps, and encodes them for an inode.

use std::collections::BTreeMap;

use lazuli_rafs::layout::{XATTR_HEADER_SIZE, XATTR_PREFIXES, XattrEntry};
use rustix::fs::FileType;
use zerocopy::IntoBytes;

use crate::error::Fault;
use crate::limits;

/// Sorts by name, and keeps the last of two values for one name.
pub fn encode<'a>(
    xattrs: impl Iterator<Item = (&'a [u8], &'a [u8])>,
    file_type: FileType,
) -> Result<Box<[u8]>, Fault> {
    let mut encoded = Vec::new();
    for (name, value) in xattrs.collect::<BTreeMap<_, _>>() {
        let Some((prefix, suffix)) = split_prefix(name).filter(|_| is_kept(name, file_type)) else {
            continue;
        };
        limits::NAME_BYTES.check(name.len() as u64)?;
        limits::XATTR_VALUE_BYTES.check(value.len() as u64)?;
        if name.contains(&0) {
            return Err(Fault::Field("name of an xattr"));
        }
        if name.starts_with(b"system.") && !lazuli_rafs::acl::is_valid(value) {
            return Err(Fault::Field("access control list"));
        }
        let value_size = (value.len() as u16).into();
        let entry = XattrEntry { name_len: suffix.len() as u8, prefix, value_size };
        encoded.resize(encoded.len().max(XATTR_HEADER_SIZE), 0);
        encoded.extend([entry.as_bytes(), suffix, value].concat());
        encoded.resize(encoded.len().next_multiple_of(4), 0);
    }
    limits::XATTR_BYTES.check(encoded.len() as u64)?;
    Ok(encoded.into())
}

/// An inode's `xattr_count` for what [`encode`] returned.
pub fn inode_count(encoded: &[u8]) -> u16 {
    encoded.len().checked_sub(XATTR_HEADER_SIZE).map_or(0, |entries| (entries / 4 + 1) as u16)
}

/// A namespace needs a name after it; an ACL's name is whole.
fn split_prefix(name: &[u8]) -> Option<(u8, &[u8])> {
    XATTR_PREFIXES.iter().find_map(|&(index, prefix)| {
        let suffix = name.strip_prefix(prefix)?;
        (prefix.ends_with(b".") != suffix.is_empty()).then_some((index, suffix))
    })
}

fn is_kept(name: &[u8], file_type: FileType) -> bool {
    if name.starts_with(b"user.") {
        // Linux has these on no other kind of file.
        return matches!(file_type, FileType::RegularFile | FileType::Directory);
    }
    // The first would steer the overlay above the image; the second is the build host's policy.
    !name.starts_with(b"trusted.overlay.") && name != b"security.selinux"
}
