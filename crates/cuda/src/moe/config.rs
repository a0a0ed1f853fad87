//! The MoE kernels' names, and the sources and geometries that they spell.

use std::collections::HashSet;
use std::sync::LazyLock;

use tilehone_core::{
    Activation, ActivationFormat, Dtype, Entry, Error, Kernel, Libtype, MoeProblem, MoeSpec, Result, Role, Variant,
    WeightFormat,
};

use super::args::{CombineArgs, GemmArgs, PrepareArgs, RescaleArgs, UnmaskArgs};
use super::rounding::Rounding;
use super::scheme::Scheme;
use super::{cluster, pack};
use crate::chip::{Chip, SHARED_LIMIT};
use crate::formats::Panels;
use crate::registry::Registry;
use crate::runtime::{Geometry, Source};

/// Shared memory left to the small kernels that wait on the same SM, where registers let them.
pub const NEIGHBOUR_BYTES: usize = 22 << 10;
const MOST_STAGES: usize = 12;
/// What the driver keeps of an SM's shared memory for each CTA.
const RESERVED_BYTES: usize = 1 << 10;
/// The most slots of a token for which `early_sum.cuh` finds room in the ring.
const MOST_SUMMED_TOPK: usize = 12;

/// One of a MoE's two GEMMs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Config {
    pub libtype: Libtype,
    /// 1 for gate and up, 2 for down.
    pub stage: usize,
    /// The most rows of an expert in one tile.
    pub tokens: usize,
    /// The CTAs that share an item of `cluster.cu`, for the calls that it takes. With 1, every call runs as a chain.
    pub cluster: usize,
}

pub static REGISTRY: LazyLock<Registry<Config>> = LazyLock::new(|| {
    let wgmma = [8, 16, 32, 64, 128].map(|tokens| (Libtype::Wgmma, tokens, 1));
    let mma = [16, 64].map(|tokens| (Libtype::Mma, tokens, 1));
    let clusters = cluster::RANKS.map(|ranks| (Libtype::Wgmma, cluster::TOKENS, ranks));
    let both_stages = |(libtype, tokens, cluster)| [1, 2].map(|stage| Config { libtype, stage, tokens, cluster });
    let configs = wgmma.into_iter().chain(mma).chain(clusters).flat_map(both_stages);
    Registry::new(configs.collect(), |config| config.entry().name)
});

/// The main loop that a scheme runs at a tile height.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// `mma.cu`.
    Mma,
    /// `swapped.cu`, which swaps A and B so that weights take the 64-row side of `wgmma`.
    Swapped,
    /// `swapped.cu`, on tokens that `rescale.cu` has brought to one scale per row.
    RowScaled,
    /// `unswapped.cu`, in which tokens take that side.
    Unswapped,
}

impl Config {
    pub fn entry(&self) -> Entry {
        let Self { libtype, stage, tokens, cluster } = *self;
        let ending = if cluster > 1 { format!("_cluster{cluster}") } else { String::new() };
        let role = if stage == 1 { Role::MoeStage1 } else { Role::MoeStage2 };
        Entry {
            libtype,
            name: format!("{libtype}_moe{stage}_{tokens}x{}{ending}", Panels::ROWS),
            role,
            block_m: tokens,
            split_k: if stage == 1 { cluster } else { 1 },
        }
    }

    pub fn scheme(&self, problem: &MoeProblem, panels: Panels) -> Scheme {
        Scheme::new(problem, panels, self.libtype, self.tokens)
    }

    pub fn form(&self, scheme: Scheme) -> Form {
        match self.tokens {
            _ if self.libtype == Libtype::Mma => Form::Mma,
            128 if !scheme.decodes() => Form::Unswapped,
            33.. if scheme.decodes() && !scheme.wide() => Form::RowScaled,
            _ => Form::Swapped,
        }
    }

    /// The steps in which a tile's cost rises with its rows.
    pub fn granule(&self, scheme: Scheme) -> usize {
        if self.form(scheme) == Form::Unswapped { 64 } else { 16 }
    }

