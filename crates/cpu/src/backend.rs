//! The CPU as a [`Backend`]. Streams mean nothing here: all work is done when its call returns.

use std::sync::{Arc, OnceLock};

use tilehone_core::{
    Backend, Buffer, Catalog, DeviceInfo, Error, ExpertLayout, ExpertWeights, GemmProblem, Harness, Kernel, Libtype,
    Limits, Mem, MemMut, Place, Plan, QuantizeArgs, QuantizeSpec, Result, RouteArgs, Router, Spec, Stream,
    WeightLayout,
};

use crate::config::Unit;
use crate::engine::Engine;
use crate::pool::Pool;
use crate::{catalog, gemm, host, moe, quantize, route};

pub struct Cpu {
    info: DeviceInfo,
    pub(crate) pool: Arc<Pool>,
    /// The fastest engine that is not disabled, for work that no kernel name governs.
    pub(crate) engine: &'static dyn Engine,
    pub(crate) limits: OnceLock<Limits>,
}

impl Cpu {
    pub fn new(threads: usize) -> Result<Self> {
        let unit = if available(Libtype::Avx2).is_ok() { Unit::Avx512Bf16 } else { Unit::Portable };
        let pool = Arc::new(Pool::new(threads)?);
        Ok(Self { info: host::describe(threads), pool, engine: unit.engine()?, limits: OnceLock::new() })
    }
}

fn available(libtype: Libtype) -> Result<()> {
    if Libtype::disabled()?.contains(&libtype) {
        return Err(Error::Unavailable(format!("{libtype} is disabled by TILEHONE_DISABLE")));
    }
    match libtype {
        Libtype::Portable => Ok(()),
        Libtype::Avx2 => Unit::Avx2.engine().map(drop),
        _ => Err(Error::Unavailable(format!("{libtype} needs an NVIDIA GPU, but the device is the cpu"))),
    }
}

impl Backend for Cpu {
    fn place(&self) -> Place {
        Place::Host
    }

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn catalog(&self) -> &'static dyn Catalog {
        crate::catalog()
    }

    fn available(&self, libtype: Libtype) -> Result<()> {
        available(libtype)
    }

    fn harness(&self) -> &dyn Harness {
        self
    }

    fn alloc(&self, bytes: usize) -> Result<Buffer> {
        Buffer::host(bytes)
    }

    fn upload(&self, from: &[u8], to: MemMut<'_>) -> Result<()> {
        to.as_mem().expect("to", Place::Host, from.len())?;
        to.host("to").map(|to| to.copy_from_slice(from))
    }

    fn download(&self, from: Mem<'_>, to: &mut [u8]) -> Result<()> {
        from.expect("from", Place::Host, to.len())?;
        from.host("from").map(|from| to.copy_from_slice(from))
    }

    fn fill(&self, _stream: Stream, to: MemMut<'_>, byte: u8) -> Result<()> {
        to.host("to").map(|to| to.fill(byte))
    }

    fn synchronize(&self, _stream: Stream) -> Result<()> {
        Ok(())
    }

    fn quantize(&self, _stream: Stream, spec: &QuantizeSpec, args: QuantizeArgs<'_>) -> Result<()> {
        quantize::quantize(&self.pool, self.engine, spec, args)
    }

    fn route(&self, _stream: Stream, router: &Router, tokens: usize, args: RouteArgs<'_>) -> Result<()> {
        route::route(&self.pool, router, tokens, args)
    }

    fn pack_linear(&self, _stream: Stream, n: usize, k: usize, w: Mem<'_>, packed: MemMut<'_>) -> Result<()> {
        let problem = GemmProblem::fp8(0, n, k, WeightLayout::Plain);
        problem.validate()?;
        w.expect("w", Place::Host, n * k)?;
        packed.as_mem().expect("packed", Place::Host, n * problem.padded_k())?;
        let packed = packed.host("packed")?;
        host::advise_huge_pages(packed);
        gemm::pad_rows(w.host("w")?, k, packed, problem.padded_k(), &[0]);
        Ok(())
    }

    fn expert_layout(&self, _stream: Stream, weights: &ExpertWeights<'_>) -> Result<ExpertLayout> {
        moe::pack::layout(weights)
    }

    fn pack_experts(
        &self,
        _stream: Stream,
        weights: &ExpertWeights<'_>,
        layout: &ExpertLayout,
        packed: MemMut<'_>,
    ) -> Result<()> {
        moe::pack::pack(&self.pool, weights, layout, packed)
    }

    fn plan(&self, spec: &Spec, kernel: &Kernel) -> Result<Box<dyn Plan>> {
        available(kernel.libtype)?;
        spec.validate()?;
        let pool = self.pool.clone();
        Ok(match spec {
            Spec::Gemm(spec) => Box::new(gemm::GemmPlan::new(spec, catalog::gemm_config(kernel)?, pool)?),
            Spec::Moe(spec) => Box::new(moe::MoePlan::new(spec, catalog::moe_configs(kernel)?, pool)?),
        })
    }
}
