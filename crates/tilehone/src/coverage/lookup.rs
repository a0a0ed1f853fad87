//! The token counts at which a shape is not tuned, by the lookup that will serve it.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use tilehone_core::{Catalog, Error, Kernel, Libtype, Problem, Result, Target};
use tilehone_tables::escape::printable;
use tilehone_tables::{NearMiss, Step, Tables, amd, is_amd};

use super::demand::{Demand, Tokens};
use super::report::Gap;
use crate::backends::catalog_for;

/// Neighbouring token counts, with the name of the lookup's last step if that leaves them untuned.
type Run = (RangeInclusive<usize>, Option<&'static str>);

/// A target, with its tables.
pub(super) struct Lookup {
    target: Target,
    library: Library,
}

enum Library {
    Tilehone(Tilehone),
    Aiter(amd::Tables),
}

struct Tilehone {
    tables: Tables,
    catalog: &'static dyn Catalog,
    libtypes: Vec<Libtype>,
}

impl Lookup {
    pub fn open(target: &Target, paths: &[PathBuf]) -> Result<Self> {
        let library = if is_amd(target) {
            let tables = amd::Tables::load(paths)?;
            if tables.files().is_empty() {
                tracing::warn!("no tables were read; give AITER's `configs` folder with --tables");
            }
            Library::Aiter(tables)
        } else {
            let unknown = || Error::Input(format!("tilehone has no kernels for {}", printable(&target.gfx)));
            let (catalog, disabled) = (catalog_for(target).ok_or_else(unknown)?, Libtype::disabled()?);
            let libtypes = catalog.libtypes(target).into_iter().filter(|libtype| !disabled.contains(libtype)).collect();
            Library::Tilehone(Tilehone { tables: Tables::load(paths)?, catalog, libtypes })
        };
        Ok(Self { target: target.clone(), library })
    }

    pub fn set_libtypes(&mut self, libtypes: Vec<Libtype>) {
        if let Library::Tilehone(ours) = &mut self.library {
            ours.libtypes = libtypes;
        }
    }

    pub fn set_aiter_rules(&mut self, rules: amd::Rules) {
        if let Library::Aiter(tables) = &mut self.library {
            *tables = tables.under(rules);
        }
    }

    /// The version of AITER's lookup, if the target is an AMD GPU.
    pub fn aiter_rules(&self) -> Option<amd::Rules> {
        if let Library::Aiter(tables) = &self.library { Some(tables.rules()) } else { None }
    }

    /// The target's `gfx`, if it is an AMD GPU.
    pub fn amd_architecture(&self) -> Option<&str> {
        self.aiter_rules().map(|_| self.target.gfx.as_str())
    }

    pub fn search(&self) -> Search<'_> {
        Search { lookup: self, disputed: Vec::new(), warnings: BTreeSet::new() }
    }
}

/// The state of one check.
pub(super) struct Search<'a> {
    lookup: &'a Lookup,
    /// The demands whose gaps the other version of AITER's lookup would place differently.
    disputed: Vec<String>,
    warnings: BTreeSet<String>,
}

impl Search<'_> {
    pub fn gaps(&mut self, demand: &Demand) -> Result<Vec<Gap>> {
        let Lookup { target, library } = self.lookup;
        match library {
            Library::Tilehone(ours) => {
                let key = demand.key.with_tokens(demand.key.tokens().max(1));
                let problem = key.problem().map_err(|error| Error::Unsupported(format!("{key}: {error}")))?;
                let why = |tokens| ours.why(target, &problem.with_tokens(tokens));
                Ok(explained(untuned(ours.runs(target, &problem, &demand.tokens)), why))
            }
            Library::Aiter(tables) => {
                let (runs, warning) = aiter_runs(tables, target, demand);
                let runs = untuned(runs);
                self.warnings.extend(warning);
                let other = tables.under(tables.rules().other());
                if untuned(aiter_runs(&other, target, demand).0) != runs {
                    self.disputed.push(format!("{} ({})", demand.name, demand.key.describe_shape()));
                }
                Ok(explained(runs, |tokens| self.aiter_why(tables, demand, tokens)))
            }
        }
    }

    fn aiter_why(&self, tables: &amd::Tables, demand: &Demand, tokens: usize) -> String {
        let (target, (key, expert_mask)) = (&self.lookup.target, demand.call(tables.rules()));
        let key = key.with_tokens(tokens);
        if let Some((row, reason)) = tables.lookup(target, &key, expert_mask).refused {
            return format!("AITER does not run the row at {}: {reason}", row.origin);
        }
        if let Some(library) = amd::default_libtype(target, &key) {
            return format!("there is no row, so AITER runs its `{library}` default");
        }
        describe(tables.nearest(target, &key, expert_mask))
    }

    pub fn into_warnings(self) -> Vec<String> {
        let mut warnings = Vec::from_iter(self.warnings);
        if let (Some(rules), Some(first)) = (self.lookup.aiter_rules(), self.disputed.first()) {
            let more = match self.disputed.len() - 1 {
                0 => String::new(),
                more => format!(", and for {more} more"),
            };
            warnings.push(format!("--aiter-rules {} answers differently for {first}{more}", rules.other()));
        }
        warnings
    }
}

