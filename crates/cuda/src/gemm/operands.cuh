// What every GEMM kernel is given, and the ways of reading and writing it that they share. A block is 128 bytes of K.
// out[m][n] = bias[n] + sum over K blocks b of x_scale[m][b] * w_scale[n / 128][b] * dot(x[m][b], w[n][b]).
//
// Macros   ELEMENT, the type of x and w; 16-bit ones have no scales. PER_CHANNEL, for x_scale[m] and w_scale[n].
//          BATCHED, for several matrices of weights. Their rows count as one N, and each has its own part of a token.
#pragma once
#include "numbers.cuh"

constexpr bool IS_FP8 = ELEMENT == CODE_E4M3, PER_BLOCK = IS_FP8 && !PER_CHANNEL;

struct Operands {
  const u8 *x, *w;  // as FP8, their rows are whole blocks
  const float *x_scale, *w_scale;
  const void* bias;  // or null
  u16* out;          // or f32, from 16-bit weights
  u32 m, n, k_blocks;
  u32 token_stride, block_stride;  // of x_scale
  u32 out_type, bias_type;
  u32 constant_weights;  // w and w_scale may be read before the previous kernel ends

  // Tiles overhang the operands, where any finite scale will do.
  INLINE const float* token_scale(u32 token, u32 block, u32 matrix = 0) const {
    return x_scale + u64(min(token, m - 1)) * token_stride +
           u64(matrix * k_blocks + min(block, k_blocks - 1)) * block_stride;
  }
  INLINE const float* weight_scale(u32 row, u32 block) const {
    if (PER_CHANNEL) return w_scale + min(row, n - 1);
    return w_scale + u64(min(row, n - 1) / 128) * k_blocks + min(block, k_blocks - 1);
  }
  INLINE float bias_of(u32 row) const { return load_as_f32(bias_type, bias, min(row, n - 1)); }
  INLINE bool stores_f32() const { return !IS_FP8 && out_type == F32; }
  // `end_row` is where the row's matrix ends.
  INLINE void store(u32 token, u32 row, u32 end_row, float value) const {
    if (token < m && row < end_row) {
      if (stores_f32()) reinterpret_cast<float*>(out)[u64(token) * n + row] = value;
      else out[u64(token) * n + row] = pack_pair(out_type, value, 0);
    }
  }
};

// The matrices of a call, even if there is only one. No tile has rows of two of them.
struct Batch {
  u32 rows, tiles, k;               // of one matrix
  u32 token_stride, matrix_stride;  // of x, in elements

  INLINE u32 matrix_of(u32 tile) const { return BATCHED ? tile / tiles : 0; }
  INLINE u32 first_row(u32 tile, u32 tile_rows) const {
    return BATCHED ? matrix_of(tile) * rows + tile % tiles * tile_rows : tile * tile_rows;
  }
  INLINE u32 end_row(u32 tile, u32 n) const { return BATCHED ? (matrix_of(tile) + 1) * rows : n; }
  INLINE u64 x_at(u32 token, u32 matrix) const { return u64(token) * token_stride + u64(matrix) * matrix_stride; }
};
