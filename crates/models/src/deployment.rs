//! How a model is served, and how each engine spreads it over ranks.

use std::fmt;

use tilehone_core::{ActivationFormat, Error, Result, WeightLayout};

use crate::MAX_SIZE;
use crate::scheme::Scheme;

/// The program that runs the model, which decides how layers are fused and sharded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Engine {
    /// vLLM.
    Vllm,
    /// SGLang.
    Sglang,
    /// AMD's ATOM.
    Atom,
    /// transformers, which keeps every projection apart.
    Transformers,
}

impl Engine {
    /// Whether it is one of the two serving engines that have a plug-in.
    pub(crate) const fn is_server(self) -> bool {
        matches!(self, Self::Vllm | Self::Sglang)
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Vllm => "vLLM",
            Self::Sglang => "SGLang",
            Self::Atom => "ATOM",
            Self::Transformers => "transformers",
        })
    }
}

/// The choices, outside the checkpoint, that change a model's shapes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Deployment {
    /// The tensor-parallel degree, as the engine's own flag counts it.
    pub tp: usize,
    /// The data-parallel degree. Without it, vLLM and ATOM have as many replicas as `ep` needs.
    pub dp: Option<usize>,
    /// The expert-parallel degree.
    pub ep: usize,
    /// Whether shared experts run as routed ones that take every token.
    pub fuse_shared: bool,
    /// Whether each rank holds the whole of the shared experts, even where the engine would shard them by default.
    pub replicate_shared: bool,
    /// The engine.
    pub engine: Engine,
    /// The format, if not the checkpoint's: of experts if they can have it, and of linear layers unless it is 4-bit or MX.
    pub weights: Option<Scheme>,
    /// The most tokens for which a server's plug-in takes 16-bit and batched linear layers: `TILEHONE_BF16_TOKENS`.
    pub half_tokens: usize,
    /// Whether a server's plug-in is asked to take unquantised experts: `TILEHONE_BF16_EXPERTS`.
    pub half_experts: bool,
    /// Whether a checkpoint that is not quantised stands for its copy in FP8 blocks.
    pub assume_fp8: bool,
    /// What the experts quantise tokens to, if not the engine's default.
    pub activations: Option<ActivationFormat>,
    /// The order of linear layers' weights. ATOM always shuffles them.
    pub layout: WeightLayout,
    /// The engine rounds both of an expert's sizes up to a multiple of this.
    pub pad_experts: usize,
    /// Whether to apply the rules to an architecture of no known family.
    pub any_architecture: bool,
}

impl Default for Deployment {
    fn default() -> Self {
        Self {
            tp: 1,
            dp: None,
            ep: 1,
            fuse_shared: false,
            replicate_shared: false,
            engine: Engine::Vllm,
            weights: None,
            half_tokens: 64,
            half_experts: false,
            assume_fp8: false,
            activations: None,
            layout: WeightLayout::Plain,
            pad_experts: 1,
            any_architecture: false,
        }
    }
}

/// The number of ranks that share each part of a decoder layer.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Ranks {
    pub attention: usize,
    /// Dense MLPs, shared experts and the output layer.
    pub mlp: usize,
    /// The width of one routed expert.
    pub expert: usize,
    /// Data-parallel groups, whose tokens all reach the routed experts.
    pub replicas: usize,
    /// Whether vLLM splits tokens between TP ranks around the experts, in which case it shards no shared expert.
    pub sequence_parallel: bool,
}

impl Deployment {
    pub(crate) fn ranks(&self) -> Result<Ranks> {
        let Self { tp, ep, engine, .. } = *self;
        for (flag, value) in [("tp", tp), ("dp", self.dp.unwrap_or(1)), ("ep", ep), ("pad-experts", self.pad_experts)] {
            if !(1..=MAX_SIZE).contains(&value) {
                return Err(Error::Input(format!("--{flag} is {value}, but must be from 1 to {MAX_SIZE}")));
            }
        }
        let is_implied = matches!(engine, Engine::Vllm | Engine::Atom) && ep.is_multiple_of(tp);
        let dp = self.dp.unwrap_or(if is_implied { ep / tp } else { 1 });
        let refuse = |problem: String| Err(Error::Input(problem));
        let whole_experts_or = |ranks| if ep > 1 { 1 } else { ranks };
        let ranks = Ranks { attention: tp, mlp: tp, expert: 1, replicas: dp, sequence_parallel: false };
        match engine {
            Engine::Sglang if !tp.is_multiple_of(dp) => {
                refuse(format!("SGLang's --tp counts every GPU, but --dp {dp} does not divide --tp {tp}"))
            }
            Engine::Sglang if tp > ep && !tp.is_multiple_of(ep) => {
                refuse(format!("--ep {ep} does not divide --tp {tp}"))
            }
            Engine::Sglang => Ok(Ranks { attention: tp / dp, expert: (tp / ep).max(1), ..ranks }),
            Engine::Transformers if dp > 1 => refuse("transformers has no data-parallel layout; leave out --dp".into()),
            Engine::Atom if dp > 1 && tp > 1 => refuse(format!(
                "ATOM shares experts between replicas only with data-parallel attention, which shards no other \
                 layer; give --tp 1 --dp {}",
                tp * dp
            )),
            _ if self.dp.is_some() && ep > 1 && ep != tp * dp => refuse(format!(
                "{engine} spreads experts over all ranks, so with --tp {tp} --dp {dp}, --ep must be 1 or {}",
                tp * dp
            )),
            _ => {
                let sequence_parallel = engine == Engine::Vllm && tp > 1 && dp > 1 && ep > 1;
                Ok(Ranks { expert: whole_experts_or(tp * dp), sequence_parallel, ..ranks })
            }
        }
    }
}
