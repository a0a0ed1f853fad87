//! What is left to do for each shape, given the rows that exist.

use std::path::PathBuf;

use tilehone_core::{Kernel, Libtype, Problem, Result};
use tilehone_tables::{Family, Origin, Row, Tables};

use super::destination::{Destination, same_file};
use super::request::{Catalogs, Request};
use crate::job::{Incumbent, Job};
use crate::scheduler::WorkerInfo;

/// The rows that exist before a tuning, from which its jobs follow.
pub struct Pending<'a> {
    request: &'a Request,
    destination: Option<Destination>,
    /// Whether the table is its own shape list.
    lists_itself: bool,
    /// The rows of the destination, and of the tables folder that it lies in.
    pub saved: Tables,
    /// If asked for, all that the operators would read if they were given those too.
    pub serving: Option<Tables>,
}

impl<'a> Pending<'a> {
    pub fn new(
        request: &'a Request,
        listed: &[(Problem, Origin)],
        destination: Option<Destination>,
        with_serving: bool,
    ) -> Result<Self> {
        let preshuffle =
            listed.first().is_some_and(|(problem, _)| Family::of(problem) == Family::BlockscalePreshuffled);
        let read = |base| match &destination {
            Some(destination) => destination.read_over(base, preshuffle),
            None => Ok(base),
        };
        let serving = with_serving.then(|| read(Tables::load(&request.tables)?)).transpose()?;
        let lists_itself = match &destination {
            Some(Destination::File(file)) => request.inputs.iter().any(|list| same_file(list, file)),
            _ => false,
        };
        Ok(Self { request, lists_itself, saved: read(Tables::default())?, serving, destination })
    }

    /// The job of the shape at `origin`, if it has one, and the table for its rows: that of its old row if it has one.
    ///
    /// Among devices of several kinds, a shape is done once any of them has its rows.
    pub fn job(
        &self,
        problem: Problem,
        origin: &Origin,
        devices: &[WorkerInfo],
        catalogs: Catalogs,
    ) -> Option<(Job, Option<PathBuf>)> {
        let Request { retune, compare, ref settings, .. } = *self.request;
        let mut job = Job { compare, ..Job::new(problem) };
        job.fallback |= self.request.fallback;
        let is_ours = |row: &&Row| self.destination.as_ref().is_some_and(|destination| destination.holds(&row.origin));
        let (mut own_row, mut has_winner, mut is_done) = (None, false, false);
        for WorkerInfo { info, libtypes } in devices {
            let target = &info.target;
            if job.incumbents.iter().any(|incumbent| incumbent.target == *target) {
                continue;
            }
            let [winner, fallback] = [false, true].map(|fallback| self.saved.get(target, &problem, fallback));
            own_row = own_row.or(winner.filter(is_ours));
            // A new winner could share its libtype with the old fallback row.
            job.fallback |= fallback.is_some();

            // A row whose kernel has left the registry serves nothing, so it counts as missing.
            let catalog = catalogs(target).ok();
            let fits = |kernel: &Kernel| catalog.is_some_and(|catalog| catalog.fits(target, &problem, kernel).is_ok());
            let [winner, fallback] = [winner, fallback].map(|row| row.filter(|row| fits(&row.kernel)));
            if let Some(winner) = winner {
                let is_other = |other: &Libtype| *other != winner.kernel.libtype && settings.libtypes.contains(other);
                let lacks_fallback = job.fallback && fallback.is_none() && libtypes.iter().any(is_other);
                has_winner = true;
                is_done |= compare || !lacks_fallback;
            }

            let usable = |kernel: &Kernel| libtypes.contains(&kernel.libtype) && fits(kernel);
            let rivals = match &self.serving {
                Some(serving) => [serving.lookup(target, &problem, usable).row, fallback],
                None if retune => [winner.filter(is_ours), fallback.filter(is_ours)],
                None => [winner, fallback],
            };
            let [winner, fallback] = rivals.map(|row| row.map(|row| row.kernel.clone()));
            job.incumbents.push(Incumbent { target: target.clone(), winner, fallback });
        }
        job.challenge = retune || !has_winner;
        let wanted = if retune { own_row.is_some() || !self.lists_itself } else { !is_done };
        let new_table = || Some(self.destination.as_ref()?.table_for(&origin.path, Family::of(&problem)));
        wanted.then(|| (job, own_row.map(|row| row.origin.path.to_path_buf()).or_else(new_table)))
    }
}
