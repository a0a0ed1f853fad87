//! What is left to do for each shape, given the rows that exist.

use tilehone_core::{Kernel, Libtype, Problem, Result};
use tilehone_tables::{Family, Origin, Row, Tables};
use tilehone_tune::{Incumbent, Job, Settings, Station};

use super::Tune;
use super::destination::{Destination, same_file};
use crate::device::backend;

/// The rows that exist before a tuning.
pub struct Backlog<'a> {
    flags: &'a Tune,
    destination: Option<&'a Destination>,
    /// Whether the table is its own shape list.
    lists_itself: bool,
    /// The rows of `-o`, and of the tables folder that it lies in.
    pub saved: Tables,
    /// With `--compare` or `--run_config`, all that the operators would read if they were given those too.
    pub serving: Option<Tables>,
}

impl<'a> Backlog<'a> {
    pub fn new(flags: &'a Tune, listed: &[(Problem, Origin)], destination: Option<&'a Destination>) -> Result<Self> {
        let preshuffle = listed.first().is_some_and(|(problem, _)| Family::of(problem).name().contains("bpreshuffle"));
        let read = |base| match destination {
            Some(destination) => destination.read_over(base, preshuffle),
            None => Ok(base),
        };
        let serves = flags.compare || flags.run_config.is_some();
        let serving = serves.then(|| read(Tables::load(&flags.tables.tables)?)).transpose()?;
        let lists_itself = match destination {
            Some(Destination::File(file)) => flags.input.iter().any(|list| same_file(list, file)),
            _ => false,
        };
        Ok(Self { flags, destination, lists_itself, saved: read(Tables::default())?, serving })
    }

    /// A shape's job, if it has one, and the row of the destination that the new ones replace or stand beside.
    ///
    /// Among devices of several kinds, a shape is done once any of them has its rows.
    pub fn job(&self, problem: Problem, stations: &[Station], settings: &Settings) -> Option<(Job, Option<&Row>)> {
        let Tune { all, compare, .. } = *self.flags;
        let mut job = Job { compare, ..Job::new(problem) };
        job.fallback |= self.flags.fallback;
        let is_ours = |row: &&Row| self.destination.is_some_and(|destination| destination.holds(&row.origin));
        let (mut own_row, mut has_winner, mut is_done) = (None, false, false);
        for Station { info, libtypes } in stations {
            let target = &info.target;
            if job.incumbents.iter().any(|incumbent| incumbent.target == *target) {
                continue;
            }
            let [winner, fallback] = [false, true].map(|fallback| self.saved.get(target, &problem, fallback));
            own_row = own_row.or(winner.filter(is_ours));
            // A new winner could share its libtype with the old fallback row.
            job.fallback |= fallback.is_some();

            // A row whose kernel has left the registry serves nothing, so it counts as missing.
            let catalog = backend::catalog(target).ok();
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
                None if all => [winner.filter(is_ours), fallback.filter(is_ours)],
                None => [winner, fallback],
            };
            let [winner, fallback] = rivals.map(|row| row.map(|row| row.kernel.clone()));
            job.incumbents.push(Incumbent { target: target.clone(), winner, fallback });
        }
        job.challenge = all || !has_winner;
        let wanted = if all { own_row.is_some() || !self.lists_itself } else { !is_done };
        wanted.then_some((job, own_row))
    }
}
