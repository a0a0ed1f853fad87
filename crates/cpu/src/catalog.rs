//! The registry, and the choice of candidates.

use std::sync::LazyLock;

use tilehone_core::{
    ActivationFormat, Candidate, Catalog, Dtype, Entry, Error, Kernel, Libtype, MoeProblem, Problem, Result, Role,
    Target, WeightFormat,
};

use crate::config::{Config, Unit};
use crate::cost;
use crate::engine::engines;

/// Candidates kept of the fastest unit, and of each other one.
const KEPT: [usize; 2] = [6, 2];

static CONFIGS: LazyLock<Vec<Config>> = LazyLock::new(|| Config::all().collect());
static ENTRIES: LazyLock<Vec<Entry>> = LazyLock::new(|| CONFIGS.iter().map(Config::entry).collect());

pub struct CpuCatalog;

/// The configuration of a GEMM kernel.
pub fn gemm_config(kernel: &Kernel) -> Result<Config> {
    if kernel.name2.is_some() {
        return Err(Error::Unsupported(format!("`{kernel}` names two kernels, but a GEMM takes one")));
    }
    parse(kernel.libtype, &kernel.name, Role::Gemm)
}

/// The configurations of a MoE's stages.
pub fn moe_configs(kernel: &Kernel) -> Result<[Config; 2]> {
    let Some(name2) = &kernel.name2 else {
        return Err(Error::Unsupported(format!("`{kernel}` names one kernel, but a MoE takes two")));
    };
    let stages =
        [parse(kernel.libtype, &kernel.name, Role::MoeStage1)?, parse(kernel.libtype, name2, Role::MoeStage2)?];
    if !agree(&stages[0], &stages[1]) {
        return Err(Error::Unsupported(format!("the stages of `{kernel}` must agree on block_m and the operand type")));
    }
    Ok(stages)
}

/// Whether the problem's operands are exact in bf16.
pub fn exact_in_bf16(problem: &MoeProblem) -> bool {
    let tokens_fit = problem.activations != ActivationFormat::Unquantized || problem.dtype == Dtype::Bf16;
    tokens_fit && problem.weights != WeightFormat::Int4
}

fn agree(first: &Config, second: &Config) -> bool {
    (first.unit, first.block_m) == (second.unit, second.block_m)
}

fn parse(libtype: Libtype, name: &str, role: Role) -> Result<Config> {
    let config = ENTRIES.iter().position(|entry| entry.name == name).map(|index| CONFIGS[index]);
    match config {
        Some(config) if (config.unit.libtype(), config.role) == (libtype, role) => Ok(config),
        Some(_) => Err(Error::Unsupported(format!("`{name}` is not a {role:?} kernel of {libtype}"))),
        None => Err(Error::Unsupported(format!("`{name}` is not a CPU kernel; `tilehone kernels` lists them"))),
    }
}

/// Every kernel of `unit` for `problem`, as its estimate and its stages, best first.
fn ranked(unit: Unit, problem: &Problem, threads: usize) -> Vec<(f64, &'static Config, Option<&'static Config>)> {
    let of = |role| CONFIGS.iter().filter(move |config| (config.unit, config.role) == (unit, role));
    let mut ranked: Vec<_> = match problem {
        Problem::Gemm(gemm) => {
            of(Role::Gemm).map(|config| (cost::gemm_us(gemm, config, threads), config, None)).collect()
        }
        Problem::Moe(moe) => of(Role::MoeStage1)
            .flat_map(|first| {
                of(Role::MoeStage2).filter(|second| agree(first, second)).map(move |second| (first, second))
            })
            .map(|(first, second)| (cost::moe_us(moe, [first, second], threads), first, Some(second)))
            .collect(),
    };
    ranked.sort_by(|left, right| left.0.total_cmp(&right.0));
    // An equal estimate means that the tiles differ only in room that this problem does not use.
    ranked.dedup_by(|later, earlier| later.0 == earlier.0);
    ranked
}

impl Catalog for CpuCatalog {
    fn libtypes(&self, target: &Target) -> Vec<Libtype> {
        match target.architecture() {
            "x86" if target.gfx == "x86_avx2" => vec![Libtype::Avx2, Libtype::Portable],
            "x86" | "aarch64" | "cpu" => vec![Libtype::Portable],
            _ => Vec::new(),
        }
    }

    fn entries(&self) -> &[Entry] {
        &ENTRIES
    }

    fn entry(&self, name: &str) -> Option<Entry> {
        ENTRIES.iter().find(|entry| entry.name == name).cloned()
    }

    fn fits(&self, target: &Target, problem: &Problem, kernel: &Kernel) -> Result<()> {
        problem.validate()?;
        if !self.libtypes(target).contains(&kernel.libtype) {
            return Err(Error::Unsupported(format!("{} kernels do not run on {}", kernel.libtype, target.gfx)));
        }
        match problem {
            Problem::Gemm(_) => gemm_config(kernel).map(drop),
            Problem::Moe(_) => moe_configs(kernel).map(drop),
        }
    }

    fn candidates(&self, target: &Target, problem: &Problem) -> Vec<Candidate> {
        let libtypes = if problem.validate().is_ok() { self.libtypes(target) } else { Vec::new() };
        let pairs = engines().avx512_bf16.is_some() && !matches!(problem, Problem::Moe(moe) if !exact_in_bf16(moe));
        let units = [Unit::Avx512Bf16, Unit::Avx2, Unit::Portable].into_iter().skip(usize::from(!pairs));
        let mut candidates = Vec::new();
        for (rank, unit) in units.filter(|unit| libtypes.contains(&unit.libtype())).enumerate() {
            let kept = ranked(unit, problem, target.cu_num.max(1)).into_iter().take(KEPT[rank.min(1)]);
            candidates.extend(kept.map(|(predicted_us, first, second)| Candidate {
                kernel: Kernel {
                    libtype: unit.libtype(),
                    name: first.to_string(),
                    name2: second.map(Config::to_string),
                },
                predicted_us,
            }));
        }
        candidates.sort_by(|left, right| left.predicted_us.total_cmp(&right.predicted_us));
        candidates
    }

    fn warm(&self, target: &Target, problem: &Problem, kernel: &Kernel) -> Result<usize> {
        self.fits(target, problem, kernel).map(|()| 0)
    }
}
