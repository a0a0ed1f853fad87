//! A GEMM's operands: copies of the weights to rotate through, and one batch of activations.

use tilehone_core::{
    Args, BLOCK, Backend, Buffer, Dtype, E4m3, GemmArgs, GemmInput, GemmProblem, GemmSpec, Matrix, Mem, MemMut, Place,
    Random, Result, Spec, Stream, WeightFormat, reference,
};

use super::operands::{
    ALIGNMENT, CODE_DEVIATION, Call, Load, Operands, Sample, download, download_rows, random, sample_rows,
};
use crate::timing::MAX_CALLS;

/// Less than this still flatters a GPU kernel that prefetches into L2.
const GPU_ROTATION_BYTES: usize = 1 << 30;
const MAX_CPU_ROTATION_BYTES: usize = 384 << 20;

/// Copies of one `[n][k]` matrix, each with its own values.
pub(super) struct GemmWeights {
    n: usize,
    k: usize,
    copies: usize,
    /// Random codes are as good for one shape and layout as for another, so this outlives the shape.
    pool: Buffer,
    scales: Buffer,
    /// Where K is no whole number of blocks, the first copy, whose padding must be zero as it is the one checked.
    packed: Option<Buffer>,
}

impl GemmWeights {
    /// Makes weights for `problem`, keeping what it can of `old`.
    pub fn new(backend: &dyn Backend, problem: &GemmProblem, cold: bool, old: Option<Self>) -> Result<Self> {
        let GemmProblem { n, k, .. } = *problem;
        let old_pool = match old {
            Some(old) if (old.n, old.k) == (n, k) => return Ok(old),
            old => old.map(|old| old.pool),
        };
        let rotation_bytes = match backend.place() {
            _ if !cold => 1,
            Place::Host => (3 * backend.info().cache_bytes).clamp(1, MAX_CPU_ROTATION_BYTES),
            Place::Cuda(_) => GPU_ROTATION_BYTES.min(backend.info().memory_bytes / 8),
        };
        let (code_bytes, scale_bytes) = sizes(n, k);
        let copies = rotation_bytes.div_ceil(code_bytes).clamp(1, MAX_CALLS);
        let pool_bytes = copies * code_bytes.next_multiple_of(ALIGNMENT);
        let pool = match old_pool.filter(|pool| pool.mem().len() >= pool_bytes) {
            Some(pool) => pool,
            None => random(backend, pool_bytes, Random::E4m3(CODE_DEVIATION), 1)?,
        };
        let scales = random(backend, copies * scale_bytes.next_multiple_of(ALIGNMENT), fp8_scales(1.0), 2)?;
        let mut packed = (!k.is_multiple_of(BLOCK)).then(|| backend.alloc(code_bytes)).transpose()?;
        if let Some(packed) = &mut packed {
            backend.pack_linear(Stream::DEFAULT, n, k, pool.mem().slice(0..n * k), packed.mem_mut())?;
        }
        Ok(Self { n, k, copies, pool, scales, packed })
    }

    /// The codes and scales for the call with this serial number.
    fn copy(&self, serial: usize) -> (Mem<'_>, Mem<'_>) {
        let (index, (code_bytes, scale_bytes)) = (serial % self.copies, sizes(self.n, self.k));
        let part = |bytes: usize| {
            let start = index * bytes.next_multiple_of(ALIGNMENT);
            start..start + bytes
        };
        let codes = match &self.packed {
            Some(packed) if index == 0 => packed.mem(),
            _ => self.pool.mem().slice(part(code_bytes)),
        };
        (codes, self.scales.mem().slice(part(scale_bytes)))
    }
}

/// f32 scales that give e4m3 codes about this deviation.
fn fp8_scales(deviation: f32) -> Random {
    let [_, scales] = Random::quantized(WeightFormat::Fp8.scheme(), CODE_DEVIATION, deviation);
    scales
}

/// Bytes of packed codes, and of scales.
fn sizes(n: usize, k: usize) -> (usize, usize) {
    (n * k.next_multiple_of(BLOCK), WeightFormat::Fp8.scale_bytes(n, k))
}

pub(super) struct GemmOperands<'a> {
    spec: GemmSpec,
    weights: &'a GemmWeights,
    x: Buffer,
    x_scale: Buffer,
}

impl<'a> GemmOperands<'a> {
    pub fn new(backend: &dyn Backend, problem: GemmProblem, weights: &'a GemmWeights) -> Result<Self> {
        let GemmProblem { m, k, .. } = problem;
        let x = random(backend, m * k, Random::E4m3(CODE_DEVIATION), 3)?;
        let scale_bytes = m.next_multiple_of(4) * problem.k_blocks() * 4;
        let x_scale = random(backend, scale_bytes, fp8_scales((k as f32).sqrt().recip()), 4)?;
        Ok(Self { spec: GemmSpec::timed(problem), weights, x, x_scale })
    }
}

impl Operands for GemmOperands<'_> {
    fn spec(&self) -> Spec {
        Spec::Gemm(self.spec)
    }

    fn args<'b>(&'b self, call: Call, out: MemMut<'b>, workspace: MemMut<'b>) -> Args<'b> {
        let (w, w_scale) = self.weights.copy(call.serial);
        let x_scale = Some(self.x_scale.mem());
        Args::Gemm(GemmArgs { x: self.x.mem(), x_scale, w, w_scale, bias: None, out, workspace })
    }

    fn samples(&self, backend: &dyn Backend) -> Result<Vec<Sample>> {
        let GemmProblem { m, n, k, layout, .. } = self.spec.problem;
        let GemmInput::Quantized { scale_strides: [row_stride, block_stride] } = self.spec.input else {
            unreachable!("tables are tuned on quantised activations")
        };
        let rows = sample_rows(m, if backend.place() == Place::Host { 12 } else { 32 });
        let codes = download_rows(backend, self.x.mem(), k, &rows)?;
        let scales = Dtype::F32.decode(&download(backend, self.x_scale.mem())?);
        let mut x = Vec::with_capacity(codes.len());
        for (codes, row) in codes.chunks(k).zip(&rows) {
            for (block, codes) in codes.chunks(BLOCK).enumerate() {
                let scale = scales[row * row_stride + block * block_stride];
                x.extend(codes.iter().map(|&code| E4m3(code).to_f32() * scale));
            }
        }
        let w = Matrix {
            codes: self.weights.pool.mem().slice(0..n * k),
            scales: self.weights.copy(0).1,
            scheme: WeightFormat::Fp8.scheme(),
            zeros: None,
            global_scale: None,
            layout,
            rows: n,
            columns: k,
        };
        let want = reference::gemm(&|matrix, vectors| backend.harness().product(matrix, vectors), &w, &x, k, None)?;
        Ok(vec![Sample { load: Load::Even, rows, want }])
    }

    fn bytes(&self, _calls: usize) -> f64 {
        let GemmProblem { m, n, k, .. } = self.spec.problem;
        (m * k + n * k + 2 * m * n) as f64
    }
}
