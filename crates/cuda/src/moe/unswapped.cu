// Either GEMM of a MoE for experts with many rows, and weights that need no decoding. Tokens take wgmma's 64-row side,
// one warpgroup to 64 of them, and weights its width, in two passes of 128. A lane then needs two token scales per
// block rather than 32, whose loads would compete with the MMAs for shared memory.
//
// In lane 4g + q of warp i, total[pass][8w + 4h + 2r + e] is the row (w, 2q + e, pass, h) of panel.cuh times the token
// 16i + 8r + g.
#include "feed.cuh"

static_assert(TOKENS == 128 && WIDE == (CODE_BITS == 16) && !PERMUTED && !ROW_SCALES && NATIVE && !GROUP_SCALES,
              "no such scheme");

// A warpgroup's way through the ring. While it adds one pass to its totals, the other's MMAs run; so all else that a
// block needs is done while its own last ones do.
struct Walker {
  u32 base, warp, scales_at;
  Releaser release;
  Ring ring;
  float of_tokens[2];
  float2 of_weights = {1, 1};

  // Waits for a stage, and reads its scales.
  INLINE void acquire(const Ring& at) {
    const u32 scales = base + SCALES_AT + at.stage * SCALE_BYTES;
    barrier_wait(base + FULL_AT + 8 * at.stage, at.phase);
    if (WIDE) return;
    UNROLLED_FOR (int r = 0; r < 2; r++) of_tokens[r] = *shared_address<float>(scales + scales_at + scale_at(8 * r));
    if (BLOCK_SCALES) of_weights = *shared_address<float2>(scales + TOKEN_SCALE_BYTES);
  }

  // Multiplies the acquired stage and, if there is `more`, acquires the next. An item's first stage sets the totals.
  template <bool OPENS>
  INLINE void multiply_stage(Totals& total, bool more) {
    const u32 tokens = descriptor_address(base) + (TOKENS_AT + ring.stage * TOKEN_BYTES) / 16 + warp / 4 * 512;
    const u32 weights = descriptor_address(base) + (PANELS_AT + ring.stage * WEIGHT_BYTES) / 16;
    if constexpr (WIDE) multiply_unquantized<OPENS>(total, tokens, weights, more);
    else multiply_scaled<OPENS>(total, tokens, weights, more);
    ring.next(STAGES);
  }

  template <bool OPENS>
  INLINE void multiply_unquantized(Totals& total, u32 tokens, u32 weights, bool more) {
    pin<ACC>(total[0]), pin<ACC>(total[1]);
    wgmma_fence();
    UNROLLED_FOR (int i = 0; i < 8; i++)
      multiply_halves<128>(total[i % 2], descriptor(tokens, i / 2), descriptor(weights + i % 2 * 1024, i / 2),
                           !OPENS || i > 1);
    wgmma_commit();
    wgmma_wait(0);
    pin<ACC>(total[0]), pin<ACC>(total[1]);
    release(ring);
    if (more) acquire(after(ring));
  }

  template <bool OPENS>
  INLINE void multiply_scaled(Totals& total, u32 tokens, u32 weights, bool more) {
    float scales[2][2];
    UNROLLED_FOR (int i = 0; i < 4; i++)
      scales[i / 2][i % 2] = of_tokens[i % 2] * (i / 2 ? of_weights.y : of_weights.x);
    UNROLLED_FOR (int pass = 0; pass < 2; pass++) {
      float part[ACC];
      pin<ACC>(part);
      wgmma_fence();
      UNROLLED_FOR (int k = 0; k < 4; k++)
        Wgmma<128>::e4m3(part, descriptor(tokens, k), descriptor(weights + pass * 1024, k), k);
      wgmma_commit();
      if (pass == 1) acquire(after(ring, more));
      wgmma_wait(0);
      pin<ACC>(part);
      if (pass == 1) release(ring);
      UNROLLED_FOR (int i = 0; i < ACC; i++) {
        const float scale = scales[STAGE == 1 ? pass : i / 32][i / 2 % 2];
        total[pass][i] = OPENS ? scale * part[i] : fmaf(scale, part[i], total[pass][i]);
      }
      pin<ACC>(total[pass]);
    }
  }

  INLINE void multiply_item(Totals& total, u32 stages) {
    acquire(ring);
    multiply_stage<true>(total, stages > 1);
    ROLLED_FOR (u32 left = stages - 1; left > 0; left--) multiply_stage<false>(total, left > 1);
  }
  INLINE void skip_item(Totals& total, u32 stages) {
    UNROLLED_FOR (int i = 0; i < ACC; i++) total[0][i] = total[1][i] = 0;
    ROLLED_FOR (; stages > 0; stages--, ring.next(STAGES))
      barrier_wait(base + FULL_AT + 8 * ring.stage, ring.phase), release(ring);
  }
};

