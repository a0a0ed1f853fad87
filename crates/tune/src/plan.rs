//! Making plans, many at once.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::thread;

use rayon::ThreadPoolBuilder;
use rayon::iter::{ParallelBridge, ParallelIterator};
use tilehone_core::{Backend, Candidate, Error, Kernel, Plan, Problem, Result, Spec};
use tilehone_tables::Step;

/// The kernel that serves without a row: the first candidate that is available and plans.
pub(crate) fn default_plan(backend: &dyn Backend, spec: &Spec) -> Result<(Kernel, Box<dyn Plan>)> {
    let mut refusal = None;
    for Candidate { kernel, .. } in candidates(backend, &spec.problem()) {
        match backend.plan(spec, &kernel) {
            Ok(plan) => return Ok((kernel, plan)),
            Err(error) => refusal = refusal.or(Some(error)),
        }
    }
    Err(refusal.unwrap_or_else(|| Error::Unsupported(format!("no available kernel runs {}", spec.problem()))))
}

/// The public operator's way from a call to a plan.
pub trait Dispatch: Sync {
    /// Looks the call up and plans it.
    fn plan(&self, spec: &Spec) -> Result<Served>;
}

/// A plan, and how it was chosen.
pub struct Served {
    /// The plan.
    pub plan: Box<dyn Plan>,
    /// Its kernel.
    pub kernel: Kernel,
    /// The lookup step, if the kernel was looked up.
    pub step: Option<Step>,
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
        Ok(Self { plan: backend.plan(spec, kernel)?, kernel: kernel.clone(), step: None })
    }
}

/// The cost model's candidates that this device can run, best first.
pub(crate) fn candidates(backend: &dyn Backend, problem: &Problem) -> Vec<Candidate> {
    let (libtypes, mut candidates) =
        (backend.libtypes(), backend.catalog().candidates(&backend.info().target, problem));
    candidates.retain(|candidate| libtypes.contains(&candidate.kernel.libtype));
    candidates
}

/// Enough threads to keep every core compiling while some of them wait for a kernel that another is compiling.
pub(crate) fn planning_threads() -> usize {
    2 * thread::available_parallelism().map_or(1, usize::from)
}

/// Maps `items` on up to `threads` threads. They are started in their order, and the results keep it.
pub(crate) fn in_parallel<T: Sync, R: Send>(items: &[T], threads: usize, work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    // A compiler recurses deeply, and expects the stack of a main thread.
    let pool = || ThreadPoolBuilder::new().num_threads(threads.min(items.len())).stack_size(16 << 20).build().ok();
    let Some(pool) = (threads.min(items.len()) > 1).then(pool).flatten() else {
        return items.iter().map(work).collect();
    };
    let mut results: Vec<_> =
        pool.install(|| items.iter().enumerate().par_bridge().map(|(index, item)| (index, work(item))).collect());
    results.sort_by_key(|&(index, _)| index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// A problem without its token count: all that a compiled kernel depends on.
pub(crate) fn without_tokens(problem: &Problem) -> Problem {
    problem.with_tokens(0)
}

/// Groups items whose problems can share weights, in the order of their first appearance.
pub(crate) fn group_by_weights<T>(items: impl IntoIterator<Item = T>, problem: impl Fn(&T) -> Problem) -> Vec<Vec<T>> {
    let (mut groups, mut places) = (Vec::<Vec<T>>::new(), HashMap::new());
    for item in items {
        let place = *places.entry(problem(&item).weight_shape()).or_insert(groups.len());
        groups.resize_with(groups.len().max(place + 1), Vec::new);
        groups[place].push(item);
    }
    groups
}

/// Splits work into stages whose plans can be made together: first all that can be planned without weights, and then
/// each set of weights whose packing a plan depends on. Within a stage, items that share weights are side by side.
pub(crate) fn stages<T>(items: impl IntoIterator<Item = T>, problem: impl Fn(&T) -> Problem) -> Vec<Vec<T>> {
    let groups = group_by_weights(items, &problem).into_iter();
    let (free, bound): (Vec<_>, Vec<_>) = groups.partition(|group| problem(&group[0]).timed_call(None).is_some());
    std::iter::once(free.into_iter().flatten().collect()).chain(bound).collect()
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
