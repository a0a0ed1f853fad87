//! The shapes in which `tile.cu` is offered.

/// What is compiled in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    /// Warpgroups, of 64 tokens each.
    pub math_wgs: usize,
    /// Columns per MMA, and MMAs side by side.
    pub mma_n: usize,
    pub passes: usize,
    /// CTAs along M, which share weights, and along N, which share tokens.
    pub cluster: [usize; 2],
    pub stages: usize,
    /// K blocks per turn of the loop.
    pub k_unroll: usize,
    /// Whether a second scratch accumulator lets an MMA run while the last one is promoted.
    pub overlap: bool,
    pub out_buffers: usize,
    /// CTAs of a cluster that share the K of one tile.
    pub split: usize,
}

/// `tile` is the tokens, the columns per MMA, and the MMAs side by side.
const fn shape(
    tile: [usize; 3],
    cluster: [usize; 2],
    stages: usize,
    k_unroll: usize,
    overlap: bool,
    out_buffers: usize,
) -> Shape {
    Shape {
        math_wgs: tile[0] / 64,
        mma_n: tile[1],
        passes: tile[2],
        cluster,
        stages,
        k_unroll,
        overlap,
        out_buffers,
        split: 1,
    }
}

const fn split(tile: [usize; 3], split: usize, stages: usize, k_unroll: usize, overlap: bool) -> Shape {
    Shape { split, ..shape(tile, [1, 1], stages, k_unroll, overlap, tile[2]) }
}

/// Where the cost model ties, the earlier shape is preferred.
pub const SHAPES: &[Shape] = &[
    shape([64, 16, 1], [1, 1], 16, 4, true, 1),
    shape([64, 32, 1], [1, 1], 16, 4, true, 1),
    shape([64, 48, 1], [1, 1], 12, 4, true, 1),
    shape([64, 48, 1], [1, 2], 12, 4, true, 1),
    shape([64, 56, 1], [1, 1], 12, 4, true, 1),
    shape([64, 64, 1], [1, 1], 12, 4, true, 1),
    shape([64, 64, 1], [1, 2], 12, 4, true, 1),
    shape([64, 64, 1], [1, 1], 12, 2, true, 1),
    shape([64, 64, 1], [1, 1], 12, 3, true, 1),
    shape([64, 80, 1], [1, 1], 11, 4, true, 1),
    shape([64, 96, 1], [1, 1], 10, 4, true, 1),
    shape([64, 112, 1], [1, 1], 9, 4, true, 1),
    shape([64, 128, 1], [1, 1], 8, 2, true, 1),
    shape([64, 128, 1], [1, 1], 8, 4, true, 1),
    shape([128, 32, 1], [1, 1], 8, 4, true, 1),
    shape([128, 48, 1], [1, 1], 8, 4, true, 1),
    shape([128, 48, 1], [1, 1], 8, 8, true, 1),
    shape([128, 48, 1], [1, 2], 8, 8, true, 1),
    shape([128, 56, 1], [1, 1], 8, 8, true, 1),
    shape([128, 64, 1], [1, 1], 8, 2, true, 1),
    shape([128, 64, 1], [1, 1], 8, 4, true, 1),
    shape([128, 64, 1], [1, 1], 8, 8, true, 1),
    shape([128, 80, 1], [1, 1], 7, 4, true, 1),
    shape([128, 96, 1], [1, 1], 7, 4, true, 1),
    shape([128, 96, 1], [2, 1], 7, 4, true, 1),
    shape([128, 112, 1], [1, 1], 6, 4, true, 1),
    shape([128, 112, 1], [2, 1], 6, 4, true, 1),
    shape([128, 128, 1], [1, 1], 5, 1, true, 2),
    shape([128, 128, 1], [1, 1], 5, 2, true, 2),
    shape([128, 128, 1], [1, 1], 5, 3, true, 2),
    shape([128, 128, 1], [1, 1], 5, 4, true, 2),
    shape([128, 128, 1], [2, 1], 5, 4, true, 2),
    shape([128, 80, 2], [1, 2], 5, 4, true, 2),
    shape([128, 80, 2], [2, 1], 5, 4, true, 2),
    shape([128, 96, 2], [1, 2], 4, 4, true, 2),
    shape([128, 96, 2], [2, 1], 4, 3, true, 2),
    shape([128, 96, 2], [2, 1], 4, 4, true, 2),
    shape([128, 96, 2], [2, 1], 4, 8, true, 2),
    shape([128, 112, 2], [1, 1], 4, 4, false, 1),
    shape([128, 112, 2], [2, 1], 4, 4, false, 1),
    shape([128, 128, 2], [1, 1], 4, 2, false, 1),
    shape([128, 128, 2], [1, 1], 4, 4, false, 1),
    shape([128, 128, 2], [2, 1], 4, 4, false, 1),
    shape([192, 56, 1], [1, 2], 6, 4, true, 1),
    shape([192, 64, 1], [1, 2], 6, 4, true, 1),
    shape([192, 112, 1], [1, 2], 4, 4, false, 1),
    shape([192, 128, 1], [1, 2], 4, 4, false, 1),
    shape([64, 96, 1], [1, 1], 10, 8, true, 1),
    shape([128, 80, 1], [1, 1], 7, 8, true, 1),
    shape([128, 96, 1], [1, 1], 7, 8, true, 1),
    shape([128, 96, 1], [2, 1], 7, 8, true, 1),
    shape([128, 112, 1], [1, 1], 6, 8, true, 1),
    shape([128, 112, 1], [2, 1], 6, 8, true, 1),
    shape([128, 112, 2], [1, 1], 4, 8, false, 1),
    shape([128, 112, 2], [2, 1], 4, 8, false, 1),
    shape([128, 128, 2], [2, 1], 4, 8, false, 1),
    shape([128, 80, 2], [1, 1], 5, 4, true, 2),
    shape([128, 96, 2], [1, 1], 4, 4, true, 2),
    shape([192, 64, 1], [1, 1], 6, 4, true, 1),
    shape([192, 80, 1], [1, 1], 5, 4, false, 1),
    shape([192, 96, 1], [1, 1], 5, 4, false, 1),
    split([64, 32, 1], 2, 16, 4, true),
    split([64, 48, 1], 2, 12, 4, true),
    split([64, 64, 1], 2, 12, 4, true),
    split([64, 64, 1], 4, 12, 2, true),
    split([64, 96, 1], 2, 10, 4, true),
    split([64, 128, 1], 2, 8, 4, true),
    split([64, 128, 1], 4, 8, 2, true),
    split([128, 48, 1], 2, 8, 4, true),
    split([128, 64, 1], 2, 8, 4, true),
    split([128, 80, 1], 2, 7, 4, true),
    split([128, 96, 1], 2, 7, 4, true),
    split([128, 112, 1], 2, 6, 4, true),
    split([128, 128, 1], 2, 5, 4, true),
    split([192, 96, 1], 2, 5, 4, false),
    split([192, 112, 1], 2, 4, 4, false),
    shape([128, 160, 1], [1, 1], 5, 5, false, 1),
];
