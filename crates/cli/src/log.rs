//! Prints the libraries' log on stderr, in the command's own style.

use tracing::Level;

use crate::output;

/// Shows warnings, or all from the level that `TILEHONE_LOG` names. A host that has its own subscriber keeps it.
pub fn to_stderr() {
    let started = tilehone::log_with(|level, line| match level {
        Level::ERROR => output::note(format_args!("error: {line}")),
        Level::WARN => output::note(format_args!("warning: {line}")),
        _ => output::note(format_args!("note: {line}")),
    });
    started.unwrap_or_else(|error| tracing::warn!("{error}"));
}
