//! The MoE kernels' names, and the sources and geometries that they spell.

use std::sync::LazyLock;

use tilehone_core::{
    Activation, ActivationFormat, Entry, Error, Kernel, Libtype, MoeProblem, Result, Role, WeightFormat,
};

use super::plan::{CombineArgs, GemmArgs, LevelArgs, PrepareArgs};
use super::scheme::Panels;
use super::{Scheme, pack};
use crate::catalog::Registry;
use crate::chip::{Chip, SHARED_LIMIT};
use crate::runtime::{Geometry, Source};

/// Shared memory left to the small kernels that wait on the same SM, where registers let them.
const NEIGHBOUR_BYTES: usize = 22 << 10;
const MOST_STAGES: usize = 12;

/// One of a MoE's two GEMMs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Config {
    pub libtype: Libtype,
    /// 1 for gate and up, 2 for down.
    pub stage: usize,
    /// The most rows of an expert in one tile.
    pub tokens: usize,
}

pub static REGISTRY: LazyLock<Registry<Config>> = LazyLock::new(|| {
    let wgmma = [8, 16, 32, 64, 128].map(|tokens| (Libtype::Wgmma, tokens));
    let mma = [16, 64].map(|tokens| (Libtype::Mma, tokens));
    let both_stages = |(libtype, tokens)| [1, 2].map(|stage| Config { libtype, stage, tokens });
    Registry::new(wgmma.into_iter().chain(mma).flat_map(both_stages).collect(), |config| config.entry().name)
});

/// The main loop that a scheme runs at a tile height.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// `mma.cu`.
    Mma,
    /// `swapped.cu`.
    Swapped,
    /// `swapped.cu`, behind `level.cu`.
    Levelled,
    /// `upright.cu`.
    Upright,
}

impl Config {
    pub fn entry(&self) -> Entry {
        let Self { libtype, stage, tokens } = *self;
        let role = if stage == 1 { Role::MoeStage1 } else { Role::MoeStage2 };
        Entry {
            libtype,
            name: format!("{libtype}_moe{stage}_{tokens}x{}", Panels::ROWS),
            role,
            block_m: tokens,
            split_k: 1,
        }
    }

    pub fn form(&self, scheme: Scheme) -> Form {
        match self.tokens {
            _ if self.libtype == Libtype::Mma => Form::Mma,
            128 if !scheme.decodes() => Form::Upright,
            33.. if scheme.decodes() && !scheme.wide() => Form::Levelled,
            _ => Form::Swapped,
        }
    }

    /// The steps in which a tile's cost rises with its rows.
    pub fn granule(&self, scheme: Scheme) -> usize {
        if self.form(scheme) == Form::Upright { 64 } else { 16 }
    }

    fn staging_bytes(&self, scheme: Scheme) -> usize {
        if self.stage == 2 && self.form(scheme) == Form::Upright { self.tokens * 2 * Panels::ROWS } else { 0 }
    }

    fn shared_bytes(&self, scheme: Scheme, stages: usize) -> usize {
        let finish = if self.stage == 1 { 2 * self.tokens.min(32) * 272 + 16 } else { 0 };
        let scales = self.tokens.div_ceil(16) * 64;
        let (stage_scales, row_scales) = match self.form(scheme) {
            Form::Mma => return finish,
            Form::Levelled => (0, scales),
            Form::Swapped | Form::Upright => (scales + 16, 0),
        };
        let stage = scheme.panels.bytes() + self.tokens * scheme.block_bytes() + stage_scales + 24;
        let slot = 48 + row_scales + 20 + if scheme.panels.format == WeightFormat::Fp8 { 0 } else { 1024 };
        stages * stage + (stages + 2) * slot + finish + self.staging_bytes(scheme)
    }

    /// The ring is as deep as shared memory allows.
    pub fn stages(&self, scheme: Scheme) -> usize {
        let limit = SHARED_LIMIT - if self.tokens <= 32 { NEIGHBOUR_BYTES } else { 0 };
        (1..=MOST_STAGES).take_while(|&stages| self.shared_bytes(scheme, stages) <= limit).count()
    }

    /// CTAs per cluster. Two upright tiles of an expert share their weights; decoded ones gain nothing by it.
    pub fn ranks(&self, problem: &MoeProblem, scheme: Scheme) -> usize {
        let [row_tiles, _] = Panels::counts(problem.model_dim, problem.inter_dim)[self.stage - 1];
        if self.form(scheme) == Form::Upright && row_tiles.is_multiple_of(2) { 2 } else { 1 }
    }

