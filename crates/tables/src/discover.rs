//! Finds tables by their file names.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use tilehone_core::{Error, Result};

use crate::escape::shown;
use crate::family::Family;
use crate::origin::file_error;

pub(crate) const MODEL_FOLDER: &str = "model_configs";

/// The files and folders that `TILEHONE_TABLES` lists. Each must exist.
pub fn paths_from_env() -> Result<Vec<PathBuf>> {
    let list = env::var_os("TILEHONE_TABLES").unwrap_or_default();
    let paths = env::split_paths(&list).filter(|path| !path.as_os_str().is_empty());
    paths
        .map(|path| match fs::metadata(&path) {
            Ok(_) => Ok(path),
            Err(error) => Err(Error::Input(format!("TILEHONE_TABLES: {}: {error}", shown(&path)))),
        })
        .collect()
}

/// The tuned tables among `paths`, each once. A file stands for itself. A folder stands for the files in it and in
/// its `model_configs/` whose names give a family: base files first, then the others in byte order.
pub fn discover(paths: &[impl AsRef<Path>]) -> Result<Vec<PathBuf>> {
    expand(paths, |folder| {
        let mut files = csv_files(folder)?;
        keep_tables(&mut files, folder, |path| path);
        Ok(files)
    })
}

/// Keeps those of a folder's CSV files whose names give a family, and puts the base files first.
pub(crate) fn keep_tables<T>(files: &mut Vec<T>, folder: &Path, path_of: impl Fn(&T) -> &Path) {
    const EXAMPLE: &str = "a8w8_blockscale_tuned_gemm_MODEL.csv";
    files.retain(|file| {
        let (path, is_table) = (path_of(file), Family::of_file(path_of(file)).is_some());
        if !is_table && file_name(path).contains("tuned") && !is_shape_list(path) {
            tracing::warn!("{} is not read: its name must hold one family's, as in `{EXAMPLE}`", shown(path));
        }
        is_table
    });
    files.sort_by_key(|file| !(path_of(file).parent() == Some(folder) && is_base_file(path_of(file))));
}

/// `paths`, with each folder replaced by the files that `list` finds in it, and with no file twice.
pub(crate) fn expand(paths: &[impl AsRef<Path>], list: impl Fn(&Path) -> Result<Vec<PathBuf>>) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths.iter().map(AsRef::as_ref) {
        if fs::metadata(path).map_err(|error| file_error(path, error))?.is_dir() {
            files.extend(list(path)?);
        } else {
            files.push(path.to_owned());
        }
    }
    let mut seen = HashSet::new();
    files.retain(|file| seen.insert(fs::canonicalize(file).unwrap_or_else(|_| file.clone())));
    Ok(files)
}

/// The CSV files in `folder`, then those in its `model_configs/`, each in byte order. Hidden files are left out.
pub(crate) fn csv_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let list = |folder: &Path| -> io::Result<Vec<PathBuf>> {
        let mut files = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        files.retain(|path| is_csv(path) && !path.is_dir());
        files.sort();
        Ok(files)
    };
    let mut files = list(folder).map_err(|error| file_error(folder, error))?;
    let models = folder.join(MODEL_FOLDER);
    if models.is_dir() {
        files.extend(list(&models).map_err(|error| file_error(&models, error))?);
    }
    Ok(files)
}

pub(crate) fn file_name(path: &Path) -> std::borrow::Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}

pub(crate) fn is_csv(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("csv")) && !file_name(path).starts_with('.')
}

pub(crate) fn is_shape_list(path: &Path) -> bool {
    file_name(path).contains("untuned")
}

pub(crate) fn is_base_file(path: &Path) -> bool {
    Family::of_file(path).is_some_and(|family| file_name(path).strip_suffix(".csv") == Some(family.name()))
}
