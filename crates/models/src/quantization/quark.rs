//! AMD's Quark: a global scheme, others for the modules in `layer_quant_config`, and none for those in `exclude`.

use serde_json::Value;
use tilehone_core::{MX_GROUP, Result};

use super::patterns::{Kind, Matching, Module, Patterns, Rule, wildcards};
use super::settings::Settings;
use crate::config::whole;
use crate::scheme::{Scheme, Stored};

pub(super) struct Quark {
    global: Stored,
    /// In the config's order, since the first that matches wins.
    layers: Vec<(Target, Stored)>,
    excluded: Patterns,
    meant: Patterns,
}

enum Target {
    /// A module's path, which also stands for the modules that hold it.
    Path(String),
    Wildcards(glob::Pattern),
}

impl Quark {
    pub fn read(settings: &Settings<'_>) -> Result<Self> {
        let layer = |(name, own): (&String, &Value)| {
            let target =
                if name.contains('*') { Target::Wildcards(wildcards(name)) } else { Target::Path(name.clone()) };
            (target, stored(own))
        };
        Ok(Self {
            global: stored(&settings.value["global_quant_config"]),
            layers: settings.entries("layer_quant_config")?.map(layer).collect(),
            excluded: settings.exclusions(&["exclude"], Matching::ExactOrRegex)?,
            meant: settings.exclusions(&["exclude"], Matching::Loose)?,
        })
    }

    fn own_format(&self, spellings: &[String]) -> Option<&Stored> {
        let matches = |target: &Target| {
            spellings.iter().any(|path| match target {
                Target::Path(name) => name.contains(path),
                Target::Wildcards(pattern) => pattern.matches(path),
            })
        };
        self.layers.iter().find(|(target, _)| matches(target)).map(|(_, stored)| stored)
    }
}

impl Rule for Quark {
    fn format(&self, module: &Module) -> Result<Stored> {
        if module.kind == Kind::Head || self.excluded.has(module)? {
            return Ok(Stored::UNQUANTIZED);
        }
        if module.kind == Kind::Experts {
            return Ok(self.own_format(&module.path).unwrap_or(&self.global).clone());
        }
        module.agreed(|part| self.own_format(part).unwrap_or(&self.global)).cloned()
    }

    fn overlooked_entry(&self, module: &Module) -> Option<&str> {
        self.meant.find(&module.leaves()[0])
    }
}

fn stored(settings: &Value) -> Stored {
    Stored::new(scheme(&settings["weight"]), settings["input_tensors"].is_null())
}

fn scheme(weight: &Value) -> Scheme {
    // A list holds the stages of a quantisation in two steps. NVFP4's second stage quantises the first one's scales.
    if let Value::Array(stages) = weight {
        return match stages.first().map(scheme) {
            Some(Scheme::Nvfp4) => Scheme::Nvfp4,
            _ => Scheme::other("a Quark format of several stages", 4),
        };
    }
    let group = whole(&weight["group_size"]).unwrap_or(0);
    let block = whole(&weight["block_size"][0]).zip(whole(&weight["block_size"][1]));
    match (weight["dtype"].as_str(), group, block) {
        (None | Some("bfloat16" | "float16"), ..) => Scheme::Unquantized,
        (Some("fp4"), MX_GROUP, _) | (Some("fp4"), _, Some((_, MX_GROUP))) => Scheme::Mxfp4,
        (Some("fp4"), 16, _) => Scheme::Nvfp4,
        (Some("fp8_e4m3"), _, Some((rows, columns))) => Scheme::fp8_blocks(rows, columns),
        (Some("fp8_e4m3"), 0, _) if weight["qscheme"] == "per_channel" => Scheme::Fp8Channel,
        (Some("fp8_e4m3"), 0, _) => Scheme::Fp8Tensor,
        (Some("fp8_e4m3"), ..) => Scheme::fp8_blocks(1, group),
        (Some("int8"), ..) => Scheme::Int { bits: 8, group },
        (Some("int4" | "uint4"), ..) => Scheme::Int { bits: 4, group },
        (Some(dtype), ..) => Scheme::other(&format!("Quark's {dtype}"), if dtype.starts_with("fp6") { 6 } else { 8 }),
    }
}
