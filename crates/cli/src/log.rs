//! Prints the libraries' `tracing` events on stderr.

use std::fmt::{self, Write};

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::output;

/// Shows warnings, or all from the level that `TILEHONE_LOG` names. A host that has its own subscriber keeps it.
pub fn to_stderr() {
    let level = std::env::var("TILEHONE_LOG").ok().filter(|name| !name.is_empty()).and_then(|name| name.parse().ok());
    let subscriber = tracing_subscriber::registry().with(Stderr.with_filter(level.unwrap_or(LevelFilter::WARN)));
    let _ = tracing::subscriber::set_global_default(subscriber);
}

struct Stderr;

impl<S: Subscriber> Layer<S> for Stderr {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = String::from(match *event.metadata().level() {
            Level::ERROR => "error:",
            Level::WARN => "warning:",
            _ => "note:",
        });
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        output::note(line);
    }
}
