// GEMM for sm_80 and later, with nothing newer than mma.sync. FP8 codes are widened to f16 in registers.
// A warp takes 32 weight rows by TOKENS tokens. Lane 4g + q reads bytes 32q to 32q + 31 of each K block of both
// operands straight from memory: a dot product does not care which of its terms a lane holds.
//
// Macros   Those of operands.cuh; TOKENS; WARPS_M, WARPS_N and WARPS_K, the CTA's warps along each axis; SHUFFLED;
//          UNALIGNED, for 16-bit rows that do not all start and end at multiples of 16 bytes.
// Order    Warp i of WARPS_K takes every WARPS_K-th block, and their sums are added in order.
#include "mma.cuh"
#include "operands.cuh"

struct Args : Operands {
  Batch batch;
};

constexpr int ACC = TOKENS / 2, THREADS = 32 * WARPS_M * WARPS_N * WARPS_K;

INLINE void load_codes(u32 (&words)[8], const u8* from, u32 stride) {
  spread(words, *reinterpret_cast<const uint4*>(from));
  spread(words + 4, *reinterpret_cast<const uint4*>(from + stride));
}

// Reads 16 values of a row of `k`, from `column` on. Those past its end are zero.
INLINE void load_values(u32 (&words)[8], const u8* operand, u64 row_at, u32 column, u32 k) {
  const u16* from = reinterpret_cast<const u16*>(operand) + row_at + column;
  const int count = k - column;
  auto value = [&](int i) -> u32 { return i < count ? from[i] : 0; };
  if (UNALIGNED)
    UNROLLED_FOR (int i = 0; i < 8; i++) words[i] = value(2 * i) | value(2 * i + 1) << 16;
  else
    UNROLLED_FOR (int i = 0; i < 2; i++)
      spread(words + 4 * i, 8 * i < count ? reinterpret_cast<const uint4*>(from)[i] : uint4{});
}

// A warp's part of the product.
struct Part {
  const Args& args;
  u32 matrix, first_row, first_token;
  u32 g = lane_id() / 4, q = lane_id() % 4;

  INLINE u32 row(int i) const { return min(first_row + 8 * i + g, args.n - 1); }
  INLINE u32 token(int j) const { return min(first_token + 8 * j + g, args.m - 1); }

  INLINE void add_values(u32 block, float (&total)[2][ACC]) const {
    const u32 column = block * 64 + 16 * q, k = args.batch.k;
    u32 a[2][4][4], words[8];
    UNROLLED_FOR (int i = 0; i < 4; i++) {
      load_values(words, args.w, u64(row(i)) * k, column, k);
      UNROLLED_FOR (int j = 0; j < 8; j++) a[i / 2][j / 2][i % 2 + j % 2 * 2] = words[j];
    }
    UNROLLED_FOR (int j = 0; j < TOKENS / 8; j++) {
      if (UNALIGNED) scheduling_fence();  // or ptxas fetches every token's values at once, and spills
      load_values(words, args.x, args.batch.x_at(token(j), matrix), column, k);
      UNROLLED_FOR (int i = 0; i < 8; i++)
        mma(ELEMENT == CODE_BF16 ? BF16 : F16, total[i % 2] + 4 * j, a[i % 2][i / 2], words[i / 2 * 2],
            words[i / 2 * 2 + 1]);
    }
  }

  INLINE void add_codes(u32 block, float (&total)[2][ACC]) const {
    const u64 k = args.k_blocks * 128;
    const u32 column = block * 128 + 32 * q;
    u32 a[2][8][4];
    UNROLLED_FOR (int i = 0; i < 4; i++) {
      u32 words[8];
      if (SHUFFLED) load_codes(words, args.w + row(i) / 16 * 16 * k + column * 16 + row(i) % 16 * 16, 256);
      else load_codes(words, args.w + row(i) * k + column, 16);
      UNROLLED_FOR (int j = 0; j < 16; j++) a[i / 2][j / 2][i % 2 + j % 2 * 2] = widen_e4m3_small(words[j / 2], j % 2);
    }
    const float of_weights = PER_BLOCK ? *args.weight_scale(first_row, block) : 1;
    UNROLLED_FOR (int j = 0; j < TOKENS / 8; j++) {
      u32 words[8];
      load_codes(words, args.x + (BATCHED ? args.batch.x_at(token(j), matrix) : token(j) * k) + column, 16);
      float part[2][4] = {};
      UNROLLED_FOR (int step = 0; step < 8; step++) {
        const u32 low = widen_e4m3_small(words[step], 0), high = widen_e4m3_small(words[step], 1);
        mma(F16, part[0], a[0][step], low, high), mma(F16, part[1], a[1][step], low, high);
      }
      UNROLLED_FOR (int e = 0; e < 2; e++) {
        const float scale =
            PER_BLOCK ? *args.token_scale(first_token + 8 * j + 2 * q + e, block, matrix) * of_weights : 1;
        UNROLLED_FOR (int i = 0; i < 4; i++)
          total[i / 2][4 * j + i % 2 * 2 + e] += scale * (part[i / 2][i % 2 * 2 + e] * 65536.f);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) kernel(const __grid_constant__ Args args) {
  const u32 warp = warp_id(), g = lane_id() / 4, q = lane_id() % 4, k_part = warp / (WARPS_M * WARPS_N);
  const u32 first_row = args.batch.first_row(blockIdx.x, WARPS_N * 32) + warp % WARPS_N * 32;
  const u32 first_token = (blockIdx.y * WARPS_M + warp / WARPS_N % WARPS_M) * TOKENS;
  const Part part{args, args.batch.matrix_of(blockIdx.x), first_row, first_token};
  float total[2][ACC] = {};
  wait_for_previous_grid();
  admit_next_grid();

  ROLLED_FOR (u32 block = k_part; block < args.k_blocks; block += WARPS_K)
    IS_FP8 ? part.add_codes(block, total) : part.add_values(block, total);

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
    UNROLLED_FOR (int c = 0; c < ACC / 2; c++) {
      const u32 token = first_token + c / 2 * 8 + 2 * q + c % 2;
      float sum = total[i / 2][c / 2 * 4 + i % 2 * 2 + c % 2];
      if (PER_CHANNEL) sum *= *args.token_scale(token, 0) * *args.weight_scale(row, 0);
      args.store(token, row, args.batch.end_row(blockIdx.x, args.n), sum + bias);
    }
  }
}
