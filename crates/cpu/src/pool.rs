//! Sharing jobs out among threads.
//!
//! Calls come between those of PyTorch, whose idle threads spin on the same cores, so a helper may get its core late.
//! The caller therefore starts at once, threads take the next job as they come free, and nobody waits for a helper
//! that has not started, as a scoped spawn would.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use rayon::{ThreadPool, ThreadPoolBuilder};
use tilehone_core::{Error, Result};

/// Multiply-adds, or work that takes as long, that are worth waking one more thread for.
const WORK_PER_THREAD: usize = 1 << 19;
/// Converting or quantising an element, in multiply-adds.
pub const ELEMENT_WORK: usize = 16;
/// Spins, about 100 us of them, before the caller sleeps until the helpers' last jobs end.
const SPINS: usize = 4000;

/// The caller's thread, and helpers for it.
pub struct Pool {
    helpers: Option<ThreadPool>,
    /// A forked child has none of the helpers.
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

    /// Runs every job, in any order. `work` is their total, in multiply-adds.
    pub fn run<J>(&self, work: usize, jobs: impl Iterator<Item = J> + Send, run: impl Fn(J) + Sync) {
        let wanted = self.threads().min(work / WORK_PER_THREAD);
        let jobs = Mutex::new(jobs);
        let next = || jobs.lock().unwrap_or_else(PoisonError::into_inner).next();
        let drain = || std::iter::from_fn(next).for_each(&run);
        match &self.helpers {
            Some(helpers) if wanted > 1 && self.process == std::process::id() => offer(helpers, wanted - 1, &drain),
            _ => drain(),
        }
    }
}

/// Work that helpers may join while it is there. Each holds the read lock for as long as it works.
struct Offer {
    work: RwLock<Option<&'static (dyn Fn() + Sync)>>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Offer {
    fn join(&self) {
        // A helper that finds the write lock taken has come too late.
        if let Ok(work) = self.work.try_read()
            && let Some(work) = *work
            && let Err(panic) = catch_unwind(AssertUnwindSafe(work))
        {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
        }
    }
}

/// Withdraws an offer when dropped, once those who joined have left.
struct Withdrawal<'a>(&'a Offer);

impl Drop for Withdrawal<'_> {
    fn drop(&mut self) {
        let spun = (0..SPINS).find_map(|_| self.0.work.try_write().inspect_err(|_| std::hint::spin_loop()).ok());
        *spun.unwrap_or_else(|| self.0.work.write().unwrap_or_else(PoisonError::into_inner)) = None;
    }
}

/// Runs `work` here, and also on those of `count` helpers that wake before it ends.
#[allow(unsafe_code)]
fn offer(helpers: &ThreadPool, count: usize, work: &(dyn Fn() + Sync)) {
    // SAFETY: only the lifetime changes. The reference is used under the read lock alone, and `withdrawal` takes the
    // write lock and clears it before this function returns or unwinds.
    let lent = unsafe { std::mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(work) };
    let offer = Arc::new(Offer { work: RwLock::new(Some(lent)), panic: Mutex::new(None) });
    let withdrawal = Withdrawal(&offer);
    for offer in (0..count).map(|_| offer.clone()) {
        helpers.spawn(move || offer.join());
    }
    work();
    drop(withdrawal);
    if let Some(panic) = offer.panic.lock().unwrap_or_else(PoisonError::into_inner).take() {
        resume_unwind(panic);
    }
}

/// How many rows of `row_len` elements make a job that outweighs the cost of taking it.
pub fn rows_per_job(row_len: usize) -> usize {
    (1usize << 14).div_ceil(row_len)
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn every_job_is_done_once_when_the_call_returns() {
        let (pool, mut counts) = (Pool::new(4).unwrap(), [0; 50]);
        for turn in 1..=200 {
            pool.run(usize::MAX, counts.iter_mut(), |count| *count += 1);
            assert_eq!(counts, [turn; 50]);
        }
    }

    #[test]
    fn a_call_does_not_wait_for_a_helper_that_is_busy() {
        let (pool, barrier, mut done) = (Pool::new(2).unwrap(), Arc::new(Barrier::new(2)), [false; 9]);
        let held = barrier.clone();
        pool.helpers.as_ref().unwrap().spawn(move || _ = held.wait());
        pool.run(usize::MAX, done.iter_mut(), |done| *done = true);
        barrier.wait();
        assert_eq!(done, [true; 9]);
    }

    #[test]
    #[should_panic(expected = "in a helper")]
    fn a_helpers_panic_reaches_the_caller() {
        let both = Barrier::new(2);
        Pool::new(2).unwrap().run(usize::MAX, 0..2, |_| {
            both.wait();
            assert!(rayon::current_thread_index().is_none(), "in a helper");
        });
    }
}
