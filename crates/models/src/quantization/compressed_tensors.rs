//! compressed-tensors: groups of settings, each with its `targets`, less the modules in `ignore`.

use serde_json::Value;
use tilehone_core::{MX_GROUP, Result};

use super::patterns::{Kind, Matching, Module, Patterns, Rule};
use super::settings::Settings;
use crate::config::whole;
use crate::scheme::{Scheme, Stored};

pub(super) struct CompressedTensors {
    /// Each group's targets that are paths, in the config's order.
    groups: Vec<(Patterns, Stored)>,
    /// The format of the group that targets the class `Linear`, which includes experts.
    linear: Option<Stored>,
    /// The format of the group that targets vLLM's class of experts.
    experts: Option<Stored>,
    ignored: Patterns,
}

impl CompressedTensors {
    pub fn read(settings: &Settings<'_>) -> Result<Self> {
        let ignored = settings.exclusions(&["ignore"], Matching::ExactOrRegex)?;
        let mut rule = Self { groups: Vec::new(), linear: None, experts: None, ignored };
        for (name, group) in settings.entries("config_groups")? {
            let field = format!("config_groups.{name}.targets");
            // A group without `targets` has the tool's default.
            let mut targets = settings.texts(&field, &group["targets"])?;
            targets.extend(group["targets"].is_null().then_some("Linear"));
            // The other orders, `weight` and `static`, are the calibration's, and leave the columns where they were.
            let order = &group["weights"]["actorder"];
            let reordered_by = (order == "group" || order == "dynamic" || order == true).then_some("actorder");
            let stored =
                Stored { reordered_by, ..Stored::new(scheme(&group["weights"]), group["input_activations"].is_null()) };
            if targets.iter().any(|target| target.eq_ignore_ascii_case("Linear")) {
                rule.linear = Some(stored.clone());
            }
            if targets.iter().any(|target| matches!(*target, "RoutedExperts" | "FusedMoE")) {
                rule.experts = Some(stored.clone());
            }
            rule.groups.push((settings.patterns(&field, &targets, Matching::ExactOrRegex)?, stored));
        }
        Ok(rule)
    }

    /// The format of the first group that targets a path.
    fn targeted(&self, path: &[String]) -> Option<&Stored> {
        self.groups.iter().find(|(targets, _)| targets.matches(path)).map(|(_, stored)| stored)
    }
}

impl Rule for CompressedTensors {
    fn format(&self, module: &Module) -> Result<Stored> {
        let stored = match module.kind {
            Kind::Experts => module.agreed(|part| {
                let stored = self.targeted(part).or(self.experts.as_ref()).or(self.linear.as_ref());
                stored.filter(|_| !self.ignored.matches(part))
            })?,
            _ if self.ignored.has_linear(module)? => None,
            Kind::Head => self.targeted(&module.path),
            Kind::Linear => match self.targeted(&module.path) {
                Some(stored) => Some(stored),
                None => module.agreed(|part| self.targeted(part).or(self.linear.as_ref()))?,
            },
        };
        Ok(stored.cloned().unwrap_or(Stored::UNQUANTIZED))
    }
}

fn scheme(weights: &Value) -> Scheme {
    if weights.is_null() {
        return Scheme::Unquantized;
    }
    let bits = whole(&weights["num_bits"]).unwrap_or(8);
    let group = whole(&weights["group_size"]).unwrap_or(0);
    if !weights["type"].as_str().is_some_and(|kind| kind.eq_ignore_ascii_case("float")) {
        return Scheme::Int { bits, group };
    }
    let block = &weights["block_structure"];
    let sides: Vec<usize> = match block.as_str() {
        Some(text) => text.split('x').filter_map(|side| side.parse().ok()).collect(),
        None => block.as_array().into_iter().flatten().filter_map(whole).collect(),
    };
    match (bits, group, &sides[..]) {
        (4, MX_GROUP, _) => Scheme::Mxfp4,
        (4, 16, _) => Scheme::Nvfp4,
        (8, _, &[rows, columns]) => Scheme::fp8_blocks(rows, columns),
        (8, 0, _) if weights["strategy"] == "channel" => Scheme::Fp8Channel,
        (8, 0, _) => Scheme::Fp8Tensor,
        (8, group, _) => Scheme::fp8_blocks(1, group),
        _ => Scheme::other(&format!("FP{bits}"), bits),
    }
}
