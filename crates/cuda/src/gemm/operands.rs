//! What every GEMM kernel is given, and the tensor maps over it.

use tilehone_core::{BLOCK, Dtype, Result, Stream, WeightLayout};

use crate::runtime::args::kernel_struct;
use crate::runtime::{Context, Pointer, TensorMap, TensorView, Unit};

kernel_struct! {
    /// The twin of `Operands` in `operands.cuh`. Rows of `x` and `w` are whole K blocks.
    pub struct Operands<'a> {
        x: Pointer<'a>, w: Pointer<'a>, x_scale: Pointer<'a>, w_scale: Pointer<'a>, bias: Pointer<'a>, out: Pointer<'a>,
        m: usize, n: usize, k_blocks: usize,
        token_stride: usize, block_stride: usize,
        out_type: Dtype, bias_type: Dtype,
        constant_weights: u32,
    }
}

impl Operands<'_> {
    pub const fn sizes(&self) -> (usize, usize, usize) {
        (self.m, self.n, self.k_blocks)
    }

    /// One swizzled K block of `rows` tokens per copy.
    pub fn token_map(&self, context: &Context, rows: usize, wide_fetch: bool) -> Result<TensorMap> {
        let (m, _, k_blocks) = self.sizes();
        let k = k_blocks * BLOCK;
        let (sizes, box_sizes) = (&[k, m], &[BLOCK, rows]);
        TensorView { address: self.x, element: Unit::Byte, sizes, strides: &[k], box_sizes, swizzle: 128, wide_fetch }
            .encode(context)
    }

    /// `blocks` K blocks of `rows` weight rows per copy, in the views of `weights.cuh`.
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

/// A loaded kernel of one family.
pub trait Engine: Send + Sync {
    /// Enqueues the product of one chunk of tokens, with the sizes and options planned for. `x`, `w` and `out` are
    /// aligned to 16 bytes, and `scratch` has the bytes that the family asked for.
    fn launch(&self, stream: Stream, operands: &Operands<'_>, scratch: Pointer<'_>) -> Result<()>;
}
