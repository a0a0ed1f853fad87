//! What a tuning is asked to do.

use std::path::{Path, PathBuf};

use tilehone_core::{Catalog, Error, Problem, Result, Target, WeightFormat};
use tilehone_tables::{Origin, shapes};

use crate::job::Settings;

/// Finds the registry of a target's kernels.
pub(super) type Catalogs = fn(&Target) -> Result<&'static dyn Catalog>;

/// What to tune, and where the rows go. The messages of errors name the flags of `tilehone tune`.
#[derive(Debug, Clone, Default)]
pub struct Request {
    /// Shape lists, or folders of them.
    pub inputs: Vec<PathBuf>,
    /// A table, or a folder that gets a table for each list. Only a comparison can do without one.
    pub output: Option<PathBuf>,
    /// A CSV file that gains every candidate's result.
    pub journal: Option<PathBuf>,
    /// Whether GEMM shapes are of pre-shuffled weights.
    pub preshuffle: bool,
    /// The format of every shape's weights, in place of what the lists say.
    pub weights: Option<WeightFormat>,
    /// Whether only the last shape of the input is wanted.
    pub last: bool,
    /// Whether every operator's shapes get a fallback row, as routed ones always do.
    pub fallback: bool,
    /// Whether shapes that have a row are tuned again.
    pub retune: bool,
    /// Whether new rows go in order among the old ones. By default they do, except in a MoE's table.
    pub sort: Option<bool>,
    /// Whether each winner is timed against what serves now, and reported instead of saved.
    pub compare: bool,
    /// Whether a comparison saves the shapes that improved after all.
    pub update_improved: bool,
    /// More tables for what serves now.
    pub tables: Vec<PathBuf>,
    /// How each shape is searched.
    pub settings: Settings,
}

impl Request {
    pub(super) fn saves(&self) -> bool {
        !self.compare || self.update_improved
    }

    pub(super) fn shapes(&self) -> Result<Vec<(Problem, Origin)>> {
        if self.inputs.is_empty() {
            return Err(Error::Input("tune needs -i, a shape list or a folder of them".into()));
        }
        let name = self.output.as_deref().filter(|output| !output.is_dir()).and_then(Path::file_name);
        let names_preshuffled = name.is_some_and(|name| name.to_string_lossy().contains("bpreshuffle"));
        let mut listed = shapes::read_problems_as(&self.inputs, self.preshuffle || names_preshuffled, self.weights)?;
        if self.last {
            listed.drain(..listed.len().saturating_sub(1));
        }
        if let Some((_, origin)) = listed.iter().find(|(problem, _)| problem.tokens() == 0) {
            return Err(origin.error("an empty batch runs no kernel, so there is nothing to tune"));
        }
        Ok(listed)
    }
}
