//! Plans of either operator, and making many of them at once.

use std::collections::HashSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use tilehone_core::{
    Backend, Candidate, Error, GemmInput, GemmPlan, GemmProblem, GemmSpec, Kernel, MoePlan, MoeSpec, Problem, Result,
    WeightLayout,
};

/// A call of either operator.
#[derive(Debug, Clone, Copy)]
pub enum Spec {
    /// A GEMM.
    Gemm(GemmSpec),
    /// A MoE.
    Moe(MoeSpec),
}

impl Spec {
    /// The call that a GEMM family's rows serve: the packed one, or AITER's on pre-shuffled weights.
    pub(crate) fn gemm(problem: GemmProblem) -> GemmSpec {
        let packed = GemmSpec::tuned(problem);
        match problem.layout {
            WeightLayout::Plain => packed,
            WeightLayout::Preshuffled => GemmSpec {
                input: GemmInput::Quantized { scale_strides: [1, problem.m] },
                constant_weights: false,
                ..packed
            },
        }
    }

    /// The table key.
    pub fn problem(&self) -> Problem {
        match self {
            Self::Gemm(spec) => Problem::Gemm(spec.problem),
            Self::Moe(spec) => Problem::Moe(spec.problem),
        }
    }
}

/// A call that is ready to run.
pub enum Plan {
    /// A GEMM.
    Gemm(Box<dyn GemmPlan>),
    /// A MoE.
    Moe(Box<dyn MoePlan>),
}

impl Plan {
    pub(crate) fn new(backend: &dyn Backend, spec: &Spec, kernel: &Kernel) -> Result<Self> {
        match spec {
            Spec::Gemm(spec) => backend.plan_gemm(spec, kernel).map(Self::Gemm),
            Spec::Moe(spec) => backend.plan_moe(spec, kernel).map(Self::Moe),
        }
    }

    /// The kernel that serves without a row: the first candidate that is available and plans.
    pub(crate) fn default(backend: &dyn Backend, spec: &Spec) -> Result<(Kernel, Self)> {
        let mut refusal = None;
        for Candidate { kernel, .. } in candidates(backend, &spec.problem()) {
            match Self::new(backend, spec, &kernel) {
                Ok(plan) => return Ok((kernel, plan)),
                Err(error) => refusal = refusal.or(Some(error)),
            }
        }
        Err(refusal.unwrap_or_else(|| Error::Unsupported(format!("no available kernel runs {}", spec.problem()))))
    }

    pub(crate) fn workspace_bytes(&self) -> usize {
        match self {
            Self::Gemm(plan) => plan.workspace_bytes(),
            Self::Moe(plan) => plan.workspace_bytes(),
        }
    }
}

/// The public operator's way from a call to a plan.
pub trait Dispatch: Sync {
    /// Looks the call up and plans it.
    fn plan(&self, spec: &Spec) -> Result<Served>;
}

/// A plan, and how it was chosen.
pub struct Served {
    /// The plan.
    pub plan: Plan,
    /// Its kernel.
    pub kernel: Kernel,
    /// The lookup step, if the kernel was looked up.
    pub step: Option<String>,
}

impl Served {
    /// Plans `kernel` by name, or with none, what `dispatch` chooses.
    pub(crate) fn new(
        backend: &dyn Backend,
        dispatch: &dyn Dispatch,
        spec: &Spec,
        kernel: Option<&Kernel>,
    ) -> Result<Self> {
        let Some(kernel) = kernel else { return dispatch.plan(spec) };
        backend.available(kernel.libtype)?;
        backend.catalog().fits(&backend.info().target, &spec.problem(), kernel)?;
        Ok(Self { plan: Plan::new(backend, spec, kernel)?, kernel: kernel.clone(), step: None })
    }
}

/// The cost model's candidates that this device can run, best first.
pub(crate) fn candidates(backend: &dyn Backend, problem: &Problem) -> Vec<Candidate> {
    let (catalog, target) = (backend.catalog(), &backend.info().target);
    let mut libtypes = catalog.libtypes(target);
    libtypes.retain(|&libtype| backend.available(libtype).is_ok());
    let mut candidates = catalog.candidates(target, problem);
    candidates.retain(|candidate| libtypes.contains(&candidate.kernel.libtype));
    candidates
}

/// Enough threads to keep every core compiling while some of them wait for a kernel that another is compiling.
pub(crate) fn planning_threads() -> usize {
    2 * thread::available_parallelism().map_or(1, usize::from)
}

/// Maps `items` on up to `threads` threads, and keeps their order.
pub(crate) fn in_parallel<T: Sync, R: Send>(items: &[T], threads: usize, work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let drain = || {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        indices.map_while(|index| Some((index, work(items.get(index)?)))).collect::<Vec<_>>()
    };
    let mut results = thread::scope(|scope| {
        // A compiler recurses deeply, and expects the stack of a main thread.
        let spawn = |_| thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, drain).ok();
        let helpers: Vec<_> = (1..threads.min(items.len())).filter_map(spawn).collect();
        let mut results = drain();
        for helper in helpers {
            results.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        results
    });
    results.sort_by_key(|&(index, _)| index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// Splits work into stages whose plans can be made together: all GEMMs, and then each set of experts, since a MoE's
/// plan depends on how its weights pack. Within a stage, items that share weights are side by side.
pub(crate) fn stages<T>(items: impl IntoIterator<Item = T>, problem: impl Fn(&T) -> Problem) -> Vec<Vec<T>> {
    let groups = crate::group_by_weights(items, &problem).into_iter();
    let (gemms, moes): (Vec<_>, Vec<_>) = groups.partition(|group| matches!(problem(&group[0]), Problem::Gemm(_)));
    std::iter::once(gemms.into_iter().flatten().collect()).chain(moes).collect()
}

/// Maps `items` on all cores, for work that compiles. Neighbours often share a kernel, so they are taken apart.
pub fn compile_all<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let mut order: Vec<usize> = (0..items.len()).collect();
    fastrand::Rng::with_seed(0).shuffle(&mut order);
    let mut results = in_parallel(&order, planning_threads(), |&index| (index, work(&items[index])));
    results.sort_by_key(|&(index, _)| index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// Orders work so that threads side by side seldom need the same compilation: each kernel's first use comes first,
/// and similar names, which may differ in a launch parameter alone, are scattered.
pub(crate) fn scatter<T, K: Hash + Eq>(work: &mut Vec<T>, kernel: impl Fn(&T) -> K) {
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    let mut seen = HashSet::new();
    let rank = |(index, item)| {
        let key = kernel(&item);
        let hash = hasher.hash_one((&key, index));
        ((!seen.insert(key), hash), item)
    };
    let mut ranked: Vec<_> = work.drain(..).enumerate().map(rank).collect();
    ranked.sort_by_key(|&(rank, _)| rank);
    work.extend(ranked.into_iter().map(|(_, item)| item));
}
