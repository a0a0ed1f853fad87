//! Packs a checkpoint's experts into the layout of `panel.cuh`.

use tilehone_core::{Error, ExpertLayout, ExpertWeights, MemMut, Result, Scale, Stream};

use crate::formats::Panels;
use crate::runtime::args::kernel_struct;
use crate::runtime::{Context, Geometry, Pointer, Regions, Source};

/// The bits that the kernel reports.
const NAN_CODE: u8 = 1;
const LOSSY: u8 = 2;
const BAD_ZERO_POINT: u8 = 4;

kernel_struct! {
    struct Args<'a> {
        codes: Pointer<'a>, scales: Pointer<'a>, zeros: Pointer<'a>, global_scales: Pointer<'a>, bias: Pointer<'a>,
        panels: Pointer<'a>, factors: Pointer<'a>, packed_bias: Pointer<'a>, findings: Pointer<'a>,
        gated: u32, rows: usize, columns: usize, tiles: usize, blocks: usize,
    }
}

pub fn source(panels: Panels) -> Source {
    let source = match panels.scheme().scale {
        Scale::E8m0 => Source::new::<Args>("moe_pack_mx", include_str!("pack_mx.cu")),
        _ => Source::new::<Args>("moe_pack", include_str!("pack.cu")),
    };
    panels.define(source).define("NAN_CODE", NAN_CODE).define("LOSSY", LOSSY).define("BAD_ZERO_POINT", BAD_ZERO_POINT)
}

/// One GEMM's weights within the packed buffer.
#[derive(Debug, Clone, Copy)]
pub struct Matrix {
    pub row_tiles: usize,
    pub blocks: usize,
    pub panels: usize,
    pub factors: usize,
    pub bias: Option<usize>,
    /// What one tile of rows takes in each of those three.
    pub tile_bytes: [usize; 3],
}

/// Both GEMMs' weights, and the buffer's size.
pub fn arrange(layout: &ExpertLayout, panels: Panels) -> ([Matrix; 2], usize) {
    let (shape, mut regions, [per_panel, per_tile]) = (layout.shape, Regions::default(), panels.factor_bytes());
    let [first, second] = Panels::counts(shape.model_dim, shape.inter_dim);
    let matrices = [(first, layout.bias1), (second, layout.bias2)].map(|([row_tiles, blocks], has_bias)| {
        let bias_bytes = if has_bias { 4 * Panels::ROWS } else { 0 };
        let tile_bytes = [blocks * panels.bytes(), blocks * per_panel + per_tile, bias_bytes];
        let [panels, factors, bias] = tile_bytes.map(|bytes| regions.take(shape.expert * row_tiles * bytes));
        Matrix { row_tiles, blocks, panels, factors, bias: has_bias.then_some(bias), tile_bytes }
    });
    (matrices, regions.bytes)
}

fn layout_of(weights: &ExpertWeights<'_>, panels: Panels) -> ExpertLayout {
    let (bias1, bias2) = (weights.bias1.is_some(), weights.bias2.is_some());
    let layout = ExpertLayout { shape: weights.shape, bias1, bias2, folded: panels.is_folded(), bytes: 0 };
    ExpertLayout { bytes: arrange(&layout, panels).1, ..layout }
}

/// The form that a layout describes. Refuses one that this back end would not have made, such as the CPU's.
pub fn panels_of(layout: &ExpertLayout) -> Result<Panels> {
    layout.shape.validate()?;
    let is_described =
        |&panels: &Panels| panels.is_folded() == layout.folded && arrange(layout, panels).1 == layout.bytes;
    Panels::of_variant(layout.shape.format, layout.shape.variant).find(is_described).ok_or_else(|| {
        Error::operand("packed", "was not packed for a GPU; pack the experts on the device that runs them")
    })
}

