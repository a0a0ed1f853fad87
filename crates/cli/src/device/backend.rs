//! Opens devices for the commands that run kernels.

use std::sync::Arc;

use tilehone::Device;
use tilehone_core::{Backend, Catalog, DeviceInfo, Error, Libtype, Place, Result, Target};
use tilehone_tables::Tables;

use crate::options::DeviceName;
use crate::output;

/// The device that was asked for, or else the first GPU, or else the CPU.
pub fn choose(device: Option<DeviceName>) -> DeviceName {
    device.unwrap_or_else(|| if tilehone::gpu_count() > 0 { DeviceName::Cuda(0) } else { DeviceName::Cpu })
}

/// Opens a back end. In a test build, it has the faulty candidates that the environment asks for.
pub fn open(device: DeviceName) -> Result<Arc<dyn Backend>> {
    Libtype::disabled()?;
    let backend = tilehone::open_backend(match device {
        DeviceName::Cpu => Place::Host,
        DeviceName::Cuda(ordinal) => Place::Cuda(ordinal),
    })?;
    #[cfg(feature = "faults")]
    let backend = tilehone_tune::faults::inject(backend);
    Ok(backend)
}

/// The registry of a device that we run on.
pub fn catalog(target: &Target) -> Result<&'static dyn Catalog> {
    let catalog = tilehone::catalog_for(target).ok_or_else(|| {
        Error::Input(format!("tilehone has no kernels for {}; its targets are like sm90_h100 and x86_avx2", target.gfx))
    })?;
    #[cfg(feature = "faults")]
    let catalog = tilehone_tune::faults::catalog(catalog);
    Ok(catalog)
}

/// A device, for the line that says which one a command took.
pub fn describe(info: &DeviceInfo) -> String {
    format!("{} ({})", info.target, info.card)
}

/// Opens the public operators with exactly these tables, neither strict nor recording, and says which device they took.
pub fn open_operators(device: Option<DeviceName>, tables: &Tables) -> Result<Device> {
    let device = choose(device);
    let backend = open(device)?;
    output::note(format_args!("device: {device}, {}", describe(backend.info())));
    Ok(Device::from_backend(backend, tilehone::Tables::from(tables.clone()).into()))
}
