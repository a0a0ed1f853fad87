// How a math warp of tile.cu stores its rows.
#pragma once
#include "tile_layout.cuh"

INLINE void store_16x16(int type, u32 at, const float* d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(at),
               "r"(pack_pair(type, d[0], d[1])), "r"(pack_pair(type, d[2], d[3])), "r"(pack_pair(type, d[4], d[5])),
               "r"(pack_pair(type, d[6], d[7]))
               : "memory");
}
INLINE void store_16x8(int type, u32 at, const float* d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(at), "r"(pack_pair(type, d[0], d[1])),
               "r"(pack_pair(type, d[2], d[3]))
               : "memory");
}
// Where byte `column` of a row lies in a warp's staging buffer.
INLINE u32 staged_at(u32 row, u32 box, u32 column) {
  const u32 row_at = row * BOX_COLS * 2;
  return box * BOX_COLS * 32 + row_at + (column ^ (row_at >> 3 & BOX_SWIZZLE));
}

// What the lane in the same place of quad `quad` holds. Bits 8 and 9 keep that place, so no register holds an index.
INLINE float from_quad(float value, int quad) {
  asm volatile("shfl.sync.idx.b32 %0, %0, %1, 0x31f, ~0;" : "+f"(value) : "r"(4 * quad));
  return value;
}

// The scales of a warp's part of a tile, with PER_CHANNEL. A lane holds those of its two tokens. The quads share out
// the groups of eight columns, and pass them to one another.
struct ChannelScales {
  float of_tokens[2], of_columns[(TILE_N + 63) / 64][2];

  INLINE void fetch(const Args& args, u32 token, u32 column) {
    UNROLLED_FOR (int i = 0; i < 2; i++) {
      of_tokens[i] = *args.token_scale(token + lane_id() / 4 + 8 * i, 0);
      UNROLLED_FOR (int first = 0; first < TILE_N; first += 64)
        of_columns[first / 64][i] = *args.weight_scale(column + first + 2 * lane_id() + i, 0);
    }
  }
  INLINE void apply(int pass, float* total) const {
    UNROLLED_FOR (int i = 0; i < ACC / 2; i++) {
      const int group = pass * MMA_N / 8 + i / 2, at = i / 2 * 4 + i % 2;
      const float scale = from_quad(of_columns[group / 8][i % 2], group % 8);
      total[at] *= of_tokens[0] * scale, total[at + 2] *= of_tokens[1] * scale;
      if (i % 8 == 7) pin<16>(total + i / 8 * 16), scheduling_fence();  // or all shuffles come first, and spill
    }
  }
};

// Stores a warp's 16 tokens x MMA_N columns through `buffer`.
INLINE void store_pass(const TensorMap& map, const Args& args, u32 buffer, u32 token, u32 column, float* total,
                       u64 policy) {
  const u32 lane = lane_id(), at = shared_base() + buffer;
  const int type = GENERAL ? args.out_type : BF16;
  stores_wait<OUT_BUFFERS - 1>();
  __syncwarp();
  if (GENERAL && args.bias) {
    // Each lane fetches one of 32 columns, and passes it to the lanes that hold that column.
    UNROLLED_FOR (int first = 0; first < MMA_N; first += 32) {
      const float bias = args.bias_of(column + first + lane);
      UNROLLED_FOR (int i = first / 2; i < min(first / 2 + 16, ACC); i++)
        total[i] += __shfl_sync(ALL_LANES, bias, i % 16 / 4 * 8 + lane % 4 * 2 + i % 2);
    }
  }
  UNROLLED_FOR (int col = 0; col < MMA_N; col += 16) {
    const u32 to = at + staged_at(lane % 16, col / BOX_COLS, col % BOX_COLS * 2 + lane / 16 * 16);
    if (col + 16 <= MMA_N) store_16x16(type, to, total + col / 2);
    else store_16x8(type, to, total + col / 2);
  }
  fence_async_proxy();
  __syncwarp();
  if (GENERAL && args.n % 8) {
    ROLLED_FOR (u32 i = lane; i < 16 * MMA_N; i += 32) {
      const u32 row = i / MMA_N, col = i % MMA_N;
      if (token + row < args.m && column + col < args.n)
        args.out[u64(token + row) * args.n + column + col] =
            *shared_at<u16>(buffer + staged_at(row, col / BOX_COLS, col % BOX_COLS * 2));
    }
    __syncwarp();
    return;
  }
  if (elect_one())
    UNROLLED_FOR (int col = 0; col < MMA_N; col += BOX_COLS) store_box(map, column + col, token, at + col * 32, policy);
  stores_commit();
}
