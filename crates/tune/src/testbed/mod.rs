//! Random operands on the device, on which plans are checked and timed.
//!
//! Large tensors are made, poisoned and scanned by the device. Only the sampled rows ever reach the host.

mod gemm;
mod moe;
mod routing;

use std::time::Instant;

use tilehone_core::accuracy::{self, Errors, Tolerance};
use tilehone_core::{Backend, Buffer, Dtype, Error, Mem, MemMut, Problem, Race, Random, Result, Stream};

use self::gemm::{GemmOperands, GemmWeights};
use self::moe::{MoeOperands, MoeWeights};
use crate::timing::{Pace, Purpose, Samples};
use crate::{Deviation, Plan, Spec};

/// The alignment of every operand that is a slice of a larger buffer.
const ALIGNMENT: usize = 256;
/// A NaN in every floating-point type.
const POISON: u8 = 0xFF;
/// Bytes after the output that no kernel may write.
const GUARD_BYTES: usize = 256;
/// The deviation of the e4m3 codes that a quantiser makes of normal values.
const CODE_DEVIATION: f32 = 150.0;
/// In rows shorter than this, one correct rounding can break the limit on a row's error.
const SHORT_ROW: usize = 64;

/// Keeps the weights of one shape, so that its token counts share them.
pub(crate) struct Testbed<'a> {
    backend: &'a dyn Backend,
    /// Whether GEMM weights come in enough copies that no timed call finds its own in the cache.
    cold: bool,
    gemm: Option<GemmWeights>,
    moe: Option<MoeWeights>,
}

impl<'a> Testbed<'a> {
    pub fn for_timing(backend: &'a dyn Backend) -> Self {
        Self { backend, cold: true, gemm: None, moe: None }
    }

    pub fn for_checking(backend: &'a dyn Backend) -> Self {
        Self { cold: false, ..Self::for_timing(backend) }
    }

    /// The call to plan. A MoE's depends on how its weights pack, so this makes them.
    pub fn spec(&mut self, problem: &Problem) -> Result<Spec> {
        problem.validate()?;
        if problem.tokens() == 0 {
            return Err(Error::Unsupported("an empty batch runs no kernel".into()));
        }
        match problem {
            Problem::Gemm(gemm) => Ok(Spec::Gemm(Spec::gemm(*gemm))),
            Problem::Moe(moe) => Ok(Spec::Moe(self.experts(moe)?.spec(*moe))),
        }
    }

    /// Makes the operands of one problem.
    pub fn case(&mut self, problem: &Problem) -> Result<Case<'_>> {
        self.spec(problem)?;
        let backend = self.backend;
        let (operands, columns, dtype): (Box<dyn Operands + '_>, _, _) = match problem {
            Problem::Gemm(gemm) => {
                self.moe = None;
                let weights = GemmWeights::new(backend, gemm, self.cold, self.gemm.take())?;
                (Box::new(GemmOperands::new(backend, *gemm, self.gemm.insert(weights))?), gemm.n, Dtype::Bf16)
            }
            Problem::Moe(moe) => {
                (Box::new(MoeOperands::new(backend, *moe, self.experts(moe)?)?), moe.model_dim, moe.dtype)
            }
        };
        let out = backend.alloc(problem.tokens() * columns * dtype.bytes() + GUARD_BYTES)?;
        let workspace = backend.alloc(ALIGNMENT)?;
        Ok(Case { backend, problem: *problem, operands, columns, dtype, out, workspace, samples: Vec::new(), calls: 0 })
    }

    fn experts(&mut self, problem: &tilehone_core::MoeProblem) -> Result<&MoeWeights> {
        self.gemm = None;
        let shape = problem.expert_shape();
        let kept = self.moe.take().filter(|weights| weights.shape() == shape);
        Ok(self.moe.insert(kept.map_or_else(|| MoeWeights::new(self.backend, shape), Ok)?))
    }
}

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
struct Call {
    load: Load,
    /// The place in its turn. It picks the routing, so that all contestants meet the same ones.
    index: usize,
    /// How many calls came before. It picks the GEMM's weights, so that none were read lately.
    serial: usize,
}

impl Call {
    /// The call whose result is checked.
    const fn checked(load: Load) -> Self {
        Self { load, index: 0, serial: 0 }
    }
}

/// Some rows of the reference's result for a checked call.
struct Sample {
    load: Load,
    rows: Vec<usize>,
    want: Vec<f32>,
}

/// An operator's inputs.
trait Operands {
    fn spec(&self) -> Spec;

