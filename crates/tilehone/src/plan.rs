//! Operators that are ready to run.

use std::fmt;
use std::sync::Arc;

use tilehone_core::Stages;

use crate::stats::Counters;
use crate::{Choice, GemmArgs, MoeArgs, Result, Stream};

/// An operator whose kernel is chosen, compiled and loaded. It may run from any thread and on any stream.
pub struct Plan<P: ?Sized> {
    pub(crate) inner: Box<P>,
    pub(crate) choice: Choice,
    /// `None` for an empty batch, which runs no kernel.
    pub(crate) counters: Option<Arc<Counters>>,
}

/// What [`Device::plan_gemm`](crate::Device::plan_gemm) gives.
pub type GemmPlan = Plan<dyn tilehone_core::GemmPlan>;

/// What [`Device::plan_moe`](crate::Device::plan_moe) gives.
pub type MoePlan = Plan<dyn tilehone_core::MoePlan>;

impl<P: ?Sized> Plan<P> {
    /// The kernel that runs, and the lookup step that led to it.
    pub fn choice(&self) -> &Choice {
        &self.choice
    }

    fn count(&self) {
        if let Some(counters) = &self.counters {
            counters.add(self.choice.step);
        }
    }
}

impl GemmPlan {
    /// Scratch bytes that a run needs: 64 MB at most, and often none.
    pub fn workspace_bytes(&self) -> usize {
        self.inner.workspace_bytes()
    }

    /// Enqueues `out = x * w^T + bias` on `stream`. May be captured in a CUDA graph.
    ///
    /// # Errors
    /// If an operand's size, alignment or device is not the one planned for, or the driver refuses the launch.
    pub fn run(&self, stream: Stream, args: GemmArgs<'_>) -> Result<()> {
        self.inner.run(stream, args).inspect(|()| self.count())
    }
}

impl MoePlan {
    /// Scratch bytes that a run needs: under 2 GB at any token count.
    pub fn workspace_bytes(&self) -> usize {
        self.inner.workspace_bytes()
    }

    /// Enqueues the MoE on `stream`. May be captured in a CUDA graph, which then serves any routing.
    ///
    /// # Errors
    /// If an operand's size, alignment or device is not the one planned for, or the driver refuses a launch.
    pub fn run(&self, stream: Stream, args: MoeArgs<'_>) -> Result<()> {
        self.inner.run(stream, args, Stages::Both).inspect(|()| self.count())
    }
}

impl<P: ?Sized> fmt::Debug for Plan<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan").field("choice", &self.choice).finish_non_exhaustive()
    }
}
