// Adds up the partial results that cluster.cu leaves, in f32 and in a fixed order, and rounds once.
// A warp takes 32 columns of one token. Its lanes share out the terms, so that all their loads are in flight at once.
//
// Macros   DTYPE.
// PDL      Nothing is read before the wait.
#include "numbers.cuh"
#include "routing.cuh"

struct Args {
  const float4* partials;
  const u32* taken;
  uint2* out;
  u32 topk, slices;
  u32 pitch, out_pitch;  // of a row of partials and of the result, in fours
  u32 is_sparse;         // whether most slots are other ranks', so that it pays to count the live ones first
};

// The lanes that share four columns, each one's most loads in flight, and the step in which it skips idle ones.
constexpr int SHARERS = 4, IN_FLIGHT = 16, STEP = 4;

INLINE float4 load_four_if(bool live, const float4* from) {
  float4 four = {};
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];}"
               : "+f"(four.x), "+f"(four.y), "+f"(four.z), "+f"(four.w)
               : "l"(from), "r"(int(live))
               : "memory");
  return four;
}
INLINE void add(float4& sum, float4 term) { sum.x += term.x, sum.y += term.y, sum.z += term.z, sum.w += term.w; }

extern "C" __global__ void __launch_bounds__(128, 4) kernel(const __grid_constant__ Args args) {
  admit_next_grid();
  const u32 token = blockIdx.y, column = blockIdx.x * 32 + threadIdx.x / 32 * 8 + threadIdx.x % 8, own = lane_id() / 8;
  const u32 most = args.topk * args.slices;
  const float4* from = args.partials + ((token * most + own) * args.pitch + column);
  uint2* to = args.out + (token * args.out_pitch + column);
  asm volatile("" : "+l"(from), "+l"(to));
  float4 sum = {};
  wait_for_previous_grid();
  const u32 wanted = args.is_sparse ? load_fresh(args.taken + token) * args.slices : most;
  const u32 taken = load_fresh(args.taken + token);
  ROLLED_FOR (u32 first = 0; first < wanted; first += SHARERS * IN_FLIGHT) {
    float4 loaded[IN_FLIGHT];
    UNROLLED_FOR (int i = 0; i < IN_FLIGHT; i++) {
      if (i % STEP == 0 && first + SHARERS * i >= wanted) break;
      loaded[i] = load_four_if(first + SHARERS * i + own < wanted, from + (first + SHARERS * i) * args.pitch);
    }
    scheduling_fence();
    UNROLLED_FOR (int i = 0; i < IN_FLIGHT; i++) {
      if (i % STEP == 0 && first + SHARERS * i >= wanted) break;
      if (first + SHARERS * i + own < taken * args.slices) add(sum, loaded[i]);
    }
  }
  UNROLLED_FOR (int step = 32 / SHARERS; step < 32; step *= 2)
    add(sum, {__shfl_xor_sync(ALL_LANES, sum.x, step), __shfl_xor_sync(ALL_LANES, sum.y, step),
              __shfl_xor_sync(ALL_LANES, sum.z, step), __shfl_xor_sync(ALL_LANES, sum.w, step)});
  store_if(own == 0 && column < args.out_pitch, to, {pack_pair(DTYPE, sum.x, sum.y), pack_pair(DTYPE, sum.z, sum.w)});
}
