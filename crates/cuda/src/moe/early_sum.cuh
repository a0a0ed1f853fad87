// The sum of one slice of columns, which some CTAs of the next slice's second GEMM do before their first item. It is
// bound by memory and the GEMM is not, so a few SMs do it while the rest multiply. It gives the bits of combine.cu.
//
// Beside a ring, L1 has no room for enough loads in flight. So each warp copies rows into its share of the idle ring.
//
// Macros   SUMMED_TOPK, the slots of a token.
#pragma once
#include "ring.cuh"

constexpr u32 SUMMING_WARPS = 12;

// The CTAs that end the sum a little before the others end the GEMM. That depends on the slots that have a local
// expert.
INLINE u32 summing_ctas(const Args& args) {
  if (args.early.planes == 0) return 0;
  const u32 tiles = load_fresh(args.tile_count);
  const Tile last = tiles ? load_fresh(args.tiles + tiles - 1) : Tile{};
  const float slots = args.plane_rows, share = slots / (slots + args.early.gemm_cost * (last.first_row + last.rows));
  return min(gridDim.x, (u32(1.3f * share * gridDim.x) / RANKS + 1) * RANKS);
}

// A warp takes a token's planes in turn, and its copies run DEPTH - 1 planes ahead of its sums.
template <u32 TOPK>
class Summer {
  static constexpr u32 PLANE_BYTES = TOPK * RESULT_BYTES, ROOM = SCALES_AT / (SUMMING_WARPS * PLANE_BYTES);
  static constexpr u32 DEPTH = ROOM < 4 ? ROOM : 4, NO_ROW = ~0u;
  static_assert(DEPTH >= 2, "the ring is too small for so many slots");
  const Args& args;
  const EarlySum& sum = args.early;
  const u32 staged, first, stride;
  u32 token = first, plane = 0, offsets[TOPK];  // of the next copies
  Ring filled, emptied;
  int coming_row;

  // Lane i reads slot i of a token, which may be past the last.
  INLINE u32 slot_of(u32 of_token) const {
    return min(of_token, sum.token_count - 1) * TOPK + min(lane_id(), TOPK - 1);
  }
  INLINE int row_of(u32 of_token) const { return load_fresh(sum.row_of_slot + slot_of(of_token)); }
  INLINE float weight_of(u32 of_token) const {
    const float weight = sum.weights ? __uint_as_float(load_fresh(sum.weights + slot_of(of_token))) : 1;
    return row_of(of_token) < 0 ? 0 : weight;
  }

  INLINE void copy_plane() {
    if (token < sum.token_count) {
      if (plane == 0) {
        UNROLLED_FOR (int i = 0; i < TOPK; i++) {
          const int row = __shfl_sync(ALL_LANES, coming_row, i);
          offsets[i] = row < 0 ? NO_ROW : result_at(row, lane_id() * 16);
        }
        coming_row = row_of(token + stride);
      }
      const u8* from = sum.results + u64(plane * args.plane_rows) * RESULT_BYTES;
      UNROLLED_FOR (int i = 0; i < TOPK; i++)
        copy_16_bytes_or_zeros(staged + filled.stage * PLANE_BYTES + i * RESULT_BYTES,
                               from + (offsets[i] == NO_ROW ? 0 : offsets[i]), offsets[i] != NO_ROW);
      if (++plane == sum.planes) plane = 0, token += stride;
      filled.next(DEPTH);
    }
    copies_commit();
  }

  INLINE uint4 add_plane(const float (&weights)[TOPK]) {
    RowSum total;
    older_copies_wait<DEPTH - 1>();
    UNROLLED_FOR (int i = 0; i < TOPK; i++)
      total.add(DTYPE, weights[i], *shared_address<uint4>(staged + emptied.stage * PLANE_BYTES + i * RESULT_BYTES));
    emptied.next(DEPTH);
    return total.rounded(DTYPE);
  }

 public:
  INLINE Summer(const Args& args, u32 warp, u32 ctas)
      : args(args),
        staged(shared_base() + warp * DEPTH * PLANE_BYTES + lane_id() * 16),
        first(blockIdx.x * SUMMING_WARPS + warp),
        stride(ctas * SUMMING_WARPS) {}

  INLINE void run() {
    wait_for_previous_grid();
    coming_row = row_of(first);
    float coming_weight = weight_of(first);
    ROLLED_FOR (u32 i = 1; i < DEPTH; i++) copy_plane();
    ROLLED_FOR (u32 own = first; own < sum.token_count; own += stride) {
      float weights[TOPK];
      UNROLLED_FOR (int i = 0; i < TOPK; i++) weights[i] = __shfl_sync(ALL_LANES, coming_weight, i);
      coming_weight = weight_of(own + stride);
      uint4* out = sum.out + (u64(own) * sum.out_pitch + lane_id());
      ROLLED_FOR (u32 left = sum.planes; left > 0; left--, out += 32) copy_plane(), *out = add_plane(weights);
    }
    fence_async_proxy();
  }
};
