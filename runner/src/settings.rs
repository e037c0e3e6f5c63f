//! What a user may choose about a container.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

/// Overrides of the image's configuration. The default overrides nothing.
#[derive(Clone, Default, clap::Args)]
pub struct Settings {
    /// Replace the image's entrypoint and drop its command; an empty one clears it
    #[arg(long, value_name = "PROGRAM")]
    pub entrypoint: Option<String>,
    /// Set a variable, or pass on one of yours
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
    pub env: Vec<String>,
    /// Bind a file or folder of the host
    #[arg(short, long = "volume", value_name = "SRC:DST[:ro]")]
    pub volumes: Vec<Volume>,
    /// Add a CDI device, such as nvidia.com/gpu=all, or a path in /dev
    #[arg(long = "device", value_name = "DEVICE")]
    pub devices: Vec<String>,
    /// Look for CDI files here; later folders win [default: /etc/cdi, /var/run/cdi]
    #[arg(long = "cdi-dir", value_name = "DIR")]
    pub cdi_dirs: Vec<PathBuf>,
    /// Run as this user, by name or number
    #[arg(short, long, value_name = "USER[:GROUP]")]
    pub user: Option<String>,
    /// Start in this folder of the container
    #[arg(short, long, value_name = "DIR")]
    pub workdir: Option<String>,
    /// Give the container a terminal
    #[arg(short, long)]
    pub tty: bool,
    #[command(flatten)]
    pub ids: lazuli_protocol::idmap::Arguments,
    /// Replace the image's command
    #[arg(last = true, value_name = "CMD")]
    pub command: Vec<String>,
}

/// Leaves out the environment, which often holds credentials.
impl std::fmt::Debug for Settings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Settings").field("command", &self.command).finish_non_exhaustive()
    }
}

/// When to stop a container that has not exited: at the first condition that is met.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Until {
    /// Stop once a line of output contains this text
    #[arg(long = "until-line", value_name = "TEXT")]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub line: Option<String>,
    /// Stop once this TCP port accepts connections on loopback
    #[arg(long = "until-port", value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    pub port: Option<u16>,
    /// Stop after this many seconds
    #[arg(long = "until-time", value_name = "SECONDS", value_parser = seconds)]
    pub time: Option<Duration>,
}

/// A file or folder of the host that the container sees.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    pub source: PathBuf,
    pub destination: PathBuf,
    pub read_only: bool,
}

impl FromStr for Volume {
    type Err = &'static str;

    /// The destination begins at the last `:/`, so that either path may hold colons.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (paths, read_only) = match text.rsplit_once(':') {
            Some((paths, "ro")) => (paths, true),
            Some((paths, "rw")) => (paths, false),
            Some((_, last)) if last.contains('/') => (text, false),
            _ => return Err("write SRC:DST or SRC:DST:ro, where DST is an absolute path"),
        };
        match paths.rsplit_once(":/") {
            Some((source, inside)) if !source.is_empty() && !inside.is_empty() => Ok(Self {
                source: source.into(),
                destination: format!("/{inside}").into(),
                read_only,
            }),
            _ => Err("SRC must not be empty, and DST must be an absolute path below /"),
        }
    }
}

fn variable(text: &str) -> Result<String, &'static str> {
    if text.is_empty() || text.starts_with('=') {
        return Err("the variable has no name");
    }
    Ok(text.to_owned())
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let number = text.strip_suffix('s').unwrap_or(text).parse().ok();
    number
        .and_then(|number| Duration::try_from_secs_f64(number).ok())
        .ok_or("write a number of seconds, such as 30 or 2.5")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn volumes_parse() {
        for (text, source, destination, read_only) in [
            ("/a:/b", "/a", "/b", false),
            ("a,b:c:/d:ro", "a,b:c", "/d", true),
            (".:/b:c/d:rw", ".", "/b:c/d", false),
        ] {
            let expected =
                Volume { source: source.into(), destination: destination.into(), read_only };
            assert_eq!(text.parse(), Ok(expected));
        }
        for text in ["", "/a", "/a:b", "/a:b/c", ":/b", "/a:/", "/a:/b:RO", "/a:ro"] {
            assert!(text.parse::<Volume>().is_err(), "{text}");
        }
    }
}
