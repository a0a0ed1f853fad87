//! Tells a misspelt kernel name, where there is no registry, by the names that the base uses.

use std::collections::HashMap;

use super::finding::{Finding, Rule};
use crate::escape::quoted;

/// How often each byte occurs in a name. Bytes outside ASCII share the places of those inside.
type Counts = [u8; 128];

#[derive(Default)]
pub(super) struct KnownNames {
    names: HashMap<String, Counts>,
    /// The closest known name to each unknown one that was met.
    closest: HashMap<String, Option<String>>,
}

impl KnownNames {
    pub fn insert(&mut self, name: &str) {
        if !self.names.contains_key(name) {
            self.names.insert(name.into(), counts(name));
        }
    }

    /// A warning, if the base has names but not this one.
    pub fn finding(&mut self, name: &str, file: &str, line: usize) -> Option<Finding> {
        if self.names.contains_key(name) {
            return None;
        }
        let closest = self.closest.entry(name.into()).or_insert_with(|| closest(&self.names, name)).as_deref()?;
        let message = format!("no row of the base has the kernel {}; the closest is {}", quoted(name), quoted(closest));
        Some(Finding::new(Rule::NewKernel, file, line, message).help("check its spelling"))
    }
}

fn counts(name: &str) -> Counts {
    let mut counts = [0_u8; 128];
    name.bytes().map(|byte| usize::from(byte % 128)).for_each(|at| counts[at] = counts[at].saturating_add(1));
    counts
}

/// The name that the fewest edits lead to.
fn closest(names: &HashMap<String, Counts>, name: &str) -> Option<String> {
    // An edit changes at most two counts by one, so the counts give a bound that spares most of the comparisons.
    let wanted = counts(name);
    let least_edits = |counts: &Counts| {
        counts.iter().zip(&wanted).map(|(a, b)| usize::from(a.abs_diff(*b))).sum::<usize>().div_ceil(2)
    };
    let mut candidates: Vec<(usize, &String)> =
        names.iter().map(|(name, counts)| (least_edits(counts), name)).collect();
    candidates.sort_unstable();
    let mut best: Option<(usize, &String)> = None;
    for (least, candidate) in candidates {
        if best.is_some_and(|(edits, _)| edits <= least) {
            break;
        }
        let edits = edits_between(name.as_bytes(), candidate.as_bytes());
        best = best.filter(|&(fewest, _)| fewest <= edits).or(Some((edits, candidate)));
    }
    best.map(|(_, name)| name.clone())
}

fn edits_between(mut one: &[u8], mut other: &[u8]) -> usize {
    /// Real names are shorter, and the cost grows with the square of the length.
    const LONGEST: usize = 256;
    while let ([a, rest_of_one @ ..], [b, rest_of_other @ ..]) = (one, other)
        && a == b
    {
        (one, other) = (rest_of_one, rest_of_other);
    }
    let [one, other] = [one, other].map(|name| name[..name.len().min(LONGEST)].to_vec());
    strsim::generic_levenshtein(&one, &other)
}
