//! The keys in server logs, which are read as streams because they can be of any size.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytes;
use tilehone_core::{Error, Result};
use tilehone_models::parse_log_line;
use tilehone_tables::{Key, text};

use crate::output;

const MOST_WARNINGS: usize = 10;

#[derive(Default)]
struct Scan {
    /// Each key, and whether every lookup of it found a tuned row.
    keys: BTreeMap<Key, bool>,
    unfamiliar_tables: BTreeSet<String>,
    unreadable: usize,
}

/// Each key that the logs show, by family, shape and token count, with whether it was always tuned.
pub fn read(paths: &[PathBuf], misses_only: bool) -> Result<Vec<(Key, bool)>> {
    let mut scan = Scan::default();
    for path in paths {
        let outcome = if path == Path::new("-") {
            scan.stream(path, io::stdin().lock())
        } else {
            File::open(path).and_then(|file| scan.stream(path, file))
        };
        outcome.map_err(|error| Error::Input(format!("{}: {error}", path.display())))?;
    }
    if scan.unreadable > MOST_WARNINGS {
        output::note(format_args!("warning: {} lookups in all could not be read", scan.unreadable));
    }
    for table in &scan.unfamiliar_tables {
        let table = text::printable(table);
        output::note(format_args!("warning: the name `{table}` gives no family; assuming a8w8_blockscale"));
    }
    if scan.keys.is_empty() {
        let names: Vec<String> = paths.iter().map(|path| path.display().to_string()).collect();
        return Err(Error::Input(format!(
            "{}: no line shows a lookup\nhelp: both libraries log to standard error; tuned lookups appear only under \
             AITER_LOG_TUNED_CONFIG=1 or TILEHONE_LOG=info",
            names.join(", ")
        )));
    }
    Ok(scan.keys.into_iter().filter(|&(_, tuned)| !(misses_only && tuned)).collect())
}

impl Scan {
    fn stream(&mut self, path: &Path, bytes: impl Read) -> io::Result<()> {
        let mut reader = BufReader::new(DecodeReaderBytes::new(bytes));
        let (mut line, mut number) = (Vec::new(), 1);
        // A progress bar makes one endless line, which is read in pieces that end at a carriage return.
        let mut limited = reader.by_ref().take(text::MAX_LINE_BYTES as u64);
        while limited.read_until(b'\n', &mut line)? > 0 || !line.is_empty() {
            let is_cut = limited.limit() == 0 && !line.ends_with(b"\n");
            let end = line.iter().rposition(|&byte| byte == b'\r').filter(|_| is_cut).map_or(line.len(), |at| at + 1);
            self.line(path, number, &String::from_utf8_lossy(&line[..end]));
            number += usize::from(!is_cut);
            line.drain(..end);
            limited.set_limit(text::MAX_LINE_BYTES as u64);
        }
        Ok(())
    }

    fn line(&mut self, path: &Path, number: usize, line: &str) {
        for sighting in parse_log_line(line) {
            let added = sighting.and_then(|sighting| {
                if sighting.key[0].1 == "0" {
                    return Ok(()); // An empty batch runs no kernel.
                }
                let key = Key::new(sighting.family.parse()?, sighting.key.iter().map(|(_, cell)| cell))?;
                *self.keys.entry(key).or_insert(true) &= sighting.tuned;
                self.unfamiliar_tables.extend(sighting.unfamiliar_table);
                Ok(())
            });
            if let Err(error) = added {
                self.unreadable += 1;
                if self.unreadable <= MOST_WARNINGS {
                    output::note(format_args!("warning: {}:{number}: {error}", path.display()));
                }
            }
        }
    }
}
