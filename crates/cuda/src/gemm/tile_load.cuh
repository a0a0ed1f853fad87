// The loading warps of tile.cu. Each operand has its own, so weights fill the ring while the x warp still waits for the
// previous kernel. A short call is as long as its last CTA's start, so each warp finds its first tile while the math
// warps set up the barriers.
#pragma once
#include "tile_walk.cuh"

// TMA takes several times longer to fill a row beyond an operand's edge than to load one. So the last, partial slice of
// an operand has its own, shorter box, and slices past it are not loaded.
struct EdgedMap {
  const TensorMap &whole, &edge;
};
// How many of `count` rows from `first` lie within `size`.
INLINE u32 rows_within(u32 size, u32 first, u32 count) { return min(size - min(first, size), count); }

INLINE void wait_until_empty(const Ring& ring) {
  barrier_wait(shared_base() + EMPTY_AT + 8 * ring.stage, ring.phase ^ 1);
}

// Calls fill(part, step, full barrier) as each stage comes free; with `waits`, only after the previous grid.
INLINE void each_block(const Args& args, Ring& ring, bool waits, auto fill) {
  bool started = false;
  each_tile(args, [&](u32 tile) {
    Part part(args, tile);
    asm volatile("" : "+r"(part.token), "+r"(part.column), "+r"(part.first_block), "+r"(part.flip));
    if (!started) wait_for_barriers();
    if (!started && waits) wait_for_previous_grid();
    started = true;
    __builtin_assume(args.steps > 0);
    ROLLED_FOR (u32 step = 0; step < args.steps; step++, ring.next(STAGES)) {
      wait_until_empty(ring);
      fill(part, step, shared_base() + FULL_AT + 8 * ring.stage);
    }
  });
}

INLINE void load_weights(const EdgedMap& map, const Args& args) {
  constexpr u32 ROWS = TILE_N / CLUSTER_M;
  if (elect_one()) prefetch_map(map.whole);
  const u64 policy = l2_policy(args.stream_weights);
  const u32 row = rank_m() * ROWS, ranks = ((1 << CLUSTER_M) - 1) << rank_n() * CLUSTER_M;
  Ring ring;
  each_block(args, ring, !args.constant_weights, [&](const Part& part, u32 step, u32 full) {
    const u32 own = rows_within(args.n, part.column + row, ROWS);
    if (!elect_one()) return;
    barrier_expect(full, rows_within(args.n, part.column, TILE_N) * 128);
    if (own > 0)
      load_weight_box<CLUSTER_M>(shared_base() + W_AT + ring.stage * W_BYTES + row * 128,
                                 own == ROWS ? map.whole : map.edge, part.column + row,
                                 PER_BLOCK ? min(part.block(step), args.k_blocks - 1) : part.block(step), full, policy,
                                 ranks);
  });
  // This CTA must outlive its peers' last arrivals.
  if (CLUSTER > 1)
    ROLLED_FOR (int s = 0; s < STAGES; s++, ring.next(STAGES)) wait_until_empty(ring);
}

