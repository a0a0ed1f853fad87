//! Sizes and launches `tile.cu`, the persistent GEMM for many tokens.

use std::fmt;

use tilehone_core::{BLOCK, Dtype, Error, GemmProblem, GemmSpec, Result, Stream, WeightFormat, WeightLayout};

use super::cost::{blocked_share, cheapest, narrow_share, overlapped};
use super::form::Form;
use super::operands::{Batch, Engine, Operands, block_map};
use super::tile_shapes::{SHAPES, Shape};
use super::walk::{Bands, Evict, Path, WAVE_COLUMNS, Walk};
use crate::chip::{CLOCKS_PER_US, Chip, SHARED_LIMIT};
use crate::runtime::args::kernel_struct;
use crate::runtime::{Context, Function, Geometry, Pointer, Source, TensorMap, TensorView, Unit};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Config {
    pub shape: Shape,
    walk: Walk,
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Shape { mma_n, cluster: [cluster_m, cluster_n], stages, k_unroll, overlap, out_buffers, .. } = self.shape;
        write!(f, "tile_{}x{}_n{mma_n}_c{cluster_m}x{cluster_n}", self.shape.tile_m(), self.shape.tile_n())?;
        write!(f, "_s{stages}_u{k_unroll}_a{}_o{out_buffers}", 1 + usize::from(overlap))?;
        if self.shape.split > 1 {
            write!(f, "_split{}", self.shape.split)?;
        }
        write!(f, "_{}", self.walk)
    }
}

kernel_struct! {
    struct Args<'a> {
        operands: Operands<'a>, bands: Bands, steps: usize,
        path: Path, stream_weights: bool, stream_out: bool, copy_scales: bool, batch: Batch,
    }
}

/// What a call's form, rather than the kernel's name, compiles in.
#[derive(Debug, Clone, Copy)]
struct Variant {
    /// TMA reads row-major scales, four K blocks at a time.
    row_scales: bool,
    /// There is a bias, or the result is f16, or its rows are not multiples of 16 bytes.
    general: bool,
}

impl Shape {
    pub const fn tile_m(&self) -> usize {
        64 * self.math_wgs
    }

    const fn tile_n(&self) -> usize {
        self.mma_n * self.passes
    }

    pub fn shared_bytes(&self, row_scales: bool) -> usize {
        let scale_groups = self.tile_n() >> self.tile_n().trailing_zeros().min(7);
        let stage = (self.tile_m() + self.tile_n()) * BLOCK + scale_groups.next_multiple_of(4) * 4 + 24;
        let scale_blocks = self.stages.next_multiple_of(if row_scales { 4 } else { 1 });
        let room = match self.split {
            1 => self.out_buffers * 32 * self.mma_n,
            split => (split - 1) * 64 * self.tile_n() + 8,
        };
        self.stages * stage + scale_blocks * self.tile_m() * 4 + 4 * self.math_wgs / self.split * room
    }

    /// With one turn of the loop per tile, copying the scales is faster than TMA's 16-byte rows.
    fn reads_row_scales(&self, problem: &GemmProblem) -> bool {
        let has_rows = problem.weights == WeightFormat::Fp8 && problem.batch == 1 && problem.k_blocks() > 4;
        has_rows && self.k_unroll.is_multiple_of(4) && self.shared_bytes(true) <= SHARED_LIMIT
    }

