//! What every GEMM kernel is given, and the tensor maps over it.

use tilehone_core::{BLOCK, Dtype, GemmSpec, Result, Stream, WeightLayout};

use super::form::token_strides;
use crate::runtime::args::kernel_struct;
use crate::runtime::{Context, Pointer, TensorMap, TensorView, Unit};

kernel_struct! {
    /// The twin of `Operands` in `operands.cuh`. `n` counts the rows of all matrices.
    pub struct Operands<'a> {
        x: Pointer<'a>, w: Pointer<'a>, x_scale: Pointer<'a>, w_scale: Pointer<'a>, bias: Pointer<'a>, out: Pointer<'a>,
        m: usize, n: usize, k_blocks: usize,
        token_stride: usize, block_stride: usize,
        out_type: Dtype, bias_type: Dtype,
        constant_weights: u32,
    }
    /// The twin of `Batch` in `operands.cuh`.
    pub struct Batch in batch { rows: usize, tiles: usize, k: usize, token_stride: usize, matrix_stride: usize }
}

impl Batch {
    pub fn new(spec: &GemmSpec, tile_rows: usize) -> Self {
        let (rows, [token_stride, matrix_stride]) = (spec.problem.n, token_strides(spec));
        Self { rows, tiles: rows.div_ceil(tile_rows), k: spec.problem.padded_k(), token_stride, matrix_stride }
    }
}

impl Operands<'_> {
    pub const fn sizes(&self) -> (usize, usize, usize) {
        (self.m, self.n, self.k_blocks)
    }

    /// `blocks` K blocks of `rows` rows of FP8 weights per copy, in the views of `weights.cuh`.
    pub fn weight_map(
        &self,
        context: &Context,
        layout: WeightLayout,
        [rows, blocks]: [usize; 2],
        wide_fetch: bool,
    ) -> Result<TensorMap> {
        let (_, n, k_blocks) = self.sizes();
        let k = k_blocks * BLOCK;
        let (sizes, strides, box_sizes, swizzle): (&[_], &[_], &[_], _) = match layout {
            WeightLayout::Plain => (&[BLOCK, n, k_blocks], &[k, BLOCK], &[BLOCK, rows, blocks], 128),
            WeightLayout::Preshuffled => {
                (&[128, 8, 2, n / 16, k_blocks], &[256, 128, 16 * k, 2048], &[128, 8, 2, rows / 16, blocks], 0)
            }
        };
        TensorView { address: self.w, element: Unit::Byte, sizes, strides, box_sizes, swizzle, wide_fetch }
            .encode(context)
    }
}

/// One swizzled K block of `rows` rows per copy. `sizes` starts with the bytes of a row.
pub fn block_map(
    context: &Context,
    address: Pointer<'_>,
    (sizes, strides): (&[usize], &[usize]),
    rows: usize,
    wide_fetch: bool,
) -> Result<TensorMap> {
    let box_sizes = &[BLOCK, rows];
    TensorView { address, element: Unit::Byte, sizes, strides, box_sizes, swizzle: 128, wide_fetch }.encode(context)
}

/// A loaded kernel of one family.
pub trait Engine: Send + Sync {
    /// Enqueues the product of one chunk of tokens, with the sizes and options planned for. `x`, `w` and `out` are
    /// aligned to 16 bytes, and `scratch` has the bytes that the family asked for.
    fn launch(&self, stream: Stream, operands: &Operands<'_>, scratch: Pointer<'_>) -> Result<()>;
}
