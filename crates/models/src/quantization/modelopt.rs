//! NVIDIA's ModelOpt, in `quantization_config` or in `hf_quant_config.json`: one algorithm, or one for each module.

use std::collections::BTreeMap;

use serde_json::Value;
use tilehone_core::{BLOCK, Result};

use super::patterns::{Kind, Matching, Module, Patterns, Rule};
use super::settings::Settings;
use crate::config::whole;
use crate::scheme::{Scheme, Stored};

pub(super) struct ModelOpt {
    /// The format of the modules that `layers` lacks.
    rest: Stored,
    /// The formats of a checkpoint in mixed precision, by module.
    layers: BTreeMap<String, Stored>,
    excluded: Patterns,
}

impl ModelOpt {
    pub fn read(settings: &Settings<'_>) -> Result<Self> {
        let value = settings.value.get("quantization").filter(|inner| inner.is_object()).unwrap_or(settings.value);
        let settings = Settings { value, ..*settings };
        let excluded = settings.exclusions(&["ignore", "exclude_modules"], Matching::SubstringOrWildcards)?;
        if !value["quant_algo"].as_str().is_some_and(|name| name.eq_ignore_ascii_case("MIXED_PRECISION")) {
            return Ok(Self { rest: stored(value), layers: BTreeMap::new(), excluded });
        }
        let layers: BTreeMap<_, _> =
            settings.entries("quantized_layers")?.map(|(path, own)| (path.clone(), stored(own))).collect();
        if layers.is_empty() {
            let problem = "is missing, so the formats of this checkpoint in mixed precision are unknown";
            return Err(settings.error("quantized_layers", problem));
        }
        Ok(Self { rest: Stored::UNQUANTIZED, layers, excluded })
    }

    /// vLLM reads `quant_method` `mxfp8` as ModelOpt's MXFP8.
    pub fn read_mxfp8(settings: &Settings<'_>) -> Result<Self> {
        let lists = ["ignored_layers", "modules_to_not_convert", "ignore", "exclude_modules"];
        let excluded = settings.exclusions(&lists, Matching::SubstringOrWildcards)?;
        Ok(Self { rest: Scheme::Mxfp8.into(), layers: BTreeMap::new(), excluded })
    }

    /// The format that is listed for a module, or for the first module inside it.
    fn listed(&self, spellings: &[String]) -> Option<&Stored> {
        spellings.iter().find_map(|path| {
            let inside = format!("{path}.");
            let first_inside = self.layers.range(inside.clone()..).next().filter(|(name, _)| name.starts_with(&inside));
            self.layers.get(path).or(first_inside.map(|(_, stored)| stored))
        })
    }
}

impl Rule for ModelOpt {
    fn format(&self, module: &Module) -> Result<Stored> {
        if self.excluded.has(module)? {
            return Ok(Stored::UNQUANTIZED);
        }
        if let Some(stored) = self.listed(&module.path) {
            return Ok(stored.clone());
        }
        if module.kind == Kind::Experts {
            return Ok(self.rest.clone());
        }
        // A part that is not listed takes the format of the parts that are.
        let any = module.parts.iter().find_map(|part| self.listed(part)).unwrap_or(&self.rest);
        module.agreed(|part| self.listed(part).unwrap_or(any)).cloned()
    }
}

fn stored(settings: &Value) -> Stored {
    let group = whole(&settings["group_size"]);
    match settings["quant_algo"].as_str().unwrap_or_default().to_ascii_uppercase().as_str() {
        "" => Stored::UNQUANTIZED,
        "FP8" => Scheme::Fp8Tensor.into(),
        "W8A16_FP8" => Stored::weight_only(Scheme::Fp8Tensor),
        "FP8_PER_CHANNEL_PER_TOKEN" => Scheme::Fp8Channel.into(),
        // Despite the "weight only" in the first name, vLLM quantises the activations of both.
        "FP8_PB_WO" | "FP8_BLOCK_SCALES" => Scheme::fp8_blocks(group.unwrap_or(BLOCK), group.unwrap_or(BLOCK)).into(),
        "MXFP8" => Scheme::Mxfp8.into(),
        "NVFP4" | "NVFP4_AWQ" => Scheme::Nvfp4.into(),
        "W4A16_NVFP4" => Stored::weight_only(Scheme::Nvfp4),
        "W4A16_AWQ" | "W4A8_AWQ" => Stored::weight_only(Scheme::Int { bits: 4, group: group.unwrap_or(BLOCK) }),
        "INT8_PB_WO" => Stored::weight_only(Scheme::Int { bits: 8, group: group.unwrap_or(BLOCK) }),
        other => Scheme::other(&format!("ModelOpt's {other}"), 8).into(),
    }
}
