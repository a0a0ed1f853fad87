// The reference on a GPU: dequantised rows times f32 vectors, element by element in f32, with no tensor core and none
// of the kernels' conversions. A warp takes one row and eight vectors.
#include "prelude.cuh"

static_assert(ELEMENT_COUNT == 5 && SCALE_COUNT == 6, "`code` or `scale` must learn to decode the new type");

struct Args {
  const u8 *codes, *scales;
  const u8* zeros;            // or null
  const float* global_scale;  // or null
  const float* vectors;
  float* out;
  u32 rows, columns, count;
  u32 element, scale, group_rows, group_columns, shuffled;
};

INLINE float decode(u32 code, int exponent_bits, int mantissa_bits, int bias) {
  const int mantissa = code % (1 << mantissa_bits), exponent = (code >> mantissa_bits) % (1 << exponent_bits);
  const float size =
      ldexpf(exponent ? mantissa + (1 << mantissa_bits) : mantissa, max(exponent, 1) - bias - mantissa_bits);
  return code >> (exponent_bits + mantissa_bits) ? -size : size;
}

INLINE float not_a_number() { return __int_as_float(0x7fc00000); }
INLINE float e4m3(u32 code) { return code % 128 == 127 ? not_a_number() : decode(code, 4, 3, 7); }
INLINE float half(bool is_bf16, const u8* values, u64 index) {
  const u32 code = values[2 * index] | values[2 * index + 1] << 8;
  if (is_bf16) return __uint_as_float(code << 16);
  return (code & 0x7c00) == 0x7c00 ? not_a_number() : decode(code, 5, 10, 15);
}

INLINE float code(const Args& args, u64 row, u32 column, u64 group) {
  if (args.element == CODE_BF16 || args.element == CODE_F16)
    return half(args.element == CODE_BF16, args.codes, row * args.columns + column);
  if (args.element == CODE_E4M3) {
    const u64 shuffled_at = row / 16 * 16 * args.columns + column / 16 * 256 + row % 16 * 16 + column % 16;
    return e4m3(args.codes[args.shuffled ? shuffled_at : row * args.columns + column]);
  }
  const int nibble = args.codes[row * ((args.columns + 1) / 2) + column / 2] >> column % 2 * 4 & 15;
  return args.element == CODE_E2M1 ? decode(nibble, 2, 1, 1) : nibble - (args.zeros ? args.zeros[group] % 16 : 8);
}

INLINE float weight(const Args& args, u64 row, u32 column) {
  const u64 group = row / args.group_rows * ((args.columns - 1) / args.group_columns + 1) + column / args.group_columns;
  const float value = code(args, row, column, group);
  if (args.scale == SCALE_NONE) return value;
  if (args.scale == SCALE_F32) return value * reinterpret_cast<const float*>(args.scales)[group];
  if (args.scale == SCALE_E4M3) return value * e4m3(args.scales[group]);
  if (args.scale == SCALE_E8M0)
    return args.scales[group] == 255 ? not_a_number() : ldexpf(value, args.scales[group] - 127);
  return value * half(args.scale == SCALE_BF16, args.scales, group);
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
      if (args.global_scale) sums[i] *= *args.global_scale;
      UNROLLED_FOR (int step = 1; step < 32; step *= 2) sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], step);
      if (lane_id() == 0 && first + i < args.count) args.out[u64(first + i) * args.rows + row] = sums[i];
    }
  }
}
