// Either GEMM of a MoE for sm_80 and later, with nothing newer than mma.sync. It shares the Hopper kernel's weights,
// schedule and finish. Each lane reads its 32 weights per row, and the same 32 of 16-bit tokens, from memory.
#include "finish.cuh"

static_assert(WIDE && !PERMUTED, "tokens must be 16-bit and in their natural order");
static_assert(FINISH_BYTES == SHARED_BYTES, "the host and the kernel disagree on shared memory");

// FP8 tokens keep a scale for each block.
constexpr bool SCALED = ACTIVATIONS == AS_FP8;
constexpr int FRAGMENTS = 8 * WEIGHT_TERMS;  // in a pass

extern "C" __global__ void __launch_bounds__(MATH_THREADS, 1) kernel(const __grid_constant__ Args args) {
  const u32 warp = warp_id(), g = lane_id() / 4, q = lane_id() % 4;
  wait_for_previous_grid();
  admit_next_grid();
  const Share share(warp);
  Finisher<0> finisher;
  Schedule schedule(args);
  for (Item item; schedule.next(item);) {
    const u64 slab = item.slab(args), first = slab * args.blocks + item.first_block;
    u32 rows[TOKENS / 8];
    UNROLLED_FOR (int j = 0; j < TOKENS / 8; j++) {
      const u32 row = item.tile.first_row + min(8 * j + g, item.tile.rows - 1);
      rows[j] = STAGE == 1 ? args.token_of_row[row] : row;
    }
    Totals total = {};
    Codes codes[2] = {{share}, {share}};
    UNROLLED_FOR (int pass = 0; pass < 2; pass++) codes[pass].load(args.panels + first * PANEL_BYTES, pass);
    ROLLED_FOR (u32 block = 0; block < item.blocks; block++) {
      u32 a[2][FRAGMENTS][4];
      float of_weights[2] = {1, 1};
      UNROLLED_FOR (int pass = 0; pass < 2; pass++) {
        UNROLLED_FOR (int i = 0; i < FRAGMENTS; i++) decode_term<WEIGHT_TERMS>(codes[pass], MMA_TYPE, a[pass][i], i);
        if (block + 1 < item.blocks) codes[pass].load(args.panels + (first + block + 1) * PANEL_BYTES, pass);
        if (BLOCK_SCALES) of_weights[pass] = args.factors[(first + block) * 4 + (STAGE == 1 ? pass : warp / 4)];
      }
      UNROLLED_FOR (int j = 0; j < TOKENS / 8; j++) {
        if (8 * j >= item.tile.rows) break;
        const u32 k_block = item.first_block + block, run = rows[j] * args.blocks + k_block,
                  pitch = args.plane_rows * 128;
        const Place from = STAGE == 1
                               ? Place{args.tokens + u64(run) * BLOCK_BYTES}
                               : Place{args.tokens + (2 * k_block * pitch + rows[j] * 128), pitch, swizzle_of(g)};
        u32 b[16];
        UNROLLED_FOR (int i = 0; i < 4; i++) spread(b + 4 * i, from.at<uint4>(64 * q + 16 * i));
        const float of_token = SCALED ? args.token_scales[run] : 1.f;
        UNROLLED_FOR (int pass = 0; pass < 2; pass++) {
          float part[4] = {}, *sums = total[pass] + 4 * j;
          UNROLLED_FOR (int i = 0; i < FRAGMENTS; i++)
            mma(MMA_TYPE, SCALED ? part : sums, a[pass][i], b[i / WEIGHT_TERMS * 2], b[i / WEIGHT_TERMS * 2 + 1]);
          if (SCALED)
            UNROLLED_FOR (int e = 0; e < 2; e++) {
              const float scale = __shfl_sync(ALL_LANES, of_token, (2 * q + e) * 4) * of_weights[pass];
              sums[e] = fmaf(scale, part[e], sums[e]), sums[2 + e] = fmaf(scale, part[2 + e], sums[2 + e]);
            }
        }
      }
    }
    const float4* factors = reinterpret_cast<const float4*>(args.factors) + slab * 64;
    finisher.finish(args, item, warp, total, BLOCK_SCALES ? make_float4(1, 1, 1, 1) : factors[threadIdx.x / 4]);
  }
}
