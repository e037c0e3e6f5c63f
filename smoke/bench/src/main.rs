//! The benchmarks. Peers come from PATH, and are left out if absent.

mod catalog;
mod companion;
mod convert;
mod fleet;
mod guest;
mod node;
mod paths;
mod process;
mod reads;
mod report;
mod rig;
mod start;
mod subject;
mod vm;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, Parser, Subcommand};

use crate::catalog::{Case, Contender, Network};
use crate::rig::Rig;

#[derive(Parser)]
#[command(about)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// The binary to measure [default: the one beside this program]
    #[arg(long, global = true, value_name = "FILE")]
    lazuli: Option<PathBuf>,
    /// Where the table, the JSON and the plot go
    #[arg(long, global = true, value_name = "DIR", default_value = "target/bench")]
    out: PathBuf,
}

#[derive(Subcommand)]
enum Command {
    /// Times starts from an empty cache to the line `ready`
    Start(Plan),
    /// Only builds, converts and optimizes the images that `start` would need
    Prepare(Plan),
    /// Times conversion from registry to registry
    Convert {
        #[arg(long, value_delimiter = ',', default_value = "python,cuda")]
        images: Vec<String>,
        /// [default: lazuli, nydus2, nydus3]
        #[arg(long, value_delimiter = ',')]
        contenders: Vec<Contender>,
        #[command(flatten)]
        rounds: Rounds,
    },
    /// Measures disks for microVMs
    Vm {
        #[arg(long, value_delimiter = ',', default_value = "scratch,server,guest,python,cuda")]
        parts: Vec<vm::Part>,
        #[command(flatten)]
        rounds: Rounds,
    },
    /// Measures the snapshotter under containerd: a start, ID ranges and density
    Node(node::Plan),
    /// Measures starts beside other images, twenty starts at once, and a million files
    Fleet(fleet::Plan),
    /// Measures the transports in a guest with fscache
    Guest(guest::Plan),
    /// Times cached reads, the reader library, each command and the snapshotter's calls
    Paths(paths::Plan),
    /// Starts the python image lazily, and with a full pull
    Demo,
}

#[derive(Args)]
struct Plan {
    /// [default: all]
    #[arg(long, value_delimiter = ',')]
    images: Vec<Case>,
    /// [default: those that tell something about the image]
    #[arg(long, value_delimiter = ',')]
    contenders: Vec<Contender>,
    #[arg(long, value_delimiter = ',', default_value = "reference")]
    links: Vec<Network>,
    /// Make these contenders' images anew; `lazuli` includes `lazuli-pack`
    #[arg(long, value_delimiter = ',', value_name = "CONTENDERS")]
    redo: Vec<Contender>,
    #[command(flatten)]
    rounds: Rounds,
}

#[derive(Args, Clone, Copy)]
struct Rounds {
    /// How often each contender runs
    #[arg(long = "rounds", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,
    /// A peer gets no further round on an image once it has spent this long on it
    #[arg(long, value_name = "SECONDS", default_value_t = 15.0)]
    patience: f64,
}

impl Rounds {
    fn allow_another(self, contender: Contender, seconds: impl Iterator<Item = f64>) -> bool {
        !contender.is_peer() || seconds.sum::<f64>() <= self.patience
    }
}

fn main() -> Result<()> {
    let Arguments { command, lazuli, out } = Arguments::parse();
    let rig = Rig::new(lazuli)?;
    match command {
        Command::Start(plan) => {
            let cells = start::measure(&rig, &plan)?;
            report::publish_starts(&cells, &out)?;
            ensure!(cells.iter().all(|cell| cell.failure.is_none()), "some starts failed");
        }
        Command::Prepare(plan) => start::prepare(&rig, &plan)?,
        Command::Convert { images, contenders, rounds } => {
            let cells = convert::measure(&rig, &images, &contenders, rounds)?;
            report::publish_conversions(&cells, &out)?;
        }
        Command::Vm { parts, rounds } => vm::measure(&rig, &parts, rounds.count, &out)?,
        Command::Node(plan) => node::measure(&rig, &plan, &out)?,
        Command::Fleet(plan) => fleet::measure(&rig, &plan, &out)?,
        Command::Guest(plan) => guest::measure(plan)?,
        Command::Paths(plan) => paths::measure(&rig, &plan, &out)?,
        Command::Demo => {
            let plan = Plan {
                images: vec![Case::Python],
                contenders: vec![Contender::Containerd, Contender::Lazuli, Contender::LazuliPack],
                links: vec![Network::Reference],
                redo: vec![Contender::Lazuli],
                rounds: Rounds { count: 1, patience: 0.0 },
            };
            report::print_demo(&start::measure(&rig, &plan)?)?;
        }
    }
    Ok(())
}
