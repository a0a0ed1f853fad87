//! Typed access to a config's fields, with errors that name the field, and a record of the fields that were read.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::fmt::Display;

use serde_json::{Map, Value};
use tilehone_core::{Error, Result};

use crate::MAX_SIZE;
use crate::config::{Config, whole};

/// A field whose name has one of these words may set a weight's size.
const SIZE_WORDS: [&str; 17] = [
    "size", "sizes", "dim", "dims", "rank", "head", "heads", "expert", "experts", "layer", "layers", "groups", "width",
    "ratio", "mult", "expand", "pattern",
];

/// Fields with these words in their names set the sizes of no linear layer in the decoder: they describe windows,
/// positions, routing, convolutions, tokens, sampling, draft models or other towers.
#[rustfmt::skip]
const HARMLESS_WORDS: [&str; 20] = [
    "window", "chunk", "rope", "rotary", "norm", "conv", "vocab", "token", "mtp", "dspark", "candidate", "vision",
    "image", "audio", "dtype", "dropout", "hash", "limit", "limits", "beam",
];

/// Fields that repeat another, that a family carries without using them, or that size no matrix.
const HARMLESS_FIELDS: [&str; 14] = [
    "ep_size",
    "head_dim",
    "qk_head_dim",
    "num_key_value_heads",
    "intermediate_size",
    "num_expert_group",
    "attn_res_block_size",
    "engram_num_embeddings",
    "hc_mult",
    "expand",
    "moe_layer_freq",
    "moe_layers",
    "n_shared_experts",
    "num_experts",
];

/// The language model's fields, as one decoder layer sees them.
pub(crate) struct Fields<'a> {
    config: &'a Config,
    /// transformers' `per_layer_config`: the fields that single layers override.
    overrides: HashMap<usize, &'a Map<String, Value>>,
    /// The decoder layer whose overrides apply.
    pub layer: usize,
    read: RefCell<HashSet<&'a str>>,
}

impl<'a> Fields<'a> {
    pub fn new(config: &'a Config) -> Result<Self> {
        const PER_LAYER: &str = "per_layer_config";
        let mut fields = Self { config, overrides: HashMap::new(), layer: usize::MAX, read: RefCell::default() };
        let Some(layers) = fields.get(PER_LAYER) else { return Ok(fields) };
        let layer = |(index, own): (&String, &'a Value)| {
            Some((index.parse().ok()?, own.as_object().filter(|own| !own.contains_key("skip"))?))
        };
        let overrides = layers.as_object().and_then(|layers| layers.iter().map(layer).collect());
        fields.overrides =
            overrides.ok_or_else(|| fields.error(PER_LAYER, "must map layers' numbers to sizes, and skip no part"))?;
        Ok(fields)
    }

