// Routing, quantising and both GEMMs of a MoE in one launch, for up to 8 tokens. sum.cu follows it.
//
// An item is 128 columns of one expert's intermediate, which are one K block of the second GEMM. A cluster takes it
// whole: its ranks share the first GEMM's K, finish the intermediate between them, and share the second's rows. Both
// GEMMs' weights pass through one ring, so the second's stream in before the intermediate exists. No CTA waits for one
// outside its cluster. Every token is a column of every MMA, and columns that did not choose the expert are ignored.
//
// Macros   Those of the headers; MOST_BLOCKS of K for a rank; ROUTED, to choose experts from logits.
// Warps    0-7 route, quantise, multiply and finish. 8 lists the experts and loads their weights.
// Sync     full[s] and empty[s]: between the loader and the math warps.
//          gathered[t]: every rank's sums for token t have reached warp t of rank t % ranks. It counts bytes.
//          ready: the intermediate of each of the item's tokens has come back from there. It counts bytes.
//          Neither buffer needs a barrier to say that it is free, since each exchange waits for the other.
// Order    Sums are added in the order of the ranks, so results repeat.
// PDL      Nothing is read before the wait.
#include "begin.cuh"
#include "loops.cuh"

// A place in the ring, with the place among the resident tokens that goes with it.
struct Walk : Ring {
  u32 step = 0;
  INLINE void next(u32 stages) { Ring::next(stages), step++; }
};
constexpr u32 INTERMEDIATE_STEP = MOST_BLOCKS * STAGES_PER_BLOCK;

// See consumer.cuh.
struct Consumer {
  u32 warp, base = uniform(shared_base()), scales_at = held(lane_id() % 4 * 16);
  Share share{warp};

  INLINE void acquire(const Walk& at) const { barrier_wait(base + FULL_AT + 8 * at.stage, at.phase); }
  INLINE void release(const Walk& at) const { barrier_arrive_if(base + EMPTY_AT + 8 * at.stage, elect_one()); }
  INLINE u32 panel_of(const Walk& at) const { return base + PANELS_AT + at.stage * PANEL_BYTES; }
  INLINE u32 scales_of(const Walk& at) const { return base + TOKEN_SCALES_AT + at.step * TOKEN_SCALE_BYTES; }
  INLINE u32 weights_of(const Walk& at) const {
    return descriptor_address(base) + (PANELS_AT + at.stage * WEIGHT_BYTES) / 16 + warp / 4 * 512;
  }
  INLINE u32 rows_of(const Walk& at) const { return base + at.step * TOKEN_BYTES; }
  INLINE u32 tokens_of(const Walk& at) const { return descriptor_address(base) + at.step * (TOKEN_BYTES / 16); }
  INLINE float2 block_scales(const Walk& at) const {
    const float2 both = *shared_address<float2>(base + BLOCK_SCALES_AT + 16 * at.stage);
    return at.step < INTERMEDIATE_STEP ? both : scales_of_half(both, warp);
  }
};

// Whether a rank adds the bias to its sums, so that it counts once.
INLINE bool adds_bias(const Args& args, const Portion& portion, bool is_first_gemm, u32 slice) {
  return is_first_gemm ? args.bias1 && portion.rank == 0 : args.bias2 && slice == 0;
}

// A piece is a rank's work on one tile of rows: first the gate and up tile, and then each of its tiles of results.
INLINE void load_weights(const Args& args, const Portion& portion, u32 experts) {
  const u32 base = shared_base();
  const u64 policy = l2_policy(true);
  Ring ring, slots;
  each_item(args, experts, [&](u32 expert, u32 slice) {
    ROLLED_FOR (u32 piece = 0; piece <= portion.tiles; piece++, slots.next(SLOTS)) {
      const u64 slab = piece ? expert * args.row_tiles + portion.first_tile + piece - 1 : expert * args.slices + slice;
      const u64 first = piece ? slab * args.slices + slice : slab * args.blocks + portion.first_block;
      const u8* panels = (piece ? args.panels2 : args.panels1) + first * PANEL_BYTES;
      const float* factors = piece ? args.factors2 : args.factors1;
      const u32 slot = base + SLOTS_AT + slots.stage * SLOT_BYTES;
      const u32 steps = (piece ? 1 : portion.blocks) * STAGES_PER_BLOCK;
      ROLLED_FOR (u32 step = 0; step < steps; step++, ring.next(STAGES)) {
        const u32 full = base + FULL_AT + 8 * ring.stage;
        const bool has_bias = step == 0 && adds_bias(args, portion, piece == 0, slice);
        barrier_wait(base + EMPTY_AT + 8 * ring.stage, ring.phase ^ 1);
        barrier_expect(full, WEIGHT_BYTES + (BLOCK_SCALES ? 16 : step == 0 ? 1024 : 0) + (has_bias ? 1024 : 0));
        load_run(base + PANELS_AT + ring.stage * WEIGHT_BYTES, panels + step * WEIGHT_BYTES, WEIGHT_BYTES, full,
                 policy);
        if (BLOCK_SCALES)
          load_run(base + BLOCK_SCALES_AT + 16 * ring.stage, factors + (first + step) * 4, 16, full, l2_policy(false));
        else if (step == 0) load_run(slot, factors + slab * 256, 1024, full, policy);
        if (has_bias) load_run(slot + BIAS_AT, (piece ? args.bias2 : args.bias1) + slab * 256, 1024, full, policy);
      }
    }
  });
}

