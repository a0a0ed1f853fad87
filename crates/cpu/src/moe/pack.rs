//! Packed experts: the checkpoint's rows, with each expert's parts together.

use std::ops::Range;

use tilehone_core::{
    BLOCK, E4m3, Error, ExpertLayout, ExpertShape, ExpertWeights, Mem, MemMut, Place, QuantScheme, Result,
    WeightFormat, WeightLayout,
};

use crate::gemm::pad_rows;
use crate::host::advise_huge_pages;
use crate::pool::Pool;
use crate::weights::Weights;
use crate::workspace::LINE_BYTES;

/// Where one matrix lies in an expert's bytes.
#[derive(Debug, Clone)]
struct Part {
    rows: usize,
    columns: usize,
    /// Columns from one row to the next.
    stride: usize,
    /// Its codes, scales, bias, zero points and global scale.
    tensors: [Range<usize>; 5],
}

/// Where everything lies in the packed buffer.
#[derive(Debug, Clone)]
pub struct Packing {
    scheme: QuantScheme,
    /// Gate, up and down.
    parts: [Part; 3],
    expert_bytes: usize,
}

/// Whether rows are padded to whole blocks. Otherwise a last block runs on into the next row, as [`Weights`] allows.
const fn pads_rows(format: WeightFormat) -> bool {
    matches!(format, WeightFormat::Fp8 | WeightFormat::Mxfp4 | WeightFormat::Mxfp8)
}

impl Packing {
    fn new(shape: &ExpertShape, bias1: bool, bias2: bool) -> Self {
        let (ExpertShape { model_dim, inter_dim, format, variant, .. }, scheme) = (*shape, shape.scheme());
        let mut end = 0;
        let mut next = |bytes: usize| {
            let range = end..end + bytes;
            end = range.end.next_multiple_of(LINE_BYTES);
            range
        };
        let matrices = [(inter_dim, model_dim, bias1), (inter_dim, model_dim, bias1), (model_dim, inter_dim, bias2)];
        let parts = matrices.map(|(rows, columns, biased)| {
            let padded = columns.next_multiple_of(BLOCK);
            let stride = if pads_rows(format) { padded } else { columns };
            // The last row is padded in every format, since no row follows it.
            let bytes = [
                (rows - 1) * scheme.row_bytes(stride) + scheme.row_bytes(padded),
                scheme.scale_bytes(rows, stride) + scheme.scale_bytes(1, padded) - scheme.scale_bytes(1, stride),
                if biased { rows * 4 } else { 0 },
                if variant.zero_points { scheme.scale_shape(rows, columns).iter().product() } else { 0 },
                if format.has_global_scale() { 4 } else { 0 },
            ];
            Part { rows, columns, stride, tensors: bytes.map(&mut next) }
        });
        Self { scheme, parts, expert_bytes: end }
    }

    /// Refuses a layout that another back end chose.
    pub fn of(layout: &ExpertLayout) -> Result<Self> {
        let packing = Self::new(&layout.shape, layout.bias1, layout.bias2);
        if layout.folded || layout.bytes != layout.shape.expert * packing.expert_bytes {
            return Err(Error::operand("packed", "was not packed for the cpu; pack the weights where they will run"));
        }
        Ok(packing)
    }

    /// An expert's gate, up and down matrices.
    pub fn matrices<'a>(&self, packed: &'a [u8], expert: usize) -> [Weights<'a>; 3] {
        let bytes = &packed[expert * self.expert_bytes..];
        self.parts.each_ref().map(|part| {
            let [codes, scales, _, zeros, global_scale] = part.tensors.clone().map(|range| &bytes[range]);
            Weights::new(self.scheme, WeightLayout::Plain, [codes, scales], [part.rows, part.stride])
                .with_extras(zeros, global_scale)
        })
    }

    /// Their f32 biases from row `first`, each empty if there is none.
    pub fn biases<'a>(&self, packed: &'a [u8], expert: usize, first: usize) -> [&'a [[u8; 4]]; 3] {
        let bytes = &packed[expert * self.expert_bytes..];
        self.parts.each_ref().map(|part| {
            let [_, _, bias, ..] = part.tensors.clone();
            bytes[bias].as_chunks().0.get(first..).unwrap_or_default()
        })
    }
}

