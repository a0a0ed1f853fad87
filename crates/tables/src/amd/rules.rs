//! AITER's arithmetic: the keys that it tries, and the rows that it will not run.

use std::fmt;
use std::str::FromStr;

use tilehone_core::Target;

use super::row::Row;
use crate::{Family, Key};

/// MoE token counts from here up to [`TOP_TIER`] share one row.
const MIDDLE_TIER: usize = 32768;
const TOP_TIER: usize = 131_072;

/// How AITER's lookup ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Step {
    /// A row has the query's token count.
    Exact,
    /// GEMM: M rounded up to a multiple of 16, 32, 64 or 128.
    Fine,
    /// GEMM: M rounded up to a power of two, or 8192 for a large M and N.
    Coarse,
    /// MoE: the token count as [`padded_tokens`] gives it.
    Padded,
    /// MoE: the row for 32768 tokens, in the absence of one for 131072.
    Tier,
    /// MoE: a row was found, but its kernels cannot serve the call.
    Discarded,
    /// No row: a default kernel runs.
    Miss,
}

impl Step {
    /// The name in outputs.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Exact => "exact",
            Self::Fine => "fine",
            Self::Coarse => "coarse",
            Self::Padded => "padded",
            Self::Tier => "tier",
            Self::Discarded => "discarded",
            Self::Miss => "miss",
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A version of AITER's lookup.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rules {
    /// The rules of commit e404860.
    #[default]
    E404860,
    /// The rules of later versions. These pad an M under 16 to a power of two, take `topk` as it is under expert
    /// parallelism, prefer a row with the call's own activation, and key batched MX rows on `w_scale_block`.
    Later,
}

impl Rules {
    /// The other version.
    #[must_use]
    pub const fn other(self) -> Self {
        match self {
            Self::E404860 => Self::Later,
            Self::Later => Self::E404860,
        }
    }

    /// Whether a call with an `expert_mask` is taken to end in a column that is always masked, which the key omits.
    pub const fn expects_masked_column(self) -> bool {
        matches!(self, Self::E404860)
    }

    /// The key that AITER forms from a call, but for its token count. There is none if no expert is left.
    pub fn key_sought(self, key: &Key, expert_mask: bool) -> Option<Key> {
        let mut key = key.clone();
        if key.get("q_type") == Some("QuantType.per_128x128") {
            key = key.with("q_type", "QuantType.per_1x128").ok()?;
        }
        if let Some(topk) = key.size("topk").filter(|_| expert_mask && self.expects_masked_column()) {
            key = key.with("topk", &(topk - 1).to_string()).ok()?;
        }
        Some(key)
    }

    /// The token counts to try, in order. The first that has a row wins.
    pub(super) fn tries(self, key: &Key) -> Vec<(Step, usize)> {
        use Family::{
            A4w4, A8w8, A8w8Preshuffled, Bf16, Blockscale, BlockscalePreshuffled, Fhmoe, Fmoe, MxscaleBatched,
        };

        let m = key.tokens();
        match key.family() {
            Blockscale | BlockscalePreshuffled | A8w8 | A8w8Preshuffled | A4w4 | Bf16 | MxscaleBatched => {
                let grain = match m {
                    ..16 if self == Self::Later => m.next_power_of_two(),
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
}

impl fmt::Display for Rules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::E404860 => "e404860",
            Self::Later => "later",
        })
    }
}

impl FromStr for Rules {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_named = |rules: &Self| rules.to_string().eq_ignore_ascii_case(text);
        [Self::E404860, Self::Later].into_iter().find(is_named).ok_or("the rules are `e404860` or `later`")
    }
}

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

/// Every token count at which the answer can change, given those that have rows.
pub(super) fn turning_points(tuned: impl Iterator<Item = usize>) -> Vec<usize> {
    let mut points = vec![257, 1025, 4097, 8193, MIDDLE_TIER, TOP_TIER];
    for m in tuned {
        points.extend([m, m + 1, m / 2 + 1]);
        points.extend([15, 31, 63, 127].map(|padding| m.saturating_sub(padding)));
    }
    points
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
