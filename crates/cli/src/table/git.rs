//! Reads a folder of tables as it was at a git revision.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use tilehone_core::{Error, Result};
use tilehone_tables::check::Tree;
use tilehone_tables::text::MAX_FILE_BYTES;

/// `tree`'s folder at `revision`. If the folder is newer than that, it has no files.
pub fn read_base(tree: &Tree, revision: &Path) -> Result<Tree> {
    let folder = if tree.root().as_os_str().is_empty() { Path::new(".") } else { tree.root() };
    let git = |arguments: &[&OsStr]| {
        let fail = |reason: &str| {
            let (revision, folder) = (revision.display(), folder.display());
            Error::Input(format!("--base {revision} is neither a folder nor a git revision of {folder}: {reason}"))
        };
        let ran = Command::new("git").arg("-C").arg(folder).args(arguments).output();
        let ran = ran.map_err(|error| fail(&format!("cannot run git: {error}")))?;
        if ran.status.success() { Ok(ran.stdout) } else { Err(fail(String::from_utf8_lossy(&ran.stderr).trim())) }
    };
    // Run inside a folder, `ls-tree` lists that folder alone, by paths from it.
    let options = ["ls-tree", "-r", "-z", "--long", "--end-of-options"].map(OsStr::new);
    let listing = git(&[&options[..], &[revision.as_os_str()]].concat())?;

    let mut base = tree.empty_base(revision);
    for entry in String::from_utf8_lossy(&listing).split('\0') {
        let Some((about, name)) = entry.split_once('\t').filter(|(_, name)| base.holds(name)) else { continue };
        let ["100644" | "100755", _, object, size] = about.split_whitespace().collect::<Vec<_>>()[..] else { continue };
        if size.parse().is_ok_and(|size: usize| size > MAX_FILE_BYTES) {
            let (revision, limit) = (revision.display(), MAX_FILE_BYTES >> 20);
            return Err(Error::Input(format!("{revision}:{name}: the file is over the limit of {limit} MB")));
        }
        base.insert(name.into(), git(&["cat-file", "blob", object].map(OsStr::new))?);
    }
    Ok(base)
}
