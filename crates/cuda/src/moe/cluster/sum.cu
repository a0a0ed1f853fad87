// Adds up the partial results that cluster.cu leaves, in f32 and in a fixed order, and rounds once.
// A CTA takes 128 columns of one token. Its warps share out the terms, so that all their loads are in flight at once.
//
// Macros   DTYPE.
// PDL      Nothing is read before the wait.
#include "numbers.cuh"
#include "routing.cuh"

struct Args {
  const float4* partials;
  const u32* live_slots;
  uint2* out;
  u32 topk, slices;
  u32 pitch, out_pitch;  // of a row of partials and of the result, in fours
  u32 is_sparse;         // whether most slots are other ranks', so that it pays to find the live ones first
};

constexpr int WARPS = 8, IN_FLIGHT = 8;

INLINE float4 load_four_if(bool live, const float4* from) {
  float4 four = {};
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];}"
               : "+f"(four.x), "+f"(four.y), "+f"(four.z), "+f"(four.w)
               : "l"(from), "r"(int(live))
               : "memory");
  return four;
}
INLINE void add(float4& sum, float4 term) { sum.x += term.x, sum.y += term.y, sum.z += term.z, sum.w += term.w; }

extern "C" __global__ void __launch_bounds__(32 * WARPS, 4) kernel(const __grid_constant__ Args args) {
  __shared__ float4 of_warp[WARPS][32];
  admit_next_grid();
  const u32 token = blockIdx.y, warp = warp_id(), column = blockIdx.x * 32 + lane_id(), terms = args.topk * args.slices;
  const float4* from = args.partials + (token * terms * args.pitch + column);
  float4 sum = {};
  wait_for_previous_grid();
  const u32 wanted = args.is_sparse ? load_fresh(args.live_slots + token) : ~0u;
  const u32 live = load_fresh(args.live_slots + token);
  ROLLED_FOR (u32 first = warp; first < terms; first += WARPS * IN_FLIGHT) {
    // Lane i finds the slot of the warp's i-th term.
    const u32 term = first + lane_id() * WARPS, slot_bit = term < terms ? 1u << term / args.slices : 0;
    const u32 loads = __ballot_sync(ALL_LANES, wanted & slot_bit);
    float4 loaded[IN_FLIGHT];
    UNROLLED_FOR (int i = 0; i < IN_FLIGHT; i++)
      loaded[i] = load_four_if(loads >> i & 1, from + (first + i * WARPS) * args.pitch);
    scheduling_fence();
    const u32 counts = __ballot_sync(ALL_LANES, live & slot_bit);
    UNROLLED_FOR (int i = 0; i < IN_FLIGHT; i++)
      if (counts >> i & 1) add(sum, loaded[i]);
  }
  of_warp[warp][lane_id()] = sum;
  __syncthreads();
  if (warp > 0 || column >= args.out_pitch) return;
  UNROLLED_FOR (int other = 1; other < WARPS; other++) add(sum, of_warp[other][lane_id()]);
  args.out[token * args.out_pitch + column] = {pack_pair(DTYPE, sum.x, sum.y), pack_pair(DTYPE, sum.z, sum.w)};
}
