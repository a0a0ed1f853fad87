//! cuBLASLt as a GEMM candidate. It needs no NVRTC: operands that are not in its layouts get there by plain copies.

use tilehone_core::{BLOCK, Error, GemmProblem, GemmSpec, Result, Stream, WeightLayout};

use super::operands::{Engine, Operands};
use crate::runtime::cublaslt::{Algorithm, Handle, Matmul, WORKSPACE_BYTES};
use crate::runtime::{Context, Pointer, Regions};

pub fn refusal(problem: &GemmProblem) -> Option<&'static str> {
    if problem.layout == WeightLayout::Preshuffled {
        Some("cannot read pre-shuffled weights")
    } else if !problem.n.is_multiple_of(16) {
        Some("needs N to be a multiple of 16")
    } else {
        (problem.n.max(problem.k) > 1 << 18).then_some("needs N and K to be 262144 or less")
    }
}

/// Where copies of the operands go, from the first multiple of 256 in the scratch memory.
/// Tokens and results need them only if M is no multiple of 4.
#[derive(Debug, Clone, Copy)]
pub struct Scratch {
    w_scale: usize,
    x_scale: usize,
    x: usize,
    out: usize,
    pub bytes: usize,
}

impl Scratch {
    pub fn new(spec: &GemmSpec, rows: usize) -> Self {
        let (problem, rows) = (&spec.problem, rows.next_multiple_of(4));
        let ragged_rows = if problem.m.is_multiple_of(4) { 0 } else { rows };
        let mut regions = Regions { bytes: WORKSPACE_BYTES };
        Self {
            w_scale: regions.take(problem.n.div_ceil(BLOCK) * problem.k_blocks().next_multiple_of(4) * 4),
            x_scale: regions.take(rows * problem.k_blocks() * 4),
            x: regions.take(ragged_rows * problem.padded_k()),
            out: regions.take(ragged_rows * problem.n * 2),
            bytes: regions.bytes + 256,
        }
    }
}

pub struct Loaded {
    context: &'static Context,
    handle: Handle,
    scratch: Scratch,
    chunk_rows: usize,
    /// For a whole chunk, and for a shorter last one.
    algorithms: [Algorithm; 2],
}

impl Loaded {
    pub fn new(
        context: &'static Context,
        spec: &GemmSpec,
        chunk_rows: usize,
        scale_strides: [usize; 2],
    ) -> Result<Self> {
        let (problem, [token_stride, block_stride]) = (&spec.problem, scale_strides);
        let repeats_scales =
            token_stride == 0 || (token_stride == 1 && problem.k_blocks() > 1 && block_stride < chunk_rows);
        if spec.bias.is_some() || repeats_scales {
            return Err(Error::Unsupported("the cublaslt kernel takes no bias, and no scales that overlap".into()));
        }
        let handle = Handle::get(context)?;
        let choose = |rows: usize| handle.choose([rows.next_multiple_of(4), problem.n, problem.padded_k()], spec.out);
        let algorithms = [choose(chunk_rows)?, choose((problem.m.max(1) - 1) % chunk_rows + 1)?];
        Ok(Self { context, handle, scratch: Scratch::new(spec, chunk_rows), chunk_rows, algorithms })
    }
}

impl Engine for Loaded {
    fn launch(&self, stream: Stream, operands: &Operands<'_>, scratch: Pointer<'_>) -> Result<()> {
        let Operands { x, x_scale, w, w_scale, out, m: rows, n, k_blocks, token_stride, block_stride, .. } = *operands;
        let (context, base, m, k) = (self.context, scratch.aligned_up(256), rows.next_multiple_of(4), k_blocks * BLOCK);
        let mut matmul = Matmul { x, x_scale, w, w_scale, out, workspace: base };
        if !k_blocks.is_multiple_of(4) || !w_scale.is_aligned(16) {
            matmul.w_scale = base.at(self.scratch.w_scale);
            let pitch = 4 * k_blocks.next_multiple_of(4);
            context.pad_rows(stream, w_scale, matmul.w_scale, 4 * k_blocks, pitch, n.div_ceil(BLOCK))?;
        }
        if (rows, token_stride, block_stride) != (m, 1, m) || !x_scale.is_aligned(16) {
            matmul.x_scale = base.at(self.scratch.x_scale);
            if token_stride == 1 {
                context.copy_rows(stream, (x_scale, 4 * block_stride), (matmul.x_scale, 4 * m), 4 * rows, k_blocks)?;
            } else {
                for block in 0..k_blocks {
                    let (from, to) = (x_scale.at(4 * block * block_stride), matmul.x_scale.at(4 * block * m));
                    context.copy_rows(stream, (from, 4 * token_stride), (to, 4), 4, rows)?;
                }
            }
        }
        // The rows that pad M may hold anything: they reach only rows of the result that are not copied out.
        if rows != m {
            (matmul.x, matmul.out) = (base.at(self.scratch.x), base.at(self.scratch.out));
            context.pad_rows(stream, x, matmul.x, k, k, rows)?;
        }
        self.handle.run(stream, &matmul, &self.algorithms[usize::from(rows != self.chunk_rows)])?;
        if rows == m { Ok(()) } else { context.pad_rows(stream, matmul.out, out, 2 * n, 2 * n, rows) }
    }
}
