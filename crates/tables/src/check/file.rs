//! The rules on a file as a whole: its bytes, conflict markers and header.

use std::collections::HashSet;

use tilehone_core::Result;

use super::finding::{Finding, Rule};
use super::tree::Tree;
use crate::cell::{Kind, same_name};
use crate::csv_line;
use crate::escape::quoted;
use crate::family::Family;
use crate::sheet::Sheet;
use crate::table::Table;
use crate::text::{self, StoredText};

/// The table, if its rows can be read.
pub(super) fn open(
    tree: &Tree,
    name: &str,
    bytes: &[u8],
    family: Family,
    findings: &mut Vec<Finding>,
) -> Result<Option<Table>> {
    let path = tree.root().join(name);
    let bad_header = |message: String| Finding::new(Rule::BadHeader, name, 1, message);
    let Ok(stored) = StoredText::decode(&path, bytes.to_vec()) else {
        findings
            .push(bad_header("the file has NUL bytes, so it is not UTF-8 text".into()).help("save it as UTF-8 CSV"));
        return Ok(None);
    };
    let has_mark = stored.has_mark();
    let sheet = Sheet::from_text(&path, stored)?;
    if has_mark || sheet.text().contains('\r') {
        let what = if has_mark { "a byte order mark" } else { "carriage returns" };
        let finding = Finding::new(Rule::LineEnding, name, 1, format!("the file has {what}"));
        findings.push(finding.help("save it as UTF-8 with no mark, and end its lines with LF"));
    }

    let before = findings.len();
    let is_marker =
        |line: &str| line.as_bytes().first_chunk::<7>().is_some_and(|start| b"<=>|".map(|c| [c; 7]).contains(start));
    findings.extend(text::lines(sheet.text()).filter(|line| is_marker(line.text)).map(|line| {
        Finding::new(Rule::ConflictMarker, name, line.number, "a merge left this conflict marker")
            .help("keep the rows that belong, and delete the markers")
    }));
    if findings.len() > before {
        return Ok(None);
    }

    let table = header_fault(&sheet, family).map_or_else(|| Table::new(sheet, family).map_err(|e| e.to_string()), Err);
    Ok(table.map_err(|fault| findings.push(bad_header(fault))).ok())
}

/// What keeps AITER from finding its columns in line 1.
fn header_fault(sheet: &Sheet, family: Family) -> Option<String> {
    if sheet.columns().is_empty() {
        return Some("the file is empty, but must start with a header".into());
    }
    if let Some(fault) = sheet.foreign_form() {
        return Some(fault);
    }
    let names = csv_line::split(sheet.header()?.text, b',');
    let mut seen = HashSet::new();
    if let Some(position) = names.iter().position(|name| name.is_empty()) {
        return Some(format!("column {} has no name", position + 1));
    }
    if let Some(name) = names.iter().find(|&name| !seen.insert(name.as_ref())) {
        return Some(format!("the column {} appears twice", quoted(name)));
    }
    let required = required_columns(family);
    let misspelt = names.iter().filter(|name| !required.contains(&name.as_ref())).find_map(|name| {
        let optional = Kind::known(name).map(|(_, usual)| usual).filter(|usual| usual.len() > 1);
        let usual = required.iter().copied().find(|usual| same_name(usual, name)).or(optional)?;
        (usual != name).then(|| format!("the column {} must be spelled `{usual}`", quoted(name)))
    });
    let missing: Vec<&str> = required.iter().copied().filter(|name| !seen.contains(name)).collect();
    misspelt.or_else(|| {
        (!missing.is_empty()).then(|| format!("the header lacks {}, which {family} needs", missing.join(", ")))
    })
}

pub(super) fn required_columns(family: Family) -> Vec<&'static str> {
    use Family::{A8w8Preshuffled, Bf16, Blockscale, BlockscalePreshuffled, Fhmoe, Fmoe, MxscaleBatched};

    let mut columns = [family.key_columns(), family.kernel_columns()].concat();
    columns.extend(family.has_cu_num().then_some("cu_num"));
    columns.extend(match family {
        Blockscale | BlockscalePreshuffled | A8w8Preshuffled | Bf16 | MxscaleBatched => Some("libtype"),
        Fmoe | Fhmoe => Some("block_m"),
        _ => None,
    });
    columns
}
