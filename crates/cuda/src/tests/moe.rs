//! The MoE's kernels compile cleanly, and its rings, workspaces and packed weights have the sizes that they should.

use proptest::prelude::*;
use proptest::sample::select;
use tilehone_core::{
    Activation, ActivationFormat, Dtype, ExpertLayout, ExpertShape, Holds, Libtype, MoeProblem, Router, Score, Target,
    Variant, WeightFormat,
};

use super::compile::assert_clean;
use super::planners::moe_problem;
use super::{chip, schemes};
use crate::chip::{Arch, Chip, SHARED_LIMIT};
use crate::formats::Panels;
use crate::moe::workspace::Workspace;
use crate::moe::{self as fused, Options, Pair, Rounding, cluster, pack};
use crate::route;
use crate::runtime::Source;

pub fn moe_sources(pair: Pair, problem: MoeProblem) -> Vec<Source> {
    pair.sources(&problem, Panels::fastest(problem.weights), Options::default()).iter().cloned().collect()
}

/// The options that are compiled in, all switched from the usual.
fn with_options(problem: MoeProblem) -> MoeProblem {
    MoeProblem { activation: Activation::Gelu, dtype: Dtype::F16, doweight_stage1: true, ..problem }
}

/// Every scheme, in every form that packing can choose.
fn forms() -> impl Iterator<Item = (MoeProblem, Panels)> {
    schemes().into_iter().flat_map(|problem| Panels::all(problem.weights).map(move |panels| (problem, panels)))
}

fn chains() -> impl Iterator<Item = Pair> {
    Pair::all().filter(|pair| pair.gate_up.cluster == 1)
}

fn pair(libtype: Libtype, tokens: usize) -> Pair {
    Pair::all().find(|pair| (pair.gate_up.libtype, pair.gate_up.tokens) == (libtype, tokens)).unwrap()
}

#[test]
fn the_packers_compile_cleanly() {
    assert_clean(Arch::HOPPER, WeightFormat::of_experts().flat_map(Panels::all).map(pack::source));
}

#[test]
fn every_scheme_compiles_cleanly_for_the_smallest_and_the_largest_tiles() {
    let of_scheme = |problem| [8, 128].map(|tokens| moe_sources(pair(Libtype::Wgmma, tokens), problem));
    assert_clean(Arch::HOPPER, schemes().into_iter().flat_map(of_scheme).flatten());
}

#[test]
fn the_kernels_that_take_weights_in_two_terms_compile_cleanly() {
    let in_two = |&(problem, panels): &(MoeProblem, Panels)| {
        pair(Libtype::Wgmma, 8).gate_up.scheme(&problem, panels).weight_terms() == 2
    };
    let (problem, panels) = forms().find(in_two).unwrap();
    assert_clean(Arch::HOPPER, chains().map(|pair| pair.sources(&problem, panels, Options::default()).gate_up));
}

#[test]
fn the_kernels_that_weigh_fp16_results_or_round_as_engines_do_compile_cleanly() {
    let of_problem = |pair: Pair, problem: MoeProblem| {
        let panels = Panels::fastest(problem.weights);
        let options = Rounding::all(&problem)[1..].iter().map(|&rounding| Options { rounding, ..Options::default() });
        let rounding = Vec::from_iter(options.map(|options| pair.sources(&problem, panels, options)));
        let in_fp16 = Panels { variant: Variant::for_tokens(problem.weights, Dtype::F16), ..panels };
        let weighing = pair.sources(&MoeProblem { dtype: Dtype::F16, ..problem }, in_fp16, Options::default());
        rounding.into_iter().flat_map(|sources| [sources.prepare, sources.gate_up]).chain([weighing.down])
    };
    let of_scheme = |problem| chains().flat_map(move |pair| of_problem(pair, problem));
    assert_clean(Arch::HOPPER, schemes().into_iter().flat_map(of_scheme));
}

#[test]
fn the_kernels_for_masked_and_quantised_tokens_compile_cleanly() {
    let of_scheme = |problem: MoeProblem| {
        let options = Options { fp8_input: true, masked: true, rounding: Rounding::Plain };
        let sources = pair(Libtype::Wgmma, 16).sources(&problem, Panels::fastest(problem.weights), options);
        let tall = pair(Libtype::Wgmma, 128).sources(&problem, Panels::fastest(problem.weights), options);
        [sources.prepare, sources.down, tall.down].into_iter().chain(sources.combine)
    };
    assert_clean(Arch::HOPPER, schemes().into_iter().flat_map(of_scheme));
}

