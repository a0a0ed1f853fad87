//! A GEMM's operands: copies of the weights to rotate through, and one batch of activations.

use tilehone_core::{
    Args, Backend, Buffer, Dtype, E4m3, GemmArgs, GemmInput, GemmProblem, GemmSpec, Matrix, Mem, MemMut, Place, Random,
    Result, Spec, Stream, reference,
};

use super::operands::{
    ALIGNMENT, CODE_DEVIATION, Call, Load, Operands, Sample, download, download_rows, mem_or_empty, random,
    random_unless_empty, sample_rows,
};
use crate::timing::MAX_CALLS;

/// Less than this still flatters a GPU kernel that prefetches into L2.
const GPU_ROTATION_BYTES: usize = 1 << 30;
const MAX_CPU_ROTATION_BYTES: usize = 384 << 20;

/// Copies of one layer's weights, each with its own values.
pub(super) struct GemmWeights {
    /// The problem that they were made for. Its token count and layout play no part.
    problem: GemmProblem,
    copies: usize,
    /// Random codes are as good for one shape and layout as for another, so this outlives the shape.
    pool: Buffer,
    scales: Option<Buffer>,
    /// Where packing pads K, the first copy, whose padding must be zero as it is the one checked.
    packed: Option<Buffer>,
}

impl GemmWeights {
    /// Makes weights for `problem`, keeping what it can of `old`.
    pub fn new(backend: &dyn Backend, problem: &GemmProblem, cold: bool, old: Option<Self>) -> Result<Self> {
        let (GemmProblem { m, n, k, layout, .. }, scheme) = (*problem, problem.weights.scheme());
        let old_pool = match old {
            Some(old) if GemmProblem { m, layout, ..old.problem } == *problem => return Ok(old),
            old => old.filter(|old| old.problem.weights.scheme().element == scheme.element).map(|old| old.pool),
        };
        let rotation_bytes = match backend.place() {
            _ if !cold => 1,
            Place::Host => (3 * backend.info().cache_bytes).clamp(1, MAX_CPU_ROTATION_BYTES),
            Place::Cuda(_) => GPU_ROTATION_BYTES.min(backend.info().memory_bytes / 8),
        };
        let ([codes, scales], (code_bytes, scale_bytes)) =
            (Random::quantized(scheme, CODE_DEVIATION, 1.0), sizes(problem));
        let copies = rotation_bytes.div_ceil(code_bytes).clamp(1, MAX_CALLS);
        let pool_bytes = copies * code_bytes.next_multiple_of(ALIGNMENT);
        let pool = match old_pool.filter(|pool| pool.mem().len() >= pool_bytes) {
            Some(pool) => pool,
            None => random(backend, pool_bytes, codes, 1)?,
        };
        let scales = random_unless_empty(backend, copies * scale_bytes.next_multiple_of(ALIGNMENT), scales, 2)?;
        let mut packed = (problem.padded_k() != k).then(|| backend.alloc(code_bytes)).transpose()?;
        if let Some(packed) = &mut packed {
            backend.pack_linear(Stream::DEFAULT, n, k, pool.mem().slice(0..n * k), packed.mem_mut())?;
        }
        Ok(Self { problem: *problem, copies, pool, scales, packed })
    }

    /// The codes and scales for the call with this serial number.
    fn copy(&self, serial: usize) -> (Mem<'_>, Mem<'_>) {
        let (index, (code_bytes, scale_bytes)) = (serial % self.copies, sizes(&self.problem));
        let part = |bytes: usize| {
            let start = index * bytes.next_multiple_of(ALIGNMENT);
            start..start + bytes
        };
        let codes = match &self.packed {
            Some(packed) if index == 0 => packed.mem(),
            _ => self.pool.mem().slice(part(code_bytes)),
        };
        (codes, mem_or_empty(&self.scales).slice(part(scale_bytes)))
    }

    /// One matrix of the first copy, without padding.
    fn matrix(&self, index: usize) -> Matrix<'_> {
        let (GemmProblem { n, k, .. }, scheme) = (self.problem, self.problem.weights.scheme());
        let part = |bytes: usize| index * bytes..(index + 1) * bytes;
        let codes = self.pool.mem().slice(part(n * scheme.row_bytes(k)));
        Matrix::plain(scheme, codes, self.copy(0).1.slice(part(scheme.scale_bytes(n, k))), n, k)
    }
}

