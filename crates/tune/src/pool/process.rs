//! The parent's end of one worker process.

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use tilehone_core::{Error, Kernel, Result};

use crate::job::{Outcome, Status};
use crate::scheduler::WorkerInfo;
use crate::search::{Activity, Attempt};
use crate::worker::{Event, events_of};

/// Seconds for a worker to open its device.
const START_S: f64 = 180.0;
/// Seconds, at least, for one more kernel to compile.
const COMPILE_S: f64 = 60.0;
/// How many times its estimate a step may take before the timeout starts to count.
const SLACK: f64 = 4.0;

/// The command line of a process that calls [`serve`](crate::serve) for one device.
#[derive(Debug, Clone)]
pub struct Launcher {
    /// The device, for messages.
    pub device: String,
    /// The program and its arguments.
    pub command: Vec<OsString>,
}

impl Launcher {
    /// A worker of the `tilehone` command, which `program` starts.
    pub fn new(program: &[OsString], device: impl ToString) -> Self {
        let device = device.to_string();
        Self { command: [program, &["worker".into(), device.as_str().into()]].concat(), device }
    }
}

/// How a worker ended.
pub(super) struct Death {
    /// The candidate that was running alone, if one was.
    pub suspect: Option<Kernel>,
    pub status: Status,
    pub detail: String,
}

pub(super) struct Process {
    child: Child,
    events: Receiver<Event>,
}

impl Process {
    pub fn start(launcher: &Launcher) -> Result<(Self, WorkerInfo)> {
        let failed = |why: String| Error::Unavailable(format!("cannot start a worker on {}: {why}", launcher.device));
        let (program, args) = launcher.command.split_first().ok_or_else(|| failed("no command".into()))?;
        let mut command = Command::new(program);
        // In a group of its own, Ctrl-C reaches it only through its parent's end, and is not blamed on a candidate.
        command.args(args).stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        let mut child = command.spawn().map_err(|error| failed(format!("{}: {error}", program.display())))?;
        let lines = events_of(&mut child);
        let (sender, events) = mpsc::channel();
        thread::spawn(move || lines.for_each(|event| drop(sender.send(event))));
        let mut process = Self { child, events };
        match process.next(START_S, &AtomicBool::new(false)) {
            Ok(Event::Ready(device)) => Ok((process, *device)),
            Ok(other) => Err(failed(format!("it said {other:?}"))),
            Err((_, why)) => Err(failed(why)),
        }
    }

    /// Sees one attempt through. After a death the process is of no more use.
    pub fn attempt(
        &mut self,
        attempt: &Attempt,
        stop: &AtomicBool,
        compiled: &dyn Fn(usize, usize),
    ) -> std::result::Result<Outcome, Death> {
        let line = serde_json::to_string(attempt).expect("an attempt is plain data") + "\n";
        // A worker that has gone is noticed below, with the reason.
        let _ = self.child.stdin.as_mut().map(|stdin| stdin.write_all(line.as_bytes()));
        let timeout_s = attempt.settings.timeout_s;
        let (mut suspect, mut patience_s) = (None, timeout_s.max(COMPILE_S));
        loop {
            match self.next(patience_s, stop) {
                Ok(Event::Done(outcome)) => return Ok(*outcome),
                Ok(Event::Doing(Activity::Running { suspect: running, expected_us })) => {
                    (suspect, patience_s) = (running, timeout_s + SLACK * expected_us / 1e6);
                }
                Ok(Event::Doing(Activity::Compiling { suspect: compiling, done, of })) => {
                    (suspect, patience_s) = (compiling, timeout_s.max(COMPILE_S));
                    compiled(done, of);
                }
                Ok(_) => {}
                Err((status, detail)) => return Err(Death { suspect, status, detail }),
            }
        }
    }

    fn next(&mut self, patience_s: f64, stop: &AtomicBool) -> std::result::Result<Event, (Status, String)> {
        let since = Instant::now();
        while since.elapsed().as_secs_f64() < patience_s && !stop.load(Ordering::Relaxed) {
            match self.events.recv_timeout(Duration::from_millis(100)) {
                Ok(Event::Lost(why)) => return Err((Status::Fault, why)),
                Ok(event) => return Ok(event),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Err(self.cause_of_death()),
            }
        }
        // What came while this process was suspended, as by Ctrl-Z, is not late.
        self.events.try_recv().map_err(|_| (Status::Hang, format!("no answer in {patience_s:.0} s")))
    }

    fn cause_of_death(&mut self) -> (Status, String) {
        match self.child.wait() {
            Ok(status) if status.signal() == Some(rustix::process::Signal::KILL.as_raw()) => {
                (Status::OutOfMemory, "the worker was killed, as happens when memory runs out".into())
            }
            Ok(status) => (Status::Fault, format!("the worker ended with {status}")),
            Err(error) => (Status::Fault, format!("the worker ended: {error}")),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if it has ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
