//! Planning, running and judging a case of either operator.

use std::fmt::{self, Display};

use tilehone_core::{Dtype, Error, Kernel, Libtype, MemMut, Plan, Problem, Result, Spec, Stream};

use super::kernels::{side_by_side, spread};
use super::memory::{Guarded, POISON};
use super::report::{Expected, Limit, Report, trace};
use super::{device, on_cpu};

/// A call with its operands on the device.
pub trait Case: Display + Sync {
    fn spec(&self) -> Spec;

    fn problem(&self) -> Problem {
        self.spec().problem()
    }

    /// The type of the result, and the width of its rows.
    fn output(&self) -> (Dtype, usize);

    /// The rows of the result.
    fn rows(&self) -> usize {
        self.problem().tokens()
    }

    /// The rows that a call writes.
    fn live_rows(&self) -> Vec<usize> {
        (0..self.rows()).collect()
    }

    /// Whether `libtype` may refuse this valid call, and leave it to another.
    fn is_optional_for(&self, libtype: Libtype) -> bool {
        libtype == Libtype::Cublaslt
    }

    fn limit(&self) -> Limit;

    fn enqueue(&self, plan: &dyn Plan, stream: Stream, out: MemMut<'_>, workspace: MemMut<'_>) -> Result<()>;

    /// The reference's result for these tokens, from what the operands hold now.
    fn reference(&self, rows: &[usize]) -> Vec<f32>;

    /// Draws new tokens and routing, at the same addresses.
    fn redraw(&mut self, seed: u64);

    /// The 16-bit tokens or codes.
    fn tokens(&mut self) -> &mut Guarded;

    fn operands(&self) -> Vec<(&'static str, &Guarded)>;

    /// The reference for every row, or for a sample with the first and last where that would be slow.
    fn expected(&self) -> Expected {
        let (live, columns) = (self.live_rows(), self.output().1);
        let (count, most_flops) = (live.len(), if on_cpu() { 1e9 } else { 2e10 });
        let cheap = self.problem().with_tokens(count).flops() <= most_flops && count * columns <= 1 << 21;
        let step = if cheap { 1 } else { (count / 40) | 1 };
        let sample = (0..count).filter(|index| index % step == 0 || *index < 2 || count - index <= 3);
        let rows: Vec<_> = sample.map(|index| live[index]).collect();
        Expected { values: self.reference(&rows), rows, columns, limit: self.limit() }
    }
}

/// A kernel that is ready for a case.
pub struct Planned {
    subject: String,
    pub plan: Box<dyn Plan>,
    pub workspace_bytes: usize,
    libtype: Libtype,
}

impl Display for Planned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.subject)
    }
}

/// Plans a [`spread`] of kernels for each case, all side by side.
pub fn plan<C: Case>(report: &Report, cases: &[C], most: usize) -> Vec<Vec<Planned>> {
    plan_chosen(report, cases, |problem| spread(problem, most))
}

fn plan_chosen<C: Case>(report: &Report, cases: &[C], choose: impl Fn(&Problem) -> Vec<Kernel>) -> Vec<Vec<Planned>> {
    let (catalog, target) = (device().catalog(), &device().info().target);
    let mut wanted = Vec::new();
    for (index, case) in cases.iter().enumerate() {
        let kernels = choose(&case.problem());
        for libtype in catalog.libtypes(target).into_iter().filter(|&libtype| !case.is_optional_for(libtype)) {
            let missing = device().available(libtype).is_ok() && kernels.iter().all(|kernel| kernel.libtype != libtype);
            report.check(case, missing.then(|| format!("{libtype} has no candidate")));
        }
        wanted.extend(kernels.into_iter().map(|kernel| (index, kernel)));
    }
    let plans = side_by_side(&wanted, |(index, kernel)| {
        catalog
            .fits(target, &cases[*index].problem(), kernel)
            .and_then(|()| device().plan(&cases[*index].spec(), kernel))
    });
    let mut planned: Vec<_> = cases.iter().map(|_| Vec::new()).collect();
    for ((index, kernel), plan) in wanted.into_iter().zip(plans) {
        let (subject, libtype) = (format!("{kernel} | {}", cases[index]), kernel.libtype);
        if cases[index].is_optional_for(libtype) && matches!(plan, Err(Error::Unsupported(_))) {
            continue;
        }
        if let Some(plan) = report.ok(&subject, plan) {
            let workspace_bytes = plan.workspace_bytes();
            let allowed = if matches!(cases[index].problem(), Problem::Gemm(_)) { 64 << 20 } else { 2 << 30 };
            report.check(&subject, (workspace_bytes > allowed).then(|| format!("needs {workspace_bytes} bytes")));
            planned[index].push(Planned { subject, plan, workspace_bytes, libtype });
        }
    }
    for (case, planned) in cases.iter().zip(&planned) {
        report.check(case, planned.is_empty().then_some("no kernel could be planned"));
    }
    planned
}

