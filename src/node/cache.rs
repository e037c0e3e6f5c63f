//! The commands that look after the cache.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use indicatif::DecimalBytes;
use lazuli_client::Client;
use lazuli_engine::cache::{Backing, Damage};
use lazuli_protocol::{Listing, Status};
use lazuli_registry::Reference;

use crate::args::{CacheArgs, ReportArgs};
use crate::progress::printable;

#[derive(clap::Subcommand)]
pub enum Cache {
    /// List the cached blobs and bootstraps, least recently used first
    Ls(Arguments),
    /// Remove the blobs and bootstraps that no mount or pulled image uses
    Prune(Arguments),
    /// Remove an image that `lazuli pull` keeps
    Rm {
        /// The name that it was pulled by
        image: Reference,
        #[command(flatten)]
        arguments: Arguments,
    },
    /// Check the cache against its digests, and forget what is damaged
    Verify(Arguments),
}

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    cache: CacheArgs,
}

impl Cache {
    pub fn run(self) -> Result<()> {
        let (Self::Ls(arguments)
        | Self::Prune(arguments)
        | Self::Rm { arguments, .. }
        | Self::Verify(arguments)) = &self;
        let mut daemon = Client::connect(&arguments.cache.folder)?;
        let removed = |entries| Listing { entries, other_bytes: 0 };
        match &self {
            Self::Ls(_) => print_listing(&daemon.list_cache()?, "cached", &arguments.report),
            Self::Prune(_) => {
                print_listing(&removed(daemon.prune_cache()?), "removed", &arguments.report)
            }
            Self::Rm { image, .. } => {
                print_listing(&removed(daemon.remove_pulled(image)?), "removed", &arguments.report)
            }
            Self::Verify(_) => verify(&mut daemon, &arguments.report),
        }
    }
}

fn print_listing(listing: &Listing, verb: &str, report: &ReportArgs) -> Result<()> {
    let Listing { entries, other_bytes } = listing;
    let bytes = entries.iter().map(|entry| entry.bytes).sum::<u64>();
    let size = |bytes| DecimalBytes(bytes).to_string();
    let json =
        serde_json::json!({ "bytes": bytes, "other_bytes": other_bytes, "entries": entries });
    report.print(&json, |out| {
        if !entries.is_empty() {
            writeln!(out, "      SIZE  STORE    STATE   CONTENT, AND THE IMAGES THAT USE IT")?;
        }
        for entry in entries {
            let store = if entry.store == Backing::Kernel { "fscache" } else { "own" };
            let state = if entry.in_use { "in use" } else { "unused" };
            let content = entry.blob.as_deref().unwrap_or("a bootstrap");
            let images = printable(&entry.images.join(", "));
            writeln!(out, "{:>10}  {store:7}  {state}  {content}  {images}", size(entry.bytes))?;
        }
        if *other_bytes > 0 {
            let others = "manifests, configs, traces, logs and temporary files";
            writeln!(out, "{:>10}  {others}", size(*other_bytes))?;
        }
        writeln!(out, "{:>10}  {verb} in all", size(bytes + other_bytes))
    })
}

fn verify(daemon: &mut Client, report: &ReportArgs) -> Result<()> {
    let verdict = daemon.verify_cache()?;
    report.print(&verdict, |out| {
        for Damage { blob, chunks, in_use } in &verdict.damaged {
            let remedy = if *in_use { "; restart what uses it" } else { "" };
            let name = blob.as_deref().unwrap_or("a bootstrap");
            writeln!(out, "{name} has damaged chunks: {chunks}{remedy}")?;
        }
        if verdict.unchecked_bytes > 0 {
            let size = DecimalBytes(verdict.unchecked_bytes);
            writeln!(out, "{size} in fscache's store cannot be checked; `cache prune` clears it")?;
        }
        writeln!(out, "checked {}", DecimalBytes(verdict.checked_bytes))
    })?;
    ensure!(verdict.damaged.is_empty(), "the cache was damaged; that data will be fetched again");
    Ok(())
}

pub fn print_images(out: &mut dyn Write, status: &Status) -> io::Result<()> {
    let size = |bytes| DecimalBytes(bytes).to_string();
    writeln!(
        out,
        "the cache holds {} of at most {}",
        size(status.cache.bytes),
        size(status.cache.limit)
    )?;
    if !status.images.is_empty() {
        writeln!(out, "\n    CACHED     FETCHED     WAITED  MOUNTS  IMAGE")?;
    }
    for image in &status.images {
        let cached = size(image.counters.cached_bytes);
        let fetched = size(image.counters.fetched_bytes);
        let waited = image.counters.waited_ms;
        let mounts = image.mounts;
        let name = printable(&image.image);
        let note = match (image.needs_pull, image.pulled) {
            (true, _) => "  (its pull secret is gone; pull it again)",
            (_, true) => "  (pulled)",
            _ => "",
        };
        writeln!(out, "{cached:>10}  {fetched:>10}  {waited:>6} ms  {mounts:>6}  {name}{note}")?;
    }
    Ok(())
}
