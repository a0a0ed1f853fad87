//! What decides a device's kernels.

use std::path::PathBuf;
use std::sync::Arc;

use tilehone_core::{Error, Result};

use crate::released::Tables;

/// The tables to look problems up in, and what to do about a problem that has no tuned row.
///
/// The default has no rows at all, and reads nothing from the environment.
#[derive(Debug, Clone, Default)]
pub struct Settings {
    /// The tuned rows.
    pub tables: Arc<Tables>,
    /// Whether planning an untuned problem is an [`Error::Untuned`].
    pub strict: bool,
    /// A folder whose shape lists gain each untuned problem, ready for `tilehone tune -i`.
    pub record: Option<PathBuf>,
}

impl Settings {
    /// The built-in tables and those of `TILEHONE_TABLES`, with `TILEHONE_STRICT` and `TILEHONE_RECORD`.
    ///
    /// # Errors
    /// If a variable's value cannot be used. A bad row is no error: it is skipped with a warning.
    pub fn from_env() -> Result<Self> {
        Ok(Self {
            tables: Arc::new(Tables::load(&[])?),
            strict: parse_strict(&std::env::var_os("TILEHONE_STRICT").unwrap_or_default().to_string_lossy())?,
            record: std::env::var_os("TILEHONE_RECORD").filter(|folder| !folder.is_empty()).map(PathBuf::from),
        })
    }
}

impl From<Tables> for Settings {
    /// These tables alone, neither strict nor recording.
    fn from(tables: Tables) -> Self {
        Self { tables: Arc::new(tables), ..Self::default() }
    }
}

fn parse_strict(text: &str) -> Result<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "" | "0" | "false" | "no" | "off" => Ok(false),
        _ => Err(Error::Input(format!("TILEHONE_STRICT is `{text}`, but must be 1 or 0"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistyped_strict_flag_is_not_taken_for_off() {
        assert_eq!(parse_strict("True"), Ok(true));
        assert_eq!(parse_strict(""), Ok(false));
        assert!(parse_strict("ture").unwrap_err().to_string().contains("TILEHONE_STRICT is `ture`"));
    }
}