    fn enqueue(&self, plan: &Plan, stream: Stream, call: Call, out: MemMut<'_>, workspace: MemMut<'_>) -> Result<()>;

    fn samples(&self, backend: &dyn Backend) -> Result<Vec<Sample>>;

    /// The mean of the bytes that must move in the first `calls` calls of a turn.
    fn bytes(&self, calls: usize) -> f64;
}

/// A result's distance from the reference, or what is wrong with it.
pub(crate) type Check = std::result::Result<Deviation, String>;

/// One problem with its operands.
pub(crate) struct Case<'a> {
    backend: &'a dyn Backend,
    problem: Problem,
    operands: Box<dyn Operands + 'a>,
    columns: usize,
    dtype: Dtype,
    out: Buffer,
    workspace: Buffer,
    samples: Vec<Sample>,
    calls: usize,
}

impl Case<'_> {
    pub fn spec(&self) -> Spec {
        self.operands.spec()
    }

    /// The bytes that must move in an average call of a turn.
    pub fn bytes(&self, pace: Pace) -> f64 {
        self.operands.bytes(pace.calls)
    }

    /// Computes the reference, once.
    pub fn prepare_reference(&mut self) -> Result<()> {
        if self.samples.is_empty() {
            self.samples = self.operands.samples(self.backend)?;
        }
        Ok(())
    }

    /// Runs `calls` calls and waits, so that a fault shows while it is plain whose it is.
    pub fn run(&mut self, plan: &Plan, calls: usize) -> Result<()> {
        self.reserve(plan)?;
        self.turn(plan, Stream::DEFAULT, Load::Even, calls)?;
        self.backend.synchronize(Stream::DEFAULT)
    }

    /// Times plans whose speed is not known yet, in turn. Also gives the bytes that a call must move.
    pub fn time(&mut self, plans: &[&Plan], purpose: Purpose) -> Result<(Vec<Samples>, f64)> {
        let mut estimates_us = Vec::new();
        for plan in plans {
            self.run(plan, 1)?;
            let start = Instant::now();
            self.run(plan, 1)?;
            estimates_us.push(start.elapsed().as_secs_f64() * 1e6);
        }
        let (place, problem) = (self.backend.place(), self.problem);
        let rough = Pace::new(Purpose::Screen, place, &problem, &estimates_us);
        // The host's clock sees mostly the launch of a short call.
        if rough.calls > 1 {
            estimates_us = self.race(plans, rough, Load::Even)?.iter().map(Samples::median).collect();
        }
        let pace = Pace::new(purpose, place, &problem, &estimates_us);
        Ok((self.race(plans, pace, Load::Even)?, self.bytes(pace)))
    }

    /// Times `plans` in turn.
    pub fn race(&mut self, plans: &[&Plan], pace: Pace, load: Load) -> Result<Vec<Samples>> {
        plans.iter().try_for_each(|plan| self.reserve(plan))?;
        let race = Race { contestants: plans.len(), rounds: pace.rounds, lead_in: pace.lead_in };
        let lab = self.backend.lab();
        let turns = lab.race(race, &mut |contestant, stream| self.turn(plans[contestant], stream, load, pace.calls))?;
        // A clock too coarse to see a turn must not lead to a division by zero.
        let per_call = |us: f64| (us / pace.calls as f64).max(1e-3);
        Ok(turns.into_iter().map(|rounds| Samples(rounds.into_iter().map(per_call).collect())).collect())
    }

    /// Runs `plan` on poisoned memory, and compares what it wrote with the reference.
    pub fn check(&mut self, plan: &Plan) -> Result<Check> {
        self.prepare_reference()?;
        self.reserve(plan)?;
        let mut worst = Deviation::default();
        for sample in 0..self.samples.len() {
            let workspace = self.workspace.mem_mut().slice(0..plan.workspace_bytes().max(ALIGNMENT));
            self.backend.fill(Stream::DEFAULT, workspace, POISON)?;
            self.backend.fill(Stream::DEFAULT, self.out.mem_mut(), POISON)?;
            self.enqueue(plan, Stream::DEFAULT, Call::checked(self.samples[sample].load))?;
            self.backend.synchronize(Stream::DEFAULT)?;
            let sample = &self.samples[sample];
            match self.judge(sample)? {
                Ok(deviation) => worst = worst.max(deviation),
                Err(why) if sample.load == Load::Skewed => return Ok(Err(format!("under skewed routing, {why}"))),
                Err(why) => return Ok(Err(why)),
            }
        }
        Ok(Ok(worst))
    }

    fn judge(&self, Sample { rows, want, .. }: &Sample) -> Result<Check> {
        let (out, bytes) = (self.out.mem(), self.out_bytes());
        let non_finite = self.backend.lab().count_non_finite(out.slice(0..bytes), self.dtype)?;
        if non_finite > 0 {
            return Ok(Err(format!("{non_finite} of {} outputs are unwritten or not finite", bytes / 2)));
        }
        if download(self.backend, out.slice(bytes..out.len()))?.iter().any(|&byte| byte != POISON) {
            return Ok(Err("it wrote past the end of the output".into()));
        }
        let got = self.dtype.decode(&download_rows(self.backend, out, self.columns * self.dtype.bytes(), rows)?);
        let errors = if self.columns >= SHORT_ROW {
            Errors::measure(&got, want, self.columns)
        } else {
            let forgive = |(&got, &want): (&f32, &f32)| if got == self.dtype.round(want) { got } else { want };
            let want: Vec<f32> = got.iter().zip(want).map(forgive).collect();
            Errors::measure(&got, &want, got.len())
        };
        let tolerance = Tolerance::of(&self.problem);
        Ok(if tolerance.admits(&errors) {
            Ok(Deviation { worst_row: errors.row, err_ratio: accuracy::err_ratio(&got, want), cosine: errors.cosine })
        } else {
            let cosine = tolerance.cosine.map(|limit| format!("; cosine error {:.2e}, limit {limit}", errors.cosine));
            Err(format!(
                "row {} has relative L2 error {:.2e}, limit {}{}",
                rows[errors.worst_row],
                errors.row,
                tolerance.row,
                cosine.unwrap_or_default()
            ))
        })
    }

    fn out_bytes(&self) -> usize {
        self.out.mem().len() - GUARD_BYTES
    }

    fn reserve(&mut self, plan: &Plan) -> Result<()> {
        if plan.workspace_bytes() > self.workspace.mem().len() {
            // The old one is freed first, so that the two never add up.
            self.workspace = self.backend.alloc(ALIGNMENT)?;
            self.workspace = self.backend.alloc(plan.workspace_bytes())?;
        }
        Ok(())
    }

    fn turn(&mut self, plan: &Plan, stream: Stream, load: Load, calls: usize) -> Result<()> {
        (0..calls).try_for_each(|index| {
            self.calls += 1;
            self.enqueue(plan, stream, Call { load, index, serial: self.calls })
        })
    }

    fn enqueue(&mut self, plan: &Plan, stream: Stream, call: Call) -> Result<()> {
        let bytes = self.out_bytes();
        let workspace = self.workspace.mem_mut().slice(0..plan.workspace_bytes());
        self.operands.enqueue(plan, stream, call, self.out.mem_mut().slice(0..bytes), workspace)
    }
}

