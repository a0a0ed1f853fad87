//! Changes a regular file so that readers, other writers, a crash or a full disk never meet half of it.
//!
//! The new bytes go to a hidden draft beside the old file, which a rename then replaces. Where a rename would lose the
//! file's identity, or is impossible, the file is written in place. Writers take turns by locking the file itself, so
//! there is no lock file to leave behind, and the lock reaches other machines on NFS.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileExt as _, MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;
use xattr::FileExt as _;

const DRAFT_SUFFIX: &str = ".tilehone-draft";

pub(super) fn folder(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The file behind any links, in a folder that exists.
pub(super) fn resolve(path: &Path) -> io::Result<PathBuf> {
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

/// Creates a file with all its bytes at once. Returns false if another writer created it first.
pub(super) fn create(path: &Path, bytes: &[u8]) -> io::Result<bool> {
    let mut draft = new_draft(path, 0o666)?;
    fill(&mut draft, bytes)?;
    match draft.persist_noclobber(path) {
        Ok(_) => {
            if let Ok(Some(file)) = LockedFile::open(path) {
                file.remove_drafts();
            }
            Ok(true)
        }
        // The other writer may also have removed our draft.
        Err(lost) if matches!(lost.error.kind(), ErrorKind::AlreadyExists | ErrorKind::NotFound) => Ok(false),
        Err(other) => Err(other.error),
    }
}

/// A file that no other writer can change until this is dropped.
pub(super) struct LockedFile<'a> {
    path: &'a Path,
    file: File,
}

impl Drop for LockedFile<'_> {
    /// Closing the file would not be enough: a process forked meanwhile shares the lock, and would keep it for life.
    fn drop(&mut self) {
        let _ = self.file.unlock();
    }
}

impl<'a> LockedFile<'a> {
    /// Waits for the file that is now at `path`, if there is one.
    pub fn open(path: &'a Path) -> io::Result<Option<Self>> {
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
            let locked = Self { path, file };
            let held = locked.file.metadata()?;
            if fs::metadata(path).is_ok_and(|now| (now.dev(), now.ino()) == (held.dev(), held.ino())) {
                return Ok(Some(locked));
            }
        }
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Adds all of `bytes` at the end or, on a full disk, none.
    pub fn append(&self, bytes: &[u8]) -> io::Result<()> {
        let end = self.file.metadata()?.len();
        self.file.write_all_at(bytes, end).inspect_err(|_| drop(self.file.set_len(end)))
    }

    /// Changes the file's bytes from `old` to `new`, and nothing else about it.
    pub fn rewrite(&self, old: &[u8], new: &[u8]) -> io::Result<()> {
        self.remove_drafts();
        if old == new {
            return Ok(());
        }
        // The folder may be closed to us, and a file that is a bind mount cannot be renamed over.
        let is_barred = |error: &io::Error| {
            use ErrorKind::{CrossesDevices, PermissionDenied, ReadOnlyFilesystem, ResourceBusy};
            matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem | ResourceBusy | CrossesDevices)
        };
        let mut draft = match new_draft(self.path, 0o600) {
            Err(error) if is_barred(&error) => return self.overwrite(old, new),
            other => other?,
        };
        fill(&mut draft, new)?;
        // The draft outlives a write in place, so that a crash in the middle of one leaves a whole copy.
        if self.copy_identity(draft.as_file()).is_err() {
            return self.overwrite(old, new);
        }
        match draft.persist(self.path) {
            Err(failure) if is_barred(&failure.error) => self.overwrite(old, new),
            other => other.map(drop).map_err(|failure| failure.error),
        }
    }

    /// Gives `draft` this file's owner, group, mode and extended attributes, which include its access control list.
    fn copy_identity(&self, draft: &File) -> io::Result<()> {
        let (old, new) = (self.file.metadata()?, draft.metadata()?);
        if old.nlink() > 1 {
            return Err(io::Error::other("a rename would part the file from its hard links"));
        }
        if (old.uid(), old.gid()) != (new.uid(), new.gid()) {
            fchown(draft, Some(old.uid()), Some(old.gid()))?;
        }
        draft.set_permissions(old.permissions())?;
        for name in [&self.file, draft].into_iter().flat_map(File::list_xattr).flatten() {
            match self.file.get_xattr(&name)? {
                value if value == draft.get_xattr(&name)? => {}
                Some(value) => draft.set_xattr(&name, &value)?,
                None => draft.remove_xattr(&name)?,
            }
        }
        Ok(())
    }

    /// The file grows first, so that a full disk is met before any old byte has changed.
    fn overwrite(&self, old: &[u8], new: &[u8]) -> io::Result<()> {
        let common = old.len().min(new.len());
        let first_change = old.iter().zip(new).position(|(old, new)| old != new).unwrap_or(common);
        self.append(&new[common..])?;
        self.file.write_all_at(&new[first_change..common], first_change as u64)?;
        self.file.set_len(new.len() as u64)?;
        self.file.sync_all()
    }

    /// Saves `bytes` beside the file, for the same readers, under the first free name of `NAME.bak`, `NAME.2.bak`...
    pub fn back_up(&self, bytes: &[u8]) -> io::Result<PathBuf> {
        let mut draft = new_draft(self.path, self.file.metadata()?.mode() & 0o777)?;
        fill(&mut draft, bytes)?;
        let mut number = 1;
        loop {
            let mut name = self.path.as_os_str().to_owned();
            name.push(if number == 1 { ".bak".into() } else { format!(".{number}.bak") });
            match draft.persist_noclobber(&name) {
                Ok(_) => return Ok(name.into()),
                Err(taken) if taken.error.kind() == ErrorKind::AlreadyExists => draft = taken.file,
                Err(other) => return Err(other.error),
            }
            number += 1;
        }
    }

    /// Removes what killed writers left.
    fn remove_drafts(&self) {
        let prefix = draft_prefix(self.path);
        for entry in fs::read_dir(folder(self.path)).into_iter().flatten().flatten() {
            let name = entry.file_name();
            let random = name.to_str().and_then(|name| name.strip_prefix(&prefix)?.strip_suffix(DRAFT_SUFFIX));
            if random.is_some_and(|random| !random.contains('.')) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

fn draft_prefix(path: &Path) -> String {
    format!(".{}.", path.file_name().unwrap_or_default().to_string_lossy())
}

fn new_draft(path: &Path, mode: u32) -> io::Result<NamedTempFile> {
    tempfile::Builder::new()
        .prefix(&draft_prefix(path))
        .suffix(DRAFT_SUFFIX)
        .permissions(fs::Permissions::from_mode(mode))
        .tempfile_in(folder(path))
}

fn fill(draft: &mut NamedTempFile, bytes: &[u8]) -> io::Result<()> {
    draft.as_file_mut().write_all(bytes)?;
    draft.as_file().sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A duplicate of the descriptor shares the lock, just as a forked child's copy does.
    #[test]
    fn a_lock_ends_with_its_use_although_a_forked_child_still_has_the_file_open() {
        let table = NamedTempFile::new().unwrap();
        let locked = LockedFile::open(table.path()).unwrap().unwrap();
        let _childs_copy = locked.file().try_clone().unwrap();
        assert!(table.reopen().unwrap().try_lock().is_err());
        drop(locked);
        table.reopen().unwrap().try_lock().unwrap();
    }
}
