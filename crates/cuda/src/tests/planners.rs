//! The arithmetic that sizes launches and workspaces, over seeded random problems.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::sample::select;
use tilehone_core::{
    Dtype, GemmInput, GemmProblem, GemmSpec, Kernel, Libtype, MoeProblem, Problem, Spec, Target, WeightFormat,
    WeightLayout, kernel_id,
};
use tilehone_tables::Tables;

use super::{chip, gemm_of, h100, schemes};
use crate::catalog;
use crate::chip::SHARED_LIMIT;
use crate::gemm::{self, Staging, stream, tile_shapes};

/// Sizes from 1 to 2^bits, as likely to be small as large.
pub fn size(bits: u32) -> impl Strategy<Value = usize> {
    (0..=bits).prop_flat_map(|bits| 1..=1usize << bits)
}

fn gemm_problem() -> impl Strategy<Value = GemmProblem> {
    (size(20), size(18), size(16), size(6), 0..6).prop_map(|(m, n, k, batch, kind)| match kind {
        0 => GemmProblem::fp8(m, n, k, WeightLayout::Plain),
        1 => GemmProblem::fp8(m, n.next_multiple_of(16), k.next_multiple_of(128), WeightLayout::Preshuffled),
        2 => gemm_of(WeightFormat::Fp8, batch, [m, n.next_multiple_of(128), k.next_multiple_of(128)]),
        3 => gemm_of(WeightFormat::Fp8Channel, 1, [m, n, k]),
        4 => gemm_of(WeightFormat::Unquantized, batch, [m, n, k.next_multiple_of(8)]),
        _ => gemm_of(WeightFormat::Unquantized, 1, [m, n, k]),
    })
}

pub fn moe_problem() -> impl Strategy<Value = MoeProblem> {
    (select(schemes()), size(22), size(14), size(14), size(10), size(5)).prop_map(|(of, token, h, i, expert, topk)| {
        MoeProblem { token, model_dim: 8 * h, inter_dim: 8 * i, expert, topk, ..of }
    })
}

#[test]
fn every_name_is_unique_and_parses_back() {
    let entries = catalog().entries();
    let names: std::collections::HashSet<_> = entries.iter().map(|entry| &entry.name).collect();
    assert_eq!(names.len(), entries.len());
    assert!(entries.is_sorted_by(|one, next| kernel_id(&one.name) < kernel_id(&next.name)), "two names share an id");
    for entry in entries {
        assert_eq!(catalog().entry(&entry.name).as_ref(), Some(entry));
        assert_eq!(Libtype::of_kernel(&entry.name), Some(entry.libtype));
    }
}

