// Routes each token with one warp.
//
// Macros   Those of choose.cuh; WARPS.
// PDL      Nothing is read before the wait.
#include "choose.cuh"

struct Args {
  const void* logits;
  const float* bias;
  const u8* padding;
  float* weights;
  u32* ids;
  u32 token_count;
  float scale;
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) kernel(const __grid_constant__ Args args) {
  admit_next_grid();
  const u32 token = blockIdx.x * WARPS + warp_id(), slot = token * TOPK + lane_id();
  if (token == 0) prefetch_inputs(args.bias, args.padding);
  wait_for_previous_grid();
  if (token >= args.token_count) return;
  const Choice choice = Chooser(args.logits, args.bias, args.padding, token).choose(args.scale);
  if (lane_id() < TOPK) args.ids[slot] = choice.id, args.weights[slot] = choice.weight;
}