/// The routers of Qwen3, Kimi K2.5, DeepSeek-V3 and V4, and the largest and a ragged one.
fn routers() -> [Router; 6] {
    let sigmoid = |experts, topk| Router { score: Score::Sigmoid, biased: true, ..Router::new(experts, topk) };
    [
        Router { dtype: Dtype::Bf16, ..Router::new(128, 8) },
        sigmoid(384, 8),
        Router { groups: 8, topk_groups: 4, ..sigmoid(256, 8) },
        Router { score: Score::SqrtSoftplus, ..sigmoid(384, 6) },
        sigmoid(1024, 32),
        Router { groups: 5, topk_groups: 2, dtype: Dtype::F16, renormalize: false, ..Router::new(70, 3) },
    ]
}

#[test]
fn the_kernels_for_few_tokens_compile_cleanly() {
    let alone = forms().map(|(problem, panels)| cluster::sources(&problem, panels, Rounding::Plain, None));
    let routed = routers().into_iter().zip(schemes()).map(|(router, problem)| {
        cluster::sources(&problem, Panels::fastest(problem.weights), Rounding::Sglang, Some(&router))
    });
    assert_clean(Arch::HOPPER, alone.chain(routed).flatten());
}

#[test]
fn routing_compiles_cleanly() {
    [Arch::HOPPER, Arch(80)].into_iter().for_each(|arch| assert_clean(arch, routers().iter().map(route::source)));
}

#[test]
fn the_fallback_compiles_cleanly_for_sm_80() {
    assert_clean(Arch(80), schemes().into_iter().flat_map(|problem| moe_sources(pair(Libtype::Mma, 16), problem)));
}

#[test]
#[ignore = "compiles about a thousand kernels"]
fn every_kernel_in_the_registry_compiles_cleanly_in_every_form() {
    let problems = schemes().into_iter().flat_map(|problem| {
        let gated =
            [Activation::Situv2, Activation::GeluTanh].map(|activation| MoeProblem { activation, topk: 1, ..problem });
        [problem, with_options(problem), MoeProblem { dtype: Dtype::F16, ..problem }].into_iter().chain(gated)
    });
    assert_clean(
        Arch::HOPPER,
        problems.flat_map(|problem| Pair::all().flat_map(move |pair| pair.all_sources(&problem))),
    );
}

#[test]
fn every_ring_fits_shared_memory() {
    for (config, (problem, panels)) in
        fused::REGISTRY.configs.iter().flat_map(|config| forms().map(move |form| (config, form)))
    {
        let scheme = config.scheme(&problem, panels);
        assert!(config.stages(scheme) >= 3, "{config:?} {scheme:?}");
        assert!(config.geometry(chip(), &problem, scheme).shared_bytes * config.ctas_per_sm(scheme) <= SHARED_LIMIT);
    }
}

#[test]
fn only_bf16_tokens_in_small_tiles_of_weights_that_become_e4m3_go_in_two_terms() {
    let terms = |problem: &MoeProblem, panels| {
        chains().map(|pair| pair.gate_up.scheme(problem, panels).terms()).collect::<Vec<_>>()
    };
    for (problem, panels) in forms() {
        let in_e4m3 = panels.is_folded() || problem.weights == WeightFormat::Fp8Channel;
        let in_two = problem.activations == ActivationFormat::Unquantized && in_e4m3;
        assert_eq!(terms(&problem, panels), if in_two { [2, 2, 2, 1, 1, 1, 1] } else { [1; 7] });
        assert_eq!(terms(&MoeProblem { dtype: Dtype::F16, ..problem }, panels), [1; 7]);
    }
}

#[test]
fn slices_are_summed_early_only_where_the_sum_is_large_beside_a_gemm_that_leaves_it_bandwidth() {
    let of = |weights| schemes().into_iter().find(|problem| problem.weights == weights).unwrap();
    let [int4, fp8, mxfp4] = [WeightFormat::Int4, WeightFormat::Fp8, WeightFormat::Mxfp4].map(of);
    for (problem, [token, model_dim, inter_dim, topk], is_early) in [
        // The conformance suite relies on these three.
        (int4, [8001, 7000, 256, 8], true),
        (fp8, [8000, 7168, 1024, 12], true),
        (mxfp4, [30_000, 4360, 512, 3], true),
        (int4, [8192, 7168, 256, 8], true),
        (int4, [2048, 7168, 256, 8], false),
        (fp8, [8192, 6144, 256, 8], false),
        (fp8, [32768, 2048, 768, 8], false),
        (fp8, [8192, 4096, 14336, 2], false),
        (fp8, [32768, 7168, 1024, 13], false),
    ] {
        let (problem, down) =
            (MoeProblem { token, model_dim, inter_dim, topk, ..problem }, pair(Libtype::Wgmma, 128).down);
        for gfx in ["sm90_h100", "sm90_h200"] {
            let chip = Chip::of(&Target { gfx: gfx.into(), cu_num: 132 }).unwrap();
            let ratio =
                fused::early_sum_ratio(chip, &problem, &down, down.scheme(&problem, Panels::fastest(problem.weights)));
            assert_eq!(ratio.is_some(), is_early, "{gfx}: {problem:?}");
        }
    }
}

