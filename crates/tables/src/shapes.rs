//! Shape lists: the tuner's input, and the output of `shapes`, `coverage` and `TILEHONE_RECORD`.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use tilehone_core::{Error, Problem, Result, WeightFormat};

use crate::discover::{csv_files, expand, file_name, is_shape_list};
use crate::edit::{self, Edits};
use crate::family::Family;
use crate::key::Key;
use crate::origin::{Origin, file_error};
use crate::output_file::{Content, OutputFile};
use crate::sheet::{Record, Sheet};

/// A row of a shape list.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Listed {
    /// The shape.
    pub key: Key,
    /// Where it first appears.
    pub origin: Origin,
}

/// The shape lists among `paths`. A folder stands for the CSV files in it and in its `model_configs/` that have
/// `untuned` in their names or, if none has, for all that are not tuned tables.
pub fn files(paths: &[impl AsRef<Path>]) -> Result<Vec<PathBuf>> {
    expand(paths, |folder| {
        let mut files = csv_files(folder)?;
        let any_named = files.iter().any(|path| is_shape_list(path));
        files.retain(|path| if any_named { is_shape_list(path) } else { Family::of_file(path).is_none() });
        if files.is_empty() {
            return Err(file_error(folder, "the folder has no shape list, such as `a8w8_blockscale_untuned_gemm.csv`"));
        }
        Ok(files)
    })
}

/// The shapes in files and folders, in order and each once. A tuned table is read as the list of its keys.
/// A GEMM list is of pre-shuffled weights if `preshuffle` is set or its name says `bpreshuffle`.
pub fn read(paths: &[impl AsRef<Path>], preshuffle: bool) -> Result<Vec<Listed>> {
    let mut listed = Vec::new();
    for file in files(paths)? {
        listed.extend(parse(&Sheet::read(&file)?, preshuffle)?);
    }
    let mut seen = HashSet::new();
    listed.retain(|shape| seen.insert(shape.key.clone()));
    Ok(listed)
}

/// As [`read`], for a list that must hold only problems that we run.
pub fn read_problems(paths: &[impl AsRef<Path>], preshuffle: bool) -> Result<Vec<(Problem, Origin)>> {
    read_problems_as(paths, preshuffle, None)
}

/// As [`read_problems`], with the weights of every shape taken to be in this format, if one is given.
pub fn read_problems_as(
    paths: &[impl AsRef<Path>],
    preshuffle: bool,
    weights: Option<WeightFormat>,
) -> Result<Vec<(Problem, Origin)>> {
    let mut problems = Vec::new();
    let mut seen = HashSet::new();
    for shape in read(paths, preshuffle)? {
        let problem = weights.map_or_else(|| shape.key.problem(), |weights| shape.key.problem_in(weights));
        let problem = problem.map_err(|error| Error::Unsupported(format!("{}: {error}", shape.origin)))?;
        if seen.insert(problem) {
            problems.push((problem, shape.origin));
        }
    }
    Ok(problems)
}

/// Every row of one list, repeats included.
pub fn parse(sheet: &Sheet, preshuffle: bool) -> Result<Vec<Listed>> {
    rows(sheet, family_of(sheet, preshuffle))
}

pub(crate) fn family_of(sheet: &Sheet, preshuffle: bool) -> Family {
    // The header gives the operator. The name can only choose among the families that have such a header.
    let by_header = Family::of_header(sheet, preshuffle);
    let has_columns = |family: &Family| {
        family
            .key_columns()
            .iter()
            .all(|column| sheet.column(column).is_some() || usual_cell(*family, column).is_some())
    };
    let name = file_name(sheet.path()).replace("untuned", "tuned");
    let by_name = Family::of_file(Path::new(&name)).filter(has_columns);
    let fits = |family: &Family| !family.is_block_scale() && (*family != Family::Bf16 || by_header.is_block_scale());
    by_name.filter(fits).unwrap_or(by_header)
}