INLINE void load_tokens(const EdgedMap& map, const TensorMap& scale_map, const Args& args) {
  constexpr u32 ROWS = TILE_M / CLUSTER_N;
  if (elect_one()) prefetch_map(map.whole), prefetch_map(scale_map);
  const u64 policy = l2_policy(false);
  const u32 row = rank_n() * ROWS, ranks = ((1 << CLUSTER) - 1) / ((1 << CLUSTER_M) - 1) << rank_m();
  ScaleRing ring;
  bool waited = false;
  each_block(args, ring, false, [&](const Part& part, u32 step, u32 full) {
    const u32 block = part.block(step), own = rows_within(args.m, part.token + row, ROWS);
    const u32 x_block = part.matrix * args.k_blocks + min(block, args.k_blocks - 1);
    const bool scales = PER_BLOCK && (ROW_SCALES ? step % SX_BLOCKS == 0 : !args.copy_scales);
    const u32 scales_at = scales ? ring.next_scales(ring.stage) : 0;
    if (elect_one()) {
      if (step == 0) shared_at<int2>(ORIGIN_AT)[ring.stage] = make_int2(part.token, part.column);
      barrier_expect(full, rows_within(args.m, part.token, TILE_M) * 128 + (scales ? SX_BYTES : 0));
      if (!waited) wait_for_previous_grid();  // as late as possible: what follows is on the critical path
      if (own > 0)
        load_box<CLUSTER_N>(shared_base() + X_AT + ring.stage * X_BYTES + row * 128, own == ROWS ? map.whole : map.edge,
                            x_block * 128, part.token + row, full, policy, ranks);
      if (scales)
        load_box(shared_base() + scales_at, scale_map, ROW_SCALES ? block : part.token,
                 ROW_SCALES ? part.token
                 : BATCHED  ? x_block
                            : block,
                 full, policy);
      if (!waited) admit_next_grid();
    }
    waited = true;
  });
}

INLINE void load_weight_scales(const Args& args) {
  Ring ring;
  each_block(args, ring, !args.constant_weights, [&](const Part& part, u32 step, u32 full) {
    const u32 lane = lane_id(), block = part.block(step);
    if (lane < GROUPS) {
      copy_f32_or_zero(shared_base() + SW_AT + ring.stage * SW_BYTES + 4 * lane,
                       args.weight_scale(part.column + lane * GROUP_COLS, block), block < args.k_blocks);
      arrive_after_copies(full);
    }
    __syncwarp();
  });
  copies_wait();
}

INLINE void copy_token_scales(const Args& args) {
  Ring ring;
  each_block(args, ring, true, [&](const Part& part, u32 step, u32 full) {
    ROLLED_FOR (u32 first = 0; first < TILE_M; first += 32)
      copy_f32(shared_base() + SX_AT + ring.stage * SX_BYTES + 4 * (first + lane_id()),
               args.token_scale(part.token + first + lane_id(), part.block(step), part.matrix));
    arrive_after_copies(full);
  });
  copies_wait();
}

// CTAs start in order, as SMs come free. So each of the first half pulls the first weights of one of the last into L2.
// More than two blocks delay its own. Tiles of 64 tokens lose by any, and the widest gain nothing.
INLINE void fetch_for_latecomer(const TensorMap& w_map, const Args& args) {
  const u32 own = blockIdx.x / (CLUSTER * SPLIT), late = gridDim.x / (CLUSTER * SPLIT) - 1 - own;
  if (late <= own || !args.constant_weights) return;
  const Part part(args, late);
  if (lane_id() < GROUPS) prefetch_line(args.weight_scale(part.column + lane_id() * GROUP_COLS, part.block(0)));
  ROLLED_FOR (u32 step = 0; step < min(2, args.steps); step++)
    if (elect_one())
      prefetch_weight_box(w_map, part.column + rank_m() * (TILE_N / CLUSTER_M),
                          min(part.block(step), args.k_blocks - 1));
}

INLINE void load(const EdgedMap& x_map, const EdgedMap& w_map, const TensorMap& sx_map, const Args& args, u32 warp) {
  // By bits: a chain of comparisons becomes a jump table, whose first use misses the constant cache.
  if (!(warp & 2)) {
    warp & 1 ? load_tokens(x_map, sx_map, args) : load_weights(w_map, args);
  } else if (PER_BLOCK && !(warp & 1)) {
    load_weight_scales(args);
  } else if (PER_BLOCK && !ROW_SCALES && args.copy_scales) {
    copy_token_scales(args);
  } else {
    wait_for_barriers();
    if (MATH_WGS > 1 && PASSES == 1 && (PER_BLOCK || warp & 1)) fetch_for_latecomer(w_map.whole, args);
  }
}
