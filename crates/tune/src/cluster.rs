//! Tuning on many machines, through a broker process that schedules batches of jobs and retries them.
//!
//! The broker says `Ready` for each device of its cluster and then `Assembled`. It reads one line, an array of
//! batches, and has each run by a process that calls [`serve_batch`]. It passes on one `Done` per job, and ends when
//! its stdin closes.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use serde::{Deserialize, Serialize};
use tilehone_core::{Error, Problem, Result};

use crate::job::{Job, Settings};
use crate::pool::{Launcher, Pool};
use crate::scheduler::{Report, Scheduler, WorkerInfo, batches};
use crate::worker::{Event, die, events_of, lose, requests, send};

/// Batches per device, so that a lost or slow machine holds up little.
const BATCHES_PER_DEVICE: usize = 3;

#[derive(Serialize, Deserialize)]
struct Batch {
    settings: Settings,
    jobs: Vec<Job>,
}

/// The devices behind a broker.
pub struct Cluster {
    broker: Child,
    events: Box<dyn Iterator<Item = Event>>,
    devices: Vec<WorkerInfo>,
}

impl Cluster {
    /// Starts the broker and waits for its list of devices.
    pub fn connect(mut broker: Command) -> Result<Self> {
        // In a group of its own, it is spared by Ctrl-C for long enough to take its tasks down.
        let spawned = broker.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0).spawn();
        let unstarted = |error| Error::Unavailable(format!("cannot run {}: {error}", broker.get_program().display()));
        let mut broker = spawned.map_err(unstarted)?;
        let mut cluster = Self { events: Box::new(events_of(&mut broker)), broker, devices: Vec::new() };
        loop {
            match cluster.next()? {
                Event::Ready(device) => cluster.devices.push(*device),
                Event::Assembled if !cluster.devices.is_empty() => return Ok(cluster),
                _ => return Err(Error::Unavailable("the cluster has no device to tune on".into())),
            }
        }
    }

    fn next(&mut self) -> Result<Event> {
        match self.events.next() {
            Some(Event::Lost(why)) => Err(Error::Unavailable(why)),
            Some(event) => Ok(event),
            None => Err(Error::Unavailable("the connection to the cluster ended early".into())),
        }
    }
}

impl Scheduler for Cluster {
    fn devices(&self) -> Vec<WorkerInfo> {
        self.devices.clone()
    }

    fn run(&mut self, jobs: Vec<Job>, settings: &Settings, report: &mut dyn FnMut(Report) -> Result<()>) -> Result<()> {
        let mut open: Vec<Problem> = jobs.iter().map(|job| job.problem).collect();
        let size = jobs.len().div_ceil(BATCHES_PER_DEVICE * self.devices.len());
        let batch = |jobs| Batch { settings: settings.clone(), jobs };
        let batches: Vec<Batch> = batches(jobs, size).into_iter().map(batch).collect();
        let line = serde_json::to_string(&batches).expect("a batch is plain data") + "\n";
        // A broker that has gone is noticed below, with the reason.
        let _ = self.broker.stdin.as_mut().map(|stdin| stdin.write_all(line.as_bytes()));
        while !open.is_empty() {
            // A batch that is run again repeats the jobs that it had finished.
            if let Event::Done(outcome) = self.next()?
                && let Some(index) = open.iter().position(|&problem| problem == outcome.problem)
            {
                open.swap_remove(index);
                report(Report::Done(outcome))?;
            }
        }
        Ok(())
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // Both pipes are closed, so that it neither waits for more work nor blocks on a reader.
        self.events = Box::new(std::iter::empty());
        let _ = self.broker.wait();
    }
}

/// Turns this process into one machine's end of a [`Cluster`]: it names its device, and runs the batches on its stdin.
pub fn serve_batch(launcher: Launcher) -> ! {
    let requests = requests::<Batch>();
    let mut pool = Pool::start(&[launcher]).unwrap_or_else(|error| lose(&error));
    pool.devices().into_iter().for_each(|device| send(&Event::Ready(Box::new(device))));
    for Batch { settings, jobs } in requests {
        let mut forward = |report| {
            if let Report::Done(outcome) = report {
                send(&Event::Done(outcome));
            }
            Ok(())
        };
        pool.run(jobs, &settings, &mut forward).unwrap_or_else(|error| lose(&error));
    }
    die()
}
