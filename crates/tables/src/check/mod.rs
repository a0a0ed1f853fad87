//! Finds what is wrong in a folder of tables. Unlike the other readers, it takes nothing that AITER would misread.

mod base;
mod file;
mod finding;
mod keys;
mod registry;
mod row;
mod values;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use tilehone_core::{Catalog, Result};

pub use self::base::{added_findings, non_additions};
pub use self::finding::{Finding, Rule, Severity};
use self::keys::Keys;
use self::registry::Registry;
use self::row::RowRules;
use crate::discover::{MODEL_FOLDER, csv_files, file_name, is_csv, is_shape_list};
use crate::origin::file_error;
use crate::{Family, Sheet, text};

const REGISTRY_FILE: &str = "registry.csv";

/// The CSV files of a tables folder, from a disk or from a revision.
#[derive(Debug, Clone)]
pub struct Tree {
    root: PathBuf,
    /// By their paths from the root.
    files: BTreeMap<String, Vec<u8>>,
    /// Whether the root itself holds the models' tables.
    is_flat: bool,
    /// The one file and its family, if that was given in place of a folder.
    only: Option<(String, Family)>,
    has_csv: bool,
}

impl Tree {
    /// No files yet. Messages place them under `root`.
    pub fn new(root: &Path) -> Self {
        Self { root: root.to_owned(), files: BTreeMap::new(), is_flat: false, only: None, has_csv: false }
    }

    /// Reads a folder and its `model_configs/`, or one file.
    pub fn read(path: &Path) -> Result<Self> {
        let tree = if path.is_file() {
            if is_shape_list(path) {
                return Err(file_error(path, "this is a shape list, and only tuned tables are checked"));
            }
            let by_header = || Sheet::read(path).map(|sheet| Family::of_header(&sheet, false));
            let family = Family::of_file(path).map_or_else(by_header, Ok)?;
            Self { only: Some((file_name(path).into(), family)), ..Self::new(path.parent().unwrap_or(path)) }
        } else {
            let is_flat = std::fs::canonicalize(path).is_ok_and(|root| root.ends_with(MODEL_FOLDER));
            Self { is_flat, ..Self::new(path) }
        };
        tree.filled(path)
    }

    /// Reads an earlier state of this tree from `path`.
    pub fn read_base(&self, path: &Path) -> Result<Self> {
        self.empty_base(path).filled(path)
    }

    /// An earlier state of this tree, with no files yet. Messages place them under `root`.
    pub fn empty_base(&self, root: &Path) -> Self {
        Self { is_flat: self.is_flat, only: self.only.clone(), ..Self::new(root) }
    }

    fn filled(mut self, path: &Path) -> Result<Self> {
        let files = match self.only.clone().filter(|_| path.is_file()) {
            Some((name, _)) => vec![(name, path.to_owned())],
            None => {
                let name = |file: &Path| file.strip_prefix(path).unwrap_or(file).to_string_lossy().into_owned();
                csv_files(path)?.into_iter().map(|file| (name(&file), file)).collect()
            }
        };
        for (name, file) in files {
            self.has_csv = true;
            if self.holds(&name) {
                self.insert(name, text::read_bytes(&file)?);
            }
        }
        Ok(self)
    }

    /// Whether any CSV file was found, be it only a shape list.
    pub fn has_csv(&self) -> bool {
        self.has_csv
    }

    /// Whether the file at this path from the root belongs in the tree.
    pub fn holds(&self, name: &str) -> bool {
        let path = Path::new(name);
        let is_placed =
            path.parent().is_some_and(|folder| folder == Path::new("") || folder == Path::new(MODEL_FOLDER));
        self.only.as_ref().map_or(is_placed && is_csv(path) && !is_shape_list(path), |(only, _)| only == name)
    }

    /// Adds a file by its path from the root.
    pub fn insert(&mut self, name: String, bytes: Vec<u8>) {
        self.files.insert(name, bytes);
    }

    /// The folder.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The files' paths from the root.
    fn names(&self) -> impl Iterator<Item = &str> {
        self.files.keys().map(String::as_str)
    }

    fn picks(&self, family: Family, name: &str) -> bool {
        if let Some((_, its_family)) = self.only {
            return family == its_family;
        }
        let Some(stem) = name.strip_suffix(".csv") else { return false };
        match stem.split_once('/') {
            Some((_, stem)) => stem.contains(family.name()),
            None => stem == family.name() || (self.is_flat && stem.contains(family.name())),
        }
    }

    /// A family's files in the order of merging.
    fn family(&self, family: Family) -> Vec<(&str, &[u8])> {
        let picked = self.files.iter().filter(|(name, _)| self.picks(family, name));
        let mut files: Vec<_> = picked.map(|(name, bytes)| (name.as_str(), bytes.as_slice())).collect();
        files.sort_by_key(|(name, _)| name.strip_suffix(".csv") != Some(family.name()));
        files
    }
}

/// What [`check`] found.
#[derive(Debug, Clone, Default)]
pub struct Checked {
    /// In order of file and line, with at most one per rule and line.
    pub findings: Vec<Finding>,
    /// The tables that were read.
    pub files: usize,
    /// Their rows.
    pub rows: usize,
}

/// Applies every rule. `catalogs` are the registries of our back ends.
///
/// # Errors
/// If a line is over the limit, or `registry.csv` cannot be read.
pub fn check(tree: &Tree, catalogs: &[&dyn Catalog]) -> Result<Checked> {
    let registry = Registry::read(tree, catalogs)?;
    let mut checked = Checked::default();
    let findings = &mut checked.findings;
    findings.extend(tree.names().filter(|&name| name != REGISTRY_FILE).filter_map(|name| orphan(tree, name)));
    for family in Family::ALL {
        let mut keys = Keys::new(family);
        for (name, bytes) in tree.family(family) {
            checked.files += 1;
            let Some(table) = file::open(tree, name, bytes, family, findings)? else { continue };
            let mut rules = RowRules::new(&table, name, &registry);
            for record in table.sheet().all_records() {
                checked.rows += 1;
                if let Some(row) = rules.apply(record, findings) {
                    keys.add(name, row);
                }
            }
        }
        keys.report(findings);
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
