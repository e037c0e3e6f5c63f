//! Asks the kernel for the pages of an image's pack before the workload does.
//!
//! The requests wait in the daemon until their frames arrive. A workload that gets there first waits
//! for that very page, where it would otherwise read around it and ask for pages that the pack lacks.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::fs::File;
use std::num::NonZeroU64;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::rc::Rc;

use lazuli_rafs::Trace;
use lazuli_rafs::layout::BLOCK_SIZE;
use rustix::fs::{Advice, Mode, OFlags, ResolveFlags};

/// The kernel cuts a longer request off at its read-ahead size.
const PAGES_PER_REQUEST: u32 = 32;
/// A larger pack would push its own first pages, and other programs', out of memory.
const SHARE_OF_MEMORY: u64 = 8;
const LOOP_MAJOR: u32 = 7;
/// A loop device takes 128 requests, and a process that waits for a free place cannot be killed.
/// So warming leaves room for the workload. Each of its requests may take two places.
const LOOP_WINDOW: usize = 48;

/// Asks for the pack's pages beneath `root`. Failures are left for the workload's own reads to
/// report.
pub fn warm(root: &Path, pack: &Trace) {
    let Ok(root) = File::open(root) else { return };
    let is_on_loop = root.metadata().is_ok_and(|root| rustix::fs::major(root.dev()) == LOOP_MAJOR);
    let mut in_flight = VecDeque::new();
    let paths: Vec<Vec<u8>> = pack.paths().collect();
    let mut last_run = vec![0; paths.len()];
    for (position, &(file, _, _)) in pack.runs.iter().enumerate() {
        last_run[file] = position;
    }
    let memory = rustix::system::sysinfo();
    let mut budget = memory.totalram * u64::from(memory.mem_unit) / SHARE_OF_MEMORY / BLOCK_SIZE;
    let mut open: Vec<_> = paths.iter().map(|_| None).collect();

    for (position, &(file, first, pages)) in pack.runs.iter().enumerate() {
        let inside = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        let opened = open[file].take().or_else(|| {
            rustix::fs::openat2(
                &root,
                OsStr::from_bytes(&paths[file]),
                flags,
                Mode::empty(),
                inside,
            )
            .ok()
            .map(|opened| Rc::new(File::from(opened)))
        });
        let Some(opened) = opened else { continue };
        let pages = u64::from(pages).min(budget) as u32;
        budget -= u64::from(pages);
        for done in (0..pages).step_by(PAGES_PER_REQUEST as usize) {
            let len =
                NonZeroU64::new(u64::from((pages - done).min(PAGES_PER_REQUEST)) * BLOCK_SIZE);
            let offset = (u64::from(first) + u64::from(done)) * BLOCK_SIZE;
            _ = rustix::fs::fadvise(&*opened, offset, len, Advice::WillNeed);
            if is_on_loop {
                in_flight.push_back((opened.clone(), offset));
            }
            if in_flight.len() == LOOP_WINDOW
                && let Some((oldest, offset)) = in_flight.pop_front()
            {
                // This waits for the page, and adds no read-ahead of its own.
                _ = rustix::fs::fadvise(&*oldest, 0, None, Advice::Random);
                _ = oldest.read_at(&mut [0], offset);
            }
        }
        open[file] = (position < last_run[file]).then_some(opened);
    }
}
