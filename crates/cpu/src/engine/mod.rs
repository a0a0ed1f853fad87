//! The work on one tile, written once over [`Isa`] and reached through `dyn Engine`.
//!
//! Tokens are decoded once per call into operand rows. A row is a run of blocks, each `VECTORS` vectors of elements
//! and then one vector that holds the block's scale in every lane. With weights decoded likewise, every scheme is
//! `sum over blocks of token scale * weight scale * dot(token block, weight block)`.

mod activation;
mod codes;
mod panel;
mod stream;

use std::cell::RefCell;
use std::hint::black_box;
use std::ops::Range;
use std::sync::OnceLock;

use bytemuck::{cast_slice, cast_slice_mut};
use tilehone_core::{BLOCK, MX_GROUP, MoeSpec, QuantScheme, WeightLayout};

use crate::formats::{Block, Kind};
use crate::isa::{Isa, MAX_LANES, Portable};
use crate::weights::Weights;
use crate::workspace::Scratch;

/// A product of some rows of weights with some tokens.
pub struct Tile<'a> {
    /// Matrices of one shape that meet the same tokens: a GEMM's one, or gate and up.
    pub matrices: &'a [Weights<'a>],
    /// The rows of each, from a multiple of 16.
    pub rows: Range<usize>,
    /// Operand rows.
    pub tokens: &'a [&'a [f32]],
    /// Whether to decode weights in registers, rather than into a panel.
    pub stream: bool,
}

impl Tile<'_> {
    /// Sums per token and matrix, of which the last few may be padding.
    pub fn width(&self) -> usize {
        self.rows.len().next_multiple_of(MAX_LANES)
    }

    /// Multiplies, and hands each token's finished sums to `sink`.
    pub fn run(&self, engine: &dyn Engine, sink: Sink<'_>) {
        let (first, width) = (self.rows.start, self.width());
        let mut finish = |token, sums: &mut [f32]| {
            self.matrices.iter().zip(sums.chunks_mut(width)).for_each(|(weights, sums)| weights.finish(first, sums));
            sink(token, sums);
        };
        if !self.matrices[0].is_ragged() {
            return engine.multiply(self, &mut finish);
        }
        let tails: Vec<_> = self.matrices.iter().map(|weights| weights.copy_tails(self.rows.clone())).collect();
        let matrices = self.matrices.iter().zip(&tails).map(|(weights, tails)| weights.with_tails(first, tails));
        engine.multiply(&Tile { matrices: &Vec::from_iter(matrices), rows: self.rows.clone(), ..*self }, &mut finish);
    }
}

/// Takes a token's index in the tile, and its sums, `[matrix][width]`.
pub type Sink<'a> = &'a mut dyn FnMut(usize, &mut [f32]);

/// The kernels of one instruction set. Operand rows must be aligned to its vectors.
pub trait Engine: Send + Sync {
    /// Words in one block of an operand row.
    fn block_words(&self) -> usize;

    /// Makes an operand row from e4m3 codes and each block's scale.
    fn load_codes(&self, codes: &[u8], scale: &dyn Fn(usize) -> f32, row: &mut [f32]);

    /// Makes an operand row from 16-bit values, quantised by `scheme` if there is one: FP8 by 1x128, or MX.
    fn load_values(&self, values: &[f32], scheme: Option<QuantScheme>, row: &mut [f32]);

    /// The inner part of [`Tile::run`].
    fn multiply(&self, tile: &Tile<'_>, sink: Sink<'_>);

    /// Replaces `gate` by the gating function of it and `up`.
    fn activate(&self, spec: &MoeSpec, gate: &mut [f32], up: &[f32]);

    /// Quantises rows of `columns` values that make one row of scale groups.
    fn quantize(&self, scheme: QuantScheme, values: &[f32], columns: usize, codes: &mut [u8], scales: &mut [u8]);

    /// Multiplies in registers alone, and returns how many floating-point operations that was.
    fn spin(&self, turns: usize) -> usize;
}

/// The engines that this CPU can run.
pub struct Engines {
    pub portable: Box<dyn Engine>,
    pub avx2: Option<Box<dyn Engine>>,
    pub avx512_bf16: Option<Box<dyn Engine>>,
}

pub fn engines() -> &'static Engines {
    static ENGINES: OnceLock<Engines> = OnceLock::new();
    ENGINES.get_or_init(|| {
        #[cfg(target_arch = "x86_64")]
        let (avx2, avx512_bf16) = (crate::isa::Avx2::detect().map(boxed), crate::isa::Avx512Bf16::detect().map(boxed));
        #[cfg(not(target_arch = "x86_64"))]
        let (avx2, avx512_bf16) = (None, None);
        Engines { portable: boxed(Portable), avx2, avx512_bf16 }
    })
}

