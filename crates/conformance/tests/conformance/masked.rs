//! Masked calls. Rows past a count hold NaN, as do their scales, and must stay unwritten in the result.

use tilehone_core::*;

use crate::operands::misnamed;
use crate::ordering::{repeat_on_two_streams, replay};
use crate::support::moe::{A8W4, FP8, Form, INT4, Moe};
use crate::support::report::Report;
use crate::support::run::{check_all, plan};
use crate::support::{for_each_format, on_cpu};

for_each_format! {
    [fp8: Fp8, mxfp4: Mxfp4, mxfp8: Mxfp8, int4: Int4, nvfp4: Nvfp4, fp8_channel: Fp8Channel, bf16: Unquantized]
    [rows_within_the_counts_are_right_and_no_others_are_written]
}

const WIDTHS: [usize; 2] = [256, 128];
const COUNTS: [i32; 6] = [3, 0, 40, 1, 17, 8];

/// A call on biased experts that expects `token` rows in all.
fn case(form: Form, token: usize, [model_dim, inter_dim]: [usize; 2], capacity: usize, counts: &[i32]) -> Moe {
    let problem = form.problem(token, [model_dim, inter_dim, counts.len(), 1]);
    Moe::masked(&form.checkpoint(&problem, 1.0).biased([true; 2]).pack(), problem, capacity, counts)
}

fn rows_within_the_counts_are_right_and_no_others_are_written(format: WeightFormat) {
    let cases = Form::of(format).flat_map(|form| {
        [
            case(form, 66, [768, 128], 40, &COUNTS),
            case(form, 66, [328, 200], 41, &COUNTS),
            case(form, 66, WIDTHS, 40, &COUNTS).with_fp8_tokens([2, 1, 80]),
            // DeepEP keeps each expert's scales by columns.
            case(form, 66, [328, 200], 44, &COUNTS).with_fp8_tokens([1, 44, 3 * 44]),
        ]
    });
    check_all(cases, 1);
}

#[test]
fn counts_are_clamped_to_the_capacity() {
    let counts =
        [[0; 6], [-1, i32::MIN, 5, -40, 0, 2], [41, i32::MAX, 0, 40, 65_536 + 3, 39], [40; 6], [0, 0, 0, 0, 0, 1]];
    let cases =
        [FP8, INT4].into_iter().flat_map(|scheme| counts.map(|counts| case(scheme.into(), 66, WIDTHS, 40, &counts)));
    check_all(cases, 2);
}

#[test]
fn a_capacity_may_be_zero_or_one() {
    check_all([0, 1].map(|capacity| case(FP8.into(), 66, WIDTHS, capacity, &COUNTS)), 1);
}

#[test]
fn the_expected_count_only_chooses_the_kernel() {
    let (many, few) = ([300, 0, 257, 129, 64, 300], [0, 1, 0, 0, 2, 0]);
    let cases = [FP8, A8W4, INT4].into_iter().flat_map(|scheme| {
        [(0, many), (1, many), (1800, few), (1800, many), (1 << 20, few)]
            .map(|(token, counts)| case(scheme.into(), token, [512, 128], 300, &counts))
    });
    check_all(cases, 1);
}

#[test]
fn options_apply_to_masked_calls_too() {
    let with = |change: fn(&mut MoeSpec)| {
        let mut case = case(FP8.into(), 66, WIDTHS, 40, &COUNTS).with_fp8_tokens([1, 40, 80]);
        change(&mut case.spec);
        case
    };
    let cases = [
        with(|spec| spec.ue8m0 = true),
        with(|spec| spec.swiglu_limit = Some(1.0)),
        with(|spec| spec.problem.activation = Activation::Swiglu),
        with(|spec| spec.problem.dtype = Dtype::F16),
    ];
    check_all(cases, 1);
}

#[test]
fn many_experts_and_large_capacities_are_right() {
    let many: Vec<_> = (0..300).map(|expert| expert * 7 % 11 - 2).collect();
    // This is DeepEP's layout for 32 local experts, with a GPU's share of rows where there is one.
    let (widths, capacity) = if on_cpu() { ([512, 128], 128) } else { ([6144, 2048], 1024) };
    let uneven: Vec<_> = (0..32).map(|expert| if expert == 30 { 1000 } else { expert * 13 % 65 }).collect();
    let deep_ep = case(FP8.into(), 1024, widths, capacity, &uneven);
    let strides = [1, capacity, widths[0] / BLOCK * capacity];
    check_all([case(FP8.into(), 900, [128, 32], 8, &many), deep_ep.with_fp8_tokens(strides)], 1);
}

#[test]
fn a_graph_serves_any_counts_and_threads_repeat_the_bits() {
    let cases = || {
        let quantized = case(FP8.into(), 66, WIDTHS, 40, &COUNTS).with_fp8_tokens([1, 40, 80]);
        vec![quantized, case(INT4.into(), 66, WIDTHS, 40, &COUNTS)]
    };
    replay(cases(), 1);
    repeat_on_two_streams(cases(), 1);
}

#[test]
fn too_few_counts_are_named() {
    let (report, cases) = (Report::default(), [case(FP8.into(), 66, WIDTHS, 40, &COUNTS)]);
    for kernel in plan(&report, &cases, 1).remove(0) {
        let mut outputs = kernel.outputs(&cases[0]);
        let mut args = cases[0].args(outputs.out.mem_mut(), outputs.workspace.mem_mut());
        args.topk_ids = args.topk_ids.slice(0..20);
        report
            .check(&kernel, misnamed(&kernel.plan.run(Stream::DEFAULT, Args::Moe(args, None, Stages::Both)), "counts"));
    }
}
