//! The walk through a config that collects its layers.

use tilehone_core::{Error, GemmProblem, Problem, Result, WeightFormat};

use crate::config::MAX_SIZE;
use crate::precision::{Precision, Stored};
use crate::{Config, Deployment, Engine, Layer, Model, Shape, family};

const MAX_LAYERS: usize = 1024;

impl Config {
    /// The layers that one rank of `deployment` runs.
    ///
    /// # Errors
    /// If the architecture is unknown, a field is missing or unusable, or a parallel degree does not divide a size.
    /// The message names the field.
    pub fn layers(&self, deployment: &Deployment) -> Result<Model> {
        for (flag, value) in [("tp", deployment.tp), ("ep", deployment.ep), ("pad-experts", deployment.pad_experts)] {
            if !(1..=MAX_SIZE).contains(&value) {
                return Err(Error::Input(format!("--{flag} is {value}, but must be from 1 to {MAX_SIZE}")));
            }
        }
        if !deployment.any_architecture {
            family::check(self)?;
        }
        let hidden = self.size("hidden_size")?;
        let depth = self.size("num_hidden_layers")?;
        if depth > MAX_LAYERS {
            return Err(self.error("num_hidden_layers", format_args!("is {depth}, but must be at most {MAX_LAYERS}")));
        }
        let precision = Precision::read(self)?;
        let mut walk = Walk { config: self, deployment, precision, hidden, depth, at: vec![], model: Model::default() };
        if walk.precision.is_none() && deployment.weights.is_none() {
            walk.note("the checkpoint is not quantised; assuming FP8 blocks, which --weights changes");
        }
        walk.attention()?;
        walk.feed_forward()?;
        walk.draft_layer()?;
        walk.leave("lm_head", UNQUANTIZED);
        if self.anywhere("vision_config").is_some() {
            walk.leave("vision tower", UNQUANTIZED);
        }
        Ok(walk.model)
    }
}

/// Why most layers that are left out are.
pub(crate) const UNQUANTIZED: &str = "stays in 16 or 32 bits";

pub(crate) struct Walk<'a> {
    pub config: &'a Config,
    pub deployment: &'a Deployment,
    pub precision: Option<Precision>,
    pub hidden: usize,
    pub depth: usize,
    /// The decoder layers that hold the modules being added.
    pub at: Vec<usize>,
    pub model: Model,
}

/// A projection: its name where the engine keeps it apart, its module in the checkpoint, and its outputs.
pub(crate) type Part<'a> = (&'static str, &'a str, usize);

impl Walk<'_> {
    /// Whether the engine joins the projections that share an input.
    pub fn fuses(&self) -> bool {
        self.deployment.engine != Engine::Transformers
    }

    /// One rank's share of a field.
    pub fn shard(&self, field: &str) -> Result<usize> {
        self.divide(field, self.config.size(field)?, "tp", self.deployment.tp)
    }

    pub fn divide(&self, field: &str, size: usize, flag: &str, degree: usize) -> Result<usize> {
        if size.is_multiple_of(degree) {
            return Ok(size / degree);
        }
        Err(self.config.error(field, format_args!("is {size}, which --{flag} {degree} does not divide")))
    }

    /// Adds projections of one input: as the layer `name`, or apart, as the engine has them.
    pub fn fused(&mut self, name: &'static str, parts: &[Part<'_>], k: usize) -> Result<()> {
        if self.fuses() {
            return self.linear((name, parts[0].1, parts.iter().map(|part| part.2).sum()), k);
        }
        parts.iter().try_for_each(|&part| self.linear(part, k))
    }

    pub fn linear(&mut self, (name, module, n): Part<'_>, k: usize) -> Result<()> {
        if n.max(k) > MAX_SIZE {
            return Err(Error::Input(format!("the config makes {name} {n} x {k}, but no size may pass {MAX_SIZE}")));
        }
        if self.at.is_empty() {
            return Ok(());
        }
        let problem = Problem::Gemm(GemmProblem { m: 1, n, k, layout: self.deployment.layout });
        let problem = match self.stored(module, |precision| &precision.linear) {
            Some(stored)
                if stored != Stored::As(WeightFormat::Fp8) && self.deployment.weights != Some(WeightFormat::Fp8) =>
            {
                Err(format!("stored in {stored}; --weights fp8 takes it as FP8 blocks"))
            }
            _ => problem.validate().map(|()| problem).map_err(|error| error.to_string()),
        };
        self.model.layers.push(Layer { name, shape: Shape::Gemm { n, k }, problem, rows_per_token: 1 });
        Ok(())
    }

    /// How a module is stored, unless the whole checkpoint is unquantised.
    pub fn stored(&self, module: &str, format: impl Fn(&Precision) -> &Stored) -> Option<Stored> {
        let precision = self.precision.as_ref()?;
        Some(if precision.exclusions.cover(module, &self.at) { Stored::Unquantized } else { format(precision).clone() })
    }

    pub fn leave(&mut self, name: &'static str, why: &'static str) {
        self.model.left_out.push((name, why));
    }

    pub fn note(&mut self, note: impl Into<String>) {
        self.model.notes.push(note.into());
    }

    /// The layer that drafts tokens for speculative decoding, which transformers does not load.
    fn draft_layer(&mut self) -> Result<()> {
        let drafts = self.config.count(self.config.spelling(&["num_nextn_predict_layers", "mtp_num_hidden_layers"]))?;
        if drafts == 0 || !self.fuses() {
            return Ok(());
        }
        if !self.config.has("hc_mult") {
            self.leave("mtp.eh_proj", UNQUANTIZED);
            return Ok(());
        }
        self.at = vec![self.depth];
        self.linear(("mtp.e_proj", "e_proj", self.hidden), self.hidden)?;
        self.linear(("mtp.h_proj", "h_proj", self.hidden), self.hidden)?;
        if let Some(h_proj) = self.model.layers.last_mut() {
            h_proj.rows_per_token = self.config.size("hc_mult")?;
        }
        Ok(())
    }
}
