//! The cache's size limit, as people write it.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// How large the cache may grow.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Limit {
    Bytes(u64),
    /// Of the cache's file system.
    Percent(u8),
}

impl Default for Limit {
    fn default() -> Self {
        Self::Percent(30)
    }
}

impl FromStr for Limit {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let limit = match text.trim().strip_suffix('%') {
            Some(share) => {
                share.trim().parse().ok().filter(|n| (1..=100).contains(n)).map(Self::Percent)
            }
            None => parse_size::parse_size(text.trim())
                .ok()
                .filter(|&n| n >= 1_000_000)
                .map(Self::Bytes),
        };
        limit.ok_or("write a size of 1MB or more, such as 50GB or 20GiB, or a share such as 30%")
    }
}

impl TryFrom<String> for Limit {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Limit> for String {
    fn from(limit: Limit) -> Self {
        match limit {
            Limit::Bytes(bytes) => bytes.to_string(),
            Limit::Percent(share) => format!("{share}%"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Limit;

    #[test]
    fn limits_parse_as_people_write_them() {
        for (text, limit) in [
            ("50GB", Limit::Bytes(50_000_000_000)),
            (" 1.5 GiB", Limit::Bytes(3 << 29)),
            ("20Gi", Limit::Bytes(20 << 30)),
            ("30 %", Limit::Percent(30)),
        ] {
            assert_eq!(text.parse(), Ok(limit));
            assert_eq!(String::from(limit).parse(), Ok(limit));
        }
        for text in ["", "50", "0%", "101%", "-1GB", "lots"] {
            assert!(text.parse::<Limit>().is_err(), "{text}");
        }
    }
}
