//! What a file is meant to hold, and whether its name and its present bytes agree with that.

use std::path::Path;

use crate::csv_line;
use crate::family::Family;
use crate::sheet::Sheet;

/// Extensions that name a format which we never write. Other names, such as those from `mktemp`, promise nothing.
#[rustfmt::skip]
const FOREIGN_EXTENSIONS: [&str; 31] = [
    "avif", "bmp", "eps", "gif", "jpeg", "jpg", "pdf", "png", "ps", "svgz", "tif", "tiff", "webp",
    "doc", "docx", "md", "ods", "pptx", "xls", "xlsx", "json", "jsonl", "parquet", "yaml", "yml",
    "bz2", "gz", "tar", "xz", "zip", "zst",
];
const PAGE_EXTENSIONS: [&str; 3] = ["html", "htm", "svg"];
const CSV_EXTENSIONS: [&str; 2] = ["csv", "tsv"];

/// What an [`OutputFile`](crate::OutputFile) holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Content {
    /// A tuned table.
    Table,
    /// A shape list.
    ShapeList,
    /// HTML or SVG.
    Page,
    /// Any other CSV, such as a run's report. A file of the same kind is known by having all these columns.
    Results(&'static [&'static str]),
}

impl Content {
    const fn noun(self) -> &'static str {
        match self {
            Self::Table => "a tuned table",
            Self::ShapeList => "a shape list",
            Self::Page => "an HTML or SVG page",
            Self::Results(_) => "a CSV file of results",
        }
    }

    /// Refuses a name that promises something else.
    pub(super) fn check_name(self, path: &Path) -> Result<(), String> {
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        let (name, noun) = (extension.as_str(), self.noun());
        let (ours, others) =
            if self == Self::Page { (".html or .svg", &CSV_EXTENSIONS[..]) } else { (".csv", &PAGE_EXTENSIONS[..]) };
        if FOREIGN_EXTENSIONS.contains(&name) || others.contains(&name) {
            return Err(format!("its name ends in .{name}, but the output is {noun}; end the name in {ours}"));
        }
        match Family::of_file(path) {
            Some(family) if name == "csv" && self == Self::ShapeList => {
                Err(format!("its name makes it a table of {family}, but the output is {noun}"))
            }
            _ => Ok(()),
        }
    }

    /// Refuses a file that starts with these bytes, unless it is empty or holds this kind of content.
    pub(crate) fn check_start(self, path: &Path, start: &[u8]) -> Result<(), String> {
        let sheet = Sheet::parse(path, start.to_vec()).ok();
        if sheet.as_ref().is_some_and(|sheet| sheet.columns().is_empty() || self.describes(sheet)) {
            return Ok(());
        }
        let known = [Self::Page, Self::Table, Self::ShapeList];
        let found = known.into_iter().find(|other| sheet.as_ref().is_some_and(|sheet| other.describes(sheet)));
        let (found, wanted) = (found.map_or("something else", Self::noun), self.noun());
        Err(format!("it holds {found}, not {wanted}; name another file, or delete this one"))
    }

    pub(crate) fn describes(self, sheet: &Sheet) -> bool {
        let has = |column: &&str| sheet.column(column).is_some();
        match self {
            Self::Table => ["kernelName", "kernelName1", "BV"].iter().any(has),
            Self::ShapeList => {
                let holds_results =
                    has(&"kernel") && sheet.columns().iter().any(|name| name == "us" || name.ends_with("_us"));
                let has_a_key = Family::ALL.into_iter().any(|family| family.key_columns().iter().all(has));
                has_a_key && !holds_results && !Self::Table.describes(sheet)
            }
            Self::Page => {
                let start = sheet.text().trim_start().as_bytes();
                let starts_with =
                    |tag: &str| start.get(..tag.len()).is_some_and(|s| s.eq_ignore_ascii_case(tag.as_bytes()));
                ["<!doctype html", "<html", "<svg"].into_iter().any(starts_with)
            }
            Self::Results(columns) => {
                let header = csv_line::split(sheet.text().lines().next().unwrap_or_default(), b',');
                columns.iter().all(|&column| header.iter().any(|name| name == column))
            }
        }
    }
}
