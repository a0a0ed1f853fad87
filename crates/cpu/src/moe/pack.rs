//! Packed experts: the checkpoint's rows, padded to whole blocks, with each expert's parts together.

use std::ops::Range;

use tilehone_core::{
    BLOCK, Error, ExpertLayout, ExpertShape, ExpertWeights, MemMut, Place, Result, WeightFormat, WeightLayout,
};

use crate::formats::Kind;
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
    codes: Range<usize>,
    scales: Range<usize>,
    bias: Range<usize>,
}

/// Where everything lies in the packed buffer.
#[derive(Debug, Clone)]
pub struct Packing {
    format: WeightFormat,
    /// Gate, up and down.
    parts: [Part; 3],
    expert_bytes: usize,
}

impl Packing {
    fn new(shape: &ExpertShape, bias1: bool, bias2: bool) -> Self {
        let ExpertShape { model_dim, inter_dim, format, .. } = *shape;
        let mut end = 0;
        let mut next = |bytes: usize| {
            let range = end..end + bytes;
            end = range.end.next_multiple_of(LINE_BYTES);
            range
        };
        let matrices = [(inter_dim, model_dim, bias1), (inter_dim, model_dim, bias1), (model_dim, inter_dim, bias2)];
        let parts = matrices.map(|(rows, columns, biased)| {
            let padded = columns.next_multiple_of(BLOCK);
            let (codes, scales) = (next(rows * format.row_bytes(padded)), next(format.scale_bytes(rows, padded)));
            Part { rows, columns, codes, scales, bias: next(if biased { rows * 4 } else { 0 }) }
        });
        Self { format, parts, expert_bytes: end }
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
        self.parts.each_ref().map(|part| Weights {
            kind: Kind::new(self.format, WeightLayout::Plain),
            codes: &bytes[part.codes.clone()],
            scales: bytes[part.scales.clone()].as_chunks().0,
            rows: part.rows,
            blocks: part.columns.div_ceil(BLOCK),
        })
    }

    /// Their f32 biases from row `first`, each empty if there is none.
    pub fn biases<'a>(&self, packed: &'a [u8], expert: usize, first: usize) -> [&'a [[u8; 4]]; 3] {
        let bytes = &packed[expert * self.expert_bytes..];
        self.parts.each_ref().map(|part| bytes[part.bias.clone()].as_chunks().0.get(first..).unwrap_or_default())
    }
}

pub fn layout(weights: &ExpertWeights<'_>) -> Result<ExpertLayout> {
    weights.check(Place::Host)?;
    let (shape, bias1, bias2) = (weights.shape, weights.bias1.is_some(), weights.bias2.is_some());
    let bytes = shape.expert * Packing::new(&shape, bias1, bias2).expert_bytes;
    Ok(ExpertLayout { shape, bias1, bias2, folded: false, bytes })
}

pub fn pack(pool: &Pool, weights: &ExpertWeights<'_>, given: &ExpertLayout, packed: MemMut<'_>) -> Result<()> {
    if *given != layout(weights)? {
        return Err(Error::operand("layout", "was chosen for other weights, or by another device"));
    }
    packed.as_mem().expect("packed", Place::Host, given.bytes)?;
    let (packing, format) = (Packing::of(given)?, weights.shape.format);
    let bias1 = weights.bias1.map_or(Ok(&[][..]), |bias| bias.host::<u8>("bias1"))?;
    let bias2 = weights.bias2.map_or(Ok(&[][..]), |bias| bias.host::<u8>("bias2"))?;
    let first = [weights.w1.host("w1")?, weights.w1_scale.host("w1_scale")?, bias1];
    let second = [weights.w2.host("w2")?, weights.w2_scale.host("w2_scale")?, bias2];
    let packed = packed.host("packed")?;
    advise_huge_pages(packed);
    let one = format.scheme().scale.encode(1.0);
    let experts = packed.chunks_exact_mut(packing.expert_bytes).enumerate();
    pool.run(given.bytes, experts, |(expert, to)| {
        let count = weights.shape.expert;
        let sources = [(first, 2 * expert, 2 * count), (first, 2 * expert + 1, 2 * count), (second, expert, count)];
        to.fill(0);
        for (part, (stacks, index, count)) in packing.parts.iter().zip(sources) {
            let [codes, scales, bias] =
                stacks.map(|stack| &stack[stack.len() / count * index..][..stack.len() / count]);
            let row_bytes = [format.row_bytes(part.columns), part.codes.len() / part.rows];
            pad_rows(codes, row_bytes[0], &mut to[part.codes.clone()], row_bytes[1], &[0]);
            let scale_bytes = [part.columns, part.columns.next_multiple_of(BLOCK)].map(|k| format.scale_bytes(1, k));
            pad_rows(scales, scale_bytes[0], &mut to[part.scales.clone()], scale_bytes[1], &one);
            to[part.bias.clone()].copy_from_slice(bias);
        }
    });
    Ok(())
}
