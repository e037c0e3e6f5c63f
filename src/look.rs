//! The commands that look inside an image with no mount: inspect, ls and cat.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Result, bail};
use indicatif::DecimalBytes;
use lazuli_rafs::layout::BLOCK_SIZE;
use lazuli_rafs::{Kind, Trace};
use lazuli_reader::{Entry, Image, Stat};
use serde::Serialize;

use crate::args::{ImageArgs, ReportArgs};
use crate::progress::printable;

/// How many of a pack's files the plain report names.
const LARGEST_FILES: usize = 10;

#[derive(clap::Args)]
pub struct Inspect {
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    image: ImageArgs,
}

#[derive(Serialize)]
struct PackedFile {
    path: String,
    bytes: u64,
}

/// Largest first.
fn packed_files(pack: &Trace) -> Vec<PackedFile> {
    let mut files: Vec<_> =
        pack.paths().map(|path| PackedFile { path: text(&path), bytes: 0 }).collect();
    for &(file, _, pages) in &pack.runs {
        files[file].bytes += u64::from(pages) * BLOCK_SIZE;
    }
    files.sort_by_key(|file| std::cmp::Reverse(file.bytes));
    files
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

impl Inspect {
    pub fn run(self) -> Result<()> {
        let mut held = self.image.hold()?;
        let info = held.summary().clone();
        let packed = packed_files(&held.pack_contents()?);
        let image = Image::over(held)?;
        let bootstrap = image.bootstrap();
        let mut entries = 0u64;
        let mut bytes = 0u64;
        bootstrap.walk(|_, inode| {
            entries += 1;
            bytes = bytes.saturating_add(if inode.kind == Kind::File { inode.size } else { 0 });
            anyhow::Ok(())
        })?;
        let config: serde_json::Value = serde_json::from_str(&info.config)?;
        let pack = info.pack.as_ref().map(|pack| {
            serde_json::json!({
                "digest": pack.digest, "stored_bytes": pack.stored_bytes, "bytes": pack.bytes, "runs": pack.runs, "files": packed,
            })
        });
        let report = serde_json::json!({
            "image": self.image.image, "digest": info.digest, "companion": info.companion, "config": config, "entries": entries, "bytes": bytes,
            "bootstrap_bytes": bootstrap.bytes().len(), "chunk_size": bootstrap.chunk_size(), "blobs": info.blobs, "pack": pack,
        });
        self.report.print(&report, |out| {
            let field = |value: &serde_json::Value| printable(value.as_str().unwrap_or("?"));
            let command = ["Entrypoint", "Cmd"]
                .into_iter()
                .filter_map(|key| config["config"][key].as_array())
                .flatten();
            writeln!(out, "image      {}\ndigest     {}", self.image.image, info.digest)?;
            match &info.companion {
                Some(companion) => writeln!(out, "companion  {companion}")?,
                None => writeln!(out, "companion  none; a RAFS image needs none")?,
            }
            writeln!(
                out,
                "platform   {}/{}",
                field(&config["os"]),
                field(&config["architecture"])
            )?;
            writeln!(out, "command    {}", command.map(field).collect::<Vec<_>>().join(" "))?;
            writeln!(out, "content    {entries} entries, {}", DecimalBytes(bytes))?;
            writeln!(
                out,
                "bootstrap  {}, chunks of {} KiB",
                DecimalBytes(bootstrap.bytes().len() as u64),
                bootstrap.chunk_size() >> 10
            )?;
            for blob in &info.blobs {
                let stored = DecimalBytes(blob.stored_bytes);
                let bytes = DecimalBytes(blob.bytes);
                let cached = DecimalBytes(blob.cached_bytes);
                writeln!(
                    out,
                    "blob       {}: {} chunks, {stored} for {bytes}, {cached} cached",
                    blob.id, blob.chunks
                )?;
            }
            let Some(pack) = &info.pack else {
                return writeln!(out, "pack       none; `lazuli optimize` adds one");
            };
            let stored = DecimalBytes(pack.stored_bytes);
            let bytes = DecimalBytes(pack.bytes);
            writeln!(
                out,
                "pack       {}: {stored} for {bytes} of {} files, in {} runs",
                pack.digest,
                packed.len(),
                pack.runs
            )?;
            let mut largest = packed.iter().take(LARGEST_FILES);
            largest.try_for_each(|file| {
                writeln!(
                    out,
                    "{:>21}  {}",
                    DecimalBytes(file.bytes).to_string(),
                    printable(&file.path)
                )
            })
        })
    }
}

#[derive(clap::Args)]
pub struct Ls {
    /// Show mode, links, owner, size and link target too
    #[arg(short)]
    long: bool,
    /// List everything below the folder, by full path
    #[arg(short = 'R', long)]
    recursive: bool,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    image: ImageArgs,
    /// A folder or file in the image
    #[arg(default_value = "/")]
    path: PathBuf,
}

#[derive(Serialize)]
struct Listed {
    name: String,
    kind: Kind,
    mode: u32,
    links: u32,
    uid: u32,
    gid: u32,
    size: u64,
    mtime: i64,
    target: Option<String>,
}

impl Listed {
    fn new(name: &[u8], entry: Entry<'_>) -> Self {
        let Stat { kind, mode, links, uid, gid, size, mtime, .. } = entry.stat();
        Self {
            name: text(name),
            kind,
            mode,
            links,
            uid,
            gid,
            size,
            mtime,
            target: entry.target().ok().map(|target| target.display().to_string()),
        }
    }

    fn write_long(&self, out: &mut dyn Write) -> io::Result<()> {
        let Self { mode, links, uid, gid, size, .. } = self;
        let kind = char::from(b"?-dcbpsl"[self.kind as usize]);
        let target = self
            .target
            .as_deref()
            .map(|target| format!(" -> {}", printable(target)))
            .unwrap_or_default();
        writeln!(
            out,
            "{kind}{mode:04o} {links:>3} {uid:>5} {gid:>5} {size:>11} {}{target}",
            printable(&self.name)
        )
    }
}

impl Ls {
    pub fn run(self) -> Result<()> {
        let image = Image::over(self.image.hold()?)?;
        let path = self.path.as_os_str().as_bytes();
        let folder = image.lookup(&self.path).ok().filter(|e| e.stat().kind == Kind::Directory);
        let mut listed = Vec::new();
        match folder {
            None => listed.push(Listed::new(path, image.lookup_link(&self.path)?)),
            Some(folder) if self.recursive => folder.walk(|below, entry| {
                let parts = [path.strip_suffix(b"/").unwrap_or(path), below.as_os_str().as_bytes()];
                listed.push(Listed::new(&parts.concat(), entry));
                Ok(())
            })?,
            Some(folder) => {
                for found in folder.list()? {
                    listed.push(found.map(|(name, entry)| Listed::new(name.as_bytes(), entry))?);
                }
            }
        }
        self.report.print(&listed, |out| {
            listed.iter().try_for_each(|entry| {
                if self.long {
                    entry.write_long(out)
                } else {
                    writeln!(out, "{}", printable(&entry.name))
                }
            })
        })
    }
}

#[derive(clap::Args)]
pub struct Cat {
    #[command(flatten)]
    image: ImageArgs,
    /// A file in the image
    path: PathBuf,
}

impl Cat {
    pub fn run(self) -> Result<()> {
        let image = Image::over(self.image.hold()?)?;
        let file = image.lookup(&self.path)?;
        if file.stat().kind != Kind::File {
            bail!("{} is not a regular file", self.path.display());
        }
        let mut content = io::BufReader::with_capacity(1 << 20, file.content());
        // Not `Stdout`, which would look for line ends.
        let mut out =
            std::fs::File::from(std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned()?);
        io::copy(&mut content, &mut out)?;
        Ok(())
    }
}
