//! Modules, and the ways in which tools' lists name them.

use std::collections::HashSet;

use fancy_regex::Regex;
use tilehone_core::{Error, Result};

use crate::scheme::Stored;

/// The most regular expressions and wildcards in one list. Each is tried on every module.
const MAX_PATTERNS: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Linear,
    Experts,
    /// The output layer.
    Head,
}

/// One of the engine's modules. A path comes in each of the spellings that checkpoints and engines have for it.
pub(crate) struct Module {
    pub kind: Kind,
    pub path: Vec<String>,
    /// The checkpoint's modules that the engine fuses into it: the first expert's, in the case of experts.
    pub parts: Vec<Vec<String>>,
}

impl Module {
    /// The paths of its parts, or its own if it has none.
    pub fn leaves(&self) -> &[Vec<String>] {
        if self.parts.is_empty() { std::slice::from_ref(&self.path) } else { &self.parts }
    }

    /// What `answer` says of each of its parts.
    ///
    /// # Errors
    /// If the parts' answers differ.
    pub fn agreed<T: PartialEq>(&self, answer: impl Fn(&[String]) -> T) -> Result<T> {
        let leaves = self.leaves();
        let first = answer(&leaves[0]);
        match leaves[1..].iter().find(|leaf| answer(leaf) != first) {
            None => Ok(first),
            Some(other) => Err(Error::Input(format!(
                "the checkpoint gives {} and {} different formats, but the engine fuses them into one layer",
                leaves[0][0], other[0]
            ))),
        }
    }
}

/// A tool's way of giving formats to modules.
pub(super) trait Rule {
    fn format(&self, module: &Module) -> Result<Stored>;

    /// An entry that seems meant to exclude `module`, although the engine does not match it so.
    fn overlooked_entry(&self, _module: &Module) -> Option<&str> {
        None
    }
}

/// How the entries of a list are compared with a module's path.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Matching {
    /// The whole path.
    #[default]
    Exact,
    /// The whole path, or after `re:` a regular expression that matches at its start.
    ExactOrRegex,
    /// The path's last components.
    Suffix,
    /// Any run of the path's components.
    Components,
    /// Any piece of the path.
    Substring,
    /// Any piece of the path, or wildcards that match all of it.
    SubstringOrWildcards,
    /// transformers: the path's end, or a regular expression that matches at its start.
    Transformers,
    /// ATOM: the path or one of its parents, with wildcards, or after `re:` a regular expression anywhere in it.
    Atom,
    /// A run of components, or wildcards that match the path or a parent. This is what a list's author may have meant.
    Loose,
}

/// A list of modules.
#[derive(Default)]
pub(super) struct Patterns {
    matching: Matching,
    names: HashSet<String>,
    /// Those of `names` that hold `experts`, which are the only ones that can name a part of a set of experts.
    of_experts: Vec<String>,
    wildcards: Vec<(String, glob::Pattern)>,
    regexes: Vec<(String, Regex)>,
}

impl Patterns {
    /// The error follows the list's name.
    pub fn new(entries: &[&str], matching: Matching) -> std::result::Result<Self, String> {
        let mut patterns = Self { matching, ..Self::default() };
        for &entry in entries {
            let has_wildcards = entry.contains(['*', '?', '[']);
            let regex = match (matching, entry.strip_prefix("re:")) {
                (Matching::ExactOrRegex | Matching::Loose, Some(regex)) => Some(format!("^(?:{regex})")),
                (Matching::Atom, Some(regex)) => Some(regex.to_owned()),
                (Matching::Transformers, _) if entry.contains(['*', '?', '[', '(', '|', '\\', '+', '$']) => {
                    Some(format!("^(?:{entry})"))
                }
                _ => None,
            };
            match regex.as_deref().map(Regex::new) {
                Some(Ok(regex)) => patterns.regexes.push((entry.to_owned(), regex)),
                Some(Err(_)) if matching == Matching::Loose => {}
                Some(Err(error)) => return Err(format!("holds {entry:?}: {error}")),
                None if has_wildcards
                    && matches!(matching, Matching::SubstringOrWildcards | Matching::Atom | Matching::Loose) =>
                {
                    patterns.wildcards.push((entry.to_owned(), wildcards(entry)));
                }
                None => {
                    patterns.of_experts.extend(entry.contains("experts").then(|| entry.to_owned()));
                    patterns.names.insert(entry.to_owned());
                }
            }
            if patterns.regexes.len() + patterns.wildcards.len() > MAX_PATTERNS {
                return Err(format!("has more than {MAX_PATTERNS} patterns"));
            }
        }
        Ok(patterns)
    }

