//! A shape, the token counts that it must be tuned for, and the rows that would serve them.

use std::ops::RangeInclusive;

use tilehone_tables::amd::{self, Rules};
use tilehone_tables::{Family, Key};

use super::report::Gap;

/// The most tokens in a batch, where nothing else gives that number.
pub const DEFAULT_MAX_TOKENS: usize = 32768;

/// The key with M at each power of two, up to the first that reaches `most`.
pub fn powers_of_two(key: &Key, most: usize) -> impl Iterator<Item = Key> + use<> {
    let key = key.clone();
    (0..=most.next_power_of_two().ilog2()).map(move |power| key.with_tokens(1 << power))
}

pub(super) struct Demand {
    pub name: String,
    pub key: Key,
    pub tokens: Tokens,
    pub need: Need,
    pub routing: Routing,
}

/// What follows from a shape's gaps, beside their being reported.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Need {
    Optional,
    /// The shapes that would close them are listed.
    Listed,
    /// They fail the check too.
    Required,
}

pub(super) enum Tokens {
    /// Every count in a range, which rows at the powers of two up to `top_row` cover.
    Every { range: RangeInclusive<usize>, top_row: usize },
    /// In rising order.
    Listed(Vec<usize>),
}

/// How an engine calls AITER's MoE. This decides the `topk` that AITER looks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Routing {
    /// With no `expert_mask`.
    Local,
    /// With an `expert_mask`, and the key's columns of `topk_ids`.
    Masked,
    /// With an `expert_mask`, and one more column, which is always masked.
    MaskedWithColumn,
    /// With an `expert_mask`, and that further column if the engine's version of AITER expects one.
    MaskedAsExpected,
}

impl Demand {
    pub fn new(name: impl Into<String>, key: Key, tokens: Tokens) -> Self {
        Self { name: name.into(), key, tokens, need: Need::Required, routing: Routing::Local }
    }

    /// One demand for each shape among `keys`.
    pub fn of_keys(mut keys: Vec<Key>, max_tokens: Option<usize>) -> Vec<Self> {
        keys.sort();
        keys.dedup();
        let demand = |keys: &[Key]| {
            let first = &keys[0];
            let most = max_tokens.or((first.tokens() == 0).then_some(DEFAULT_MAX_TOKENS));
            let tokens = match most.filter(|_| first.family().token_column().is_some()) {
                Some(most) => Tokens::Every { range: 1..=most, top_row: most.next_power_of_two() },
                None => Tokens::Listed(keys.iter().map(Key::tokens).collect()),
            };
            Self::new(first.family().short_name(), first.clone(), tokens)
        };
        keys.chunk_by(|a, b| a.with_tokens(b.tokens()) == *b).map(demand).collect()
    }

    /// The call that AITER receives: its key, and whether it has an `expert_mask`.
    pub fn call(&self, rules: Rules) -> (Key, bool) {
        let has_column = self.routing == Routing::MaskedWithColumn
            || (self.routing == Routing::MaskedAsExpected && rules.expects_masked_column());
        let topk = self.key.size("topk").filter(|_| has_column);
        let widened = topk.and_then(|topk| self.key.with("topk", &(topk + 1).to_string()).ok());
        (widened.unwrap_or_else(|| self.key.clone()), self.routing != Routing::Local)
    }

    /// The key that rows must have: under these rules of AITER's, or else under tilehone's.
    pub fn key_sought(&self, rules: Option<Rules>) -> Key {
        let sought = |rules: Rules| {
            let (key, expert_mask) = self.call(rules);
            rules.key_sought(&key, expert_mask)
        };
        rules.and_then(sought).unwrap_or_else(|| self.key.clone())
    }

    /// The keys whose rows would close `gaps`.
    pub fn keys_that_close(&self, gaps: &[Gap], rules: Option<Rules>) -> Vec<Key> {
        let is_missed = |from: usize, to: usize| {
            gaps.get(gaps.partition_point(|gap| gap.to < from)).is_some_and(|gap| gap.from <= to)
        };
        let key = self.key_sought(rules);
        // AITER never looks for a MoE's own token count, only for its padded one.
        let is_padded = rules.is_some() && matches!(key.family(), Family::Fmoe | Family::Fhmoe);
        let reachable = |tokens| key.with_tokens(if is_padded { amd::padded_tokens(tokens) } else { tokens });
        match &self.tokens {
            Tokens::Listed(counts) => counts.iter().copied().filter(|&m| is_missed(m, m)).map(reachable).collect(),
            Tokens::Every { range, top_row } => powers_of_two(&key, *top_row)
                .map(|key| key.tokens())
                .filter(|&m| is_missed(m / 2 + 1, if m == *top_row { *range.end() } else { m }))
                .map(reachable)
                .collect(),
        }
    }
}
