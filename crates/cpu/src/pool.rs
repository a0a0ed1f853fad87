//! Sharing jobs out among threads.

use std::sync::{Mutex, PoisonError};

use rayon::{ThreadPool, ThreadPoolBuilder};
use tilehone_core::{Error, Result};

/// Multiply-adds, or work that takes as long, that are worth waking one more thread for.
const WORK_PER_THREAD: usize = 1 << 19;
/// Converting or quantising an element, in multiply-adds.
pub const ELEMENT_WORK: usize = 16;

/// The caller's thread, and helpers for it.
pub struct Pool {
    helpers: Option<ThreadPool>,
    /// A forked child has none of the helpers, and must not wait for them.
    process: u32,
}

impl Pool {
    pub fn new(threads: usize) -> Result<Self> {
        let builder = ThreadPoolBuilder::new().num_threads(threads - 1).thread_name(|n| format!("tilehone-{n}"));
        let helpers = (threads > 1).then(|| builder.build()).transpose();
        let helpers =
            helpers.map_err(|error| Error::Unavailable(format!("cannot start {threads} threads: {error}")))?;
        Ok(Self { helpers, process: std::process::id() })
    }

    pub fn threads(&self) -> usize {
        1 + self.helpers.as_ref().map_or(0, ThreadPool::current_num_threads)
    }

    /// Runs every job, in any order. The caller starts at once, and threads take the next job as they come free, so a
    /// helper that shares its core does less. `work` is the jobs' total, in multiply-adds.
    pub fn run<J>(&self, work: usize, jobs: impl Iterator<Item = J> + Send, run: impl Fn(J) + Sync) {
        let wanted = self.threads().min(work / WORK_PER_THREAD);
        let Some(helpers) = self.helpers.as_ref().filter(|_| wanted > 1 && self.process == std::process::id()) else {
            return jobs.for_each(run);
        };
        let jobs = Mutex::new(jobs);
        let next = || jobs.lock().unwrap_or_else(PoisonError::into_inner).next();
        let drain = || std::iter::from_fn(next).for_each(&run);
        helpers.in_place_scope(|scope| {
            (1..wanted).for_each(|_| scope.spawn(|_| drain()));
            drain();
        });
    }
}

/// How many rows of `row_len` elements make a job that outweighs the cost of taking it.
pub fn rows_per_job(row_len: usize) -> usize {
    (1usize << 14).div_ceil(row_len)
}
