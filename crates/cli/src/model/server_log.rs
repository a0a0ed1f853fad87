//! The keys in server logs, which are read as streams because they can be of any size.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytes;
use flate2::bufread::MultiGzDecoder;
use tilehone::coverage::key_of;
use tilehone_core::{Error, Result};
use tilehone_models::{Model, Shape, Sighting, parse_log_line};
use tilehone_tables::escape::{quoted, shown};
use tilehone_tables::{Family, Key};

use crate::output;

const MOST_WARNINGS: usize = 10;
/// A progress bar makes one endless line, which is read in pieces of this size.
const PIECE_BYTES: u64 = 1 << 20;
/// Each piece repeats this much of the one before, which is more than any message has.
const OVERLAP_BYTES: usize = 16 << 10;
const GZIP: &[u8] = b"\x1f\x8b";
/// How the files of other compressors begin, and the command that unpacks each.
const ARCHIVES: [(&[u8], &str); 4] =
    [(b"\x28\xb5\x2f\xfd", "zstdcat"), (b"\xfd7zXZ", "xzcat"), (b"BZh9", "bzcat"), (b"PK\x03\x04", "unzip -p")];

/// What logs show. Each entry says whether every lookup of it found a tuned row.
#[derive(Default)]
pub struct Lookups {
    /// Keys by family, shape and token count. A key with no tokens comes from a line that gives none.
    pub keys: BTreeMap<Key, bool>,
    /// The `inter_dim` and `expert` of the MoE layers for which an engine's own line gives no more than those.
    pub partial: BTreeMap<(usize, usize), bool>,
}

#[derive(Default)]
struct Scan {
    found: Lookups,
    unfamiliar_tables: BTreeSet<String>,
    skipped: usize,
}

/// Reads logs. `model` gives what an engine's own lines leave out of a MoE's key.
pub fn read(paths: &[PathBuf], misses_only: bool, model: Option<&Model>) -> Result<Lookups> {
    let mut scan = Scan::default();
    for path in paths {
        let outcome = if path == Path::new("-") {
            scan.stream(path, io::stdin().lock())
        } else {
            File::open(path).and_then(|file| scan.stream(path, BufReader::new(file)))
        };
        outcome.map_err(|error| Error::Input(format!("{}: {error}", shown(path))))?;
    }
    if scan.skipped > MOST_WARNINGS {
        output::note(format_args!("warning: {} lookups in all could not be read", scan.skipped));
    }
    for table in &scan.unfamiliar_tables {
        output::note(format_args!("warning: {table}"));
    }
    let mut found = scan.found;
    if found.keys.is_empty() && found.partial.is_empty() {
        let names = paths.iter().map(|path| shown(path)).collect::<Vec<_>>().join(", ");
        return Err(Error::Input(if scan.skipped > 0 {
            format!("{names}: none of the lookups could be read")
        } else {
            format!(
                "{names}: no line shows a lookup\nhelp: both libraries log to standard error; tuned lookups appear \
                 only under AITER_LOG_TUNED_CONFIG=1 or TILEHONE_LOG=info"
            )
        }));
    }
    found.keys.retain(|_, &mut tuned| !(misses_only && tuned));
    found.partial.retain(|_, &mut tuned| !(misses_only && tuned));
    if let Some(model) = model {
        found.complete(model)?;
    }
    Ok(found)
}

impl Lookups {
    /// Turns the partial keys into whole ones, with the other sizes and the format of the model's experts.
    fn complete(&mut self, model: &Model) -> Result<()> {
        for ((inter_dim, expert), tuned) in std::mem::take(&mut self.partial) {
            let mut keys = Vec::new();
            for layer in &model.layers {
                let (Shape::Moe { expert: routed, topk, .. }, Some(key)) = (layer.shape, key_of(model, layer)) else {
                    continue;
                };
                // One more expert than a rank's share is the shared expert, which every token visits too.
                let is_fused = !routed.is_multiple_of(expert) && routed.is_multiple_of(expert - 1);
                let mut key = key.with_tokens(0);
                for (column, size) in
                    [("inter_dim", inter_dim), ("expert", expert), ("topk", topk + usize::from(is_fused))]
                {
                    key = key.with(column, &size.to_string())?;
                }
                keys.push(key);
            }
            if keys.is_empty() {
                let sizes = format!("inter_dim={inter_dim} expert={expert}");
                return Err(Error::Input(format!(
                    "the log has experts ({sizes}), but the model has none that a table can hold"
                )));
            }
            for key in keys {
                *self.keys.entry(key).or_insert(true) &= tuned;
            }
        }
        Ok(())
    }

