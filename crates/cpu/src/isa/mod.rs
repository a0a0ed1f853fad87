//! What the kernels need from an instruction set.
//!
//! A vector is `LANES` 32-bit words. A word of an operand is one f32, or two bf16s where the hardware multiplies
//! pairs; a word of sums is always an f32. Every method is inlined into the closure that [`Isa::enter`] runs.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;

#[cfg(target_arch = "x86_64")]
pub use avx2::Avx2;
#[cfg(target_arch = "x86_64")]
pub use avx512::Avx512Bf16;
use bytemuck::Pod;
pub use portable::Portable;
use tilehone_core::{BLOCK, E2m1, E4m3, E8m0};

use crate::formats::{Block, Kind};

/// The most lanes in any vector.
pub const MAX_LANES: usize = 16;

/// An instruction set. A value of the type proves that this CPU has it.
pub trait Isa: Copy + Send + Sync {
    type Vector: Pod;
    const LANES: usize = size_of::<Self::Vector>() / 4;
    /// Operand elements in a word.
    const DEPTH: usize = 1;
    /// Operand vectors in a block.
    const VECTORS: usize = BLOCK / Self::DEPTH / Self::LANES;
    /// Weight rows in the panel kernel's register tile: 4 or 8.
    const PANEL_ROWS: usize = 4;
    /// Vectors of tokens in that tile: 2, or 3 where there are 32 registers.
    const PANEL_STRIPS: usize = 2;

    /// Runs `work`, which must be `#[inline(always)]`, compiled for this instruction set.
    fn enter<T>(self, work: impl FnOnce() -> T) -> T;

    /// A word in every lane.
    fn splat(self, word: f32) -> Self::Vector;

    /// `sums + left * right`, in f32.
    fn multiply_add(self, sums: Self::Vector, left: Self::Vector, right: Self::Vector) -> Self::Vector;

    /// `left * right`, in f32.
    fn multiply(self, left: Self::Vector, right: Self::Vector) -> Self::Vector;

    /// `sums` plus, in each lane, the dot product of two operand words.
    #[inline(always)]
    fn dot(self, sums: Self::Vector, left: Self::Vector, right: Self::Vector) -> Self::Vector {
        self.multiply_add(sums, left, right)
    }

    /// The sum of the lanes.
    fn total(self, sums: Self::Vector) -> f32;

    /// The words of `left` and `right`, alternating.
    fn zip(self, left: Self::Vector, right: Self::Vector) -> [Self::Vector; 2];

    /// Operand vectors `2 * step` and `2 * step + 1` of a block: the codes, times any scales that the decoder applies,
    /// over [`Isa::unit`].
    fn decode(self, block: &Block<'_>, step: usize) -> [Self::Vector; 2];

    /// What decoded values must be multiplied by.
    #[inline(always)]
    fn unit(_kind: Kind) -> f32 {
        1.0
    }

    /// Writes values that an operand element holds exactly.
    #[inline(always)]
    fn narrow(self, values: &[f32; BLOCK], out: &mut [Self::Vector]) {
        bytemuck::cast_slice_mut(out).copy_from_slice(values);
    }

    /// Fetches the line at `offset`, which may be past the end, into L2: that keeps more loads in flight than L1 can.
    #[inline(always)]
    fn prefetch(self, _bytes: &[u8], _offset: usize) {}

    /// Transposes the first `LANES` vectors.
    #[inline(always)]
    fn transpose(self, vectors: &mut [Self::Vector; MAX_LANES]) {
        for _ in 0..Self::LANES.ilog2() {
            let old = *vectors;
            for index in 0..Self::LANES / 2 {
                [vectors[2 * index], vectors[2 * index + 1]] = self.zip(old[index], old[index + Self::LANES / 2]);
            }
        }
    }
}

/// An array whose element `$index` is `$value`, built while compiling.
macro_rules! table {
    (|$index:ident| $value:expr; $zero:expr; $count:expr) => {{
        let (mut table, mut $index) = ([$zero; $count], 0);
        while $index < $count {
            table[$index] = $value;
            $index += 1;
        }
        table
    }};
}
#[cfg(target_arch = "x86_64")]
pub(crate) use table;

pub static E4M3: [f32; 256] = table!(|code| E4m3(code as u8).to_f32(); 0.0; 256);
pub static E2M1: [f32; 16] = table!(|code| E2m1(code as u8).to_f32(); 0.0; 16);
pub static E8M0: [f32; 256] = table!(|code| E8m0(code as u8).to_f32(); 0.0; 256);
