//! The device, the cases of each operator, and the machinery that runs and judges them.

pub mod experts;
pub mod gemm;
pub mod kernels;
pub mod memory;
pub mod moe;
pub mod report;
pub mod run;

use std::sync::{Arc, LazyLock};

use tilehone_core::{Backend, Matrix, Place, Result};

/// Makes a module for each subject, with a test that calls each of the functions on it. So a filter such as `int4` picks
/// one format's tests, and a format that fails hides no other.
macro_rules! for_each {
    ([$($module:ident: $subject:expr),* $(,)?] $functions:tt) => {
        $(crate::support::for_each!($module, $subject, $functions);)*
    };
    ($module:ident, $subject:expr, [$($function:ident),* $(,)?]) => {
        mod $module {
            use super::*;

            $(#[test]
            fn $function() {
                super::$function($subject);
            })*
        }
    };
}

/// [`for_each`] with variants of `WeightFormat` for subjects.
macro_rules! for_each_format {
    ([$($module:ident: $format:ident),* $(,)?] $functions:tt) => {
        crate::support::for_each!([$($module: WeightFormat::$format),*] $functions);
    };
}
pub(crate) use {for_each, for_each_format};

/// The device under test.
pub fn device() -> &'static dyn Backend {
    static DEVICE: LazyLock<Arc<dyn Backend>> = LazyLock::new(|| {
        let opened = match setting("TILEHONE_TEST_DEVICE").as_str() {
            "" | "cpu" => tilehone_cpu::open(),
            "cuda" => tilehone_cuda::open(0),
            other => panic!("TILEHONE_TEST_DEVICE is `{other}`, but must be cpu or cuda"),
        };
        opened.unwrap_or_else(|error| panic!("{error}"))
    });
    &**DEVICE
}

pub fn on_cpu() -> bool {
    device().place() == Place::Host
}

/// The device's reference product.
pub fn product(matrix: &Matrix<'_>, vectors: &[f32]) -> Result<Vec<f32>> {
    device().harness().product(matrix, vectors)
}

fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_default()
}

/// Seeded draws on the host (SplitMix64).
pub struct Rng(pub u64);

impl Rng {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let bits = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let bits = (bits ^ bits >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        (bits ^ bits >> 31) as usize % bound
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn picks<T: Copy>(&mut self, choices: &[T], count: usize) -> Vec<T> {
        (0..count).map(|_| self.pick(choices)).collect()
    }

    pub fn uniform(&mut self, least: f32, most: f32) -> f32 {
        least + (most - least) * self.below(1 << 24) as f32 / (1 << 24) as f32
    }

    /// Values from `-most` to `most`.
    pub fn signed(&mut self, most: f32, count: usize) -> Vec<f32> {
        (0..count).map(|_| self.uniform(-most, most)).collect()
    }

    /// Rows of 0, `unit` or twice that, of either sign, doubled again in some groups of `group` columns. Every quantiser
    /// keeps them exact, with scales that are powers of two: FP8 if `unit` is 7 times one, and MX if it is one.
    pub fn exact_tokens(&mut self, rows: usize, columns: usize, group: usize, unit: f32) -> Vec<f32> {
        let mut values = self.picks(&[-2.0, -1.0, 0.0, 1.0, 2.0], rows * columns);
        for group in values.chunks_mut(columns).flat_map(|row| row.chunks_mut(group)) {
            let factor = self.pick(&[unit, 2.0 * unit]);
            group.iter_mut().for_each(|value| *value *= factor);
        }
        values
    }
}

/// Weights for exact arithmetic. With [`Rng::exact_tokens`], a block's partial sums stay within the 13 bits that
/// Hopper's FP8 instructions keep.
pub const EXACT_WEIGHTS: [f32; 6] = [-2.0, -1.0, 0.0, 0.0, 1.0, 2.0];