    /// A field. Null counts as absent.
    pub fn get(&self, name: &str) -> Option<&'a Value> {
        let own = self.overrides.get(&self.layer).and_then(|own| own.get_key_value(name));
        let (name, value) = own.or_else(|| self.config.fields.get_key_value(name))?;
        self.read.borrow_mut().insert(name);
        Some(value).filter(|value| !value.is_null())
    }

    /// A field that may also stand beside `text_config`.
    pub fn anywhere(&self, name: &str) -> Option<&'a Value> {
        self.get(name).or_else(|| self.config.outermost(name))
    }

    /// The model's type, under either of its names.
    pub fn dtype(&self) -> Option<&'a Value> {
        self.anywhere("dtype").or_else(|| self.anywhere("torch_dtype"))
    }

    /// Whether a field is there and is not 0, false or empty, which is how configs switch a feature off.
    pub fn is_set(&self, name: &str) -> bool {
        self.get(name).is_some_and(is_set)
    }

    /// The first of several spellings that is set, or else the last, which errors then name.
    pub fn spelling(&self, names: &[&'static str]) -> &'static str {
        let chosen = names.iter().find(|name| self.is_set(name)).or(names.last()).copied().unwrap_or_default();
        // Another spelling that repeats the value is understood too.
        let value = self.get(chosen);
        let repeats = names.iter().filter(|name| self.config.fields.get(**name) == value);
        self.read.borrow_mut().extend(repeats);
        chosen
    }

    /// A size that must be there.
    pub fn size(&self, name: &str) -> Result<usize> {
        match self.count(name)? {
            0 if self.get(name).is_some() => Err(self.error(name, "is 0, but must be at least 1")),
            0 => Err(self.error(name, "is missing")),
            size => Ok(size),
        }
    }

    pub fn size_or(&self, name: &str, default: usize) -> Result<usize> {
        if self.get(name).is_some() { self.size(name) } else { Ok(default) }
    }

    /// A size inside the object `parent`.
    pub fn nested_size(&self, parent: &str, name: &str) -> Result<usize> {
        let size = self.get(parent).and_then(|parent| whole(&parent[name])).filter(|&size| size > 0);
        size.ok_or_else(|| self.error(&format!("{parent}.{name}"), "is missing, or is not a size"))
    }

    /// A number of things that a model may lack: 0 if absent.
    pub fn count(&self, name: &str) -> Result<usize> {
        let Some(value) = self.get(name) else { return Ok(0) };
        whole(value).ok_or_else(|| {
            self.error(name, format_args!("is {:.40}, but must be a whole number up to {MAX_SIZE}", value.to_string()))
        })
    }

    pub fn flag(&self, name: &str) -> Result<Option<bool>> {
        self.get(name).map(|value| value.as_bool().ok_or_else(|| self.error(name, "must be true or false"))).transpose()
    }

    pub fn text(&self, name: &str) -> Result<Option<&'a str>> {
        self.get(name).map(|value| value.as_str().ok_or_else(|| self.error(name, "must be text"))).transpose()
    }

    /// A list, which is empty if absent.
    pub fn list(&self, name: &str) -> Result<&'a [Value]> {
        match self.get(name) {
            None => Ok(&[]),
            Some(Value::Array(items)) => Ok(items),
            Some(_) => Err(self.error(name, "must be a list")),
        }
    }

    /// This layer's item in a list that has one for each layer, if there is such a list.
    pub fn item(&self, name: &str) -> Result<Option<&'a Value>> {
        match self.list(name)? {
            [] => Ok(None),
            items => match items.get(self.layer) {
                Some(item) => Ok(Some(item)),
                None => Err(self.error(name, format_args!("has no item for layer {}", self.layer))),
            },
        }
    }

    /// Whether a list of layers' numbers has this layer's.
    pub fn lists_layer(&self, name: &str) -> Result<bool> {
        Ok(self.list(name)?.iter().any(|item| whole(item) == Some(self.layer)))
    }

    pub fn error(&self, name: &str, problem: impl Display) -> Error {
        Error::Input(format!("{} {problem}", self.quoted(name)))
    }

    pub fn quoted(&self, name: &str) -> String {
        let parent = if self.config.outer.is_some() { "text_config." } else { "" };
        format!("`{parent}{}`", name.escape_debug())
    }

    /// The fields that look like sizes, are set, and have been read by no rule, in the order of their names.
    pub fn unread_sizes(&self) -> Vec<&'a str> {
        let read = self.read.borrow();
        let is_unknown = |(name, value): &(&String, &Value)| {
            let has_any = |words: &[&str]| name.split('_').any(|word| words.contains(&word));
            let is_size = !value.is_boolean() && (!value.is_string() || name.ends_with("pattern"));
            let is_harmless = has_any(&HARMLESS_WORDS) || HARMLESS_FIELDS.contains(&name.as_str());
            let is_named_as_size = has_any(&SIZE_WORDS) || name.starts_with("d_") || name.contains("_d_");
            is_size && is_set(value) && is_named_as_size && !is_harmless && !read.contains(name.as_str())
        };
        let fields = self.config.fields.iter().chain(self.overrides.values().copied().flatten());
        let mut names: Vec<&str> = fields.filter(is_unknown).map(|(name, _)| name.as_str()).collect();
        names.sort_unstable();
        names.dedup();
        names
    }
}

fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(on) => *on,
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        other => whole(other) != Some(0) && other != "",
    }
}
