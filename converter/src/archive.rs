//! Writes a converted image's tree as a tar archive.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::{self, Write};

use lazuli_image::Content;
use lazuli_rafs::{Inode, Kind};
use tar::{EntryType, Header};

use crate::Error;

const BLOCK: u64 = 512;

/// Returns the paths of the sockets, which no tar can hold.
pub fn write(content: &Content, out: &mut impl Write) -> Result<Vec<String>, Error> {
    let mut reader = content.reader();
    let mut first_paths = HashMap::new();
    let mut sockets = Vec::new();
    let mut visit = |path: &[u8], inode: &Inode| {
        let shown = || String::from_utf8_lossy(path).into_owned();
        if inode.kind == Kind::Socket {
            sockets.push(shown());
            return Ok(());
        }
        if path.rsplit(|&byte| byte == b'/').next().is_some_and(|name| name.starts_with(b".wh.")) {
            return Err(Error::Whiteout(shown()));
        }
        let name = if path == b"/" { b"." } else { &path[1..] };
        if inode.kind != Kind::Directory && inode.nlink > 1 {
            match first_paths.entry(inode.nid) {
                Entry::Vacant(slot) => drop(slot.insert(name.to_vec())),
                Entry::Occupied(first) => {
                    return out
                        .write_all(&headers(name, inode, Some(first.get()))?)
                        .map_err(Error::Pack);
                }
            }
        }
        out.write_all(&headers(name, inode, None)?).map_err(Error::Pack)?;
        if inode.kind == Kind::File {
            let chunks =
                inode.chunk_indexes()?.iter().filter_map(|index| content.tree.chunk(index));
            for (blob, chunk) in chunks {
                reader.read(blob, chunk, |data| out.write_all(data))?.map_err(Error::Pack)?;
            }
            pad(out, inode.size).map_err(Error::Pack)?;
        }
        Ok(())
    };
    visit(b"/", &content.tree.bootstrap.root()?)?;
    content.tree.bootstrap.walk(visit)?;
    out.write_all(&[0; 2 * BLOCK as usize]).map_err(Error::Pack)?;
    Ok(sockets)
}

fn pad(out: &mut impl Write, size: u64) -> io::Result<()> {
    out.write_all(&[0; BLOCK as usize][..(size.wrapping_neg() % BLOCK) as usize])
}

/// The entry's header, after a PAX header for all that does not fit in that.
fn headers(name: &[u8], inode: &Inode, hard_link: Option<&Vec<u8>>) -> Result<Vec<u8>, Error> {
    let (entry_type, link) = match (hard_link, inode.kind) {
        (Some(target), _) => (EntryType::Link, &target[..]),
        (_, Kind::Symlink) => (EntryType::Symlink, inode.symlink_target()?),
        (_, Kind::Directory) => (EntryType::Directory, &[][..]),
        (_, Kind::CharDevice) => (EntryType::Char, &[][..]),
        (_, Kind::BlockDevice) => (EntryType::Block, &[][..]),
        (_, Kind::Fifo) => (EntryType::Fifo, &[][..]),
        (_, Kind::File | Kind::Socket) => (EntryType::Regular, &[][..]),
    };
    let mut header = Header::new_ustar();
    let mut records = Vec::new();
    let fields = header.as_old_mut();
    for (key, text, field) in
        [("path", name, &mut fields.name), ("linkpath", link, &mut fields.linkname)]
    {
        match field.get_mut(..text.len()) {
            Some(room) => room.copy_from_slice(text),
            None => add_record(&mut records, key.as_bytes(), text),
        }
    }
    if inode.mtime_nanos != 0 || inode.mtime < 0 {
        let nanos = i128::from(inode.mtime) * 1_000_000_000 + i128::from(inode.mtime_nanos);
        let sign = if nanos < 0 { "-" } else { "" };
        let nanos = nanos.abs();
        let time = format!("{sign}{}.{:09}", nanos / 1_000_000_000, nanos % 1_000_000_000);
        add_record(&mut records, b"mtime", time.as_bytes());
    }
    for xattr in inode.xattrs()? {
        add_record(&mut records, &[b"SCHILY.xattr.", &xattr.name()[..]].concat(), xattr.value);
    }
    header.set_entry_type(entry_type);
    header.set_size(if entry_type.is_file() { inode.size } else { 0 });
    header.set_mode(inode.mode & 0o7777);
    header.set_uid(inode.uid.into());
    header.set_gid(inode.gid.into());
    header.set_mtime(inode.mtime.max(0).cast_unsigned());
    let device = inode.rdev();
    header.set_device_major(device >> 8 & 0xFFF).map_err(Error::Pack)?;
    header.set_device_minor(device & 0xFF | device >> 12 & !0xFF).map_err(Error::Pack)?;
    header.set_cksum();

    let mut bytes = Vec::new();
    if !records.is_empty() {
        let mut pax = Header::new_ustar();
        pax.set_entry_type(EntryType::XHeader);
        pax.set_size(records.len() as u64);
        pax.set_cksum();
        bytes = [pax.as_bytes(), &records[..]].concat();
        pad(&mut bytes, records.len() as u64).map_err(Error::Pack)?;
    }
    bytes.extend(header.as_bytes());
    Ok(bytes)
}

fn add_record(records: &mut Vec<u8>, key: &[u8], value: &[u8]) {
    let rest = key.len() + value.len() + " =\n".len();
    // The length counts its own digits.
    let length = rest + (rest + rest.to_string().len()).to_string().len();
    records.extend([length.to_string().as_bytes(), b" ", key, b"=", value, b"\n"].concat());
}
