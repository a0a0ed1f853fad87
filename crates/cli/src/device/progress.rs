//! A progress bar on a terminal's stderr, and plain lines in a log.

use std::fmt::Display;
use std::time::Instant;

use indicatif::{ProgressBar, ProgressStyle};

use crate::output;

pub struct Progress(ProgressBar);

impl Progress {
    pub fn new(total: usize) -> Self {
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed} {wide_msg}");
        let bar = ProgressBar::new(total as u64).with_style(style.expect("the template is valid"));
        bar.tick();
        Self(bar)
    }

    pub fn advance(&self) {
        self.0.inc(1);
    }

    /// Says beside the bar what is going on. Returns whether there is a bar to say it.
    pub fn status(&self, text: String) -> bool {
        self.0.set_message(text);
        !self.0.is_hidden()
    }

    /// Writes a line above the bar.
    pub fn note(&self, line: impl Display) {
        self.0.suspend(|| output::note(line));
    }

    /// Writes a line that starts with the position and the time.
    pub fn log(&self, line: impl Display) {
        let (done, total, seconds) = (self.0.position(), self.0.length().unwrap_or(0), self.0.elapsed().as_secs_f64());
        self.note(format_args!("[{done}/{total} {seconds:.1} s] {line}"));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

/// Says on stderr how long a command took.
pub fn note_elapsed(start: Instant) {
    output::note(format_args!("elapsed: {:.1} s", start.elapsed().as_secs_f64()));
}
