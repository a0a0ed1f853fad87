//! Times the dispatched kernel beside the default and any others.

use tilehone_core::{Backend, Error, Kernel, Limits, Place, Plan, Problem, Result};
use tilehone_tables::Step;

use crate::plan::{Dispatch, Served, compile_all, default_plan, stages};
use crate::testbed::Testbed;
use crate::timing::{Gain, Purpose};

/// One kernel's time on one problem.
#[derive(Debug, Clone, PartialEq)]
pub struct Timing {
    /// The kernel.
    pub kernel: Kernel,
    /// The default's time and its own.
    pub gain: Gain,
}

/// The race on one problem.
#[derive(Debug, Clone, PartialEq)]
pub struct Benchmark {
    /// The lookup step that chose the dispatched kernel.
    pub step: Step,
    /// What the public operator runs.
    pub dispatched: Timing,
    /// What it would run with no tables.
    pub default: Timing,
    /// The kernels that were asked for by name, or why they do not run this problem.
    pub named: Vec<Result<Timing>>,
    /// The time that the device's measured bandwidth or arithmetic rate allows.
    pub floor_us: f64,
}

struct Field {
    default: (Kernel, Box<dyn Plan>),
    dispatched: Served,
    named: Vec<Result<Served>>,
}

/// Races on every problem, and calls `progress` after each. The results are in the problems' order.
///
/// # Errors
/// If the device faults, or its limits cannot be measured.
pub fn bench(
    backend: &dyn Backend,
    dispatch: &dyn Dispatch,
    problems: &[Problem],
    named: &[Kernel],
    progress: &dyn Fn(),
) -> Result<Vec<Result<Benchmark>>> {
    let limits = backend.harness().limits()?;
    let mut testbed = Testbed::for_timing(backend);
    let mut results = Vec::new();
    for stage in stages(problems.iter().enumerate(), |&(_, &problem)| problem) {
        let specs: Vec<_> = stage.iter().map(|(_, problem)| testbed.spec(problem)).collect();
        let fields = compile_all(&specs, |spec| {
            let spec = spec.as_ref().map_err(Error::clone)?;
            let named = named.iter().map(|kernel| Served::new(backend, dispatch, spec, Some(kernel))).collect();
            Ok(Field { dispatched: dispatch.plan(spec)?, default: default_plan(backend, spec)?, named })
        });
        for ((index, problem), field) in stage.into_iter().zip(fields) {
            let limits = limits_for(problem, backend.place(), limits);
            match field.and_then(|field| race(&mut testbed, problem, &field, limits)) {
                Err(Error::Device(why)) => return Err(Error::Device(format!("{problem}: {why}"))),
                result => results.push((index, result)),
            }
            progress();
        }
    }
    results.sort_by_key(|&(index, _)| index);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}

fn race(testbed: &mut Testbed<'_>, problem: &Problem, field: &Field, limits: Limits) -> Result<Benchmark> {
    // A kernel in two roles runs once, so that noise does not pass for a gain.
    let mut lanes = vec![(&field.default.0, &field.default.1)];
    for served in std::iter::once(&field.dispatched).chain(field.named.iter().flatten()) {
        if lanes.iter().all(|&(kernel, _)| *kernel != served.kernel) {
            lanes.push((&served.kernel, &served.plan));
        }
    }
    let plans: Vec<&dyn Plan> = lanes.iter().map(|&(_, plan)| &**plan).collect();
    let (times, bytes) = testbed.case(problem)?.time(&plans, Purpose::Final)?;
    let timing = |kernel: &Kernel| {
        let lane = lanes.iter().position(|&(other, _)| other == kernel).expect("every kernel has a lane");
        Timing { kernel: kernel.clone(), gain: Gain::new(&times[0], &times[lane]) }
    };
    let named = field.named.iter().map(|served| served.as_ref().map(|s| timing(&s.kernel)).map_err(Error::clone));
    Ok(Benchmark {
        step: field.dispatched.step.unwrap_or(Step::Default),
        dispatched: timing(&field.dispatched.kernel),
        default: timing(&field.default.0),
        named: named.collect(),
        floor_us: f64::max(bytes / limits.bytes_per_us, problem.flops() / limits.flops_per_us),
    })
}

/// The device's limits for `problem`. A GPU multiplies 16-bit values at half the rate of 8-bit ones.
fn limits_for(problem: &Problem, place: Place, limits: Limits) -> Limits {
    let is_16_bit = match problem {
        Problem::Gemm(gemm) => gemm.token_scheme(false).is_none(),
        Problem::Moe(moe) => moe.activations.scheme().is_none(),
    };
    let share = if is_16_bit && place != Place::Host { 0.5 } else { 1.0 };
    Limits { flops_per_us: share * limits.flops_per_us, ..limits }
}
