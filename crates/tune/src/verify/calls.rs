//! Checks what the public operator computes.

use tilehone_core::{Backend, Error, Kernel, Problem, Result};
use tilehone_tables::Step;

use crate::job::Deviation;
use crate::plan::{Dispatch, Served, compile_all, stages};
use crate::testbed::{Case, Testbed};
use crate::timing::Purpose;

/// One call to check.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Probe {
    /// The problem.
    pub problem: Problem,
    /// The kernel to run, where it is not to be looked up.
    pub kernel: Option<Kernel>,
    /// Whether to time it too.
    pub timed: bool,
}

/// Whether a call was right.
#[derive(Debug, Clone, PartialEq)]
pub enum Verdict {
    /// It kept the accuracy limits.
    Right(Deviation),
    /// It ran, and broke them in this way.
    Mismatch(String),
    /// It did not run, for this reason.
    Error(String),
}

/// What came of a [`Probe`].
#[derive(Debug, Clone, PartialEq)]
pub struct Finding {
    /// The kernel that was planned.
    pub kernel: Option<Kernel>,
    /// The lookup step that chose it.
    pub step: Option<Step>,
    /// Whether it was right.
    pub verdict: Verdict,
    /// Microseconds per call, if it was timed.
    pub us: Option<f64>,
}

/// Runs every probe against the reference, and calls `progress` after each. The findings are in the probes' order.
pub fn run(backend: &dyn Backend, dispatch: &dyn Dispatch, probes: &[Probe], progress: &dyn Fn()) -> Vec<Finding> {
    let timed = probes.iter().any(|probe| probe.timed);
    let mut testbed = if timed { Testbed::for_timing(backend) } else { Testbed::for_checking(backend) };
    let mut order: Vec<(usize, &Probe)> = probes.iter().enumerate().collect();
    order.sort_by_key(|(_, probe)| probe.problem);

    let mut findings = Vec::new();
    let mut fault: Option<Error> = None;
    for stage in stages(order, |(_, probe)| probe.problem) {
        let spec = |&(_, probe): &(usize, &Probe)| fault.clone().map_or_else(|| testbed.spec(&probe.problem), Err);
        let specs: Vec<_> = stage.iter().map(spec).zip(&stage).collect();
        let plans = compile_all(&specs, |(spec, (_, probe))| {
            Served::new(backend, dispatch, spec.as_ref().map_err(Error::clone)?, probe.kernel.as_ref())
        });
        let work: Vec<_> = stage.into_iter().zip(plans).collect();
        for calls in work.chunk_by(|((_, one), _), ((_, other), _)| one.problem == other.problem) {
            let mut case = fault.clone().map_or_else(|| testbed.case(&calls[0].0.1.problem), Err);
            for ((index, probe), served) in calls {
                let examined = match (&fault, served, &mut case) {
                    (Some(error), ..) | (_, Err(error), _) => Err(error.clone()),
                    (.., Err(error)) => Err(error.clone()),
                    (None, Ok(served), Ok(case)) => examine(case, served, probe.timed),
                };
                if let (None, Err(Error::Device(_))) = (&fault, &examined) {
                    fault = Some(Error::Device(format!("not run, since the device faulted at {}", probe.problem)));
                }
                let (verdict, us) = examined.unwrap_or_else(|error| (Verdict::Error(error.to_string()), None));
                let served = served.as_ref().ok();
                let (kernel, step) = (served.map(|s| s.kernel.clone()), served.and_then(|s| s.step));
                findings.push((*index, Finding { kernel, step, verdict, us }));
                progress();
            }
        }
    }
    findings.sort_by_key(|&(index, _)| index);
    findings.into_iter().map(|(_, finding)| finding).collect()
}

fn examine(case: &mut Case<'_>, served: &Served, timed: bool) -> Result<(Verdict, Option<f64>)> {
    let verdict = case.check(&*served.plan)?.map_or_else(Verdict::Mismatch, Verdict::Right);
    let us = timed.then(|| case.time(&[&*served.plan], Purpose::Glance)).transpose()?;
    Ok((verdict, us.map(|(times, _)| times[0].median())))
}
