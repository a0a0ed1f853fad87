//! The stand-alone quantiser.
#![allow(unsafe_code)]

use tilehone_core::{BLOCK, Dtype, Error, MX_GROUP, QuantScheme, QuantizeArgs, QuantizeSpec, Result, Stream};

use crate::runtime::{Context, Function, Geometry, Source, aligned};

const THREADS: usize = 256;
/// Runs of 128 values that a CTA takes.
const RUNS: usize = THREADS / 8;

#[derive(Clone, Copy)]
#[repr(C)]
struct Args {
    x: u64,
    codes: u64,
    scales: u64,
    rows: u32,
    columns: u32,
    code_columns: u32,
    row_stride: u32,
    group_stride: u32,
    blocks: u32,
}

pub fn source(scheme: QuantScheme, dtype: Dtype) -> Source {
    Source::new::<Args>("quantize", include_str!("quantize.cu"))
        .define("SCHEME", scheme as usize)
        .define("IN_TYPE", dtype as usize)
}

/// Every instance of the kernel.
pub fn sources() -> impl Iterator<Item = Source> {
    let schemes = [QuantScheme::Fp8Rows, QuantScheme::Fp8Blocks, QuantScheme::Mxfp8, QuantScheme::Mxfp4];
    schemes.into_iter().flat_map(|scheme| [Dtype::Bf16, Dtype::F16, Dtype::F32].map(|dtype| source(scheme, dtype)))
}

/// Where the quantiser writes.
#[derive(Debug, Clone, Copy)]
pub struct Output {
    pub codes: u64,
    /// Codes per row, up to the columns rounded up to 128. Those past the input's are zero.
    pub code_columns: usize,
    pub scales: u64,
    /// Elements between the scales of rows, and of groups.
    pub scale_strides: [usize; 2],
}

/// # Safety
/// `kernel` must be that of `spec`. `x`, aligned to four elements, and `to` must cover it and outlive the work.
pub unsafe fn launch(kernel: Function, stream: Stream, spec: &QuantizeSpec, x: u64, to: &Output) -> Result<()> {
    let blocks = spec.columns.div_ceil(BLOCK);
    let ctas = match spec.scheme {
        QuantScheme::Fp8Blocks => spec.rows.div_ceil(BLOCK) * blocks,
        _ => (spec.rows * blocks).div_ceil(RUNS),
    };
    let args = Args {
        x,
        codes: to.codes,
        scales: to.scales,
        rows: spec.rows as u32,
        columns: spec.columns as u32,
        code_columns: to.code_columns as u32,
        row_stride: to.scale_strides[0] as u32,
        group_stride: to.scale_strides[1] as u32,
        blocks: blocks as u32,
    };
    // SAFETY: the caller vouches for the memory, and the kernel asserts the size of `Args`.
    if ctas == 0 { Ok(()) } else { unsafe { kernel.launch(stream, &Geometry::new(ctas, THREADS), &[], &args) } }
}

pub fn run(context: &'static Context, stream: Stream, spec: &QuantizeSpec, args: &QuantizeArgs<'_>) -> Result<()> {
    spec.check(args, context.place())?;
    if spec.rows * spec.columns.div_ceil(BLOCK) >= 1 << 31 {
        return Err(Error::operand("x", "has over 2^31 runs of 128 values; quantise it in parts"));
    }
    let has_mx_scales = matches!(spec.scheme, QuantScheme::Mxfp8 | QuantScheme::Mxfp4);
    let per_load = if spec.columns.is_multiple_of(4) { 4 } else { 1 };
    let x = aligned("x", args.x, per_load * spec.dtype.bytes() as u64)?;
    let to = Output {
        codes: aligned("codes", args.codes.as_mem(), 4)?,
        code_columns: spec.columns,
        scales: aligned("scales", args.scales.as_mem(), if has_mx_scales { 1 } else { 4 })?,
        scale_strides: [spec.columns.div_ceil(if has_mx_scales { MX_GROUP } else { BLOCK }), 1],
    };
    // SAFETY: `check` proved each operand's size.
    unsafe { launch(context.function(&source(spec.scheme, spec.dtype))?, stream, spec, x, &to) }
}