#[test]
fn the_kernels_that_share_an_sm_compile_cleanly() {
    let of_form = |(problem, panels): (MoeProblem, Panels)| {
        let problem = MoeProblem { dtype: panels.variant.half, ..problem };
        let sharing = chains().filter(move |pair| pair.down.ctas_per_sm(pair.down.scheme(&problem, panels)) == 2);
        sharing.map(move |pair| pair.sources(&problem, panels, Options::default()).down)
    };
    assert_clean(Arch::HOPPER, forms().filter(|(_, panels)| panels.variant.group == 32).flat_map(of_form));
}

#[test]
fn the_kernels_that_sum_early_compile_cleanly_for_the_most_slots() {
    let of_scheme = |problem| moe_sources(pair(Libtype::Wgmma, 128), MoeProblem { topk: 12, ..problem });
    assert_clean(Arch::HOPPER, schemes().into_iter().flat_map(of_scheme));
}

#[test]
fn the_released_layouts_of_packed_experts_are_still_taken() {
    for (format, folded, bytes) in [
        (WeightFormat::Fp8, false, 114103808),
        (WeightFormat::Mxfp8, true, 114554880),
        (WeightFormat::Mxfp8, false, 118103040),
        (WeightFormat::Mxfp4, true, 59558400),
        (WeightFormat::Mxfp4, false, 61332480),
    ] {
        let shape = ExpertShape { expert: 33, model_dim: 2880, inter_dim: 360, format, variant: Variant::USUAL };
        let layout = ExpertLayout { shape, bias1: true, bias2: true, folded, bytes };
        assert_eq!(pack::panels_of(&layout).map(Panels::is_folded), Ok(folded), "{layout:?}");
    }
}

#[test]
fn packed_experts_take_at_most_a_twentieth_more_than_the_checkpoint() {
    for (problem, panels) in forms() {
        let glm = MoeProblem { model_dim: 6144, inter_dim: 512, expert: 257, ..problem };
        let at_tp8 = MoeProblem { inter_dim: 256, ..problem };
        for shape in
            [problem, at_tp8, glm].map(|problem| ExpertShape { variant: panels.variant, ..problem.expert_shape() })
        {
            let tensors = shape.tensors().into_iter().filter(|tensor| tensor.holds != Holds::Bias);
            let stored: usize =
                tensors.map(|tensor| tensor.sizes.iter().product::<usize>() * shape.element_bytes(tensor.holds)).sum();
            let bytes = pack::arrange(
                &ExpertLayout { shape, bias1: false, bias2: false, folded: panels.is_folded(), bytes: 0 },
                panels,
            )
            .1;
            assert!(bytes * 100 <= stored * 105, "{shape:?}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_moe_stays_within_2_gb_at_any_token_count(problem in moe_problem(), config in select(fused::REGISTRY.configs.clone()), sums_early: bool) {
        let scheme = config.scheme(&problem, Panels::fastest(problem.weights));
        let workspace = Workspace::new(chip(), &problem, scheme, &config, sums_early);
        prop_assert!(workspace.bytes < 2_000_000_000, "{workspace:?}");
        prop_assert!((1..=problem.token).contains(&workspace.chunk_tokens));
        // A cluster takes two tiles of weights at a time, so every slice of them must be even.
        let ranks = fused::Config { stage: 2, ..config }.ranks(&problem, scheme);
        prop_assert_eq!([workspace.slice_tiles % ranks, problem.model_dim.div_ceil(256) % ranks], [0, 0]);
        // Each slice's launch has a counter of its own, which the sort clears.
        let last_counter = workspace.tickets(problem.model_dim.div_ceil(256).div_ceil(workspace.slice_tiles));
        prop_assert!(last_counter < workspace.counters + 4 * workspace.counter_count());
        // The results may take the place of the tokens, but never of the intermediate that they are made from.
        let intermediate_end = workspace.intermediate_scales + workspace.chunk_tokens * problem.topk * problem.inter_dim.div_ceil(128) * 4;
        prop_assert!(workspace.results[0].min(workspace.tokens) >= intermediate_end);
        let slice_bytes = workspace.chunk_tokens * problem.topk * workspace.slice_tiles * 512;
        prop_assert!(workspace.results[1] + slice_bytes <= workspace.bytes);
        prop_assert_eq!(workspace.results[0] + slice_bytes <= workspace.results[1], sums_early);
    }
}
