// Adding up a warp's sums over the CTAs of a cluster that share a tile's K.
#pragma once
#include "pipeline.cuh"

struct Split {
  u32 ranks, rank;
  u32 inbox_at;     // room for the warp's sums from every rank but the owner
  u32 gathered_at;  // a barrier that expects those bytes

  // Returns whether this rank is `owner`, and so now holds the whole sums: its own, plus the others' in order.
  template <int COUNT>
  INLINE bool reduce(u32 owner, float* total) const {
    constexpr u32 PARTIAL_BYTES = 32 * COUNT * 4;
    const u32 inbox = inbox_at + lane_id() * 16, gathered = shared_base() + gathered_at;
    if (rank != owner) {
      const u32 to = in_rank(shared_base() + inbox + (rank - (rank > owner)) * PARTIAL_BYTES, owner);
      UNROLLED_FOR (int j = 0; j < COUNT / 4; j++) send(to + 512 * j, total + 4 * j, in_rank(gathered, owner));
      return false;
    }
    barrier_wait(gathered, 0);
    ROLLED_FOR (u32 other = 0; other < ranks - 1; other++) {
      UNROLLED_FOR (int j = 0; j < COUNT / 4; j++) {
        const float4 part = *shared_at<float4>(inbox + other * PARTIAL_BYTES + 512 * j);
        total[4 * j] += part.x, total[4 * j + 1] += part.y, total[4 * j + 2] += part.z, total[4 * j + 3] += part.w;
      }
    }
    return true;
  }
};
