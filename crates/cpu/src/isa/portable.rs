//! Plain Rust, on arrays that the compiler maps to SSE2 or NEON.

use tilehone_core::MX_GROUP;

use super::{E2M1, E4M3, E8M0, Isa};
use crate::weights::{Block, Kind};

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
        let mut values = [0.0; 8];
        if block.kind == Kind::Mxfp4 {
            let nibbles = u32::from_le_bytes(block.bytes(step * 4));
            for (index, value) in values.iter_mut().enumerate() {
                *value = E2M1[(nibbles >> (4 * index)) as usize & 15];
            }
        } else {
            for (value, code) in values.iter_mut().zip(block.bytes::<8>(step * 8)) {
                *value = E4M3[usize::from(code)];
            }
        }
        let [low, high]: [[f32; 4]; 2] = bytemuck::cast(values);
        if !block.kind.is_mx() {
            return [low, high];
        }
        let scale = self.splat(E8M0[usize::from(block.scales[step * 8 / MX_GROUP])]);
        [self.multiply(low, scale), self.multiply(high, scale)]
    }
}
