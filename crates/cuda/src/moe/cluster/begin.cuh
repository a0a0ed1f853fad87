// How each CTA of cluster.cu begins: it routes every token, lists their experts, and quantises its share of K.
#pragma once
#include "layout.cuh"
#include "rows.cuh"
#if ROUTED
#include "choose.cuh"
#endif

// The CTA's blocks of every token, on their way from memory. Eight lanes share each. The last warps come first, as the
// first ones route.
class Fetched {
  static constexpr int TURNS = TOKENS * MOST_BLOCKS * 8 / MATH_THREADS;
  const Args& args;
  const u32 runs, first_run;
  uint2 words[TURNS][4];

 public:
  INLINE Fetched(const Args& args, const Portion& portion, u32 warp)
      : args(args), runs(portion.blocks * args.token_count), first_run(28 - 4 * warp) {
    UNROLLED_FOR (int turn = 0; turn < TURNS; turn++) {
      UNROLLED_FOR (uint2& four : words[turn]) four = {};
      if (turn * 32 + first_run >= runs) continue;
      const u32 run = turn * 32 + first_run + lane_id() / 8;
      const u32 first = (portion.first_block + run / args.token_count) * 128 + threadIdx.x % 8 * 4;
      const uint2* from = static_cast<const uint2*>(args.x) + (run % args.token_count * args.columns + first) / 4;
      UNROLLED_FOR (int group = 0; group < 4; group++)
        asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.cg.v2.u32 {%0, %1}, [%2];}"
                     : "+r"(words[turn][group].x), "+r"(words[turn][group].y)
                     : "l"(from + 8 * group), "r"(int(run < runs && first + 32 * group < args.columns))
                     : "memory");
    }
  }

  INLINE void quantize() {
    ROLLED_FOR (u32 first = first_run; first < runs; first += 32) {
      const u32 run = first + lane_id() / 8, token = run % args.token_count, block = run / args.token_count;
      Values v;
      UNROLLED_FOR (int i = 0; i < 8; i++) {
        const float2 pair = unpack_pair(DTYPE, i % 2 ? words[0][i / 2].y : words[0][i / 2].x);
        v[i / 2][i % 2 * 2] = pair.x, v[i / 2][i % 2 * 2 + 1] = pair.y;
      }
      UNROLLED_FOR (int i = 4; i < 4 * TURNS; i++) words[i / 4 - 1][i % 4] = words[i / 4][i % 4];
      const Place to{shared_at<u8>(block * RESIDENT_BYTES + token * 128), TOKENS * 128, swizzle_of(token)};
      store_block(v, run < runs, to, shared_at<float>(TOKEN_SCALES_AT + block * TOKEN_SCALE_BYTES + scale_at(token)));
      __syncwarp();
    }
  }
};

INLINE u32 local_expert(const Args& args, u32 id) {
  if (args.map) id = id < args.map_len ? args.map[id] : NONE;
  return id < args.experts ? id : NONE;
}

// A token that names an expert twice runs it once. Its experts keep the order of their first slots.
INLINE void merge_repeats(const Args& args, u32 token, u32 expert, float weight) {
  const u32 lane = lane_id(), alike = __match_any_sync(ALL_LANES, expert);
  const bool is_first = expert != NONE && lane + 1 == __ffs(alike);
  float sum = weight;
  if (__any_sync(ALL_LANES, expert != NONE && !is_first))
    ROLLED_FOR (u32 other = 0; other < args.topk; other++) {
      const float its = __shfl_sync(ALL_LANES, weight, other);
      if (other > lane && alike >> other & 1) sum += its;
    }
  const u32 firsts = __ballot_sync(ALL_LANES, is_first), before = __popc(firsts & (1u << lane) - 1);
  const u32 place = is_first ? before : __popc(firsts) + lane - before;
  routes().takes[token][place] = is_first ? expert : NONE, routes().weights[token][place] = sum;
  if (blockIdx.x == 0 && lane == 0 && token < args.token_count) args.taken[token] = __popc(firsts);
}

