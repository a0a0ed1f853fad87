//! The token counts at which a shape is not tuned, by the lookup that will serve it.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use tilehone_core::{Catalog, Error, Kernel, Libtype, Problem, Result, Target};
use tilehone_tables::{Family, Key, NearMiss, Step, Tables, amd};

use super::lists;
use crate::options::{DeviceOption, Kernels, TargetOptions, amd_tables};
use crate::output;

/// A shape and the token counts that it must be tuned for.
pub struct Demand {
    pub name: String,
    pub key: Key,
    pub tokens: Tokens,
}

pub enum Tokens {
    /// From 1 to `most`, which rows at the powers of two up to `top_row` cover.
    Every { most: usize, top_row: usize },
    /// In rising order.
    Listed(Vec<usize>),
}

/// Neighbouring token counts of a demand that are not tuned.
pub struct Gap {
    pub from: usize,
    pub to: usize,
    pub step: &'static str,
    pub why: String,
}

/// A target, with its tables and its rules of lookup.
pub struct Judge {
    pub target: Target,
    rules: Rules,
}

enum Rules {
    Ours { tables: Tables, catalog: &'static dyn Catalog, libtypes: Vec<Libtype> },
    Aiter(amd::Tables),
}

impl Judge {
    pub fn open(target: &TargetOptions, device: &DeviceOption, tables: &[PathBuf]) -> Result<Self> {
        let (target, kernels) = target.resolve(device)?;
        let rules = match kernels {
            Some(Kernels { catalog, libtypes }) => Rules::Ours { tables: Tables::load(tables)?, catalog, libtypes },
            None => Rules::Aiter(amd_tables(tables)?),
        };
        Ok(Self { target, rules })
    }

    pub fn is_amd(&self) -> bool {
        matches!(self.rules, Rules::Aiter(_))
    }

    /// A model's problem as this target spells it: gfx942's FP8 is the FNUZ kind.
    pub fn key(&self, problem: &Problem) -> Result<Key> {
        let mut key = Key::from(problem);
        for column in ["q_dtype_a", "q_dtype_w"] {
            if self.target.gfx == "gfx942" && key.get(column) == Some("torch.float8_e4m3fn") {
                key = key.with(column, "torch.float8_e4m3fnuz")?;
            }
        }
        Ok(key)
    }

    pub fn gaps(&self, demand: &Demand) -> Result<Vec<Gap>> {
        let most = match &demand.tokens {
            Tokens::Every { most, .. } => *most,
            Tokens::Listed(counts) => counts.last().copied().unwrap_or(0),
        };
        let mut gaps: Vec<Gap> = Vec::new();
        let mut follows_gap = false;
        for (span, untuned) in self.spans(&demand.key, most.max(1))? {
            let Some((from, to)) = demand.tokens.within(&span) else { continue };
            match (untuned, gaps.last_mut()) {
                (Some(step), Some(last)) if follows_gap && last.step == step => last.to = to,
                (Some(step), _) => gaps.push(Gap { from, to, step, why: self.why(&demand.key.with_tokens(from))? }),
                (None, _) => {}
            }
            follows_gap = untuned.is_some();
        }
        Ok(gaps)
    }

    /// Every token count up to `most`, with the lookup step where that is untuned.
    fn spans(&self, key: &Key, most: usize) -> Result<Vec<(RangeInclusive<usize>, Option<&'static str>)>> {
        Ok(match &self.rules {
            Rules::Ours { tables, .. } => {
                let problem = key.problem().map_err(|error| Error::Unsupported(format!("{key}: {error}")))?;
                let spans = tables.spans(&self.target, &problem, most, |kernel| self.can_run(&problem, kernel).is_ok());
                let untuned = |step: Step| (!step.is_tuned()).then(|| step.name());
                spans.into_iter().map(|span| (span.tokens, untuned(span.answer.0))).collect()
            }
            Rules::Aiter(tables) => {
                let spans = tables.spans(&self.target, key, false, most);
                if let Some(warning) = spans.iter().find_map(|span| span.answer.warning(key)) {
                    output::note(format_args!("warning: {warning}"));
                }
                let untuned = |found: &amd::Lookup<'_>| match found.refused {
                    Some(_) => Some(amd::Step::Discarded.name()),
                    None => (!found.is_tuned()).then(|| found.step.name()),
                };
                spans.into_iter().map(|span| (span.tokens, untuned(&span.answer))).collect()
            }
        })
    }

    fn can_run(&self, problem: &Problem, kernel: &Kernel) -> Result<()> {
        match &self.rules {
            Rules::Ours { catalog, libtypes, .. } if libtypes.contains(&kernel.libtype) => {
                catalog.fits(&self.target, problem, kernel)
            }
            _ => Err(Error::Unavailable(format!("{} is not available on {}", kernel.libtype, self.target))),
        }
    }

    fn why(&self, key: &Key) -> Result<String> {
        let describe = |near: Option<NearMiss>| {
            near.map_or_else(|| "the tables have no row for this operator".into(), |near| near.to_string())
        };
        Ok(match &self.rules {
            Rules::Ours { tables, .. } => {
                let problem = key.problem()?;
                let found = tables.lookup(&self.target, &problem, |kernel| self.can_run(&problem, kernel).is_ok());
                let refused =
                    found.passed_over.first().and_then(|&row| Some((row, self.can_run(&problem, &row.kernel).err()?)));
                match refused {
                    Some((row, error)) => format!("the row at {} cannot run: {error}", row.origin),
                    None => describe(tables.nearest(&self.target, &problem)),
                }
            }
            Rules::Aiter(tables) => match tables.lookup(&self.target, key, false).refused {
                Some((row, reason)) => format!("AITER does not run the row at {}: {reason}", row.origin),
                None => describe(tables.nearest(&self.target, key, false)),
            },
        })
    }

    /// The keys whose rows would close `gaps`.
    pub fn closing(&self, demand: &Demand, gaps: &[Gap]) -> Vec<Key> {
        let is_missed = |from: usize, to: usize| gaps.iter().any(|gap| gap.from <= to && from <= gap.to);
        // AITER never looks for a MoE's own token count, only for its padded one.
        let is_padded = self.is_amd() && matches!(demand.key.family(), Family::Fmoe | Family::Fhmoe);
        let reachable = |tokens| demand.key.with_tokens(if is_padded { amd::padded_tokens(tokens) } else { tokens });
        match demand.tokens {
            Tokens::Listed(ref counts) => counts.iter().copied().filter(|&m| is_missed(m, m)).map(reachable).collect(),
            Tokens::Every { most, top_row } => lists::powers_of_two(&demand.key, top_row)
                .map(|key| key.tokens())
                .filter(|&m| is_missed(m / 2 + 1, if m == top_row { most } else { m }))
                .map(reachable)
                .collect(),
        }
    }
}

impl Tokens {
    /// The first and last of these token counts in `span`.
    fn within(&self, span: &RangeInclusive<usize>) -> Option<(usize, usize)> {
        let Self::Listed(counts) = self else { return Some((*span.start(), *span.end())) };
        let inside = &counts[counts.partition_point(|m| m < span.start())..counts.partition_point(|m| m <= span.end())];
        Some((*inside.first()?, *inside.last()?))
    }
}
