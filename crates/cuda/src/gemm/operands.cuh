// What every GEMM kernel is given, and the ways of reading and writing it that they share.
// out[m][n] = bias[n] + sum over K blocks b of x_scale[m][b] * w_scale[n / 128][b] * dot(x[m][b], w[n][b]).
#pragma once
#include "numbers.cuh"

struct Operands {
  const u8 *x, *w;  // [m][128 * k_blocks] and [n][128 * k_blocks] e4m3
  const float *x_scale, *w_scale;
  const void* bias;  // or null
  u16* out;
  u32 m, n, k_blocks;
  u32 token_stride, block_stride;  // of x_scale
  u32 out_type, bias_type;
  u32 constant_weights;  // w and w_scale may be read before the previous kernel ends

  // Tiles overhang the operands, where any finite scale will do.
  INLINE const float* token_scale(u32 token, u32 block) const {
    return x_scale + u64(min(token, m - 1)) * token_stride + u64(min(block, k_blocks - 1)) * block_stride;
  }
  INLINE const float* weight_scale(u32 row, u32 block) const {
    return w_scale + u64(min(row, n - 1) / 128) * k_blocks + min(block, k_blocks - 1);
  }
  INLINE float bias_of(u32 row) const { return load_as_f32(bias_type, bias, min(row, n - 1)); }
  INLINE void store(u32 token, u32 row, float value) const {
    if (token < m && row < n) out[u64(token) * n + row] = pack_pair(out_type, value, 0);
  }
};
