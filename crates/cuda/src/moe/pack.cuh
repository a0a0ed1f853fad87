// What the kernels that pack experts share. Each packs one matrix of every expert into the layout of panel.cuh. A warp
// takes a row, and a lane 32 weights at a time. With no `panels` a kernel writes nothing, and only reports what it
// finds.
//
// Macros   Those of panel.cuh; NAN_CODE, LOSSY and BAD_ZERO_POINT, the bits of a finding.
#pragma once
#include "decoder.cuh"

struct Args {
  const u8 *codes, *scales;
  const u8* zeros;                    // or null
  const float *global_scales, *bias;  // likewise
  u8* panels;
  float *factors, *packed_bias;
  u32* findings;
  u32 gated;          // the first GEMM's matrix: `rows` of gate, then as many of up
  u32 rows, columns;  // a multiple of 8
  u32 tiles, blocks;
};

// The row that a warp packs.
struct Job {
  const Args& args;
  const u32 tile = blockIdx.x / 32, expert = blockIdx.y, index = blockIdx.x % 32 * 8 + threadIdx.x / 32;
  const Row row{index / 32, index / 4 % 8, index / 2 % 2, index % 2};
  const u32 within = args.gated ? tile * 128 + row.warp * 16 + row.g * 2 + row.h : tile * 256 + index;
  const u64 matrix = args.gated ? 2 * expert + row.pass : expert, source = matrix * args.rows + within;
  const u64 slab = u64(expert) * args.tiles + tile;
  const bool live = within < args.rows;

  INLINE u8* panel(u32 block) const { return args.panels + (slab * args.blocks + block) * PANEL_BYTES; }

  INLINE void store_bias_and_factor(float factor) const {
    if (lane_id() > 0) return;
    if (args.bias) args.packed_bias[slab * 256 + index] = live ? args.bias[source] : 0;
    if (!BLOCK_SCALES) args.factors[slab * 256 + index] = factor;
  }
};

// 32 codes of a row, from column 32 * `run`. What lies outside the matrix is zero.
struct Run {
  u32 words[WORDS] = {};

  INLINE Run(const Job& job, u32 run) {
    const u32 columns = job.live ? job.args.columns : 0;
    const u32* from = reinterpret_cast<const u32*>(job.args.codes) + job.source * (columns / PER_WORD) + run * WORDS;
    UNROLLED_FOR (int i = 0; i < WORDS; i++)
      if (run * 32 + i * PER_WORD < columns) words[i] = from[i];
  }

  INLINE bool has_nan() const {
    u32 any = 0;
    UNROLLED_FOR (int i = 0; i < WORDS; i++) any |= Packing::nan_flags(words[i]);
    return any & 0x80808080;
  }

  INLINE void store(const Job& job, u32 run) const {
    UNROLLED_FOR (int c = 0; c < WORDS / 4; c++) {
      auto word = [&](int i) { return Packing::arrange(words[4 * c + i]); };
      *reinterpret_cast<uint4*>(job.panel(run / 4) + job.row.chunk_at(run % 4 * (WORDS / 4) + c)) =
          make_uint4(word(0), word(1), word(2), word(3));
    }
  }
};