    fn staging_bytes(&self, scheme: Scheme) -> usize {
        if self.stage == 2 && self.form(scheme) == Form::Unswapped { self.tokens * 2 * Panels::ROWS } else { 0 }
    }

    /// The sum of the regions of `ring.cuh` and `finish.cuh`, which the kernel asserts.
    fn shared_bytes(&self, scheme: Scheme, stages: usize) -> usize {
        const EXCHANGE_PITCH: usize = 272;
        const ITEM_BYTES: usize = 48;
        const BARRIER_BYTES: usize = 8;
        // The first GEMM passes up to 32 tokens between its warps through two buffers.
        let exchange = if self.stage == 1 { 2 * self.tokens.min(32) * EXCHANGE_PITCH } else { 0 };
        // A GEMM that may split K counts the parts that have arrived.
        let finish = exchange + if self.stage == 1 || self.tokens <= 32 { 16 } else { 0 };
        let token_scales = 4 * self.tokens.next_multiple_of(16);
        let (stage_scales, row_scales) = match self.form(scheme) {
            Form::Mma => return finish,
            Form::RowScaled => (0, token_scales),
            // Room for the four f32 scales of a panel follows those of the tokens.
            Form::Swapped | Form::Unswapped => (token_scales + 16, 0),
        };
        let operands = (scheme.panels.bytes() + self.tokens * scheme.block_bytes()) / scheme.stages_per_block();
        let stage = operands + stage_scales + 3 * BARRIER_BYTES;
        let [_, row_factors] = scheme.panels.factor_bytes();
        let slot = ITEM_BYTES + row_factors + row_scales + 2 * BARRIER_BYTES + size_of::<u32>();
        stages * stage + (stages + 2) * slot + finish + self.staging_bytes(scheme)
    }

    /// Small tiles of 4-bit weights leave the second GEMM's short items bound by latency, which a second CTA hides.
    pub fn ctas_per_sm(&self, scheme: Scheme) -> usize {
        let is_small = self.libtype == Libtype::Wgmma && self.tokens <= 16 && scheme.panels.bits() == 4;
        // The other loops need more than half of an SM's registers.
        let fits = if scheme.wide() {
            scheme.panels.format != WeightFormat::Mxfp4
        } else {
            scheme.terms() * self.tokens <= 16
        };
        if self.stage == 2 && is_small && fits { 2 } else { 1 }
    }

    /// Whether the kernel can sum the slice of columns before its own, in a call that is not masked.
    pub fn can_sum_early(&self, problem: &MoeProblem) -> bool {
        (self.libtype, self.stage, self.tokens) == (Libtype::Wgmma, 2, 128) && problem.topk <= MOST_SUMMED_TOPK
    }

    /// The ring is as deep as shared memory allows.
    pub fn stages(&self, scheme: Scheme) -> usize {
        let limit = SHARED_LIMIT - if self.tokens <= 32 { NEIGHBOUR_BYTES } else { 0 };
        let limit = (limit + RESERVED_BYTES) / self.ctas_per_sm(scheme) - RESERVED_BYTES;
        (1..=MOST_STAGES).take_while(|&stages| self.shared_bytes(scheme, stages) <= limit).count()
    }

    /// CTAs per cluster. Two unswapped tiles of an expert share their weights; decoded ones gain nothing by it.
    pub fn ranks(&self, problem: &MoeProblem, scheme: Scheme) -> usize {
        let [row_tiles, _] = Panels::counts(problem.model_dim, problem.inter_dim)[self.stage - 1];
        if self.form(scheme) == Form::Unswapped && row_tiles.is_multiple_of(2) { 2 } else { 1 }
    }

    pub fn geometry(&self, chip: Chip, problem: &MoeProblem, scheme: Scheme) -> Geometry {
        let (cluster, threads) = (self.ranks(problem, scheme), if self.libtype == Libtype::Mma { 256 } else { 384 });
        let shared_bytes = self.shared_bytes(scheme, self.stages(scheme));
        Geometry { shared_bytes, cluster, ..Geometry::new(chip.resident(cluster) * self.ctas_per_sm(scheme), threads) }
    }

