// The layout of packed experts, and where a lane finds its share of them.
//
// A matrix is [expert][tile of 256 rows][K block of 128] panels. Lane 4g + q of warp w (0 to 7) works on four of a
// tile's rows, named (pass, h), and so holds
//   in the first GEMM    gate (pass 0) and up (pass 1) of column 128 * tile + 16w + 2g + h;
//   in the second        output 256 * tile + 32w + 4g + 2 * pass + h.
// Of each row it decodes columns 32q to 32q + 31, which is one MX group.
//
// 8-bit codes   The image that wgmma reads: [pass][w][h][g] rows of 128 bytes, with the 128-byte swizzle.
// 4-bit codes   [w][pass][h][lane][4 words].
// Scales        With BLOCK_SCALES, [expert][tile][block][4] f32 lie apart: gate and up, or the tile's two halves.
//               Otherwise each row has an f32 factor, and the codes are followed by [w][g][pass][h] scales of
//               ROW_SCALE_BYTES. With GROUP_SCALES those are four E8M0 bytes, and the factor is 1.
// Factors and biases are [expert][tile][w][g][pass][h] f32.
//
// Macros   CODE_BITS; ROW_SCALE_BYTES; NATIVE, if FP8 MMAs take the codes as they are; and one of BLOCK_SCALES, FOLDED
//          and GROUP_SCALES. formats/mod.rs sets them.
#pragma once
#include "mma.cuh"

static_assert(CODE_BITS == 4 || CODE_BITS == 8, "codes of this width have no layout");
constexpr int WORDS = CODE_BITS, PER_WORD = 32 / WORDS;  // the words that hold 32 codes, and the codes in each
constexpr u32 CODE_BYTES = 256 * 16 * CODE_BITS, PANEL_BYTES = CODE_BYTES + 256 * ROW_SCALE_BYTES;

// One of a tile's 256 rows.
struct Row {
  u32 warp, g, pass, h;
  INLINE u32 index() const { return warp * 32 + g * 4 + pass * 2 + h; }
  // Where a panel has the row's 16-byte chunk: one of four for 4-bit codes, or of eight.
  INLINE u32 chunk_at(u32 chunk) const {
    if (CODE_BITS == 4) return warp * 2048 + pass * 1024 + h * 512 + g * 64 + chunk * 16;
    return (pass * 128 + warp * 16 + h * 8 + g) * 128 + (chunk ^ g) * 16;
  }
  INLINE u32 scales_at() const { return CODE_BYTES + index() * ROW_SCALE_BYTES; }
};

// Where a lane finds its share of any panel: its first chunk and scales of row (0, 0), from which the rest follow.
struct Share {
  u32 codes_at, scales_at, nibble;

  INLINE explicit Share(u32 warp) {
    const Row row{warp, lane_id() / 4, 0, 0};
    const u32 q = lane_id() % 4;
    codes_at = held(row.chunk_at(CODE_BITS == 4 ? q : 2 * q));
    scales_at = held(row.scales_at() + (GROUP_SCALES ? q : 0)), nibble = held(4 * q);
  }
};

// A 16-bit pair times an E8M0 scale, which needs the range of bf16.
INLINE u32 times_e8m0(u32 pair, u32 scale) {
  return multiply_pairs(BF16, pair, permute(__float_as_uint(e8m0_value(scale)), 0, 0x3232));
}
