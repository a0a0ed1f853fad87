//! One lookup in a log, and the helpers that read its fields.

use crate::MAX_SIZE;

pub(super) const MOE_COLUMNS: [&str; 12] = [
    "token",
    "model_dim",
    "inter_dim",
    "expert",
    "topk",
    "act_type",
    "dtype",
    "q_dtype_a",
    "q_dtype_w",
    "q_type",
    "use_g1u1",
    "doweight_stage1",
];
pub(super) const PLAIN: &str = "a8w8_blockscale_tuned_gemm";
pub(super) const PRESHUFFLED: &str = "a8w8_blockscale_bpreshuffle_tuned_gemm";
pub(super) const MOE: &str = "tuned_fmoe";

/// One lookup in a log.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sighting {
    /// The base name of the table family that was searched.
    pub family: &'static str,
    /// The columns of that family's shape list that the line gives, in order, and their cells. An engine's own line
    /// gives no token count and, for a MoE, only `inter_dim` and `expert`.
    pub key: Vec<(&'static str, String)>,
    /// Whether a tuned row served it.
    pub tuned: bool,
    /// The table's file name, if `family` is a guess because that name holds no family's.
    pub unfamiliar_table: Option<String>,
}

/// What a message that begins as a lookup does turns out to be.
pub(super) enum Reading {
    Lookup(Sighting),
    /// A lookup that no family here holds, with the reason.
    Foreign(String),
    /// A message about something else.
    Unrelated,
}

impl Reading {
    pub fn of(family: &'static str, key: Vec<(&'static str, String)>, tuned: bool) -> Self {
        Self::Lookup(Sighting { family, key, tuned, unfamiliar_table: None })
    }
}

/// The name or number that follows `label`, quoted or not.
pub(super) fn after<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    let rest = text.split_once(label)?.1.trim_start_matches([' ', '\'']);
    rest.split(|c: char| !(c.is_ascii_alphanumeric() || "._".contains(c))).next().filter(|word| !word.is_empty())
}

pub(super) fn size(text: &str) -> Option<String> {
    text.trim().parse::<usize>().ok().filter(|&size| size <= MAX_SIZE).map(|size| size.to_string())
}
