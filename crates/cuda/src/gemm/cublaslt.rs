//! cuBLASLt as a GEMM candidate. It needs no NVRTC: operands that are not in its layouts get there by plain copies.

use tilehone_core::{
    BLOCK, Dtype, Error, GemmInput, GemmProblem, GemmSpec, Result, Stream, WeightFormat, WeightLayout,
};

use super::cost::overlapped;
use super::form::{has_aligned_rows, row_bytes, token_strides};
use super::operands::{Engine, Operands};
use crate::chip::{CLOCKS_PER_US, Chip};
use crate::runtime::cublaslt::{Algorithm, Handle, Matmul, Product};
use crate::runtime::{Context, Pointer, Regions};

/// With more tokens than this on 16-bit weights, our kernels win too seldom to be the default.
const MOST_STREAMED_TOKENS: usize = 64;

/// About the least that a call of the library takes.
const LEAST_US: f64 = 4.8;

/// The library's own first choice for one format.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Config {
    pub name: &'static str,
    weights: WeightFormat,
}

pub const CONFIGS: [Config; 3] = [
    Config { name: "blockscale", weights: WeightFormat::Fp8 },
    Config { name: "rowwise", weights: WeightFormat::Fp8Channel },
    Config { name: "plain", weights: WeightFormat::Unquantized },
];

impl Config {
    pub fn refusal(&self, problem: &GemmProblem) -> Option<&'static str> {
        if problem.weights != self.weights {
            Some("reads weights of another format")
        } else if problem.layout == WeightLayout::Preshuffled {
            Some("cannot read pre-shuffled weights")
        } else if (problem.batch * problem.n).max(problem.k) > 1 << 18 {
            Some("needs N and K to be 262144 or less")
        } else if self.weights == WeightFormat::Unquantized {
            None
        } else if problem.batch > 1 {
            Some("takes no batch")
        } else {
            (!problem.n.is_multiple_of(16)).then_some("needs N to be a multiple of 16")
        }
    }

    /// With FP8 the library is seldom faster than the best of our kernels, which takes `ours_us`.
    pub fn cost(&self, chip: Chip, problem: &GemmProblem, ours_us: f64) -> f64 {
        if self.weights != WeightFormat::Unquantized {
            return 1.2 * ours_us + 4.0;
        }
        let GemmProblem { m, n, k, batch, .. } = *problem;
        let memory = (batch * ((n + m) * row_bytes(problem) + 2 * m * n)) as f64 / chip.bytes_per_us;
        // An SM does 2,048 multiplications a clock.
        let math = (batch * n * k) as f64 * m as f64 / (0.85 * 2048.0 * CLOCKS_PER_US * chip.sms as f64);
        let us = (2.3 + k as f64 / 2400.0 + 1.05 * overlapped(memory, math)).max(LEAST_US);
        match m {
            _ if !has_aligned_rows(problem) => 2.0 * us,
            ..=MOST_STREAMED_TOKENS => us,
            _ => us.min(0.99 * ours_us),
        }
    }
}

/// The rows of tokens that the library is given for `rows`.
const fn padded_rows(problem: &GemmProblem, rows: usize) -> usize {
    if matches!(problem.weights, WeightFormat::Fp8) { rows.next_multiple_of(4) } else { rows }
}

/// Whether the library takes a call's tokens and their scales as they are.
pub fn suits(call: &GemmSpec) -> bool {
    let problem = &call.problem;
    let in_columns = match call.input {
        GemmInput::Quantized { scale_strides } if problem.weights == WeightFormat::Fp8Channel => scale_strides[0] == 1,
        GemmInput::Quantized { .. } => call.input == GemmInput::column_major(problem),
        GemmInput::Values(_) => true,
    };
    padded_rows(problem, problem.m) == problem.m && in_columns
}

/// Where copies of the operands go, from the first multiple of 256 in the scratch memory.
/// Tokens and results need them only if their rows are padded.
#[derive(Debug, Clone, Copy)]
pub struct Scratch {
    w_scale: usize,
    x_scale: usize,
    bias: usize,
    x: usize,
    out: usize,
    pub bytes: usize,
}

impl Scratch {
    pub fn new(spec: &GemmSpec, rows: usize) -> Self {
        let (problem, rows) = (&spec.problem, padded_rows(&spec.problem, rows));
        let ragged_rows = if padded_rows(problem, problem.m) == problem.m { 0 } else { rows };
        let mut regions = Regions { bytes: Product::workspace_bytes(problem.weights) };
        Self {
            w_scale: regions.take(problem.weights.scale_bytes(problem.n, problem.k.next_multiple_of(4 * BLOCK))),
            x_scale: regions.take(rows * problem.token_scales() * 4),
            bias: regions.take(spec.bias.map_or(0, |dtype| problem.batch * problem.n * dtype.bytes())),
            x: regions.take(ragged_rows * problem.padded_k()),
            out: regions.take(ragged_rows * problem.n * 2),
            bytes: regions.bytes + 256,
        }
    }
}

