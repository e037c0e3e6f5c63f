//! A file's extended attributes, as one block of ext4.

use std::io;

use lazuli_builder::walk::HostFile;
// EROFS took its numbers for the namespaces from ext4.
use lazuli_rafs::layout::XATTR_PREFIXES;
use zerocopy::IntoBytes;

use super::format::{BLOCK_SIZE, XattrEntry};

/// The magic number, one reference and one block.
const HEADER: [u32; 8] = [0xEA02_0000, 1, 1, 0, 0, 0, 0, 0];

/// `None` if there are none. The host's SELinux label is left out.
pub fn block(file: &HostFile) -> io::Result<Option<Vec<u8>>> {
    let all = file.xattrs()?;
    let mut xattrs = Vec::new();
    for (name, value) in all.iter().filter(|(name, _)| name != b"security.selinux") {
        let split = |&(prefix, text): &(u8, &[u8])| Some((prefix, name.strip_prefix(text)?));
        let Some((prefix, suffix)) = XATTR_PREFIXES.iter().find_map(split) else { continue };
        let value = if name.starts_with(b"system.") { compact_acl(value) } else { value.clone() };
        xattrs.push((prefix, suffix.len(), suffix, value));
    }
    // The kernel searches them in this order.
    xattrs.sort();

    let mut entries = HEADER.map(u32::to_le_bytes).concat();
    let mut values = Vec::new();
    for (prefix, name_len, name, value) in &xattrs {
        let padded = [&value[..], &[0; 3][..value.len().wrapping_neg() % 4]].concat();
        values.splice(..0, padded.iter().copied());
        let of_name = name.iter().fold(0, |hash: u32, &byte| hash.rotate_left(5) ^ u32::from(byte));
        let words = padded.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word));
        let entry = XattrEntry {
            name_len: *name_len as u8,
            prefix: *prefix,
            value_offset: (BLOCK_SIZE.saturating_sub(values.len()) as u16).into(),
            value_inode: 0.into(),
            value_len: (value.len() as u32).into(),
            hash: words.fold(of_name, |hash, word| hash.rotate_left(16) ^ word).into(),
        };
        entries.extend([entry.as_bytes(), name].concat());
        entries.resize(entries.len().next_multiple_of(4), 0);
    }
    // A word of zeros ends the entries.
    if entries.len() + 4 + values.len() > BLOCK_SIZE {
        return Err(io::Error::other("its extended attributes take more than 4 KiB"));
    }
    entries.resize(BLOCK_SIZE - values.len(), 0);
    Ok((!xattrs.is_empty()).then(|| [entries, values].concat()))
}

/// ext4 has version 1, in which only entries for a named user or group have an id.
fn compact_acl(acl: &[u8]) -> Vec<u8> {
    let entries = acl.get(4..).unwrap_or_default().as_chunks::<8>().0.iter();
    let compact = entries.flat_map(|entry| &entry[..if matches!(entry[0], 2 | 8) { 8 } else { 4 }]);
    1u32.to_le_bytes().iter().chain(compact).copied().collect()
}
