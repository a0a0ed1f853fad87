// The loading warps of tile.cu.
#pragma once
#include "tile_layout.cuh"

// TMA takes several times longer to fill a row beyond an operand's edge than to load one. So the last, partial slice of
// an operand has its own, shorter box, and slices past it are not loaded.
struct EdgedMap {
  const TensorMap &whole, &edge;
};
// How many of `count` rows from `first` lie within `size`.
INLINE u32 rows_within(u32 size, u32 first, u32 count) { return min(size - min(first, size), count); }

// Each operand has its own warp, so weights fill the ring while the x warp still waits for the previous kernel.
INLINE void load(const EdgedMap& x_map, const EdgedMap& w_map, const TensorMap& sx_map, const Args& args, u32 role) {
  const u32 base = shared_base(), lane = lane_id();
  const u32 first_block = blockIdx.x % SPLIT * args.steps;
  const Schedule schedule(args);
  ScaleRing ring;
  auto wait_empty = [&] { barrier_wait(base + EMPTY_AT + 8 * ring.stage, ring.phase ^ 1); };
  auto each_block = [&](auto fill) {
    schedule.each_tile([&](u32 tile) {
      const int2 origin = schedule.origin(tile);
      ROLLED_FOR (u32 block = first_block; block < first_block + args.steps; block++, ring.next(STAGES)) {
        wait_empty();
        fill(origin, block, base + FULL_AT + 8 * ring.stage);
      }
    });
  };
  if (!args.constant_weights) wait_for_previous_grid();

  if (role == 0) {
    if (!elect_one()) return;
    const u64 policy = l2_policy(args.stream_weights);
    const u32 row = schedule.rank_m * (TILE_N / CLUSTER_M), ranks = ((1 << CLUSTER_M) - 1)
                                                                    << schedule.rank_n * CLUSTER_M;
    each_block([&](int2 origin, u32 block, u32 full) {
      const u32 own = rows_within(args.n, origin.y + row, TILE_N / CLUSTER_M);
      barrier_expect(full, rows_within(args.n, origin.y, TILE_N) * 128);
      if (own == 0) return;
      load_weight_box<CLUSTER_M>(base + W_AT + ring.stage * W_BYTES + row * 128,
                                 own == TILE_N / CLUSTER_M ? w_map.whole : w_map.edge, origin.y + row,
                                 min(block, args.k_blocks - 1), full, policy, ranks);
    });
    // This CTA must outlive its peers' last arrivals.
    if (CLUSTER > 1)
      for (int s = 0; s < STAGES; s++, ring.next(STAGES)) wait_empty();
  } else if (role == 1) {
    if (!elect_one()) return;
    const u64 policy = l2_policy(false);
    const u32 row = schedule.rank_n * (TILE_M / CLUSTER_N), ranks = ((1 << CLUSTER) - 1) / ((1 << CLUSTER_M) - 1)
                                                                    << schedule.rank_m;
    bool waited = false;
    each_block([&](int2 origin, u32 block, u32 full) {
      if (block == first_block) shared_at<int2>(ORIGIN_AT)[ring.stage] = origin;  // saves the math warps divisions
      const bool scales = ROW_SCALES ? block % SX_BLOCKS == 0 : !args.copy_scales;
      const u32 own = rows_within(args.m, origin.x + row, TILE_M / CLUSTER_N);
      barrier_expect(full, rows_within(args.m, origin.x, TILE_M) * 128 + (scales ? SX_BYTES : 0));
      if (!waited) wait_for_previous_grid();  // as late as possible: what follows is on the critical path
      if (own > 0)
        load_box<CLUSTER_N>(base + X_AT + ring.stage * X_BYTES + row * 128,
                            own == TILE_M / CLUSTER_N ? x_map.whole : x_map.edge, min(block, args.k_blocks - 1) * 128,
                            origin.x + row, full, policy, ranks);
      if (scales)
        load_box(base + ring.next_scales(ring.stage), sx_map, ROW_SCALES ? block : origin.x,
                 ROW_SCALES ? origin.x : block, full, policy);
      if (!waited) admit_next_grid();
      waited = true;
    });
  } else if (role == 2) {
    if (lane < GROUPS)
      each_block([&](int2 origin, u32 block, u32 full) {
        copy_f32_or_zero(base + SW_AT + ring.stage * SW_BYTES + 4 * lane,
                         args.weight_scale(origin.y + lane * GROUP_COLS, block), block < args.k_blocks);
        arrive_after_copies(full);
      });
    copies_wait();
  } else if (!ROW_SCALES && args.copy_scales) {
    wait_for_previous_grid();
    each_block([&](int2 origin, u32 block, u32 full) {
      ROLLED_FOR (u32 r = lane; r < TILE_M; r += 32)
        copy_f32(base + SX_AT + ring.stage * SX_BYTES + 4 * r, args.token_scale(origin.x + r, block));
      arrive_after_copies(full);
    });
    copies_wait();
  }
}
