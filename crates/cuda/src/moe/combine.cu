// A MoE's last launch: each token's rows, weighted and summed in f32 in the order of its slots, and rounded once.
// A warp takes one token's share of `planes_each` planes.
//
// Macros   DTYPE; TOPK.
// PDL      The routing is read before the wait: this grid is admitted only after the sort has ended.
#include "numbers.cuh"
#include "routing.cuh"
#include "rows.cuh"

struct Args {
  const u8* results;
  const int* row_of_slot;
  const float* weights;  // null if one of the GEMMs applied them
  uint4* out;
  u32 token_count;
  u32 plane_rows;
  u32 out_chunks;  // of 16 bytes, per row
  u32 out_pitch;   // in chunks; a launch may write only a slice of the columns
  u32 planes_each;
};

constexpr u32 NO_ROW = ~0u;
constexpr int HELD = (TOPK + 31) / 32, IN_FLIGHT = 12;
// Enough registers for the loads in flight, and few enough to wait beside the second GEMM.
constexpr int CTAS_PER_SM = TOPK <= 9 ? 6 : TOPK <= IN_FLIGHT ? 5 : 1;

// Sixteen bytes that nothing reads again, or zeros.
INLINE uint4 load_once_if(bool live, const u8* from) {
  uint4 chunk = {};
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];}"
               : "+r"(chunk.x), "+r"(chunk.y), "+r"(chunk.z), "+r"(chunk.w)
               : "l"(from), "r"(int(live))
               : "memory");
  return chunk;
}

extern "C" __global__ void __launch_bounds__(128, CTAS_PER_SM) kernel(const __grid_constant__ Args args) {
  admit_next_grid();
  const u32 run = blockIdx.x * 4 + threadIdx.x / 32, group = run / args.token_count, token = run % args.token_count;
  const u32 lane = lane_id();
  u32 held_rows[HELD], held_weights[HELD];
  UNROLLED_FOR (int j = 0; j < HELD; j++) {
    const u32 slot = token * TOPK + min(32 * j + lane, TOPK - 1);
    held_rows[j] = load_fresh(args.row_of_slot + slot);
    held_weights[j] = args.weights ? load_fresh(args.weights + slot) : __float_as_uint(1.f);
  }
  const u32 first = group * args.planes_each;
  const u8* results = args.results + u64(first * args.plane_rows) * RESULT_BYTES;
  u32 offsets[TOPK];
  float weights[TOPK];
  UNROLLED_FOR (int i = 0; i < TOPK; i++) {
    const int row = __shfl_sync(ALL_LANES, held_rows[i / 32], i);
    const u32 weight = __shfl_sync(ALL_LANES, held_weights[i / 32], i);
    offsets[i] = row < 0 ? NO_ROW : result_at(row, lane * 16), weights[i] = row < 0 ? 0 : __uint_as_float(weight);
    asm volatile("" : "+r"(offsets[i]), "+f"(weights[i]));
  }
  const u32 end = min((first + args.planes_each) * 32, args.out_chunks);
  uint4* out = args.out + u64(token) * args.out_pitch;
  scheduling_fence();
  wait_for_previous_grid();

  ROLLED_FOR (u32 chunk = first * 32 + lane; chunk < end; chunk += 32, results += args.plane_rows * RESULT_BYTES) {
    uint4 chunks[TOPK];
    RowSum total;
    UNROLLED_FOR (int i = 0; i < TOPK; i++) {
      if (i % IN_FLIGHT == 0) {
        UNROLLED_FOR (int j = i; j < min(i + IN_FLIGHT, TOPK); j++)
          chunks[j] = load_once_if(offsets[j] != NO_ROW, results + offsets[j]);
        scheduling_fence();
      }
      total.add(DTYPE, weights[i], chunks[i]);
    }
    out[chunk] = total.rounded(DTYPE);
  }
}
