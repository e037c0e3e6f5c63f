//! The threads that hash, deduplicate and compress batches of chunks for every layer in progress.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::{io, thread};

use lazuli_rafs::codec::{Digest, Digester};
use parking_lot::Mutex;

use super::arrange::Section;
use super::compress::ChunkCompressor;
use crate::Base;
use crate::error::Error;

/// Chunks that follow each other in a layer.
#[derive(Debug, Default)]
pub struct Batch {
    /// Longer than the pieces need, so that a recycled batch is not zeroed again.
    pub data: Vec<u8>,
    pub pieces: Vec<Piece>,
}

/// One chunk of one file, which may turn out to repeat an earlier one.
#[derive(Debug)]
pub struct Piece {
    /// Its position among all the pieces of the blob.
    pub serial: u32,
    /// How many equal chunks in a row it stands for. Each takes a serial.
    pub count: usize,
    /// Where it lies in the batch. Once compressed, it fills only `stored_size` bytes of that.
    pub range: Range<usize>,
    pub section: Section,
    /// Where it lies in the layer's tar, if it stays there.
    pub tar_offset: u64,
    pub digest: Digest,
    /// The position of its twin in the base.
    pub in_base: Option<u32>,
    pub stored_size: usize,
}

/// Finds the pieces that repeat an earlier one.
///
/// Workers race, so a repeat may be compressed in vain. But the first piece always is compressed,
/// and a repeat is known once all earlier batches are done: the blob does not depend on timing.
#[derive(Debug, Default)]
pub struct FirstUses {
    /// The lowest serial seen so far with each digest.
    firsts: Mutex<HashMap<Digest, u32>>,
    /// A lower serial for each repeat in flight. Unlike `firsts`, it fits in the CPU's cache.
    repeats: Mutex<HashMap<u32, u32>>,
}

impl FirstUses {
    /// Returns whether the piece is the first so far with its digest.
    fn note(&self, piece: &Piece) -> bool {
        let mut firsts = self.firsts.lock();
        let first = firsts.entry(piece.digest).or_insert(piece.serial);
        let later = piece.serial.max(*first);
        *first = piece.serial.min(*first);
        if later != *first {
            self.repeats.lock().insert(later, *first);
        }
        *first == piece.serial
    }

    /// The serial of an earlier piece with the same digest. Ask once, after all earlier batches.
    pub fn take_earlier(&self, piece: &Piece) -> Option<u32> {
        self.repeats.lock().remove(&piece.serial)
    }
}

/// What the workers know about a blob.
#[derive(Debug)]
pub struct Task {
    pub first_uses: FirstUses,
    pub base: Option<Arc<Base>>,
    pub compresses: bool,
}

type Job = (Batch, Arc<Task>, Sender<io::Result<Batch>>);

/// The threads end when this is dropped.
#[derive(Debug)]
pub struct Workers(Sender<Job>);

/// A batch that the workers have been given.
#[derive(Debug)]
pub struct PendingBatch(Receiver<io::Result<Batch>>);

impl Workers {
    pub fn start(threads: usize) -> Result<Self, Error> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let queue = Arc::new(Mutex::new(queue));
        for _ in 0..threads {
            let queue = queue.clone();
            let mut compressor = ChunkCompressor::new().map_err(Error::Compress)?;
            let work = move || {
                let next = || queue.lock().recv();
                while let Ok((batch, task, done)) = next() {
                    let processed = process(batch, &task, &mut compressor);
                    // The part frees the task's memory as soon as it has its last batch.
                    drop(task);
                    // A layer that has failed no longer waits for its batches.
                    let _ = done.send(processed);
                }
            };
            thread::Builder::new().name("compress".into()).spawn(work).map_err(Error::Thread)?;
        }
        Ok(Self(jobs))
    }

    pub fn submit(&self, batch: Batch, task: &Arc<Task>) -> PendingBatch {
        let (done, pending) = mpsc::channel();
        // If every worker has died, waiting for the batch says so.
        let _ = self.0.send((batch, task.clone(), done));
        PendingBatch(pending)
    }
}

impl PendingBatch {
    pub fn wait(self) -> Result<Batch, Error> {
        self.0.recv().map_err(io::Error::other).flatten().map_err(Error::Compress)
    }
}

fn process(mut batch: Batch, task: &Task, compressor: &mut ChunkCompressor) -> io::Result<Batch> {
    for piece in &mut batch.pieces {
        let chunk = &mut batch.data[piece.range.clone()];
        piece.digest = Digester::Blake3.digest(chunk);
        piece.in_base = task.base.as_ref().and_then(|base| base.find(&piece.digest));
        let is_new = piece.in_base.is_none() && task.first_uses.note(piece);
        if is_new && task.compresses && piece.section != Section::Layer {
            piece.stored_size = compressor.shrink(chunk)?;
        }
    }
    Ok(batch)
}
