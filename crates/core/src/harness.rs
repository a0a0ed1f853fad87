//! The primitives that measuring and verifying need from a device.

use serde::{Deserialize, Serialize};

use crate::op::operator::{MAX_AXIS, check_axis};
use crate::{
    Dtype, E4m3, E8m0, Element, Error, Mem, MemMut, Place, QuantScheme, Result, Scale, Stream, WeightFormat,
    WeightLayout,
};

/// A distribution of test data.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Random {
    /// e4m3 codes of normal values with this deviation, saturated at 448. Never NaN.
    E4m3(f32),
    /// Uniform bytes from the first to the second, both included.
    Bytes(u8, u8),
    /// Uniform f32s from the first to the second.
    Uniform(f32, f32),
    /// Normal values with this deviation.
    Normal(Dtype, f32),
}

impl Random {
    /// The codes and the scales of a matrix whose values have about this `deviation`. Where a code has the range for
    /// it, the codes themselves have `code_deviation`.
    pub fn quantized(scheme: QuantScheme, code_deviation: f32, deviation: f32) -> [Self; 2] {
        let (codes, code_deviation) = match scheme.element {
            Element::E4m3 => (Self::E4m3(code_deviation), code_deviation),
            // This is the root mean square of the sixteen values.
            Element::E2m1 => (Self::Bytes(0, 255), 2.93),
            Element::Int4 => (Self::Bytes(0, 255), 4.64),
            Element::Bf16 => (Self::Normal(Dtype::Bf16, deviation), deviation),
            Element::F16 => (Self::Normal(Dtype::F16, deviation), deviation),
        };
        let (scale, byte) = (deviation / code_deviation, E8m0::round_up(deviation / code_deviation).0);
        match scheme.scale {
            Scale::F32 | Scale::None => [codes, Self::Uniform(0.5 * scale, 1.5 * scale)],
            Scale::E8m0 => [codes, Self::Bytes(byte - 2, byte)],
            Scale::Bf16 => [codes, Self::Normal(Dtype::Bf16, scale)],
            Scale::F16 => [codes, Self::Normal(Dtype::F16, scale)],
            Scale::E4m3 => {
                let E4m3(code) = E4m3::from_f32(scale);
                [codes, Self::Bytes(code - code.min(8) / 2, (code + 4).min(126))]
            }
        }
    }
}

/// One quantised matrix, row-major unless pre-shuffled, with ceil(size / block) scales along each axis.
#[derive(Debug, Clone, Copy)]
pub struct Matrix<'a> {
    /// `rows * scheme.row_bytes(columns)` bytes.
    pub codes: Mem<'a>,
    /// `scheme.scale_bytes(rows, columns)` bytes.
    pub scales: Mem<'a>,
    /// INT4's zero points, a byte for each scale, if it has any.
    pub zeros: Option<Mem<'a>>,
    /// One f32 that multiplies the whole matrix, if there is one.
    pub global_scale: Option<Mem<'a>>,
    /// What the codes and scales mean.
    pub scheme: QuantScheme,
    /// The order of the codes. Only FP8 may be pre-shuffled.
    pub layout: WeightLayout,
    /// Rows.
    pub rows: usize,
    /// Columns.
    pub columns: usize,
}

impl<'a> Matrix<'a> {
    /// A row-major matrix with no zero points and no global scale.
    pub const fn plain(scheme: QuantScheme, codes: Mem<'a>, scales: Mem<'a>, rows: usize, columns: usize) -> Self {
        Self { codes, scales, zeros: None, global_scale: None, scheme, layout: WeightLayout::Plain, rows, columns }
    }

