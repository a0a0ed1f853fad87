//! Up to eight tokens, on every kernel for them. On Hopper that includes each size of cluster.

use tilehone_core::*;

use crate::ordering::{chain, repeat_on_two_streams, replay};
use crate::support::kernels::for_few_tokens;
use crate::support::moe::{FP8, Form, INT4, Moe, problem};
use crate::support::run::check_chosen;
use crate::support::{for_each_format, on_cpu};

for_each_format! {
    [fp8: Fp8, mxfp4: Mxfp4, mxfp8: Mxfp8, int4: Int4, nvfp4: Nvfp4, fp8_channel: Fp8Channel, bf16: Unquantized]
    [ragged_sizes_and_biases_are_right]
}

fn ragged_sizes_and_biases_are_right(format: WeightFormat) {
    let cases = Form::of(format).flat_map(|form| {
        [(1, Dtype::Bf16, false), (5, Dtype::F16, true), (8, Dtype::Bf16, true)].map(|(token, dtype, biased)| {
            let problem = MoeProblem { dtype, ..form.problem(token, [1160, 200, 5, 3]) };
            Moe::on(&form.checkpoint(&problem, 1.0).biased([biased; 2]).pack(), problem)
        })
    });
    check_chosen(cases, for_few_tokens);
}

#[test]
fn more_items_than_clusters_and_the_longest_rows_are_right() {
    let experts = if on_cpu() { 9 } else { 70 };
    let sizes = [(FP8, 8, [1024, 640, experts, 9]), (INT4, 7, [7168, 256, experts, 8]), (FP8, 8, [16384, 128, 2, 2])];
    check_chosen(sizes.map(|(scheme, token, sizes)| Moe::random(problem(scheme, token, sizes))), for_few_tokens);
}

#[test]
fn sglangs_roundings_stay_within_the_limit() {
    let case = |token| {
        let mut case = Moe::random(problem(FP8, token, [1024, 256, 8, 2]));
        case.spec.as_sglang = true;
        case
    };
    check_chosen([3, 40, 700].map(case), for_few_tokens);
}

#[test]
fn repeated_stray_and_mapped_experts_are_right() {
    let strays = [0, -1, 40, 3, i32::MAX, i32::MIN, 1024, 3, 65_536 + 2, 39, 7];
    let cases = [(FP8, 8, 32), (INT4, 3, 5)].into_iter().flat_map(|(scheme, token, topk)| {
        let problem = problem(scheme, token, [1024, 256, 40, topk]);
        let layer = Form::from(scheme).checkpoint(&problem, 1.0).biased([true; 2]).pack();
        let map = Vec::from_iter((0..320).map(|id| if id % 8 == 1 { 40 - id / 8 } else { -1 }));
        let case = || Moe::on(&layer, problem);
        let mut unweighted = case().routed("NaN weights", |token, column| if column == 1 { token as i32 } else { -1 });
        unweighted
            .topk_weight
            .write(0, &Vec::from_iter((0..token * topk).map(|slot| if slot % topk == 1 { 0.5 } else { f32::NAN })));
        [
            case(),
            case().routed("all to one", |_, _| 2),
            case().routed("strays", |token, column| strays[(2 * token + column) % strays.len()]),
            case().routed("none routed", |_, _| -1),
            case().filtered(ExpertFilter::Map, &map).routed("a map", |token, column| (token * 41 + column * 5) as i32),
            unweighted,
        ]
    });
    check_chosen(cases, for_few_tokens);
}

#[test]
fn calls_replay_repeat_and_wait_for_their_input() {
    let cases = || {
        let case = |(scheme, token)| Moe::random(problem(scheme, token, [2048, 384, if on_cpu() { 4 } else { 48 }, 4]));
        [(FP8, 8), (INT4, 2)].map(|call| case(call).capped(Some(2.0))).into()
    };
    replay(cases(), 1);
    repeat_on_two_streams(cases(), 1);
    chain(cases(), 1);
}
