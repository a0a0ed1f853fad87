//! The registry and the cost models, which need no GPU.

use std::collections::HashMap;
use std::sync::LazyLock;

use tilehone_core::{Candidate, Catalog, Entry, Error, GemmInput, GemmSpec, Kernel, Libtype, Problem, Result, Target};

use crate::chip::Chip;
use crate::runtime::Source;
use crate::runtime::cache::Cache;
use crate::{gemm, lab, moe, quantize};

/// A family's valid configurations. A name is read by finding it here, so no other spelling parses.
pub struct Registry<C> {
    pub configs: Vec<C>,
    by_name: HashMap<String, C>,
}

impl<C: Copy> Registry<C> {
    pub fn new(configs: Vec<C>, name: impl Fn(&C) -> String) -> Self {
        Self { by_name: configs.iter().map(|config| (name(config), *config)).collect(), configs }
    }

    /// `role` is what the error calls the kind of kernel that was needed.
    pub fn parse(&self, name: &str, role: &str) -> Result<C> {
        let unknown = || Error::Unsupported(format!("`{name}` is not a {role} kernel; `tilehone kernels` lists them"));
        self.by_name.get(name).copied().ok_or_else(unknown)
    }
}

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
            // Tables store an entry's position as its `kernelId`, so GEMMs that came after the MoE's follow them.
            let mut entries: Vec<_> = gemm::REGISTRY.configs.iter().map(gemm::Config::entry).collect();
            let at = entries.len() - gemm::tile::Config::later().count();
            entries.splice(at..at, moe::REGISTRY.configs.iter().map(moe::Config::entry));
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

    fn suits(&self, call: &GemmSpec, kernel: &Kernel) -> bool {
        let m = call.problem.m;
        let in_columns =
            matches!(call.input, GemmInput::Values(_)) || call.input == GemmInput::column_major(&call.problem);
        kernel.libtype != Libtype::Cublaslt || (m.is_multiple_of(4) && in_columns)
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
        let all = sources(chip, problem, kernel)?.into_iter().chain(quantize::sources()).chain(lab::sources());
        all.map(|source| source.warm(chip.arch, cache.as_ref()).map(usize::from)).sum()
    }
}
