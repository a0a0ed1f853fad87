// The reference on a GPU: dequantised rows times f32 vectors, element by element in f32, with no tensor core and none
// of the kernels' conversions. A warp takes one row and eight vectors.
#include "prelude.cuh"

static_assert(FORMAT_COUNT == 3, "`weight` must learn to decode the new format");

struct Args {
  const u8* codes;
  const void* scales;
  const float* vectors;
  float* out;
  u32 rows, columns, count, format, shuffled;
};

INLINE float decode(u32 code, int exponent_bits, int mantissa_bits, int bias) {
  const int mantissa = code % (1 << mantissa_bits), exponent = (code >> mantissa_bits) % (1 << exponent_bits);
  const float size =
      ldexpf(exponent ? mantissa + (1 << mantissa_bits) : mantissa, max(exponent, 1) - bias - mantissa_bits);
  return code >> (exponent_bits + mantissa_bits) ? -size : size;
}

INLINE float weight(const Args& args, u64 row, u32 column) {
  const float nan = __int_as_float(0x7fc00000);
  float value;
  if (args.format == MXFP4) {
    value = decode(args.codes[row * ((args.columns + 1) / 2) + column / 2] >> column % 2 * 4 & 15, 2, 1, 1);
  } else {
    const u64 shuffled_at = row / 16 * 16 * args.columns + column / 16 * 256 + row % 16 * 16 + column % 16;
    const u32 code = args.codes[args.shuffled ? shuffled_at : row * args.columns + column];
    value = code % 128 == 127 ? nan : decode(code, 4, 3, 7);
  }
  if (args.format == FP8)
    return value * static_cast<const float*>(args.scales)[row / 128 * ((args.columns + 127) / 128) + column / 128];
  const int scale = static_cast<const u8*>(args.scales)[row * ((args.columns + 31) / 32) + column / 32];
  return scale == 255 ? nan : ldexpf(value, scale - 127);
}

extern "C" __global__ void __launch_bounds__(256) kernel(const __grid_constant__ Args args) {
  wait_for_previous_grid();
  const u32 row = blockIdx.x * 8 + threadIdx.x / 32;
  if (row >= args.rows) return;
  for (u32 first = blockIdx.y * 8; first < args.count; first += gridDim.y * 8) {
    float sums[8] = {};
    for (u32 column = lane_id(); column < args.columns; column += 32) {
      const float value = weight(args, row, column);
      UNROLLED_FOR (u32 i = 0; i < 8; i++)
        sums[i] += value * args.vectors[u64(min(first + i, args.count - 1)) * args.columns + column];
    }
    UNROLLED_FOR (u32 i = 0; i < 8; i++) {
      UNROLLED_FOR (int step = 1; step < 32; step *= 2) sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], step);
      if (lane_id() == 0 && first + i < args.count) args.out[u64(first + i) * args.rows + row] = sums[i];
    }
  }
}