    /// Says what the partial keys lack, if there are any.
    pub fn incomplete(&self) -> Option<String> {
        let (inter_dim, expert) = self.partial.keys().next()?;
        Some(format!(
            "the engine's line for the experts with inter_dim={inter_dim} expert={expert} gives no model_dim or topk; \
             name the model as well as the log"
        ))
    }
}

impl Scan {
    fn stream(&mut self, path: &Path, mut bytes: impl BufRead) -> io::Result<()> {
        let start = bytes.fill_buf()?;
        if let Some((_, command)) = ARCHIVES.iter().find(|(mark, _)| start.starts_with(mark)) {
            let problem = format!("the log is compressed, and not with gzip; pipe it from `{command}` to --from-log -");
            return Err(io::Error::other(problem));
        }
        if !start.starts_with(GZIP) {
            return self.lines(path, bytes);
        }
        let damaged = |error| io::Error::other(format!("the gzip data is damaged or cut short: {error}"));
        self.lines(path, MultiGzDecoder::new(bytes)).map_err(damaged)
    }

    fn lines(&mut self, path: &Path, bytes: impl Read) -> io::Result<()> {
        let mut reader = BufReader::new(DecodeReaderBytes::new(bytes));
        let (mut piece, mut number) = (Vec::new(), 1);
        loop {
            let length = reader.by_ref().take(PIECE_BYTES).read_until(b'\n', &mut piece)?;
            if piece.is_empty() {
                return Ok(());
            }
            let mut sightings = parse_log_line(&String::from_utf8_lossy(&piece));
            let continues = length as u64 == PIECE_BYTES && !piece.ends_with(b"\n");
            piece.drain(..piece.len() - if continues { OVERLAP_BYTES } else { 0 });
            // The next piece has the whole of each message that begins in the overlap, so those are left to it.
            let repeated = parse_log_line(&String::from_utf8_lossy(&piece)).len();
            sightings.truncate(sightings.len().saturating_sub(repeated));
            for error in sightings.into_iter().filter_map(|sighting| self.add(sighting).err()).collect::<Vec<_>>() {
                self.skipped += 1;
                if self.skipped <= MOST_WARNINGS {
                    output::note(format_args!("warning: {}:{number}: {error}", shown(path)));
                }
            }
            number += usize::from(!continues);
        }
    }

    fn add(&mut self, sighting: Result<Sighting>) -> Result<()> {
        let Sighting { family, key: cells, tuned, unfamiliar_table } = sighting?;
        let family: Family = family.parse()?;
        let cell = |column: &str| cells.iter().find(|(name, _)| *name == column).map(|(_, cell)| cell.as_str());
        let size = |column| cell(column).and_then(|cell| cell.parse().ok()).filter(|&size| size > 0);
        let tokens = family.token_column().and_then(cell);
        let always_tuned = match (tokens, size("inter_dim").zip(size("expert"))) {
            // An empty batch runs no kernel.
            (Some("0"), _) => return Ok(()),
            (Some(_), _) => {
                self.found.keys.entry(Key::new(family, cells.iter().map(|(_, cell)| cell))?).or_insert(true)
            }
            (None, Some(sizes)) => self.found.partial.entry(sizes).or_insert(true),
            (None, None) => {
                let key = Key::new(family, ["1"].into_iter().chain(cells.iter().map(|(_, cell)| cell.as_str())))?;
                self.found.keys.entry(key.with_tokens(0)).or_insert(true)
            }
        };
        *always_tuned &= tuned;
        let guess =
            |table: String| format!("the name {} gives no family; assuming {}", quoted(&table), family.short_name());
        self.unfamiliar_tables.extend(unfamiliar_table.map(guess));
        Ok(())
    }
}
