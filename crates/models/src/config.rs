//! What a checkpoint says about itself: its `config.json`, a quantisation tool's own file, and its tensors' headers.

use fancy_regex::{Captures, Regex};
use serde_json::{Map, Value};
use tilehone_core::{Error, Result};

use crate::MAX_SIZE;
use crate::tensors::Tensors;

/// A model's `config.json`, with what the checkpoint's other files add to it.
#[derive(Debug, Clone)]
pub struct Config {
    /// The language model's fields: those of `text_config`, where there is one.
    pub(crate) fields: Map<String, Value>,
    /// The fields around `text_config`.
    pub(crate) outer: Option<Map<String, Value>>,
    /// The name and contents of a quantisation tool's own file.
    quantization_file: Option<(String, Value)>,
    pub(crate) tensors: Tensors,
}

impl Config {
    /// The most bytes in a config.
    pub const MAX_BYTES: usize = 16 << 20;

    /// Reads the text of a config.
    ///
    /// # Errors
    /// If it is not a JSON object, or is over [`Config::MAX_BYTES`].
    pub fn parse(text: &str) -> Result<Self> {
        let mut root = object(text)?;
        let (fields, outer) = match root.remove("text_config") {
            Some(Value::Object(fields)) => (fields, Some(root)),
            _ => (root, None),
        };
        Ok(Self { fields, outer, quantization_file: None, tensors: Tensors::default() })
    }

    /// Whether the format is left to a file such as `hf_quant_config.json`, should the checkpoint have one.
    pub fn needs_quantization_file(&self) -> bool {
        self.quantization().is_none_or(|(_, settings)| {
            settings["quant_algo"] == "MIXED_PRECISION" && settings["quantized_layers"].is_null()
        })
    }

    /// Takes the format from a quantisation tool's own file. `name` is for messages.
    ///
    /// # Errors
    /// As [`Config::parse`].
    pub fn set_quantization_file(&mut self, name: &str, text: &str) -> Result<()> {
        self.quantization_file = Some((name.to_owned(), Value::Object(object(text)?)));
        Ok(())
    }

    /// Adds the tensors that the JSON header of a safetensors file lists. They win over the config.
    ///
    /// # Errors
    /// If it is not such a header.
    pub fn add_tensors(&mut self, header: &[u8]) -> Result<()> {
        self.tensors.add(header)
    }

    /// The quantisation tool's settings, and what to call them in messages.
    pub(crate) fn quantization(&self) -> Option<(&str, &Value)> {
        if let Some((name, settings)) = &self.quantization_file {
            return Some((name, settings));
        }
        ["quantization_config", "compression_config"].into_iter().find_map(|name| Some((name, self.outermost(name)?)))
    }

    /// A field beside `text_config`, or else inside it. Null counts as absent.
    pub(crate) fn outermost(&self, name: &str) -> Option<&Value> {
        self.outer.iter().chain([&self.fields]).find_map(|fields| fields.get(name).filter(|value| !value.is_null()))
    }
}

/// 4096, 4096.0 or "4096".
pub(crate) fn whole(value: &Value) -> Option<usize> {
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())?;
    (number.fract() == 0.0 && (0.0..=MAX_SIZE as f64).contains(&number)).then_some(number as usize)
}

fn object(text: &str) -> Result<Map<String, Value>> {
    if text.len() > Config::MAX_BYTES {
        return Err(Error::Input(format!("the config is over the limit of {} MB", Config::MAX_BYTES >> 20)));
    }
    let value = serde_json::from_str(text)
        .or_else(|_| serde_json::from_str(&without_non_finite_numbers(text)))
        .map_err(|error| Error::Input(format!("not valid JSON: {error}")))?;
    match value {
        Value::Object(fields) => Ok(fields),
        _ => Err(Error::Input("a model's config must be a JSON object".into())),
    }
}

/// Python writes `NaN` and `Infinity`, which JSON lacks. They become -1, which no size takes, padded to keep columns.
fn without_non_finite_numbers(text: &str) -> String {
    let string_or_word = Regex::new(r#""(?:[^"\\]|\\.)*"?|(NaN|-?Infinity)"#).expect("the pattern is valid");
    let replace = |found: &Captures<'_>| match found.get(1) {
        Some(word) => format!("{:1$}", -1, word.as_str().len()),
        None => found[0].to_owned(),
    };
    string_or_word.try_replacen(text, 0, replace).map_or_else(|_| text.to_owned(), Into::into)
}