/// Bytes of a batch's packed codes, and of its scales.
fn sizes(problem: &GemmProblem) -> (usize, usize) {
    let (code_bytes, scale_bytes) = problem.matrix_bytes();
    (problem.batch * code_bytes, problem.batch * scale_bytes)
}

pub(super) struct GemmOperands<'a> {
    spec: GemmSpec,
    weights: &'a GemmWeights,
    x: Buffer,
    x_scale: Option<Buffer>,
}

impl<'a> GemmOperands<'a> {
    pub fn new(backend: &dyn Backend, problem: GemmProblem, weights: &'a GemmWeights) -> Result<Self> {
        // Tokens that are not quantised have the weights' type.
        let (GemmProblem { m, k, batch, .. }, scheme) =
            (problem, problem.token_scheme(false).unwrap_or(problem.weights.scheme()));
        let [codes, scales] = Random::quantized(scheme, CODE_DEVIATION, (k as f32).sqrt().recip());
        let x = random(backend, m * batch * scheme.row_bytes(k), codes, 3)?;
        let x_scale = random_unless_empty(backend, m.next_multiple_of(4) * problem.token_scales() * 4, scales, 4)?;
        Ok(Self { spec: GemmSpec::timed(problem), weights, x, x_scale })
    }

    /// The values of these tokens, `[token][batch][k]`.
    fn tokens(&self, backend: &dyn Backend, rows: &[usize]) -> Result<Vec<f32>> {
        let problem @ GemmProblem { m, k, batch, .. } = self.spec.problem;
        let bytes = download_rows(backend, self.x.mem(), self.x.mem().len() / m, rows)?;
        let [row_stride, scale_stride] = match self.spec.input {
            GemmInput::Values(dtype) => return Ok(dtype.decode(&bytes)),
            GemmInput::Quantized { scale_strides } => scale_strides,
        };
        let scales = Dtype::F32.decode(&download(backend, mem_or_empty(&self.x_scale))?);
        let width = problem.token_scheme(false).map_or(k, |scheme| scheme.group.1);
        let mut x = Vec::with_capacity(bytes.len());
        for (codes, row) in bytes.chunks(batch * k).zip(rows) {
            for (group, codes) in codes.chunks(k).flat_map(|part| part.chunks(width)).enumerate() {
                let scale = scales[row * row_stride + group * scale_stride];
                x.extend(codes.iter().map(|&code| E4m3(code).to_f32() * scale));
            }
        }
        Ok(x)
    }
}

impl Operands for GemmOperands<'_> {
    fn spec(&self) -> Spec {
        Spec::Gemm(self.spec)
    }

    fn args<'b>(&'b self, call: Call, out: MemMut<'b>, workspace: MemMut<'b>) -> Args<'b> {
        let (w, w_scale) = self.weights.copy(call.serial);
        let x_scale = self.x_scale.as_ref().map(Buffer::mem);
        Args::Gemm(GemmArgs { x: self.x.mem(), x_scale, w, w_scale, bias: None, out, workspace })
    }

    fn samples(&self, backend: &dyn Backend) -> Result<Vec<Sample>> {
        let GemmProblem { m, n, k, batch, layout, .. } = self.spec.problem;
        let rows = sample_rows(m, if backend.place() == Place::Host { 12 } else { 32 });
        let (x, mut want) = (self.tokens(backend, &rows)?, vec![0.0; rows.len() * batch * n]);
        let product: reference::Product<'_> = &|matrix, vectors| backend.harness().product(matrix, vectors);
        for index in 0..batch {
            let part: Vec<f32> = x.chunks(k).skip(index).step_by(batch).flatten().copied().collect();
            let result = reference::gemm(product, &Matrix { layout, ..self.weights.matrix(index) }, &part, k, None)?;
            for (want, result) in want.chunks_mut(n).skip(index).step_by(batch).zip(result.chunks(n)) {
                want.copy_from_slice(result);
            }
        }
        Ok(vec![Sample { load: Load::Even, rows, want }])
    }

    fn bytes(&self, _calls: usize) -> f64 {
        let GemmProblem { m, n, k, batch, weights, .. } = self.spec.problem;
        (self.x.mem().len() + batch * n * (weights.row_bytes(k) + 2 * m)) as f64
    }
}
