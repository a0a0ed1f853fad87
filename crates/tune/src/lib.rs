//! Searches, verifies and times kernels on any back end.
//!
//! A [`Farm`] turns [`Job`]s into [`Outcome`]s: a [`Pool`] of worker processes that each call [`serve`], or a
//! [`Cluster`] of machines with such pools. [`verify()`] and [`bench()`] run in the caller's process, on whatever a
//! [`Dispatch`] chooses. All three share one testbed of random operands, one reference and one method of timing.

mod bench;
mod cluster;
#[cfg(feature = "faults")]
pub mod faults;
mod job;
mod journal;
mod plan;
mod pool;
mod search;
mod testbed;
mod timing;
mod verify;
mod worker;

use tilehone_core::Problem;

pub use bench::{Benchmark, Timing, bench};
pub use cluster::{Cluster, serve_batch};
pub use job::{Choice, Deviation, Duel, Incumbent, Job, Outcome, Pick, Settings, Status, Trial};
pub use journal::{Journal, moe_options};
pub use plan::{Dispatch, Plan, Served, Spec, compile_all};
pub use pool::{Farm, Launcher, Pool, Report};
pub use timing::Gain;
pub use verify::{Finding, Probe, Verdict, verify};
pub use worker::{Station, serve};

/// A problem without its token count: all that a compiled kernel depends on.
pub fn weight_shape(problem: &Problem) -> Problem {
    problem.with_tokens(0)
}

/// Groups items whose problems can share weights, in the order of their first appearance.
fn group_by_weights<T>(items: impl IntoIterator<Item = T>, problem: impl Fn(&T) -> Problem) -> Vec<Vec<T>> {
    let (mut groups, mut places) = (Vec::<Vec<T>>::new(), std::collections::HashMap::new());
    for item in items {
        let key = match problem(&item) {
            Problem::Gemm(gemm) => Ok((gemm.n, gemm.k)),
            Problem::Moe(moe) => Err(moe.expert_shape()),
        };
        let place = *places.entry(key).or_insert(groups.len());
        groups.resize_with(groups.len().max(place + 1), Vec::new);
        groups[place].push(item);
    }
    groups
}
