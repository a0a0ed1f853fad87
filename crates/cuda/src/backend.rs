//! One GPU as a [`Backend`].
#![allow(unsafe_code)]

use std::sync::Arc;

use tilehone_core::{
    BLOCK, Backend, Buffer, Catalog, DeviceInfo, Error, ExpertLayout, ExpertWeights, GemmPlan, GemmProblem, GemmSpec,
    Kernel, Lab, Libtype, Mem, MemMut, MoePlan, MoeSpec, Place, QuantizeArgs, QuantizeSpec, Queue, Result, Stream,
    WeightLayout,
};

use crate::lab::CudaLab;
use crate::runtime::{Context, cublaslt, driver_version, nvrtc};
use crate::{gemm, moe, quantize};

struct Cuda {
    context: &'static Context,
    info: DeviceInfo,
    disabled: Vec<Libtype>,
    lab: CudaLab,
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
    Ok(Arc::new(Cuda { context, info, disabled: Libtype::disabled()?, lab: CudaLab::new(context) }))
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

    fn lab(&self) -> &dyn Lab {
        &self.lab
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
        let to = to.as_mem();
        to.expect("the memory to fill", self.place(), to.len())?;
        // SAFETY: the range is a whole span on this device, and freeing it waits for the work on it.
        unsafe { self.context.fill(stream, to.address(), to.len(), byte) }
    }

    fn new_queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(self.context.new_stream()?))
    }

    fn synchronize(&self, stream: Stream) -> Result<()> {
        self.context.synchronize(stream)
    }

    fn quantize(&self, stream: Stream, spec: &QuantizeSpec, args: QuantizeArgs<'_>) -> Result<()> {
        quantize::run(self.context, stream, spec, &args)
    }

    fn pack_linear(&self, stream: Stream, n: usize, k: usize, w: Mem<'_>, packed: MemMut<'_>) -> Result<()> {
        GemmProblem { m: 0, n, k, layout: WeightLayout::Plain }.validate()?;
        let (packed, pitch) = (packed.as_mem(), k.next_multiple_of(BLOCK));
        w.expect("w", self.place(), n * k)?;
        packed.expect("packed", self.place(), n * pitch)?;
        // SAFETY: both sizes were just checked, and the copy is waited for.
        unsafe { self.context.pad_rows(stream, w.address(), packed.address(), k, pitch, n) }?;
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

    fn plan_gemm(&self, spec: &GemmSpec, kernel: &Kernel) -> Result<Box<dyn GemmPlan>> {
        spec.validate()?;
        self.available(kernel.libtype)?;
        Ok(Box::new(gemm::Plan::new(self.context, spec, gemm::Config::of(kernel)?)?))
    }

    fn plan_moe(&self, spec: &MoeSpec, kernel: &Kernel) -> Result<Box<dyn MoePlan>> {
        spec.validate()?;
        self.available(kernel.libtype)?;
        Ok(Box::new(moe::Plan::new(self.context, spec, moe::Pair::of(kernel)?)?))
    }
}
