//! Which kernels a case runs on.

use rayon::prelude::*;
use tilehone_core::{Entry, Kernel, Problem, Role, WeightFormat};

use super::{device, on_cpu};

/// Token counts whose candidates join a sweep.
const SWEPT_TOKENS: [usize; 10] = [48, 8, 16, 32, 64, 128, 256, 512, 1024, 16384];

/// Up to `most` kernels of each available libtype, as unlike as can be: the default, the default at the other end of
/// the token range, one that splits K, the last candidate, and then each token count's candidates by rank.
pub fn spread(problem: &Problem, most: usize) -> Vec<Kernel> {
    let (catalog, target) = (device().catalog(), &device().info().target);
    let far = if problem.tokens() > 64 { 1 } else { 4096 };
    let counts = [problem.tokens(), far].into_iter().chain(SWEPT_TOKENS.into_iter().filter(|_| most > 3));
    let candidates: Vec<_> = counts.map(|tokens| catalog.candidates(target, &problem.with_tokens(tokens))).collect();
    let mut chosen = Vec::new();
    for libtype in catalog.libtypes(target).into_iter().filter(|&libtype| device().available(libtype).is_ok()) {
        let lists: Vec<Vec<_>> = candidates
            .iter()
            .map(|list| {
                list.iter().map(|candidate| &candidate.kernel).filter(|kernel| kernel.libtype == libtype).collect()
            })
            .collect();
        let split = lists[0].iter().find(|kernel| catalog.entry(&kernel.name).is_some_and(|entry| entry.split_k > 1));
        let ranks = 0..lists.iter().map(Vec::len).max().unwrap_or(0);
        let by_rank = ranks.flat_map(|rank| lists.iter().filter_map(move |list| list.get(rank)));
        let limit = chosen.len() + most;
        for &kernel in [lists[0].first(), lists[1].first(), split, lists[0].last()].into_iter().flatten().chain(by_rank)
        {
            if chosen.len() < limit && !chosen.contains(kernel) {
                chosen.push(kernel.clone());
            }
        }
    }
    chosen
}

/// The [`spread`] of one, and every MoE of the registry whose tiles have eight rows on a GPU.
pub fn for_few_tokens(problem: &Problem) -> Vec<Kernel> {
    let entries = device().catalog().entries().iter().filter(|entry| device().available(entry.libtype).is_ok());
    let firsts = entries.filter(|entry| entry.role == Role::MoeStage1 && entry.block_m == 8 && !on_cpu());
    let kernel = |Entry { libtype, name, .. }: &Entry| Kernel {
        libtype: *libtype,
        name: name.clone(),
        name2: Some(name.replace("moe1", "moe2")),
    };
    firsts.map(kernel).chain(spread(problem, 1)).collect()
}

/// The [`spread`] of two, and every ninth GEMM of the registry that fits. Neighbours differ mostly in what is not
/// compiled in, so that reaches each kind of tile.
pub fn sampled(problem: &Problem) -> Vec<Kernel> {
    sampled_among(problem, "")
}

/// As [`sampled`], among the names that hold `word`.
pub fn sampled_among(problem: &Problem, word: &str) -> Vec<Kernel> {
    let (catalog, target) = (device().catalog(), &device().info().target);
    let gemms = catalog.entries().iter().filter(|entry| entry.role == Role::Gemm && entry.name.contains(word));
    // The other formats are compiled from the same main loops, so a thinner sample is enough for them.
    let step = if problem.weight_shape().format == WeightFormat::Fp8 { 9 } else { 23 };
    let usable = gemms.step_by(step).filter(|entry| device().available(entry.libtype).is_ok());
    let kernels = usable.map(|entry| Kernel { libtype: entry.libtype, name: entry.name.clone(), name2: None });
    kernels.filter(|kernel| catalog.fits(target, problem, kernel).is_ok()).chain(spread(problem, 2)).collect()
}

/// `items.map(work)`, on every core, as planning compiles.
pub fn side_by_side<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    // More threads than cores, since those that want a kernel in progress only wait for it.
    let threads = 3 * std::thread::available_parallelism().map_or(1, usize::from);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).stack_size(16 << 20).build().unwrap();
    pool.install(|| items.par_iter().with_max_len(1).map(&work).collect())
}
