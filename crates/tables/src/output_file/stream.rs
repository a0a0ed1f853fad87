//! Outputs that can only be added to: pipes, terminals, and the descriptors that a shell has opened for us.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use super::disk::folder;

/// Whether `path` is a stream, such as `/dev/stdout`, `/dev/null` or a named pipe, rather than a file to replace.
pub fn is_stream(path: &Path) -> bool {
    let kind = fs::metadata(path).map(|found| found.file_type());
    kind.is_ok_and(|kind| kind.is_fifo() || kind.is_char_device() || (!kind.is_dir() && descriptor(path).is_some()))
}

/// The number of the descriptor that `path` leads to. Behind it may lie a regular file, as after `>> log`.
fn descriptor(path: &Path) -> Option<u32> {
    const MOST_LINKS: usize = 40;
    let follow = |link: &PathBuf| Some(folder(link).join(fs::read_link(link).ok()?));
    let lists_descriptors =
        |real: PathBuf| real.ends_with("fd") && (real.starts_with("/proc") || real.starts_with("/dev"));
    let mut links = std::iter::successors(Some(path.to_owned()), follow).take(MOST_LINKS);
    let link = links.find(|link| fs::canonicalize(folder(link)).is_ok_and(lists_descriptors))?;
    link.file_name()?.to_str()?.parse().ok()
}

pub(super) fn open(path: &Path) -> io::Result<File> {
    // A duplicate shares its position with the shell, so what the shell writes next comes after our text.
    match descriptor(path) {
        Some(0) => Err(io::Error::other("it is the standard input")),
        Some(1) => io::stdout().as_fd().try_clone_to_owned().map(File::from),
        Some(2) => io::stderr().as_fd().try_clone_to_owned().map(File::from),
        _ => File::options().append(true).open(path),
    }
}

/// Once the reader has left, as `head` does, the bytes are dropped.
pub(super) fn write(mut stream: &File, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).or_else(|error| if error.kind() == ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })
}
