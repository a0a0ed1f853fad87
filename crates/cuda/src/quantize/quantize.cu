// The stand-alone quantiser, which also feeds `linear`. Eight lanes take 128 values of a row. Where a group has several
// rows, a CTA takes 128 columns of them; where it is a whole row, that row; otherwise 32 runs of 128, in memory's
// order.
//
// Macros   ELEMENT, SCALE, GROUP_ROWS, GROUP_COLUMNS and UE8M0, which describe the scheme; IN_TYPE; and for
//          whole rows, HELD_RUNS and ROW_THREADS, the most that a CTA has.
//          GATED, if a row of x is a gate and then an up projection, which stand for silu(gate) * up in IN_TYPE.
// PDL      The next grid is admitted at once, so that a GEMM can fill its ring with weights meanwhile.
#include "quantize.cuh"

constexpr bool IS_FP8 = ELEMENT == CODE_E4M3 && SCALE == SCALE_F32 && GROUP_COLUMNS == 128;
constexpr bool FP8_ROWS = IS_FP8 && GROUP_ROWS == 1, FP8_BLOCKS = IS_FP8 && GROUP_ROWS == 128 && !UE8M0;
constexpr bool FP8_CHANNELS = ELEMENT == CODE_E4M3 && SCALE == SCALE_F32 && GROUP_ROWS == 1 && GROUP_COLUMNS > 128;
constexpr bool FP8_TILES = ELEMENT == CODE_E4M3 && SCALE == SCALE_E8M0 && GROUP_ROWS == 32 && GROUP_COLUMNS == 32;
constexpr bool IS_MX =
    (ELEMENT == CODE_E4M3 || ELEMENT == CODE_E2M1) && SCALE == SCALE_E8M0 && GROUP_ROWS * GROUP_COLUMNS == 32;
constexpr bool IS_INT4 = ELEMENT == CODE_INT4 && (SCALE == SCALE_BF16 || SCALE == SCALE_F16) && GROUP_ROWS == 1 &&
                         128 % GROUP_COLUMNS == 0 && GROUP_COLUMNS >= 32;
constexpr bool IS_NVFP4 = ELEMENT == CODE_E2M1 && SCALE == SCALE_E4M3 && GROUP_ROWS == 1 && GROUP_COLUMNS == 16;
static_assert(FP8_ROWS || FP8_BLOCKS || FP8_CHANNELS || FP8_TILES || IS_MX || IS_INT4 || IS_NVFP4,
              "this kernel does not know the scheme");

struct Args {
  const void* x;
  u8* codes;
  void* scales;
  u32 rows, columns;
  u32 code_columns;              // codes per row; past `columns` they are zero
  u32 row_stride, group_stride;  // of the scales, in elements
  u32 blocks;                    // runs of 128 per row
};

INLINE void load(Values& v, const Args& args, u32 row, u32 block) {
  const int count = row < args.rows ? args.columns - block * 128 : 0;
  const u64 first = u64(row) * args.columns * (1 + GATED) + block * 128;
  load_values<IN_TYPE>(v, args.x, first, count, args.columns % 4 == 0);
  if (!GATED) return;
  Values up;
  load_values<IN_TYPE>(up, args.x, first + args.columns, count, args.columns % 4 == 0);
  UNROLLED_FOR (int i = 0; i < 16; i++) {
    float& gate = v[i / 4][i % 4];
    gate = unpack_pair(IN_TYPE, pack_pair(IN_TYPE, __fdividef(gate, 1 + __expf(-gate)) * up[i / 4][i % 4], 0)).x;
  }
}

// NaN becomes the zero point.
INLINE u32 int4_code(float value) { return min(max(__float2int_rn(value), -8), 7) + 8; }

