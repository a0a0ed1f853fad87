//! Operators that are ready to run.

use std::fmt;
use std::marker::PhantomData;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use tilehone_core::{Args, Kernel, Result, Stream};
use tilehone_tables::{Origin, Step};

use crate::stats::Counters;

/// The kernel that a plan runs, and why.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Choice {
    /// How the lookup ended, once rows whose kernels cannot run the call were passed over.
    pub step: Step,
    /// The kernel.
    pub kernel: Kernel,
    /// The row's file and line, at any step but [`Step::Default`].
    pub origin: Option<Origin>,
    /// Whether that row is tagged `fallback`.
    pub fallback: bool,
}

/// A back end's plan of any operator, which counts its runs under the lookup step that chose it.
pub struct Dispatched {
    pub(crate) plan: Box<dyn tilehone_core::Plan>,
    pub(crate) choice: Choice,
    /// `None` for an empty batch, which runs no kernel.
    pub(crate) counters: Option<Arc<Counters>>,
}

impl tilehone_core::Plan for Dispatched {
    fn workspace_bytes(&self) -> usize {
        self.plan.workspace_bytes()
    }

    fn run(&self, stream: Stream, args: Args<'_>) -> Result<()> {
        self.plan.run(stream, args)?;
        if let Some(counters) = &self.counters {
            counters.add(self.choice.step);
        }
        Ok(())
    }
}

/// An operator whose kernel is chosen, compiled and loaded. It may run from any thread and on any stream.
pub struct Plan<P: ?Sized> {
    dispatched: Dispatched,
    operator: PhantomData<Box<P>>,
}

// A run changes nothing in a plan but an atomic count, so a panic cannot leave it broken.
impl<P: ?Sized> UnwindSafe for Plan<P> {}
impl<P: ?Sized> RefUnwindSafe for Plan<P> {}

impl<P: ?Sized> Plan<P> {
    pub(crate) fn new(dispatched: Dispatched) -> Self {
        Self { dispatched, operator: PhantomData }
    }

    /// The kernel that runs, and the lookup step that led to it.
    pub fn choice(&self) -> &Choice {
        &self.dispatched.choice
    }

    pub(crate) fn dispatched(&self) -> &Dispatched {
        &self.dispatched
    }
}

impl<P: ?Sized> fmt::Debug for Plan<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan").field("choice", self.choice()).finish_non_exhaustive()
    }
}
