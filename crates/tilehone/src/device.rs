//! A device with its tables.

use std::fmt;
use std::sync::Arc;

use tilehone_core::{Backend, Buffer, DeviceInfo, Error, Mem, Place, Result, Spec, Stream};
use tilehone_tune::Served;
use tracing::subscriber::{NoSubscriber, with_default};

use crate::dispatch::{Call, Dispatcher};
use crate::plan::Dispatched;
use crate::settings::Settings;
use crate::stats::Stats;

/// Reads `cpu`, `cuda` or `cuda:N`.
///
/// # Errors
/// If `name` is none of those.
pub fn parse_place(name: &str) -> Result<Place> {
    let place = match name.trim().to_ascii_lowercase().as_str() {
        "cpu" => Some(Place::Host),
        "cuda" => Some(Place::Cuda(0)),
        other => other.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Place::Cuda),
    };
    place.ok_or_else(|| Error::Input(format!("`{name}` is not a device; give cpu, cuda or cuda:N")))
}

/// The first GPU if there is one, and otherwise the CPU.
pub fn default_place() -> Place {
    if crate::backends::gpu_count() > 0 { Place::Cuda(0) } else { Place::Host }
}

/// The CPU or one GPU, with the tables that choose its kernels. Clones share their counts, and threads may share one.
#[derive(Clone)]
pub struct Device {
    backend: Arc<dyn Backend>,
    dispatcher: Arc<Dispatcher>,
}

impl Device {
    /// Opens the [`default_place`] with [`Settings::from_env`].
    ///
    /// # Errors
    /// As for [`Device::new`] and [`Settings::from_env`].
    pub fn detect() -> Result<Self> {
        Self::new(default_place(), Settings::from_env()?)
    }

    /// Opens `cpu`, `cuda` or `cuda:N` with [`Settings::from_env`].
    ///
    /// # Errors
    /// As for [`parse_place`], [`Device::new`] and [`Settings::from_env`].
    pub fn open(name: &str) -> Result<Self> {
        Self::new(parse_place(name)?, Settings::from_env()?)
    }

    /// Opens a device.
    ///
    /// # Errors
    /// If there is no such GPU, or no driver.
    pub fn new(place: Place, settings: Settings) -> Result<Self> {
        Ok(Self::from_backend(crate::backends::open_backend(place)?, settings))
    }

    #[doc(hidden)]
    pub fn from_backend(backend: Arc<dyn Backend>, settings: Settings) -> Self {
        Self { backend, dispatcher: Arc::new(Dispatcher::new(settings)) }
    }

    #[doc(hidden)]
    pub fn backend(&self) -> &Arc<dyn Backend> {
        &self.backend
    }

    /// The same device and loaded kernels under other settings, with counts that start from zero.
    #[must_use]
    pub fn with_settings(&self, settings: Settings) -> Self {
        Self::from_backend(Arc::clone(&self.backend), settings)
    }

    /// Where operands must live.
    pub fn place(&self) -> Place {
        self.backend.place()
    }

    /// What the device is, and its key in tables.
    pub fn info(&self) -> &DeviceInfo {
        self.backend.info()
    }

    /// How many runs of this device's plans each lookup step has served.
    pub fn stats(&self) -> Stats {
        self.dispatcher.counters().read()
    }

    /// Sets [`Device::stats`] back to zero.
    pub fn reset_stats(&self) {
        self.dispatcher.counters().reset();
    }

    /// Looks up, compiles and loads the kernels for a call of any operator.
    #[doc(hidden)]
    pub fn plan(&self, spec: &Spec) -> Result<Dispatched> {
        self.plan_call(spec, false)
    }

    /// The same. If the call `is_optional`, strict mode lets it pass with no row.
    #[doc(hidden)]
    pub fn plan_call(&self, spec: &Spec, is_optional: bool) -> Result<Dispatched> {
        spec.validate()?;
        let (backend, catalog) = (&*self.backend, self.backend.catalog());
        let call = Call {
            is_optional,
            problem: spec.problem(),
            slow_path: catalog.slow_path(spec),
            suits: &|kernel| catalog.suits(spec, kernel),
            plan: &|kernel| backend.plan(spec, kernel),
            local_tokens: crate::dispatch::local_tokens(spec),
            local_part: crate::dispatch::local_part(spec),
        };
        self.dispatcher.plan(backend, &call)
    }

    /// Memory on the device, with unspecified contents.
    ///
    /// # Errors
    /// If too little is free.
    pub fn alloc(&self, bytes: usize) -> Result<Buffer> {
        self.backend.alloc(bytes)
    }

    /// A copy of `bytes` on the device.
    ///
    /// # Errors
    /// If too little memory is free.
    pub fn upload(&self, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = self.alloc(bytes.len())?;
        self.backend.upload(bytes, buffer.mem_mut())?;
        Ok(buffer)
    }

    /// Copies to the host, after the default stream's work.
    ///
    /// # Errors
    /// If the sizes differ, or earlier work faulted.
    pub fn download(&self, from: Mem<'_>, to: &mut [u8]) -> Result<()> {
        self.backend.download(from, to)
    }

    /// Waits for a stream's work.
    ///
    /// # Errors
    /// If that work faulted.
    pub fn synchronize(&self, stream: Stream) -> Result<()> {
        self.backend.synchronize(stream)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({}, {})", self.place(), self.info().target)
    }
}

#[doc(hidden)]
impl tilehone_tune::Dispatch for Device {
    fn plan(&self, spec: &Spec) -> Result<Served> {
        // `verify` and `bench` report each lookup's step themselves, so its warning would only repeat them.
        let plan = with_default(NoSubscriber::new(), || self.plan(spec))?;
        let (kernel, step) = (plan.choice.kernel.clone(), Some(plan.choice.step));
        Ok(Served { plan: Box::new(plan), kernel, step })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn device_names_are_read_as_torch_spells_them() {
        assert_eq!(parse_place("CPU"), Ok(Place::Host));
        assert_eq!(parse_place("cuda"), Ok(Place::Cuda(0)));
        assert_eq!(parse_place("cuda:3"), Ok(Place::Cuda(3)));
        for name in ["", "gpu", "cuda:", "cuda:-1", "cpu:0"] {
            assert!(parse_place(name).unwrap_err().to_string().contains("cpu, cuda or cuda:N"), "{name}");
        }
    }
}
