// Packs experts with E8M0 scales, which it folds into the codes if it is asked to. See pack.cuh.
#include "pack.cuh"

// 32 weights of a row, and their scale.
struct Group : Run {
  int scale = 127;

  INLINE Group(const Job& job, u32 group) : Run(job, group) {
    const u32 groups = (job.args.columns + 31) / 32;
    if (job.live && group < groups) scale = job.args.scales[job.source * groups + group];
  }

  INLINE bool is_zero() const {
    u32 any = 0;
    UNROLLED_FOR (int i = 0; i < WORDS; i++) any |= words[i];
    return scale != 255 && !(any & Packing::MAGNITUDES);
  }
  INLINE float value(int i) const { return Packing::value(words[i / PER_WORD] >> i % PER_WORD * CODE_BITS); }

  // Rounds the codes anew to `binades` lower, and raises the scale to match.
  INLINE void lower(int binades) {
    if (binades <= 0) return;
    const float factor = power_of_two(-binades);
    UNROLLED_FOR (int w = 0; w < WORDS; w++)
      words[w] = Packing::encode([&](int i) { return value(PER_WORD * w + i) * factor; });
    scale += binades;
  }
};

INLINE float sum_over_warp(float value) {
  UNROLLED_FOR (int step = 1; step < 32; step *= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}

extern "C" __global__ void __launch_bounds__(256) kernel(const __grid_constant__ Args args) {
  wait_for_previous_grid();
  const Job job{args};
  const u32 lane = lane_id(), groups = args.blocks * 4;

  // Folding keeps the row's largest scale, and brings every group within Packing::BINADES of it.
  int top = 0;
  if (FOLDED) {
    for (u32 i = lane; i < groups; i += 32) {
      const Group group(job, i);
      if (!group.is_zero()) top = max(top, group.scale);
    }
    top = __reduce_max_sync(ALL_LANES, top);
  }
  const int bottom = top - Packing::BINADES;

  float norm = 0, loss = 0;
  bool has_nan = false;
  for (u32 first = 0; first < groups; first += 32) {
    const u32 i = first + lane, q = lane % 4;
    const Group stored(job, i);
    Group group = stored;
    if (FOLDED) group.lower(bottom - group.scale);
    if (!args.panels) {
      has_nan |= stored.has_nan();
      if (!FOLDED || stored.is_zero()) continue;
      const float before = power_of_two(stored.scale - top), after = power_of_two(group.scale - top);
      UNROLLED_FOR (int c = 0; c < 32; c++) {
        const float value = stored.value(c) * before, lost = value - group.value(c) * after;
        norm += value * value, loss += lost * lost;
      }
      continue;
    }
    u32 nibbles = min(group.scale - bottom, Packing::BINADES) << 4 * q;
    nibbles |= __shfl_xor_sync(ALL_LANES, nibbles, 1);
    nibbles |= __shfl_xor_sync(ALL_LANES, nibbles, 2);
    if (i >= groups) continue;
    group.store(job, i);
    u8* panel = job.panel(i / 4);
    if (GROUP_SCALES) panel[job.row.scales_at() + q] = group.scale;
    if (FOLDED && Packing::BINADES > 0 && q == 0) *reinterpret_cast<u16*>(panel + job.row.scales_at()) = nibbles;
  }

  if (!args.panels) {
    const bool lossy = sum_over_warp(loss) > 1e-6f * sum_over_warp(norm);
    if (has_nan || (lossy && lane == 0)) atomicOr(args.findings, has_nan ? NAN_CODE : LOSSY);
    return;
  }
  job.store_bias_and_factor(FOLDED ? e8m0_value(top) * Packing::FACTOR : 1.f);
}
