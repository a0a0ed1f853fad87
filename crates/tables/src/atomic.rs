//! Changes a file so that readers, other writers, a crash or a full disk never meet half of it.
//!
//! The new bytes go to a hidden file beside the old one, which a rename then replaces. Writers take turns by locking
//! the file itself, so there is no lock file to leave behind, and the lock reaches other machines on NFS.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tilehone_core::{Error, Result};

use crate::discover::file_name;
use crate::origin::file_error;
use crate::text;

const DRAFT_SUFFIX: &str = ".tilehone-draft";

/// Writes a whole file atomically, and makes its folder if need be.
pub fn replace_file(path: &Path, bytes: &[u8]) -> Result<()> {
    update(path, |_| Ok(bytes.to_vec()))
}

/// Replaces a file's bytes with what `change` makes of them. A missing file has none. `change` may run again, if
/// another writer creates the file meanwhile.
pub(crate) fn update(path: &Path, mut change: impl FnMut(Vec<u8>) -> Result<Vec<u8>>) -> Result<()> {
    let failed = |error| unwritable(path, error);
    loop {
        let real = resolve(path).map_err(failed)?;
        let Some(file) = lock(&real).map_err(failed)? else {
            match draft(&real, &change(Vec::new())?).map_err(failed)?.persist_noclobber(&real) {
                Ok(_) => {
                    sweep(&real);
                    return Ok(());
                }
                // Another writer came first, and may have swept our draft away.
                Err(lost) if matches!(lost.error.kind(), ErrorKind::AlreadyExists | ErrorKind::NotFound) => continue,
                Err(other) => return Err(failed(other.error)),
            }
        };
        remove_drafts(&real);
        let old = text::read_open(path, &file)?;
        let new = change(old.clone())?;
        if new != old {
            let draft = draft(&real, &new).map_err(failed)?;
            file.metadata().and_then(|old| draft.as_file().set_permissions(old.permissions())).map_err(failed)?;
            draft.persist(&real).map_err(|error| failed(error.error))?;
        }
        return Ok(());
    }
}

/// Fails now if [`update`] could not write `path`. Returns the file's bytes.
pub(crate) fn probe(path: &Path) -> Result<Vec<u8>> {
    let failed = |error| unwritable(path, error);
    let real = resolve(path).map_err(failed)?;
    let file = lock(&real).map_err(failed)?;
    tempfile::tempfile_in(folder(&real)).map_err(failed)?;
    file.map_or(Ok(Vec::new()), |file| text::read_open(path, &file))
}

fn unwritable(path: &Path, error: io::Error) -> Error {
    file_error(path, format_args!("cannot be written: {error}"))
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The file behind any links, in a folder that exists.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    match fs::metadata(path) {
        Ok(found) if found.is_file() => fs::canonicalize(path),
        Ok(_) => Err(io::Error::other("it is not a regular file")),
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        Err(_) if path.file_name().is_none() || path.as_os_str().as_encoded_bytes().ends_with(b"/") => {
            Err(io::Error::other("it names a folder, not a file"))
        }
        Err(_) => match fs::read_link(path) {
            Ok(target) => resolve(&folder(path).join(target)),
            Err(_) => fs::create_dir_all(folder(path)).map(|()| path.to_owned()),
        },
    }
}

/// The file now at `path`, locked until it is dropped.
fn lock(path: &Path) -> io::Result<Option<File>> {
    loop {
        let file = match File::options().read(true).write(true).open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            other => other?,
        };
        match file.lock() {
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            other => other?,
        }
        // The writer that we waited for has probably put another file in its place.
        let held = file.metadata()?;
        if fs::metadata(path).is_ok_and(|now| (now.dev(), now.ino()) == (held.dev(), held.ino())) {
            return Ok(Some(file));
        }
    }
}

fn draft_prefix(path: &Path) -> String {
    format!(".{}.", file_name(path))
}

fn draft(path: &Path, bytes: &[u8]) -> io::Result<tempfile::NamedTempFile> {
    let mut draft = tempfile::Builder::new()
        .prefix(&draft_prefix(path))
        .suffix(DRAFT_SUFFIX)
        .permissions(fs::Permissions::from_mode(0o666))
        .tempfile_in(folder(path))?;
    draft.as_file_mut().write_all(bytes)?;
    draft.as_file().sync_all()?;
    Ok(draft)
}

fn sweep(path: &Path) {
    if let Ok(Some(_held)) = lock(path) {
        remove_drafts(path);
    }
}

/// Removes what killed writers left. The caller holds the lock.
fn remove_drafts(path: &Path) {
    let prefix = draft_prefix(path);
    for entry in fs::read_dir(folder(path)).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let random = name.to_str().and_then(|name| name.strip_prefix(&prefix)?.strip_suffix(DRAFT_SUFFIX));
        if random.is_some_and(|random| !random.contains('.')) {
            let _ = fs::remove_file(entry.path());
        }
    }
}
