//! Test data, the reference product, and timing by graph replay.

use std::sync::OnceLock;

use tilehone_core::{Dtype, Harness, Limits, Matrix, Mem, MemMut, Race, Random, Replay, Result, Stream, WeightLayout};

use crate::runtime::args::{kernel_enum, kernel_struct};
use crate::runtime::{Context, Geometry, Pointer, Source};

const THREADS: usize = 256;
/// Bytes that one CTA of the scan reads.
const SCAN_BYTES: usize = 16384;

kernel_enum! {
    enum Distribution: u32 { NormalCodes, Bytes, Uniform, Normal }
}

kernel_struct! {
    struct RandomArgs<'a> {
        to: Pointer<'a>, bytes: u64, seed: u64, kind: Distribution, dtype: Dtype, first: f32, second: f32,
    }
    struct ProductArgs<'a> {
        codes: Pointer<'a>, scales: Pointer<'a>, zeros: Pointer<'a>, global_scale: Pointer<'a>,
        vectors: Pointer<'a>, out: Pointer<'a>,
        rows: usize, columns: usize, count: usize,
        element: u32, scale: u32, group_rows: usize, group_columns: usize, shuffled: u32,
    }
    struct ScanArgs<'a> { from: Pointer<'a>, count: Pointer<'a>, bytes: u64, element_bytes: usize, exponent_mask: u32 }
    struct PeakArgs<'a> { codes: Pointer<'a>, sink: Pointer<'a>, turns: u64 }
}

fn random_source() -> Source {
    Source::new::<RandomArgs>("harness_random", include_str!("random.cu"))
}

fn product_source() -> Source {
    Source::new::<ProductArgs>("harness_product", include_str!("product.cu"))
}

fn scan_source() -> Source {
    Source::new::<ScanArgs>("harness_scan", include_str!("scan.cu"))
}

fn peak_source() -> Source {
    Source::new::<PeakArgs>("harness_peak", include_str!("peak.cu"))
}

pub fn sources() -> [Source; 4] {
    [random_source(), product_source(), scan_source(), peak_source()]
}

pub struct CudaHarness {
    context: &'static Context,
    limits: OnceLock<Result<Limits>>,
}

impl CudaHarness {
    pub const fn new(context: &'static Context) -> Self {
        Self { context, limits: OnceLock::new() }
    }

    /// Enqueues adding the non-finite elements of `values` to the u64 in `count`.
    fn scan(&self, stream: Stream, values: Mem<'_>, dtype: Dtype, count: &MemMut<'_>) -> Result<()> {
        let args = ScanArgs {
            from: self.context.pointer("values", values, dtype.bytes())?,
            count: self.context.pointer("count", count.as_mem(), 8)?,
            bytes: values.len() as u64,
            element_bytes: dtype.bytes(),
            exponent_mask: match dtype {
                Dtype::Bf16 => 0x7f80,
                Dtype::F16 => 0x7c00,
                Dtype::F32 => 0x7f80_0000,
            },
        };
        let geometry = Geometry::new(values.len().div_ceil(SCAN_BYTES).max(1), THREADS);
        self.context.function(&scan_source())?.launch(stream, &geometry, &[], &args)
    }

    #[allow(unsafe_code)]
    fn measure_limits(&self) -> Result<Limits> {
        const TURNS: usize = 4096;
        let (context, sms) = (self.context, self.context.chip.sms);
        let peak = context.function(&peak_source())?;
        let (mut data, mut sink) =
            (context.alloc((1 << 30).min(context.memory_bytes / 16))?, context.alloc(sms * THREADS * 4)?);
        // As f32s, these codes are almost never infinite, so the scan has next to nothing to add.
        self.fill_random(data.mem_mut(), Random::E4m3(150.0), 0)?;
        let geometry = Geometry { shared_bytes: 32768, ..Geometry::new(sms, THREADS) };
        let mut enqueue = |contestant, stream| {
            if contestant == 0 {
                return self.scan(stream, data.mem(), Dtype::F32, &sink.mem_mut());
            }
            let (codes, sink) = (context.pointer("codes", data.mem(), 16)?, context.pointer("sink", sink.mem(), 4)?);
            peak.launch(stream, &geometry, &[], &PeakArgs { codes, sink, turns: TURNS as u64 })
        };
        // SAFETY: `data` and `sink` outlive the race, and `enqueue` does not keep the stream.
        let times = unsafe { context.race(Race { contestants: 2, rounds: 5, lead_in: true }, &mut enqueue) }?;
        let best = |contestant: usize| times[contestant].iter().copied().fold(f64::INFINITY, f64::min);
        let flops = (sms * TURNS * 2 * (2 * 64 * 128 * 128)) as f64;
        Ok(Limits { bytes_per_us: data.mem().len() as f64 / best(0), flops_per_us: flops / best(1) })
    }
}

