//! AITER's arithmetic: the keys that it tries, and the rows that it will not run.

use tilehone_core::Target;

use super::{Row, Step};
use crate::{Family, Key};

/// MoE token counts from here up to [`TOP_TIER`] share one row.
const MIDDLE_TIER: usize = 32768;
const TOP_TIER: usize = 131_072;

/// The token count that AITER looks for when a MoE is called with `tokens`.
pub const fn padded_tokens(tokens: usize) -> usize {
    match tokens {
        ..MIDDLE_TIER => tokens.next_power_of_two(),
        MIDDLE_TIER..TOP_TIER => MIDDLE_TIER,
        TOP_TIER.. => TOP_TIER,
    }
}

/// Whether any call reaches a MoE row with this token count.
pub(crate) const fn is_reachable(tokens: usize) -> bool {
    padded_tokens(tokens) == tokens
}

/// The token counts to try, in order. The first that has a row wins.
pub(super) fn tries(key: &Key) -> Vec<(Step, usize)> {
    use Family::{A4w4, A8w8, A8w8Preshuffled, Bf16, Blockscale, BlockscalePreshuffled, Fhmoe, Fmoe, MxscaleBatched};

    let m = key.tokens();
    match key.family() {
        Blockscale | BlockscalePreshuffled | A8w8 | A8w8Preshuffled | A4w4 | Bf16 | MxscaleBatched => {
            let grain = match m {
                ..=256 => 16,
                257..=1024 => 32,
                1025..=4096 => 64,
                4097.. => 128,
            };
            let coarse =
                if m > 8192 && key.size("N").or(key.size("n")) > Some(4096) { 8192 } else { m.next_power_of_two() };
            vec![(Step::Exact, m), (Step::Fine, m.next_multiple_of(grain)), (Step::Coarse, coarse)]
        }
        Fmoe | Fhmoe => {
            let padded = padded_tokens(m);
            let first = (if padded == m { Step::Exact } else { Step::Padded }, padded);
            if padded == TOP_TIER { vec![first, (Step::Tier, MIDDLE_TIER)] } else { vec![first] }
        }
        _ => vec![(Step::Exact, m)],
    }
}

/// Every token count at which the answer can change, given those that have rows.
pub(super) fn turning_points(tuned: impl Iterator<Item = usize>) -> Vec<usize> {
    let mut points = vec![257, 1025, 4097, 8193, MIDDLE_TIER, TOP_TIER];
    for m in tuned {
        points.extend([m, m + 1, m / 2 + 1]);
        points.extend([15, 31, 63, 127].map(|padding| m.saturating_sub(padding)));
    }
    points
}

/// The key that AITER forms from a call, but for its token count. There is none if no expert is left.
pub(super) fn as_asked(key: &Key, expert_mask: bool) -> Option<Key> {
    let mut key = key.clone();
    if key.get("q_type") == Some("QuantType.per_128x128") {
        key = key.with("q_type", "QuantType.per_1x128").ok()?;
    }
    if let Some(topk) = key.size("topk").filter(|_| expert_mask) {
        key = key.with("topk", &(topk - 1).to_string()).ok()?;
    }
    Some(key)
}

/// What rows must share to compete for a call. A MoE's activation is no part of it.
pub(super) fn index_shape(key: &Key) -> Key {
    let shape = key.with_tokens(0);
    if key.family() == Family::Fmoe { shape.with("act_type", "No").unwrap_or(shape) } else { shape }
}

/// The number that follows the first `marker` in a kernel's name.
pub(crate) fn number_after(name: &str, marker: &str) -> Option<usize> {
    let rest = name.split_once(marker)?.1;
    rest[..rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len())].parse().ok()
}

pub(super) fn reason_to_discard(row: &Row, target: &Target, key: &Key, expert_mask: bool) -> Option<&'static str> {
    let opus = |column| row.get(column).filter(|name| name.starts_with("opus_"));
    if opus("kernelName1").is_some() && matches!(key.get("act_type")?, "ActivationType.Gelu" | "ActivationType.No") {
        return Some("its opus stage 1 has only Silu, Swiglu and Situv2");
    }
    let stage2 = opus("kernelName2")?;
    if number_after(&stage2, "_sbm") != row.get("block_m").and_then(|cell| crate::cell::size(&cell).ok()) {
        Some("its opus stage 2 disagrees with block_m")
    } else if target.gfx != "gfx950" {
        Some("its opus stage 2 runs only on gfx950")
    } else {
        expert_mask.then_some("its opus stage 2 takes no expert_mask")
    }
}

/// AITER reports these rows as hits, and then runs its FlyDSL heuristic.
pub(super) fn reason_to_replace(row: &Row) -> Option<&'static str> {
    let starts = |column, prefix| row.get(column).is_some_and(|name| name.starts_with(prefix));
    (starts("kernelName1", "cktile_") && starts("kernelName2", "opus_"))
        .then_some("a cktile stage 1 with an opus stage 2 is replaced by the heuristic's kernels")
}

/// The library that AITER falls back on for a 16-bit GEMM with no row.
pub fn default_libtype(target: &Target, key: &Key) -> Option<&'static str> {
    let (n, k, cu_num) = (key.size("N")?, key.size("K")?, target.cu_num);
    if key.get("bpreshuffle")? == "1" {
        return Some(if target.gfx == "gfx942" { "hipblaslt" } else { "asm" });
    }
    let is_16_bit = matches!(key.get("dtype")?, "torch.bfloat16" | "torch.float16");
    let is_skinny = match key.tokens() {
        1 => n <= 2 * cu_num && k <= 9216,
        2..=4 => n <= cu_num && k <= 9216,
        5..=8 => n <= cu_num && k <= 5120,
        9..=16 => n <= cu_num && k <= 256,
        _ => false,
    };
    Some(match target.gfx.as_str() {
        "gfx90a" | "gfx942" | "gfx950" if is_16_bit && is_skinny && k.is_multiple_of(8) => "skinny",
        "gfx1250" if is_16_bit && key.get("scaleAB")? == "0" => "triton",
        _ => "torch",
    })
}
