//! The threads that hash, deduplicate and compress batches of chunks for every layer in progress.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::{io, thread};

use lazuli_rafs::codec::{Digest, Digester};
use lazuli_usage::Usage;
use parking_lot::Mutex;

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
    /// `None` for a large file.
    pub class: Option<Usage>,
    /// Where it lies in the layer's tar, if that is needed.
    pub tar_offset: u64,
    pub digest: Digest,
    /// The position of its twin in the base.
    pub in_base: Option<u32>,
    pub stored_size: usize,
}

/// The lowest serial seen so far with each digest.
///
/// Workers race, so a repeat may be compressed in vain. But the first piece always is compressed,
/// and once all earlier batches are done the map is exact: the blob does not depend on timing.
#[derive(Debug, Default)]
pub struct FirstUses(Mutex<HashMap<Digest, u32>>);

impl FirstUses {
    pub fn of(&self, piece: &Piece) -> u32 {
        let mut serials = self.0.lock();
        let first = serials.entry(piece.digest).or_insert(piece.serial);
        *first = piece.serial.min(*first);
        *first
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
                    // A layer that has failed no longer waits for its batches.
                    let _ = done.send(process(batch, &task, &mut compressor));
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
        if piece.in_base.is_none() && task.first_uses.of(piece) == piece.serial && task.compresses {
            piece.stored_size = compressor.shrink(chunk)?;
        }
    }
    Ok(batch)
}
