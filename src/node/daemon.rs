//! The commands for the daemon itself: daemon and upgrade.

use std::path::{Path, PathBuf};

use anyhow::Result;
use lazuli_client::Client;
use lazuli_daemon::Role;
use lazuli_daemon::config::{Config, DEFAULT_PATH, Format, Level, Log};
use lazuli_engine::cache::{Limit, default_folder};

#[derive(clap::Args)]
pub struct Daemon {
    /// The configuration, which flags override [default: /etc/lazuli/config.toml, if there is one]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print the configuration as it is understood, and exit
    #[arg(long)]
    check: bool,
    /// Serve containerd's snapshots API on this socket
    #[arg(long, value_name = "SOCKET")]
    snapshotter: Option<PathBuf>,
    /// The cache folder
    #[arg(long, value_name = "DIR", env = "LAZULI_CACHE")]
    cache: Option<PathBuf>,
    /// The cache's size, such as 50GB, or its share of the disk [default: 30%]
    #[arg(long, value_name = "SIZE", env = "LAZULI_CACHE_LIMIT")]
    cache_limit: Option<Limit>,
    /// How much to log [default: info]
    #[arg(long, value_name = "LEVEL", env = "LAZULI_LOG", ignore_case = true)]
    log: Option<Level>,
    /// [default: text]
    #[arg(long, value_name = "FORMAT", env = "LAZULI_LOG_FORMAT")]
    log_format: Option<Format>,
    /// Keep the kernel's descriptors in systemd's store, which the unit must allow
    #[arg(long)]
    fd_store: bool,
    /// Says whether this binary can take over. Released daemons ask by this flag's name.
    #[arg(long = "rehearse", hide = true)]
    check_upgrade: bool,
    /// Other commands start the daemon with this flag.
    #[arg(long, hide = true)]
    on_demand: bool,
    /// The keeper starts the daemon with this flag.
    #[arg(long, hide = true)]
    resume: bool,
    /// The daemon starts its keeper with this flag.
    #[arg(long, hide = true)]
    keeper: bool,
}

impl Daemon {
    pub fn run(self) -> Result<()> {
        let role = match self {
            Self { on_demand: true, .. } => Role::OnDemand,
            Self { resume: true, .. } => Role::Resumed,
            Self { keeper: true, .. } => Role::Keeper,
            Self { check_upgrade: true, .. } => Role::UpgradeCheck,
            Self { fd_store, .. } => Role::Foreground { fd_store },
        };
        // A daemon that a command starts for some cache must not take the node's sockets.
        let usual = Some(Path::new(DEFAULT_PATH))
            .filter(|path| matches!(role, Role::Foreground { .. }) && path.exists());
        let mut config =
            self.config.as_deref().or(usual).map(Config::read).transpose()?.unwrap_or_default();
        let socket = self.snapshotter.map(std::path::absolute).transpose()?;
        config.snapshotter.socket = socket.or(config.snapshotter.socket);
        config.cache.limit = self.cache_limit.unwrap_or(config.cache.limit);
        config.log.level = self.log.unwrap_or(config.log.level);
        config.log.format = self.log_format.unwrap_or(config.log.format);
        let folder = self.cache.or(config.cache.folder).unwrap_or_else(default_folder);
        config.cache.folder = Some(folder.clone());
        if self.check {
            return crate::args::ReportArgs { json: true }.print(&config, |_| Ok(()));
        }
        Ok(lazuli_daemon::serve(&folder, role, config, start_logging)?)
    }
}

#[derive(clap::Args)]
pub struct Upgrade {
    /// The binary that takes over [default: this one]
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// The cache folder [default: that of /etc/lazuli/config.toml, or else the usual one]
    #[arg(long, value_name = "DIR", env = "LAZULI_CACHE")]
    cache: Option<PathBuf>,
}

impl Upgrade {
    pub fn run(self) -> Result<()> {
        let binary = std::path::absolute(self.binary.map_or_else(std::env::current_exe, Ok)?)?;
        let configured = || Config::read(DEFAULT_PATH.as_ref()).ok()?.cache.folder;
        let folder = self.cache.or_else(configured).unwrap_or_else(default_folder);
        match Client::upgrade(&folder, &binary)? {
            Some(pid) => println!("daemon {pid} now runs {}", binary.display()),
            None => println!("no daemon serves {}, so there is none to upgrade", folder.display()),
        }
        Ok(())
    }
}

fn start_logging(log: Log) {
    let level = match log.level {
        Level::Error => tracing::Level::ERROR,
        Level::Warn => tracing::Level::WARN,
        Level::Info => tracing::Level::INFO,
        Level::Debug => tracing::Level::DEBUG,
    };
    let logger = tracing_subscriber::fmt().with_max_level(level).with_target(false);
    let logger = logger.with_writer(std::io::stderr).log_internal_errors(false);
    match log.format {
        Format::Text => logger.init(),
        Format::Json => logger.json().flatten_event(true).init(),
    }
}
