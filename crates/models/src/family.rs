//! Whether the rules apply to a model.
//!
//! Sizes come from fields alone. But no field says that an MLP is gated, so the fields of a model of another design
//! can give plausible, wrong shapes. The architecture's name guards against that.

use serde_json::Value;
use tilehone_core::{Error, Result};

use crate::Config;

/// Families whose members have gated MLPs and name their fields alike.
const FAMILIES: [&str; 13] = [
    "deepseek",
    "gemma",
    "glm",
    "gptoss",
    "granite",
    "kimi",
    "llama",
    "minimax",
    "ministral",
    "mistral",
    "mixtral",
    "qwen",
    "smollm",
];

/// Fields that announce layers for which there is no rule.
const FOREIGN_FIELDS: [(&str, &str); 6] = [
    ("mamba_d_state", "state-space layers"),
    ("ssm_state_size", "state-space layers"),
    ("linear_attn_config", "delta attention layers"),
    ("attn_type_list", "lightning attention layers"),
    ("intermediate_size_mlp", "interleaved dense layers"),
    ("hidden_size_per_layer_input", "per-layer embeddings"),
];

/// The field that names the architecture, and its value.
fn declared(config: &Config) -> (&'static str, &str) {
    match config.anywhere("architectures").and_then(|list| list.get(0).unwrap_or(list).as_str()) {
        Some(name) => ("architectures", name),
        None => ("model_type", config.anywhere("model_type").and_then(Value::as_str).unwrap_or_default()),
    }
}

/// Whether the architecture's name holds `stem`, case and punctuation aside.
pub(crate) fn is(config: &Config, stem: &str) -> bool {
    declared(config).1.to_ascii_lowercase().replace(['_', '-'], "").contains(stem)
}

pub(crate) fn check(config: &Config) -> Result<()> {
    const HELP: &str = "--from-log takes the shapes of any model from a server's log; \
                        --any-architecture applies the rules for gated decoders regardless";
    if let Some((field, layers)) = FOREIGN_FIELDS.iter().find(|(field, _)| config.has(field)) {
        return Err(config.error(field, format_args!("announces {layers}, whose shapes are unknown\nhelp: {HELP}")));
    }
    if FAMILIES.iter().any(|stem| is(config, stem)) {
        return Ok(());
    }
    let model_type = config.anywhere("model_type").and_then(Value::as_str);
    let found = match (declared(config), model_type) {
        ((_, ""), _) => "`architectures` and `model_type` are missing".into(),
        (("architectures", name), Some(kind)) => format!("`architectures` is {name:?} (`model_type` {kind:?})"),
        ((field, name), _) => format!("`{field}` is {name:?}"),
    };
    Err(Error::Input(format!("unknown architecture: {found}; the families are {}\nhelp: {HELP}", FAMILIES.join(", "))))
}
