//! The one place that names the back ends.

use std::sync::Arc;

use tilehone_core::{Backend, Catalog, Place, Result, Target};

/// Opens a back end, with no tables.
pub fn open_backend(place: Place) -> Result<Arc<dyn Backend>> {
    match place {
        Place::Host => tilehone_cpu::open(),
        Place::Cuda(ordinal) => tilehone_cuda::open(ordinal),
    }
}

/// How many GPUs there are: none without a driver.
pub fn gpu_count() -> usize {
    tilehone_cuda::device_count().unwrap_or(0)
}

/// Every back end's registry and cost model.
pub fn catalogs() -> Vec<&'static dyn Catalog> {
    vec![tilehone_cuda::catalog(), tilehone_cpu::catalog()]
}

/// The catalog whose kernels run on `target`, if it is one of our devices.
pub fn catalog_for(target: &Target) -> Option<&'static dyn Catalog> {
    catalogs().into_iter().find(|catalog| !catalog.libtypes(target).is_empty())
}