/// What a column holds where a list may leave it out. Some of AITER's own lists predate `bpreshuffle`.
fn usual_cell(family: Family, column: &str) -> Option<&'static str> {
    match (family, column) {
        (Family::Bf16, "bias" | "scaleAB" | "bpreshuffle") => Some("False"),
        (Family::Bf16, "dtype" | "outdtype") => Some("torch.bfloat16"),
        _ => None,
    }
}

pub(crate) fn rows(sheet: &Sheet, family: Family) -> Result<Vec<Listed>> {
    each_row(sheet, family)?.collect()
}

/// Each row, or the file and line of one that cannot be read.
pub(crate) fn each_row(sheet: &Sheet, family: Family) -> Result<impl Iterator<Item = Result<Listed>>> {
    let what = if family.is_moe() { "a list of MoE shapes" } else { "a list of GEMM shapes" };
    let is_left_out = |column: &&str| sheet.column(column).is_none() && usual_cell(family, column).is_some();
    sheet.require(&Vec::from_iter(family.key_columns().iter().copied().filter(|column| !is_left_out(column))), what)?;
    let place = |column: &str| sheet.column(column).or_else(|| sheet.column("dtype").filter(|_| column == "outdtype"));
    let columns: Vec<_> =
        family.key_columns().iter().map(|column| (place(column), usual_cell(family, column))).collect();
    let kinds = Key::kinds(family);
    let read = move |record: Record<'_>| {
        sheet.check_width(&record)?;
        let origin = sheet.origin(record.line);
        let cells = columns.iter().map(|&(at, usual)| at.map(|at| record.cell(at)).or(usual).unwrap_or_default());
        match Key::read(family, &kinds, cells) {
            Ok(key) => Ok(Listed { key, origin }),
            Err(_) if columns.iter().any(|&(at, _)| at >= Some(record.cells.len())) => Err(sheet.wrong_width(&record)),
            Err(problem) => Err(origin.error(problem)),
        }
    };
    Ok(sheet.records().map(read))
}

/// Adds the keys of `family` that a list lacks, less empty batches. Returns how many those were.
pub fn append(path: &Path, family: Family, keys: &[Key]) -> Result<usize> {
    let mut added = 0;
    OutputFile::open(path, Content::ShapeList)?.update(|old| {
        let new;
        (new, added) = extended(path, old, family, keys)?;
        Ok(new)
    })?;
    Ok(added)
}

/// Adds each key to its family's list in `folder`. Returns those lists, each with the number of rows that it gained.
pub fn record(folder: &Path, keys: &[Key]) -> Result<Vec<(PathBuf, usize)>> {
    let families = Family::ALL.into_iter().filter(|&family| keys.iter().any(|key| key.family() == family));
    families
        .map(|family| {
            let path = list_in(folder, family);
            append(&path, family, keys).map(|added| (path, added))
        })
        .collect()
}

/// The path of a family's list in `folder`.
pub(crate) fn list_in(folder: &Path, family: Family) -> PathBuf {
    folder.join(format!("{}.csv", family.untuned_name()))
}

/// A list's bytes with the keys of `family` that it lacks, and how many those are.
pub(crate) fn extended(path: &Path, old: Vec<u8>, family: Family, keys: &[Key]) -> Result<(Vec<u8>, usize)> {
    let sheet = edit::open(path, old, &family.key_columns().join(","))?;
    let mut seen: HashSet<Key> = rows(&sheet, family)?.into_iter().map(|shape| shape.key).collect();
    let before = seen.len();
    let mut edits = Edits::new(&sheet);
    let is_listable = |key: &&Key| key.family() == family && (key.tokens() > 0 || family.token_column().is_none());
    for key in keys.iter().filter(is_listable).filter(|&key| seen.insert(key.clone())) {
        add_row(&mut edits, key);
    }
    Ok((edits.finish(), seen.len() - before))
}

/// Adds a row at the end of a list, in the order of its columns.
pub(crate) fn add_row(edits: &mut Edits<'_>, key: &Key) {
    let sheet = edits.sheet();
    let mut cells = vec![String::new(); sheet.columns().len()];
    for (name, cell) in key.spelled_cells() {
        if let Some(column) = sheet.column(name) {
            cells[column] = cell;
        }
    }
    edits.append(edits.line(&cells));
}
