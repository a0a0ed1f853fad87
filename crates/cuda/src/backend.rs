//! One GPU as a [`Backend`].

use std::sync::Arc;

use tilehone_core::{
    BLOCK, Backend, Buffer, Catalog, DeviceInfo, Error, ExpertLayout, ExpertWeights, GemmProblem, Harness, Kernel,
    Libtype, Mem, MemMut, Place, Plan, QuantizeArgs, QuantizeSpec, Result, RouteArgs, Router, Spec, Stream,
    WeightLayout,
};

use crate::harness::CudaHarness;
use crate::runtime::{Context, cublaslt, driver_version, nvrtc};
use crate::{gemm, moe, quantize, route};

struct Cuda {
    context: &'static Context,
    info: DeviceInfo,
    disabled: Vec<Libtype>,
    harness: CudaHarness,
}

/// Opens a GPU. NVRTC is not needed until a kernel is missing from the cache.
///
/// # Errors
/// If there is no driver or no such GPU, if it is older than sm_80, or if `TILEHONE_DISABLE` is misspelt.
pub fn open(ordinal: usize) -> Result<Arc<dyn Backend>> {
    let (context, (major, minor)) = (Context::get(ordinal)?, driver_version()?);
    let info = DeviceInfo {
        target: context.target.clone(),
        card: context.card.clone(),
        driver: format!("CUDA {major}.{minor}"),
        compiler: nvrtc::get().map_or_else(|_| "cached kernels".into(), |nvrtc| format!("NVRTC {}", nvrtc.version)),
        cache_bytes: context.l2_bytes,
        memory_bytes: context.memory_bytes,
    };
    Ok(Arc::new(Cuda { context, info, disabled: Libtype::disabled()?, harness: CudaHarness::new(context) }))
}

impl Backend for Cuda {
    fn place(&self) -> Place {
        self.context.place()
    }

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn catalog(&self) -> &'static dyn Catalog {
        crate::catalog()
    }

    fn available(&self, libtype: Libtype) -> Result<()> {
        if self.disabled.contains(&libtype) {
            return Err(Error::Unavailable(format!("{libtype} kernels are turned off by TILEHONE_DISABLE")));
        }
        self.context.chip.require(libtype)?;
        if libtype == Libtype::Cublaslt { cublaslt::library().map(drop) } else { Ok(()) }
    }

    fn harness(&self) -> &dyn Harness {
        &self.harness
    }

    fn alloc(&self, bytes: usize) -> Result<Buffer> {
        self.context.alloc(bytes)
    }

    fn upload(&self, from: &[u8], to: MemMut<'_>) -> Result<()> {
        self.context.upload(from, &to)
    }

    fn download(&self, from: Mem<'_>, to: &mut [u8]) -> Result<()> {
        self.context.download(from, to)
    }

    fn fill(&self, stream: Stream, to: MemMut<'_>, byte: u8) -> Result<()> {
        self.context.fill(stream, self.context.pointer("the memory to fill", to.as_mem(), 1)?, to.as_mem().len(), byte)
    }

    fn synchronize(&self, stream: Stream) -> Result<()> {
        self.context.synchronize(stream)
    }

    fn quantize(&self, stream: Stream, spec: &QuantizeSpec, args: QuantizeArgs<'_>) -> Result<()> {
        quantize::run(self.context, stream, spec, &args)
    }

    fn route(&self, stream: Stream, router: &Router, tokens: usize, args: RouteArgs<'_>) -> Result<()> {
        route::run(self.context, stream, router, tokens, &args)
    }

    fn pack_linear(&self, stream: Stream, n: usize, k: usize, w: Mem<'_>, packed: MemMut<'_>) -> Result<()> {
        GemmProblem::fp8(0, n, k, WeightLayout::Plain).validate()?;
        let (packed, pitch) = (packed.as_mem(), k.next_multiple_of(BLOCK));
        w.expect("w", self.place(), n * k)?;
        packed.expect("packed", self.place(), n * pitch)?;
        let (from, to) = (self.context.pointer("w", w, 1)?, self.context.pointer("packed", packed, 1)?);
        self.context.pad_rows(stream, from, to, k, pitch, n)?;
        self.synchronize(stream)
    }

    fn expert_layout(&self, stream: Stream, weights: &ExpertWeights<'_>) -> Result<ExpertLayout> {
        moe::pack::layout(self.context, stream, weights)
    }

    fn pack_experts(
        &self,
        stream: Stream,
        weights: &ExpertWeights<'_>,
        layout: &ExpertLayout,
        packed: MemMut<'_>,
    ) -> Result<()> {
        moe::pack::pack(self.context, stream, weights, layout, &packed)
    }

    fn plan(&self, spec: &Spec, kernel: &Kernel) -> Result<Box<dyn Plan>> {
        spec.validate()?;
        self.available(kernel.libtype)?;
        Ok(match spec {
            Spec::Gemm(spec) => Box::new(gemm::GemmPlan::new(self.context, spec, gemm::Config::of(kernel)?)?),
            Spec::Moe(spec) => moe::plan(self.context, spec, moe::Pair::of(kernel)?)?,
        })
    }
}