// Calls use(r, w, e, four) for each four rows that a lane holds of each of its two tokens, with their weights, factors
// and biases applied.
template <bool BIASED>
INLINE void each_four(const Args& args, const Item& item, u32 slot, u32 warp, const Totals& total, auto use) {
  const u32 token = 16 * warp + lane_id() / 4;
  const float weights[2] = {routing_weight(args, item, token), routing_weight(args, item, token + 8)};
  UNROLLED_FOR (int i = 0; i < 16; i++) {
    const u32 w = i / 2, e = i % 2, index = 8 * w + threadIdx.x % 4 * 2 + e;
    const float4 factor = BLOCK_SCALES ? make_float4(1, 1, 1, 1) : shared_address<float4>(slot + FACTORS_AT)[index];
    const float4 bias = BIASED ? biases(args, item, index) : make_float4(-0.f, -0.f, -0.f, -0.f);
    UNROLLED_FOR (int r = 0; r < 2; r++) {
      const int at = 8 * w + 2 * r + e;
      const float4 sums = weighted(1, {total[0][at], total[0][at + 4], total[1][at], total[1][at + 4]}, weights[r]);
      use(r, w, e, weighted(2, BLOCK_SCALES && !BIASED ? sums : affine(sums, factor, bias), weights[r]));
    }
  }
}

// A warp holds whole blocks of its 16 tokens, and passes them through its own share of the exchange, 8 at a time.
INLINE void store_intermediate(const Args& args, const Item& item, u32 slot, u32 warp, const Totals& total) {
  const u32 lane = lane_id(), exchange = FINISH_AT + warp * 8 * EXCHANGE_PITCH;
  u32 pairs[2][16];
  auto activate = [&](int r, int w, int e, float4 four) { pairs[r][2 * w + e] = activate_pair(args, four); };
  if (args.bias) each_four<true>(args, item, slot, warp, total, activate);
  else each_four<false>(args, item, slot, warp, total, activate);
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

// A lane holds eight neighbouring results at a time. Each warp stages its 16 tokens as they will lie in memory, and
// they leave by one bulk copy while the next item multiplies.
template <bool BIASED>
INLINE void store_results(const Args& args, const Item& item, u32 slot, u32 warp, const Totals& total) {
  static_assert(STAGE == 1 || TOKENS * RESULT_BYTES == STAGING_BYTES, "the host and the kernel disagree on staging");
  const u32 lane = lane_id(), first_row = item.tile.first_row + 16 * warp;
  const u32 staged = shared_base() + STAGING_AT + 16 * warp * RESULT_BYTES;
  u32 to[2];
  UNROLLED_FOR (int i = 0; i < 2; i++) {
    const u32 byte = 64 * i + lane % 4 * 16;
    to[i] = staged + (IN_PLACE ? lane / 4 * RESULT_BYTES + byte
                               : result_at(first_row + lane / 4, byte) - first_row * RESULT_BYTES);
  }
  uint2 low[2];
  stores_wait<0>();
  __syncwarp();
  each_four<BIASED>(args, item, slot, warp, total, [&](int r, int w, int e, float4 sums) {
    const uint2 four = round_results(sums);
    if (e == 0) low[r] = four;
    else
      *shared_address<uint4>(to[w % 2] + 8 * r * RESULT_BYTES + w / 2 * 128) =
          make_uint4(low[r].x, low[r].y, four.x, four.y);
  });
  fence_async_proxy();
  __syncwarp();
  const u32 rows = min(16, item.tile.rows - 16 * warp);
  if (!IN_PLACE && elect_one())
    store_run(results_plane(args, item) + first_row * RESULT_BYTES, staged, rows * RESULT_BYTES);
  if (IN_PLACE && lane < rows)
    store_run(in_output(args, item, first_row + lane), staged + lane * RESULT_BYTES, RESULT_BYTES);
  stores_commit();
}

INLINE void multiply(const Args& args, u32 warp) {
  Walker walker{uniform(shared_base()), warp, held(scale_at(16 * warp + lane_id() / 4))};
  each_item(walker.base, [&](const Item& item, u32 slot) {
    const u32 rows = uniform(item.tile.rows), stages = stages_of(item);
    Totals total;
    if (warp / 4 * 64 < rows) walker.multiply_item(total, stages);
    else walker.skip_item(total, stages);
    if (STAGE == 1 && uniform(item.parts) > 1 && !add_parts(args, item, total, TOKENS, FINISH_AT)) return;
    if (16 * warp >= rows) return;
    if constexpr (STAGE == 1) store_intermediate(args, item, slot, warp, total);
    else if (args.bias) store_results<true>(args, item, slot, warp, total);
    else store_results<false>(args, item, slot, warp, total);
  });
  if (STAGE == 2) stores_wait<0>();
}