impl Tilehone {
    fn runs(&self, target: &Target, problem: &Problem, tokens: &Tokens) -> Vec<Run> {
        let usable = |kernel: &Kernel| self.can_run(target, problem, kernel).is_ok();
        let name = |step: Step| (!step.is_tuned()).then(|| step.name());
        match tokens {
            Tokens::Every { range, .. } => {
                let spans = self.tables.spans(target, problem, *range.end(), usable);
                spans.into_iter().filter_map(|span| Some((within(&span.tokens, range)?, name(span.answer.0)))).collect()
            }
            Tokens::Listed(counts) => {
                let step = |m| self.tables.lookup(target, &problem.with_tokens(m), usable).step;
                counts.iter().map(|&m| (m..=m, name(step(m)))).collect()
            }
        }
    }

    fn can_run(&self, target: &Target, problem: &Problem, kernel: &Kernel) -> Result<()> {
        if !self.libtypes.contains(&kernel.libtype) {
            return Err(Error::Unavailable(format!("{} is not available on {target}", kernel.libtype)));
        }
        self.catalog.fits(target, problem, kernel)
    }

    fn why(&self, target: &Target, problem: &Problem) -> String {
        let found = self.tables.lookup(target, problem, |kernel| self.can_run(target, problem, kernel).is_ok());
        let refusal = found.passed_over.first().and_then(|&row| {
            let error = self.can_run(target, problem, &row.kernel).err()?;
            Some(format!("the row at {} cannot run: {}", row.origin, printable(&error.to_string())))
        });
        refusal.unwrap_or_else(|| describe(self.tables.nearest(target, problem)))
    }
}

/// AITER's answers to a demand, and a warning if any comes from a row of another activation.
fn aiter_runs(tables: &amd::Tables, target: &Target, demand: &Demand) -> (Vec<Run>, Option<String>) {
    let (key, expert_mask) = demand.call(tables.rules());
    let answers: Vec<(RangeInclusive<usize>, amd::Lookup<'_>)> = match &demand.tokens {
        Tokens::Every { range, .. } => {
            let spans = tables.spans(target, &key, expert_mask, *range.end());
            spans.into_iter().filter_map(|span| Some((within(&span.tokens, range)?, span.answer))).collect()
        }
        Tokens::Listed(counts) => {
            counts.iter().map(|&m| (m..=m, tables.lookup(target, &key.with_tokens(m), expert_mask))).collect()
        }
    };
    let warning = answers.iter().find_map(|(_, found)| found.warning(&key));
    let name = |found: &amd::Lookup<'_>| match found.refused {
        Some(_) => Some(amd::Step::Discarded.name()),
        None => (!found.is_tuned()).then(|| found.step.name()),
    };
    (answers.iter().map(|(tokens, found)| (tokens.clone(), name(found))).collect(), warning)
}

fn within(span: &RangeInclusive<usize>, range: &RangeInclusive<usize>) -> Option<RangeInclusive<usize>> {
    Some(*span.start().max(range.start())..=*span.end().min(range.end())).filter(|common| !common.is_empty())
}

/// The first count, last count and step of each stretch of neighbouring runs that end at one untuned step.
fn untuned(runs: Vec<Run>) -> Vec<(usize, usize, &'static str)> {
    let stretches = runs.chunk_by(|a, b| a.1 == b.1);
    stretches.filter_map(|runs| Some((*runs[0].0.start(), *runs.last()?.0.end(), runs[0].1?))).collect()
}

fn explained(gaps: Vec<(usize, usize, &'static str)>, mut why: impl FnMut(usize) -> String) -> Vec<Gap> {
    gaps.into_iter().map(|(from, to, step)| Gap { from, to, step, why: why(from) }).collect()
}

fn describe(near: Option<NearMiss>) -> String {
    near.map_or_else(|| "the tables have no row for this operator".into(), |near| near.to_string())
}
