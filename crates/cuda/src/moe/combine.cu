// A MoE's last launch: each token's rows, weighted and summed in f32 in the order of its slots, and rounded once.
// A warp takes one token's share of one plane.
//
// Macros   DTYPE; TOPK.
// PDL      The routing is read before the wait: this grid is admitted only after the sort has ended.
#include "numbers.cuh"
#include "routing.cuh"
#include "rows.cuh"

struct Args {
  const u8* results;
  const int* row_of_slot;
  const float* weights;  // null if the first GEMM applied them
  uint4* out;
  u32 token_count;
  u32 plane_rows;
  u32 out_chunks;  // of 16 bytes, per row
  u32 out_pitch;   // in chunks; a launch may write only a slice of the columns
};
static_assert(sizeof(Args) == ARGS_BYTES, "the host and the kernel disagree on Args");

extern "C" __global__ void __launch_bounds__(128) kernel(const __grid_constant__ Args args) {
  admit_next_grid();
  const u32 run = blockIdx.x * 4 + threadIdx.x / 32, plane = run / args.token_count, token = run % args.token_count;
  const u32 chunk = plane * 32 + lane_id();
  const u8* results = args.results + u64(plane * args.plane_rows) * RESULT_BYTES;
  int rows[TOPK];
  float weights[TOPK];
  UNROLLED_FOR (int i = 0; i < TOPK; i++) {
    rows[i] = load_fresh(args.row_of_slot + token * TOPK + i);
    weights[i] = args.weights ? __uint_as_float(load_fresh(args.weights + token * TOPK + i)) : 1.f;
  }
  wait_for_previous_grid();
  if (chunk >= args.out_chunks) return;

  uint4 chunks[TOPK];
  UNROLLED_FOR (int i = 0; i < TOPK; i++)
    chunks[i] =
        rows[i] < 0 ? uint4{} : __ldcs(reinterpret_cast<const uint4*>(results + result_at(rows[i], lane_id() * 16)));
  float2 sums[4] = {};
  UNROLLED_FOR (int i = 0; i < TOPK; i++) {
    const u32 pairs[4] = {chunks[i].x, chunks[i].y, chunks[i].z, chunks[i].w};
    const float weight = rows[i] < 0 ? 0 : weights[i];
    UNROLLED_FOR (int j = 0; j < 4; j++) {
      const float2 pair = unpack_pair(DTYPE, pairs[j]);
      sums[j].x = fmaf(weight, pair.x, sums[j].x), sums[j].y = fmaf(weight, pair.y, sums[j].y);
    }
  }
  auto rounded = [&](int j) { return pack_pair(DTYPE, sums[j].x, sums[j].y); };
  args.out[u64(token) * args.out_pitch + chunk] = make_uint4(rounded(0), rounded(1), rounded(2), rounded(3));
}
