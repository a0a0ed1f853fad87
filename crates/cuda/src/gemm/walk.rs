//! The order in which `tile.cu` takes its tiles, and what it lets go from L2 first. Both decide how often memory is read.

use std::fmt;

use tilehone_core::GemmProblem;

/// Tokens up to this size stay in L2 while all the weights pass. Both halves of L2 hold what every SM reads.
const LASTING_BYTES: usize = 17_500_000;
/// The cluster tiles along N in one wave of a snake, unless K is short.
pub const WAVE_COLUMNS: usize = 6;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Path {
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
    path: Path,
    pub evict: Evict,
}

/// The twin of `Bands` in `tile_layout.cuh`.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Bands {
    reciprocals: [u64; 3],
    tiles: u32,
    across: u32,
    along: u32,
    size: u32,
}

impl fmt::Display for Walk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.path {
            Path::Tall(tiles) => write!(f, "tall{tiles}"),
            Path::Wide(tiles) => write!(f, "wide{tiles}"),
            Path::Snake => f.write_str("snake"),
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
        let evicting = |path| [Evict::Neither, Evict::Weights, Evict::Out].map(|evict| Self { path, evict });
        [Path::Tall(8), Path::Tall(16), Path::Wide(8)].into_iter().flat_map(evicting)
    }

    pub fn snakes() -> impl Iterator<Item = Self> {
        [Evict::Neither, Evict::Out].into_iter().map(|evict| Self { path: Path::Snake, evict })
    }

    /// The walks worth timing, the likeliest first. CTAs that split K cannot snake.
    pub fn likely(problem: &GemmProblem, splits: bool) -> Vec<Self> {
        let (GemmProblem { m, n, k, .. }, tall) = (*problem, Path::Tall(8));
        let walks: &[_] = if m > 1024 && !splits {
            &[(Path::Snake, Evict::Out), (Path::Snake, Evict::Neither), (Path::Wide(8), Evict::Out)]
        } else if m < 2 * k / 3 && (m <= 128 || n < 32768) {
            &[(tall, Evict::Weights), (tall, Evict::Out)]
        } else {
            &[(tall, Evict::Out), (tall, Evict::Weights)]
        };
        walks.iter().map(|&(path, evict)| Self { path, evict }).collect()
    }

    /// The path as a `Path` of `tile_layout.cuh`.
    pub const fn path_code(self) -> u8 {
        match self.path {
            Path::Tall(_) => 0,
            Path::Wide(_) => 1,
            Path::Snake => 2,
        }
    }

    /// The bands of `tall` x `wide` cluster tiles, when `clusters` run at once and each reads `token_bytes` of tokens.
    pub fn bands(self, [tall, wide]: [usize; 2], clusters: usize, token_bytes: usize) -> Bands {
        let (across, along, size) = match self.path {
            Path::Tall(size) => (tall, wide, size.into()),
            Path::Wide(size) => (wide, tall, size.into()),
            Path::Snake if tall * token_bytes <= LASTING_BYTES => (tall, wide, tall),
            Path::Snake => {
                // A wave that is whole columns of its band reads each of their weights once.
                let least = clusters.div_ceil(WAVE_COLUMNS);
                (tall, wide, (LASTING_BYTES / 2 / token_bytes / least).clamp(1, 3) * least)
            }
        };
        Bands {
            reciprocals: [size * along, size, (across % size).max(1)].map(|divisor| u64::MAX / divisor as u64),
            tiles: (across * along) as u32,
            across: across as u32,
            along: along as u32,
            size: size as u32,
        }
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
            anywhere: u32,
        ) {
            let Bands { reciprocals, tiles, across, along, size } = walk.bands([tall, wide], clusters, 1usize << token_bits);
            prop_assert_eq!([tiles, across * along], [(tall * wide) as u32; 2]);
            for (reciprocal, divisor) in reciprocals.into_iter().zip([size * along, size, (across % size).max(1)]) {
                let multiple = anywhere % tiles / divisor * divisor;
                for tile in [0, multiple.saturating_sub(1), multiple, anywhere % tiles, tiles - 1] {
                    // As `Divisor::quotient` in `tile_layout.cuh`.
                    prop_assert_eq!((u128::from(tile + 1) * u128::from(reciprocal)) >> 64, u128::from(tile / divisor));
                }
            }
        }
    }
}
