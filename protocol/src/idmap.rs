//! Ranges of user and group ids, as a user namespace maps them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The kernel takes no more ranges than this.
const MAX_RANGES: usize = 340;

/// `count` ids from `container` on, which the host sees from `host` on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Range {
    pub container: u32,
    pub host: u32,
    pub count: u32,
}

/// `CONTAINER:HOST:COUNT[,…]`, as in containerd's labels.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ranges(pub Vec<Range>);

impl FromStr for Ranges {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let range = |text: &str| {
            let numbers = text.split(':').map(|number| number.trim().parse().ok());
            let [container, host, count] =
                numbers.collect::<Option<Vec<u32>>>()?.try_into().ok()?;
            let fits = count > 0 && container.max(host).checked_add(count).is_some();
            fits.then_some(Range { container, host, count })
        };
        let ranges = text.split(',').map(range).collect::<Option<_>>().map(Self);
        match ranges.ok_or("write CONTAINER:HOST:COUNT, such as 0:100000:65536")? {
            ranges if ranges.0.len() > MAX_RANGES => Err("there may be at most 340 ranges"),
            ranges if ranges.on_host(0).is_none() => {
                Err("one range must begin at the container's 0")
            }
            ranges => Ok(ranges),
        }
    }
}

/// Writes the ranges as /proc/PID/uid_map takes them.
impl fmt::Display for Ranges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|Range { container, host, count }| {
            writeln!(f, "{container} {host} {count}")
        })
    }
}

impl Ranges {
    fn on_host(&self, id: u32) -> Option<u32> {
        self.0.iter().find_map(|range| {
            id.checked_sub(range.container).filter(|&n| n < range.count).map(|n| range.host + n)
        })
    }
}

/// The ranges of users and of groups.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdMap {
    pub uids: Ranges,
    pub gids: Ranges,
}

#[derive(Debug, Clone, Default, clap::Args)]
#[group(id = "idmap")]
pub struct Arguments {
    /// Shift the image's users into these ranges, such as 0:100000:65536 [default: as --gidmap]
    #[arg(long, value_name = "CONTAINER:HOST:COUNT[,…]")]
    pub uidmap: Option<Ranges>,
    /// The same for groups [default: as --uidmap]
    #[arg(long, value_name = "CONTAINER:HOST:COUNT[,…]")]
    pub gidmap: Option<Ranges>,
}

impl Arguments {
    /// Gives `None` if neither flag is set. One that is missing takes the other's ranges.
    pub fn idmap(&self) -> Option<IdMap> {
        let uids = self.uidmap.as_ref();
        let gids = self.gidmap.as_ref();
        Some(IdMap { uids: uids.or(gids)?.clone(), gids: gids.or(uids)?.clone() })
    }
}

impl IdMap {
    /// Maps an owner to the host's ids. An owner that no range covers becomes the container's root.
    pub fn on_host(&self, (uid, gid): (u32, u32)) -> (u32, u32) {
        let map = |ranges: &Ranges, id| ranges.on_host(id).or(ranges.on_host(0)).unwrap_or(id);
        (map(&self.uids, uid), map(&self.gids, gid))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_parse_and_shift() {
        let ranges: Ranges = "0:1000:1, 1:200000:100".parse().unwrap();
        assert_eq!(
            [0, 1, 100, 101].map(|id| ranges.on_host(id)),
            [Some(1000), Some(200000), Some(200099), None]
        );
        for text in ["", "0:1", "0:1:0", "0:1:2:3", "1:1:1", "0:4294967295:2", "0:-1:1"] {
            assert!(text.parse::<Ranges>().is_err(), "{text}");
        }
    }
}
