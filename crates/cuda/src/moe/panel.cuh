// The layout of packed experts, and how a lane turns its share of them into MMA fragments.
//
// A matrix is [expert][tile of 256 rows][K block of 128] panels. Lane 4g + q of warp w (0 to 7) works on four of a
// tile's rows, named (pass, h), and so holds
//   in the first GEMM    gate (pass 0) and up (pass 1) of column 128 * tile + 16w + 2g + h;
//   in the second        output 256 * tile + 32w + 4g + 2 * pass + h.
// Of each row it decodes columns 32q to 32q + 31, which is one MX group.
//
// 8-bit codes   The image that wgmma reads: [pass][w][h][g] rows of 128 bytes, with the 128-byte swizzle.
// 4-bit codes   [w][pass][h][lane][4 words]. Nibble i of a word is its i-th weight's magnitude. Bit 7 of byte i is the
//               sign of weight i, and bit 3 that of weight 4 + i.
// Scales        FP8 keeps [expert][tile][block][4] f32 apart: gate and up, or the tile's two halves.
//               FOLDED MX has an f32 factor per row. 8-bit codes are already divided by it. 4-bit ones are followed by
//               [w][g][pass][h] u16s, whose nibble q raises group q by that many binades, from 2^-5.
//               Unfolded MX codes are followed by [w][g][pass][h][q] E8M0 bytes, and their factor is 1.
// Factors and biases are [expert][tile][w][g][pass][h] f32.
//
// Macros   FORMAT; FOLDED.
#pragma once
#include "mma.cuh"

enum Format { FP8, MXFP4, MXFP8 };

constexpr bool HAS_GROUP_SCALES = FORMAT != FP8 && !FOLDED;
constexpr u32 CODE_BYTES = FORMAT == MXFP4 ? 16384 : 32768;
constexpr u32 PANEL_BYTES = CODE_BYTES + (HAS_GROUP_SCALES ? 1024 : FORMAT == MXFP4 ? 512 : 0);
static_assert(PANEL_BYTES == HOST_PANEL_BYTES, "the host and the kernel disagree on a panel's size");

// One of a tile's 256 rows.
struct Row {
  u32 warp, g, pass, h;
  INLINE u32 index() const { return warp * 32 + g * 4 + pass * 2 + h; }
  // Where a panel has the row's 16-byte chunk: one of four for 4-bit codes, or of eight.
  INLINE u32 chunk_at(u32 chunk) const {
    if (FORMAT == MXFP4) return warp * 2048 + pass * 1024 + h * 512 + g * 64 + chunk * 16;
    return (pass * 128 + warp * 16 + h * 8 + g) * 128 + (chunk ^ g) * 16;
  }
  INLINE u32 scales_at() const { return CODE_BYTES + index() * (HAS_GROUP_SCALES ? 4 : 2); }
};

// Where a lane finds its share of any panel: its first chunk and scales of row (0, 0), from which the rest follow.
struct Share {
  u32 codes_at, scales_at, nibble;

  INLINE explicit Share(u32 warp) {
    const Row row{warp, lane_id() / 4, 0, 0};
    const u32 q = lane_id() % 4;
    codes_at = held(row.chunk_at(FORMAT == MXFP4 ? q : 2 * q));
    scales_at = held(row.scales_at() + (HAS_GROUP_SCALES ? q : 0)), nibble = held(4 * q);
  }
};

// The high half of a word, in the low half. As an f16 it must be finite and not negative. A shift would do, but would
// run on the integer unit, which is what limits decoding.
INLINE u32 high_half(u32 word) {
  asm("{.reg .b16 l, h; .reg .b32 t; mov.b32 {l, h}, %0; mov.b32 t, {h, h}; add.rn.f16x2 %0, t, %1;}"
      : "+r"(word)
      : "r"(0));
  return word;
}

// How many times too small 4-bit weights are in a 16-bit type: no bf16 factor can lift a subnormal far enough.
constexpr float shortfall(int type) { return FORMAT == MXFP4 && FOLDED && type == BF16 ? 128 : 1; }

// A lane's 32 weights from each of the two rows of a pass.
struct Codes {
  const Share& share;
  u32 words[2][FORMAT == MXFP4 ? 4 : 8];
  u32 scales[2];  // each row's E8M0 byte
  u32 nibbles;    // or if folded, both rows' binades

