//! Random operands on the device, on which plans are checked and timed.
//!
//! Large tensors are made, poisoned and scanned by the device. Only the sampled rows ever reach the host.

mod experts;
mod gemm;
mod moe;
mod operands;
mod routing;
mod stages;

use std::time::Instant;

use tilehone_core::accuracy::{self, Errors};
use tilehone_core::{Backend, Buffer, Dtype, Error, Kernel, Plan, Problem, Race, Result, Spec, Stream};

use self::experts::MoeWeights;
use self::gemm::{GemmOperands, GemmWeights};
use self::moe::MoeOperands;
pub(crate) use self::operands::Load;
use self::operands::{ALIGNMENT, Call, Operands, Sample, download, download_rows};
use crate::job::Deviation;
use crate::timing::{Pace, Purpose, Samples};

/// A NaN in every floating-point type.
const POISON: u8 = 0xFF;
/// Bytes after the output that no kernel may write.
const GUARD_BYTES: usize = 256;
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
        if let Problem::Moe(moe) = problem {
            self.experts(moe)?;
        }
        Ok(self.known_spec(problem).expect("the problem's weights have just been made"))
    }

    /// The call to plan, unless that depends on weights other than the present ones.
    pub fn known_spec(&self, problem: &Problem) -> Option<Spec> {
        problem.timed_call(self.moe.as_ref().map(MoeWeights::layout))
    }

    /// Makes the operands of one problem.
    pub fn case(&mut self, problem: &Problem) -> Result<Case<'_>> {
        self.spec(problem)?;
        let (backend, (columns, dtype)) = (self.backend, problem.output());
        let operands: Box<dyn Operands + '_> = match problem {
            Problem::Gemm(gemm) => {
                self.moe = None;
                let weights = GemmWeights::new(backend, gemm, self.cold, self.gemm.take())?;
                Box::new(GemmOperands::new(backend, *gemm, self.gemm.insert(weights))?)
            }
            Problem::Moe(moe) => Box::new(MoeOperands::new(backend, *moe, self.experts(moe)?)?),
        };
        let out = backend.alloc(problem.tokens() * columns * dtype.bytes() + GUARD_BYTES)?;
        let workspace = backend.alloc(ALIGNMENT)?;
        Ok(Case { backend, problem: *problem, operands, columns, dtype, out, workspace, samples: Vec::new(), calls: 0 })
    }

    fn experts(&mut self, problem: &tilehone_core::MoeProblem) -> Result<&MoeWeights> {
        self.gemm = None;
        let shape = problem.expert_shape();
        let kept = self.moe.take().filter(|weights| weights.layout().shape == shape);
        Ok(self.moe.insert(kept.map_or_else(|| MoeWeights::new(self.backend, shape), Ok)?))
    }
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

    /// See [`Operands::stage_errors`].
    pub fn stage_errors(&self, kernel: &Kernel) -> Result<Option<[f64; 2]>> {
        self.operands.stage_errors(self.backend, kernel)
    }

    /// Computes the reference, once.
    pub fn prepare_reference(&mut self) -> Result<()> {
        if self.samples.is_empty() {
            self.samples = self.operands.samples(self.backend)?;
        }
        Ok(())
    }

    /// Runs `calls` calls and waits, so that a fault shows while it is plain whose it is.
    pub fn run(&mut self, plan: &dyn Plan, calls: usize) -> Result<()> {
        self.reserve(plan)?;
        self.turn(plan, Stream::DEFAULT, Load::Even, calls)?;
        self.backend.synchronize(Stream::DEFAULT)
    }

    /// Times plans whose speed is not known yet, in turn. Also gives the bytes that a call must move.
    pub fn time(&mut self, plans: &[&dyn Plan], purpose: Purpose) -> Result<(Vec<Samples>, f64)> {
        let mut estimates_us = Vec::new();
        for &plan in plans {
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
    pub fn race(&mut self, plans: &[&dyn Plan], pace: Pace, load: Load) -> Result<Vec<Samples>> {
        plans.iter().try_for_each(|&plan| self.reserve(plan))?;
        let race = Race { contestants: plans.len(), rounds: pace.rounds, lead_in: pace.lead_in };
        let harness = self.backend.harness();
        let enqueue = &mut |contestant: usize, stream| self.turn(plans[contestant], stream, load, pace.calls);
        // SAFETY: a turn uses only this case's buffers, none of which is replaced while it runs, and keeps no stream.
        #[allow(unsafe_code)]
        let turns = unsafe { harness.race(race, enqueue) }?;
        // A clock too coarse to see a turn must not lead to a division by zero.
        let per_call = |us: f64| (us / pace.calls as f64).max(1e-3);
        Ok(turns.into_iter().map(|rounds| Samples(rounds.into_iter().map(per_call).collect())).collect())
    }

    /// Runs `plan` on poisoned memory, and compares what it wrote with the reference.
    pub fn check(&mut self, plan: &dyn Plan) -> Result<Check> {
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
        let non_finite = self.backend.harness().count_non_finite(out.slice(0..bytes), self.dtype)?;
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
        let tolerance = self.problem.tolerance();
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

    fn reserve(&mut self, plan: &dyn Plan) -> Result<()> {
        if plan.workspace_bytes() > self.workspace.mem().len() {
            // The old one is freed first, so that the two never add up.
            self.workspace = self.backend.alloc(ALIGNMENT)?;
            self.workspace = self.backend.alloc(plan.workspace_bytes())?;
        }
        Ok(())
    }

    fn turn(&mut self, plan: &dyn Plan, stream: Stream, load: Load, calls: usize) -> Result<()> {
        (0..calls).try_for_each(|index| {
            self.calls += 1;
            self.enqueue(plan, stream, Call { load, index, serial: self.calls })
        })
    }

    fn enqueue(&mut self, plan: &dyn Plan, stream: Stream, call: Call) -> Result<()> {
        let bytes = self.out_bytes();
        let workspace = self.workspace.mem_mut().slice(0..plan.workspace_bytes());
        plan.run(stream, self.operands.args(call, self.out.mem_mut().slice(0..bytes), workspace))
    }
}
