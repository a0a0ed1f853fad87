//! GEMM: its four families of kernels, and the choice among them.

pub mod cost;
pub mod cublaslt;
mod form;
mod mma;
mod operands;
mod plan;
pub mod stream;
pub mod tile;
pub mod tile_shapes;
mod walk;

use std::sync::LazyLock;

pub use plan::GemmPlan;
#[cfg(test)]
pub use plan::Staging;
use tilehone_core::{Candidate, Dtype, Entry, Error, GemmInput, GemmProblem, GemmSpec, Kernel, Libtype, Result, Role};

use self::cost::cheapest;
pub use self::cost::overlapped;
use crate::chip::Chip;
use crate::quantize;
use crate::registry::Registry;
use crate::runtime::Source;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Config {
    Stream(stream::Config),
    Tile(tile::Config),
    Mma(mma::Config),
    Cublaslt(cublaslt::Config),
}

pub static REGISTRY: LazyLock<Registry<Config>> = LazyLock::new(|| {
    let hopper = stream::Config::all().map(Config::Stream).chain(tile::Config::all().map(Config::Tile));
    let others = mma::CONFIGS.map(Config::Mma).into_iter().chain(cublaslt::CONFIGS.map(Config::Cublaslt));
    Registry::new(hopper.chain(others).collect(), |config| config.entry().name)
});

impl Config {
    pub fn of(kernel: &Kernel) -> Result<Self> {
        let config = REGISTRY.parse(&kernel.to_string(), "GEMM")?;
        if Libtype::of_kernel(&kernel.name) != Some(kernel.libtype) {
            return Err(Error::Unsupported(format!("`{kernel}` is not in the libtype {}", kernel.libtype)));
        }
        Ok(config)
    }

    pub fn entry(&self) -> Entry {
        let (libtype, name, block_m, split_k) = match self {
            Self::Stream(config) => (Libtype::Wgmma, config.to_string(), config.shape.tokens, config.shape.split),
            Self::Tile(config) => (Libtype::Wgmma, config.to_string(), config.shape.tile_m(), config.shape.split),
            Self::Mma(config) => (Libtype::Mma, config.to_string(), config.tile_m(), config.warps_k),
            Self::Cublaslt(config) => (Libtype::Cublaslt, config.name.into(), 128, 1),
        };
        Entry { libtype, name: format!("{libtype}_{name}"), role: Role::Gemm, block_m, split_k }
    }

    pub fn fits(&self, problem: &GemmProblem) -> Result<()> {
        let refusal = match self {
            Self::Tile(config) => config.shape.refusal(problem),
            Self::Stream(config) => config.shape.refusal(problem),
            Self::Cublaslt(config) => config.refusal(problem),
            Self::Mma(_) => None,
        };
        refusal.map_or(Ok(()), |reason| Err(Error::Unsupported(format!("`{}` {reason}", self.entry().name))))
    }

    /// The type of a call's tokens, if a launch of its own must quantise them.
    pub fn needs_quantizer(&self, chip: Chip, spec: &GemmSpec) -> Option<Dtype> {
        match (self, spec.input) {
            (Self::Stream(config), _) if config.shape.quantizes(chip, spec).is_some() => None,
            (_, GemmInput::Values(dtype)) => spec.problem.token_scheme(spec.ue8m0).map(|_| dtype),
            (_, GemmInput::Quantized { .. }) => None,
        }
    }

    /// The kernels behind every form of call on `problem`'s shape.
    pub fn sources(&self, problem: &GemmProblem) -> Result<Vec<Source>> {
        self.fits(problem)?;
        let mut sources = match self {
            Self::Stream(config) => config.shape.sources(problem),
            Self::Tile(config) => config.shape.sources(problem),
            Self::Mma(config) => config.sources(problem),
            Self::Cublaslt(_) => Vec::new(),
        };
        for scheme in [false, true].into_iter().filter_map(|ue8m0| problem.token_scheme(ue8m0)) {
            let forms = [Dtype::Bf16, Dtype::F16].into_iter().flat_map(|dtype| [(dtype, false), (dtype, true)]);
            sources.extend(forms.map(|(dtype, gated)| quantize::source(scheme, dtype, gated)));
        }
        Ok(sources)
    }
}

pub fn candidates(chip: Chip, problem: &GemmProblem) -> Vec<Candidate> {
    /// A Hopper kernel predicted to take this many times the best one's time is not worth compiling.
    const HOPELESS: f64 = 1.35;
    let streams = stream::candidates(chip, problem).into_iter().map(|(config, us)| (Config::Stream(config), us));
    let tiles = tile::candidates(chip, problem).into_iter().map(|(config, us)| (Config::Tile(config), us));
    let mut costs = cheapest(streams.chain(tiles), 80);
    let best = costs.first().map_or(0.0, |cost| cost.1);
    costs.retain(|cost| cost.1 <= HOPELESS * best);
    costs.extend(cheapest(mma::CONFIGS.iter().map(|config| (Config::Mma(*config), config.cost(chip, problem))), 2));
    let of_library = cublaslt::CONFIGS.into_iter().filter(|config| config.refusal(problem).is_none());
    costs.extend(of_library.map(|config| (Config::Cublaslt(config), config.cost(chip, problem, best))));
    let candidate = |(config, predicted_us): (Config, f64)| {
        let Entry { libtype, name, .. } = config.entry();
        Candidate { kernel: Kernel { libtype, name, name2: None }, predicted_us }
    };
    costs.into_iter().map(candidate).collect()
}
