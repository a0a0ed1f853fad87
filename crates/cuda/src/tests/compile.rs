//! Kernels compile with no spill and no serialised `wgmma`. The kernel cache keeps a second run short.

use std::collections::HashSet;

use rayon::prelude::*;
use tilehone_core::{
    Activation, Dtype, GemmProblem, Libtype, MoeProblem, MoeSpec, Problem, WeightFormat, WeightLayout,
};
use tilehone_tables::{Row, Tables};

use super::{has_nvrtc, schemes};
use crate::chip::Arch;
use crate::formats::Panels;
use crate::moe::Pair;
use crate::runtime::Source;
use crate::runtime::args::kernel_struct;
use crate::runtime::cache::Cache;
use crate::{gemm, harness, moe, quantize};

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
    config.sources(&GemmProblem::fp8(1, 7168, 7168, layout)).unwrap_or_default()
}

fn moe_sources(pair: Pair, problem: MoeProblem) -> Vec<Source> {
    pair.sources(&problem, Panels::fastest(problem.weights), false).iter().cloned().collect()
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
        Problem::Moe(moe) => moe_sources(Pair::of(&row.kernel).unwrap(), moe),
    };
    assert!(!rows.is_empty());
    assert_clean(Arch::HOPPER, rows.iter().flat_map(of_row));
}

#[test]
fn the_quantisers_the_packers_and_the_tuners_kernels_compile_cleanly() {
    let formats = WeightFormat::ALL;
    let packers = formats.into_iter().flat_map(Panels::all).map(moe::pack::source);
    assert_clean(Arch::HOPPER, quantize::sources().chain(harness::sources()).chain(packers));
}

#[test]
fn the_kernels_that_weigh_fp16_results_or_take_ue8m0_scales_compile_cleanly() {
    let of_problem = |pair: Pair, problem: MoeProblem| {
        let panels = Panels::fastest(problem.weights);
        let rounding = MoeSpec::allows_ue8m0(&problem).then(|| pair.sources(&problem, panels, true));
        rounding
            .into_iter()
            .flat_map(|sources| [sources.prepare, sources.gate_up])
            .chain([pair.sources(&MoeProblem { dtype: Dtype::F16, ..problem }, panels, false).down])
    };
    let of_scheme = |problem| Pair::all().flat_map(move |pair| of_problem(pair, problem));
    assert_clean(Arch::HOPPER, schemes().into_iter().flat_map(of_scheme));
}

#[test]
fn the_fallback_compiles_cleanly_for_sm_80() {
    let gemms = gemm::REGISTRY.configs.iter().filter(|config| config.entry().libtype == Libtype::Mma);
    let gemms = gemms.flat_map(|config| gemm_sources(config, WeightLayout::Plain));
    let smallest = Pair::all().find(|pair| pair.gate_up.libtype == Libtype::Mma).unwrap();
    let moes = schemes().into_iter().flat_map(|problem| moe_sources(smallest, problem));
    assert_clean(Arch(80), gemms.chain(moes).chain(harness::sources()));
}

#[test]
#[ignore = "compiles about a thousand kernels"]
fn every_kernel_in_the_registry_compiles_cleanly_in_every_form() {
    let layouts = [WeightLayout::Plain, WeightLayout::Preshuffled];
    let gemms = gemm::REGISTRY.configs.iter().flat_map(|config| layouts.map(|layout| gemm_sources(config, layout)));
    let problems = schemes()
        .into_iter()
        .flat_map(|problem| [problem, with_options(problem), MoeProblem { dtype: Dtype::F16, ..problem }]);
    let moes = problems.flat_map(|problem| Pair::all().map(move |pair| pair.all_sources(&problem)));
    assert_clean(Arch::HOPPER, gemms.chain(moes).flatten());
}

#[test]
fn a_kernel_whose_arguments_differ_from_the_hosts_does_not_compile() {
    kernel_struct! {
        struct Args { seed: u64, rows: usize, columns: usize }
    }
    let compiles = |text| Source::new::<Args>("probe", text).binary(Arch::HOPPER, None).is_ok();
    if has_nvrtc() {
        assert!(compiles("#include \"prelude.cuh\"\nstruct Args { u64 seed; u32 rows, columns; };"));
        assert!(!compiles("#include \"prelude.cuh\"\nstruct Args { u64 seed; u32 columns, rows; };"));
        assert!(!compiles("#include \"prelude.cuh\"\nstruct Args { u64 seed; u32 rows; u16 columns; };"));
        assert!(!compiles("#include \"prelude.cuh\"\nstruct Args { u64 seed; u32 rows, columns, more; };"));
    }
}