// Asks L2 for the CTA's first panels as soon as one slot's expert is known, without waiting for the list. That guesses
// that no earlier slot is empty or repeats an expert. If it is wrong, they are another CTA's panels.
class HeadStart {
  static constexpr u32 MOST_BYTES = 64 << 10;
  const u8* first;
  u32 place, expert_bytes, bytes;

 public:
  INLINE HeadStart(const Args& args, const Portion& portion, u32 token) {
    const u32 item = blockIdx.x / args.ranks;
    first = args.panels1 + (item % args.slices * args.blocks + portion.first_block) * PANEL_BYTES;
    place = args.map ? NONE : item / args.slices - token * args.topk;
    expert_bytes = args.slices * args.blocks * PANEL_BYTES, bytes = min(portion.blocks * PANEL_BYTES, MOST_BYTES);
    asm volatile("" : "+l"(first), "+r"(place), "+r"(expert_bytes), "+r"(bytes));  // before the wait
  }
  // Whether the CTA's first item is for this one of the token's slots.
  INLINE bool follows(u32 slot) const { return slot == place; }
  INLINE void fetch(u32 expert) const { prefetch_run(first + u64(expert) * expert_bytes, bytes); }
};

// Math warp t routes token t, and then all quantise. Warps with no token of their own load the last one's logits.
INLINE void begin(const Args& args, const Portion& portion, u32 warp) {
  const u32 token = min(warp, args.token_count - 1), slot = token * args.topk + min(lane_id(), args.topk - 1);
  u32 id = NONE;
  float weight = 0;
  const HeadStart head(args, portion, warp);
#if ROUTED
  if (warp == 0) prefetch_inputs(args.weights, args.padding);
  wait_for_previous_grid();
  Chooser chooser(args.ids, args.weights, args.padding, token);
  Fetched fetched(args, portion, warp);
  if (warp == token) {
    const Choice choice = chooser.choose(args.scale, [&](u32 place, u32 id) {
      if (head.follows(place) && id < args.experts && elect_one()) head.fetch(id);
    });
    id = choice.id, weight = choice.weight;
  }
#else
  wait_for_previous_grid();
  id = static_cast<const u32*>(args.ids)[slot], weight = args.weights[slot];
  Fetched fetched(args, portion, warp);
#endif
  const bool chooses = warp == token && lane_id() < args.topk;
  const u32 expert = chooses ? local_expert(args, id) : NONE;
  if (!ROUTED && head.follows(lane_id()) && expert != NONE) head.fetch(expert);
  if (chooses) routes().chosen[slot] = expert;
  __syncwarp();
  named_arrive(CHOSEN_BARRIER, THREADS);
  merge_repeats(args, warp, expert, weight);
  fetched.quantize();
  if (BY_WARPGROUPS) fence_async_proxy();
  named_sync(LISTED_BARRIER, THREADS);
}

// The loading warp lists the experts in the order of their first slots, and gets their number.
INLINE u32 list_experts(const Args& args) {
  const u32 lane = lane_id(), slots = args.token_count * args.topk;
  u32 count = 0;
  if (args.map)
    for (u32 id = 32 * lane; id < args.map_len; id += 32 * 32) prefetch_line(args.map + id);
  __syncwarp();
  named_sync(CHOSEN_BARRIER, THREADS);
  ROLLED_FOR (u32 first = 0; first < slots; first += 32) {
    const u32 expert = first + lane < slots ? routes().chosen[first + lane] : NONE;
    bool is_new = lane + 1 == __ffs(__match_any_sync(ALL_LANES, expert)) && expert != NONE;
    for (u32 earlier = 0; earlier < first; earlier += 4) {
      const uint4 four = *reinterpret_cast<const uint4*>(routes().chosen + earlier);
      is_new &= four.x != expert & four.y != expert & four.z != expert & four.w != expert;
    }
    const u32 news = __ballot_sync(ALL_LANES, is_new);
    if (is_new) routes().listed[count + __popc(news & (1u << lane) - 1)] = expert;
    count += __popc(news);
  }
  if (lane == 0) routes().count = count;
  __syncwarp();
  named_arrive(LISTED_BARRIER, THREADS);
  return count;
}
