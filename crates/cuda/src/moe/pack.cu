// Packs experts whose codes are kept as they are: all but those with E8M0 scales. See pack.cuh.
#include "pack.cuh"

INLINE void store_block_scales(const Job& job) {
  const Args& args = job.args;
  if (job.index != 0 && job.index != (args.gated ? 2 : 128)) return;
  const u64 first = (job.matrix * ((args.rows + 127) / 128) + job.within / 128) * args.blocks;
  for (u32 block = lane_id(); block < args.blocks; block += 32) {
    float* to = args.factors + (job.slab * args.blocks + block) * 4 + (job.index != 0);
    to[0] = job.live ? reinterpret_cast<const float*>(args.scales)[first + block] : 0, to[2] = 0;
  }
}

// A row's groups of INT4 or NVFP4.
struct Groups {
  const Job& job;
  const u32 count = job.live ? (job.args.columns * GROUPS + 127) / 128 : 0;

  INLINE u32 scale(u32 group) const {
    if (group >= count) return 0;
    const u64 at = job.source * count + group;
    return SCALE_SIZE == 1 ? job.args.scales[at] : reinterpret_cast<const u16*>(job.args.scales)[at];
  }
  INLINE u32 zero(u32 group) const { return group < count ? job.args.zeros[job.source * count + group] : 0; }
  INLINE u32 largest(auto of_group) const {
    u32 most = 0;
    for (u32 group = lane_id(); group < count; group += 32) most = max(most, of_group(group));
    return __reduce_max_sync(ALL_LANES, most);
  }

  // Stores the scales and zero points, and gives the row's factor. A NaN scale makes that NaN, or stays one.
  INLINE float store() const {
    const u32 top = largest([&](u32 group) { return scale(group) & (SCALE_SIZE == 1 ? 0x7f : 0x7fff); });
    const int lift = 254 - int(top >> 7);  // of bf16 scales, as int4.cuh asks
    for (u32 group = lane_id(); group < job.args.blocks * GROUPS; group += 32) {
      u8* panel = job.panel(group / GROUPS);
      const u32 index = job.row.group_index(group % GROUPS);
      u32 bits = scale(group);
      if (SCALE == SCALE_BF16) bits = pack_pair(BF16, ldexpf(__uint_as_float(bits << 16), lift), 0);
      if (SCALE_SIZE == 1) panel[CODE_BYTES + index] = bits;
      else reinterpret_cast<u16*>(panel + CODE_BYTES)[index] = bits;
      if (ZERO_POINTS) panel[ZEROS_AT + index] = zero(group);
    }
    if (SCALE == SCALE_E4M3) return top == 0x7f ? __uint_as_float(0x7fc00000) : job.args.global_scales[job.matrix];
    return SCALE == SCALE_BF16 ? ldexpf(1, 133 - lift) : 1;
  }
};

extern "C" __global__ void __launch_bounds__(256) kernel(const __grid_constant__ Args args) {
  wait_for_previous_grid();
  const Job job{args};
  const Groups groups{job};
  u32 findings = 0;
  for (u32 i = lane_id(); i < args.blocks * 4; i += 32) {
    const Run run(job, i);
    if (args.panels) run.store(job, i);
    else if (run.has_nan()) findings |= NAN_CODE;
  }
  __syncwarp();
  if (!args.panels) {
    if (ZERO_POINTS && groups.largest([&](u32 group) { return groups.zero(group); }) > 15) findings |= BAD_ZERO_POINT;
    if (findings) atomicOr(args.findings, findings);
    return;
  }
  float factor = 1;
  if (BLOCK_SCALES) store_block_scales(job);
  else if (GROUP_SCALES) factor = groups.store();
  else if (SCALE == SCALE_F32 && job.live) factor = reinterpret_cast<const float*>(args.scales)[job.source];
  job.store_bias_and_factor(factor);
}
