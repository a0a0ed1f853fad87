//! The one way in which tilehone writes a user's file.

mod content;
mod disk;
mod stream;

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tilehone_core::{Error, Result};

pub use self::content::Content;
use self::disk::LockedFile;
pub use self::stream::is_stream;
use crate::origin::file_error;
use crate::text;

/// Enough of a file to hold its header.
const START_BYTES: u64 = 1 << 16;

/// A file or stream to write to.
///
/// A file is changed only if it is empty or holds the same kind of [`Content`]. Each change is made under a lock, is
/// saved whole or not at all, and keeps the file's owner, group, mode, attributes and links. A stream is added to.
#[derive(Debug, Clone)]
pub struct OutputFile {
    path: PathBuf,
    content: Content,
    stream: Option<Arc<Stream>>,
}

#[derive(Debug)]
struct Stream {
    file: File,
    has_header: AtomicBool,
}

/// A file's next bytes.
pub(crate) struct Rewrite {
    pub bytes: Vec<u8>,
    /// Whether they lack something that the old bytes held, which are then kept in a backup.
    pub loses_data: bool,
}

impl OutputFile {
    /// Fails now, before any work is done, if `content` could not be written to `path`. Makes the file's folder.
    pub fn open(path: &Path, content: Content) -> Result<Self> {
        let output = Self::unchecked(path, content)?;
        if output.stream.is_none() {
            let failed = |error| output.unwritable(error);
            let real = disk::resolve(path).map_err(failed)?;
            match LockedFile::open(&real).map_err(failed)? {
                Some(locked) => {
                    let mut start = Vec::new();
                    locked.file().take(START_BYTES).read_to_end(&mut start).map_err(failed)?;
                    output.check_start(&start)?;
                }
                None => drop(tempfile::tempfile_in(disk::folder(&real)).map_err(failed)?),
            }
        }
        Ok(output)
    }

    /// As [`OutputFile::open`], but what the file holds is left for the caller to judge.
    pub(crate) fn unchecked(path: &Path, content: Content) -> Result<Self> {
        let mut output = Self { path: path.to_owned(), content, stream: None };
        content.check_name(path).map_err(|problem| output.unwritable(problem))?;
        if is_stream(path) {
            let file = stream::open(path).map_err(|error| output.unwritable(error))?;
            output.stream = Some(Arc::new(Stream { file, has_header: AtomicBool::new(false) }));
        }
        Ok(output)
    }

    /// The path, as it was given.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Writes the whole file.
    pub fn replace(&self, bytes: &[u8]) -> Result<()> {
        self.update(|_| Ok(bytes.to_vec()))
    }

    /// Replaces the file's bytes with what `change` makes of them. A missing file and a stream have none. `change`
    /// may run again, if another writer creates the file meanwhile.
    pub fn update(&self, mut change: impl FnMut(Vec<u8>) -> Result<Vec<u8>>) -> Result<()> {
        let checked = |old: Vec<u8>| {
            self.check_start(&old)?;
            Ok(Rewrite { bytes: change(old)?, loses_data: false })
        };
        self.rewrite(checked).map(drop)
    }

    /// Adds whole `lines` at the end, under `header` if there is no text yet. The file's size does not affect the cost.
    pub fn append(&self, header: &str, lines: &[u8]) -> Result<()> {
        self.extend(|file| {
            let lead = match (file.map(last_byte).transpose().map_err(|error| self.unwritable(error))?, &self.stream) {
                (Some(Some(b'\n')), _) => String::new(),
                (Some(Some(_)), _) => "\n".into(),
                (_, Some(stream)) if stream.has_header.swap(true, Ordering::Relaxed) => String::new(),
                _ => format!("{}\n", header.trim_end()),
            };
            Ok([lead.as_bytes(), lines].concat())
        })
    }

    /// As [`OutputFile::update`], whatever the file holds. Returns the backup's path, if one was made.
    pub(crate) fn rewrite(&self, mut change: impl FnMut(Vec<u8>) -> Result<Rewrite>) -> Result<Option<PathBuf>> {
        let mut backup = None;
        self.write(|locked| {
            let Some(locked) = locked else { return Ok(change(Vec::new())?.bytes) };
            let old = text::read_open(&self.path, locked.file())?;
            let new = change(old.clone())?;
            if new.loses_data {
                let failed = |error| self.unwritable(format_args!("its backup cannot be saved: {error}"));
                backup = Some(locked.back_up(&old).map_err(failed)?);
            }
            locked.rewrite(&old, &new.bytes).map(|()| Vec::new()).map_err(|error| self.unwritable(error))
        })?;
        Ok(backup)
    }

    /// Adds the bytes that `more` returns. It may read the file, if there is one, which is locked meanwhile.
    pub(crate) fn extend(&self, mut more: impl FnMut(Option<&File>) -> Result<Vec<u8>>) -> Result<()> {
        self.write(|locked| more(locked.map(LockedFile::file)))
    }

    /// Gives `step` the locked file, if there is one, and adds the bytes that it returns to the file or stream.
    fn write(&self, mut step: impl FnMut(Option<&LockedFile<'_>>) -> Result<Vec<u8>>) -> Result<()> {
        let failed = |error| self.unwritable(error);
        if let Some(stream) = &self.stream {
            return stream::write(&stream.file, &step(None)?).map_err(failed);
        }
        loop {
            let real = disk::resolve(&self.path).map_err(failed)?;
            if let Some(locked) = LockedFile::open(&real).map_err(failed)? {
                return locked.append(&step(Some(&locked))?).map_err(failed);
            }
            if disk::create(&real, &step(None)?).map_err(failed)? {
                return Ok(());
            }
        }
    }

    /// Refuses a file with these first bytes, if they are of another kind of content.
    pub(crate) fn check_start(&self, bytes: &[u8]) -> Result<()> {
        let start = &bytes[..bytes.len().min(START_BYTES as usize)];
        self.content.check_start(&self.path, start).map_err(|problem| self.unwritable(problem))
    }

    fn unwritable(&self, cause: impl Display) -> Error {
        file_error(&self.path, format_args!("cannot be written: {cause}"))
    }
}

fn last_byte(file: &File) -> io::Result<Option<u8>> {
    let Some(offset) = file.metadata()?.len().checked_sub(1) else { return Ok(None) };
    let mut byte = [0];
    file.read_exact_at(&mut byte, offset).map(|()| Some(byte[0]))
}

/// Writes a report of a tuning run. Callers are moving to [`OutputFile`].
pub fn replace_file(path: &Path, bytes: &[u8]) -> Result<()> {
    OutputFile::open(path, Content::Results(&[]))?.replace(bytes)
}
