// Which tiles a CTA of tile.cu takes, and their K blocks in which order. walk.rs sizes the bands.
#pragma once
#include "tile_layout.cuh"

// Cluster tiles are dealt round robin, and each CTA has at least one. A CTA beyond the edge still runs, on whatever its
// ring holds, and its stores clip.
INLINE void each_tile(const Args& args, auto visit) {
  u32 tile = blockIdx.x / (CLUSTER * SPLIT);
  do visit(tile);
  while (SPLIT == 1 && (tile += gridDim.x / CLUSTER) < args.bands.tiles);
}
INLINE u32 rank_m() { return blockIdx.x % CLUSTER_M; }
INLINE u32 rank_n() { return blockIdx.x / CLUSTER_M % CLUSTER_N; }

// A CTA's part of a cluster tile.
//
// A snake takes every other band from its far end, and every other wave's columns from the far end of K. Each thus
// starts on what the last has just left in L2. The order of a sum follows from its column, and never from its token.
struct Part {
  u32 token, column;  // the first of each
  u32 first_block, flip;
  u32 matrix;

  INLINE Part(const Args& args, u32 tile) {
    const Bands& bands = args.bands;
    const u32 band = bands.by_band.quotient(tile), start = band * bands.size, rest = tile - start * bands.along;
    const u32 width = min(bands.size, bands.across - start);
    const u32 far = width == bands.size ? bands.by_size.quotient(rest) : bands.by_last.quotient(rest);
    const u32 snakes = args.path / SNAKE;  // 0 or 1
    const u32 i = start + rest - far * width, j = band & snakes ? bands.along - 1 - far : far;
    token = ((args.path == WIDE ? j : i) * CLUSTER_M + rank_m()) * TILE_M;
    column = ((args.path == WIDE ? i : j) * CLUSTER_N + rank_n()) * TILE_N;
    matrix = args.batch.matrix_of(column / TILE_N);
    const u32 backwards = SPLIT > 1 ? 0 : j / WAVE_COLUMNS & snakes;
    first_block = (SPLIT > 1 ? blockIdx.x % SPLIT : backwards) * args.steps;
    // Four blocks that may share a box of scales keep their order.
    flip = -backwards * (K_UNROLL % 4 ? 1 : 4);
  }
  INLINE u32 block(u32 step) const { return first_block + (step ^ flip); }
};