impl Deviation {
    fn max(self, other: Self) -> Self {
        Self {
            worst_row: self.worst_row.max(other.worst_row),
            err_ratio: self.err_ratio.max(other.err_ratio),
            cosine: self.cosine.max(other.cosine),
        }
    }
}

fn wrong_operator() -> Error {
    Error::Unsupported("the plan is for the other operator".into())
}

fn random(backend: &dyn Backend, bytes: usize, values: Random, seed: u64) -> Result<Buffer> {
    let mut buffer = backend.alloc(bytes)?;
    backend.lab().fill_random(buffer.mem_mut(), values, seed)?;
    Ok(buffer)
}

/// f32 scales that give e4m3 codes about this deviation.
fn fp8_scales(deviation: f32) -> Random {
    Random::Uniform(0.5 * deviation / CODE_DEVIATION, 1.5 * deviation / CODE_DEVIATION)
}

fn download(backend: &dyn Backend, from: Mem<'_>) -> Result<Vec<u8>> {
    let mut bytes = vec![0; from.len()];
    backend.download(from, &mut bytes)?;
    Ok(bytes)
}

fn download_rows(backend: &dyn Backend, matrix: Mem<'_>, row_bytes: usize, rows: &[usize]) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(rows.len() * row_bytes);
    for run in rows.chunk_by(|row, next| row + 1 == *next) {
        bytes.extend(download(backend, matrix.slice(run[0] * row_bytes..(run[0] + run.len()) * row_bytes))?);
    }
    Ok(bytes)
}

/// Up to `count` of `rows` rows, in order: the first, the last, and one at random from each stretch between them.
fn sample_rows(rows: usize, count: usize) -> Vec<usize> {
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
