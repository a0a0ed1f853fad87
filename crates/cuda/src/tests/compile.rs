//! Kernels compile with no spill and no serialised `wgmma`. The kernel cache keeps a second run short.

use std::collections::HashSet;

use rayon::prelude::*;
use tilehone_core::{GemmProblem, Libtype, Problem, WeightLayout};
use tilehone_tables::{Row, Tables};

use super::has_nvrtc;
use super::moe::moe_sources;
use crate::chip::Arch;
use crate::moe::Pair;
use crate::runtime::Source;
use crate::runtime::args::kernel_struct;
use crate::runtime::cache::Cache;
use crate::{gemm, harness, quantize};

pub fn assert_clean(arch: Arch, sources: impl IntoIterator<Item = Source>) {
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
fn the_quantisers_and_the_tuners_kernels_compile_cleanly() {
    assert_clean(Arch::HOPPER, quantize::sources().chain(harness::sources()));
}

#[test]
fn the_fallback_compiles_cleanly_for_sm_80() {
    let gemms = gemm::REGISTRY.configs.iter().filter(|config| config.entry().libtype == Libtype::Mma);
    let gemms = gemms.flat_map(|config| gemm_sources(config, WeightLayout::Plain));
    assert_clean(Arch(80), gemms.chain(harness::sources()));
}

#[test]
#[ignore = "compiles about a thousand kernels"]
fn every_kernel_in_the_registry_compiles_cleanly_in_every_form() {
    let layouts = [WeightLayout::Plain, WeightLayout::Preshuffled];
    let gemms = gemm::REGISTRY.configs.iter().flat_map(|config| layouts.map(|layout| gemm_sources(config, layout)));
    assert_clean(Arch::HOPPER, gemms.flatten());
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
