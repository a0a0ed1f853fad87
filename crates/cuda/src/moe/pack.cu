// Packs one matrix of every expert into the layout of panel.cuh. A warp takes a row, and a lane 32 weights at a time.
// With no `panels` it writes nothing, and only reports what it finds.
//
// Macros   Those of panel.cuh; NAN_CODE and LOSSY, the bits of a finding.
#include "decoder.cuh"

struct Args {
  const u8 *codes, *scales;
  const float* bias;  // or null
  u8* panels;
  float *factors, *packed_bias;
  u32* findings;
  u32 gated;          // the first GEMM's matrix: `rows` of gate, then as many of up
  u32 rows, columns;  // a multiple of 8
  u32 tiles, blocks;
};

// 32 weights of a row, and their E8M0 scale. What lies outside the matrix is zero.
struct Group {
  u32 words[WORDS] = {};
  int scale = 127;

  INLINE Group(const Args& args, u64 row, bool live, u32 group) {
    if (!live || group * 32 >= args.columns) return;
    const u32* from = reinterpret_cast<const u32*>(args.codes) + row * (args.columns / PER_WORD) + group * WORDS;
    UNROLLED_FOR (int i = 0; i < WORDS; i++)
      if (group * 32 + i * PER_WORD < args.columns) words[i] = from[i];
    if (!BLOCK_SCALES) scale = args.scales[row * ((args.columns + 31) / 32) + group];
  }

  INLINE bool is_zero() const {
    u32 any = 0;
    UNROLLED_FOR (int i = 0; i < WORDS; i++) any |= words[i];
    return scale != 255 && !(any & Packing::MAGNITUDES);
  }
  INLINE bool has_nan() const {
    u32 any = 0;
    UNROLLED_FOR (int i = 0; i < WORDS; i++) any |= Packing::nan_flags(words[i]);
    return any & 0x80808080;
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
  const u32 lane = lane_id(), groups = args.blocks * 4, tile = blockIdx.x / 32, expert = blockIdx.y;
  const u32 index = blockIdx.x % 32 * 8 + threadIdx.x / 32;
  const Row row{index / 32, index / 4 % 8, index / 2 % 2, index % 2};
  const u32 within = args.gated ? tile * 128 + row.warp * 16 + row.g * 2 + row.h : tile * 256 + index;
  const u64 matrix = args.gated ? 2 * expert + row.pass : expert, source = matrix * args.rows + within;
  const u64 slab = u64(expert) * args.tiles + tile;
  const bool live = within < args.rows;

  // Folding keeps the row's largest scale, and brings every group within Packing::BINADES of it.
  int top = 0;
  if (FOLDED) {
    for (u32 i = lane; i < groups; i += 32) {
      const Group group(args, source, live, i);
      if (!group.is_zero()) top = max(top, group.scale);
    }
    top = __reduce_max_sync(ALL_LANES, top);
  }
  const int bottom = top - Packing::BINADES;

  float norm = 0, loss = 0;
  bool has_nan = false;
  for (u32 first = 0; first < groups; first += 32) {
    const u32 i = first + lane, q = lane % 4;
    const Group stored(args, source, live, i);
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
    u8* panel = args.panels + (slab * args.blocks + i / 4) * PANEL_BYTES;
    UNROLLED_FOR (int w = 0; w < WORDS; w++) group.words[w] = Packing::arrange(group.words[w]);
    UNROLLED_FOR (int c = 0; c < WORDS / 4; c++) {
      const u32* words = group.words + 4 * c;
      *reinterpret_cast<uint4*>(panel + row.chunk_at(q * (WORDS / 4) + c)) =
          make_uint4(words[0], words[1], words[2], words[3]);
    }
    if (GROUP_SCALES) panel[row.scales_at() + q] = group.scale;
    if (FOLDED && Packing::BINADES > 0 && q == 0) *reinterpret_cast<u16*>(panel + row.scales_at()) = nibbles;
  }

  if (!args.panels) {
    const bool lossy = sum_over_warp(loss) > 1e-6f * sum_over_warp(norm);
    if (has_nan || (lossy && lane == 0)) atomicOr(args.findings, has_nan ? NAN_CODE : LOSSY);
    return;
  }
  if (args.bias && lane == 0) args.packed_bias[slab * 256 + index] = live ? args.bias[source] : 0;
  if (!BLOCK_SCALES) {
    if (lane == 0) args.factors[slab * 256 + index] = FOLDED ? e8m0_value(top) * Packing::FACTOR : 1.f;
  } else if (index == 0 || index == (args.gated ? 2 : 128)) {
    const float* scales =
        reinterpret_cast<const float*>(args.scales) + (matrix * ((args.rows + 127) / 128) + within / 128) * args.blocks;
    for (u32 block = lane; block < args.blocks; block += 32) {
      float* to = args.factors + (slab * args.blocks + block) * 4 + (index != 0);
      to[0] = live ? scales[block] : 0, to[2] = 0;
    }
  }
}