    fn source(&self, problem: &MoeProblem, panels: Panels, options: Options) -> Source {
        // The second GEMM reads what the first quantised, and need not know to which format.
        let mut problem = *problem;
        if self.stage == 2 && problem.activations == ActivationFormat::Mxfp4 {
            problem.activations = ActivationFormat::Mxfp8;
        }
        let scheme = self.scheme(&problem, panels);
        let source = match self.form(scheme) {
            Form::Mma => Source::new::<GemmArgs>("moe_mma", include_str!("mma.cu")),
            Form::Swapped | Form::RowScaled => Source::new::<GemmArgs>("moe_swapped", include_str!("swapped.cu")),
            Form::Unswapped => Source::new::<GemmArgs>("moe_unswapped", include_str!("unswapped.cu")),
        };
        let (source, is_first) = (scheme.define_tokens(scheme.panels.define(source)), self.stage == 1);
        let rounding = if is_first { options.rounding } else { Rounding::Plain };
        define_activation(rounding.define(source), is_first.then_some(problem.activation))
            .define("STAGE", self.stage)
            .define("WEIGHT_TERMS", if is_first { scheme.weight_terms() } else { 1 })
            .define("TOKENS", self.tokens)
            .define("RANKS", self.ranks(&problem, scheme))
            .define("CTAS_PER_SM", self.ctas_per_sm(scheme))
            .define("SUMMED_TOPK", if self.can_sum_early(&problem) && !options.masked { problem.topk } else { 0 })
            .define("STAGES", self.stages(scheme))
            .define("STAGING_BYTES", self.staging_bytes(scheme))
            .define("ROW_SCALES", self.form(scheme) == Form::RowScaled)
            .define("IN_PLACE", options.masked && !is_first && stores_in_place(&problem))
            .define("DOWEIGHT", weighing_stage(&problem, options.masked) == Some(self.stage))
            .define("SHARED_BYTES", self.shared_bytes(scheme, self.stages(scheme)))
    }
}

/// Defines the macros of `totals.cuh`, for a kernel that may have no activation.
pub fn define_activation(source: Source, activation: Option<Activation>) -> Source {
    source
        .define("GELU", activation == Some(Activation::Gelu))
        .define("GELU_TANH", activation == Some(Activation::GeluTanh))
        .define("SITU", activation == Some(Activation::Situv2))
}

/// Whether the second GEMM of a masked call can store whole tiles in the output, so that no copy need follow it.
fn stores_in_place(problem: &MoeProblem) -> bool {
    problem.model_dim.is_multiple_of(Panels::ROWS)
}

/// The GEMM that applies the routing weights, unless the final sum does. A slot's result is stored in the operator's
/// type, and in fp16 it could overflow though its weighted value does not. A masked call has no such weights.
pub fn weighing_stage(problem: &MoeProblem, masked: bool) -> Option<usize> {
    if problem.doweight_stage1 { Some(1) } else { (problem.dtype == Dtype::F16 && !masked).then_some(2) }
}

/// A table row's two kernels, whose names differ only in their stage.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pair {
    pub gate_up: Config,
    pub down: Config,
}

/// What is compiled in besides the problem and the form of the weights.
#[derive(Debug, Clone, Copy, Default)]
pub struct Options {
    pub rounding: Rounding,
    pub fp8_input: bool,
    pub masked: bool,
}

impl Options {
    pub fn of(spec: &MoeSpec) -> Self {
        Self {
            rounding: Rounding::of(spec),
            fp8_input: spec.x_scale_strides.is_some(),
            masked: spec.capacity.is_some(),
        }
    }

    /// Those that a call of `problem` may have.
    fn all(problem: &MoeProblem) -> impl Iterator<Item = Self> {
        let inputs = if problem.topk == 1 { 0..4 } else { 0..2 };
        Rounding::all(problem).iter().flat_map(move |&rounding| {
            inputs.clone().map(move |bits| Self { rounding, fp8_input: bits & 1 > 0, masked: bits & 2 > 0 })
        })
    }
}