/// What one call writes, poisoned at first.
pub struct Outputs {
    pub out: Guarded,
    pub workspace: Guarded,
}

impl Planned {
    pub fn is_ours(&self) -> bool {
        self.libtype != Libtype::Cublaslt
    }

    pub fn outputs(&self, case: &impl Case) -> Outputs {
        let (dtype, columns) = case.output();
        let out = Guarded::new(case.rows() * columns * dtype.bytes());
        Outputs { out, workspace: Guarded::new(self.workspace_bytes) }
    }

    pub fn enqueue(&self, case: &impl Case, stream: Stream, outputs: &mut Outputs) -> Result<()> {
        trace(self);
        case.enqueue(&*self.plan, stream, outputs.out.mem_mut(), outputs.workspace.mem_mut())
    }

    /// Makes one call and waits. `None` if it was refused or failed.
    pub fn run(&self, report: &Report, case: &impl Case, stream: Stream) -> Option<Outputs> {
        let mut outputs = self.outputs(case);
        match self.enqueue(case, stream, &mut outputs).and_then(|()| device().synchronize(stream)) {
            Err(Error::Unsupported(_)) if case.is_optional_for(self.libtype) => None,
            result => report.ok(self, result).map(|()| outputs),
        }
    }

    /// Checks a finished call's result and guards, and returns whether all is well.
    pub fn judge(&self, report: &Report, case: &impl Case, expected: &Expected, outputs: &Outputs) -> bool {
        let (dtype, columns) = case.output();
        let got = dtype.decode(&outputs.out.rows(&expected.rows, columns * dtype.bytes()));
        let live = case.live_rows();
        let idle: Vec<_> = (0..case.rows()).filter(|row| live.binary_search(row).is_err()).collect();
        let unsampled = || {
            let count = || device().harness().count_non_finite(outputs.out.mem(), dtype).unwrap() as usize;
            let count = if expected.rows.len() < live.len() { count().saturating_sub(idle.len() * columns) } else { 0 };
            (count > 0).then(|| format!("{count} elements are unwritten or not finite"))
        };
        let (bytes, untouched) =
            (outputs.out.rows(&idle, columns * dtype.bytes()), vec![POISON; columns * dtype.bytes()]);
        let written = bytes.chunks(untouched.len()).position(|row| row != untouched);
        let right = report.check(self, expected.miss(&got).or_else(unsampled))
            & report.check(self, written.map(|index| format!("wrote row {}, which is past its count", idle[index])));
        right & report.check(self, breach([("out", &outputs.out), ("workspace", &outputs.workspace)]))
    }
}

pub fn breach<'a>(buffers: impl IntoIterator<Item = (&'static str, &'a Guarded)>) -> Option<String> {
    buffers.into_iter().find_map(|(name, buffer)| {
        buffer.breach().map(|offset| format!("wrote byte {offset} of {name}, which holds {}", buffer.mem().len()))
    })
}

/// Runs each case on up to `most` kernels of each libtype, and compares with the reference.
pub fn check_all<C: Case>(cases: impl IntoIterator<Item = C>, most: usize) {
    check_chosen(cases, |problem| spread(problem, most));
}

/// As [`check_all`], on the kernels that `choose` gives.
pub fn check_chosen<C: Case>(cases: impl IntoIterator<Item = C>, choose: impl Fn(&Problem) -> Vec<Kernel>) {
    let (report, cases) = (Report::default(), Vec::from_iter(cases));
    for (case, kernels) in cases.iter().zip(plan_chosen(&report, &cases, choose)) {
        let expected = case.expected();
        // Any result that is spoilt too would pass, so a case must say that it means to have such rows.
        let is_spoilt = expected.values.iter().any(|value| !value.is_finite()) && !case.to_string().contains("NaN");
        report.check(case, is_spoilt.then_some("the reference is not finite"));
        for kernel in kernels {
            if let Some(outputs) = kernel.run(&report, case, Stream::DEFAULT) {
                kernel.judge(&report, case, &expected, &outputs);
            }
        }
        report.check(case, breach(case.operands()));
    }
}
