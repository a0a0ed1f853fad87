//! Calls so large that a GPU sums each slice of the columns while it multiplies the next.

use tilehone_core::*;

use crate::ordering::{chain, repeat_on_two_streams};
use crate::support::moe::{A8W4, FP8, INT4, Moe, problem};
use crate::support::on_cpu;
use crate::support::run::check_all;

/// The CUDA crate's tests hold these sizes to that path on both cards. A CPU has no such path, and takes few tokens.
fn problems() -> [MoeProblem; 3] {
    let sizes = [(INT4, 8001, [7000, 256, 6, 8]), (FP8, 8000, [7168, 1024, 4, 12]), (A8W4, 30_000, [4360, 512, 5, 3])];
    sizes.map(|(scheme, token, sizes)| problem(scheme, if on_cpu() { 3 } else { token }, sizes))
}

fn routed(problem: MoeProblem) -> Moe {
    Moe::random(problem).routed("in turn", move |token, column| ((token + column) % problem.expert) as i32)
}

#[test]
fn every_slice_is_summed_whichever_step_weighs_it() {
    let [int4, fp8, mxfp4] = problems();
    let others = [MoeProblem { dtype: Dtype::F16, ..fp8 }, MoeProblem { doweight_stage1: true, ..mxfp4 }];
    check_all([int4, fp8, mxfp4].into_iter().chain(others).map(routed), 1);
}

#[test]
fn empty_slots_add_nothing_whatever_their_weights() {
    let [problem, ..] = problems();
    let mut sparse =
        routed(problem).routed("NaN weights", |token, column| if column == 1 { token as i32 % 7 } else { -1 });
    let weights = (0..problem.token * problem.topk).map(|slot| if slot % problem.topk == 1 { 0.5 } else { f32::NAN });
    sparse.topk_weight.write(0, &Vec::from_iter(weights));
    check_all([sparse, routed(problem).routed("none routed", |_, _| -1)], 1);
}

#[test]
fn calls_repeat_and_wait_for_their_input() {
    let cases = || vec![routed(problems()[0]).capped(Some(2.0))];
    repeat_on_two_streams(cases(), 1);
    chain(cases(), 1);
}
