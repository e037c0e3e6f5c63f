//! Finds the programs that an image's command runs, also through shell scripts.

use std::collections::HashSet;

use lazuli_registry::oci::ImageConfiguration;

use super::look_up;
use crate::image::Image;

/// A larger script is no start-up script.
const MAX_SCRIPT_SIZE: u64 = 64 << 10;
const MAX_WORDS: usize = 4096;
const MAX_CONFIG_SIZE: usize = 1 << 20;
/// A longer word or folder is not looked up.
const MAX_PATH_LEN: usize = 512;
/// Real images have a dozen folders on their `PATH`.
const MAX_FOLDERS: usize = 64;

pub struct Entrypoint {
    /// The command line, with spaces between its arguments.
    pub command: Vec<u8>,
    /// The folders of its `PATH`.
    folders: Vec<String>,
}

impl Entrypoint {
    pub fn of(image: &Image) -> Option<Self> {
        // No real config is this large, and its tree would take many times as much.
        let config = Some(&image.config).filter(|config| config.len() <= MAX_CONFIG_SIZE)?;
        let config = serde_json::from_slice::<ImageConfiguration>(config).ok()?.config().clone()?;
        let arguments: Vec<_> =
            config.entrypoint().iter().chain(config.cmd()).flatten().cloned().collect();
        let path =
            config.env().iter().flatten().rev().find_map(|variable| variable.strip_prefix("PATH="));
        let folders = path.unwrap_or(lazuli_rafs::oci::DEFAULT_PATH).split(':');
        let folders = folders.filter(|folder| folder.len() <= MAX_PATH_LEN).take(MAX_FOLDERS);
        Some(Self {
            command: arguments.join(" ").into(),
            folders: folders.map(String::from).collect(),
        })
    }

    /// The executables that the words of `text` name, by nid.
    pub async fn programs(&self, image: &Image, text: &[u8]) -> Vec<u64> {
        let mut seen = HashSet::new();
        let words = Vec::from_iter(words(text).take(MAX_WORDS).filter(|word| seen.insert(*word)));
        let mut programs = Vec::new();
        for word in words.into_iter().filter(|word| word.len() <= MAX_PATH_LEN) {
            programs.extend(self.find(image, word).await);
        }
        programs
    }

    async fn find(&self, image: &Image, word: &[u8]) -> Option<u64> {
        let in_folder = |folder: &String| [folder.as_bytes(), b"/", word].concat();
        let paths = match word {
            [b'/', ..] => vec![word.to_vec()],
            _ => self.folders.iter().map(in_folder).collect(),
        };
        for path in paths {
            if let Some(file) = look_up(image, &path).await.filter(|file| file.mode & 0o111 != 0) {
                return Some(file.nid);
            }
        }
        None
    }
}

/// The text of a file, if it is a shell script. Of any other script, the line that names its interpreter.
pub async fn script(image: &Image, nid: u64) -> Option<Vec<u8>> {
    let is_small = image.bootstrap.inode(nid).ok()?.size <= MAX_SCRIPT_SIZE;
    let mut text = is_small.then(|| image.read(nid, 0..MAX_SCRIPT_SIZE))?.await.ok()?;
    let first_line = text.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
    if !words(first_line).any(|word| word.ends_with(b"sh")) {
        text.truncate(first_line.len() + 2);
    }
    Some(text.split_off(2))
}

/// Whatever could be a program's name or path, outside comment lines.
fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let lines =
        text.split(|&byte| byte == b'\n').filter(|line| !line.trim_ascii_start().starts_with(b"#"));
    let is_border = |byte: &u8| !byte.is_ascii_alphanumeric() && !b"/._-+".contains(byte);
    lines.flat_map(move |line| line.split(is_border)).filter(|word| !word.is_empty())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_script_falls_into_words_without_its_comments() {
        let script = b"/bin/sh\n  # find things\nd=$(dirname \"$0\"); exec /opt/a-1.2/run|g++";
        let words: Vec<_> = super::words(script).map(String::from_utf8_lossy).collect();
        assert_eq!(words, ["/bin/sh", "d", "dirname", "0", "exec", "/opt/a-1.2/run", "g++"]);
    }
}
