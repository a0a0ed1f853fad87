//! `-o`: shape lists under AITER's names.

use std::fs;
use std::path::Path;

use tilehone_core::{Error, Result};
use tilehone_tables::escape::shown;
use tilehone_tables::{Key, is_stream, shapes};

use crate::output;

/// Where the keys that only AITER runs go, so that `tune -i DIR` does not meet them.
const AITER_FOLDER: &str = "aiter";

fn names_a_file(place: &Path) -> bool {
    is_stream(place) || place.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("csv"))
}

/// Adds `keys` to the lists in a folder, or to one `.csv` file or stream. Rows that are there already stay.
pub fn write(place: &Path, keys: &[Key]) -> Result<()> {
    let is_file = names_a_file(place);
    if !is_file {
        fs::create_dir_all(place).map_err(|error| Error::Input(format!("{}: {error}", shown(place))))?;
    }
    let written = match keys.first().map(Key::family) {
        Some(family) if is_file && keys.iter().any(|key| key.family() != family) => {
            let problem = "one file cannot hold the shapes of several families; give -o a folder";
            return Err(Error::Input(format!("{}: {problem}", shown(place))));
        }
        Some(family) if is_file => vec![(place.to_owned(), shapes::append(place, family, keys)?)],
        _ => shapes::record(place, keys)?,
    };
    for (path, added) in written {
        output::note(format_args!("added {added} shapes to {}", shown(&path)));
    }
    Ok(())
}

/// As [`write`], but in a folder the keys that tilehone does not run go to [`AITER_FOLDER`].
pub fn write_apart(place: &Path, keys: Vec<Key>) -> Result<()> {
    if names_a_file(place) {
        return write(place, &keys);
    }
    let (ours, others): (Vec<Key>, Vec<Key>) = keys.into_iter().partition(|key| key.problem().is_ok());
    write(place, &ours)?;
    if others.is_empty() { Ok(()) } else { write(&place.join(AITER_FOLDER), &others) }
}
