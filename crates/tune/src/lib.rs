//! Searches, verifies and times kernels on any back end, and saves the winners to tables.
//!
//! A [`Tuning`] works out which shapes are pending and where their rows go. A [`Scheduler`] turns its [`Job`]s into
//! [`Outcome`]s: [`InProcess`], a [`Pool`] of worker processes that each call [`serve`], or a [`Cluster`] of machines
//! with such pools. [`verify`] and [`bench()`] run in the caller's process, on whatever a [`Dispatch`] chooses. All
//! share one testbed of random operands, one reference and one method of timing.

mod bench;
mod cluster;
#[cfg(feature = "faults")]
pub mod faults;
mod job;
mod journal;
mod plan;
mod pool;
mod scheduler;
mod search;
mod testbed;
mod timing;
mod tuning;
pub mod verify;
mod worker;

pub use bench::{Benchmark, Timing, bench};
pub use cluster::{Cluster, serve_batch};
pub use job::{Choice, Deviation, Duel, Incumbent, Job, Outcome, Pick, Settings, Status, Trial};
pub use plan::{Dispatch, Served, compile_all};
pub use pool::{Launcher, Pool};
pub use scheduler::{InProcess, Report, Scheduler, WorkerInfo};
pub use timing::Gain;
pub use tuning::{Change, Progress, Request, RowResult, ShapeResult, Summary, Tuning};
pub use worker::serve;
