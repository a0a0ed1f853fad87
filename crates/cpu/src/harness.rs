//! Test data, the reference product and the clock.

use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use tilehone_core::{
    BLOCK, Dtype, E4m3, Error, Harness, Limits, Matrix, Mem, MemMut, Place, Race, Random, Replay, Result, Stream,
    reference,
};

use crate::backend::Cpu;
use crate::convert;
use crate::pool::ELEMENT_WORK;

/// Elements per job.
const BATCH: usize = 1 << 14;
/// e4m3 codes are drawn from a sample of this many, which is far faster than rounding each.
const SAMPLE: usize = 1 << 12;

/// SplitMix64's output at `index` of the sequence that `seed` picks.
fn random(seed: u64, index: usize) -> u64 {
    let mix = |mut bits: u64| {
        bits = (bits ^ bits >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        bits ^ bits >> 31
    };
    mix(mix(seed).wrapping_add((index as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15)))
}

/// Close to a standard normal value: the sum of four uniform ones.
fn normal(bits: u64) -> f32 {
    let sum: u32 = bytemuck::cast::<_, [u16; 4]>(bits).into_iter().map(u32::from).sum();
    (sum as f32 / 65535.0 - 2.0) * 3f32.sqrt()
}

impl Cpu {
    /// Fills each byte from sixteen random bits.
    fn fill_bytes(&self, to: &mut [u8], seed: u64, byte: impl Fn(u16) -> u8 + Sync) {
        self.pool.run(to.len() * ELEMENT_WORK, (0..).step_by(BATCH).zip(to.chunks_mut(BATCH)), |(first, to)| {
            for (index, to) in (first..).zip(to.chunks_mut(4)) {
                let draws: [u16; 4] = bytemuck::cast(random(seed, index));
                to.iter_mut().zip(draws).for_each(|(to, draw)| *to = byte(draw));
            }
        });
    }

    /// Fills each element from 64 random bits.
    fn fill_floats(&self, to: &mut [u8], dtype: Dtype, seed: u64, value: impl Fn(u64) -> f32 + Sync) -> Result<()> {
        let count = count_elements("to", to, dtype)?;
        self.pool.run(
            count * ELEMENT_WORK,
            (0..).step_by(BATCH).zip(to.chunks_mut(BATCH * dtype.bytes())),
            |(first, to)| {
                let values = (first..first + to.len() / dtype.bytes()).map(|index| value(random(seed, index)));
                convert::narrow(dtype, &values.collect::<Vec<_>>(), to);
            },
        );
        Ok(())
    }

    fn measure_limits(&self) -> Limits {
        let best_rate = |work: &dyn Fn() -> usize| {
            let rate = |_| {
                let start = Instant::now();
                work() as f64 / micros(start)
            };
            (0..5).map(rate).fold(0.0, f64::max)
        };
        let memory = vec![1u64; (4 * tilehone_core::Backend::info(self).cache_bytes).min(1 << 30) / 8];
        let read = || {
            self.pool.run(usize::MAX, memory.chunks(16 * BATCH), |words| {
                black_box(words.iter().fold(0, |bits, word| bits ^ word));
            });
            size_of_val(&memory[..])
        };
        let multiply = || {
            let flops = AtomicUsize::new(0);
            self.pool.run(usize::MAX, 0..16 * self.pool.threads(), |_| {
                flops.fetch_add(self.engine.spin(1 << 16), Ordering::Relaxed);
            });
            flops.into_inner()
        };
        Limits { bytes_per_us: best_rate(&read), flops_per_us: best_rate(&multiply) }
    }
}

fn count_elements(name: &'static str, bytes: &[u8], dtype: Dtype) -> Result<usize> {
    if !bytes.len().is_multiple_of(dtype.bytes()) {
        return Err(Error::operand(
            name,
            format!("holds {} bytes, which is no whole number of {dtype:?}", bytes.len()),
        ));
    }
    Ok(bytes.len() / dtype.bytes())
}

fn micros(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e6
}

#[allow(unsafe_code)]
impl Harness for Cpu {
    fn fill_random(&self, to: MemMut<'_>, values: Random, seed: u64) -> Result<()> {
        let to = to.host::<u8>("to")?;
        match values {
            Random::E4m3(deviation) => {
                // Each value is there with both signs, so that the mean is exactly zero.
                let code = |index| E4m3::from_f32(normal(random(!seed, index / 2)) * deviation).0 ^ (index << 7) as u8;
                let sample: [u8; SAMPLE] = std::array::from_fn(code);
                self.fill_bytes(to, seed, |draw| sample[usize::from(draw) % SAMPLE]);
            }
            Random::Bytes(least, most) => {
                let count = u32::from(most.saturating_sub(least)) + 1;
                self.fill_bytes(to, seed, |draw| least + ((u32::from(draw) * count) >> 16) as u8);
            }
            Random::Uniform(least, most) => {
                let uniform = |bits| least + (most - least) * ((bits >> 40) as f32 / 16_777_216.0);
                self.fill_floats(to, Dtype::F32, seed, uniform)?;
            }
            Random::Normal(dtype, deviation) => self.fill_floats(to, dtype, seed, |bits| normal(bits) * deviation)?,
        }
        Ok(())
    }

    fn product(&self, matrix: &Matrix<'_>, vectors: &[f32]) -> Result<Vec<f32>> {
        let count = matrix.check(Place::Host, vectors)?;
        let Matrix { rows, columns, scheme, .. } = *matrix;
        let mut bands = vec![Ok(Vec::new()); rows.div_ceil(BLOCK)];
        self.pool.run(count * rows * columns * 4, (0..).step_by(BLOCK).zip(&mut bands), |(first, out)| {
            let end = rows.min(first + BLOCK);
            let codes = matrix.codes.slice(first * scheme.row_bytes(columns)..end * scheme.row_bytes(columns));
            let scales = matrix.scales.slice(scheme.scale_bytes(first, columns)..scheme.scale_bytes(end, columns));
            let groups = scheme.scale_shape(1, columns)[1];
            let zeros = matrix.zeros.map(|zeros| zeros.slice(first * groups..end * groups));
            *out = reference::product(&Matrix { codes, scales, zeros, rows: end - first, ..*matrix }, vectors);
        });
        let bands = bands.into_iter().collect::<Result<Vec<_>>>()?;
        let mut out = Vec::with_capacity(count * rows);
        for vector in 0..count {
            bands.iter().for_each(|band| out.extend(&band[band.len() / count * vector..][..band.len() / count]));
        }
        Ok(out)
    }

    fn count_non_finite(&self, values: Mem<'_>, dtype: Dtype) -> Result<u64> {
        let bytes = values.host::<u8>("values")?;
        let mut widened = vec![0.0; count_elements("values", bytes, dtype)?.min(BATCH)];
        let counts = bytes.chunks(BATCH * dtype.bytes()).map(|bytes| {
            let widened = &mut widened[..bytes.len() / dtype.bytes()];
            convert::widen(dtype, bytes, widened);
            widened.iter().filter(|value| !value.is_finite()).count() as u64
        });
        Ok(counts.sum())
    }

    unsafe fn race(&self, race: Race, enqueue: &mut dyn FnMut(usize, Stream) -> Result<()>) -> Result<Vec<Vec<f64>>> {
        let mut times = vec![Vec::new(); race.contestants];
        for _ in 0..race.rounds {
            for (contestant, times) in times.iter_mut().enumerate() {
                if race.lead_in {
                    enqueue(contestant, Stream::DEFAULT)?;
                }
                let start = Instant::now();
                enqueue(contestant, Stream::DEFAULT)?;
                times.push(micros(start));
            }
        }
        Ok(times)
    }

    unsafe fn repeat(&self, turns: usize, step: &mut dyn FnMut(Replay) -> Result<()>) -> Result<()> {
        (0..turns)
            .flat_map(|turn| [Replay::Before(turn), Replay::Enqueue(Stream::DEFAULT), Replay::After(turn)])
            .try_for_each(step)
    }

    unsafe fn new_stream(&self) -> Result<Stream> {
        Ok(Stream::DEFAULT)
    }

    fn limits(&self) -> Result<Limits> {
        Ok(*self.limits.get_or_init(|| self.measure_limits()))
    }
}
