// Either GEMM of a MoE, with weights on wgmma's 64-row side.
#include "feed.cuh"
#include "loops.cuh"

static_assert(RANKS == 1, "descriptors here take no account of a cluster");

// See consumer.cuh.
struct Consumer {
  u32 warp, base = uniform(shared_base()), scales_at = held(lane_id() % 4 * 16);
  Share share{warp};
  Releaser release;

  INLINE void acquire(const Ring& at) const { barrier_wait(base + FULL_AT + 8 * at.stage, at.phase); }
  INLINE u32 panel_of(const Ring& at) const { return base + PANELS_AT + at.stage * PANEL_BYTES; }
  INLINE u32 scales_of(const Ring& at) const { return base + SCALES_AT + at.stage * SCALE_BYTES; }
  INLINE u32 weights_of(const Ring& at) const {
    return base / 16 + (PANELS_AT + at.stage * WEIGHT_BYTES) / 16 + warp / 4 * 512;
  }
  INLINE u32 rows_of(const Ring& at) const { return base + TOKENS_AT + at.stage * TOKEN_BYTES; }
  INLINE u32 tokens_of(const Ring& at) const { return base / 16 + (TOKENS_AT + at.stage * TOKEN_BYTES) / 16; }
  INLINE float2 block_scales(const Ring& at) const {
    const float2 both = *shared_address<float2>(scales_of(at) + TOKEN_SCALE_BYTES);
    return STAGE == 1 ? both : scales_of_half(both, warp);
  }
};

INLINE void multiply(const Args& args, u32 warp) {
  constexpr int NARROWEST = !BIG ? 8 : TOKENS <= 64 ? 16 : 32;
  const Consumer consumer{warp};
  Finisher<FINISH_AT> finisher;
  Ring ring;
  each_item(consumer.base, [&](const Item& item, u32 slot) {
    Totals total;
    multiply_item<NARROWEST>(total, consumer, ring, uniform(item.tile.rows), uniform(item.blocks),
                             slot + ROW_SCALES_AT);
    const float4* factors = shared_address<float4>(slot + FACTORS_AT);
    finisher.finish(args, item, warp, total, BLOCK_SCALES ? make_float4(1, 1, 1, 1) : factors[threadIdx.x / 4]);
  });
}
