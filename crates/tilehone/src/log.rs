//! The log, on standard error.
//!
//! A miss is logged in a line whose form is stable, because `shapes --from-log` reads it:
//!
//! ```text
//! [tilehone] untuned step=default gfx=sm90_h100 cu_num=132 family=a8w8_blockscale_tuned_gemm M=37 N=512 K=7168 kernel=NAME tune_at=64
//! ```
//!
//! Between `family` and `kernel` stand the columns of that family's shape list, spelt as in the list. `tune_at` is the
//! token count rounded up to a power of two. A row there serves every count that rounds to it, so only the first of
//! them is logged. At the `info` level, each tuned problem gets the same line without `tune_at`, starting `tuned`.
//! At `debug`, each problem gets a line of free text that says why no better row served.

use std::fmt::{self, Write as _};
use std::io::{self, Write as _};

use tilehone_core::{Error, Result};
use tilehone_tables::escape;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

/// Prints tilehone's [`tracing`] events on standard error, for programs with no subscriber of their own.
///
/// `TILEHONE_LOG` sets the level: `off`, `error`, `warn` (the default: untuned problems and bad rows), `info` (also
/// each tuned choice) or `debug` (also the reasons). Does nothing if the process already has a subscriber.
///
/// # Errors
/// If `TILEHONE_LOG` is not a level.
pub fn log_to_stderr() -> Result<()> {
    // One write keeps the lines of a server's ranks whole, and a closed pipe is no reason to fail a call.
    log_with(|_, line| {
        drop(io::stderr().write_all(format!("[tilehone] {}\n", escape::printable_lines(line)).as_bytes()))
    })
}

/// As [`log_to_stderr`], but each line goes to `write`. After an error, warnings are still logged.
#[doc(hidden)]
pub fn log_with(write: fn(Level, &str)) -> Result<()> {
    let level = parse_level(&std::env::var("TILEHONE_LOG").unwrap_or_default());
    tracing::subscriber::set_global_default(subscriber(level.clone().unwrap_or(LevelFilter::WARN), write)).ok();
    level.map(drop)
}

pub(crate) fn subscriber(level: LevelFilter, write: impl Fn(Level, &str) + Send + Sync + 'static) -> impl Subscriber {
    tracing_subscriber::registry().with(Lines(write)).with(Targets::new().with_target("tilehone", level))
}

fn parse_level(text: &str) -> Result<LevelFilter> {
    match text.trim().to_ascii_lowercase().as_str() {
        "" | "warning" => Ok(LevelFilter::WARN),
        name => name.parse().map_err(|_| {
            Error::Input(format!("TILEHONE_LOG is `{text}`, but must be off, error, warn, info or debug"))
        }),
    }
}

/// Hands each event to a function as one line of text.
struct Lines<F>(F);

impl<S: Subscriber, F: Fn(Level, &str) + 'static> Layer<S> for Lines<F> {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(line, "{value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        self.0(*event.metadata().level(), &line);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn levels_are_read_in_any_case_and_a_typo_is_refused() {
        assert_eq!(parse_level(""), Ok(LevelFilter::WARN));
        assert_eq!(parse_level("WARNING"), Ok(LevelFilter::WARN));
        assert_eq!(parse_level(" Info"), Ok(LevelFilter::INFO));
        assert_eq!(parse_level("off"), Ok(LevelFilter::OFF));
        assert!(parse_level("loud").unwrap_err().to_string().contains("TILEHONE_LOG is `loud`"));
    }
}
