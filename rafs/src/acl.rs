//! POSIX access control lists, as the values of the two `system.posix_acl_` xattrs spell them.
//!
//! Linux checks a list when it is set, and trusts one that it reads from a filesystem.

const VERSION: [u8; 4] = 2u32.to_le_bytes();
const OWNER: u16 = 0x01;
const NAMED_USER: u16 = 0x02;
const OWNING_GROUP: u16 = 0x04;
const NAMED_GROUP: u16 = 0x08;
const MASK: u16 = 0x10;
const OTHERS: u16 = 0x20;
const NO_ID: [u8; 4] = [0xFF; 4];

/// Whether Linux would let a file be given this list. An empty one stands for none.
pub fn is_valid(value: &[u8]) -> bool {
    if value.is_empty() || value == VERSION {
        return true;
    }
    let Some((entries, [])) = value.strip_prefix(&VERSION).map(<[u8]>::as_chunks::<8>) else {
        return false;
    };
    let mut seen = 0;
    let mut previous = 0;
    for entry in entries {
        let tag = u16::from_le_bytes([entry[0], entry[1]]);
        let permissions = u16::from_le_bytes([entry[2], entry[3]]);
        // Tags ascend, and only those that name somebody may repeat.
        let is_in_place = match tag {
            NAMED_USER | NAMED_GROUP => tag >= previous && entry[4..] != NO_ID,
            OWNER | OWNING_GROUP | MASK | OTHERS => tag > previous,
            _ => false,
        };
        if !is_in_place || permissions > 0o7 {
            return false;
        }
        seen |= tag;
        previous = tag;
    }
    let mut required = OWNER | OWNING_GROUP | OTHERS;
    if seen & (NAMED_USER | NAMED_GROUP) != 0 {
        required |= MASK;
    }
    seen & required == required
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(tags: &[u16]) -> Vec<u8> {
        let entries = tags.iter().flat_map(|&tag| [tag as u8, 0, 6, 0, 9, 0, 0, 0]);
        VERSION.into_iter().chain(entries).collect()
    }

    #[test]
    fn a_list_is_whole_and_in_order() {
        let full = list(&[OWNER, NAMED_USER, NAMED_USER, OWNING_GROUP, NAMED_GROUP, MASK, OTHERS]);
        for valid in [&full, &list(&[OWNER, OWNING_GROUP, OTHERS]), &list(&[]), &Vec::new()] {
            assert!(is_valid(valid), "{valid:?}");
        }
        for tags in [
            &[OWNER, OWNING_GROUP][..],
            &[OWNER, OWNER, OWNING_GROUP, OTHERS],
            &[OWNING_GROUP, OWNER, OTHERS],
            &[OWNER, NAMED_USER, OWNING_GROUP, OTHERS],
            &[OWNER, OWNING_GROUP, OTHERS, 0x40],
        ] {
            assert!(!is_valid(&list(tags)), "{tags:?}");
        }
        // The version, the owner's permissions, and the first named user's id.
        for (bytes, value) in [(0..1, 1), (6..7, 8), (16..20, 0xFF)] {
            let mut damaged = full.clone();
            damaged[bytes].fill(value);
            assert!(!is_valid(&damaged), "{damaged:?}");
        }
        assert!(!is_valid(&full[..full.len() - 1]));
    }
}
