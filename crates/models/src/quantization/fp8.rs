//! `quant_method` `fp8`, which DeepSeek, GLM, Qwen and MiniMax publish. Each engine reads its list in its own way.

use serde_json::Value;
use tilehone_core::Result;

use super::patterns::{Kind, Matching, Module, Patterns, Rule};
use super::settings::Settings;
use crate::architecture::{Architecture, Family};
use crate::config::{Config, whole};
use crate::deployment::Engine;
use crate::scheme::{Scheme, Stored};

const LISTS: [&str; 2] = ["ignored_layers", "modules_to_not_convert"];

pub(super) struct Fp8 {
    linear: Scheme,
    experts: Scheme,
    excluded: Patterns,
    meant: Patterns,
}

impl Fp8 {
    pub fn read(settings: &Settings<'_>, config: &Config, architecture: &Architecture) -> Result<Self> {
        let linear = match &settings.value["weight_block_size"] {
            Value::Null => Scheme::Fp8Tensor,
            block => match (whole(&block[0]), whole(&block[1])) {
                (Some(rows), Some(columns)) => Scheme::fp8_blocks(rows, columns),
                _ => return Err(settings.error("weight_block_size", "must be a list of two sizes")),
            },
        };
        let own = ["store_dtype", "expert_dtype"].into_iter().find_map(|field| settings.value[field].as_str());
        let named = config.outermost("expert_dtype").and_then(Value::as_str).or(own);
        // vLLM takes DeepSeek-V4's experts for FP4 unless the config says otherwise.
        let is_fp4_by_default = settings.engine == Engine::Vllm
            && config.outermost("model_type").is_some_and(|kind| kind == "deepseek_v4" || kind == "deepseek_v41");
        let is_fp4 = named.map_or(is_fp4_by_default, |name| matches!(name, "fp4" | "mxfp4"));
        let experts = match settings.value["moe_quant_algo"].as_str() {
            Some(algorithm) if is_fp4 && algorithm.eq_ignore_ascii_case("nvfp4") => Scheme::Nvfp4,
            _ if is_fp4 => Scheme::Mxfp4,
            _ => linear.clone(),
        };
        let matching = match settings.engine {
            Engine::Vllm if architecture.family == Family::Glm5Next => Matching::Suffix,
            Engine::Vllm => Matching::Exact,
            Engine::Sglang => Matching::Components,
            Engine::Atom => Matching::Atom,
            Engine::Transformers => Matching::Transformers,
        };
        let (excluded, meant) = (settings.exclusions(&LISTS, matching)?, settings.exclusions(&LISTS, Matching::Loose)?);
        Ok(Self { linear, experts, excluded, meant })
    }
}

impl Rule for Fp8 {
    fn format(&self, module: &Module) -> Result<Stored> {
        Ok(match module.kind {
            Kind::Head => Stored::UNQUANTIZED,
            _ if self.excluded.has(module)? => Stored::UNQUANTIZED,
            Kind::Linear => self.linear.clone().into(),
            Kind::Experts => self.experts.clone().into(),
        })
    }

    fn overlooked_entry(&self, module: &Module) -> Option<&str> {
        self.meant.find(&module.leaves()[0])
    }
}
