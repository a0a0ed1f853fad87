//! Kernels compile with no spill and no serialised `wgmma`. The kernel cache keeps a second run short.

use std::collections::HashSet;

use rayon::prelude::*;
use tilehone_core::{Activation, Dtype, GemmProblem, Libtype, MoeProblem, Problem, WeightFormat, WeightLayout};
use tilehone_tables::{Row, Tables};

use super::{has_nvrtc, schemes};
use crate::chip::Arch;
use crate::moe::{Config, Pair, scheme::Panels};
use crate::runtime::Source;
use crate::runtime::cache::Cache;
use crate::{gemm, lab, moe, quantize};

fn assert_clean(arch: Arch, sources: impl IntoIterator<Item = Source>) {
    if !has_nvrtc() {
        return;
    }
    let (mut seen, cache) = (HashSet::new(), Cache::from_env());
    let sources: Vec<_> = sources.into_iter().filter(|source| seen.insert(source.id())).collect();
    let complain = |source: &Source| match source.binary(arch, cache.as_ref()) {
        Ok(binary) => binary.complaints().first().map(|complaint| format!("{:?}\n  {complaint}", source.id())),
        Err(error) => Some(error.to_string()),
    };
    let complaints: Vec<_> = sources.par_iter().filter_map(complain).collect();
    assert!(!sources.is_empty() && complaints.is_empty(), "of {} kernels:\n{}", sources.len(), complaints.join("\n"));
}

fn gemm_sources(config: &gemm::Config, layout: WeightLayout) -> Vec<Source> {
    config.sources(&GemmProblem { m: 1, n: 7168, k: 7168, layout }).unwrap_or_default()
}

fn pairs() -> impl Iterator<Item = Pair> {
    let firsts = moe::REGISTRY.configs.iter().filter(|config| config.stage == 1);
    firsts.map(|&first| Pair([first, Config { stage: 2, ..first }]))
}

/// The options that are compiled in, all switched from the usual.
fn with_options(problem: MoeProblem) -> MoeProblem {
    MoeProblem { activation: Activation::Gelu, dtype: Dtype::F16, doweight_stage1: true, ..problem }
}

#[test]
fn the_kernels_of_every_shipped_row_compile_cleanly() {
    let tables = Tables::built_in();
    let rows: Vec<_> = tables.rows().filter(|row| row.target.architecture() == "sm90").collect();
    let of_row = |row: &&Row| match row.problem {
        Problem::Gemm(gemm) => gemm_sources(&gemm::Config::of(&row.kernel).unwrap(), gemm.layout)[..1].to_vec(),
        Problem::Moe(moe) => Pair::of(&row.kernel).unwrap().sources(&moe, moe.weights != WeightFormat::Fp8),
    };
    assert!(!rows.is_empty());
    assert_clean(Arch::HOPPER, rows.iter().flat_map(of_row));
}

#[test]
fn the_quantisers_the_packers_and_the_tuners_kernels_compile_cleanly() {
    let formats = [WeightFormat::Fp8, WeightFormat::Mxfp4, WeightFormat::Mxfp8];
    let packers = formats.into_iter().flat_map(Panels::all).map(moe::pack::source);
    assert_clean(Arch::HOPPER, quantize::sources().chain(lab::sources()).chain(packers));
}

#[test]
fn the_fallback_compiles_cleanly_for_sm_80() {
    let gemms = gemm::REGISTRY.configs.iter().filter(|config| config.entry().libtype == Libtype::Mma);
    let gemms = gemms.flat_map(|config| gemm_sources(config, WeightLayout::Plain));
    let smallest = pairs().find(|pair| pair.0[0].libtype == Libtype::Mma).unwrap();
    let moes =
        schemes().into_iter().flat_map(|problem| smallest.sources(&problem, problem.weights != WeightFormat::Fp8));
    assert_clean(Arch(80), gemms.chain(moes).chain(lab::sources()));
}

#[test]
#[ignore = "compiles about a thousand kernels"]
fn every_kernel_in_the_registry_compiles_cleanly_in_every_form() {
    let layouts = [WeightLayout::Plain, WeightLayout::Preshuffled];
    let gemms = gemm::REGISTRY.configs.iter().flat_map(|config| layouts.map(|layout| gemm_sources(config, layout)));
    let problems = schemes().into_iter().flat_map(|problem| [problem, with_options(problem)]);
    let moes = problems.flat_map(|problem| pairs().map(move |pair| pair.all_sources(&problem)));
    assert_clean(Arch::HOPPER, gemms.chain(moes).flatten());
}
