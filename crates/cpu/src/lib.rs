//! The CPU back end.
//!
//! | Layer | Job |
//! |---|---|
//! | `isa` | One vector type per instruction set |
//! | `formats` | One decoder per format, for each instruction set |
//! | `engine` | The loops over one tile, written once for every instruction set |
//! | `gemm`, `moe`, `quantize`, `route` | The operators: they cut a call into tiles and share them out |
//! | `config`, `catalog`, `cost` | Kernel names, and which are worth trying |

mod backend;
mod catalog;
mod config;
mod convert;
mod cost;
mod engine;
mod formats;
mod gemm;
mod harness;
mod host;
mod isa;
mod moe;
mod pool;
mod quantize;
mod route;
mod weights;
mod workspace;

use std::sync::Arc;

use tilehone_core::{Backend, Catalog, Result};

/// The registry and cost model of the `avx2` and `portable` kernels.
pub fn catalog() -> &'static dyn Catalog {
    &catalog::CpuCatalog
}

/// This machine's CPU, with `TILEHONE_THREADS` threads, or else one per core that the process may use.
pub fn open() -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(backend::Cpu::new(host::threads()?)?))
}
