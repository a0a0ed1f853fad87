//! What the testbed needs from each operator, and the tools with which they supply it.

use tilehone_core::{Args, Backend, Buffer, Kernel, Mem, MemMut, Random, Result, Spec};

/// The alignment of every operand that is a slice of a larger buffer.
pub(super) const ALIGNMENT: usize = 256;
/// The deviation of the e4m3 codes that a quantiser makes of normal values.
pub(super) const CODE_DEVIATION: f32 = 150.0;

/// Which work a call does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Load {
    /// The whole operator; a MoE's tokens are routed uniformly.
    Even,
    /// A MoE whose tokens crowd a few experts.
    Skewed,
    /// A MoE's first stage, routed uniformly.
    FirstStage,
}

/// Which inputs a call reads.
#[derive(Clone, Copy)]
pub(super) struct Call {
    pub load: Load,
    /// The place in its turn. It picks the routing, so that all contestants meet the same ones.
    pub index: usize,
    /// How many calls came before. It picks the GEMM's weights, so that none were read lately.
    pub serial: usize,
}

impl Call {
    /// The call whose result is checked.
    pub const fn checked(load: Load) -> Self {
        Self { load, index: 0, serial: 0 }
    }
}

/// Some rows of the reference's result for a checked call.
pub(super) struct Sample {
    pub load: Load,
    pub rows: Vec<usize>,
    pub want: Vec<f32>,
}

/// An operator's inputs.
pub(super) trait Operands {
    fn spec(&self) -> Spec;

    fn args<'a>(&'a self, call: Call, out: MemMut<'a>, workspace: MemMut<'a>) -> Args<'a>;

    fn samples(&self, backend: &dyn Backend) -> Result<Vec<Sample>>;

    /// The mean of the bytes that must move in the first `calls` calls of a turn.
    fn bytes(&self, calls: usize) -> f64;

    /// AITER's `err1` and `err2`, if the operator has two stages.
    fn stage_errors(&self, _backend: &dyn Backend, _kernel: &Kernel) -> Result<Option<[f64; 2]>> {
        Ok(None)
    }
}

pub(super) fn upload<T: bytemuck::Pod>(backend: &dyn Backend, values: &[T]) -> Result<Buffer> {
    let mut buffer = backend.alloc(size_of_val(values))?;
    backend.upload(bytemuck::cast_slice(values), buffer.mem_mut()).map(|()| buffer)
}

pub(super) fn random(backend: &dyn Backend, bytes: usize, values: Random, seed: u64) -> Result<Buffer> {
    let mut buffer = backend.alloc(bytes)?;
    backend.harness().fill_random(buffer.mem_mut(), values, seed)?;
    Ok(buffer)
}

/// As [`random`], for an operand that some formats lack.
pub(super) fn random_unless_empty(
    backend: &dyn Backend,
    bytes: usize,
    values: Random,
    seed: u64,
) -> Result<Option<Buffer>> {
    (bytes > 0).then(|| random(backend, bytes, values, seed)).transpose()
}

pub(super) fn mem_or_empty(buffer: &Option<Buffer>) -> Mem<'_> {
    buffer.as_ref().map_or(Mem::Host(&[]), Buffer::mem)
}

pub(super) fn download(backend: &dyn Backend, from: Mem<'_>) -> Result<Vec<u8>> {
    let mut bytes = vec![0; from.len()];
    backend.download(from, &mut bytes)?;
    Ok(bytes)
}

pub(super) fn download_rows(
    backend: &dyn Backend,
    matrix: Mem<'_>,
    row_bytes: usize,
    rows: &[usize],
) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(rows.len() * row_bytes);
    for run in rows.chunk_by(|row, next| row + 1 == *next) {
        bytes.extend(download(backend, matrix.slice(run[0] * row_bytes..(run[0] + run.len()) * row_bytes))?);
    }
    Ok(bytes)
}

/// Up to `count` of `rows` rows, in order: the first, the last, and one at random from each stretch between them.
pub(super) fn sample_rows(rows: usize, count: usize) -> Vec<usize> {
    if rows <= count {
        return (0..rows).collect();
    }
    let mut rng = fastrand::Rng::with_seed(rows as u64);
    let edge = |stretch: usize| 1 + stretch * (rows - 2) / (count - 2);
    let between = (0..count - 2).map(|stretch| rng.usize(edge(stretch)..edge(stretch + 1)));
    std::iter::once(0).chain(between).chain([rows - 1]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_has_distinct_rows_with_the_first_and_the_last() {
        for (rows, count) in (1..200).chain([32768]).flat_map(|rows| [3, 6, 32].map(|count| (rows, count))) {
            let sample = sample_rows(rows, count);
            assert_eq!((sample.len(), sample[0], sample[sample.len() - 1]), (rows.min(count), 0, rows - 1));
            assert!(sample.is_sorted_by(|row, next| row < next));
        }
    }
}
