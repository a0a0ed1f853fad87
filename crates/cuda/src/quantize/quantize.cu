// The stand-alone quantiser, which also feeds `linear`. Eight lanes take 128 values of a row.
// For 128x128 blocks a CTA takes one block; otherwise it takes 32 runs of 128, in the order of memory.
//
// Macros   ELEMENT, SCALE, GROUP_ROWS, GROUP_COLUMNS and UE8M0, which describe the scheme; IN_TYPE.
// PDL      The next grid is admitted at once, so that a GEMM can fill its ring with weights meanwhile.
#include "quantize.cuh"

constexpr bool IS_FP8 = ELEMENT == CODE_E4M3 && SCALE == SCALE_F32 && GROUP_COLUMNS == 128;
constexpr bool FP8_ROWS = IS_FP8 && GROUP_ROWS == 1, FP8_BLOCKS = IS_FP8 && GROUP_ROWS == 128 && !UE8M0;
constexpr bool IS_MX =
    (ELEMENT == CODE_E4M3 || ELEMENT == CODE_E2M1) && SCALE == SCALE_E8M0 && GROUP_ROWS * GROUP_COLUMNS == 32;
static_assert(FP8_ROWS || FP8_BLOCKS || IS_MX, "this kernel does not know the scheme");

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
  load_values<IN_TYPE>(v, args.x, u64(row) * args.columns + block * 128, count, args.columns % 4 == 0);
}

INLINE void store_codes(const Values& v, const Args& args, u32 row, u32 block) {
  constexpr int PER_BYTE = ELEMENT == CODE_E2M1 ? 2 : 1, BYTES = 4 / PER_BYTE;
  const u32 row_bytes = (args.code_columns + PER_BYTE - 1) / PER_BYTE;
  if (row >= args.rows) return;
  UNROLLED_FOR (int group = 0; group < 4; group++) {
    const u32 at = (block * 128 + 32 * group + threadIdx.x % 8 * 4) / PER_BYTE;
    u8* to = args.codes + u64(row) * row_bytes + at;
    u32 codes = 0;
    if (ELEMENT == CODE_E2M1)
      UNROLLED_FOR (int i = 0; i < 4; i++) codes |= e2m1_code(v[group][i]) << 4 * i;
    else codes = e4m3_codes(v[group]);
    if (row_bytes % BYTES) {
      UNROLLED_FOR (int i = 0; i < BYTES; i++)
        if (at + i < row_bytes) to[i] = codes >> 8 * i;
    } else if (at < row_bytes) {
      if (ELEMENT == CODE_E2M1) *reinterpret_cast<u16*>(to) = codes;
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

extern "C" __global__ void __launch_bounds__(256) kernel(const __grid_constant__ Args args) {
  admit_next_grid();
  const u32 run = blockIdx.x * 32 + threadIdx.x / 8, row = run / args.blocks, block = run % args.blocks;
  wait_for_previous_grid();
  if (FP8_BLOCKS) return quantize_block(args);

  const u64 scales_at = u64(row) * args.row_stride;
  const bool writes_scales = threadIdx.x % 8 == 0 && row < args.rows;
  Values v;
  load(v, args, row, block);
  if (FP8_ROWS) {
    const float scale = fp8_scale<UE8M0>(largest_in_eight_lanes(largest_of(v)));
    if (writes_scales) static_cast<float*>(args.scales)[scales_at + u64(block) * args.group_stride] = scale;
    divide(v, scale);
  } else {
    u32 scales[4];
    scale_groups<ELEMENT == CODE_E2M1>(v, scales);
    UNROLLED_FOR (u32 i = 0; i < 4; i++)
      if (writes_scales && (4 * block + i) * 32 < args.columns)
        static_cast<u8*>(args.scales)[scales_at + 4 * block + i] = scales[i];
  }
  store_codes(v, args, row, block);
}
