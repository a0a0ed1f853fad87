// How the intermediate and the results lie in memory. Each is in planes with an entry per sorted row, so that a tile's
// share of a plane is one run, which a single bulk copy moves to or from shared memory.
#pragma once
#include "numbers.cuh"

// A plane of the intermediate has 128 bytes of each row, with wgmma's swizzle counted from the first row of its tile.
INLINE u32 swizzle_of(u32 row_in_tile) { return row_in_tile % 8 * 16; }

// A plane of results has one tile of 256 columns. Odd rows trade each 64 bytes with their neighbours, which keeps two
// rows apart in the banks of shared memory.
constexpr u32 RESULT_BYTES = 512;
INLINE u32 result_at(u32 row, u32 byte) { return row * RESULT_BYTES + (byte ^ row % 2 * 64); }

// The weighted sum of eight neighbouring results over a token's slots.
struct RowSum {
  float2 sums[4] = {};

  INLINE void add(int type, float weight, uint4 chunk) {
    u32 pairs[4];
    spread(pairs, chunk);
    UNROLLED_FOR (int j = 0; j < 4; j++) {
      const float2 pair = unpack_pair(type, pairs[j]);
      sums[j].x = fmaf(weight, pair.x, sums[j].x), sums[j].y = fmaf(weight, pair.y, sums[j].y);
    }
  }
  INLINE uint4 rounded(int type) const {
    auto pair = [&](int j) { return pack_pair(type, sums[j].x, sums[j].y); };
    return make_uint4(pair(0), pair(1), pair(2), pair(3));
  }
};