    /// Checks the operands of a [`Harness::product`] at `place`, and counts the vectors.
    pub fn check(&self, place: Place, vectors: &[f32]) -> Result<usize> {
        let Self { rows, columns, scheme, .. } = *self;
        check_axis("the number of rows", rows, 0, MAX_AXIS)?;
        check_axis("the number of columns", columns, 0, MAX_AXIS)?;
        if columns == 0 || !vectors.len().is_multiple_of(columns) {
            return Err(Error::operand("vectors", format!("holds {} values, for rows of {columns}", vectors.len())));
        }
        let tiled = scheme == WeightFormat::Fp8.scheme() && rows.is_multiple_of(16) && columns.is_multiple_of(16);
        if self.layout == WeightLayout::Preshuffled && !tiled {
            return Err(Error::operand(
                "codes",
                format!("cannot be pre-shuffled as {rows} x {columns} {}", scheme.name),
            ));
        }
        self.codes.expect("codes", place, rows * scheme.row_bytes(columns))?;
        self.scales.expect("scales", place, scheme.scale_bytes(rows, columns))?;
        let groups = scheme.scale_shape(rows, columns).iter().product();
        self.zeros.map_or(Ok(()), |zeros| zeros.expect("zeros", place, groups))?;
        self.global_scale.map_or(Ok(()), |scale| scale.expect("global_scale", place, 4))?;
        Ok(vectors.len() / columns)
    }
}

/// The ceilings that a device was measured at.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    /// Read bandwidth.
    pub bytes_per_us: f64,
    /// The rate of 8-bit matrix products (f32 ones on a CPU).
    pub flops_per_us: f64,
}

/// The shape of a timed race.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Race {
    /// Batches of calls to compare.
    pub contestants: usize,
    /// Timed turns of each.
    pub rounds: usize,
    /// Whether an untimed turn precedes each timed one, so that timing starts on a busy device.
    pub lead_in: bool,
}

/// What [`Harness::repeat`] asks its caller to do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Replay {
    /// Enqueue the work on this stream. A GPU asks once, and captures a graph; a CPU asks on every turn.
    Enqueue(Stream),
    /// Set up the inputs of this turn.
    Before(usize),
    /// Inspect the results of this turn, which has finished.
    After(usize),
}

/// The device's side of the tuner, `verify`, `bench` and the conformance suite.
/// Each method starts after the default stream's work, and waits for its own.
#[allow(unsafe_code)]
pub trait Harness: Send + Sync {
    /// Fills `to`. One seed gives the same data every time, on one kind of device.
    fn fill_random(&self, to: MemMut<'_>, values: Random, seed: u64) -> Result<()>;

    /// `[vector][row]` dot products of the dequantised rows with `vectors`, `[vector][column]`, in plain f32.
    /// Shares no code with the kernels that it judges.
    fn product(&self, matrix: &Matrix<'_>, vectors: &[f32]) -> Result<Vec<f32>>;

    /// How many elements are NaN or infinite. Memory poisoned with 0xFF counts, so this finds unwritten output.
    fn count_non_finite(&self, values: Mem<'_>, dtype: Dtype) -> Result<u64>;

    /// Microseconds per turn, `[contestant][round]`. `enqueue(contestant, stream)` issues one turn's calls; a GPU
    /// captures them in a graph once and replays it. Contestants take turns, so they share the clock's drift.
    ///
    /// # Safety
    /// All memory that `enqueue` gives to work must stay allocated until this returns, since the work is replayed. The
    /// stream that it is handed must not be used once it has returned.
    unsafe fn race(&self, race: Race, enqueue: &mut dyn FnMut(usize, Stream) -> Result<()>) -> Result<Vec<Vec<f64>>>;

    /// Runs the same work `turns` times, as a server replays a captured graph.
    ///
    /// # Safety
    /// As for [`Harness::race`].
    unsafe fn repeat(&self, turns: usize, step: &mut dyn FnMut(Replay) -> Result<()>) -> Result<()>;

    /// A stream that lives as long as the process, and whose work is not ordered with the default stream's.
    ///
    /// # Safety
    /// Until work on it has been waited for, its operands must not be freed, nor used by other work that conflicts.
    unsafe fn new_stream(&self) -> Result<Stream>;

    /// Measures the ceilings, once per process.
    fn limits(&self) -> Result<Limits>;
}
