// One warp routes one token. Lane l holds the scores of experts l, 32 + l and so on, and ends with the l-th choice.
// Every kernel that includes this gets the same bits, so no product here may fuse with a sum.
//
// Macros   CHOICES, the experts of all ranks; LOGIT_TYPE; TOPK; SCORING; BIASED; EXPERT_GROUPS; TOPK_GROUPS;
// RENORMALIZE.
#pragma once
#include "numbers.cuh"

constexpr int PER_LANE = (CHOICES + 31) / 32, GROUP_SIZE = CHOICES / EXPERT_GROUPS;
// Values are compared as keys, of which these two come after every number.
constexpr u32 OUT_OF_THE_RUNNING = 0, NAN_KEY = 1;

INLINE u32 key_of(float value) {
  const int bits = __float_as_int(__fadd_rn(value, 0.f));  // both zeros alike
  return value != value ? NAN_KEY : bits ^ (bits >> 31 | 0x80000000);
}
INLINE float value_of(u32 key) { return __int_as_float(key ^ (~int(key) >> 31 | 0x80000000)); }

template <int LANES = 32>
INLINE float sum_over_lanes(float value) {
  UNROLLED_FOR (int step = 1; step < LANES; step *= 2)
    value = __fadd_rn(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}

// It has no branch, so that a lane's scores overlap. log(1 + t) is 2 atanh(s) for s = t / (2 + t), which is at most
// 1/3.
INLINE float root_of_softplus(float value) {
  const float t = __expf(-fabsf(value)), s = __fdividef(t, __fadd_rn(2, t)), square = __fmul_rn(s, s);
  float series = 2.f / 13;
  UNROLLED_FOR (int odd = 11; odd > 0; odd -= 2) series = fmaf(series, square, 2.f / odd);
  value = fmaf(series, s, fmaxf(value, 0));
  asm("sqrt.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

struct Choice {
  u32 id;
  float weight;
};

class Chooser {
  float scores[PER_LANE], biases[PER_LANE];
  u32 keys[PER_LANE], is_padding;

  static INLINE u32 expert_at(int i) { return 32 * i + lane_id(); }
  static INLINE bool exists(int i) { return 32 * i + 31 < CHOICES || expert_at(i) < CHOICES; }

  // Turns the logits into scores.
  INLINE void score() {
    if constexpr (SCORING == BY_SOFTMAX) {
      float largest = scores[0], sum = 0;
      UNROLLED_FOR (float logit : scores) largest = fmaxf(largest, logit);
      largest = value_of(__reduce_max_sync(ALL_LANES, key_of(largest)));
      UNROLLED_FOR (float& value : scores) value = __expf(value - largest), sum = __fadd_rn(sum, value);
      const float share = __fdividef(1, sum_over_lanes(sum));
      UNROLLED_FOR (float& value : scores) value = __fmul_rn(value, share);
    } else {
      UNROLLED_FOR (float& value : scores)
        value = SCORING == BY_SIGMOID ? __fdividef(1, __fadd_rn(1, __expf(-value))) : root_of_softplus(value);
    }
  }

  INLINE u32 standing_of(u32 group) const {
    u32 best = OUT_OF_THE_RUNNING, next = OUT_OF_THE_RUNNING;
    UNROLLED_FOR (int i = 0; i < PER_LANE; i++) {
      if (32 * i + 31 < group * GROUP_SIZE || 32 * i >= (group + 1) * GROUP_SIZE) continue;
      const u32 key = expert_at(i) - group * GROUP_SIZE < GROUP_SIZE ? keys[i] : OUT_OF_THE_RUNNING;
      next = max(next, min(best, key)), best = max(best, key);
    }
    const u32 first = __reduce_max_sync(ALL_LANES, best);
    if (!BIASED) return first;
    const bool leads = lane_id() + 1 == __ffs(__ballot_sync(ALL_LANES, best == first));
    return key_of(__fadd_rn(value_of(first), value_of(__reduce_max_sync(ALL_LANES, leads ? next : best))));
  }

  INLINE void keep_best_groups() {
    u32 standings[EXPERT_GROUPS], own = OUT_OF_THE_RUNNING, ahead = 0;
    UNROLLED_FOR (u32 group = 0; group < EXPERT_GROUPS; group++) {
      standings[group] = standing_of(group);
      if (group == lane_id()) own = standings[group];
    }
    UNROLLED_FOR (u32 group = 0; group < EXPERT_GROUPS; group++)
      ahead += standings[group] > own || (standings[group] == own && group < lane_id());
    const u32 kept = __ballot_sync(ALL_LANES, ahead < TOPK_GROUPS);
    UNROLLED_FOR (int i = 0; i < PER_LANE; i++)
      if (exists(i) && !(kept >> expert_at(i) / GROUP_SIZE & 1)) keys[i] = OUT_OF_THE_RUNNING;
  }

  // Takes the best expert that is left out of the running.
  INLINE u32 take_best() {
    u32 best = keys[0], at = 0;
    UNROLLED_FOR (int i = 1; i < PER_LANE; i++) best = max(best, keys[i]);
    UNROLLED_FOR (int i = PER_LANE - 1; i >= 0; i--)
      if (keys[i] == best) at = expert_at(i);
    const u32 id = __reduce_min_sync(ALL_LANES, best == __reduce_max_sync(ALL_LANES, best) ? at : ~0u);
    UNROLLED_FOR (int i = 0; i < PER_LANE; i++)
      if (expert_at(i) == id) keys[i] = OUT_OF_THE_RUNNING;
    return id;
  }

 public:
  // This only starts the loads, so that the caller's own can join them. `padding` may be null.
  INLINE Chooser(const void* logits, const float* bias, const u8* padding, u32 token) {
    is_padding = padding ? padding[token] : 0;
    UNROLLED_FOR (int i = 0; i < PER_LANE; i++) {
      scores[i] = exists(i) ? load_as_f32(LOGIT_TYPE, logits, u64(token) * CHOICES + expert_at(i))
                            : __uint_as_float(0xff800000);
      biases[i] = BIASED && exists(i) ? bias[expert_at(i)] : 0;
    }
  }

  // The result means nothing from lane TOPK on.
  INLINE Choice choose(float scale) {
    return choose(scale, [](u32, u32) {});
  }

  // This one also calls announce(place, id) as soon as each expert is chosen.
  INLINE Choice choose(float scale, auto announce) {
    score();
    UNROLLED_FOR (int i = 0; i < PER_LANE; i++)
      keys[i] = exists(i) ? key_of(BIASED ? __fadd_rn(scores[i], biases[i]) : scores[i]) : OUT_OF_THE_RUNNING;
    if (TOPK_GROUPS < EXPERT_GROUPS) keep_best_groups();
    Choice choice = {};
    ROLLED_FOR (u32 place = 0; place < TOPK; place++) {
      const u32 id = take_best();
      announce(place, id);
      if (place == lane_id()) choice.id = id;
    }
    UNROLLED_FOR (int i = 0; i < PER_LANE; i++) {
      const float value = __shfl_sync(ALL_LANES, scores[i], choice.id % 32);
      if (choice.id / 32 == i && lane_id() < TOPK) choice.weight = value;
    }
    const float sum = RENORMALIZE ? sum_over_lanes<TOPK>(choice.weight) : 1;
    choice.weight = __fmul_rn(__fdiv_rn(choice.weight, sum == 0 ? 1 : sum), scale);
    return is_padding ? Choice{~0u, 0} : choice;
  }
};

// These inputs are seldom still in L2. Asking for them is safe before the wait.
INLINE void prefetch_inputs(const float* bias, const u8* padding) {
  if (BIASED && lane_id() < PER_LANE) asm volatile("prefetch.global.L2 [%0];" ::"l"(bias + 32 * lane_id()));
  if (padding) asm volatile("prefetch.global.L2 [%0];" ::"l"(padding));
}
