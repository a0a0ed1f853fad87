//! Plain Rust, on arrays that the compiler maps to SSE2 or NEON.

use super::Isa;
use crate::formats::{Block, decoder};

#[derive(Debug, Clone, Copy)]
pub struct Portable;

impl Isa for Portable {
    type Vector = [f32; 4];

    #[inline(never)]
    fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline(always)]
    fn splat(self, word: f32) -> [f32; 4] {
        [word; 4]
    }

    #[inline(always)]
    fn multiply_add(self, [s0, s1, s2, s3]: [f32; 4], left: [f32; 4], right: [f32; 4]) -> [f32; 4] {
        let [p0, p1, p2, p3] = self.multiply(left, right);
        [s0 + p0, s1 + p1, s2 + p2, s3 + p3]
    }

    #[inline(always)]
    fn multiply(self, [l0, l1, l2, l3]: [f32; 4], [r0, r1, r2, r3]: [f32; 4]) -> [f32; 4] {
        [l0 * r0, l1 * r1, l2 * r2, l3 * r3]
    }

    #[inline(always)]
    fn total(self, [s0, s1, s2, s3]: [f32; 4]) -> f32 {
        s0 + s1 + s2 + s3
    }

    #[inline(always)]
    fn zip(self, [l0, l1, l2, l3]: [f32; 4], [r0, r1, r2, r3]: [f32; 4]) -> [[f32; 4]; 2] {
        [[l0, r0, l1, r1], [l2, r2, l3, r3]]
    }

    #[inline(always)]
    fn decode(self, block: &Block<'_>, step: usize) -> [[f32; 4]; 2] {
        decoder!(block.kind, portable(block, step))
    }
}
