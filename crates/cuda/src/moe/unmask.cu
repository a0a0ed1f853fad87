// A masked call's last launch, if its second GEMM cannot store in place: it copies the rows in use to the output.
// blockIdx.y is the expert, whose warps take one row's share of one plane at a time.
//
// PDL      The counts are read before the wait: this grid is admitted only after the sort has ended.
#include "mask.cuh"
#include "rows.cuh"

struct Args {
  const u8* results;
  uint4* out;
  RowMask mask;
  u32 out_chunks;  // of 16 bytes, per row
  u32 out_pitch;   // in chunks; a launch may write only a slice of the columns
};

extern "C" __global__ void __launch_bounds__(256) kernel(const __grid_constant__ Args args) {
  constexpr int IN_FLIGHT = 4;
  admit_next_grid();
  const Span span = args.mask.of_expert(blockIdx.y);
  const u32 planes = (args.out_chunks + 31) / 32, warps = gridDim.x * 8;
  wait_for_previous_grid();
  ROLLED_FOR (u32 first = blockIdx.x * 8 + threadIdx.x / 32; first < span.rows * planes; first += IN_FLIGHT * warps) {
    uint4 chunks[IN_FLIGHT], *to[IN_FLIGHT];
    UNROLLED_FOR (int i = 0; i < IN_FLIGHT; i++) {
      const u32 run = first + i * warps, row = span.first + run / planes, chunk = run % planes * 32 + lane_id();
      const u8* plane = args.results + u64(run % planes * args.mask.token_count) * RESULT_BYTES;
      const bool live = run < span.rows * planes && chunk < args.out_chunks;
      to[i] = live ? args.out + (u64(row) * args.out_pitch + chunk) : nullptr;
      if (live) chunks[i] = __ldcg(reinterpret_cast<const uint4*>(plane + result_at(row, lane_id() * 16)));
    }
    UNROLLED_FOR (int i = 0; i < IN_FLIGHT; i++)
      if (to[i]) *to[i] = chunks[i];
  }
}
