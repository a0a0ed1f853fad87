//! Typed access to a `config.json`, with errors that name the field.

use std::fmt::Display;

use regex_lite::{Captures, Regex};
use serde_json::{Map, Value};
use tilehone_core::{Error, Result};

/// The largest size in a config. Products of two, with small factors, cannot overflow.
pub(crate) const MAX_SIZE: usize = 1 << 24;
const MAX_BYTES: usize = 16 << 20;

/// A model's `config.json`.
#[derive(Debug, Clone)]
pub struct Config {
    /// The language model's fields: those of `text_config`, where there is one.
    fields: Map<String, Value>,
    /// The fields around `text_config`.
    outer: Option<Map<String, Value>>,
}

impl Config {
    /// Reads the text of a config.
    ///
    /// # Errors
    /// If it is not a JSON object, or is over 16 MB.
    pub fn parse(text: &str) -> Result<Self> {
        if text.len() > MAX_BYTES {
            return Err(Error::Input(format!("the config is over the limit of {} MB", MAX_BYTES >> 20)));
        }
        let value = serde_json::from_str(text)
            .or_else(|_| serde_json::from_str(&without_non_finite_numbers(text)))
            .map_err(|error| Error::Input(format!("not valid JSON: {error}")))?;
        let Value::Object(mut root) = value else {
            return Err(Error::Input("a model's config must be a JSON object".into()));
        };
        Ok(match root.remove("text_config") {
            Some(Value::Object(fields)) => Self { fields, outer: Some(root) },
            _ => Self { fields: root, outer: None },
        })
    }

    /// A field of the language model. Null counts as absent.
    pub(crate) fn get(&self, name: &str) -> Option<&Value> {
        self.fields.get(name).filter(|value| !value.is_null())
    }

    /// A field that may also stand beside `text_config`.
    pub(crate) fn anywhere(&self, name: &str) -> Option<&Value> {
        self.get(name).or_else(|| self.outer.as_ref()?.get(name).filter(|value| !value.is_null()))
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// The first of several spellings that is present, or else the last, which errors then name.
    pub(crate) fn spelling(&self, names: &[&'static str]) -> &'static str {
        names.iter().find(|name| self.has(name)).or(names.last()).copied().unwrap_or_default()
    }

    /// A size that must be there.
    pub(crate) fn size(&self, name: &str) -> Result<usize> {
        match self.count(name)? {
            0 if self.has(name) => Err(self.error(name, "is 0, but must be at least 1")),
            0 => Err(self.error(name, "is missing")),
            size => Ok(size),
        }
    }

    pub(crate) fn size_or(&self, name: &str, default: usize) -> Result<usize> {
        if self.has(name) { self.size(name) } else { Ok(default) }
    }

    /// A number of things that a model may lack: 0 if absent.
    pub(crate) fn count(&self, name: &str) -> Result<usize> {
        let Some(value) = self.get(name) else { return Ok(0) };
        whole(value).ok_or_else(|| {
            self.error(name, format_args!("is {:.40}, but must be a whole number up to {MAX_SIZE}", value.to_string()))
        })
    }

    pub(crate) fn flag(&self, name: &str) -> Result<Option<bool>> {
        self.get(name).map(|value| value.as_bool().ok_or_else(|| self.error(name, "must be true or false"))).transpose()
    }

    /// A list, which is empty if absent.
    pub(crate) fn list(&self, name: &str) -> Result<&[Value]> {
        match self.get(name) {
            None => Ok(&[]),
            Some(Value::Array(items)) => Ok(items),
            Some(_) => Err(self.error(name, "must be a list")),
        }
    }

    pub(crate) fn error(&self, name: &str, problem: impl Display) -> Error {
        let parent = if self.outer.is_some() { "text_config." } else { "" };
        Error::Input(format!("`{parent}{name}` {problem}"))
    }
}

/// 4096, 4096.0 or "4096".
pub(crate) fn whole(value: &Value) -> Option<usize> {
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())?;
    (number.fract() == 0.0 && (0.0..=MAX_SIZE as f64).contains(&number)).then_some(number as usize)
}

/// Python writes `NaN` and `Infinity`, which JSON lacks. They become -1, which no size takes, padded to keep columns.
fn without_non_finite_numbers(text: &str) -> String {
    let string_or_word = Regex::new(r#""(?:[^"\\]|\\.)*"?|(NaN|-?Infinity)"#).expect("the pattern is valid");
    let replace = |found: &Captures<'_>| match found.get(1) {
        Some(word) => format!("{:1$}", -1, word.len()),
        None => found[0].to_owned(),
    };
    string_or_word.replace_all(text, replace).into_owned()
}
