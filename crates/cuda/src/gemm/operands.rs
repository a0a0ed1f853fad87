//! What every GEMM kernel is given, and the tensor maps over it.

use tilehone_core::{BLOCK, Result, Stream, WeightLayout};

use crate::runtime::{Context, Element, TensorMap, TensorView};

/// The twin of `Operands` in `operands.cuh`. Rows of `x` and `w` are whole K blocks.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Operands {
    pub x: u64,
    pub w: u64,
    pub x_scale: u64,
    pub w_scale: u64,
    pub bias: u64,
    pub out: u64,
    pub m: u32,
    pub n: u32,
    pub k_blocks: u32,
    pub token_stride: u32,
    pub block_stride: u32,
    pub out_type: u32,
    pub bias_type: u32,
    pub constant_weights: u32,
}

impl Operands {
    pub const fn sizes(&self) -> (usize, usize, usize) {
        (self.m as usize, self.n as usize, self.k_blocks as usize)
    }

    /// One swizzled K block of `rows` tokens per copy.
    pub fn token_map(&self, context: &Context, rows: usize, wide_fetch: bool) -> Result<TensorMap> {
        let (m, _, k_blocks) = self.sizes();
        let k = k_blocks * BLOCK;
        let (sizes, box_sizes) = (&[k, m], &[BLOCK, rows]);
        TensorView {
            address: self.x,
            element: Element::Byte,
            sizes,
            strides: &[k],
            box_sizes,
            swizzle: 128,
            wide_fetch,
        }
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
        TensorView { address: self.w, element: Element::Byte, sizes, strides, box_sizes, swizzle, wide_fetch }
            .encode(context)
    }
}

/// A loaded kernel of one family.
pub trait Engine: Send + Sync {
    /// Enqueues the product of one chunk of tokens.
    ///
    /// # Safety
    /// `operands` must describe memory that outlives the work on `stream`, with the sizes and options planned for, and
    /// `x`, `w` and `out` aligned to 16 bytes. `scratch` must have the bytes that the family asked for.
    #[allow(unsafe_code)]
    unsafe fn launch(&self, stream: Stream, operands: &Operands, scratch: u64) -> Result<()>;
}
