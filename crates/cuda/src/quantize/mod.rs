//! The stand-alone quantiser.

use tilehone_core::{BLOCK, Dtype, Error, QuantScheme, QuantizeArgs, QuantizeSpec, Result, Stream, WHOLE_ROW};

use crate::runtime::args::kernel_struct;
use crate::runtime::{Context, Function, Geometry, Pointer, Source};

const THREADS: usize = 256;
/// Runs of 128 values that a CTA takes.
const RUNS: usize = THREADS / 8;
/// Where a whole row has one scale, the runs that eight threads keep in registers, and the most threads for a row.
const HELD_RUNS: usize = 2;
const ROW_THREADS: usize = 512;

kernel_struct! {
    struct Args<'a> {
        x: Pointer<'a>, codes: Pointer<'a>, scales: Pointer<'a>,
        rows: usize, columns: usize, code_columns: usize, row_stride: usize, group_stride: usize, blocks: usize,
    }
}

pub fn source(scheme: QuantScheme, dtype: Dtype, gated: bool) -> Source {
    Source::new::<Args>("quantize", include_str!("quantize.cu"))
        .define("ELEMENT", scheme.element as usize)
        .define("SCALE", scheme.scale as usize)
        .define("GROUP_ROWS", scheme.group.0)
        .define("GROUP_COLUMNS", scheme.group.1)
        .define("UE8M0", scheme.ue8m0)
        .define("IN_TYPE", dtype as usize)
        .define("GATED", gated)
        .define("HELD_RUNS", HELD_RUNS)
        .define("ROW_THREADS", ROW_THREADS)
}

/// Every instance of the kernel that stands alone.
pub fn sources() -> impl Iterator<Item = Source> {
    QuantScheme::all().flat_map(|scheme| Dtype::ALL.map(|dtype| source(scheme, dtype, false)))
}

/// Where the quantiser writes.
#[derive(Debug, Clone, Copy)]
pub struct Output<'a> {
    pub codes: Pointer<'a>,
    /// Codes per row, up to the columns rounded up to 128. Those past the input's are zero.
    pub code_columns: usize,
    pub scales: Pointer<'a>,
    /// Elements between the scales of rows, and of groups.
    pub scale_strides: [usize; 2],
}

/// Enqueues `kernel`, which must be that of `spec`. `x` is aligned to four elements.
pub fn launch(kernel: Function, stream: Stream, spec: &QuantizeSpec, x: Pointer<'_>, to: Output<'_>) -> Result<()> {
    let (QuantizeSpec { rows, columns, .. }, blocks) = (*spec, spec.columns.div_ceil(BLOCK));
    let (ctas, threads) = match spec.scheme.group {
        (1, WHOLE_ROW) => (rows, (32 * blocks.div_ceil(4 * HELD_RUNS)).min(ROW_THREADS)),
        (1, _) => ((rows * blocks).div_ceil(RUNS), THREADS),
        (height, _) => (rows.div_ceil(height) * blocks, THREADS),
    };
    let Output { codes, code_columns, scales, scale_strides: [row_stride, group_stride] } = to;
    let args = Args { x, codes, scales, rows, columns, code_columns, row_stride, group_stride, blocks };
    if rows * columns == 0 { Ok(()) } else { kernel.launch(stream, &Geometry::new(ctas, threads), &[], &args) }
}

pub fn run(context: &'static Context, stream: Stream, spec: &QuantizeSpec, args: &QuantizeArgs<'_>) -> Result<()> {
    spec.check(args, context.place())?;
    if spec.rows * spec.columns.div_ceil(BLOCK) >= 1 << 31 {
        return Err(Error::operand("x", "has over 2^31 runs of 128 values; quantise it in parts"));
    }
    let per_load = if spec.columns.is_multiple_of(4) { 4 } else { 1 };
    let x = context.pointer("x", args.x, per_load * spec.dtype.bytes())?;
    let to = Output {
        codes: context.pointer("codes", args.codes.as_mem(), 4)?,
        code_columns: spec.columns,
        scales: context.pointer("scales", args.scales.as_mem(), spec.scheme.scale.describe().bytes)?,
        scale_strides: [spec.columns.div_ceil(spec.scheme.group.1), 1],
    };
    launch(context.function(&source(spec.scheme, spec.dtype, false))?, stream, spec, x, to)
}