#[test]
fn a_kernel_of_the_wrong_operator_stage_or_card_is_refused() {
    let gemm = Problem::Gemm(GemmProblem::fp8(1, 128, 128, WeightLayout::Plain));
    let moe = Problem::Moe(schemes()[0]);
    let best = |problem| catalog().candidates(&h100(), problem).remove(0).kernel;
    let (of_gemm, of_moe) = (best(&gemm), best(&moe));
    let swapped = Kernel { name: of_moe.name2.clone().unwrap(), name2: Some(of_moe.name.clone()), ..of_moe };
    let a100 = Target { gfx: "sm80_a100".into(), cu_num: 108 };
    for (target, problem, kernel, reason) in [
        (h100(), gemm, &of_moe, "not a GEMM kernel"),
        (h100(), moe, &of_gemm, "not a MoE kernel"),
        (h100(), moe, &swapped, "not a first and a second stage"),
        (a100, gemm, &of_gemm, "do not run on sm_80"),
    ] {
        let error = catalog().fits(&target, &problem, kernel).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn cublaslt_suits_only_calls_that_it_need_not_copy() {
    let problem = |m| GemmProblem::fp8(m, 7168, 7168, WeightLayout::Plain);
    let with = |m, input| GemmSpec { input, ..GemmSpec::tuned(problem(m)) };
    let values = GemmInput::Values(Dtype::Bf16);
    let calls = [
        GemmSpec::tuned(problem(144)),
        with(144, values),
        with(143, values),
        with(144, GemmInput::row_major(&problem(144))),
    ];
    let suited = |name: &str| calls.map(|call| catalog().suits(&Spec::Gemm(call), &name.parse().unwrap()));
    assert_eq!(suited("cublaslt_blockscale"), [true, true, false, false]);
    assert_eq!(suited("mma_gemm_8x32_t8_split8"), [true; 4]);
}

#[test]
fn few_tokens_are_quantised_with_no_workspace() {
    let bytes = |name: &str, m, n, k| {
        let problem = GemmProblem::fp8(m, n, k, WeightLayout::Plain);
        let spec = GemmSpec { input: GemmInput::Values(Dtype::F16), ue8m0: m == 8, ..GemmSpec::tuned(problem) };
        let kernel = format!("wgmma_stream_{name}_full_pf1_early").parse().unwrap();
        Staging::new(chip(), &spec, gemm::Config::of(&kernel).unwrap()).bytes
    };
    assert_eq!([bytes("8x64x512_split1", 8, 65536, 7168), bytes("16x64x512_split2", 16, 4096, 1024)], [0, 0]);
    for (name, m, n, k) in [
        ("8x64x512_split1", 9, 4096, 1024),
        ("16x64x512_split1", 9, 4096, 1152),
        ("16x64x512_split1", 1, 4096, 576),
        ("16x64x512_split2", 1, 8192, 1024),
        ("32x64x512_split1", 1, 4096, 1024),
    ] {
        assert!(bytes(name, m, n, k) >= m * k, "{name} at {m}x{n}x{k}");
    }
}

#[test]
fn the_default_for_few_tokens_loads_through_most_sms() {
    for (m, n, k) in [(1, 7168, 3072), (16, 7168, 3072), (8, 7168, 7168), (15, 4096, 8192), (3, 8192, 7168)] {
        let problem = GemmProblem::fp8(m, n, k, WeightLayout::Plain);
        let kernel = gemm::candidates(chip(), &problem).remove(0).kernel;
        let gemm::Config::Stream(config) = gemm::Config::of(&kernel).unwrap() else { panic!("{kernel} is a tile") };
        let ctas: usize = config.layout(chip(), &problem, None).1.grid.iter().product();
        assert!(4 * ctas >= 3 * chip().sms, "{kernel} has {ctas} CTAs at {m}x{n}x{k}");
    }
}

#[test]
fn the_default_for_16_bit_weights_streams_few_tokens_and_leaves_many_to_the_library() {
    let default = |sizes| {
        let problem = Problem::Gemm(gemm_of(WeightFormat::Unquantized, 1, sizes));
        catalog().candidates(&h100(), &problem).remove(0).kernel
    };
    for (n, k) in [(2112, 7168), (384, 7168), (5120, 2880), (20480, 7168)] {
        assert_eq!(
            [1, 64, 8192].map(|m| default([m, n, k]).libtype),
            [Libtype::Wgmma, Libtype::Wgmma, Libtype::Cublaslt]
        );
    }
    let router = default([1, 384, 7168]);
    assert!(catalog().entry(&router.name).unwrap().split_k >= 4, "{router}");
}

#[test]
fn only_the_fallback_and_the_library_read_rows_that_tma_cannot() {
    let problem = Problem::Gemm(gemm_of(WeightFormat::Unquantized, 1, [4, 256, 1003]));
    let libtypes: BTreeSet<_> =
        catalog().candidates(&h100(), &problem).iter().map(|offer| offer.kernel.libtype).collect();
    assert_eq!(libtypes, [Libtype::Mma, Libtype::Cublaslt].into());
}

#[test]
fn nearly_every_shipped_gemm_row_has_its_shape_among_the_candidates() {
    let same_shape = |a: &Kernel, b: &Kernel| match (gemm::Config::of(a).unwrap(), gemm::Config::of(b).unwrap()) {
        (gemm::Config::Stream(a), gemm::Config::Stream(b)) => a.shape == b.shape,
        (gemm::Config::Tile(a), gemm::Config::Tile(b)) => a.shape == b.shape,
        (a, b) => a == b,
    };
    let tables = Tables::built_in();
    let rows = tables.rows().filter(|row| row.target.architecture() == "sm90");
    let rows: Vec<_> = rows.filter(|row| matches!(row.problem, Problem::Gemm(_))).collect();
    let tried = rows.iter().filter(|row| {
        catalog().candidates(&row.target, &row.problem).iter().any(|offer| same_shape(&offer.kernel, &row.kernel))
    });
    let tried = tried.count();
    assert!(!rows.is_empty() && 100 * tried >= 95 * rows.len(), "{tried} of {}", rows.len());
}

#[test]
fn every_ring_fits_shared_memory() {
    for shape in tile_shapes::SHAPES {
        assert!(shape.shared_bytes(false) <= SHARED_LIMIT, "{shape:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_streaming_launch_covers_the_problem_within_shared_memory(
        config in select(stream::Config::all().collect::<Vec<_>>()), m in size(18), n in size(20), k_blocks in size(10),
        quantizes in prop::option::of(Just(Dtype::F16)),
    ) {
        let (shape, (layout, geometry)) = (config.shape, config.layout(chip(), &GemmProblem::fp8(m, n, 128 * k_blocks, WeightLayout::Plain), quantizes));
        let clusters = geometry.grid[0] / shape.split;
        prop_assert!(layout.tiles * layout.rows >= n && geometry.grid[1] * shape.tokens >= m);
        prop_assert!(layout.steps * shape.blocks * shape.split >= k_blocks);
        prop_assert!((1..=layout.tiles).contains(&clusters) && geometry.grid[1] <= 65535);
        prop_assert!(shape.split == 1 || clusters == layout.tiles);
        prop_assert!((1..=32).contains(&layout.stages) && geometry.shared_bytes <= SHARED_LIMIT);
        prop_assert_eq!([layout.tokens_at % 1024, layout.scales_at % 8, layout.inbox_at % 16, layout.barriers_at % 8], [0; 4]);
        // The last block's MMAs read 64 rows per warpgroup, however few the tile has.
        let last_block = layout.tokens_at - shape.rows * 128;
        prop_assert!(last_block + shape.math_wgs() * 64 * 128 <= geometry.shared_bytes);
    }

    #[test]
    fn a_gemm_stays_within_64_mb_and_keeps_its_chunks_aligned(problem in gemm_problem(), quantised: bool) {
        let input = if quantised && problem.token_scales() > 0 { GemmInput::row_major(&problem) } else { GemmInput::Values(Dtype::Bf16) };
        let spec = GemmSpec { input, ..GemmSpec::tuned(problem) };
        for config in ["wgmma_stream_8x32x256_split1_full_pf1_early", "cublaslt_blockscale", "cublaslt_rowwise", "cublaslt_plain"].map(|name| gemm::REGISTRY.by_name[name]).into_iter().filter(|c| c.fits(&problem).is_ok()) {
            let staging = Staging::new(chip(), &spec, config);
            prop_assert!(staging.bytes <= 64_000_000, "{staging:?}");
            prop_assert!(staging.chunk_rows >= problem.m || staging.chunk_rows.is_multiple_of(4));
        }
    }

    #[test]
    fn every_problem_has_a_hopper_default_and_a_fallback_that_fit(
        problem in prop_oneof![gemm_problem().prop_map(Problem::Gemm), moe_problem().prop_map(Problem::Moe)],
    ) {
        let candidates = catalog().candidates(&h100(), &problem);
        let suits_tma = !matches!(problem, Problem::Gemm(gemm) if !gemm.padded_k().is_multiple_of(8));
        for libtype in [Libtype::Mma].into_iter().chain(suits_tma.then_some(Libtype::Wgmma)) {
            prop_assert!(candidates.iter().any(|candidate| candidate.kernel.libtype == libtype));
        }
        for candidate in candidates {
            prop_assert!(candidate.predicted_us.is_finite());
            prop_assert_eq!(catalog().fits(&h100(), &problem, &candidate.kernel), Ok(()));
        }
    }
}
