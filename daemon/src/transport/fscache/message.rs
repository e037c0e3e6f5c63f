//! The kernel's requests on /dev/cachefiles, as in linux/cachefiles.h.

use std::ops::Range;

use zerocopy::FromBytes;

/// The kernel sends no larger message.
pub const MAX_SIZE: usize = 1024;

/// A request, its id, and the id of the object that it is about.
#[derive(Debug, PartialEq, Eq)]
pub struct Message<'a> {
    pub id: u32,
    pub object: u32,
    pub request: Request<'a>,
}

/// What the kernel wants of an object.
#[derive(Debug, PartialEq, Eq)]
pub enum Request<'a> {
    Open { volume: &'a [u8], key: &'a [u8], descriptor: u32 },
    Close,
    Read(Range<u64>),
}

/// Gives `None` for a message that is cut short or of an unknown kind.
pub fn parse(bytes: &[u8]) -> Option<Message<'_>> {
    let ([id, opcode, _len, object], body) = <[u32; 4]>::read_from_prefix(bytes).ok()?;
    let request = match opcode {
        0 => {
            let ([volume_size, key_size, descriptor, _flags], keys) =
                <[u32; 4]>::read_from_prefix(body).ok()?;
            let (volume, key) = keys.split_at_checked(volume_size as usize)?;
            let volume = volume.strip_suffix(b"\0")?;
            let key = key.get(..key_size as usize)?;
            Request::Open { volume, key, descriptor }
        }
        1 => Request::Close,
        2 => {
            let ([offset, len], _) = <[u64; 2]>::read_from_prefix(body).ok()?;
            Request::Read(offset..offset.checked_add(len)?)
        }
        _ => return None,
    };
    Some(Message { id, object, request })
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    #[test]
    fn whole_messages_parse_and_cut_ones_do_not() {
        let open = [[7u32, 0, 43, 9, 8, 3, 5, 0].as_bytes(), b"erofs,d\0key"].concat();
        let read = [[7u32, 2, 32, 9].as_bytes(), [1u64 << 33, 4096].as_bytes()].concat();
        for (bytes, request) in [
            (&open[..], Request::Open { volume: b"erofs,d", key: b"key", descriptor: 5 }),
            ([7u32, 1, 16, 9].as_bytes(), Request::Close),
            (&read, Request::Read(1 << 33..(1 << 33) + 4096)),
        ] {
            assert_eq!(parse(bytes), Some(Message { id: 7, object: 9, request }));
            assert!((0..bytes.len()).all(|len| parse(&bytes[..len]).is_none()));
        }
    }
}