pub struct Loaded {
    context: &'static Context,
    handle: Handle,
    spec: GemmSpec,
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
        let (problem, [token_stride, block_stride], x_strides) = (&spec.problem, scale_strides, token_strides(spec));
        let repeats_scales =
            token_stride == 0 || (token_stride == 1 && problem.token_scales() > 1 && block_stride < chunk_rows);
        let refuse = |what| Err(Error::Unsupported(format!("the cublaslt kernel takes no {what}")));
        match spec.bias {
            Some(_) if problem.weights == WeightFormat::Fp8 => return refuse("bias"),
            Some(dtype) if dtype != spec.out => return refuse("bias of another type than the result's"),
            // Its kernels for those round the sums before they add the bias.
            Some(_) if !has_aligned_rows(problem) || !problem.n.is_multiple_of(8) => {
                return refuse("bias unless N and K are multiples of 8");
            }
            _ if repeats_scales => return refuse("scales that overlap"),
            _ if x_strides[0] < problem.padded_k() => return refuse("tokens that overlap"),
            _ => {}
        }
        let handle = Handle::get(context)?;
        let choose = |rows: usize| {
            handle.choose(Product {
                sizes: [padded_rows(problem, rows), problem.n, problem.padded_k()],
                batch: problem.batch,
                weights: problem.weights,
                half: if let GemmInput::Values(dtype) = spec.input { dtype } else { Dtype::Bf16 },
                out: spec.out,
                has_bias: spec.bias.is_some(),
                x_strides,
            })
        };
        let algorithms = [choose(chunk_rows)?, choose((problem.m.max(1) - 1) % chunk_rows + 1)?];
        Ok(Self { context, handle, spec: *spec, scratch: Scratch::new(spec, chunk_rows), chunk_rows, algorithms })
    }

    /// Enqueues copies of the scales that are not in the library's layouts, and points `matmul` at them.
    fn stage_scales(&self, stream: Stream, operands: &Operands<'_>, matmul: &mut Matmul<'_>) -> Result<()> {
        let Operands { x_scale, w_scale, m: rows, token_stride, block_stride, .. } = *operands;
        let (context, problem, base) = (self.context, &self.spec.problem, matmul.workspace);
        let (m, blocks) = (padded_rows(problem, rows), problem.token_scales());
        let ([height, width], pitch) = match problem.weights {
            WeightFormat::Fp8 => ([problem.n.div_ceil(BLOCK), blocks], blocks.next_multiple_of(4)),
            _ => ([1, problem.n], problem.n),
        };
        if width != pitch || !w_scale.is_aligned(16) {
            matmul.w_scale = base.at(self.scratch.w_scale);
            context.pad_rows(stream, w_scale, matmul.w_scale, 4 * width, 4 * pitch, height)?;
        }
        if (rows, token_stride) != (m, 1) || (blocks > 1 && block_stride != m) || !x_scale.is_aligned(16) {
            matmul.x_scale = base.at(self.scratch.x_scale);
            if token_stride == 1 {
                context.copy_rows(stream, (x_scale, 4 * block_stride), (matmul.x_scale, 4 * m), 4 * rows, blocks)?;
            } else {
                for block in 0..blocks {
                    let (from, to) = (x_scale.at(4 * block * block_stride), matmul.x_scale.at(4 * block * m));
                    context.copy_rows(stream, (from, 4 * token_stride), (to, 4), 4, rows)?;
                }
            }
        }
        Ok(())
    }
}

impl Engine for Loaded {
    fn launch(&self, stream: Stream, operands: &Operands<'_>, scratch: Pointer<'_>) -> Result<()> {
        let Operands { x, x_scale, w, w_scale, bias, out, m: rows, n, bias_type, .. } = *operands;
        let (context, problem, base) = (self.context, &self.spec.problem, scratch.aligned_up(256));
        let mut matmul = Matmul { x, x_scale, w, w_scale, bias, out, workspace: base };
        if problem.weights != WeightFormat::Unquantized {
            self.stage_scales(stream, operands, &mut matmul)?;
        }
        if !bias.is_aligned(16) {
            matmul.bias = base.at(self.scratch.bias);
            context.pad_rows(stream, bias, matmul.bias, n * bias_type.bytes(), n * bias_type.bytes(), 1)?;
        }
        // The rows that pad M may hold anything: they reach only rows of the result that are not copied out.
        let (is_padded, k) = (padded_rows(problem, rows) != rows, problem.padded_k());
        if is_padded {
            (matmul.x, matmul.out) = (base.at(self.scratch.x), base.at(self.scratch.out));
            context.pad_rows(stream, x, matmul.x, k, k, rows)?;
        }
        self.handle.run(stream, &matmul, &self.algorithms[usize::from(rows != self.chunk_rows)])?;
        if is_padded { context.pad_rows(stream, matmul.out, out, 2 * n, 2 * n, rows) } else { Ok(()) }
    }
}
