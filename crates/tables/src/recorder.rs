//! `TILEHONE_RECORD`: adds the untuned problems of a running program to shape lists.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Mutex;

use tilehone_core::{Problem, Result, Target};

use crate::edit::{self, Edits};
use crate::family::Family;
use crate::key::Key;
use crate::origin::file_error;
use crate::output_file::{Content, OutputFile};
use crate::tables::Tables;
use crate::{shapes, text};

/// How many of the bytes that were read last must still be in place for a list to count as only added to.
const TAIL_BYTES: usize = 256;

/// Adds problems to the shape lists in a folder, each once. Any number of processes may share the folder.
///
/// It remembers what it has read of each list, so a call reads only the rows that were added since the last one.
#[derive(Debug)]
pub struct Recorder {
    folder: PathBuf,
    lists: Mutex<HashMap<Family, KnownList>>,
}

/// The part of a list that has been read.
#[derive(Debug, Default)]
struct KnownList {
    /// The file's device and inode.
    identity: (u64, u64),
    length: u64,
    /// The last of those bytes.
    tail: Vec<u8>,
    /// The bytes up to the end of the header, under which later rows are read.
    head: Vec<u8>,
    keys: HashSet<Key>,
}

impl Recorder {
    /// Nothing is read or written until the first problem is recorded.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), lists: Mutex::default() }
    }

    /// Records `problem` at the token count whose row, once tuned and added to `tables`, serves it and its neighbours.
    pub fn record(&self, tables: &Tables, target: &Target, problem: &Problem) -> Result<()> {
        if problem.tokens() == 0 {
            return Ok(());
        }
        let key = Key::from(&problem.with_tokens(tables.tokens_to_tune(target, problem)));
        let family = key.family();
        let list = OutputFile::unchecked(&shapes::list_in(&self.folder, family), Content::ShapeList)?;
        list.extend(|file| {
            // The mutex is never waited for, since a process forked while another thread held it would wait for ever.
            // The file's lock already makes threads take turns, and a thread that skips the cache only reads more.
            let mut known = self.lists.try_lock().ok().and_then(|mut lists| lists.remove(&family)).unwrap_or_default();
            let addition = known.addition(&list, file, &key)?;
            if let Ok(mut lists) = self.lists.try_lock() {
                lists.insert(family, known);
            }
            Ok(addition)
        })
    }
}

impl KnownList {
    /// The bytes to add to the list so that it has `key`.
    fn addition(&mut self, list: &OutputFile, file: Option<&File>, key: &Key) -> Result<Vec<u8>> {
        let unread = self.read_on(list, file)?;
        let old = [self.head.as_slice(), &unread].concat();
        list.check_start(&old)?;
        let sheet = edit::open(list.path(), old.clone(), &key.family().key_columns().join(","))?;
        // A row that cannot be read is no reason to lose this shape, and `tune` will point it out.
        self.keys.extend(shapes::each_row(&sheet, key.family())?.flatten().map(|shape| shape.key));
        let mut edits = Edits::new(&sheet);
        if !self.keys.contains(key) {
            shapes::add_row(&mut edits, key);
        }
        self.head = edits.head();
        let new = edits.finish();
        if !old.starts_with(&self.head) || !sheet.text().ends_with(['\n', '\r']) {
            // The header or the last line is not whole yet, so the next call starts again from the top.
            *self = Self::default();
        }
        Ok(new.strip_prefix(old.as_slice()).map_or_else(|| new.clone(), Vec::from))
    }

    /// The bytes that were added since the last call or, if the file was replaced or edited, all of them.
    fn read_on(&mut self, list: &OutputFile, file: Option<&File>) -> Result<Vec<u8>> {
        let Some(mut file) = file else {
            *self = Self::default();
            return Ok(Vec::new());
        };
        let failed = |error| file_error(list.path(), error);
        let identity = file.metadata().map(|found| (found.dev(), found.ino())).map_err(failed)?;
        let mut read_from = |offset| {
            file.seek(SeekFrom::Start(offset)).map_err(failed)?;
            text::read_open(list.path(), file)
        };
        let mut bytes = read_from(self.length - self.tail.len() as u64)?;
        if identity != self.identity || !bytes.starts_with(&self.tail) {
            *self = Self { identity, ..Self::default() };
            bytes = read_from(0)?;
        }
        let unread = bytes[self.tail.len()..].to_vec();
        self.length += unread.len() as u64;
        self.tail = bytes.split_off(bytes.len().saturating_sub(TAIL_BYTES));
        Ok(unread)
    }
}
