//! Passes output on while looking for a text in it.

use std::io::{ErrorKind, Read, Write};

/// Copies until either side closes, and calls `found` the first time that `text` has passed.
pub fn watch(mut from: impl Read, mut to: impl Write, text: &[u8], found: impl FnOnce()) {
    let mut found = Some(found);
    let mut buffer = vec![0; 64 << 10];
    let mut recent = Vec::new();
    loop {
        let chunk = match from.read(&mut buffer) {
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Ok(0) | Err(_) => return,
            Ok(length) => &buffer[..length],
        };
        // Closing our end passes a closed pipe on to the container.
        if to.write_all(chunk).and_then(|()| to.flush()).is_err() {
            return;
        }
        recent.extend_from_slice(chunk);
        if let Some(found) = found.take_if(|_| memchr::memmem::find(&recent, text).is_some()) {
            found();
        }
        recent.drain(..recent.len().saturating_sub(text.len()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_found_however_reads_split_it() {
        let output = b"not yet\nserver ready\nmore\n";
        for split in 0..output.len() {
            for (text, expected) in [("ready", true), ("yet server", false)] {
                let mut copy = Vec::new();
                let mut found = false;
                let reads = output[..split].chain(&output[split..]);
                watch(reads, &mut copy, text.as_bytes(), || found = true);
                assert_eq!((&copy[..], found), (&output[..], expected));
            }
        }
    }
}