    pub fn is_empty(&self) -> bool {
        self.names.is_empty() && self.wildcards.is_empty() && self.regexes.is_empty()
    }

    /// An entry that matches any spelling of a path.
    pub fn find(&self, spellings: &[String]) -> Option<&str> {
        if self.is_empty() { None } else { spellings.iter().find_map(|path| self.find_one(path)) }
    }

    pub fn matches(&self, spellings: &[String]) -> bool {
        self.find(spellings).is_some()
    }

    /// Whether the list has a linear layer, under its fused name or under those of all its parts.
    pub fn has_linear(&self, module: &Module) -> Result<bool> {
        if self.matches(&module.path) { Ok(true) } else { module.agreed(|part| self.matches(part)) }
    }

    /// Whether the list has a set of experts, or any module inside it.
    pub fn has_experts(&self, module: &Module) -> bool {
        let is_inside = |entry: &String| module.path.iter().any(|path| entry.contains(path));
        self.matches(&module.path) || self.of_experts.iter().any(is_inside)
    }

    pub fn has(&self, module: &Module) -> Result<bool> {
        if module.kind == Kind::Experts { Ok(self.has_experts(module)) } else { self.has_linear(module) }
    }

    fn find_one(&self, path: &str) -> Option<&str> {
        let dots = || path.match_indices('.').map(|(at, _)| at);
        let starts = || [0].into_iter().chain(dots().map(|at| at + 1));
        let ends = || dots().chain([path.len()]);
        let named = |start: usize, end: usize| self.names.get(path.get(start..end)?);
        let name = match self.matching {
            Matching::Exact | Matching::ExactOrRegex => self.names.get(path),
            Matching::Suffix => starts().find_map(|start| named(start, path.len())),
            Matching::Atom => ends().find_map(|end| named(0, end)),
            Matching::Components | Matching::Loose => {
                starts().find_map(|start| ends().find_map(|end| named(start, end)))
            }
            Matching::Substring | Matching::SubstringOrWildcards => self.names.iter().find(|name| path.contains(*name)),
            Matching::Transformers => (0..=path.len()).find_map(|at| named(0, at).or_else(|| named(at, path.len()))),
        };
        let with_parents = matches!(self.matching, Matching::Atom | Matching::Loose);
        let wildcard = || {
            let fits = |pattern: &glob::Pattern| {
                if with_parents { ends().any(|end| pattern.matches(&path[..end])) } else { pattern.matches(path) }
            };
            self.wildcards.iter().find(|(_, pattern)| fits(pattern)).map(|(entry, _)| entry)
        };
        // A pattern that gives up on a path of this length would also stall the engine, so it counts as no match.
        let regex = || self.regexes.iter().find(|(_, regex)| regex.is_match(path).unwrap_or(false)).map(|(e, _)| e);
        name.or_else(wildcard).or_else(regex).map(String::as_str)
    }
}

/// A pattern of Python's `fnmatch`, in which `**` means no more than `*`, and an open bracket means itself.
pub(super) fn wildcards(entry: &str) -> glob::Pattern {
    let mut characters: Vec<char> = entry.chars().collect();
    characters.dedup_by(|a, b| (*a, *b) == ('*', '*'));
    let literal = |_| glob::Pattern::new(&glob::Pattern::escape(entry));
    glob::Pattern::new(&String::from_iter(characters)).or_else(literal).unwrap_or_default()
}