INLINE void store_codes(const Values& v, const Args& args, u32 row, u32 block) {
  constexpr int PER_BYTE = ELEMENT == CODE_E4M3 ? 1 : 2, BYTES = 4 / PER_BYTE;
  const u32 row_bytes = (args.code_columns + PER_BYTE - 1) / PER_BYTE;
  if (row >= args.rows) return;
  UNROLLED_FOR (int group = 0; group < 4; group++) {
    const u32 at = (block * 128 + 32 * group + threadIdx.x % 8 * 4) / PER_BYTE;
    u8* to = args.codes + u64(row) * row_bytes + at;
    u32 codes = 0;
    if (ELEMENT == CODE_E4M3) codes = e4m3_codes(v[group]);
    else
      UNROLLED_FOR (int i = 0; i < 4; i++) {
        const u32 code = IS_INT4 ? int4_code(v[group][i]) : e2m1_code(v[group][i]);
        if (IS_MX || 2 * at + i < args.columns) codes |= code << 4 * i;
      }
    if (row_bytes % BYTES) {
      UNROLLED_FOR (int i = 0; i < BYTES; i++)
        if (at + i < row_bytes) to[i] = codes >> 8 * i;
    } else if (at < row_bytes) {
      if (PER_BYTE == 2) *reinterpret_cast<u16*>(to) = codes;
      else *reinterpret_cast<u32*>(to) = codes;
    }
  }
}

INLINE void quantize_block(const Args& args) {
  __shared__ u32 of_warp[8];
  const u32 block = blockIdx.x % args.blocks, block_row = blockIdx.x / args.blocks,
            row = block_row * 128 + threadIdx.x / 8;
  Values v[4];
  u32 largest = 0;
  UNROLLED_FOR (int i = 0; i < 4; i++) load(v[i], args, row + 32 * i, block), largest = max(largest, largest_of(v[i]));
  of_warp[threadIdx.x / 32] = __reduce_max_sync(ALL_LANES, largest);
  __syncthreads();
  const float scale = fp8_scale(largest_in_eight_lanes(of_warp[threadIdx.x % 8]));
  if (threadIdx.x == 0) static_cast<float*>(args.scales)[blockIdx.x] = scale;
  UNROLLED_FOR (int i = 0; i < 4; i++) divide(v[i], scale), store_codes(v[i], args, row + 32 * i, block);
}

INLINE void quantize_tiles(const Args& args) {
  __shared__ u32 of_warp[4][8];
  const u32 block = blockIdx.x % args.blocks, tile_row = blockIdx.x / args.blocks,
            row = tile_row * 32 + threadIdx.x / 8;
  Values v;
  load(v, args, row, block);
  UNROLLED_FOR (int i = 0; i < 4; i++) of_warp[i][threadIdx.x / 32] = __reduce_max_sync(ALL_LANES, largest_of(v[i]));
  __syncthreads();
  UNROLLED_FOR (u32 group = 0; group < 4; group++) {
    const u32 scale = mx_scale<false>(largest_in_eight_lanes(of_warp[group][threadIdx.x % 8]));
    if (threadIdx.x == 0 && (4 * block + group) * 32 < args.columns)
      static_cast<u8*>(args.scales)[u64(tile_row) * args.row_stride + 4 * block + group] = scale;
    UNROLLED_FOR (int i = 0; i < 4; i++) v[group][i] = __fmul_rn(v[group][i], power_of_two(127 - int(scale)));
  }
  store_codes(v, args, row, block);
}

// A thread keeps its first HELD_RUNS in registers while the row's scale is found, and reads any others twice.
INLINE void quantize_row(const Args& args) {
  __shared__ u32 of_warp[32];
  const u32 row = blockIdx.x, own = threadIdx.x / 8, runs = blockDim.x / 8;
  Values v[HELD_RUNS], other;
  u32 largest = 0;
  UNROLLED_FOR (int i = 0; i < HELD_RUNS; i++) load(v[i], args, row, i * runs + own);
  UNROLLED_FOR (int i = 0; i < HELD_RUNS; i++) largest = max(largest, largest_of(v[i]));
  ROLLED_FOR (u32 first = HELD_RUNS * runs; first < args.blocks; first += runs)
    load(other, args, row, first + own), largest = max(largest, largest_of(other));
  of_warp[threadIdx.x / 32] = __reduce_max_sync(ALL_LANES, largest);
  __syncthreads();
  const float scale = fp8_scale(__reduce_max_sync(ALL_LANES, lane_id() < blockDim.x / 32 ? of_warp[lane_id()] : 0));
  if (threadIdx.x == 0) static_cast<float*>(args.scales)[u64(row) * args.row_stride] = scale;
  UNROLLED_FOR (int i = 0; i < HELD_RUNS; i++) divide(v[i], scale), store_codes(v[i], args, row, i * runs + own);
  ROLLED_FOR (u32 first = HELD_RUNS * runs; first < args.blocks; first += runs)
    load(other, args, row, first + own), divide(other, scale), store_codes(other, args, row, first + own);
}