    pub fn refusal(&self, problem: &GemmProblem) -> Option<&'static str> {
        let splits_groups = !(self.tile_n() / self.cluster[0]).is_multiple_of(16);
        if problem.weights == WeightFormat::Unquantized {
            Some("reads only FP8 weights")
        } else if problem.batch > 1 && !problem.n.is_multiple_of(self.tile_n() * self.cluster[1]) {
            Some("has tiles that do not divide the N of a batch")
        } else {
            (problem.layout == WeightLayout::Preshuffled && splits_groups)
                .then_some("cuts pre-shuffled groups of 16 rows")
        }
    }

    fn source(&self, form: Form, variant: Variant) -> Source {
        form.define(Source::new::<Args>("gemm_tile", include_str!("tile.cu")))
            .define("MATH_WGS", self.math_wgs)
            .define("MMA_N", self.mma_n)
            .define("PASSES", self.passes)
            .define("CLUSTER_M", self.cluster[0])
            .define("CLUSTER_N", self.cluster[1])
            .define("STAGES", self.stages)
            .define("K_UNROLL", self.k_unroll)
            .define("OVERLAP", self.overlap)
            .define("OUT_BUFFERS", self.out_buffers)
            .define("SPLIT", self.split)
            .define("WAVE_COLUMNS", WAVE_COLUMNS)
            .define("ROW_SCALES", variant.row_scales)
            .define("GENERAL", variant.general)
            .define("SHARED_BYTES", self.shared_bytes(variant.row_scales))
    }

    /// Every variant that a call on `problem`'s shape can take, that of the tuner's call first.
    pub fn sources(&self, problem: &GemmProblem) -> Vec<Source> {
        let variants = [(false, false), (false, true), (true, false), (true, true)];
        let variants = variants.into_iter().map(|(row_scales, general)| Variant { row_scales, general });
        let possible = variants.filter(|variant| !variant.row_scales || self.reads_row_scales(problem));
        possible.map(|variant| self.source(Form::all(problem)[0], variant)).collect()
    }

    const fn cluster_size(&self) -> usize {
        self.cluster[0] * self.cluster[1] * self.split
    }

    /// The K blocks that one CTA takes of a tile.
    const fn steps(&self, k_blocks: usize) -> usize {
        k_blocks.div_ceil(self.split).next_multiple_of(self.k_unroll)
    }

    /// Tiles of a cluster's size along M and N.
    const fn cluster_tiles(&self, m: usize, n: usize) -> [usize; 2] {
        [m.div_ceil(self.tile_m() * self.cluster[0]), n.div_ceil(self.tile_n() * self.cluster[1])]
    }

    fn cost(&self, chip: Chip, problem: &GemmProblem) -> f64 {
        let [tall, wide] = self.cluster_tiles(problem.m, problem.batch * problem.n);
        let (ctas, resident) = (tall * wide * self.cluster_size(), chip.resident(self.cluster_size()));
        let (mmas, width) = ((self.math_wgs * self.passes) as f64, self.mma_n as f64);
        let filled = problem.m as f64 / (tall * self.tile_m() * self.cluster[0]) as f64;
        let loaded_rows = filled * (self.tile_m() / self.cluster[1]) as f64 + (self.tile_n() / self.cluster[0]) as f64;
        let (steps, waves) = (self.steps(problem.k_blocks()) as f64, ctas.div_ceil(resident) as f64);
        let (area, split) = ((self.tile_m() * self.tile_n()) as f64, self.split as f64);
        // An MMA takes two clocks a column, unless reading its operands from shared memory takes longer.
        let drain_clocks = (if self.math_wgs == 1 { 279.0 } else { 97.4 }) / self.k_unroll as f64;
        let math_clocks = mmas * (2.0 * width).max(69.2 + width) + drain_clocks;
        let load_clocks = 1.3 * loaded_rows * ctas.min(chip.sms) as f64 / chip.sms as f64;
        let tile_clocks = steps * (math_clocks.powi(3) + load_clocks.powi(3)).cbrt() + 0.024 * area;
        // A split passes its sums between SMs, and starts new CTAs for each wave.
        let adding = if self.split > 1 { waves * (0.68e-4 * area * (split - 1.0) / split + 1.36) - 1.1 } else { 0.0 };
        let busy = 1.43 * waves * tile_clocks / CLOCKS_PER_US + adding;
        // A GPU lowers its clock as its power rises, so all work costs some time, even on SMs that finish early.
        let block_heat = 2.0 * mmas * width * (0.7 + 0.3 * filled) + 0.1 * loaded_rows;
        let heat = 0.58 * ctas as f64 * steps * block_heat / (chip.sms as f64 * CLOCKS_PER_US);
        let bytes = (problem.batch * ((problem.n + problem.m) * problem.padded_k() + problem.m * problem.n)) as f64;
        let narrowing = 1.0 + 0.29 * chip.narrow_loss * narrow_share(chip, ctas);
        let memory = 0.95 * narrowing * bytes / chip.bytes_per_us;
        let clustering = if self.cluster == [1, 1] { 0.0 } else { 0.56 };
        let start = 0.77 + 0.19 * chip.blocked_loss * blocked_share(chip, ctas) + clustering;
        // Nothing overlaps the last tile's stores.
        start + overlapped(overlapped(busy, heat), memory) + 4.7e-5 * area
    }
}

impl Config {
    /// Every shape with every walk that it can take. CTAs that split K cannot snake.
    pub fn all() -> impl Iterator<Item = Self> {
        let walks = |shape: Shape| Walk::banded().chain(Walk::snakes().filter(move |_| shape.split == 1));
        SHAPES.iter().flat_map(move |&shape| walks(shape).map(move |walk| Self { shape, walk }))
    }
}

pub fn candidates(chip: Chip, problem: &GemmProblem) -> Vec<(Config, f64)> {
    // For few tokens and a scale per channel, a near tie goes to the streaming kernel.
    let handicap = if problem.weights == WeightFormat::Fp8Channel && problem.m <= 32 { 1.04 } else { 1.0 };
    // Splits are ranked apart, so that they cannot crowd out the shapes that they often tie with.
    let best = |splits: bool, count| {
        let fitting =
            SHAPES.iter().copied().filter(|shape| (shape.split > 1) == splits && shape.refusal(problem).is_none());
        cheapest(fitting.map(|shape| (shape, handicap * shape.cost(chip, problem))), count)
    };
    let shapes = cheapest(best(false, 13).into_iter().chain(best(true, 3)), 16);
    let mut costs = Vec::new();
    for (rank, (shape, us)) in shapes.into_iter().enumerate() {
        // Walks move a time by a percent or two, which only the leading shapes can use.
        let walks = Walk::likely(problem, shape.split > 1).into_iter().take(if rank < 3 { 3 } else { 2 }).zip(0..);
        costs.extend(walks.map(|(walk, i)| (Config { shape, walk }, us * (1.0 + 0.002 * f64::from(i)))));
    }
    costs
}

