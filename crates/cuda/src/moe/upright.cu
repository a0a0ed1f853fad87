// Either GEMM of a MoE for experts with many rows and 8-bit weights. Tokens take wgmma's 64-row side, one warpgroup to
// 64 of them, and weights its width, in two passes of 128. A lane then needs two token scales per block rather than 32,
// whose loads would compete with the MMAs for shared memory.
//
// In lane 4g + q of warp i, total[pass][8w + 4h + 2r + e] is the row (w, 2q + e, pass, h) of panel.cuh times the token
// 16i + 8r + g.
#include "feed.cuh"

static_assert(TOKENS == 128 && !WIDE && !PERMUTED && !ROW_SCALES && FORMAT != MXFP4 && !HAS_GROUP_SCALES,
              "no such scheme");

INLINE void multiply_block(Totals& total, u32 base, u32 warp, u32 scales_at, const Ring& ring) {
  const u32 tokens = base / 16 + (TOKENS_AT + ring.stage * TOKEN_BYTES) / 16 + warp / 4 * 512;
  const u32 weights = base / 16 + (PANELS_AT + ring.stage * PANEL_BYTES) / 16,
            scales = base + SCALES_AT + ring.stage * SCALE_BYTES;
  barrier_wait(base + FULL_AT + 8 * ring.stage, ring.phase);
  const float of_tokens[2] = {*shared_address<float>(scales + scales_at),
                              *shared_address<float>(scales + scales_at + scale_at(8))};
  const float2 of_weights = FORMAT == FP8 ? *shared_address<float2>(scales + TOKEN_SCALE_BYTES) : make_float2(1, 1);
  UNROLLED_FOR (int pass = 0; pass < 2; pass++) {
    float part[ACC];
    pin<ACC>(part);
    wgmma_fence();
    UNROLLED_FOR (int k = 0; k < 4; k++)
      Wgmma<128>::e4m3(part, descriptor(tokens, k), descriptor(weights + pass * 1024, k), k);
    wgmma_commit();
    wgmma_wait(0);
    pin<ACC>(part);
    if (pass == 1) barrier_arrive_if(base + EMPTY_AT + 8 * ring.stage, elect_one());
    UNROLLED_FOR (int i = 0; i < ACC; i++) {
      const float scale = of_tokens[i / 2 % 2] * ((STAGE == 1 ? pass : i / 32) ? of_weights.y : of_weights.x);
      total[pass][i] = fmaf(scale, part[i], total[pass][i]);
    }
    pin<ACC>(total[pass]);
  }
}

// Calls use(r, w, e, sums, factor, bias) for each four rows that a lane holds of each of its two tokens.
INLINE void each_four(const Args& args, const Item& item, u32 slot, const Totals& total, auto use) {
  auto with_bias = [&](bool has_bias) {
    UNROLLED_FOR (int i = 0; i < 16; i++) {
      const u32 w = i / 2, e = i % 2, index = 8 * w + threadIdx.x % 4 * 2 + e;
      const float4 factor = FORMAT == FP8 ? make_float4(1, 1, 1, 1) : shared_address<float4>(slot + FACTORS_AT)[index];
      const float4 bias = has_bias ? biases(args, item, index) : make_float4(-0.f, -0.f, -0.f, -0.f);
      UNROLLED_FOR (int r = 0; r < 2; r++) {
        const int at = 8 * w + 2 * r + e;
        use(r, w, e, make_float4(total[0][at], total[0][at + 4], total[1][at], total[1][at + 4]), factor, bias);
      }
    }
  };
  if (args.bias) with_bias(true);
  else with_bias(false);
}

