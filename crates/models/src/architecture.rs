//! Whether the rules apply to a model, and what its family calls its modules.
//!
//! Sizes come from a config's fields. But no field says that an MLP is gated, or what a module's path is, so those
//! facts go by the architecture's name.

use serde_json::Value;
use tilehone_core::{Error, Result};

use crate::config::Config;

/// The architectures whose layers a test compares with those of vLLM's own model, each with its `model_type`.
const CHECKED: [(&str, &str); 23] = [
    ("DeepseekV3ForCausalLM", "deepseek_v3"),
    ("DeepseekV32ForCausalLM", "deepseek_v32"),
    ("DeepseekV4ForCausalLM", "deepseek_v4"),
    ("DeepseekV41ForCausalLM", "deepseek_v41"),
    ("Gemma4ForConditionalGeneration", "gemma4"),
    ("Glm5NextForConditionalGeneration", "glm5_next"),
    ("GlmMoeDsaForCausalLM", "glm_moe_dsa"),
    ("GptOssForCausalLM", "gpt_oss"),
    ("GraniteMoeForCausalLM", "granitemoe"),
    ("KimiK25ForConditionalGeneration", "kimi_k25"),
    ("KimiK3ForConditionalGeneration", "kimi_k3"),
    ("Llama4ForConditionalGeneration", "llama4"),
    ("LlamaForCausalLM", "llama"),
    ("MiMoV2FlashForCausalLM", "mimo_v2_flash"),
    ("MiniMaxM2ForCausalLM", "minimax_m2"),
    ("MixtralForCausalLM", "mixtral"),
    ("MuseGlimmerForConditionalGeneration", "muse_glimmer"),
    ("NemotronHForCausalLM", "nemotron_h"),
    ("Qwen3ForCausalLM", "qwen3"),
    ("Qwen3MoeForCausalLM", "qwen3_moe"),
    ("Qwen3_5ForConditionalGeneration", "qwen3_5"),
    ("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text"),
    ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe"),
];

/// The architectures whose layers a test compares with those of vLLM's own model.
pub fn checked_architectures() -> impl Iterator<Item = &'static str> {
    CHECKED.iter().map(|(name, _)| *name)
}

/// Architectures that are built alike and name their modules alike.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Family {
    /// Llama's and DeepSeek-V3's names, which most models follow.
    Common,
    DeepseekV4,
    DeepseekV41,
    Gemma4,
    Glm5Next,
    GptOss,
    Granite,
    KimiK3,
    Llama4,
    /// Mixtral and MiniMax.
    Mixtral,
    MuseGlimmer,
    NemotronH,
    Qwen,
    Qwen3Next,
    Step,
}

/// Stems of architectures' names. The first that a name holds gives its family.
const STEMS: [(&str, Family); 24] = [
    ("deepseekv41", Family::DeepseekV41),
    ("deepseekv4", Family::DeepseekV4),
    ("gemma4", Family::Gemma4),
    ("glm5next", Family::Glm5Next),
    ("kimik3", Family::KimiK3),
    ("llama4", Family::Llama4),
    ("qwen3next", Family::Qwen3Next),
    ("deepseek", Family::Common),
    ("gemma", Family::Common),
    ("glm", Family::Common),
    ("gptoss", Family::GptOss),
    ("granite", Family::Granite),
    ("kimi", Family::Common),
    ("llama", Family::Common),
    ("mimov2", Family::Common),
    ("minimax", Family::Mixtral),
    ("ministral", Family::Common),
    ("mistral", Family::Common),
    ("mixtral", Family::Mixtral),
    ("museglimmer", Family::MuseGlimmer),
    ("nemotronh", Family::NemotronH),
    ("qwen", Family::Qwen),
    ("smollm", Family::Common),
    ("step3p", Family::Step),
];

/// What a user can do about a model that the rules do not fit.
pub(crate) const HELP: &str = "help: --from-log takes the shapes of any model from a server's log; \
                               --any-architecture applies the rules for gated decoders regardless";

type Renames = &'static [(&'static str, &'static str)];

/// Applied to a layer's name in outputs, these give its module's path in most checkpoints.
const COMMON_PATHS: Renames = &[
    ("attn.", "self_attn."),
    ("indexer.", "self_attn.indexer."),
    ("shared.gate$", "mlp.shared_expert_gate"),
    ("shared.", "mlp.shared_experts."),
    ("experts", "mlp.experts"),
    ("router", "mlp.gate"),
];
const NUMBERED_EXPERTS: Renames = &[(".0.gate_proj", ".0.w1"), (".0.up_proj", ".0.w3"), (".0.down_proj", ".0.w2")];

/// A model's architecture, as its config declares it.
pub(crate) struct Architecture {
    pub name: String,
    pub family: Family,
    /// Whether a test compares its layers with an engine's.
    pub is_checked: bool,
    is_multimodal: bool,
}

impl Architecture {
    /// # Errors
    /// If the name is of no known family, unless `any_architecture` is set.
    pub fn read(config: &Config, any_architecture: bool) -> Result<Self> {
        let listed = config.outermost("architectures").and_then(|list| list.get(0).unwrap_or(list).as_str());
        let model_type = config.outermost("model_type").and_then(Value::as_str);
        let name = listed.or(model_type).unwrap_or_default();
        let letters = name.to_ascii_lowercase().replace(['_', '-'], "");
        let family = STEMS.iter().find(|(stem, _)| letters.contains(stem)).map(|&(_, family)| family);
        let Some(family) = family.or(any_architecture.then_some(Family::Common)) else {
            let found = match (listed, model_type) {
                (Some(name), Some(kind)) => format!("`architectures` is {name:?} (`model_type` {kind:?})"),
                (Some(name), None) => format!("`architectures` is {name:?}"),
                (None, Some(kind)) => format!("`model_type` is {kind:?}"),
                (None, None) => "`architectures` and `model_type` are missing".into(),
            };
            let is_general = |stem: &&str| !STEMS.iter().any(|(other, _)| other != stem && stem.contains(other));
            let stems: Vec<&str> = STEMS.iter().map(|(stem, _)| *stem).filter(is_general).collect();
            let stems = stems.join(", ");
            return Err(Error::Input(format!("unknown architecture: {found}; the families are {stems}\n{HELP}")));
        };
        Ok(Self {
            name: name.to_owned(),
            family,
            is_checked: CHECKED.iter().any(|&(class, kind)| name == class || name == kind),
            is_multimodal: config.outer.is_some(),
        })
    }