// The bits of INT4's or NVFP4's scale for a group, and their value. One that would round to zero is 1.
INLINE u32 rounded_scale(u32 largest, float& value) {
  const float ratio = __fdiv_rn(__uint_as_float(largest), IS_INT4 ? 7.5f : 6.f);
  constexpr int TYPE = SCALE == SCALE_BF16 ? BF16 : F16;
  auto encode = [](float scale) { return IS_INT4 ? pack_pair(TYPE, scale, 0) : e4m3_codes({scale, 0, 0, 0}); };
  u32 bits = IS_NVFP4 && largest >= 0x7f800000 ? 0x7f : encode(ratio);
  if (bits == 0) bits = encode(1);
  value = IS_INT4 ? unpack_pair(TYPE, bits).x : unpack_pair(F16, widen_e4m3_small(bits, 0)).x * 256;
  return bits;
}

// Divides each group of INT4 or NVFP4 by its scale, and stores the scales.
INLINE void scale_by_rounded(Values& v, const Args& args, u32 row, u32 block) {
  constexpr int LANES = GROUP_COLUMNS < 32 ? GROUP_COLUMNS / 4 : 8, PARTS = GROUP_COLUMNS < 32 ? 1 : GROUP_COLUMNS / 32;
  UNROLLED_FOR (int first = 0; first < 4; first += PARTS) {
    u32 largest = 0;
    UNROLLED_FOR (int i = 0; i < PARTS; i++) largest = max(largest, largest_of(v[first + i]));
    UNROLLED_FOR (int step = 1; step < LANES; step *= 2)
      largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, step));
    float scale;
    const u32 bits = rounded_scale(largest, scale), column = block * 128 + 32 * first + threadIdx.x % 8 * 4;
    if (threadIdx.x % LANES == 0 && row < args.rows && column < args.columns) {
      const u64 at = u64(row) * args.row_stride + column / GROUP_COLUMNS;
      if (IS_INT4) static_cast<u16*>(args.scales)[at] = bits;
      else static_cast<u8*>(args.scales)[at] = bits;
    }
    UNROLLED_FOR (int i = 4 * first; i < 4 * (first + PARTS); i++) v[i / 4][i % 4] = __fdiv_rn(v[i / 4][i % 4], scale);
  }
}

extern "C" __global__ void __launch_bounds__(FP8_CHANNELS ? ROW_THREADS : 256)
    kernel(const __grid_constant__ Args args) {
  admit_next_grid();
  const u32 run = blockIdx.x * 32 + threadIdx.x / 8, row = run / args.blocks, block = run % args.blocks;
  wait_for_previous_grid();
  if (FP8_BLOCKS) return quantize_block(args);
  if constexpr (FP8_TILES) return quantize_tiles(args);
  if constexpr (FP8_CHANNELS) return quantize_row(args);

  const u64 scales_at = u64(row) * args.row_stride;
  const bool writes_scales = threadIdx.x % 8 == 0 && row < args.rows;
  Values v;
  load(v, args, row, block);
  if (FP8_ROWS) {
    const float scale = fp8_scale<UE8M0>(largest_in_eight_lanes(largest_of(v)));
    if (writes_scales) static_cast<float*>(args.scales)[scales_at + u64(block) * args.group_stride] = scale;
    divide(v, scale);
  } else if constexpr (IS_INT4 || IS_NVFP4) {
    scale_by_rounded(v, args, row, block);
  } else {
    u32 scales[4];
    scale_groups<ELEMENT == CODE_E2M1>(v, scales);
    UNROLLED_FOR (u32 i = 0; i < 4; i++)
      if (writes_scales && (4 * block + i) * 32 < args.columns)
        static_cast<u8*>(args.scales)[scales_at + 4 * block + i] = scales[i];
  }
  store_codes(v, args, row, block);
}
