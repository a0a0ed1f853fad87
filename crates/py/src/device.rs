//! A device with its cached plans.

use pyo3::prelude::*;
use tilehone::{Dispatched, Place, Settings, Step};
use tilehone_core::GemmSpec;

use crate::cache::PlanCache;
use crate::error::Result;
use crate::moe::MoeKey;

/// The CPU or one GPU. Its plans are keyed by the call, and by whether that is optional.
#[pyclass(frozen, module = "tilehone._native")]
pub(crate) struct Device {
    pub(crate) inner: tilehone::Device,
    pub(crate) gemms: PlanCache<(GemmSpec, bool), Dispatched>,
    pub(crate) moes: PlanCache<(MoeKey, bool), Dispatched>,
}

impl Device {
    fn wrap(inner: tilehone::Device) -> Self {
        Self { inner, gemms: PlanCache::new(), moes: PlanCache::new() }
    }
}

#[pymethods]
impl Device {
    /// Opens the GPU with this ordinal, or the CPU for a negative one, as `Tensor.get_device` numbers them.
    #[new]
    fn new(py: Python<'_>, ordinal: isize) -> Result<Self> {
        tilehone::log_to_stderr()?;
        let place = usize::try_from(ordinal).map_or(Place::Host, Place::Cuda);
        Ok(Self::wrap(py.detach(|| tilehone::Device::new(place, Settings::from_env()?))?))
    }

    /// The same device and loaded kernels, with the tables and the environment read again.
    fn reloaded(&self, py: Python<'_>) -> Result<Self> {
        Ok(Self::wrap(self.inner.with_settings(py.detach(Settings::from_env)?)))
    }

    /// Calls per lookup step.
    fn stats(&self) -> Vec<(&'static str, u64)> {
        self.inner.stats().iter().map(|(step, calls)| (step.name(), calls)).collect()
    }

    fn reset_stats(&self) {
        self.inner.reset_stats();
    }
}

pub(crate) const fn step_names() -> [&'static str; Step::ALL.len()] {
    let [exact, padded, nearest, borrowed, default] = Step::ALL;
    [exact.name(), padded.name(), nearest.name(), borrowed.name(), default.name()]
}
