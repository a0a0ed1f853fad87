// Block-scale FP8 GEMM for sm_80 and later, with nothing newer than mma.sync. Codes are widened to f16 in registers.
// A warp takes 32 weight rows by TOKENS tokens. Lane 4g + q reads bytes 32q to 32q + 31 of each K block of both
// operands straight from memory: a dot product does not care which of its terms a lane holds.
//
// Macros   TOKENS; WARPS_M, WARPS_N and WARPS_K, the CTA's warps along each axis; SHUFFLED.
// Order    Warp i of WARPS_K takes every WARPS_K-th block, and their sums are added in order.
#include "mma.cuh"
#include "operands.cuh"

using Args = Operands;
constexpr int ACC = TOKENS / 2, THREADS = 32 * WARPS_M * WARPS_N * WARPS_K;

INLINE void load_codes(u32 (&words)[8], const u8* from, u32 stride) {
  spread(words, *reinterpret_cast<const uint4*>(from));
  spread(words + 4, *reinterpret_cast<const uint4*>(from + stride));
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) kernel(const __grid_constant__ Operands args) {
  const u32 warp = warp_id(), g = lane_id() / 4, q = lane_id() % 4, k_part = warp / (WARPS_M * WARPS_N);
  const u32 first_row = (blockIdx.x * WARPS_N + warp % WARPS_N) * 32;
  const u32 first_token = (blockIdx.y * WARPS_M + warp / WARPS_N % WARPS_M) * TOKENS;
  const u64 k = args.k_blocks * 128;
  float total[2][ACC] = {};
  wait_for_previous_grid();
  admit_next_grid();

  for (u32 block = k_part; block < args.k_blocks; block += WARPS_K) {
    const u32 column = block * 128 + 32 * q;
    u32 a[2][8][4];
    UNROLLED_FOR (int i = 0; i < 4; i++) {
      const u32 row = min(first_row + 8 * i + g, args.n - 1);
      u32 words[8];
      if (SHUFFLED) load_codes(words, args.w + row / 16 * 16 * k + column * 16 + row % 16 * 16, 256);
      else load_codes(words, args.w + row * k + column, 16);
      UNROLLED_FOR (int j = 0; j < 16; j++) a[i / 2][j / 2][i % 2 + j % 2 * 2] = widen_e4m3_small(words[j / 2], j % 2);
    }
    const float of_weights = *args.weight_scale(first_row, block);
    UNROLLED_FOR (int j = 0; j < TOKENS / 8; j++) {
      u32 words[8];
      load_codes(words, args.x + min(first_token + 8 * j + g, args.m - 1) * k + column, 16);
      float part[2][4] = {};
      UNROLLED_FOR (int step = 0; step < 8; step++) {
        const u32 low = widen_e4m3_small(words[step], 0), high = widen_e4m3_small(words[step], 1);
        mma(F16, part[0], a[0][step], low, high), mma(F16, part[1], a[1][step], low, high);
      }
      UNROLLED_FOR (int e = 0; e < 2; e++) {
        const float scale = *args.token_scale(first_token + 8 * j + 2 * q + e, block) * of_weights;
        UNROLLED_FOR (int i = 0; i < 4; i++)
          total[i / 2][4 * j + i % 2 * 2 + e] += scale * (part[i / 2][i % 2 * 2 + e] * 65536.f);
      }
    }
  }

  if (WARPS_K > 1) {
    float* parts = shared_at<float>(0) + threadIdx.x;
    UNROLLED_FOR (int i = 0; i < 2 * ACC; i++) parts[i * THREADS] = total[i / ACC][i % ACC];
    __syncthreads();
    if (k_part > 0) return;
    ROLLED_FOR (int other = 1; other < WARPS_K; other++) {
      UNROLLED_FOR (int i = 0; i < 2 * ACC; i++)
        total[i / ACC][i % ACC] += parts[i * THREADS + other * (THREADS / WARPS_K)];
    }
  }
  UNROLLED_FOR (int i = 0; i < 4; i++) {
    const u32 row = first_row + 8 * i + g;
    const float bias = args.bias ? args.bias_of(row) : 0;
    UNROLLED_FOR (int c = 0; c < ACC / 2; c++)
      args.store(first_token + c / 2 * 8 + 2 * q + c % 2, row, total[i / 2][c / 2 * 4 + i % 2 * 2 + c % 2] + bias);
  }
}
