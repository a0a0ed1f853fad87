//! The one way to name tables to compare: a file, a folder, or either at a git revision.

use std::fs;
use std::path::{Path, PathBuf};

use tilehone_core::{Error, Result};

use crate::discover::{self, MODEL_FOLDER};
use crate::escape::shown;
use crate::git::{Failure, Object, Repository, Revision};
use crate::origin::file_error;
use crate::sheet::Sheet;
use crate::table::Table;
use crate::text;

/// A file or folder, on the disk or at a git revision.
#[derive(Debug, Clone)]
pub struct Source {
    /// What messages call it.
    path: PathBuf,
    stored: Option<Stored>,
}

#[derive(Debug, Clone)]
struct Stored {
    revision: Revision,
    /// The path within the revision.
    path: PathBuf,
    object: Object,
}

impl Source {
    /// A file or folder on the disk.
    pub fn on_disk(path: &Path) -> Self {
        Self { path: path.to_owned(), stored: None }
    }

    /// Reads `PATH` or `REV:PATH`. An argument that could be either is refused.
    pub fn named(argument: &Path) -> Result<Self> {
        match split_revision(argument) {
            Some((revision, path)) => Self::resolve(argument, Repository::Current, revision, path),
            None => {
                fs::metadata(argument).map(|_| Self::on_disk(argument)).map_err(|error| file_error(argument, error))
            }
        }
    }

    /// As [`Source::named`], for an earlier state of `folder`. A bare `REV` stands for that folder at the revision.
    pub fn base_of(folder: &Path, argument: &Path) -> Result<Self> {
        let around = Repository::Around(Path::new(".").join(folder));
        match split_revision(argument) {
            Some((revision, path)) if path.starts_with(".") || path.starts_with("..") || !around.exists() => {
                Self::resolve(argument, Repository::Current, revision, path)
            }
            Some((revision, path)) => Self::resolve(argument, around, revision, path),
            None => Self::resolve(argument, around, &argument.to_string_lossy(), Path::new("./")),
        }
    }

    fn resolve(argument: &Path, repository: Repository, revision: &str, path: &Path) -> Result<Self> {
        let name = shown(argument);
        let revision = match (repository.revision(revision), argument.exists()) {
            (Err(Failure::Other(_)), true) => return Ok(Self::on_disk(argument)),
            (_, true) => {
                let advice = format!("write ./{name} for the one, or the revision in full, as in refs/heads/main");
                return Err(Error::Input(format!("{name} is both a path and a git revision; {advice}")));
            }
            (Err(failure @ Failure::Ambiguous), false) => return Err(file_error(argument, failure)),
            (Err(failure), false) => {
                return Err(Error::Input(format!("{name} is neither a folder nor a git revision: {failure}")));
            }
            (Ok(revision), false) => revision,
        };
        let Some(object) = revision.find(path).map_err(|failure| file_error(argument, failure))? else {
            return Err(file_error(
                argument,
                match split_revision(argument) {
                    Some(_) => {
                        "the revision has no such path; a path is from the repository's top, unless it starts with ./"
                    }
                    None => "the revision does not have the folder, so it has no tables to compare with",
                },
            ));
        };
        Ok(Self { path: argument.to_owned(), stored: Some(Stored { revision, path: path.to_owned(), object }) })
    }

    /// What it was called.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The tuned tables that it stands for, as [`discover()`](crate::discover()) finds them.
    pub fn tables(&self) -> Result<Vec<Table>> {
        let read = |file: &Self| {
            // A file's name gives its family, and the revision's name must not become a part of that.
            let path = match (split_revision(&file.path), &file.stored) {
                (Some((revision, path)), Some(_)) if path.components().count() == 1 => {
                    Path::new(&format!("{revision}:.")).join(path)
                }
                _ => file.path.clone(),
            };
            let sheet = Sheet::parse(&path, file.bytes()?).inspect(Sheet::warn_of_doubts)?;
            if sheet.columns().is_empty() {
                tracing::warn!("{} is empty", shown(&file.path));
            }
            Table::from_sheet(sheet, false).inspect(Table::warn_of_unknown_tag)
        };
        if self.is_file() {
            return Ok(vec![read(self)?]);
        }
        let mut files = self.csv_files()?;
        discover::keep_tables(&mut files, &self.path, |(_, file)| &file.path);
        files.iter().map(|(_, file)| read(file)).collect()
    }