// The tokens that chose an expert. A lane's columns are tokens 2q and 2q + 1.
struct Takers {
  u32 slots[2] = {NONE, NONE}, all;
  float weights[2] = {};

  INLINE Takers(const Args& args, u32 expert) {
    const u32 first = threadIdx.x % 4 * 2;
    // The lanes that share a column search eight of its slots at a time.
    ROLLED_FOR (u32 place = 0; place < args.topk; place += 8)
      UNROLLED_FOR (int e = 0; e < 2; e++) {
        const bool takes = routes().takes[first + e][place + lane_id() / 4] == expert;
        const u32 found = __ballot_sync(ALL_LANES, takes) >> first / 2 & 0x11111111;
        if (found) slots[e] = place + (31 - __clz(found)) / 4;
      }
    UNROLLED_FOR (int e = 0; e < 2; e++) {
      weights[e] = routes().weights[first + e][slots[e] % 32];
      if (slots[e] != NONE) slots[e] += (first + e) * args.topk;
    }
    all = __reduce_or_sync(ALL_LANES, ((slots[0] != NONE) + 2 * (slots[1] != NONE)) << first);
  }
};

// Adds up a token's sums, activates, quantises, and sends the result to every rank.
INLINE void finish_token(const Args& args, u32 token) {
  const u32 base = shared_base(), lane = lane_id(), staging = STAGING_AT + token * STAGING_BYTES;
  const float4* inbox = shared_at<float4>(INBOX_AT + token / args.ranks * args.ranks * SUMS_BYTES) + lane;
  float4 sums[2] = {};
  UNROLLED_FOR (u32 i = 0; i < 2 * 8; i++) {
    const float4 part = i / 2 < args.ranks ? inbox[32 * i] : float4{};
    float4& sum = sums[i % 2];
    sum.x += part.x, sum.y += part.y, sum.z += part.z, sum.w += part.w;
  }
  UNROLLED_FOR (int i = 0; i < 2; i++) shared_at<u32>(staging)[32 * i + lane] = activate_pair(args, sums[i]);
  __syncwarp();
  Values v;
  load_values<DTYPE>(v, shared_at<u8>(staging), 0, 128, true);
  store_block(v, lane < 8, {shared_at<u8>(staging + 256)}, shared_at<float>(staging + 512));
  __syncwarp();

  constexpr u32 CHUNKS = BLOCK_BYTES / 16;
  const u32 chunk = lane % CHUNKS;
  const u32 to = base + INTERMEDIATE_AT + (chunk / 8 * TOKENS + token) * 128 + (chunk % 8 * 16 ^ swizzle_of(token));
  float words[4];
  spread(words, shared_at<float4>(staging + 256)[chunk]);
  ROLLED_FOR (u32 rank = lane / CHUNKS; rank < args.ranks; rank += 32 / CHUNKS)
    send(in_rank(to, rank), words, in_rank(base + READY_AT, rank));
  if (HAS_TOKEN_SCALES && lane < args.ranks)
    send(in_rank(base + TOKEN_SCALES_AT + MOST_BLOCKS * TOKEN_SCALE_BYTES + scale_at(token), lane),
         *shared_at<u32>(staging + 512), in_rank(base + READY_AT, lane));
}

// Turns the ranks' sums of gate and up into the intermediate, which every rank gets.
struct Exchange {
  u32 gathered_phase = 0, ready_phase = 0;

