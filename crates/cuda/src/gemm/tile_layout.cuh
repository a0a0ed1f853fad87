// What the warps of tile.cu agree on: its arguments and its shared memory.
#pragma once
#include "operands.cuh"
#include "weights.cuh"

// Divides by multiplying. A division proper takes a tenth of a microsecond, and a CTA's first loads would wait for it.
struct Divisor {
  u64 reciprocal;  // (2^64 - 1) / divisor
  INLINE u32 quotient(u32 dividend) const { return __umul64hi(dividend + 1, reciprocal); }
};

// Clusters walk bands of their tiles. A band is `size` tiles of the `across` in one direction, and all of the other.
struct Bands {
  Divisor by_band, by_size, by_last;  // a band's tiles; `size`; and what is left of it for the last band
  u32 tiles, across, along, size;
};

struct Args : Operands {
  Bands bands;
  u32 steps;  // K blocks per CTA, rounded up to K_UNROLL: those past K have zero scales, or else zero weights
  Path path;
  bool stream_weights;  // load w with L2 evict_first
  bool stream_out;      // store out with L2 evict_first
  bool copy_scales;     // x_scale has strides that TMA cannot follow
  Batch batch;
};

constexpr int gcd(int a, int b) { return b ? gcd(b, a % b) : a; }
constexpr int TILE_M = 64 * MATH_WGS, TILE_N = MMA_N * PASSES, ACC = MMA_N / 2;
constexpr int MATH_WARPS = 4 * MATH_WGS, THREADS = 32 * (MATH_WARPS + 4), CLUSTER = CLUSTER_M * CLUSTER_N;
// Wherever a tile starts, each group of its columns lies within one weight scale: odd widths need no branch.
constexpr int GROUP_COLS = gcd(TILE_N, 128), GROUPS = TILE_N / GROUP_COLS;
// Output leaves in boxes of 16 rows, swizzled if they are 128 or 64 bytes wide.
constexpr int BOX_COLS = MMA_N % 64 == 0 ? 64 : MMA_N % 32 == 0 ? 32 : MMA_N;
constexpr u32 BOX_SWIZZLE = BOX_COLS == 64 ? 0x70 : BOX_COLS == 32 ? 0x30 : 0;

constexpr u32 X_BYTES = TILE_M * 128, W_BYTES = TILE_N * 128, OUT_BYTES = 16 * MMA_N * 2;
// A TMA box is at least 16 bytes wide, so row-major scales come four K blocks at a time, with the first of the four.
constexpr int SX_BLOCKS = ROW_SCALES ? 4 : 1, SX_SLOTS = (STAGES + SX_BLOCKS - 1) / SX_BLOCKS;
constexpr u32 SX_BYTES = TILE_M * SX_BLOCKS * 4, SW_BYTES = (GROUPS + 3) / 4 * 16;
constexpr u32 X_AT = 0, W_AT = STAGES * X_BYTES, OUT_AT = W_AT + STAGES * W_BYTES;
// A warp that stores has its own room. With SPLIT, the other ranks' sums pass through it first.
constexpr u32 OWNERS = MATH_WARPS / SPLIT, INBOX_BYTES = (SPLIT - 1) * 16 * TILE_N * 4;
constexpr u32 ROOM_BYTES = SPLIT > 1 ? INBOX_BYTES : OUT_BUFFERS * OUT_BYTES;
constexpr u32 SX_AT = OUT_AT + OWNERS * ROOM_BYTES, SW_AT = SX_AT + SX_SLOTS * SX_BYTES;
constexpr u32 FULL_AT = SW_AT + STAGES * SW_BYTES, EMPTY_AT = FULL_AT + 8 * STAGES, ORIGIN_AT = EMPTY_AT + 8 * STAGES;
constexpr u32 GATHERED_AT = ORIGIN_AT + 8 * STAGES;
static_assert(SPLIT == 1 || (CLUSTER == 1 && OUT_BUFFERS <= 2), "a split neither multicasts nor has more room");
static_assert(GATHERED_AT + (SPLIT > 1 ? 8 * OWNERS : 0) == SHARED_BYTES,
              "the host and the kernel disagree on shared memory");
static_assert(TILE_N / CLUSTER_M % (SHUFFLED ? 16 : 8) == 0, "a multicast slice must be whole groups of rows");
static_assert(K_UNROLL % SX_BLOCKS == 0, "a body must use whole boxes of scales");

struct ScaleRing : Ring {
  u32 boxes = 0;
  INLINE u32 next_scales(u32 of_stage) { return SX_AT + (SX_BLOCKS == 1 ? of_stage : boxes++ % SX_SLOTS) * SX_BYTES; }
};

// Every warp arrives at the cluster's barrier once it has set up its share of the others, and calls this before it uses
// any. The ranks of a split have no need of each other's until they add their sums.
INLINE void wait_for_barriers() { CLUSTER > 1 ? cluster_wait() : named_sync(0, THREADS); }
