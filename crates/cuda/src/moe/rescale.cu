// Brings every block of a row of MX tokens to the row's largest scale, in place, and leaves that scale as the first
// block's. The scales are powers of two, so only values below 2^-14 of the row's largest are rounded.
//
// Wide tiles of 4-bit weights need this: loading a scale per token and block would take longer than their MMAs.
// A warp takes a row.
#include "mask.cuh"
#include "numbers.cuh"

struct Args {
  uint4* codes;
  float* scales;
  RowMask mask;
  u32 rows, blocks;
  u32 row_pitch, block_pitch;  // of the codes, in chunks of 16 bytes
};

extern "C" __global__ void __launch_bounds__(256) kernel(const __grid_constant__ Args args) {
  admit_next_grid();
  const u32 row = blockIdx.x * 8 + threadIdx.x / 32, lane = lane_id();
  float* scales = args.scales + row * args.blocks;
  uint4* codes = args.codes + row * args.row_pitch + lane % 8;
  wait_for_previous_grid();
  if (row >= args.rows || (args.mask.counts && !args.mask.has(row))) return;
  u32 bits = 0;  // as integers, so that a NaN wins
  for (u32 block = lane; block < args.blocks; block += 32) bits = max(bits, __float_as_uint(scales[block]));
  const float top = __uint_as_float(__reduce_max_sync(ALL_LANES, bits));
  for (u32 first = lane; first < 8 * args.blocks; first += 128) {
    float ratios[4];
    uint4 chunks[4] = {};
    UNROLLED_FOR (u32 i = 0; i < 4; i++) ratios[i] = first / 8 + 4 * i < args.blocks ? scales[first / 8 + 4 * i] : top;
    UNROLLED_FOR (u32 i = 0; i < 4; i++)
      if (ratios[i] < top) chunks[i] = codes[(first / 8 + 4 * i) * args.block_pitch];
    scheduling_fence();
    UNROLLED_FOR (u32 i = 0; i < 4; i++) ratios[i] /= top;
    UNROLLED_FOR (u32 i = 0; i < 4; i++) {
      const u32 factors = pack_pair(F16, ratios[i], ratios[i]);
      const uint4 c = chunks[i];
      if (ratios[i] < 1)
        codes[(first / 8 + 4 * i) * args.block_pitch] = make_uint4(lower_e4m3(c.x, factors), lower_e4m3(c.y, factors),
                                                                   lower_e4m3(c.z, factors), lower_e4m3(c.w, factors));
    }
  }
  __syncwarp();
  if (lane == 0) scales[0] = top;
}
