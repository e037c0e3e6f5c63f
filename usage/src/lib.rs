//! Guesses from a file's path which other files it is used with.
//!
//! The builder and the engine must agree on this, and it is no part of the format: a wrong guess
//! costs only time.

/// A class of files. The builder lays out a layer's small files class by class, in this order, and
/// the engine fetches a missed file's neighbours of the same class.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Usage {
    /// Settings and whatever fits no other class.
    Data,
    /// Shared libraries and native modules.
    Library,
    /// What an interpreter loads: bytecode, and scripts of languages that keep none.
    Module,
    /// Executables, of which a start runs few.
    Program,
    /// Python sources, which are read only where their bytecode is missing.
    Source,
    /// Documentation, headers, tests, translations and package managers' records.
    Cold,
}

const COLD_FOLDERS: &[&str] = &[
    "doc", "docs", "man", "info", "include", "test", "tests", "examples", "locale", "i18n", "dpkg",
    "licenses",
];
const COLD_EXTENSIONS: &[&str] = &[
    "h", "hh", "hpp", "cuh", "c", "cc", "cpp", "cu", "a", "o", "bc", "pyi", "pyx", "pxd", "map",
    "md", "rst", "pod", "mo", "cmake", "debug",
];
const MODULE_EXTENSIONS: &[&str] = &[
    "pyc", "js", "cjs", "mjs", "json", "class", "jar", "rb", "pm", "php", "lua", "beam", "dll",
    "wasm",
];

impl Usage {
    pub const ALL: [Self; 6] =
        [Self::Data, Self::Library, Self::Module, Self::Program, Self::Source, Self::Cold];

    /// `path` is the regular file's path in the image, with or without a leading slash.
    pub fn of(path: &[u8], mode: u32) -> Self {
        let among =
            |words: &[&str], word: &[u8]| words.iter().any(|known| known.as_bytes() == word);
        let mut components = path.rsplit(|&byte| byte == b'/');
        let name = components.next().unwrap_or_default();
        let mut suffixes = name.split(|&byte| byte == b'.').skip(1);
        let extension = suffixes.clone().last().unwrap_or_default();

        if suffixes.any(|suffix| suffix == b"so") && extension != b"conf" && extension != b"cache" {
            Self::Library
        } else if among(COLD_EXTENSIONS, extension)
            || name.ends_with(b".d.ts")
            || components.any(|folder| among(COLD_FOLDERS, folder))
        {
            Self::Cold
        } else if among(MODULE_EXTENSIONS, extension) {
            Self::Module
        } else if extension == b"node" {
            Self::Library
        } else if extension == b"py" {
            Self::Source
        } else if mode & 0o111 != 0 {
            Self::Program
        } else {
            Self::Data
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Usage;

    #[test]
    fn files_fall_into_their_classes() {
        for (path, mode, usage) in [
            ("/usr/lib/libc.so.6", 0o755, Usage::Library),
            ("etc/ld.so.cache", 0o644, Usage::Data),
            ("app/__pycache__/a.cpython-311.pyc", 0o644, Usage::Module),
            ("app/tests/__pycache__/a.cpython-311.pyc", 0o644, Usage::Cold),
            ("app/a.py", 0o755, Usage::Source),
            ("bin/test", 0o755, Usage::Program),
            ("so", 0o644, Usage::Data),
            ("", 0, Usage::Data),
        ] {
            assert_eq!(Usage::of(path.as_bytes(), mode), usage, "{path}");
        }
    }
}