/// The layout of weights whose sizes and values are valid.
pub fn layout(weights: &ExpertWeights<'_>) -> Result<ExpertLayout> {
    let layout = sized(weights)?;
    let experts = weights.shape.expert;
    for (name, zeros) in [("w1_zero", weights.w1_zero), ("w2_zero", weights.w2_zero)] {
        refuse(name, zeros, experts, |zero| zero > 15, "but a zero point must be from 0 to 15")?;
    }
    // Rows that are not padded are read past their ends, so these formats' e4m3 bytes must be finite.
    let e4m3: &[_] = match weights.shape.format {
        WeightFormat::Fp8Channel => &[("w1", weights.w1), ("w2", weights.w2)],
        WeightFormat::Nvfp4 => &[("w1_scale", weights.w1_scale), ("w2_scale", weights.w2_scale)],
        _ => &[],
    };
    for &(name, bytes) in e4m3 {
        let problem = "which is NaN in e4m3fn; FNUZ weights are not supported";
        refuse(name, Some(bytes), experts, |byte| E4m3(byte).is_nan(), problem)?;
    }
    Ok(layout)
}

fn sized(weights: &ExpertWeights<'_>) -> Result<ExpertLayout> {
    weights.check(Place::Host)?;
    let (shape, bias1, bias2) = (weights.shape, weights.bias1.is_some(), weights.bias2.is_some());
    let bytes = shape.expert * Packing::new(&shape, bias1, bias2).expert_bytes;
    Ok(ExpertLayout { shape, bias1, bias2, folded: false, bytes })
}

/// Reports the first byte of the operand `name` that `is_bad`.
fn refuse(
    name: &'static str,
    operand: Option<Mem<'_>>,
    experts: usize,
    is_bad: impl Fn(u8) -> bool,
    problem: &str,
) -> Result<()> {
    let bytes = host_bytes(name, operand)?;
    // A fold vectorises, and a search does not.
    let is_spoilt = bytes.iter().fold(false, |found, &byte| found | is_bad(byte));
    let Some(index) = is_spoilt.then(|| bytes.iter().position(|&byte| is_bad(byte))).flatten() else { return Ok(()) };
    let (byte, expert) = (bytes[index], index / (bytes.len() / experts));
    Err(Error::operand(name, format!("holds the byte {byte} ({byte:#04X}) in expert {expert}, {problem}")))
}

fn host_bytes<'a>(name: &'static str, operand: Option<Mem<'a>>) -> Result<&'a [u8]> {
    operand.map_or(Ok(&[]), |bytes| bytes.host(name))
}

pub fn pack(pool: &Pool, weights: &ExpertWeights<'_>, given: &ExpertLayout, packed: MemMut<'_>) -> Result<()> {
    if *given != sized(weights)? {
        return Err(Error::operand("layout", "was chosen for other weights, or by another device"));
    }
    packed.as_mem().expect("packed", Place::Host, given.bytes)?;
    let (packing, scheme) = (Packing::of(given)?, weights.shape.scheme());
    let first = [
        weights.w1.host("w1")?,
        weights.w1_scale.host("w1_scale")?,
        host_bytes("bias1", weights.bias1)?,
        host_bytes("w1_zero", weights.w1_zero)?,
        host_bytes("w1_global_scale", weights.w1_global_scale)?,
    ];
    let second = [
        weights.w2.host("w2")?,
        weights.w2_scale.host("w2_scale")?,
        host_bytes("bias2", weights.bias2)?,
        host_bytes("w2_zero", weights.w2_zero)?,
        host_bytes("w2_global_scale", weights.w2_global_scale)?,
    ];
    let packed = packed.host("packed")?;
    advise_huge_pages(packed);
    let one = scheme.scale.encode(1.0);
    let experts = packed.chunks_exact_mut(packing.expert_bytes).enumerate();
    pool.run(given.bytes, experts, |(expert, to)| {
        let count = weights.shape.expert;
        let sources = [(first, 2 * expert, 2 * count), (first, 2 * expert + 1, 2 * count), (second, expert, count)];
        to.fill(0);
        for (part, (stacks, index, count)) in packing.parts.iter().zip(sources) {
            let widths = [part.columns, part.stride];
            let paddings = [
                (widths.map(|width| scheme.row_bytes(width)), &[0][..]),
                (widths.map(|width| scheme.scale_bytes(1, width)), &one),
            ];
            for (tensor, (stack, range)) in stacks.iter().zip(&part.tensors).enumerate() {
                let (from, to) = (&stack[stack.len() / count * index..][..stack.len() / count], &mut to[range.clone()]);
                match paddings.get(tensor) {
                    Some(&([short, long], padding)) if short < long => pad_rows(from, short, to, long, padding),
                    _ => to[..from.len()].copy_from_slice(from),
                }
            }
        }
    });
    Ok(())
}