    pub(crate) fn is_file(&self) -> bool {
        match &self.stored {
            Some(stored) => stored.object.size.is_some(),
            None => fs::metadata(&self.path).is_ok_and(|found| !found.is_dir()),
        }
    }

    /// The file with this name in a folder, if there is one.
    pub(crate) fn file(&self, name: &str) -> Result<Option<Self>> {
        let path = self.path.join(name);
        let Some(Stored { revision, path: folder, .. }) = &self.stored else {
            return Ok(Some(Self::on_disk(&path)).filter(Self::is_file));
        };
        let inner = folder.join(name);
        let object = revision.find(&inner).map_err(|failure| file_error(&path, failure))?;
        let stored = object.map(|object| Stored { revision: revision.clone(), path: inner, object });
        Ok(stored.map(|stored| Self { path, stored: Some(stored) }).filter(Self::is_file))
    }

    /// A file's bytes.
    pub(crate) fn bytes(&self) -> Result<Vec<u8>> {
        let Some(Stored { revision, object, .. }) = &self.stored else { return text::read_bytes(&self.path) };
        text::check_size(&self.path, object.size.unwrap_or(0))?;
        revision.read(object).map_err(|failure| file_error(&self.path, failure))
    }

    /// The CSV files in a folder and in its `model_configs/`, each with its path from the folder.
    pub(crate) fn csv_files(&self) -> Result<Vec<(String, Self)>> {
        let files = if self.stored.is_some() {
            let mut entries = self.stored_entries()?;
            if let Some(models) = entries.iter().find(|entry| entry.path.ends_with(MODEL_FOLDER) && !entry.is_file()) {
                entries.extend(models.stored_entries()?);
            }
            entries.into_iter().filter(Self::is_file).filter(|file| discover::is_csv(&file.path)).collect()
        } else {
            discover::csv_files(&self.path)?.iter().map(|file| Self::on_disk(file)).collect::<Vec<_>>()
        };
        let name =
            |file: &Self| file.path.strip_prefix(&self.path).unwrap_or(&file.path).to_string_lossy().into_owned();
        Ok(files.into_iter().map(|file| (name(&file), file)).collect())
    }

    /// The entries of a folder at a revision that may be tables, or the folder of the models' tables.
    fn stored_entries(&self) -> Result<Vec<Self>> {
        let Some(Stored { revision, path: folder, object }) = &self.stored else { return Ok(Vec::new()) };
        let failed = |failure| file_error(&self.path, failure);
        let mut entries = Vec::new();
        for (name, object) in revision.list(object).map_err(failed)? {
            if !discover::is_csv(&name) && name != Path::new(MODEL_FOLDER) {
                continue;
            }
            let (path, inner) = (self.path.join(&name), folder.join(&name));
            match if object.is_some() { object } else { revision.find(&inner).map_err(failed)? } {
                Some(object) => entries
                    .push(Self { path, stored: Some(Stored { revision: revision.clone(), path: inner, object }) }),
                None => tracing::warn!("{} is not read: it leads out of the repository", shown(&path)),
            }
        }
        Ok(entries)
    }
}

/// Splits `REV:PATH` at the first colon that is not in braces, as that of `main@{10:00}` is.
fn split_revision(argument: &Path) -> Option<(&str, &Path)> {
    let text = argument.to_str()?;
    let is_outside_braces = |at: &usize| text[..*at].matches('{').count() <= text[..*at].matches('}').count();
    let colon = text.match_indices(':').map(|(at, _)| at).find(is_outside_braces)?;
    Some((&text[..colon], Path::new(&text[colon + 1..])))
}
