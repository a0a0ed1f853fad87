//! A GEMM call from its operands to its launches, whatever the kernel: checks, staging and chunks.

use tilehone_core::{Args, Dtype, GemmArgs, GemmInput, GemmSpec, Plan, QuantizeSpec, Result, Stream};

use super::form::row_blocks;
use super::operands::{Engine, Operands};
use super::{Config, cublaslt, mma, stream, tile};
use crate::chip::Chip;
use crate::quantize;
use crate::runtime::{Context, Function, Pointer, Regions};

/// The most that a call uses beyond its operands, less what rounding regions up may add.
const WORKSPACE_LIMIT: usize = 64_000_000 - 4096;
/// Keeps a grid of 8-token tiles within the driver's 65,535.
const MOST_ROWS: usize = 1 << 18;

/// How tokens reach the kernel. They pass through the workspace if they must be quantised or padded to whole K blocks,
/// and then in chunks if there are many.
#[derive(Debug, Clone, Copy)]
pub struct Staging {
    pub chunk_rows: usize,
    /// The strides of the scales that the kernel reads.
    pub scale_strides: [usize; 2],
    copies_codes: bool,
    scales_at: usize,
    scratch_at: usize,
    pub bytes: usize,
}

impl Staging {
    pub fn new(chip: Chip, spec: &GemmSpec, config: Config) -> Self {
        let problem = &spec.problem;
        let quantizes = config.needs_quantizer(chip, spec).is_some();
        let copies_codes = quantizes || problem.k != problem.padded_k();
        let code_bytes = if copies_codes { problem.batch * problem.padded_k() } else { 0 };
        let scale_bytes = if quantizes { 4 * problem.token_scales() } else { 0 };
        let scratch =
            |rows| if matches!(config, Config::Cublaslt(_)) { cublaslt::Scratch::new(spec, rows).bytes } else { 0 };
        let row_bytes = code_bytes + scale_bytes + (scratch(1024) - scratch(0)).div_ceil(1024);
        let most = (WORKSPACE_LIMIT.saturating_sub(scratch(0)) / row_bytes.max(1)).min(MOST_ROWS);
        // Chunks are even, and whole tiles of every height where they are large enough for that to matter.
        let granule = if most >= 3072 { 768 } else { 4 };
        let most = (most / granule).max(1) * granule;
        let chunk_rows = if problem.m <= most {
            problem.m.max(1)
        } else {
            problem.m.div_ceil(problem.m.div_ceil(most)).next_multiple_of(granule)
        };
        let padded_rows = chunk_rows.next_multiple_of(4);
        let mut regions = Regions::default();
        regions.take(chunk_rows * code_bytes);
        let (scales_at, scratch_at) = (regions.take(padded_rows * scale_bytes), regions.take(scratch(chunk_rows)));
        let scale_strides = match spec.input {
            GemmInput::Quantized { scale_strides } => scale_strides,
            GemmInput::Values(_) => [1, padded_rows],
        };
        let bytes = if problem.m == 0 { 0 } else { regions.bytes };
        Self { chunk_rows, scale_strides, copies_codes, scales_at, scratch_at, bytes }
    }
}

pub struct GemmPlan {
    context: &'static Context,
    spec: GemmSpec,
    staging: Staging,
    quantizer: Option<(Function, QuantizeSpec)>,
    engine: Box<dyn Engine>,
}

impl GemmPlan {
    pub fn new(context: &'static Context, spec: &GemmSpec, config: Config) -> Result<Self> {
        config.fits(&spec.problem)?;
        let staging = Staging::new(context.chip, spec, config);
        let engine: Box<dyn Engine> = match config {
            Config::Stream(config) => Box::new(stream::Loaded::new(context, config, spec)?),
            Config::Tile(config) => Box::new(tile::Loaded::new(context, config, spec, staging.scale_strides)?),
            Config::Mma(config) => Box::new(mma::Loaded::new(context, config, spec)?),
            Config::Cublaslt(_) => {
                Box::new(cublaslt::Loaded::new(context, spec, staging.chunk_rows, staging.scale_strides)?)
            }
        };
        // A batch of FP8 has whole blocks, so its matrices' parts of a token are quantised as one row.
        let quantizer = |(scheme, dtype)| {
            let kernel = context.function(&quantize::source(scheme, dtype, spec.gated))?.beside_big_kernels()?;
            Ok((
                kernel,
                QuantizeSpec { scheme, dtype, rows: spec.problem.m, columns: spec.problem.batch * spec.problem.k },
            ))
        };
        let quantized = spec.problem.token_scheme(spec.ue8m0).zip(config.needs_quantizer(context.chip, spec));
        let quantizer = quantized.map(quantizer).transpose()?;
        Ok(Self { context, spec: *spec, staging, quantizer, engine })
    }

