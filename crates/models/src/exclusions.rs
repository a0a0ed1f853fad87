//! The modules that a quantised checkpoint keeps in 16 bits.

use regex_lite::Regex;
use serde_json::Value;
use tilehone_core::{Error, Result};

/// The list's name under each quantisation tool.
const FIELDS: [&str; 5] = ["modules_to_not_convert", "ignored_layers", "ignore", "exclude", "exclude_modules"];
/// What wraps the language model in a multimodal checkpoint.
const WRAPPERS: [&str; 2] = ["model.language_model.", "language_model.model."];
const MAX_REGEXES: usize = 1024;

#[derive(Default)]
pub(crate) struct Exclusions {
    /// Runs of whole components of a module's path.
    names: std::collections::HashSet<String>,
    regexes: Vec<Regex>,
}

impl Exclusions {
    pub fn read(quantization: &Value) -> Result<Self> {
        let mut exclusions = Self::default();
        for field in FIELDS {
            let refuse = |problem: String| Error::Input(format!("`quantization_config.{field}` {problem}"));
            for pattern in quantization[field].as_array().into_iter().flatten().filter_map(Value::as_str) {
                let name = match WRAPPERS.iter().find_map(|wrapper| pattern.strip_prefix(wrapper)) {
                    Some(inner) => format!("model.{inner}"),
                    None => pattern.to_owned(),
                };
                let regex = match pattern.strip_prefix("re:") {
                    Some(regex) => format!("^(?:{regex})"),
                    None if name.contains('*') => format!(r"^{}(\.|$)", regex_lite::escape(&name).replace(r"\*", ".*")),
                    None => {
                        exclusions.names.insert(name);
                        continue;
                    }
                };
                if exclusions.regexes.len() == MAX_REGEXES {
                    return Err(refuse(format!("has more than {MAX_REGEXES} patterns")));
                }
                let regex = regex_lite::RegexBuilder::new(&regex).size_limit(1 << 16).build();
                exclusions.regexes.push(regex.map_err(|error| refuse(format!("holds {pattern:?}: {error}")))?);
            }
        }
        Ok(exclusions)
    }

    /// Whether `module` is excluded in each of the decoder layers that have it.
    pub fn cover(&self, module: &str, layers: &[usize]) -> bool {
        layers.iter().all(|layer| self.matches(&format!("model.layers.{layer}.{module}")))
    }

    fn matches(&self, path: &str) -> bool {
        let parts: Vec<&str> = path.split('.').collect();
        (1..=parts.len()).flat_map(|length| parts.windows(length)).any(|run| self.names.contains(&run.join(".")))
            || self.regexes.iter().any(|regex| regex.is_match(path))
    }
}
