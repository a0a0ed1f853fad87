//! Joins shape lists.

use tilehone_core::{Error, Result};

use super::rows::{Merged, plain_sheet, usual_header};
use crate::csv_line;
use crate::edit::Edits;
use crate::escape::shown;
use crate::family::Family;
use crate::origin::file_error;
use crate::shapes;
use crate::sheet::Sheet;

/// The first list as plain CSV, with the shapes of the others that it lacks.
pub(super) fn merge(lists: &[Sheet]) -> Result<Merged> {
    let first = lists.first().ok_or_else(|| Error::Input("there is no shape list to merge".into()))?;
    let family = shapes::family_of(first, false);
    let mut keys = Vec::new();
    for list in &lists[1..] {
        if shapes::family_of(list, false) != family {
            let problem = format_args!("its shapes are not of {family}, as those of {} are", shown(first.path()));
            return Err(file_error(list.path(), problem));
        }
        keys.extend(shapes::rows(list, family)?.into_iter().map(|shape| shape.key));
    }
    let (bytes, added) = shapes::extended(first.path(), plain(first, family)?, family, &keys)?;
    Ok(Merged { bytes, family, rows: first.records().count() + added, dropped: keys.len() - added })
}

/// A list as AITER reads it. Lines that need no change stay byte for byte.
fn plain(list: &Sheet, family: Family) -> Result<Vec<u8>> {
    let header = usual_header([list], family);
    let shapes = shapes::rows(list, family)?;
    let (is_plain, blank) = (list.is_plain_with(&header), plain_sheet(list, &header)?);
    let mut edits = Edits::new(if is_plain { list } else { &blank });
    if is_plain {
        list.all_records().filter(|record| !list.is_row(record)).for_each(|record| edits.replace(&record, None));
    }
    let columns: Vec<_> = header.iter().filter_map(|name| Some((name, list.column(name)?))).collect();
    for (record, shape) in list.records().zip(shapes) {
        let key: Vec<_> = shape.key.spelled_cells().collect();
        let cell = |&(name, at): &(&String, usize)| {
            key.iter().find(|(column, _)| column == name).map_or(record.cell(at), |(_, cell)| cell)
        };
        let cells: Vec<&str> = columns.iter().map(cell).collect();
        if !is_plain {
            edits.append(edits.line(&cells));
        } else if csv_line::padded_text(record.text).is_some() || cells.iter().zip(&record.cells).any(|(a, b)| a != b) {
            edits.replace(&record, Some(edits.line(&cells)));
        }
    }
    Ok(edits.finish())
}
