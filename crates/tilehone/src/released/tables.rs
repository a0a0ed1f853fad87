//! Tables, asked about and answering in the released problems.

use std::collections::HashMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use tilehone_core::{Kernel, Result, Target};
use tilehone_tables::{self as general, NearMiss, Origin, Span, Step, Table};

use super::problem::Problem;

/// A tuned row for one of our devices.
#[derive(Debug, Clone, PartialEq)]
pub struct Row {
    /// The device that measured it.
    pub target: Target,
    /// The key.
    pub problem: Problem,
    /// The choice. Whether the registry still has it is for the caller to ask.
    pub kernel: Kernel,
    /// Microseconds per call; `None` in a row that was written by hand.
    pub us: Option<f64>,
    /// Whether it serves only where the key's winner cannot.
    pub fallback: bool,
    /// The file and line.
    pub origin: Origin,
}

impl Row {
    fn of(row: &general::Row) -> Option<Self> {
        let general::Row { target, problem, kernel, us, fallback, origin } = row.clone();
        Some(Self { target, problem: Problem::of(&problem)?, kernel, us, fallback, origin })
    }

    fn general(&self) -> general::Row {
        let Self { target, problem, kernel, us, fallback, origin } = self.clone();
        general::Row { target, problem: problem.general(), kernel, us, fallback, origin }
    }
}

/// The answer to a lookup.
#[derive(Debug, Clone, PartialEq)]
pub struct Lookup<'a> {
    /// How it ended.
    pub step: Step,
    /// The row, at any step but [`Step::Default`].
    pub row: Option<&'a Row>,
    /// Better rows whose kernels were not usable, best first.
    pub passed_over: Vec<&'a Row>,
}

/// The tuned rows for our devices. Rows for AMD GPUs are passed over.
///
/// A later layer's row wins over an earlier one's. Within a layer, the faster of two rows with one key wins, with a
/// warning. A bad row or file is skipped with a warning, and the others still serve.
#[derive(Clone, Default)]
pub struct Tables {
    general: Arc<general::Tables>,
    /// The released form of each row that has one, by the row's address in `general`. It is made on first use.
    rows: OnceLock<HashMap<usize, Row>>,
}

#[doc(hidden)]
impl From<general::Tables> for Tables {
    fn from(general: general::Tables) -> Self {
        Self { general: Arc::new(general), rows: OnceLock::new() }
    }
}

impl Tables {
    /// The tables built into the program, then those of `TILEHONE_TABLES`, then the files and folders in `extra`.
    pub fn load(extra: &[PathBuf]) -> Result<Self> {
        general::Tables::load(extra).map(Self::from)
    }

    /// The tables built into the program.
    pub fn built_in() -> Self {
        general::Tables::built_in().into()
    }

    /// Only the tables in these files and folders.
    pub fn read(paths: &[impl AsRef<Path>]) -> Result<Self> {
        general::Tables::read(paths).map(Self::from)
    }

    /// Adds a layer. `preshuffle` gives the family of a GEMM table whose name does not.
    ///
    /// # Errors
    /// If a path is missing, or a file that `paths` names itself is no table.
    pub fn with(self, paths: &[impl AsRef<Path>], preshuffle: bool) -> Result<Self> {
        Arc::unwrap_or_clone(self.general).with(paths, preshuffle).map(Self::from)
    }

    /// Adds a layer of tables that are already read. An error becomes a warning.
    pub fn with_tables(self, tables: impl IntoIterator<Item = Result<Table>>) -> Self {
        Arc::unwrap_or_clone(self.general).with_tables(tables).into()
    }

    /// Every row whose key is a [`Problem`], in the order of reading, with those that a later layer overrides.
    pub fn rows(&self) -> impl Iterator<Item = &Row> {
        self.general.rows().filter_map(|row| self.released(row))
    }

    /// The winner for exactly this key, or its fallback row.
    pub fn get(&self, target: &Target, problem: &Problem, fallback: bool) -> Option<&Row> {
        self.released(self.general.get(target, &problem.general(), fallback)?)
    }

    /// The files that were read.
    pub fn files(&self) -> &[PathBuf] {
        self.general.files()
    }

    /// The bad rows and duplicates that reading met. They were also logged through `tracing`.
    pub fn warnings(&self) -> &[String] {
        self.general.warnings()
    }

    /// The row that serves `problem` on `target`.
    ///
    /// `usable` says whether a kernel can run here. It is asked about the rows from best to worst, until it accepts
    /// one, so a key's `fallback` row serves when its winner is refused.
    pub fn lookup(&self, target: &Target, problem: &Problem, usable: impl FnMut(&Kernel) -> bool) -> Lookup<'_> {
        let found = self.general.lookup(target, &problem.general(), usable);
        let passed_over = found.passed_over.into_iter().filter_map(|row| self.released(row)).collect();
        Lookup { step: found.step, row: found.row.and_then(|row| self.released(row)), passed_over }
    }

    /// The step and row for `problem`'s shape at every token count from 1 to `most`.
    pub fn spans(
        &self,
        target: &Target,
        problem: &Problem,
        most: usize,
        usable: impl Fn(&Kernel) -> bool,
    ) -> Vec<Span<(Step, Option<&Row>)>> {
        let spans = self.general.spans(target, &problem.general(), most, usable).into_iter();
        spans
            .map(|Span { tokens, answer: (step, row) }| Span {
                tokens,
                answer: (step, row.and_then(|row| self.released(row))),
            })
            .collect()
    }

    /// The token counts for which `row` counts as tuned. They end at `usize::MAX` if there is no limit.
    pub fn serves(&self, row: &Row) -> RangeInclusive<usize> {
        self.general.serves(&row.general())
    }

    /// The row of the same operator whose key is most like `problem`'s, and the columns that differ.
    pub fn nearest(&self, target: &Target, problem: &Problem) -> Option<NearMiss> {
        self.general.nearest(target, &problem.general())
    }

    /// Says in a sentence how a lookup ended and, if that was untuned, why.
    pub fn explain(&self, target: &Target, problem: &Problem, found: &Lookup<'_>) -> String {
        let row = found.row.map(Row::general);
        let passed_over: Vec<_> = found.passed_over.iter().map(|row| row.general()).collect();
        let found = general::Lookup { step: found.step, row: row.as_ref(), passed_over: passed_over.iter().collect() };
        self.general.explain(target, &problem.general(), &found)
    }

    pub(crate) fn general(&self) -> &general::Tables {
        &self.general
    }

    fn released(&self, row: &general::Row) -> Option<&Row> {
        let address = |row: &general::Row| std::ptr::from_ref(row).addr();
        let all = || self.general.rows().filter_map(|row| Some((address(row), Row::of(row)?))).collect();
        self.rows.get_or_init(all).get(&address(row))
    }
}

impl fmt::Debug for Tables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.general.fmt(f)
    }
}