  INLINE void load(const u8* panel, u32 pass) {
    const u8* first_scale = panel + share.scales_at + (Row{0, 0, pass, 0}.scales_at() - CODE_BYTES);
    UNROLLED_FOR (u32 h = 0; h < 2; h++) {
      const u8* row = panel + Row{0, 0, pass, h}.chunk_at(0);
      spread(words[h], *reinterpret_cast<const uint4*>(row + share.codes_at));
      if constexpr (FORMAT != MXFP4) spread(words[h] + 4, *reinterpret_cast<const uint4*>(row + (share.codes_at ^ 16)));
      if (HAS_GROUP_SCALES) scales[h] = first_scale[4 * h];
    }
    if (FORMAT == MXFP4 && FOLDED) nibbles = *reinterpret_cast<const u32*>(first_scale);
  }
  INLINE u32 binades(int h) const { return nibbles >> share.nibble >> 16 * h & 15; }

  // Row h's magnitudes {0, 0.5, 1, 1.5, 2, 3, 4, 6} * 2^(binades - 5), in e4m3 or as the high bytes of f16s.
  INLINE uint2 e4m3_table(int h) const {
    return make_uint2(0x14100800 + binades(h) * 0x08080800, 0x24201c18 + binades(h) * 0x08080808);
  }
  INLINE uint2 f16_table(int h) const {
    return make_uint2(0x2a282400 + binades(h) * 0x04040400, 0x32302e2c + binades(h) * 0x04040404);
  }
  // The entries of 4-bit weights 4j to 4j + 3 of row h in a table of bytes, and their signs.
  INLINE u32 look_up(uint2 table, int h, int j) const {
    u32 magnitudes;  // in PTX, or the compiler masks each half apart
    asm("and.b32 %0, %1, 0x77777777;" : "=r"(magnitudes) : "r"(words[h][j / 2]));
    return permute(table.x, table.y, j % 2 ? high_half(magnitudes) : magnitudes);
  }
  INLINE u32 signs(int h, int j) const { return words[h][j / 2] << j % 2 * 4 & 0x80808080; }

  // Weights 4j + 2 * half and the next of row h, as a 16-bit pair.
  INLINE u32 pair(int type, int h, int j, int half) const {
    const u32 interleave = half ? 0x7362 : 0x5140;
    if constexpr (FORMAT != MXFP4) return widen_e4m3(type, words[h][j], half);
    if (type == F16) return permute(0, look_up(f16_table(h), h, j) | signs(h, j), interleave);
    // With the exponent's high bits clear, a bf16's low byte counts steps of 2^-133. One look-up then gives the
    // magnitudes times 2^-128, and a multiplication, which another unit does, the rest.
    const u32 tiny = permute(look_up(make_uint2(0x30201000, 0xc0806040), h, j), signs(h, j), interleave);
    return multiply_pairs(BF16, tiny, FOLDED ? 0x79807980 + binades(h) * 0x00800080 : 0x7f007f00);
  }

  // The A fragment of k32 step 0 to 3, from 4-bit weights.
  INLINE void narrow(u32 (&fragment)[4], int step) const {
    UNROLLED_FOR (int i = 0; i < 4; i++) {
      const int h = i % 2, j = 2 * step + i / 2;
      fragment[i] = look_up(e4m3_table(h), h, j) | signs(h, j);
    }
  }

  // The A fragment of k16 step 0 to 7, in a 16-bit type. Unfolded scales are applied here, and need bf16's range.
  INLINE void wide(int type, u32 (&fragment)[4], int step) const {
    UNROLLED_FOR (int i = 0; i < 4; i++) {
      fragment[i] = pair(type, i % 2, step, i / 2);
      if (HAS_GROUP_SCALES && FORMAT == MXFP4) fragment[i] = multiply_pairs(BF16, fragment[i], 0x40004000);
      if (HAS_GROUP_SCALES)
        fragment[i] = multiply_pairs(BF16, fragment[i], permute(__float_as_uint(e8m0_value(scales[i % 2])), 0, 0x3232));
    }
  }
};
