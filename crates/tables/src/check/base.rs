//! Checks a tree against the one that it was changed from.

use std::collections::HashSet;

use tilehone_core::{Catalog, Result};

use super::additive::non_additions;
use super::finding::{self, Finding, Rule};
use super::kernel_names::KnownNames;
use super::pairing::{Pairing, Place};
use super::run::{Checked, KernelUse, apply_rules};
use super::tree::Tree;

/// As [`check`](super::check), with only the findings that `base` does not have. A finding stays old for as long as its
/// row keeps its key and values, wherever it moves. With `additive`, every row of the base must also be in its place.
pub fn check_against(tree: &Tree, base: &Tree, catalogs: &[&dyn Catalog], additive: bool) -> Result<Checked> {
    if !additive {
        tree.require_csv()?;
    }
    let pairing = Pairing::new(tree, base)?;
    let mut names = KnownNames::default();
    let in_base = apply_rules(base, catalogs, &|_, _| None, &mut |kernel| names.insert(kernel.name))?.findings;
    let mut on_names = Vec::new();
    let mut check_name = |KernelUse { name, file, line, is_judged }: KernelUse<'_>| {
        if !is_judged && pairing.origin((file, line)).is_none() {
            on_names.extend(names.finding(name, file, line));
        }
    };
    let origin = |file: &str, line| pairing.origin((file, line)).map(|(file, line)| (file.to_owned(), line));
    let mut checked = apply_rules(tree, catalogs, &origin, &mut check_name)?;

    let old: HashSet<_> = in_base.iter().filter_map(|finding| identity(finding, Some)).collect();
    let all = checked.findings.len();
    checked
        .findings
        .retain(|finding| !identity(finding, |place| pairing.origin(place)).is_some_and(|it| old.contains(&it)));
    checked.in_base = Some(all - checked.findings.len());
    checked.findings.iter_mut().for_each(|finding| move_to_new_row(finding, &pairing));
    checked.findings.extend(on_names);
    finding::sort(&mut checked.findings);
    if additive {
        checked.findings.extend(non_additions(tree, &pairing));
        checked.findings.sort_by(|a, b| (&a.file, a.line).cmp(&(&b.file, b.line)));
    }
    Ok(checked)
}

/// What makes a finding the same as one in the base: its rule, and the base's file or line that it is about.
fn identity<'a>(
    finding: &'a Finding,
    origin: impl Fn(Place<'a>) -> Option<Place<'a>>,
) -> Option<(Rule, String, usize, String)> {
    let whole_file = |detail| Some((finding.rule, finding.file.clone(), 0, detail));
    match finding.rule {
        Rule::OrphanFile | Rule::LineEnding | Rule::StraySpace => whole_file(String::new()),
        // The fault is the same when the number of its line or column has changed.
        Rule::BadHeader => whole_file(finding.message.replace(|c: char| c.is_ascii_digit(), "")),
        rule => origin((&finding.file, finding.line)).map(|(file, line)| (rule, file.into(), line, String::new())),
    }
}

/// A finding about two rows belongs on the one that was added.
fn move_to_new_row(finding: &mut Finding, pairing: &Pairing<'_>) {
    let is_old = |file: &str, line| pairing.origin((file, line)).is_some();
    if let Some((file, line)) = &mut finding.other
        && is_old(&finding.file, finding.line)
        && !is_old(file, *line)
    {
        std::mem::swap(file, &mut finding.file);
        std::mem::swap(line, &mut finding.line);
        finding.help = finding.help.take().map(|_| "tune both rows again".into());
    }
}