/// The kernels of one call.
pub struct Sources {
    pub prepare: Source,
    pub gate_up: Source,
    pub down: Source,
    /// The sum, or a masked call's copy if it needs one.
    pub combine: Option<Source>,
    /// It runs before each GEMM, in the form that needs it.
    pub rescale: Option<Source>,
}

impl Sources {
    pub fn iter(&self) -> impl Iterator<Item = &Source> {
        [&self.prepare, &self.gate_up, &self.down].into_iter().chain(&self.combine).chain(&self.rescale)
    }
}

impl Pair {
    pub fn all() -> impl Iterator<Item = Self> {
        let firsts = REGISTRY.configs.iter().filter(|config| config.stage == 1);
        firsts.map(|&gate_up| Self { gate_up, down: Config { stage: 2, ..gate_up } })
    }

    pub fn of(kernel: &Kernel) -> Result<Self> {
        let gate_up = REGISTRY.parse(&kernel.name, "MoE")?;
        let down = kernel.name2.as_deref().map(|name| REGISTRY.parse(name, "MoE")).transpose()?;
        let is_named =
            |pair: &Self| (pair.gate_up, Some(pair.down), gate_up.libtype) == (gate_up, down, kernel.libtype);
        Self::all().find(is_named).ok_or_else(|| {
            Error::Unsupported(format!(
                "`{kernel}` is not a first and a second stage of one libtype, block_m and cluster"
            ))
        })
    }

    pub fn kernel(&self) -> Kernel {
        Kernel { libtype: self.gate_up.libtype, name: self.gate_up.entry().name, name2: Some(self.down.entry().name) }
    }

    pub fn sources(&self, problem: &MoeProblem, panels: Panels, options: Options) -> Sources {
        let Options { rounding, fp8_input, masked } = options;
        let scheme = self.gate_up.scheme(problem, panels);
        let rescale = || Source::new::<RescaleArgs>("moe_rescale", include_str!("rescale.cu"));
        let unmask = || Source::new::<UnmaskArgs>("moe_unmask", include_str!("unmask.cu"));
        let combine = Source::new::<CombineArgs>("moe_combine", include_str!("combine.cu"))
            .define("DTYPE", problem.dtype as usize)
            .define("TOPK", problem.topk)
            // The kernel does not read this. It only makes a second instance, so that the plans of small tiles can
            // give theirs another split of L1 and shared memory.
            .define("SMALL_TILES", self.gate_up.tokens <= 32);
        Sources {
            prepare: scheme
                .define_tokens(rounding.define(Source::new::<PrepareArgs>("moe_prepare", include_str!("prepare.cu"))))
                .define("FP8_INPUT", fp8_input)
                .define("MASKED", masked),
            gate_up: self.gate_up.source(problem, panels, options),
            down: self.down.source(problem, panels, options),
            combine: if masked { (!stores_in_place(problem)).then(unmask) } else { Some(combine) },
            rescale: (self.gate_up.form(scheme) == Form::RowScaled).then(rescale),
        }
    }

    /// The kernels of packing and of a call, for whichever form packing chooses.
    pub fn all_sources(&self, problem: &MoeProblem) -> Vec<Source> {
        let half = Variant::for_tokens(problem.weights, problem.dtype).half;
        let mut sources = Vec::new();
        for panels in Panels::all(problem.weights).filter(|panels| panels.variant.half == half) {
            sources.push(pack::source(panels));
            for options in Options::all(problem) {
                sources.extend(self.sources(problem, panels, options).iter().cloned());
                if self.gate_up.cluster > 1 {
                    sources.extend(cluster::sources(problem, panels, options.rounding, None));
                }
            }
        }
        let mut seen = HashSet::new();
        sources.retain(|source| seen.insert(source.id()));
        sources
    }
}