/// What a pass over the weights writes to.
#[derive(Clone, Copy)]
enum Output<'a> {
    /// Two u32s, one per GEMM.
    Findings(Pointer<'a>),
    Packed(Pointer<'a>),
}

/// Runs the kernel over both matrices of weights that have been checked, and waits.
fn pass(
    context: &'static Context,
    stream: Stream,
    weights: &ExpertWeights<'_>,
    panels: Panels,
    output: Output<'_>,
) -> Result<()> {
    let (shape, kernel) = (weights.shape, context.function(&source(panels))?);
    let (names, tensors) = (shape.tensors().map(|tensor| tensor.name), weights.tensors());
    let sizes = [[shape.inter_dim, shape.model_dim], [shape.model_dim, shape.inter_dim]];
    for (index, matrix) in arrange(&layout_of(weights, panels), panels).0.into_iter().enumerate() {
        // The two GEMMs' tensors alternate.
        let tensor = |kind: usize, align| context.pointer(names[2 * kind + index], tensors[2 * kind + index], align);
        let [rows, columns] = sizes[index];
        let (packed, findings) = match output {
            Output::Findings(findings) => (None, findings.at(4 * index)),
            Output::Packed(packed) => (Some(packed), Pointer::NULL),
        };
        let within = |offset: usize| packed.map_or(Pointer::NULL, |packed| packed.at(offset));
        let args = Args {
            codes: tensor(0, 4)?,
            scales: tensor(1, shape.scheme().scale.describe().bytes)?,
            bias: tensor(2, 4)?,
            zeros: tensor(3, 1)?,
            global_scales: tensor(4, 4)?,
            panels: within(matrix.panels),
            factors: within(matrix.factors),
            packed_bias: matrix.bias.map_or(Pointer::NULL, within),
            findings,
            gated: (index == 0).into(),
            rows,
            columns,
            tiles: matrix.row_tiles,
            blocks: matrix.blocks,
        };
        let geometry = Geometry { grid: [matrix.row_tiles * Panels::ROWS / 8, shape.expert], ..Geometry::new(0, 256) };
        kernel.launch(stream, &geometry, &[], &args)?;
    }
    context.synchronize(stream)
}

/// Measures what folding would lose, and folds unless some row would lose over 0.001.
pub fn layout(context: &'static Context, stream: Stream, weights: &ExpertWeights<'_>) -> Result<ExpertLayout> {
    weights.check(context.place())?;
    let forms = Vec::from_iter(Panels::of_variant(weights.shape.format, weights.shape.variant));
    let (mut findings, mut on_device) = ([0u32; 2], context.alloc(8)?);
    context.upload(bytemuck::bytes_of(&findings), &on_device.mem_mut())?;
    let output = Output::Findings(context.pointer("findings", on_device.mem(), 4)?);
    pass(context, stream, weights, forms[0], output)?;
    context.download(on_device.mem(), bytemuck::bytes_of_mut(&mut findings))?;
    let found = |bit: u8| findings.iter().position(|found| found & u32::from(bit) != 0);
    if let Some(matrix) = found(NAN_CODE) {
        let problem = "holds the byte 0x7F or 0xFF, which is NaN in e4m3fn; FNUZ weights are not supported";
        return Err(Error::operand(["w1", "w2"][matrix], problem));
    }
    if let Some(matrix) = found(BAD_ZERO_POINT) {
        return Err(Error::operand(["w1_zero", "w2_zero"][matrix], "holds a zero point over 15; give one to a byte"));
    }
    let panels = forms.into_iter().find(|panels| !panels.is_folded() || found(LOSSY).is_none());
    Ok(layout_of(weights, panels.expect("every format has a form that loses nothing")))
}

pub fn pack(
    context: &'static Context,
    stream: Stream,
    weights: &ExpertWeights<'_>,
    layout: &ExpertLayout,
    packed: &MemMut<'_>,
) -> Result<()> {
    weights.check(context.place())?;
    let panels = panels_of(layout)?;
    if *layout != layout_of(weights, panels) {
        return Err(Error::operand("packed", "has the layout of other weights"));
    }
    packed.as_mem().expect("packed", context.place(), layout.bytes)?;
    pass(context, stream, weights, panels, Output::Packed(context.pointer("packed", packed.as_mem(), 16)?))
}
