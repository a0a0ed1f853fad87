//! Applies every rule to a tree.

use std::path::Path;

use tilehone_core::{Catalog, Result};

use super::file;
use super::finding::{self, Finding, Rule, Severity};
use super::keys::Keys;
use super::registry::{REGISTRY_FILE, Registry};
use super::row::RowRules;
use super::tree::Tree;
use crate::discover::MODEL_FOLDER;
use crate::family::Family;

/// What [`check`] found.
#[derive(Debug, Clone, Default)]
pub struct Checked {
    /// In order of file and line.
    pub findings: Vec<Finding>,
    /// How many more findings there are that the base has too, if there is a base.
    pub in_base: Option<usize>,
    /// The tables that were read.
    pub files: usize,
    /// Their rows.
    pub rows: usize,
}

impl Checked {
    /// Whether no finding is an error.
    pub fn passes(&self) -> bool {
        self.findings.iter().all(|finding| finding.severity != Severity::Error)
    }
}

/// Applies every rule. `catalogs` are the registries of our back ends.
///
/// # Errors
/// If there is no CSV file, a line is over the limit, or `registry.csv` cannot be read.
pub fn check(tree: &Tree, catalogs: &[&dyn Catalog]) -> Result<Checked> {
    tree.require_csv()?;
    apply_rules(tree, catalogs, &|_, _| None, &mut |_| ())
}

/// A kernel that a row for an AMD GPU names.
pub(super) struct KernelUse<'a> {
    pub name: &'a str,
    pub file: &'a str,
    pub line: usize,
    /// Whether a registry, or the form of the name, has already shown it to be right or wrong.
    pub is_judged: bool,
}

/// Gives the file and line that a file's line had in the base, if it was there.
type BaseLine<'a> = &'a dyn Fn(&str, usize) -> Option<(String, usize)>;

pub(super) fn apply_rules(
    tree: &Tree,
    catalogs: &[&dyn Catalog],
    base_line: BaseLine<'_>,
    on_kernel: &mut dyn FnMut(KernelUse<'_>),
) -> Result<Checked> {
    let registry = Registry::read(tree, catalogs)?;
    let mut checked = Checked::default();
    let findings = &mut checked.findings;
    findings.extend(tree.files.keys().filter(|&name| name != REGISTRY_FILE).filter_map(|name| orphan(tree, name)));
    for family in Family::ALL {
        let mut keys = Keys::new(family);
        for (file, bytes) in tree.family(family) {
            checked.files += 1;
            let Some(table) = file::open(tree, file, bytes, family, findings)? else { continue };
            let mut rules = RowRules::new(&table, file, &registry);
            for record in table.sheet().all_records() {
                checked.rows += 1;
                let Some(row) = rules.apply(record, findings) else { continue };
                for (name, is_judged) in rules.amd_kernel_names(&row) {
                    on_kernel(KernelUse { name, file, line: row.record.line, is_judged });
                }
                keys.add(file, row);
            }
        }
        keys.report(base_line, findings);
    }
    finding::sort(findings);
    Ok(checked)
}

fn orphan(tree: &Tree, name: &str) -> Option<Finding> {
    let families: Vec<_> =
        Family::ALL.into_iter().filter(|&family| tree.picks(family, name)).map(Family::name).collect();
    let finding = |message: &str| Finding::new(Rule::OrphanFile, name, 1, message);
    let unread = "no family picks this file up, so AITER does not read it and its rows are not checked";
    match families.as_slice() {
        [_] => None,
        [] if !name.contains('/') && name.ends_with(".csv") && Family::of_file(Path::new(name)).is_some() => {
            Some(finding(unread).help(format!("move it to {MODEL_FOLDER}/")))
        }
        [] => Some(finding(unread).help("a table's name holds its family's, as in `MODEL_tuned_fmoe.csv`")),
        several => Some(finding(&format!("{} all pick this file up", several.join(" and "))).help("rename it")),
    }
}
