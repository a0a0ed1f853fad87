//! Routing: from a router's logits to each token's experts and their weights.

pub mod reference;

use super::moe::MAX_TOPK;
use super::operator::{MAX_AXIS, check_axis, presence};
use crate::{Dtype, Error, Mem, MemMut, Place, Result};

/// A warp holds a token's scores in registers, and has a lane for each group.
const MAX_CHOICES: usize = 1024;
const MAX_GROUPS: usize = 32;

/// What turns a logit into a score.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Score {
    /// The softmax over all of a token's experts.
    Softmax,
    /// The logistic function.
    Sigmoid,
    /// The square root of softplus.
    SqrtSoftplus,
}

impl Score {
    /// Every function, in the order of their numbers.
    pub const ALL: [Self; 3] = [Self::Softmax, Self::Sigmoid, Self::SqrtSoftplus];

    /// The name in Python.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Softmax => "softmax",
            Self::Sigmoid => "sigmoid",
            Self::SqrtSoftplus => "sqrtsoftplus",
        }
    }
}

/// How tokens choose their experts. Ties go to the lower index, and a NaN comes after every number.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Router {
    /// The logits of a token: one for each expert of all ranks.
    pub experts: usize,
    /// Their type.
    pub dtype: Dtype,
    /// The experts that a token takes.
    pub topk: usize,
    /// What turns a logit into a score.
    pub score: Score,
    /// Whether a bias is added to the scores in order to choose. The weights never include it.
    pub biased: bool,
    /// The equal runs that the experts are cut into. A group ranks by its best expert, or with a bias by its best two.
    pub groups: usize,
    /// The groups that a token may choose from.
    pub topk_groups: usize,
    /// Whether a token's weights are divided by their sum.
    pub renormalize: bool,
    /// What they are then multiplied by.
    pub scale: f32,
    /// Whether calls say which tokens are padding. Those get the id -1 and the weight 0, and so read no expert.
    pub padded: bool,
}

/// The operands of routing, all contiguous and row-major.
#[derive(Debug)]
#[non_exhaustive]
pub struct RouteArgs<'a> {
    /// `[token][experts]`.
    pub logits: Mem<'a>,
    /// `[experts]` f32.
    pub bias: Option<Mem<'a>>,
    /// `[token]` bytes, non-zero for padding.
    pub padding: Option<Mem<'a>>,
    /// `[token][topk]` f32.
    pub topk_weight: MemMut<'a>,
    /// `[token][topk]` i32, the best first.
    pub topk_ids: MemMut<'a>,
}

impl<'a> RouteArgs<'a> {
    /// The operands of a call with no padding.
    pub const fn new(logits: Mem<'a>, bias: Option<Mem<'a>>, topk_weight: MemMut<'a>, topk_ids: MemMut<'a>) -> Self {
        Self { logits, bias, padding: None, topk_weight, topk_ids }
    }
}

impl Router {
    /// The softmax over f32 logits, renormalised.
    pub const fn new(experts: usize, topk: usize) -> Self {
        let (dtype, score, biased, padded) = (Dtype::F32, Score::Softmax, false, false);
        Self { experts, dtype, topk, score, biased, groups: 1, topk_groups: 1, renormalize: true, scale: 1.0, padded }
    }

    /// Bytes of one token's logits.
    pub const fn row_bytes(&self) -> usize {
        self.experts * self.dtype.bytes()
    }

    /// Refuses what no kernel runs.
    pub fn validate(&self) -> Result<()> {
        let Self { experts, topk, groups, topk_groups, scale, .. } = *self;
        let within = |name, value: usize, most: usize| match value {
            1.. if value <= most => Ok(()),
            _ => Err(Error::operand(name, format!("is {value}, but must be from 1 to {most}"))),
        };
        if !(1..=MAX_CHOICES).contains(&experts) {
            return Err(Error::operand("logits", format!("has {experts} columns, but must have 1 to {MAX_CHOICES}")));
        }
        within("groups", groups, MAX_GROUPS)?;
        if !experts.is_multiple_of(groups) {
            return Err(Error::operand("groups", format!("is {groups}, which does not divide {experts} experts")));
        }
        if self.biased && groups == experts && groups > 1 {
            return Err(Error::operand("groups", "leaves each one expert, but with a bias a group ranks by two"));
        }
        within("topk_groups", topk_groups, groups)?;
        within("topk", topk, MAX_TOPK.min(experts / groups * topk_groups))?;
        if scale.is_finite() { Ok(()) } else { Err(Error::operand("scale", format!("is {scale}, but must be finite"))) }
    }

    /// Checks the place and size of the logits of `tokens`, and of the bias and the padding.
    pub fn check_inputs(
        &self,
        tokens: usize,
        logits: Mem<'_>,
        others: [Option<Mem<'_>>; 2],
        place: Place,
    ) -> Result<()> {
        logits.expect("logits", place, tokens * self.row_bytes())?;
        let wanted = [("bias", self.biased, self.experts * 4), ("padding", self.padded, tokens)];
        wanted.into_iter().zip(others).try_for_each(|((name, is_wanted, bytes), given)| match given {
            Some(given) if is_wanted => given.expect(name, place, bytes),
            None if !is_wanted => Ok(()),
            _ => Err(presence(name, given.is_some())),
        })
    }

    /// Checks the sizes, and each operand's place and size.
    pub fn check(&self, tokens: usize, args: &RouteArgs<'_>, place: Place) -> Result<()> {
        self.validate()?;
        check_axis("the number of tokens", tokens, 0, MAX_AXIS)?;
        self.check_inputs(tokens, args.logits, [args.bias, args.padding], place)?;
        args.topk_weight.as_mem().expect("topk_weight", place, tokens * self.topk * 4)?;
        args.topk_ids.as_mem().expect("topk_ids", place, tokens * self.topk * 4)
    }
}