    pub fn geometry(&self, chip: Chip, problem: &MoeProblem, scheme: Scheme) -> Geometry {
        let (cluster, threads) = (self.ranks(problem, scheme), if self.libtype == Libtype::Mma { 256 } else { 384 });
        let shared_bytes = self.shared_bytes(scheme, self.stages(scheme));
        Geometry { shared_bytes, cluster, ..Geometry::new(chip.resident(cluster), threads) }
    }

    fn source(&self, problem: &MoeProblem, folded: bool) -> Source {
        // The second GEMM reads what the first quantised, and need not know to which format.
        let mut problem = *problem;
        if self.stage == 2 && problem.activations == ActivationFormat::Mxfp4 {
            problem.activations = ActivationFormat::Mxfp8;
        }
        let scheme = Scheme::new(&problem, folded, self);
        let source = match self.form(scheme) {
            Form::Mma => Source::new::<GemmArgs>("moe_mma", include_str!("mma.cu")),
            Form::Swapped | Form::Levelled => Source::new::<GemmArgs>("moe_swapped", include_str!("swapped.cu")),
            Form::Upright => Source::new::<GemmArgs>("moe_upright", include_str!("upright.cu")),
        };
        scheme
            .define_tokens(scheme.panels.define(source))
            .define("STAGE", self.stage)
            .define("TOKENS", self.tokens)
            .define("RANKS", self.ranks(&problem, scheme))
            .define("STAGES", self.stages(scheme))
            .define("STAGING_BYTES", self.staging_bytes(scheme))
            .define("ROW_SCALES", self.form(scheme) == Form::Levelled)
            .define("GELU", self.stage == 1 && problem.activation == Activation::Gelu)
            .define("DOWEIGHT", self.stage == 1 && problem.doweight_stage1)
            .define("SHARED_BYTES", self.shared_bytes(scheme, self.stages(scheme)))
    }
}

/// A table row's two kernels, of one libtype and one `block_m`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pair(pub [Config; 2]);

impl Pair {
    pub fn of(kernel: &Kernel) -> Result<Self> {
        let first = REGISTRY.parse(&kernel.name, "MoE")?;
        let second = kernel.name2.as_deref().map(|name| REGISTRY.parse(name, "MoE")).transpose()?;
        let partners = |second: &Config| {
            let in_libtype = first.libtype == kernel.libtype && second.libtype == kernel.libtype;
            in_libtype && (first.stage, second.stage) == (1, 2) && first.tokens == second.tokens
        };
        second.filter(partners).map(|second| Self([first, second])).ok_or_else(|| {
            Error::Unsupported(format!("`{kernel}` is not a first and a second stage of one libtype and one block_m"))
        })
    }

    pub fn kernel(&self) -> Kernel {
        let [first, second] = self.0.map(|config| config.entry());
        Kernel { libtype: first.libtype, name: first.name, name2: Some(second.name) }
    }

    /// A call's kernels: prepare, the two GEMMs, combine and, if the form needs it, level.
    pub fn sources(&self, problem: &MoeProblem, folded: bool) -> Vec<Source> {
        let scheme = Scheme::new(problem, folded, &self.0[0]);
        let prepare = scheme.define_tokens(Source::new::<PrepareArgs>("moe_prepare", include_str!("prepare.cu")));
        let combine = Source::new::<CombineArgs>("moe_combine", include_str!("combine.cu"))
            .define("DTYPE", problem.dtype as usize)
            .define("TOPK", problem.topk)
            // Unused by the code: it makes a second instance, whose split of L1 the plan sets apart.
            .define("SMALL_TILES", self.0[0].tokens <= 32);
        let mut sources = vec![prepare, self.0[0].source(problem, folded), self.0[1].source(problem, folded), combine];
        if self.0[0].form(scheme) == Form::Levelled {
            sources.push(Source::new::<LevelArgs>("moe_level", include_str!("level.cu")));
        }
        sources
    }

    /// The kernels of packing and of a call, for whichever form packing chooses.
    pub fn all_sources(&self, problem: &MoeProblem) -> Vec<Source> {
        let of_form = |panels: Panels| self.sources(problem, panels.folded).into_iter().chain([pack::source(panels)]);
        Panels::all(problem.weights).flat_map(of_form).collect()
    }
}
