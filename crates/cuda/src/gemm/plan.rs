//! A GEMM call from its operands to its launches, whatever the kernel: checks, staging and chunks.
#![allow(unsafe_code)]

use tilehone_core::{Dtype, GemmArgs, GemmInput, GemmPlan, GemmSpec, QuantScheme, QuantizeSpec, Result, Stream};

use super::operands::{Engine, Operands};
use super::{Config, cublaslt, mma, stream, tile};
use crate::chip::Chip;
use crate::quantize;
use crate::runtime::{Context, Function, Regions, aligned};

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
    scales_at: u64,
    scratch_at: u64,
    pub bytes: usize,
}

impl Staging {
    pub fn new(chip: Chip, spec: &GemmSpec, config: Config) -> Self {
        let problem = &spec.problem;
        let quantizes = config.needs_quantizer(chip, spec).is_some();
        let copies_codes = quantizes || problem.k != problem.padded_k();
        let code_bytes = if copies_codes { problem.padded_k() } else { 0 };
        let scale_bytes = if quantizes { 4 * problem.k_blocks() } else { 0 };
        let scratch = |rows| if config == Config::Cublaslt { cublaslt::Scratch::new(spec, rows).bytes } else { 0 };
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

pub struct Plan {
    context: &'static Context,
    spec: GemmSpec,
    staging: Staging,
    quantizer: Option<(Function, Dtype)>,
    engine: Box<dyn Engine>,
}

impl Plan {
    pub fn new(context: &'static Context, spec: &GemmSpec, config: Config) -> Result<Self> {
        config.fits(&spec.problem)?;
        let (staging, layout) = (Staging::new(context.chip, spec, config), spec.problem.layout);
        let engine: Box<dyn Engine> = match config {
            Config::Stream(config) => Box::new(stream::Loaded::new(context, config, spec)?),
            Config::Tile(config) => Box::new(tile::Loaded::new(context, config, spec, staging.scale_strides)?),
            Config::Mma(config) => Box::new(mma::Loaded { kernel: context.function(&config.source(layout))?, config }),
            Config::Cublaslt => Box::new(cublaslt::Loaded::new(context, spec, &staging)?),
        };
        let quantizer = |dtype| {
            Ok((context.function(&quantize::source(QuantScheme::Fp8Rows, dtype))?.beside_big_kernels()?, dtype))
        };
        let quantizer = config.needs_quantizer(context.chip, spec).map(quantizer).transpose()?;
        Ok(Self { context, spec: *spec, staging, quantizer, engine })
    }

    /// Checks the operands, and describes them whole and unstaged.
    fn bind(&self, args: &GemmArgs<'_>) -> Result<Operands> {
        let (spec, problem) = (&self.spec, &self.spec.problem);
        spec.check(args, self.context.place(), self.staging.bytes)?;
        let bias_type = spec.bias.unwrap_or(Dtype::F32);
        Ok(Operands {
            x: aligned("x", args.x, 16)?,
            w: aligned("w", args.w, 16)?,
            x_scale: args.x_scale.map_or(Ok(0), |scale| aligned("x_scale", scale, 4))?,
            w_scale: aligned("w_scale", args.w_scale, 4)?,
            bias: args.bias.map_or(Ok(0), |bias| aligned("bias", bias, bias_type.bytes() as u64))?,
            out: aligned("out", args.out.as_mem(), 16)?,
            m: problem.m as u32,
            n: problem.n as u32,
            k_blocks: problem.k_blocks() as u32,
            token_stride: self.staging.scale_strides[0] as u32,
            block_stride: self.staging.scale_strides[1] as u32,
            out_type: spec.out as u32,
            bias_type: bias_type as u32,
            constant_weights: spec.constant_weights.into(),
        })
    }

    /// Enqueues the chunk of tokens that starts at `first`.
    ///
    /// # Safety
    /// `whole` must come from `bind`, and `workspace` from the same operands.
    unsafe fn run_chunk(&self, stream: Stream, whole: &Operands, workspace: u64, first: usize) -> Result<()> {
        let (problem, staging) = (&self.spec.problem, &self.staging);
        let rows = staging.chunk_rows.min(problem.m - first);
        let x = whole.x + (first * problem.k * self.quantizer.map_or(1, |(_, dtype)| dtype.bytes())) as u64;
        let mut chunk = Operands {
            x: if staging.copies_codes { workspace } else { x },
            x_scale: whole.x_scale + (first * staging.scale_strides[0] * 4) as u64,
            out: whole.out + (first * problem.n * 2) as u64,
            m: rows as u32,
            ..*whole
        };
        if let Some((kernel, dtype)) = self.quantizer {
            chunk.x_scale = workspace + staging.scales_at;
            let spec = QuantizeSpec { scheme: QuantScheme::Fp8Rows, dtype, rows, columns: problem.k };
            let (code_columns, scale_strides) = (problem.padded_k(), staging.scale_strides);
            let to = quantize::Output { codes: chunk.x, code_columns, scales: chunk.x_scale, scale_strides };
            // SAFETY: these rows lie within `x`, and `Staging` sized the workspace for a chunk of them.
            unsafe { quantize::launch(kernel, stream, &spec, x, &to) }?;
        } else if staging.copies_codes {
            // SAFETY: as above.
            unsafe { self.context.pad_rows(stream, x, chunk.x, problem.k, problem.padded_k(), rows) }?;
        }
        // SAFETY: the chunk lies within the operands and the workspace, and its rows are whole K blocks.
        unsafe { self.engine.launch(stream, &chunk, workspace + staging.scratch_at) }
    }
}

impl GemmPlan for Plan {
    fn workspace_bytes(&self) -> usize {
        self.staging.bytes
    }

    fn run(&self, stream: Stream, args: GemmArgs<'_>) -> Result<()> {
        let whole = self.bind(&args)?;
        let workspace = if self.staging.bytes == 0 { 0 } else { aligned("workspace", args.workspace.as_mem(), 16)? };
        let mut firsts = (0..self.spec.problem.m).step_by(self.staging.chunk_rows);
        // SAFETY: `bind` proved each operand's place, size and alignment.
        firsts.try_for_each(|first| unsafe { self.run_chunk(stream, &whole, workspace, first) })
    }
}
