//! Test data, the reference product, and timing by graph replay.
#![allow(unsafe_code)]

use std::sync::OnceLock;

use tilehone_core::{
    Dtype, Error, Lab, Limits, Matrix, Mem, MemMut, Queue, Race, Random, Result, Step, Stream, WeightLayout,
};

use crate::runtime::{Context, Event, Geometry, Graph, OwnedStream, Source, aligned};

const THREADS: usize = 256;
/// Bytes that one CTA of the scan reads.
const SCAN_BYTES: usize = 16384;

#[derive(Clone, Copy)]
#[repr(C)]
struct RandomArgs {
    to: u64,
    bytes: u64,
    seed: u64,
    kind: u32,
    dtype: u32,
    bounds: [f32; 2],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct ProductArgs {
    codes: u64,
    scales: u64,
    vectors: u64,
    out: u64,
    rows: u32,
    columns: u32,
    count: u32,
    format: u32,
    shuffled: u32,
    padding: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct ScanArgs {
    from: u64,
    count: u64,
    bytes: u64,
    element_bytes: u32,
    exponent_mask: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct PeakArgs {
    codes: u64,
    sink: u64,
    turns: u64,
}

fn random_source() -> Source {
    Source::new::<RandomArgs>("lab_random", include_str!("random.cu"))
}

fn product_source() -> Source {
    Source::new::<ProductArgs>("lab_product", include_str!("product.cu"))
}

fn scan_source() -> Source {
    Source::new::<ScanArgs>("lab_scan", include_str!("scan.cu"))
}

fn peak_source() -> Source {
    Source::new::<PeakArgs>("lab_peak", include_str!("peak.cu"))
}

pub fn sources() -> [Source; 4] {
    [random_source(), product_source(), scan_source(), peak_source()]
}

pub struct CudaLab {
    context: &'static Context,
    limits: OnceLock<Result<Limits>>,
}

impl CudaLab {
    pub const fn new(context: &'static Context) -> Self {
        Self { context, limits: OnceLock::new() }
    }

    /// A stream that can be captured, which starts after the default stream's work.
    fn own_stream(&self) -> Result<OwnedStream> {
        self.context.synchronize(Stream::DEFAULT)?;
        self.context.new_stream()
    }

    /// Enqueues adding the non-finite elements of `values` to the u64 in `count`.
    fn scan(&self, stream: Stream, values: Mem<'_>, dtype: Dtype, count: &MemMut<'_>) -> Result<()> {
        let args = ScanArgs {
            from: aligned("values", values, dtype.bytes() as u64)?,
            count: count.as_mem().address(),
            bytes: values.len() as u64,
            element_bytes: dtype.bytes() as u32,
            exponent_mask: match dtype {
                Dtype::Bf16 => 0x7f80,
                Dtype::F16 => 0x7c00,
                Dtype::F32 => 0x7f80_0000,
            },
        };
        let geometry = Geometry::new(values.len().div_ceil(SCAN_BYTES).max(1), THREADS);
        // SAFETY: the kernel reads `values` and adds to `count`, and both callers wait before they free them.
        unsafe { self.context.function(&scan_source())?.launch(stream, &geometry, &[], &args) }
    }

    fn measure_limits(&self) -> Result<Limits> {
        const TURNS: usize = 4096;
        let (context, sms) = (self.context, self.context.chip.sms);
        let peak = context.function(&peak_source())?;
        let (mut data, mut sink) =
            (context.alloc((1 << 30).min(context.memory_bytes / 16))?, context.alloc(sms * THREADS * 4)?);
        // As f32s, these codes are almost never infinite, so the scan has next to nothing to add.
        self.fill_random(data.mem_mut(), Random::E4m3(150.0), 0)?;
        let args = PeakArgs { codes: data.mem().address(), sink: sink.mem().address(), turns: TURNS as u64 };
        let geometry = Geometry { shared_bytes: 32768, ..Geometry::new(sms, THREADS) };
        let times =
            self.race(Race { contestants: 2, rounds: 5, lead_in: true }, &mut |contestant, stream| match contestant {
                0 => self.scan(stream, data.mem(), Dtype::F32, &sink.mem_mut()),
                // SAFETY: the kernel reads 32 KiB of `data` and writes a float per thread, and the race waits for it.
                _ => unsafe { peak.launch(stream, &geometry, &[], &args) },
            })?;
        let best = |contestant: usize| times[contestant].iter().copied().fold(f64::INFINITY, f64::min);
        let flops = (sms * TURNS * 2 * (2 * 64 * 128 * 128)) as f64;
        Ok(Limits { bytes_per_us: data.mem().len() as f64 / best(0), flops_per_us: flops / best(1) })
    }
}

impl Lab for CudaLab {
    fn fill_random(&self, to: MemMut<'_>, values: Random, seed: u64) -> Result<()> {
        let to = to.as_mem();
        to.expect("the memory to fill", self.context.place(), to.len())?;
        let (kind, dtype, bounds) = match values {
            Random::E4m3(deviation) => (0, Dtype::F32, [deviation, 0.0]),
            Random::Bytes(low, high) => (1, Dtype::F32, [low.into(), high.into()]),
            Random::Uniform(low, high) => (2, Dtype::F32, [low, high]),
            Random::Normal(dtype, deviation) => (3, dtype, [deviation, 0.0]),
        };
        let args = RandomArgs { to: to.address(), bytes: to.len() as u64, seed, kind, dtype: dtype as u32, bounds };
        let geometry = Geometry::new(to.len().div_ceil(4 * THREADS).clamp(1, 32 * self.context.chip.sms), THREADS);
        // SAFETY: the kernel writes `to` alone, and is waited for.
        unsafe { self.context.function(&random_source())?.launch(Stream::DEFAULT, &geometry, &[], &args) }?;
        self.context.synchronize(Stream::DEFAULT)
    }

    fn product(&self, matrix: &Matrix<'_>, vectors: &[f32]) -> Result<Vec<f32>> {
        let (context, Matrix { format, rows, columns, .. }) = (self.context, *matrix);
        matrix.codes.expect("codes", context.place(), rows * format.row_bytes(columns))?;
        matrix.scales.expect("scales", context.place(), format.scale_bytes(rows, columns))?;
        if columns == 0 || !vectors.len().is_multiple_of(columns) {
            return Err(Error::operand("vectors", format!("holds {} values, not rows of {columns}", vectors.len())));
        }
        let count = vectors.len() / columns;
        let mut products = vec![0f32; count * rows];
        if products.is_empty() {
            return Ok(products);
        }
        let (vector_bytes, all_bytes) = (size_of_val(vectors), 4 * (vectors.len() + products.len()));
        let mut memory = context.alloc(all_bytes)?;
        context.upload(bytemuck::cast_slice(vectors), &memory.mem_mut().slice(0..vector_bytes))?;
        let out = memory.mem().slice(vector_bytes..all_bytes);
        let args = ProductArgs {
            codes: matrix.codes.address(),
            scales: matrix.scales.address(),
            vectors: memory.mem().address(),
            out: out.address(),
            rows: rows as u32,
            columns: columns as u32,
            count: count as u32,
            format: format as u32,
            shuffled: (matrix.layout == WeightLayout::Preshuffled).into(),
            padding: 0,
        };
        let geometry = Geometry { grid: [rows.div_ceil(8), count.div_ceil(8).min(4096)], ..Geometry::new(0, THREADS) };
        // SAFETY: the matrix was checked, `memory` was sized here, and the download waits for the kernel.
        unsafe { context.function(&product_source())?.launch(Stream::DEFAULT, &geometry, &[], &args) }?;
        context.download(out, bytemuck::cast_slice_mut(&mut products))?;
        Ok(products)
    }

    fn count_non_finite(&self, values: Mem<'_>, dtype: Dtype) -> Result<u64> {
        values.expect("values", self.context.place(), values.len())?;
        let (mut bytes, mut count) = ([0; 8], self.context.alloc(8)?);
        self.context.upload(&bytes, &count.mem_mut())?;
        self.scan(Stream::DEFAULT, values, dtype, &count.mem_mut())?;
        self.context.download(count.mem(), &mut bytes)?;
        Ok(u64::from_ne_bytes(bytes))
    }

    fn race(&self, race: Race, enqueue: &mut dyn FnMut(usize, Stream) -> Result<()>) -> Result<Vec<Vec<f64>>> {
        let (context, queue) = (self.context, self.own_stream()?);
        let stream = queue.stream();
        let capture = |contestant| Graph::capture(context, stream, || enqueue(contestant, stream));
        let graphs = (0..race.contestants).map(capture).collect::<Result<Vec<_>>>()?;
        let turn = |graph: &Graph| {
            // SAFETY: `enqueue` borrows the memory that it used until this call returns, after the wait below.
            let replay = || unsafe { graph.replay(stream) };
            if race.lead_in {
                replay()?;
            }
            let start = Event::record(context, stream)?;
            replay()?;
            Ok((start, Event::record(context, stream)?))
        };
        let turns = (0..race.rounds).flat_map(|_| &graphs).map(turn).collect::<Result<Vec<_>>>();
        context.synchronize(stream)?;
        let turns = turns?;
        let times_of =
            |first| turns.iter().skip(first).step_by(graphs.len()).map(|(start, end)| end.since(start)).collect();
        (0..graphs.len()).map(times_of).collect()
    }

    fn repeat(&self, turns: usize, step: &mut dyn FnMut(Step) -> Result<()>) -> Result<()> {
        let queue = self.own_stream()?;
        let stream = queue.stream();
        let graph = Graph::capture(self.context, stream, || step(Step::Enqueue(stream)))?;
        for turn in 0..turns {
            step(Step::Before(turn))?;
            self.context.synchronize(Stream::DEFAULT)?;
            // SAFETY: `step` borrows the memory that it used until this call returns, and each replay is waited for.
            unsafe { graph.replay(stream) }?;
            self.context.synchronize(stream)?;
            step(Step::After(turn))?;
        }
        Ok(())
    }

    fn limits(&self) -> Result<Limits> {
        self.limits.get_or_init(|| self.measure_limits()).clone()
    }
}

/// Enqueues a kernel that writes to an address that nothing is mapped at, which ends this process's use of the GPU.
///
/// # Errors
/// If the device cannot be opened or the kernel cannot be launched. The fault itself shows at the next wait.
#[cfg(feature = "faults")]
pub fn make_illegal_access(ordinal: usize, stream: Stream) -> Result<()> {
    let args = RandomArgs { to: 8, bytes: 4, seed: 0, kind: 1, dtype: 0, bounds: [0.0; 2] };
    // SAFETY: the first page is never mapped, so the write faults and changes nothing.
    unsafe { Context::get(ordinal)?.function(&random_source())?.launch(stream, &Geometry::new(1, THREADS), &[], &args) }
}
