//! The threads that an engine runs on.
//!
//! The main runtime only moves bytes and wakes readers. Decoding, checking and writing may take
//! long, so they have threads of their own, on which the images take turns.

use std::io;
use std::sync::Arc;

use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::Semaphore;

use crate::fetch::priority::Priority;
use crate::{Result, sys};

const MAX_WORKERS: usize = 8;

pub struct Runtimes {
    pub main: Runtime,
    decode: Runtime,
    /// Its threads have the lowest priority.
    idle: Runtime,
}

/// Where an engine's slow work runs.
#[derive(Debug, Clone)]
pub struct Workers {
    pub decode: Handle,
    /// For work that may only use a processor which nothing else wants.
    pub idle: Handle,
}

impl Runtimes {
    pub fn new() -> io::Result<Self> {
        let cores = std::thread::available_parallelism()?.get().min(MAX_WORKERS);
        let builder = |name: &str, threads: usize| {
            let mut builder = Builder::new_multi_thread();
            builder.worker_threads(threads).thread_name(name);
            builder
        };
        let mut idle = builder("idle", cores.div_ceil(2));
        Ok(Self {
            main: builder("engine", cores).enable_all().build()?,
            decode: builder("decode", cores).build()?,
            idle: idle.enable_time().on_thread_start(sys::lower_threads_priority).build()?,
        })
    }

    pub fn workers(&self) -> Workers {
        Workers { decode: self.decode.handle().clone(), idle: self.idle.handle().clone() }
    }

    /// Waits for nothing.
    pub fn shut_down(self) {
        for runtime in [self.main, self.decode, self.idle] {
            runtime.shutdown_background();
        }
    }
}

/// One image's access to the workers.
#[derive(Debug)]
pub(crate) struct Decoders {
    workers: Workers,
    /// An image queues one job for each thread at most, so another's job soon has its turn.
    turns: Arc<Semaphore>,
}

impl Decoders {
    pub fn new(workers: Workers) -> Self {
        let turns = Semaphore::new(workers.decode.metrics().num_workers());
        Self { workers, turns: turns.into() }
    }

    pub async fn run<T: Send + 'static>(
        &self,
        priority: Priority,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        if priority == Priority::Fill {
            return Ok(self.workers.idle.spawn(async { job() }).await?);
        }
        let turn = self.turns.clone().acquire_owned().await;
        let work = async move {
            let _turn = turn;
            job()
        };
        Ok(self.workers.decode.spawn(work).await?)
    }
}
