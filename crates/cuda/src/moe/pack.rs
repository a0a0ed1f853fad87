//! Packs a checkpoint's experts into the layout of `panel.cuh`.
#![allow(unsafe_code)]

use tilehone_core::{Error, ExpertLayout, ExpertWeights, MemMut, Result, Stream, WeightFormat};

use super::scheme::Panels;
use crate::runtime::{Context, Geometry, Regions, Source, aligned};

/// The bits that the kernel reports.
const NAN_CODE: u32 = 1;
const LOSSY: u32 = 2;

#[derive(Clone, Copy)]
#[repr(C)]
struct Args {
    codes: u64,
    scales: u64,
    bias: u64,
    panels: u64,
    factors: u64,
    packed_bias: u64,
    findings: u64,
    gated: u32,
    rows: u32,
    columns: u32,
    tiles: u32,
    blocks: u32,
    padding: u32,
}

pub fn source(panels: Panels) -> Source {
    panels.define(Source::new::<Args>("moe_pack", include_str!("pack.cu")))
}

/// One GEMM's weights within the packed buffer.
#[derive(Debug, Clone, Copy)]
pub struct Matrix {
    pub row_tiles: usize,
    pub blocks: usize,
    pub panels: u64,
    pub factors: u64,
    pub bias: Option<u64>,
    /// What one tile of rows takes in each of those three.
    pub tile_bytes: [usize; 3],
}

/// Both GEMMs' weights, and the buffer's size.
pub fn arrange(layout: &ExpertLayout) -> ([Matrix; 2], usize) {
    let (shape, mut regions) = (layout.shape, Regions::default());
    let [first, second] = Panels::counts(shape.model_dim, shape.inter_dim);
    let matrices = [(first, layout.bias1), (second, layout.bias2)].map(|([row_tiles, blocks], has_bias)| {
        let (panels, per_row_bytes) = (Panels { format: shape.format, folded: layout.folded }, 4 * Panels::ROWS);
        let factor_bytes = if shape.format == WeightFormat::Fp8 { 16 * blocks } else { per_row_bytes };
        let tile_bytes = [blocks * panels.bytes(), factor_bytes, if has_bias { per_row_bytes } else { 0 }];
        let [panels, factors, bias] = tile_bytes.map(|bytes| regions.take(shape.expert * row_tiles * bytes));
        Matrix { row_tiles, blocks, panels, factors, bias: has_bias.then_some(bias), tile_bytes }
    });
    (matrices, regions.bytes)
}

fn layout_of(weights: &ExpertWeights<'_>, folded: bool) -> ExpertLayout {
    let (bias1, bias2) = (weights.bias1.is_some(), weights.bias2.is_some());
    let layout = ExpertLayout { shape: weights.shape, bias1, bias2, folded, bytes: 0 };
    ExpertLayout { bytes: arrange(&layout).1, ..layout }
}

/// Refuses a layout that this back end would not have made, such as the CPU's.
pub fn check(layout: &ExpertLayout) -> Result<()> {
    if arrange(layout).1 != layout.bytes || !Panels::all(layout.shape.format).any(|form| form.folded == layout.folded) {
        return Err(Error::operand(
            "packed",
            "was not packed for a GPU; pack the experts on the device that runs them",
        ));
    }
    Ok(())
}

/// What a pass over the weights writes to.
#[derive(Clone, Copy)]
enum Output {
    /// Two u32s, one per GEMM.
    Findings(u64),
    Packed(u64),
}

/// Runs the kernel over both matrices, and waits.
///
/// # Safety
/// `weights` must have been checked, `layout` must be theirs, and `output` must be that large.
unsafe fn pass(
    context: &'static Context,
    stream: Stream,
    weights: &ExpertWeights<'_>,
    layout: &ExpertLayout,
    output: Output,
) -> Result<()> {
    let shape = weights.shape;
    let kernel = context.function(&source(Panels { format: shape.format, folded: layout.folded }))?;
    let scale_bytes = if shape.format == WeightFormat::Fp8 { 4 } else { 1 };
    let inputs = [
        (["w1", "w1_scale", "bias1"], weights.w1, weights.w1_scale, weights.bias1, [shape.inter_dim, shape.model_dim]),
        (["w2", "w2_scale", "bias2"], weights.w2, weights.w2_scale, weights.bias2, [shape.model_dim, shape.inter_dim]),
    ];
    for (index, ((names, codes, scales, bias, [rows, columns]), matrix)) in
        inputs.into_iter().zip(arrange(layout).0).enumerate()
    {
        let (packed, findings) = match output {
            Output::Findings(at) => (None, at + 4 * index as u64),
            Output::Packed(at) => (Some(at), 0),
        };
        let within = |offset: u64| packed.map_or(0, |at| at + offset);
        let args = Args {
            codes: aligned(names[0], codes, 4)?,
            scales: aligned(names[1], scales, scale_bytes)?,
            bias: bias.map_or(Ok(0), |bias| aligned(names[2], bias, 4))?,
            panels: within(matrix.panels),
            factors: within(matrix.factors),
            packed_bias: matrix.bias.map_or(0, within),
            findings,
            gated: (index == 0).into(),
            rows: rows as u32,
            columns: columns as u32,
            tiles: matrix.row_tiles as u32,
            blocks: matrix.blocks as u32,
            padding: 0,
        };
        let geometry = Geometry { grid: [matrix.row_tiles * Panels::ROWS / 8, shape.expert], ..Geometry::new(0, 256) };
        // SAFETY: the caller vouches for the sizes, and the work is waited for below.
        unsafe { kernel.launch(stream, &geometry, &[], &args) }?;
    }
    context.synchronize(stream)
}

/// Measures what folding would lose, and folds unless some row would lose over 0.001.
pub fn layout(context: &'static Context, stream: Stream, weights: &ExpertWeights<'_>) -> Result<ExpertLayout> {
    weights.check(context.place())?;
    let trial = layout_of(weights, weights.shape.format != WeightFormat::Fp8);
    let (mut findings, mut on_device) = ([0u32; 2], context.alloc(8)?);
    context.upload(bytemuck::bytes_of(&findings), &on_device.mem_mut())?;
    // SAFETY: the weights were just checked, and `on_device` holds two u32s.
    unsafe { pass(context, stream, weights, &trial, Output::Findings(on_device.mem().address())) }?;
    context.download(on_device.mem(), bytemuck::bytes_of_mut(&mut findings))?;
    if let Some((name, _)) = ["w1", "w2"].into_iter().zip(findings).find(|(_, found)| found & NAN_CODE != 0) {
        return Err(Error::operand(
            name,
            "holds the byte 0x7F or 0xFF, which is NaN in e4m3fn; FNUZ weights are not supported",
        ));
    }
    Ok(layout_of(weights, trial.folded && (findings[0] | findings[1]) & LOSSY == 0))
}

pub fn pack(
    context: &'static Context,
    stream: Stream,
    weights: &ExpertWeights<'_>,
    layout: &ExpertLayout,
    packed: &MemMut<'_>,
) -> Result<()> {
    weights.check(context.place())?;
    check(layout)?;
    if *layout != layout_of(weights, layout.folded) {
        return Err(Error::operand("packed", "has the layout of other weights"));
    }
    packed.as_mem().expect("packed", context.place(), layout.bytes)?;
    let output = Output::Packed(aligned("packed", packed.as_mem(), 16)?);
    // SAFETY: the weights, the layout and the buffer were just checked against each other.
    unsafe { pass(context, stream, weights, layout, output) }
}
