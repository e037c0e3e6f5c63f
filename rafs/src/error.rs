//! What can be wrong with an image's bytes.

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it is not a RAFS v6 bootstrap")]
    NotRafs,
    #[error("it uses {0}, which Lazuli does not read; convert the source image again")]
    Unsupported(String),
    #[error("{0} lies outside the file")]
    OutOfBounds(&'static str),
    #[error("{0}")]
    Malformed(String),
    #[error("inode {nid} {problem}")]
    BadInode { nid: u64, problem: &'static str },
    #[error("{what} exceeds the limit of {limit}")]
    TooLarge { what: &'static str, limit: u64 },
    #[error("there is not enough memory for it")]
    OutOfMemory,
    #[error("it does not decompress: {0}")]
    Decompress(String),
    #[error("it does not match its digest")]
    DigestMismatch,
    #[error("{path}: {problem}")]
    Path { path: String, problem: &'static str },
}

/// Fails with [`Error::TooLarge`] if `amount` exceeds `limit`.
pub fn check_limit(what: &'static str, amount: u64, limit: u64) -> Result<()> {
    if amount > limit {
        return Err(Error::TooLarge { what, limit });
    }
    Ok(())
}

/// Fails with [`Error::Malformed`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !($condition) {
            return Err($crate::Error::Malformed(format!($($message)+)));
        }
    };
}
pub(crate) use require;
