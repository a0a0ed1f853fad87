//! The files that `check` reads, and the family that picks each up.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use tilehone_core::Result;

use crate::discover::{MODEL_FOLDER, file_name, is_shape_list};
use crate::escape::shown;
use crate::family::Family;
use crate::origin::file_error;
use crate::sheet::Sheet;
use crate::source::Source;

/// The CSV files of a tables folder, less its shape lists.
#[derive(Debug, Clone)]
pub struct Tree {
    root: PathBuf,
    /// By their paths from the root.
    pub(super) files: BTreeMap<String, Vec<u8>>,
    /// Whether the root itself holds the models' tables.
    is_flat: bool,
    /// The one file and its family, if that was given in place of a folder.
    only: Option<(String, Family)>,
    has_csv: bool,
}

impl Tree {
    /// Files that are in memory, by their paths from `root`, under which messages place them.
    pub fn from_files(root: &Path, files: impl IntoIterator<Item = (String, Vec<u8>)>) -> Self {
        let files: BTreeMap<_, _> = files.into_iter().collect();
        Self { root: root.to_owned(), has_csv: !files.is_empty(), files, is_flat: false, only: None }
    }

    /// Reads a folder and its `model_configs/`, or one file.
    pub fn read(path: &Path) -> Result<Self> {
        let source = Source::on_disk(path);
        if !source.is_file() {
            let is_flat = std::fs::canonicalize(path).is_ok_and(|root| root.ends_with(MODEL_FOLDER));
            return Ok(Self { is_flat, ..Self::of_folder(&source)? });
        }
        if is_shape_list(path) {
            return Err(file_error(path, "this is a shape list, and only tuned tables are checked"));
        }
        let (name, bytes) = (file_name(path).into_owned(), source.bytes()?);
        let by_header = || Sheet::parse(path, bytes.clone()).map(|sheet| Family::of_header(&sheet, false));
        let family = Family::of_file(path).map_or_else(by_header, Ok)?;
        Ok(Self {
            only: Some((name.clone(), family)),
            ..Self::from_files(path.parent().unwrap_or(path), [(name, bytes)])
        })
    }

    fn of_folder(source: &Source) -> Result<Self> {
        let files = source.csv_files()?;
        let tables = files.iter().filter(|(name, _)| !is_shape_list(Path::new(name)));
        let tables = tables.map(|(name, file)| Ok((name.clone(), file.bytes()?))).collect::<Result<Vec<_>>>()?;
        Ok(Self { has_csv: !files.is_empty(), ..Self::from_files(source.path(), tables) })
    }

    /// Reads an earlier state of this tree from what `argument` names: see [`Source::base_of`].
    ///
    /// # Errors
    /// If the base has no tables, since a comparison with nothing would pass whatever was removed.
    pub fn read_base(&self, argument: &Path) -> Result<Self> {
        let source = Source::base_of(&self.root, argument)?;
        let no_tables = || file_error(argument, "the base has no tuned tables to compare with");
        let Some((name, _)) = &self.only else {
            if source.is_file() {
                return Err(file_error(argument, "the base of a folder must be a folder, but this is a file"));
            }
            let base = Self { is_flat: self.is_flat, ..Self::of_folder(&source)? };
            return if base.files.keys().any(|name| base.family_of(name).is_some()) {
                Ok(base)
            } else {
                Err(no_tables())
            };
        };
        let earlier = if source.is_file() {
            Some(source.clone())
        } else {
            source.file(name)?.or(source.file(&format!("{MODEL_FOLDER}/{name}"))?)
        };
        if earlier.is_none() {
            source.csv_files()?.iter().find_map(|(path, _)| Family::of_file(Path::new(path))).ok_or_else(no_tables)?;
            tracing::warn!("{} has no {}, so all its rows count as new", shown(argument), shown(Path::new(name)));
        }
        let earlier = earlier.map(|file| file.bytes().map(|bytes| (name.clone(), bytes))).transpose()?;
        if earlier.as_ref().is_some_and(|(_, bytes)| bytes.trim_ascii().is_empty()) {
            return Err(no_tables());
        }
        Ok(Self { only: self.only.clone(), ..Self::from_files(argument, earlier) })
    }

    /// The folder.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Refuses a tree in which no CSV file was found, not even a shape list.
    pub(super) fn require_csv(&self) -> Result<()> {
        if self.has_csv { Ok(()) } else { Err(file_error(&self.root, "there is no CSV file to check")) }
    }

    pub(super) fn picks(&self, family: Family, name: &str) -> bool {
        if let Some((_, its_family)) = self.only {
            return family == its_family;
        }
        let Some(stem) = name.strip_suffix(".csv") else { return false };
        match stem.split_once('/') {
            Some((_, stem)) => stem.contains(family.name()),
            None => stem == family.name() || (self.is_flat && stem.contains(family.name())),
        }
    }

    /// The first family that picks a file up.
    pub(super) fn family_of(&self, name: &str) -> Option<Family> {
        Family::ALL.into_iter().find(|&family| self.picks(family, name))
    }

    /// A family's files in the order of merging.
    pub(super) fn family(&self, family: Family) -> Vec<(&str, &[u8])> {
        let picked = self.files.iter().filter(|(name, _)| self.picks(family, name));
        let mut files: Vec<_> = picked.map(|(name, bytes)| (name.as_str(), bytes.as_slice())).collect();
        files.sort_by_key(|(name, _)| name.strip_suffix(".csv") != Some(family.name()));
        files
    }
}