// The trait leaves the lifetimes of captured memory to its caller, and so does this.
#[allow(unsafe_code)]
impl Harness for CudaHarness {
    fn fill_random(&self, to: MemMut<'_>, values: Random, seed: u64) -> Result<()> {
        let to = to.as_mem();
        let (kind, dtype, first, second) = match values {
            Random::E4m3(deviation) => (Distribution::NormalCodes, Dtype::F32, deviation, 0.0),
            Random::Bytes(low, high) => (Distribution::Bytes, Dtype::F32, low.into(), high.into()),
            Random::Uniform(low, high) => (Distribution::Uniform, Dtype::F32, low, high),
            Random::Normal(dtype, deviation) => (Distribution::Normal, dtype, deviation, 0.0),
        };
        let (start, bytes) = (self.context.pointer("the memory to fill", to, 1)?, to.len() as u64);
        let args = RandomArgs { to: start, bytes, seed, kind, dtype, first, second };
        let geometry = Geometry::new(to.len().div_ceil(4 * THREADS).clamp(1, 32 * self.context.chip.sms), THREADS);
        self.context.function(&random_source())?.launch(Stream::DEFAULT, &geometry, &[], &args)?;
        self.context.synchronize(Stream::DEFAULT)
    }

    fn product(&self, matrix: &Matrix<'_>, vectors: &[f32]) -> Result<Vec<f32>> {
        let (context, Matrix { scheme, rows, columns, .. }) = (self.context, *matrix);
        let count = matrix.check(context.place(), vectors)?;
        let mut products = vec![0f32; count * rows];
        if products.is_empty() {
            return Ok(products);
        }
        let (vector_bytes, all_bytes) = (size_of_val(vectors), 4 * (vectors.len() + products.len()));
        let mut memory = context.alloc(all_bytes)?;
        context.upload(bytemuck::cast_slice(vectors), &memory.mem_mut().slice(0..vector_bytes))?;
        let out = memory.mem().slice(vector_bytes..all_bytes);
        let args = ProductArgs {
            codes: context.pointer("codes", matrix.codes, 1)?,
            scales: context.pointer("scales", matrix.scales, scheme.scale.describe().bytes.max(1))?,
            zeros: context.pointer("zeros", matrix.zeros, 1)?,
            global_scale: context.pointer("global_scale", matrix.global_scale, 4)?,
            vectors: context.pointer("vectors", memory.mem(), 4)?,
            out: context.pointer("products", out, 4)?,
            rows,
            columns,
            count,
            element: scheme.element as u32,
            scale: scheme.scale as u32,
            group_rows: scheme.group.0,
            group_columns: scheme.group.1,
            shuffled: (matrix.layout == WeightLayout::Preshuffled).into(),
        };
        let geometry = Geometry { grid: [rows.div_ceil(8), count.div_ceil(8).min(4096)], ..Geometry::new(0, THREADS) };
        context.function(&product_source())?.launch(Stream::DEFAULT, &geometry, &[], &args)?;
        context.download(out, bytemuck::cast_slice_mut(&mut products))?;
        Ok(products)
    }

    fn count_non_finite(&self, values: Mem<'_>, dtype: Dtype) -> Result<u64> {
        let (mut bytes, mut count) = ([0; 8], self.context.alloc(8)?);
        self.context.upload(&bytes, &count.mem_mut())?;
        self.scan(Stream::DEFAULT, values, dtype, &count.mem_mut())?;
        self.context.download(count.mem(), &mut bytes)?;
        Ok(u64::from_ne_bytes(bytes))
    }

    unsafe fn race(&self, race: Race, enqueue: &mut dyn FnMut(usize, Stream) -> Result<()>) -> Result<Vec<Vec<f64>>> {
        // SAFETY: the contract is the same.
        unsafe { self.context.race(race, enqueue) }
    }

    unsafe fn repeat(&self, turns: usize, step: &mut dyn FnMut(Replay) -> Result<()>) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { self.context.repeat(turns, step) }
    }

    unsafe fn new_stream(&self) -> Result<Stream> {
        // SAFETY: the contract is the same.
        unsafe { self.context.new_stream() }
    }

    fn limits(&self) -> Result<Limits> {
        self.limits.get_or_init(|| self.measure_limits()).clone()
    }
}
