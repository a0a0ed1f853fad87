// The layout of packed experts, and where a lane finds its share of them.
//
// A matrix is [expert][tile of 256 rows][K block of 128] panels. Lane 4g + q of warp w (0 to 7) works on four of a
// tile's rows, named (pass, h), and so holds
//   in the first GEMM    gate (pass 0) and up (pass 1) of column 128 * tile + 16w + 2g + h;
//   in the second        output 256 * tile + 32w + 4g + 2 * pass + h.
// Of each row it decodes columns 32q to 32q + 31, which is one MX group.
//
// 8-bit codes   The image that wgmma reads: [pass][w][h][g] rows of 128 bytes, with the 128-byte swizzle.
// 16-bit ones   Two such images, of 64 columns each.
// 4-bit codes   [w][pass][h][lane][4 words].
// Scales        With BLOCK_SCALES, [expert][tile][block][4] f32 lie apart: gate and up, or the tile's two halves.
//               Otherwise each row has an f32 factor, and ROW_SCALE_BYTES follow the codes. E8M0 scales lie as
//               [w][g][pass][h], and with GROUP_SCALES are four bytes under a factor of 1. Other scales lie as
//               [w][pass][g][group][h], and then so do the zero points, a byte each.
// Factors and biases are [expert][tile][w][g][pass][h] f32.
//
// Macros   CODE_BITS; SCALE, their type; GROUPS, how many a row has in a panel; ZERO_POINTS; ROW_SCALE_BYTES; NATIVE,
//          if MMAs take the codes as they are; and at most one of BLOCK_SCALES, FOLDED and GROUP_SCALES.
//          formats/mod.rs sets them.
#pragma once
#include "mma.cuh"

static_assert(CODE_BITS == 4 || CODE_BITS == 8 || CODE_BITS == 16, "codes of this width have no layout");
constexpr int WORDS = CODE_BITS, PER_WORD = 32 / WORDS;  // the words that hold 32 codes, and the codes in each
constexpr u32 CODE_BYTES = 256 * 16 * CODE_BITS, PANEL_BYTES = CODE_BYTES + 256 * ROW_SCALE_BYTES;
constexpr u32 SCALE_SIZE = SCALE == SCALE_BF16 || SCALE == SCALE_F16 ? 2 : 1;  // of those that follow the codes
constexpr u32 PASS_GROUPS = 16 * GROUPS, ZEROS_AT = CODE_BYTES + 256 * GROUPS * SCALE_SIZE;

// One of a tile's 256 rows.
struct Row {
  u32 warp, g, pass, h;
  INLINE u32 index() const { return warp * 32 + g * 4 + pass * 2 + h; }
  // Where a panel has the row's 16-byte chunk: one of CODE_BITS.
  INLINE u32 chunk_at(u32 chunk) const {
    if (CODE_BITS == 4) return warp * 2048 + pass * 1024 + h * 512 + g * 64 + chunk * 16;
    return (chunk / 8 * 256 + pass * 128 + warp * 16 + h * 8 + g) * 128 + (chunk % 8 ^ g) * 16;
  }
  INLINE u32 scales_at() const { return CODE_BYTES + index() * ROW_SCALE_BYTES; }
  INLINE u32 group_index(u32 group) const { return (warp * 2 + pass) * PASS_GROUPS + (g * GROUPS + group) * 2 + h; }
};

// Where a lane finds its share of any panel: its first chunk and scales of row (0, 0), from which the rest follow.
struct Share {
  u32 codes_at, scales_at, zeros_at, nibble;

  INLINE explicit Share(u32 warp) {
    const Row row{warp, lane_id() / 4, 0, 0};
    const u32 q = lane_id() % 4;
    codes_at = held(row.chunk_at(q * (WORDS / 4)));
    if (GROUP_SCALES && SCALE != SCALE_E8M0) {
      const u32 index = row.group_index(q * GROUPS / 4);
      scales_at = held(CODE_BYTES + index * SCALE_SIZE), zeros_at = ZERO_POINTS ? held(ZEROS_AT + index) : 0;
    } else {
      scales_at = held(row.scales_at() + (GROUP_SCALES ? q : 0)), nibble = held(4 * q);
    }
  }

  // The lane's 4-bit codes in the two rows of a pass.
  INLINE void load_nibbles(u32 (&words)[2][WORDS], const u8* panel, u32 pass) const {
    UNROLLED_FOR (u32 h = 0; h < 2; h++)
      spread(words[h], *reinterpret_cast<const uint4*>(panel + Row{0, 0, pass, h}.chunk_at(0) + codes_at));
  }
};

// One of the 8 * COUNT fragments of a pass. Each MMA step has COUNT in a row, and its weights are their sum.
template <int COUNT>
INLINE void decode_term(const auto& codes, int type, u32 (&fragment)[4], int index) {
  if constexpr (COUNT == 2) {
    if (index % 2) return codes.remainder(fragment, index / 2);
  }
  codes.wide(type, fragment, index / COUNT);
}

// A 16-bit pair times an E8M0 scale, which needs the range of bf16.
INLINE u32 times_e8m0(u32 pair, u32 scale) {
  return multiply_pairs(BF16, pair, permute(__float_as_uint(e8m0_value(scale)), 0, 0x3232));
}
