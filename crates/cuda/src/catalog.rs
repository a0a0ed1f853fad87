//! The registry and the cost models, which need no GPU.

use std::sync::LazyLock;

use tilehone_core::{Candidate, Catalog, Entry, Kernel, Libtype, Problem, Result, Spec, Target, kernel_id};

use crate::chip::Chip;
use crate::runtime::Source;
use crate::runtime::cache::Cache;
use crate::{gemm, harness, moe, quantize};

struct CudaCatalog;

/// The names and cost models of the NVIDIA kernels.
pub fn catalog() -> &'static dyn Catalog {
    &CudaCatalog
}

/// All that any call of `kernel` on `problem`'s shape can need, packing included.
pub fn sources(chip: Chip, problem: &Problem, kernel: &Kernel) -> Result<Vec<Source>> {
    problem.validate()?;
    chip.require(kernel.libtype)?;
    match problem {
        Problem::Gemm(problem) => gemm::Config::of(kernel)?.sources(problem),
        Problem::Moe(problem) => Ok(moe::Pair::of(kernel)?.all_sources(problem)),
    }
}

impl Catalog for CudaCatalog {
    fn libtypes(&self, target: &Target) -> Vec<Libtype> {
        Chip::of(target).map(|chip| chip.libtypes().to_vec()).unwrap_or_default()
    }

    fn entries(&self) -> &[Entry] {
        static ENTRIES: LazyLock<Vec<Entry>> = LazyLock::new(|| {
            let gemms = gemm::REGISTRY.configs.iter().map(gemm::Config::entry);
            let mut entries: Vec<_> = gemms.chain(moe::REGISTRY.configs.iter().map(moe::Config::entry)).collect();
            entries.sort_by_cached_key(|entry| kernel_id(&entry.name));
            entries
        });
        &ENTRIES
    }

    fn entry(&self, name: &str) -> Option<Entry> {
        let of_moe = moe::REGISTRY.by_name.get(name).map(moe::Config::entry);
        of_moe.or_else(|| gemm::REGISTRY.by_name.get(name).map(gemm::Config::entry))
    }

    fn fits(&self, target: &Target, problem: &Problem, kernel: &Kernel) -> Result<()> {
        problem.validate()?;
        Chip::of(target)?.require(kernel.libtype)?;
        match problem {
            Problem::Gemm(problem) => gemm::Config::of(kernel)?.fits(problem),
            Problem::Moe(_) => moe::Pair::of(kernel).map(drop),
        }
    }

    fn suits(&self, call: &Spec, kernel: &Kernel) -> bool {
        let (Spec::Gemm(call), Libtype::Cublaslt) = (call, kernel.libtype) else { return true };
        gemm::cublaslt::suits(call)
    }

    fn slow_path(&self, call: &Spec) -> Option<&'static str> {
        let Spec::Moe(call) = call else { return None };
        let is_slow = moe::pack::panels_of(&call.layout).is_ok_and(|panels| !panels.is_fastest());
        is_slow.then_some("the weights' scales vary too much along a row to be folded, so the MMAs are 16-bit")
    }

    fn candidates(&self, target: &Target, problem: &Problem) -> Vec<Candidate> {
        let (Ok(chip), Ok(())) = (Chip::of(target), problem.validate()) else { return Vec::new() };
        let mut candidates = match problem.with_tokens(problem.tokens().max(1)) {
            Problem::Gemm(problem) => gemm::candidates(chip, &problem),
            Problem::Moe(problem) => moe::candidates(chip, &problem),
        };
        candidates.retain(|candidate| chip.libtypes().contains(&candidate.kernel.libtype));
        candidates.sort_by(|a, b| a.predicted_us.total_cmp(&b.predicted_us));
        candidates
    }

    fn warm(&self, target: &Target, problem: &Problem, kernel: &Kernel) -> Result<usize> {
        let (chip, cache) = (Chip::of(target)?, Cache::from_env());
        let all = sources(chip, problem, kernel)?.into_iter().chain(quantize::sources()).chain(harness::sources());
        all.map(|source| source.warm(chip.arch, cache.as_ref()).map(usize::from)).sum()
    }
}