pub struct Loaded {
    context: &'static Context,
    kernel: Function,
    config: Config,
    form: Form,
    batch: Batch,
    row_scales: bool,
}

impl Loaded {
    pub fn new(context: &'static Context, config: Config, spec: &GemmSpec, scale_strides: [usize; 2]) -> Result<Self> {
        let problem = &spec.problem;
        let in_rows =
            scale_strides[1] == 1 && scale_strides[0].is_multiple_of(4) && scale_strides[0] >= problem.k_blocks();
        let variant = Variant {
            row_scales: in_rows && config.shape.reads_row_scales(problem),
            general: spec.bias.is_some() || spec.out != Dtype::Bf16 || !problem.n.is_multiple_of(8),
        };
        let (form, batch) = (Form::of(spec), Batch::new(spec, config.shape.tile_n()));
        let kernel = context.function(&config.shape.source(form, variant))?;
        Ok(Self { context, kernel, config, form, batch, row_scales: variant.row_scales })
    }
}

/// The maps for whole slices of an operand's rows and for the last, partial one. Where only one kind exists, it is both.
fn edged(rows: usize, slice: usize, map: impl Fn(usize) -> Result<TensorMap>) -> Result<[TensorMap; 2]> {
    let whole = map(slice.min(rows))?;
    Ok([whole, if rows > slice && !rows.is_multiple_of(slice) { map(rows % slice)? } else { whole }])
}

impl Engine for Loaded {
    fn launch(&self, stream: Stream, operands: &Operands<'_>, _scratch: Pointer<'_>) -> Result<()> {
        let (context, Config { shape, walk }, (m, n, k_blocks)) = (self.context, self.config, operands.sizes());
        let (token_stride, block_stride) = (operands.token_stride, operands.block_stride);
        let scales_aligned = operands.x_scale.is_aligned(16);
        if self.row_scales && !scales_aligned {
            return Err(Error::operand("x_scale", "must be aligned to 16 bytes; pass a contiguous copy"));
        }
        let (has_blocks, token_bytes) = (self.form.weights == WeightFormat::Fp8, self.batch.token_stride);
        let in_columns =
            has_blocks && scales_aligned && token_stride == 1 && block_stride.is_multiple_of(4) && block_stride >= m;
        let map = |address, element, sizes: [usize; 2], stride, box_sizes: [usize; 2], swizzle| {
            TensorView {
                address,
                element,
                sizes: &sizes,
                strides: &[stride],
                box_sizes: &box_sizes,
                swizzle,
                wide_fetch: true,
            }
            .encode(context)
        };
        let [x_map, x_edge] = edged(m, shape.tile_m() / shape.cluster[1], |rows| {
            block_map(context, operands.x, (&[token_bytes, m], &[token_bytes]), rows, true)
        })?;
        let [w_map, w_edge] = edged(n, shape.tile_n() / shape.cluster[0], |rows| {
            operands.weight_map(context, self.form.layout, [rows, 1], true)
        })?;
        // The kernel prefetches every map, so the tokens' stands in for any that it does not use.
        let scale_map = if self.row_scales {
            map(operands.x_scale, Unit::Word, [k_blocks, m], 4 * token_stride, [4, shape.tile_m()], 0)?
        } else if in_columns {
            map(operands.x_scale, Unit::Word, [m, token_bytes / BLOCK], 4 * block_stride, [shape.tile_m(), 1], 0)?
        } else {
            x_map
        };
        let (box_columns, swizzle) = [(64, 128), (32, 64)]
            .into_iter()
            .find(|choice| shape.mma_n.is_multiple_of(choice.0))
            .unwrap_or((shape.mma_n, 0));
        let out_map = if n.is_multiple_of(8) {
            map(operands.out, Unit::Half, [n, m], 2 * n, [box_columns, 16], swizzle)?
        } else {
            x_map
        };

        let ([tall, wide], cluster) = (shape.cluster_tiles(m, n), shape.cluster_size());
        let ctas = tall * wide * cluster;
        let geometry = Geometry {
            grid: [if shape.split > 1 { ctas } else { ctas.min(context.chip.resident(cluster)) }, 1],
            threads: 128 * shape.math_wgs + 128,
            shared_bytes: shape.shared_bytes(self.row_scales),
            cluster,
        };
        let tile_bytes = shape.tile_m() * shape.cluster[0] * k_blocks * BLOCK;
        let args = Args {
            operands: *operands,
            bands: walk.bands([tall, wide], geometry.grid[0] / cluster, tile_bytes),
            steps: shape.steps(k_blocks),
            path: walk.path(),
            stream_weights: walk.evict == Evict::Weights,
            stream_out: walk.evict == Evict::Out,
            copy_scales: !self.row_scales && !in_columns,
            batch: self.batch,
        };
        self.kernel.launch(stream, &geometry, &[x_map, x_edge, w_map, w_edge, scale_map, out_map], &args)
    }
}
