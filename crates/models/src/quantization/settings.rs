//! Typed access to a tool's settings, with errors that name the field.

use std::fmt::Display;

use serde_json::{Map, Value};
use tilehone_core::{Error, Result};

use super::patterns::{Matching, Patterns};
use crate::deployment::Engine;

pub(super) struct Settings<'a> {
    /// The field or file that holds them.
    pub origin: &'a str,
    pub value: &'a Value,
    pub engine: Engine,
}

impl<'a> Settings<'a> {
    pub fn error(&self, field: &str, problem: impl Display) -> Error {
        let field = field.escape_debug();
        Error::Input(match self.origin.strip_suffix(".json") {
            Some(_) => format!("`{field}` in {} {problem}", self.origin),
            None => format!("`{}.{field}` {problem}", self.origin),
        })
    }

    /// The texts in a list, which may be absent or hold further lists.
    pub fn texts(&self, field: &str, list: &'a Value) -> Result<Vec<&'a str>> {
        let mut texts = Vec::new();
        match list {
            Value::Null => {}
            Value::Array(items) => {
                for item in items {
                    match item {
                        Value::String(text) => texts.push(text.as_str()),
                        other => texts.extend(self.texts(field, other)?),
                    }
                }
            }
            _ => return Err(self.error(field, "must be a list of modules' names")),
        }
        Ok(texts)
    }

    /// The entries of an object, which may be absent, in their order.
    pub fn entries(&self, field: &str) -> Result<impl Iterator<Item = (&'a String, &'a Value)> + use<'a>> {
        let object: Option<&Map<_, _>> = match &self.value[field] {
            Value::Null => None,
            other => Some(other.as_object().ok_or_else(|| self.error(field, "must be an object"))?),
        };
        Ok(object.into_iter().flatten())
    }

    pub fn patterns(&self, field: &str, entries: &[&str], matching: Matching) -> Result<Patterns> {
        Patterns::new(entries, matching).map_err(|problem| self.error(field, problem))
    }

    /// The modules that the first of `fields` with any entry excludes. ATOM matches every tool's list in its own way.
    pub fn exclusions(&self, fields: &[&str], matching: Matching) -> Result<Patterns> {
        let matching = if self.engine == Engine::Atom { Matching::Atom } else { matching };
        for field in fields {
            let entries = self.texts(field, &self.value[field])?;
            if !entries.is_empty() {
                return self.patterns(field, &entries, matching);
            }
        }
        Ok(Patterns::default())
    }
}
