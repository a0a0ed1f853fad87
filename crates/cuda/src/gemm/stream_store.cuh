// How a math warp of stream.cu finishes its 16 rows of a tile, and stores them.
#pragma once
#include "operands.cuh"

constexpr int ACC = TOKENS / 2;

INLINE u32 transpose_8x8(u32 pairs) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pairs));
  return pairs;
}

// Without block scales there are registers to spare, so what the sums will need is fetched before they are made.
struct Epilogue {
  const Operands& args;
  u32 first_token, row;
  u32 matrix_rows, end_row;
  float bias[2] = {}, of_rows[2], of_tokens[ACC / 2];

  INLINE void fetch_bias() {
    UNROLLED_FOR (int i = 0; i < 2; i++) bias[i] = args.bias_of(row + lane_id() / 4 + 8 * i);
  }

  INLINE void fetch() {
    if (PER_CHANNEL) {
      UNROLLED_FOR (int i = 0; i < 2; i++) of_rows[i] = *args.weight_scale(row + lane_id() / 4 + 8 * i, 0);
      UNROLLED_FOR (int i = 0; i < ACC / 2; i++)
        of_tokens[i] = *args.token_scale(first_token + i / 2 * 8 + lane_id() % 4 * 2 + i % 2, 0);
    }
    if (!PER_BLOCK && args.bias) fetch_bias();
  }

  // Stores one whole 32-byte sector per token where N allows it.
  // Separate loops and predicated stores: with a branch per store, each would wait for its own transpose and shuffle.
  INLINE void store(float (&total)[ACC]) {
    const u32 lane = lane_id(), g = lane / 4, q = lane % 4;
    if (PER_CHANNEL)
      UNROLLED_FOR (int i = 0; i < ACC; i++) total[i] *= of_tokens[i / 4 * 2 + i % 2] * of_rows[i / 2 % 2];
    if (args.bias) {
      if (PER_BLOCK) fetch_bias();
      UNROLLED_FOR (int i = 0; i < ACC; i++) total[i] += bias[i / 2 % 2];
    }
    if (args.stores_f32()) {
      float* out = reinterpret_cast<float*>(args.out) + u64(first_token + 2 * q) * args.n + row + g;
      UNROLLED_FOR (int i = 0; i < ACC; i++) {
        const u32 token = i / 4 * 8 + i % 2, below = i / 2 % 2 * 8;
        if (first_token + 2 * q + token < args.m && row + g + below < end_row)
          out[u64(token) * args.n + below] = total[i];
      }
      return;
    }
    if (matrix_rows % 4) {
      UNROLLED_FOR (int i = 0; i < ACC; i++)
        args.store(first_token + i / 4 * 8 + 2 * q + i % 2, row + g + i / 2 % 2 * 8, end_row, total[i]);
      return;
    }
    const bool odd = lane % 2;
    u32 pairs[ACC / 2], traded[ACC / 4];
    UNROLLED_FOR (int i = 0; i < ACC / 2; i++)
      pairs[i] = transpose_8x8(pack_pair(args.out_type, total[2 * i], total[2 * i + 1]));
    UNROLLED_FOR (int j = 0; j < ACC / 4; j++)
      traded[j] = __shfl_xor_sync(ALL_LANES, odd ? pairs[2 * j] : pairs[2 * j + 1], 1);
    const u32 column = row + odd * 8 + (lane & 2) * 2, token = first_token + g;
    u16* out = args.out + u64(token) * args.n + column;
    UNROLLED_FOR (int j = 0; j < ACC / 4; j++)
      store_if(token + 8 * j < args.m && column < end_row, out + u64(8 * j) * args.n,
               odd ? make_uint2(traded[j], pairs[2 * j + 1]) : make_uint2(pairs[2 * j], traded[j]));
  }
};
