//! AWQ and GPTQ, which store integers and leave activations in 16 bits.

use serde_json::Value;
use tilehone_core::Result;

use super::patterns::{Kind, Matching, Module, Patterns, Rule};
use super::settings::Settings;
use crate::config::whole;
use crate::scheme::{Scheme, Stored};

/// The bits and group size that `settings` gives, or else those of `base`.
fn sizes(settings: &Value, base: (usize, usize)) -> (usize, usize) {
    let field = |names: [&str; 2]| names.into_iter().find_map(|name| settings.get(name));
    // A group size of -1, which is no whole number, means one scale for a whole row.
    let group = field(["q_group_size", "group_size"]).map(|size| whole(size).unwrap_or(0));
    (field(["w_bit", "bits"]).and_then(whole).unwrap_or(base.0), group.unwrap_or(base.1))
}

fn integers((bits, group): (usize, usize)) -> Stored {
    Stored::weight_only(Scheme::Int { bits, group })
}

/// Both tools' defaults.
const USUAL_SIZES: (usize, usize) = (4, 128);

pub(super) struct Awq {
    stored: Stored,
    quantizes_head: bool,
    excluded: Patterns,
}

impl Awq {
    pub fn read(settings: &Settings<'_>) -> Result<Self> {
        Ok(Self {
            stored: integers(sizes(settings.value, USUAL_SIZES)),
            quantizes_head: settings.value["lm_head"] == true,
            excluded: settings.exclusions(&["modules_to_not_convert"], Matching::Substring)?,
        })
    }
}

impl Rule for Awq {
    fn format(&self, module: &Module) -> Result<Stored> {
        let is_excluded = match module.kind {
            Kind::Head if !self.quantizes_head => true,
            Kind::Experts => self.excluded.matches(&module.path),
            _ => self.excluded.has_linear(module)?,
        };
        Ok(if is_excluded { Stored::UNQUANTIZED } else { self.stored.clone() })
    }
}

pub(super) struct Gptq {
    stored: Stored,
    quantizes_head: bool,
    /// `modules_in_block_to_quantize`. If it is empty, every module is quantised.
    included: Patterns,
    /// Whether that list says anything about experts.
    lists_experts: bool,
    /// `dynamic`: regular expressions with their formats, of which the first to match wins.
    overrides: Vec<(Patterns, Stored)>,
}

impl Gptq {
    pub fn read(settings: &Settings<'_>) -> Result<Self> {
        const INCLUDED: &str = "modules_in_block_to_quantize";
        let base = sizes(settings.value, USUAL_SIZES);
        let with_settings = |own: &Value| {
            let (bits, group) = sizes(own, base);
            // With one group a row, the order of its columns changes nothing.
            let is_reordered = *own.get("desc_act").unwrap_or(&settings.value["desc_act"]) == true && group > 0;
            Stored { reordered_by: is_reordered.then_some("desc_act"), ..integers((bits, group)) }
        };
        let mut overrides = Vec::new();
        for (pattern, own) in settings.entries("dynamic")? {
            let (regex, stored) = match pattern.strip_prefix("-:") {
                Some(regex) => (regex, Stored::UNQUANTIZED),
                None => (pattern.strip_prefix("+:").unwrap_or(pattern), with_settings(own)),
            };
            overrides.push((settings.patterns("dynamic", &[&format!("re:{regex}")], Matching::ExactOrRegex)?, stored));
        }
        let included = settings.texts(INCLUDED, &settings.value[INCLUDED])?;
        Ok(Self {
            stored: with_settings(settings.value),
            quantizes_head: settings.value["lm_head"] == true,
            lists_experts: included.iter().any(|entry| entry.split('.').any(|part| part == "experts")),
            included: settings.patterns(INCLUDED, &included, Matching::Substring)?,
            overrides,
        })
    }
}

impl Rule for Gptq {
    fn format(&self, module: &Module) -> Result<Stored> {
        let is_included = match module.kind {
            Kind::Head if !self.quantizes_head => false,
            Kind::Experts => {
                !self.lists_experts || self.included.has_experts(module) || self.included.matches(&module.parts[0])
            }
            _ => self.included.is_empty() || module.agreed(|part| self.included.matches(part))?,
        };
        if !is_included {
            return Ok(Stored::UNQUANTIZED);
        }
        // vLLM matches `dynamic` against its own, fused names.
        let overridden = self.overrides.iter().find(|(pattern, _)| pattern.matches(&module.path));
        Ok(overridden.map_or(&self.stored, |(_, stored)| stored).clone())
    }
}