  INLINE void start(const Args& args, u32 rank, u32 warp, const Takers& takers, const float4 (&sums)[2]) {
    const u32 base = shared_base(), gathered = base + GATHERED_AT;
    UNROLLED_FOR (int e = 0; e < 2; e++) {
      const u32 token = threadIdx.x % 4 * 2 + e, owner = token % args.ranks;
      const u32 to = base + INBOX_AT + (token - owner + rank) * SUMS_BYTES + threadIdx.x / 4 * 16;
      if (takers.slots[e] != NONE) send(in_rank(to, owner), &sums[e].x, in_rank(gathered + 8 * token, owner));
    }
    if (threadIdx.x == 0) barrier_expect(base + READY_AT, __popc(takers.all) * (BLOCK_BYTES + 4 * HAS_TOKEN_SCALES));
    __syncwarp();
    if (warp % args.ranks == rank && takers.all >> warp & 1) {
      if (elect_one()) barrier_expect(gathered + 8 * warp, args.ranks * SUMS_BYTES);
      __syncwarp();
      barrier_wait(gathered + 8 * warp, gathered_phase), gathered_phase ^= 1;
      finish_token(args, warp);
      __syncwarp();
    }
  }
  INLINE void wait() {
    barrier_wait(shared_base() + READY_AT, ready_phase), ready_phase ^= 1;
    if (BY_WARPGROUPS) fence_async_proxy();
  }
};

INLINE void multiply(const Args& args, const Portion& portion, u32 warp) {
  const Consumer consumer{warp};
  const u32 index = threadIdx.x / 4;
  Exchange exchange;
  Walk walk;
  Ring slots;
  each_item(args, uniform(routes().count), [&](u32 expert, u32 slice) {
    const Takers takers(args, expert);
    float4 sums[2];
    auto multiply_piece = [&](u32 step, u32 blocks, bool has_bias) {
      Totals total;
      walk.step = step;
      multiply_item<TOKENS>(total, consumer, walk, TOKENS, blocks, 0);
      make_up_shortfall(total);
      const float4* slot = shared_at<float4>(SLOTS_AT + slots.stage * SLOT_BYTES) + index;
      const float4 factor = BLOCK_SCALES ? make_float4(1, 1, 1, 1) : *slot;
      const float4 bias = has_bias ? slot[BIAS_AT / 16] : float4{};
      UNROLLED_FOR (int e = 0; e < 2; e++) sums[e] = affine(four_rows(total, e), factor, bias);
      slots.next(SLOTS);
    };
    multiply_piece(0, portion.blocks, adds_bias(args, portion, true, slice));
    exchange.start(args, portion.rank, warp, takers, sums);
    // The results' places are worked out while the exchange is under way.
    float4* to[2];
    UNROLLED_FOR (int e = 0; e < 2; e++) {
      const u32 tile = (takers.slots[e] * args.slices + slice) * args.row_tiles + portion.first_tile;
      to[e] = args.partials + (tile * 64 + index);
      asm volatile("" : "+l"(to[e]));
    }
    const bool has_bias = adds_bias(args, portion, false, slice);
    exchange.wait();
    ROLLED_FOR (u32 left = portion.tiles; left > 0; left--, to[0] += 64, to[1] += 64) {
      multiply_piece(INTERMEDIATE_STEP, 1, has_bias);
      UNROLLED_FOR (int e = 0; e < 2; e++) store_if(takers.slots[e] != NONE, to[e], times(sums[e], takers.weights[e]));
    }
  });
}

// Registers are capped so that the launches on either side can wait on the same SM, unless the router needs them.
#if ROUTED && CHOICES > 512
#define BOUND THREADS
#else
#define BOUND 512
#endif
extern "C" __global__ void __launch_bounds__(BOUND, 1) kernel(const __grid_constant__ Args args) {
  const u32 warp = warp_id(), at = shared_base() + 8 * threadIdx.x;
  const Portion portion(args);
  if (threadIdx.x < STAGES) barrier_init(at + FULL_AT, 1), barrier_init(at + EMPTY_AT, 8);
  if (threadIdx.x <= TOKENS) barrier_init(at + GATHERED_AT, 1), fence_barrier_init();  // `ready` follows these
  __syncthreads();
  cluster_arrive(), cluster_wait();
  if (warp < 8) {
    begin(args, portion, warp);
    return multiply(args, portion, warp);
  }
  const u32 experts = list_experts(args);
  admit_next_grid();
  if (elect_one()) load_weights(args, portion, experts);
}
