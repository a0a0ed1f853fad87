//! A worker process: it reads attempts on stdin and writes events on stdout, one JSON document to a line.

use std::io::{self, BufRead, BufReader, Write};
use std::process::Child;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tilehone_core::{Backend, Error, Result};

use crate::job::Outcome;
use crate::scheduler::WorkerInfo;
use crate::search::{Activity, Attempt, Tuner};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Event {
    Ready(Box<WorkerInfo>),
    Doing(Activity),
    Done(Box<Outcome>),
    /// A cluster has named all its devices.
    Assembled,
    /// The worker cannot go on, for this reason.
    Lost(String),
}

pub(crate) fn send(event: &Event) {
    // The line starts afresh, in case a library has printed half of one.
    let line = serde_json::to_string(event).map(|json| format!("\n{json}\n")).map_err(io::Error::other);
    let mut stdout = io::stdout().lock();
    if line.and_then(|line| stdout.write_all(line.as_bytes())).and_then(|()| stdout.flush()).is_err() {
        die();
    }
}

/// What a child sends, until its stdout closes. Anything else that it prints there is passed over.
pub(crate) fn events_of(child: &mut Child) -> impl Iterator<Item = Event> + Send + use<> {
    let lines = child.stdout.take().into_iter().flat_map(|stdout| BufReader::new(stdout).split(b'\n'));
    lines.map_while(io::Result::ok).filter_map(|line| serde_json::from_slice(&line).ok())
}

/// Ends the process without running exit handlers, which would wait for a kernel that may never finish.
pub(crate) fn die() -> ! {
    let _ = rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL);
    std::process::abort()
}

/// The requests on stdin. When it closes the process ends, whatever it is doing, so it cannot outlive its parent.
pub(crate) fn requests<T: DeserializeOwned + Send + 'static>() -> Receiver<T> {
    let (sender, requests) = mpsc::channel();
    thread::spawn(move || {
        for line in io::stdin().lock().lines().map_while(io::Result::ok) {
            match serde_json::from_str(&line) {
                Ok(request) => drop(sender.send(request)),
                Err(error) => lose(&Error::Input(format!("the worker is another version of tilehone: {error}"))),
            }
        }
        die()
    });
    requests
}

/// Turns this process into a worker for the device that `open` gives, until its stdin closes.
pub fn serve(open: impl FnOnce() -> Result<Arc<dyn Backend>>) -> ! {
    let attempts = requests::<Attempt>();
    let backend = open().unwrap_or_else(|error| lose(&error));
    send(&Event::Ready(Box::new(WorkerInfo::of(&*backend))));
    let mut tuner = Tuner::new(&*backend);
    for attempt in attempts {
        match tuner.tune(&attempt, &|activity| send(&Event::Doing(activity))) {
            Ok(outcome) => send(&Event::Done(Box::new(outcome))),
            Err(error) => lose(&error),
        }
    }
    die()
}

pub(crate) fn lose(error: &Error) -> ! {
    send(&Event::Lost(error.to_string()));
    die()
}