// A warp holds whole blocks of its 16 tokens, and passes them through its own share of the exchange, 8 at a time.
INLINE void store_intermediate(const Args& args, const Item& item, u32 slot, u32 warp, const Totals& total) {
  const u32 lane = lane_id(), exchange = FINISH_AT + warp * 8 * EXCHANGE_PITCH, token = 16 * warp + lane / 4;
  const float weights[2] = {routing_weight(args, item, token), routing_weight(args, item, token + 8)};
  u32 pairs[2][16];
  each_four(args, item, slot, total, [&](int r, int w, int e, float4 sums, float4 factor, float4 bias) {
    pairs[r][2 * w + e] = activate_pair(args, sums, weights[r], factor, bias);
  });
  ROLLED_FOR (u32 first = 0; first < 16; first += 8) {
    UNROLLED_FOR (int w = 0; w < 8; w++) {
      shared_at<uint2>(exchange + lane / 4 * EXCHANGE_PITCH)[4 * w + lane % 4] =
          make_uint2(pairs[0][2 * w], pairs[0][2 * w + 1]);
      pairs[0][2 * w] = pairs[1][2 * w], pairs[0][2 * w + 1] = pairs[1][2 * w + 1];
    }
    __syncwarp();
    UNROLLED_FOR (u32 half = 0; half < 8; half += 4)
      requantize(args, item, 16 * warp + first + half + lane / 8, exchange + (half + lane / 8) * EXCHANGE_PITCH);
  }
}

// A lane holds eight neighbouring results at a time. Each warp stages its 16 tokens, which then leave by bulk copies
// while the next item multiplies. The pitch keeps the two rows of a quarter warp in different banks.
INLINE void store_results(const Args& args, const Item& item, u32 slot, u32 warp, const Totals& total) {
  constexpr u32 PITCH = 576;
  static_assert(STAGE == 1 || TOKENS * PITCH == STAGING_BYTES, "the host and the kernel disagree on the staging");
  const u32 lane = lane_id(), staged = shared_base() + STAGING_AT + 16 * warp * PITCH, token = 16 * warp + lane;
  uint2 low[2];
  stores_wait<0>();
  __syncwarp();
  each_four(args, item, slot, total, [&](int r, int w, int e, float4 sums, float4 factor, float4 bias) {
    const uint2 four = round_results(sums, factor, bias);
    if (e == 0) low[r] = four;
    else
      shared_address<uint4>(staged + (8 * r + lane / 4) * PITCH)[4 * w + lane % 4] =
          make_uint4(low[r].x, low[r].y, four.x, four.y);
  });
  fence_async_proxy();
  __syncwarp();
  u8* to = args.out + (u64(item.tile.first_row + token) * args.row_tiles + item.row_tile) * 512;
  if (lane < 16 && token < item.tile.rows) store_run(to, staged + lane * PITCH, 512);
  stores_commit();
}

INLINE void multiply(const Args& args, u32 warp) {
  const u32 base = uniform(shared_base()), scales_at = held(scale_at(16 * warp + lane_id() / 4));
  Ring ring;
  each_item(base, [&](const Item& item, u32 slot) {
    const u32 rows = uniform(item.tile.rows), blocks = uniform(item.blocks);
    Totals total = {};
    if (warp / 4 * 64 < rows) {
      ROLLED_FOR (u32 block = 0; block < blocks; block++, ring.next(STAGES))
        multiply_block(total, base, warp, scales_at, ring);
    } else {
      ROLLED_FOR (u32 block = 0; block < blocks; block++, ring.next(STAGES)) {
        barrier_wait(base + FULL_AT + 8 * ring.stage, ring.phase);
        barrier_arrive_if(base + EMPTY_AT + 8 * ring.stage, elect_one());
      }
    }
    if (STAGE == 1 && uniform(item.parts) > 1 && !add_parts(args, item, total, TOKENS, FINISH_AT)) return;
    if (16 * warp >= rows) return;
    if constexpr (STAGE == 1) store_intermediate(args, item, slot, warp, total);
    else store_results(args, item, slot, warp, total);
  });
  if (STAGE == 2) stores_wait<0>();
}
