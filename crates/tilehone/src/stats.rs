//! Calls per lookup step.

use std::ops::Index;
use std::sync::atomic::{AtomicU64, Ordering};

use tilehone_tables::Step;

/// How many calls each lookup step has served. A call that a CUDA graph replays counts once, at its capture.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct Stats([u64; Step::ALL.len()]);

impl Stats {
    /// Each step with its count, best step first.
    pub fn iter(&self) -> impl Iterator<Item = (Step, u64)> {
        Step::ALL.into_iter().map(|step| (step, self[step]))
    }

    /// The calls that no tuned row served.
    pub fn untuned(&self) -> u64 {
        self.iter().filter(|(step, _)| !step.is_tuned()).map(|(_, calls)| calls).sum()
    }
}

impl Index<Step> for Stats {
    type Output = u64;

    fn index(&self, step: Step) -> &u64 {
        &self.0[step as usize]
    }
}

#[derive(Debug, Default)]
pub(crate) struct Counters([AtomicU64; Step::ALL.len()]);

impl Counters {
    pub(crate) fn add(&self, step: Step) {
        self.0[step as usize].fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn read(&self) -> Stats {
        Stats(self.0.each_ref().map(|count| count.load(Ordering::Relaxed)))
    }

    pub(crate) fn reset(&self) {
        self.0.iter().for_each(|count| count.store(0, Ordering::Relaxed));
    }
}
