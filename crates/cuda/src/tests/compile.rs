//! Kernels compile with no spill and no serialised `wgmma`. The kernel cache keeps a second run short.

use std::collections::HashSet;

use rayon::prelude::*;
use tilehone_core::{GemmProblem, Libtype, Problem, WeightFormat, WeightLayout};
use tilehone_tables::{Row, Tables};

use super::moe::moe_sources;
use super::{gemm_of, has_nvrtc};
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

/// A problem for each kind of weights. Every tile's width divides their N.
fn gemm_forms() -> [GemmProblem; 6] {
    let (sizes, [fp8, channel, half]) =
        ([1, 53760, 7168], [WeightFormat::Fp8, WeightFormat::Fp8Channel, WeightFormat::Unquantized]);
    let shuffled = GemmProblem { layout: WeightLayout::Preshuffled, ..gemm_of(fp8, 1, sizes) };
    [
        gemm_of(fp8, 1, sizes),
        shuffled,
        gemm_of(fp8, 2, sizes),
        gemm_of(channel, 1, sizes),
        gemm_of(half, 1, sizes),
        gemm_of(half, 2, sizes),
    ]
}

fn gemm_sources(config: &gemm::Config) -> Vec<Source> {
    gemm_forms().iter().flat_map(|problem| config.sources(problem).unwrap_or_default()).collect()
}

#[test]
fn the_kernels_of_every_shipped_row_compile_cleanly() {
    let tables = Tables::built_in();
    let rows: Vec<_> = tables.rows().filter(|row| row.target.architecture() == "sm90").collect();
    let of_row = |row: &&Row| match row.problem {
        Problem::Gemm(gemm) => {
            gemm::Config::of(&row.kernel).unwrap().sources(&gemm).unwrap().into_iter().take(1).collect()
        }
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
    let usual = gemms.flat_map(|config| config.sources(&gemm_forms()[0]).unwrap());
    let others = gemm_sources(&gemm::REGISTRY.by_name["mma_gemm_8x32_t8_split8"]);
    assert_clean(Arch(80), usual.chain(others).chain(harness::sources()));
}

#[test]
fn the_hopper_kernels_with_the_most_registers_compile_cleanly_for_each_kind_of_weights() {
    let names = [
        "wgmma_stream_16x128x512_split2_full_pf1_early",
        "wgmma_stream_128x128x256_split1_full_pf1_early",
        "wgmma_tile_128x256_n128_c2x1_s4_u4_a1_o1_snake",
    ];
    let of_name = |name| gemm_forms().map(|problem| gemm::REGISTRY.by_name[name].sources(&problem).ok());
    assert_clean(Arch::HOPPER, names.into_iter().flat_map(of_name).flatten().map(|mut sources| sources.remove(0)));
}

#[test]
#[ignore = "compiles about a thousand kernels"]
fn every_kernel_in_the_registry_compiles_cleanly_in_every_form() {
    assert_clean(Arch::HOPPER, gemm::REGISTRY.configs.iter().flat_map(gemm_sources));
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
