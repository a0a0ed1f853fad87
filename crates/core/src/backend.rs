//! What a device must offer to be tuned and dispatched to.

use serde::{Deserialize, Serialize};

use crate::{
    Buffer, Catalog, ExpertLayout, ExpertWeights, Harness, Kernel, Libtype, Mem, MemMut, Place, Plan, QuantizeArgs,
    QuantizeSpec, Result, RouteArgs, Router, Spec, Stream, Target,
};

/// What a device is, for tables and for the record of a tuning.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceInfo {
    /// The key in tables.
    pub target: Target,
    /// The product's name.
    pub card: String,
    /// The driver's version; empty on a CPU.
    pub driver: String,
    /// The compiler of the kernels, with its version.
    pub compiler: String,
    /// Bytes in the last level of cache.
    pub cache_bytes: usize,
    /// Bytes of memory.
    pub memory_bytes: usize,
}

/// One device. Every method may be called from any thread.
pub trait Backend: Send + Sync {
    /// Where operands must live.
    fn place(&self) -> Place;

    /// What the device is.
    fn info(&self) -> &DeviceInfo;

    /// The registry and the cost model.
    fn catalog(&self) -> &'static dyn Catalog;

    /// Says why `libtype` cannot be used here: the wrong device, a missing library, or `TILEHONE_DISABLE`.
    fn available(&self, libtype: Libtype) -> Result<()>;

    /// The libtypes that can be used here.
    fn libtypes(&self) -> Vec<Libtype> {
        let libtypes = self.catalog().libtypes(&self.info().target).into_iter();
        libtypes.filter(|&libtype| self.available(libtype).is_ok()).collect()
    }

    /// The tools of the tuner and the tests.
    fn harness(&self) -> &dyn Harness;

    /// Memory with unspecified contents.
    fn alloc(&self, bytes: usize) -> Result<Buffer>;

    /// Copies from the host, after the default stream's work, and waits. The sizes must be equal.
    fn upload(&self, from: &[u8], to: MemMut<'_>) -> Result<()>;

    /// Copies to the host, after the default stream's work, and waits. The sizes must be equal.
    fn download(&self, from: Mem<'_>, to: &mut [u8]) -> Result<()>;

    /// Enqueues setting every byte.
    fn fill(&self, stream: Stream, to: MemMut<'_>, byte: u8) -> Result<()>;

    /// Waits for a stream's work, and reports its faults.
    fn synchronize(&self, stream: Stream) -> Result<()>;

    /// Enqueues the bit-exact quantiser. The first call for a scheme may compile; it can still be captured in a graph.
    fn quantize(&self, stream: Stream, spec: &QuantizeSpec, args: QuantizeArgs<'_>) -> Result<()>;

    /// Enqueues the routing of `tokens`. The first call for a router may compile; it can still be captured in a graph.
    fn route(&self, stream: Stream, router: &Router, tokens: usize, args: RouteArgs<'_>) -> Result<()>;

    /// Copies `w`, `[n][k]` e4m3, to `packed`, `[n][k rounded up to 128]`, with zeros as padding, and waits.
    fn pack_linear(&self, stream: Stream, n: usize, k: usize, w: Mem<'_>, packed: MemMut<'_>) -> Result<()>;

    /// Inspects the weights, waiting for `stream`, and chooses the layout that [`Backend::pack_experts`] writes.
    fn expert_layout(&self, stream: Stream, weights: &ExpertWeights<'_>) -> Result<ExpertLayout>;

    /// Writes weights, scales and biases to `packed`, which holds `layout.bytes`, and waits.
    fn pack_experts(
        &self,
        stream: Stream,
        weights: &ExpertWeights<'_>,
        layout: &ExpertLayout,
        packed: MemMut<'_>,
    ) -> Result<()>;

    /// Compiles and loads what the call needs, even during a graph capture. Threads may plan side by side, and a
    /// kernel is compiled once. `Unsupported` or `Unavailable` means that another kernel may serve.
    fn plan(&self, spec: &Spec, kernel: &Kernel) -> Result<Box<dyn Plan>>;
}
