//! Which table each shape's rows belong in, and which rows are there already.

use std::path::{Path, PathBuf};

use tilehone_core::{Error, Result};
use tilehone_tables::{Family, Origin, Sheet, Table, Tables, discover};
use tracing::subscriber::{NoSubscriber, with_default};

const MODEL_FOLDER: &str = "model_configs";

/// What `-o` names.
pub enum Destination {
    File(PathBuf),
    /// A tables folder, which gets a file per shape list.
    Folder(PathBuf),
}

impl Destination {
    /// Of a `:`-separated list, as AITER takes, the first path is the one written.
    pub fn new(output: &Path) -> Result<Self> {
        let first = if output.exists() { Some(output.to_owned()) } else { std::env::split_paths(output).next() };
        let path = first.filter(|path| !path.as_os_str().is_empty());
        let path = path.ok_or_else(|| Error::Input("-o must name a table or a folder".into()))?;
        let looks_like_folder = path.extension().is_none() || path.as_os_str().as_encoded_bytes().ends_with(b"/");
        let is_folder = if path.exists() { path.is_dir() } else { looks_like_folder };
        Ok(if is_folder { Self::Folder(path) } else { Self::File(path) })
    }

    /// The table for the shapes of `family` in `list`.
    pub fn table_for(&self, list: &Path, family: Family) -> PathBuf {
        match self {
            Self::File(file) => file.clone(),
            Self::Folder(folder) => {
                let name = table_name(list, family);
                let is_base = name == format!("{}.csv", family.name());
                if is_base || folder.ends_with(MODEL_FOLDER) {
                    folder.join(name)
                } else {
                    folder.join(MODEL_FOLDER).join(name)
                }
            }
        }
    }

    /// Whether this is a file among a folder's model tables that discovery would not find there.
    pub fn is_hidden(&self) -> bool {
        matches!(self, Self::File(file) if parent(file).ends_with(MODEL_FOLDER) && Family::of_file(file).is_none())
    }

    /// Whether the row at `origin` may be replaced.
    pub fn holds(&self, origin: &Origin) -> bool {
        match self {
            Self::File(file) => same_file(file, &origin.path),
            Self::Folder(_) => true,
        }
    }

    /// Adds the destination's rows, and those of the tables folder that it lies in, to `tables`.
    pub fn read_over(&self, tables: Tables, preshuffle: bool) -> Result<Tables> {
        let (file, folder) = match self {
            Self::File(file) => (Some(file.as_path()), parent(file)),
            Self::Folder(folder) => (None, folder.as_path()),
        };
        let is_model_folder = folder.canonicalize().is_ok_and(|real| real.ends_with(MODEL_FOLDER));
        let folder = match folder {
            _ if folder.ends_with(MODEL_FOLDER) => parent(folder).to_owned(),
            _ if is_model_folder => folder.join(".."),
            _ => folder.to_owned(),
        };
        // The folder may be a scratch one, where names that discovery passes over deserve no warning.
        let mut others = with_default(NoSubscriber::new(), || discover(&[folder])).unwrap_or_default();
        others.retain(|other| Family::of_file(other).is_some_and(Family::is_ours));
        others.retain(|other| file.is_none_or(|file| !same_file(file, other)));
        let own = file.filter(|file| file.exists()).map(|file| Table::from_sheet(Sheet::read(file)?, preshuffle));
        let own = own.transpose()?.map(Ok);
        Ok(tables.with_tables(own.into_iter().chain(others.iter().map(|other| Table::read(other)))))
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub fn same_file(one: &Path, other: &Path) -> bool {
    one == other || one.canonicalize().is_ok_and(|one| other.canonicalize().is_ok_and(|other| one == other))
}

/// A file name that discovery takes for a table of `family`, and that keeps the model's name from the list's.
pub fn table_name(list: &Path, family: Family) -> String {
    let stem = list.file_stem().unwrap_or_default().to_string_lossy();
    let direct = format!("{}.csv", stem.replace("untuned", "tuned"));
    if Family::of_file(Path::new(&direct)) == Some(family) {
        return direct;
    }
    let is_generic = |word: &str| {
        let generic = ["", "untuned", "tuned", "gemm", "fmoe", "moe", "a8w8", "blockscale", "bpreshuffle", "shapes"];
        generic.into_iter().chain(family.name().split('_')).any(|generic| generic.eq_ignore_ascii_case(word))
    };
    let stem = stem.replace("untuned", "_");
    let words = stem.trim_start_matches('.').split('_').filter(|word| !is_generic(word));
    format!("{}.csv", words.chain([family.name()]).collect::<Vec<_>>().join("_"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_s_table_is_named_so_that_discovery_finds_it() {
        let family = |name| Family::of_file(Path::new(name)).unwrap();
        for (list, table) in [
            ("dsv4_untuned_gemm.csv", "dsv4_a8w8_blockscale_tuned_gemm.csv"),
            ("dsv4_untuned_gemm.csv", "dsv4_a8w8_blockscale_bpreshuffle_tuned_gemm.csv"),
            ("a8w8_blockscale_untuned_gemm.csv", "a8w8_blockscale_tuned_gemm.csv"),
            ("a8w8_blockscale_untuned_gemm_glm5.2.csv", "a8w8_blockscale_tuned_gemm_glm5.2.csv"),
            ("a8w8_blockscale_untuned_gemm_glm5.2.csv", "glm5.2_a8w8_blockscale_bpreshuffle_tuned_gemm.csv"),
            ("kimi_tp2_untuned_fmoe.csv", "kimi_tp2_tuned_fmoe.csv"),
            ("llama70B_untuned_gemm_bf16.csv", "llama70B_bf16_tuned_gemm.csv"),
            ("myuntuned.CSV", "my_tuned_fmoe.csv"),
            ("shapes.csv", "tuned_fmoe.csv"),
        ] {
            assert_eq!(table_name(Path::new(list), family(table)), table);
        }
    }
}