fn boxed(engine: impl Engine + 'static) -> Box<dyn Engine> {
    Box::new(engine)
}

thread_local! {
    /// A tile's panels and sums, which stay in this thread's cache from tile to tile.
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

impl<I: Isa> Engine for I {
    fn block_words(&self) -> usize {
        (I::VECTORS + 1) * I::LANES
    }

    fn load_codes(&self, codes: &[u8], scale: &dyn Fn(usize) -> f32, row: &mut [f32]) {
        let blocks = cast_slice_mut(row).chunks_exact_mut(I::VECTORS + 1);
        self.enter(
            #[inline(always)]
            || {
                for (index, (codes, out)) in codes.chunks(BLOCK).zip(blocks).enumerate() {
                    decode_block(*self, &Block::new(Kind::Fp8, &padded(codes), &[]), out);
                    out[I::VECTORS] = self.splat(scale(index) * I::unit(Kind::Fp8));
                }
            },
        );
    }

    fn load_values(&self, values: &[f32], scheme: Option<QuantScheme>, row: &mut [f32]) {
        let scheme = scheme.map(|scheme| (scheme, Kind::new(scheme, WeightLayout::Plain)));
        let blocks = cast_slice_mut(row).chunks_exact_mut(I::VECTORS + 1);
        self.enter(
            #[inline(always)]
            || {
                for (values, out) in values.chunks(BLOCK).zip(blocks) {
                    let Some((scheme, kind)) = scheme else {
                        self.narrow(&padded(values), &mut out[..I::VECTORS]);
                        out[I::VECTORS] = self.splat(1.0);
                        continue;
                    };
                    let (mut codes, mut scales) = ([0; BLOCK], [0; BLOCK / MX_GROUP]);
                    codes::quantize(scheme, &padded(values), BLOCK, &mut codes, &mut scales);
                    match kind {
                        Kind::Mxfp4 => decode_block(*self, &Block::new(Kind::Mxfp4, &codes, &scales), out),
                        Kind::Mxfp8 => decode_block(*self, &Block::new(Kind::Mxfp8, &codes, &scales), out),
                        _ => decode_block(*self, &Block::new(Kind::Fp8, &codes, &[]), out),
                    }
                    let scale = if kind.decodes_scales() { 1.0 } else { f32::from_le_bytes(scales) };
                    out[I::VECTORS] = self.splat(scale * I::unit(kind));
                }
            },
        );
    }

    fn multiply(&self, tile: &Tile<'_>, sink: Sink<'_>) {
        let tokens: Vec<&[I::Vector]> = tile.tokens.iter().map(|row| cast_slice(row)).collect();
        SCRATCH.with_borrow_mut(|scratch| match (tile.stream, I::PANEL_ROWS) {
            (true, _) => stream::multiply(*self, tile, &tokens, scratch, sink),
            (false, 8) => panel::multiply::<I, 8>(*self, tile, &tokens, scratch, sink),
            (false, _) => panel::multiply::<I, 4>(*self, tile, &tokens, scratch, sink),
        });
    }

    fn activate(&self, spec: &MoeSpec, gate: &mut [f32], up: &[f32]) {
        self.enter(
            #[inline(always)]
            || activation::apply(spec.problem.activation, spec.limit(), spec.betas, gate, up),
        );
    }

    fn quantize(&self, scheme: QuantScheme, values: &[f32], columns: usize, codes: &mut [u8], scales: &mut [u8]) {
        self.enter(
            #[inline(always)]
            || codes::quantize(scheme, values, columns, codes, scales),
        );
    }

    fn spin(&self, turns: usize) -> usize {
        const CHAINS: usize = 12;
        self.enter(
            #[inline(always)]
            || {
                let (mut sums, operand) = black_box(([self.splat(0.0); CHAINS], self.splat(0.5)));
                for _ in 0..turns {
                    for sums in &mut sums {
                        *sums = self.dot(*sums, *sums, operand);
                    }
                }
                black_box(sums);
            },
        );
        2 * turns * CHAINS * I::LANES * I::DEPTH
    }
}

/// A last block, filled up with zeros.
#[inline(always)]
fn padded<T: Copy + Default>(part: &[T]) -> [T; BLOCK] {
    if let Some(whole) = part.first_chunk() {
        return *whole;
    }
    let mut block = [T::default(); BLOCK];
    block[..part.len()].copy_from_slice(part);
    block
}

#[inline(always)]
fn decode_block<I: Isa>(isa: I, block: &Block<'_>, out: &mut [I::Vector]) {
    for (step, out) in out[..I::VECTORS].as_chunks_mut().0.iter_mut().enumerate() {
        *out = isa.decode(block, step);
    }
}
