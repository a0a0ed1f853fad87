//! Calls per lookup step.

use std::ops::Index;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tilehone_tables::Step;

/// How many calls each lookup step has served. A call that a CUDA graph replays counts once, at its capture.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct Stats {
    steps: [u64; Step::ALL.len()],
    misses: u64,
}

impl Stats {
    /// Each step with its count, best step first.
    pub fn iter(&self) -> impl Iterator<Item = (Step, u64)> {
        Step::ALL.into_iter().map(|step| (step, self[step]))
    }

    /// The calls that no tuned row served, less those of 16-bit and batched linear layers, whose rows are optional.
    pub fn untuned(&self) -> u64 {
        self.misses
    }
}

impl Index<Step> for Stats {
    type Output = u64;

    fn index(&self, step: Step) -> &u64 {
        &self.steps[step as usize]
    }
}

#[derive(Debug, Default)]
pub(crate) struct Counters {
    steps: Arc<[AtomicU64; Step::ALL.len()]>,
    misses: Arc<AtomicU64>,
    has_optional_rows: bool,
}

impl Counters {
    /// A handle on the same counts, through which a call with no tuned row is no miss.
    pub(crate) fn for_optional_rows(&self) -> Self {
        Self { steps: Arc::clone(&self.steps), misses: Arc::clone(&self.misses), has_optional_rows: true }
    }

    pub(crate) fn add(&self, step: Step) {
        self.steps[step as usize].fetch_add(1, Ordering::Relaxed);
        if !(step.is_tuned() || self.has_optional_rows) {
            self.misses.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub(crate) fn read(&self) -> Stats {
        let read = |count: &AtomicU64| count.load(Ordering::Relaxed);
        Stats { steps: self.steps.each_ref().map(read), misses: read(&self.misses) }
    }

    pub(crate) fn reset(&self) {
        self.steps.iter().chain([&*self.misses]).for_each(|count| count.store(0, Ordering::Relaxed));
    }
}
