//! The order in which `tile.cu` takes its tiles, and what it lets go from L2 first. Both decide how often memory is read.

use std::fmt;

use tilehone_core::GemmProblem;

use crate::runtime::args::{kernel_enum, kernel_struct};

/// Tokens up to this size stay in L2 while all the weights pass. Both halves of L2 hold what every SM reads.
const LASTING_BYTES: usize = 17_500_000;
/// The cluster tiles along N in one wave of a snake, unless K is short.
pub const WAVE_COLUMNS: usize = 6;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Banding {
    /// Bands of this many cluster tiles along M.
    Tall(u8),
    /// Along N.
    Wide(u8),
    /// Tall bands that suit the call's size, taken to and fro; see `tile_walk.cuh`.
    Snake,
}

/// The operand that leaves L2 first, as nothing reads it again soon.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Evict {
    Neither,
    Weights,
    Out,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Walk {
    banding: Banding,
    pub evict: Evict,
}

kernel_enum! {
    /// What a kernel needs to know of a `Banding` besides its bands.
    pub enum Path: u8 { Tall, Wide, Snake }
}

kernel_struct! {
    /// The twin of `Bands` in `tile_layout.cuh`.
    pub struct Bands in bands {
        by_band: u64, by_size: u64, by_last: u64, tiles: usize, across: usize, along: usize, size: usize,
    }
}

impl fmt::Display for Walk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.banding {
            Banding::Tall(tiles) => write!(f, "tall{tiles}"),
            Banding::Wide(tiles) => write!(f, "wide{tiles}"),
            Banding::Snake => f.write_str("snake"),
        }?;
        f.write_str(match self.evict {
            Evict::Neither => "",
            Evict::Weights => "_evictw",
            Evict::Out => "_evicty",
        })
    }
}

impl Walk {
    pub fn banded() -> impl Iterator<Item = Self> {
        let evicting = |banding| [Evict::Neither, Evict::Weights, Evict::Out].map(|evict| Self { banding, evict });
        [Banding::Tall(8), Banding::Tall(16), Banding::Wide(8)].into_iter().flat_map(evicting)
    }

    pub fn snakes() -> impl Iterator<Item = Self> {
        [Evict::Neither, Evict::Out].into_iter().map(|evict| Self { banding: Banding::Snake, evict })
    }

    /// The walks worth timing, the likeliest first. CTAs that split K cannot snake.
    pub fn likely(problem: &GemmProblem, splits: bool) -> Vec<Self> {
        let (GemmProblem { m, n, k, .. }, tall) = (*problem, Banding::Tall(8));
        let walks: &[_] = if m > 1024 && !splits {
            &[(Banding::Snake, Evict::Out), (Banding::Snake, Evict::Neither), (Banding::Wide(8), Evict::Out)]
        } else if m < 2 * k / 3 && (m <= 128 || n < 32768) {
            &[(tall, Evict::Weights), (tall, Evict::Out)]
        } else {
            &[(tall, Evict::Out), (tall, Evict::Weights)]
        };
        walks.iter().map(|&(banding, evict)| Self { banding, evict }).collect()
    }

    pub const fn path(self) -> Path {
        match self.banding {
            Banding::Tall(_) => Path::Tall,
            Banding::Wide(_) => Path::Wide,
            Banding::Snake => Path::Snake,
        }
    }

    /// The bands of `tall` x `wide` cluster tiles, when `clusters` run at once and each reads `token_bytes` of tokens.
    pub fn bands(self, [tall, wide]: [usize; 2], clusters: usize, token_bytes: usize) -> Bands {
        let (across, along, size) = match self.banding {
            Banding::Tall(size) => (tall, wide, size.into()),
            Banding::Wide(size) => (wide, tall, size.into()),
            Banding::Snake if tall * token_bytes <= LASTING_BYTES => (tall, wide, tall),
            Banding::Snake => {
                // A wave that is whole columns of its band reads each of their weights once.
                let least = clusters.div_ceil(WAVE_COLUMNS);
                (tall, wide, (LASTING_BYTES / 2 / token_bytes / least).clamp(1, 3) * least)
            }
        };
        let divisors = [size * along, size, (across % size).max(1)];
        let [by_band, by_size, by_last] = divisors.map(|divisor| u64::MAX / divisor as u64);
        Bands { by_band, by_size, by_last, tiles: across * along, across, along, size }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_reciprocals_divide_every_tile_exactly(
            walk in select(Walk::banded().chain(Walk::snakes()).collect::<Vec<_>>()),
            tall in 1..=4096usize, wide in 1..=8192usize, clusters in 1..=132usize, token_bits in 13..=24u32,
            anywhere: usize,
        ) {
            let Bands { by_band, by_size, by_last, tiles, across, along, size } = walk.bands([tall, wide], clusters, 1usize << token_bits);
            prop_assert_eq!([tiles, across * along], [tall * wide; 2]);
            for (reciprocal, divisor) in [by_band, by_size, by_last].into_iter().zip([size * along, size, (across % size).max(1)]) {
                let multiple = anywhere % tiles / divisor * divisor;
                for tile in [0, multiple.saturating_sub(1), multiple, anywhere % tiles, tiles - 1] {
                    // As `Divisor::quotient` in `tile_layout.cuh`.
                    prop_assert_eq!(((tile + 1) as u128 * u128::from(reciprocal)) >> 64, (tile / divisor) as u128);
                }
            }
        }
    }
}