    /// Checks the operands, and describes them whole and unstaged.
    fn bind<'a>(&self, args: &'a GemmArgs<'_>) -> Result<Operands<'a>> {
        let (context, spec, problem) = (self.context, &self.spec, &self.spec.problem);
        spec.check(args, context.place(), self.staging.bytes)?;
        let bias_type = spec.bias.unwrap_or(Dtype::F32);
        Ok(Operands {
            x: context.pointer("x", args.x, 16)?,
            w: context.pointer("w", args.w, 16)?,
            x_scale: context.pointer("x_scale", args.x_scale, 4)?,
            w_scale: context.pointer("w_scale", args.w_scale, 4)?,
            bias: context.pointer("bias", args.bias, bias_type.bytes())?,
            out: context.pointer("out", args.out.as_mem(), 16)?,
            m: problem.m,
            n: problem.batch * problem.n,
            k_blocks: row_blocks(problem),
            token_stride: self.staging.scale_strides[0],
            block_stride: self.staging.scale_strides[1],
            out_type: spec.out,
            bias_type,
            constant_weights: spec.constant_weights.into(),
        })
    }

    /// Enqueues the chunk of tokens that starts at `first`.
    fn run_chunk(&self, stream: Stream, whole: &Operands<'_>, workspace: Pointer<'_>, first: usize) -> Result<()> {
        let (problem, staging) = (&self.spec.problem, &self.staging);
        let rows = staging.chunk_rows.min(problem.m - first);
        let (x, x_scale) = match self.spec.input {
            GemmInput::Values(dtype) => {
                let x_scale = if self.quantizer.is_some() { workspace.at(staging.scales_at) } else { Pointer::NULL };
                (whole.x.at(first * self.spec.strides()[0] * dtype.bytes()), x_scale)
            }
            GemmInput::Quantized { scale_strides } => {
                (whole.x.at(first * self.spec.strides()[0]), whole.x_scale.at(first * scale_strides[0] * 4))
            }
        };
        let (codes, out) =
            (if staging.copies_codes { workspace } else { x }, whole.out.at(first * whole.n * self.spec.out.bytes()));
        if let Some((kernel, spec)) = self.quantizer {
            let (code_columns, scale_strides) = (problem.batch * problem.padded_k(), staging.scale_strides);
            let to = quantize::Output { codes, code_columns, scales: x_scale, scale_strides };
            quantize::launch(kernel, stream, &QuantizeSpec { rows, ..spec }, x, to)?;
        } else if staging.copies_codes {
            self.context.pad_rows(stream, x, codes, problem.k, problem.padded_k(), rows)?;
        }
        let chunk = Operands { x: codes, x_scale, out, m: rows, ..*whole };
        self.engine.launch(stream, &chunk, workspace.at(staging.scratch_at))
    }
}

impl Plan for GemmPlan {
    fn workspace_bytes(&self) -> usize {
        self.staging.bytes
    }

    fn run(&self, stream: Stream, args: Args<'_>) -> Result<()> {
        let Args::Gemm(args) = &args else { return Err(args.mismatch()) };
        let whole = self.bind(args)?;
        let workspace = (self.staging.bytes > 0).then(|| args.workspace.as_mem());
        let workspace = self.context.pointer("workspace", workspace, 16)?;
        let mut firsts = (0..self.spec.problem.m).step_by(self.staging.chunk_rows);
        firsts.try_for_each(|first| self.run_chunk(stream, &whole, workspace, first))
    }
}