    pub fn is(&self, stem: &str) -> bool {
        self.name.to_ascii_lowercase().contains(stem)
    }

    /// The paths under which checkpoints, tools and engines know the layer `name` of a decoder layer.
    pub fn paths(&self, layer: usize, name: &str) -> Vec<String> {
        let modules = self.modules(name);
        let roots = self.roots();
        roots
            .iter()
            .flat_map(|root| modules.iter().map(move |module| format!("{root}layers.{layer}.{module}")))
            .collect()
    }

    /// The paths of the output layer.
    pub fn head_paths(&self) -> Vec<String> {
        let wrapped = self.is_multimodal.then_some("language_model.lm_head");
        ["lm_head"].into_iter().chain(wrapped).map(String::from).collect()
    }

    /// What comes before `layers.N.` in a path.
    pub fn roots(&self) -> Vec<&'static str> {
        let mut roots = vec!["model."];
        match self.family {
            Family::DeepseekV4 | Family::DeepseekV41 => roots.push(""),
            Family::NemotronH => roots.push("backbone."),
            _ => {}
        }
        if self.is_multimodal {
            roots.extend(["model.language_model.", "language_model.model."]);
        }
        roots
    }

    /// The module's path inside a decoder layer, and a second spelling where checkpoints and engines differ.
    fn modules(&self, name: &str) -> Vec<String> {
        let mut path = common_path(name);
        let (own, second): (Renames, Renames) = match self.family {
            Family::Common => (&[], &[]),
            Family::DeepseekV4 | Family::DeepseekV41 => (
                &[
                    ("self_attn.", "attn."),
                    ("q_a_proj", "wq_a"),
                    ("q_b_proj", "wq_b"),
                    ("kv_proj", "wkv"),
                    ("o_b_proj", "wo_b"),
                    ("mlp.", "ffn."),
                    (".gate_proj", ".w1"),
                    (".up_proj", ".w3"),
                    (".0.down_proj", ".0.w2"),
                ],
                &[(".down_proj", ".w2")],
            ),
            Family::Gemma4 => {
                (&[("mlp.experts", "experts"), ("mlp.gate$", "router.proj")], &[("experts", "moe.experts")])
            }
            Family::Glm5Next => (&[("linear_attn.", "self_attn.")], &[]),
            Family::GptOss => (&[("mlp.gate$", "mlp.router")], &[("self_attn.", "attn.")]),
            Family::Granite => (
                &[("mlp.gate$", "block_sparse_moe.router.layer"), ("mlp.experts", "block_sparse_moe.experts")],
                &[("experts.down_proj", "output_linear")],
            ),
            Family::KimiK3 => (
                &[
                    ("linear_attn.", "self_attn."),
                    ("mlp.gate$", "block_sparse_moe.gate"),
                    ("mlp.experts", "block_sparse_moe.experts"),
                    ("mlp.shared_", "block_sparse_moe.shared_"),
                    ("latent.", "block_sparse_moe.routed_expert_"),
                ],
                &[],
            ),
            Family::Llama4 => {
                (&[("mlp.gate$", "mlp.router"), ("mlp.", "feed_forward."), ("shared_experts", "shared_expert")], &[])
            }
            Family::Mixtral => {
                (&[("mlp.gate$", "block_sparse_moe.gate"), ("mlp.experts", "block_sparse_moe.experts")], &[])
            }
            Family::MuseGlimmer => (&[], &[("output_gate_proj", "gate_proj")]),
            Family::NemotronH => (
                &[
                    ("latent.down_proj", "mixer.fc1_latent_proj"),
                    ("latent.up_proj", "mixer.fc2_latent_proj"),
                    ("self_attn.", "mixer."),
                    ("mlp.", "mixer."),
                    ("mamba.", "mixer."),
                ],
                &[],
            ),
            Family::Qwen | Family::Qwen3Next => (&[("shared_experts", "shared_expert")], &[]),
            Family::Step => (
                &[("mlp.gate$", "moe.gate"), ("mlp.experts", "moe.experts"), ("mlp.shared_experts", "share_expert")],
                &[("moe.experts.down_proj", "moe.down_proj")],
            ),
        };
        path = renamed(&path, own);
        if matches!(self.family, Family::KimiK3 | Family::Mixtral) {
            path = renamed(&path, NUMBERED_EXPERTS);
        }
        let mut spellings = vec![renamed(&path, second), path];
        spellings.dedup();
        spellings
    }
}

fn common_path(name: &str) -> String {
    let ended = format!("{name}$");
    let found = COMMON_PATHS.iter().find_map(|(from, to)| Some(format!("{to}{}", ended.strip_prefix(from)?)));
    found.unwrap_or(ended).replace('$', "")
}

/// Applies each replacement in turn. A `$` stands for the path's end.
fn renamed(path: &str, renames: Renames) -> String {
    renames.iter().fold(path.to_owned(), |path, (from, to)| format!("{path}$").replace(from, to).replace('$', ""))
}
