//! `-o`: shape lists under AITER's names.

use std::fs;
use std::path::Path;

use tilehone_core::{Error, Result};
use tilehone_tables::{Key, shapes};

use crate::output;

/// Where the keys that only AITER runs go, so that `tune -i DIR` does not meet them.
const AITER_FOLDER: &str = "aiter";

fn names_a_file(place: &Path) -> bool {
    place.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("csv"))
}

/// Adds `keys` to the lists in a folder, or to one `.csv` file. Rows that are there already stay.
pub fn write(place: &Path, keys: &[Key]) -> Result<()> {
    let is_file = names_a_file(place);
    let folder = if is_file { place.parent().unwrap_or(place) } else { place };
    fs::create_dir_all(folder).map_err(|error| Error::Input(format!("{}: {error}", folder.display())))?;
    let written = match keys.first().map(Key::family) {
        Some(family) if is_file && keys.iter().any(|key| key.family() != family) => {
            let problem = "one file cannot hold the shapes of several families; give -o a folder";
            return Err(Error::Input(format!("{}: {problem}", place.display())));
        }
        Some(family) if is_file => vec![(place.to_owned(), shapes::append(place, family, keys)?)],
        _ => shapes::record(folder, keys)?,
    };
    for (path, added) in written {
        output::note(format_args!("added {added} shapes to {}", path.display()));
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

/// M at each power of two, up to the first that reaches `most`.
pub fn powers_of_two(key: &Key, most: usize) -> impl Iterator<Item = Key> {
    (0..=most.next_power_of_two().ilog2()).map(|power| key.with_tokens(1 << power))
}
