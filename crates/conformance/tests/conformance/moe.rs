//! The fused MoE's routing and sizes, on random data and within the limits of its scheme.

use tilehone_core::*;

use crate::support::experts::Checkpoint;
use crate::support::kernels::spread;
use crate::support::moe::*;
use crate::support::report::{Expected, Limit, Report};
use crate::support::run::{Case, check_all, check_chosen, plan};
use crate::support::{device, on_cpu};

#[test]
fn large_pre_activations_are_capped() {
    let cases = [A4W4, A8W4, A16W4].map(|scheme| {
        let problem = problem(scheme, 33, [256, 128, 5, 3]);
        Moe::on(&Checkpoint::random(problem.expert_shape(), 50.0).pack(), problem).capped(Some(10.0))
    });
    check_all(cases, 1);
}

#[test]
fn models_widths_need_not_be_whole_blocks() {
    let problems = [
        problem(FP8, 5, [3072, 192, 256, 8]),
        problem(A8W4, 5, [2880, 2880, 3, 2]),
        problem(A16W4, 70, [2880, 360, 3, 2]),
    ];
    check_all(problems.map(Moe::random), 1);
}

#[test]
fn one_kernel_serves_every_token_count() {
    let problems = [1, 33, 63, 64, 65, 512].map(|token| problem(FP8, token, SMALL));
    check_chosen(problems.map(Moe::random), |problem| spread(&problem.with_tokens(64), 2));
}

#[test]
fn a_thousand_experts_and_top_16_are_routed() {
    let problems = [(1, 16), (300, 16), (7, 32)].map(|(token, topk)| problem(A8W4, token, [128, 64, 1024, topk]));
    let layer = Checkpoint::random(problems[0].expert_shape(), 1.0).pack();
    check_all(problems.map(|problem| Moe::on(&layer, problem)), 1);
}

#[test]
fn the_tallest_tiles_are_right_alone_and_in_pairs() {
    // Odd and even counts of tiles, every width, and on a GPU more items than its SMs take in two rounds.
    let rows = [1, 40, 64, 65, 90, 105, 128, 129, 200, 256, 257, 300, 385, 520].repeat(if on_cpu() { 1 } else { 5 });
    let ids: Vec<i32> = (0..).zip(&rows).flat_map(|(expert, &rows)| std::iter::repeat_n(expert, rows)).collect();
    let case = |(scheme, hidden, inter)| {
        let problem = problem(scheme, ids.len(), [hidden, inter, rows.len(), 1]);
        Moe::random(problem).routed("tall", |token, _| ids[token * 7919 % ids.len()])
    };
    let cases = [(FP8, 512, 512), (FP8, 128, 512), (A8W8, 1024, 256), (A8W4, 384, 256), (A16W4, 256, 128)];
    check_chosen(cases.map(case), |problem| spread(&problem.with_tokens(1 << 16), 1));
}

#[test]
fn lopsided_routing_is_right() {
    let strays = [0, -1, 4, 3, i32::MAX, i32::MIN, 1024, 1, 65_536 + 2];
    let cases = [(FP8, 2), (FP8, 150), (A8W4, 33)].into_iter().flat_map(|(scheme, token)| {
        let problem = problem(scheme, token, SMALL);
        let layer = Checkpoint::random(problem.expert_shape(), 1.0).biased([true; 2]).pack();
        [
            Moe::on(&layer, problem).routed("all to one", |_, _| 2),
            Moe::on(&layer, problem).routed("one twice", |token, _| token as i32 % 4),
            Moe::on(&layer, problem).routed("strays", |token, column| strays[(2 * token + column) % strays.len()]),
            Moe::on(&layer, problem).routed("none routed", |_, _| -1),
        ]
    });
    check_all(cases, 2);
}

#[test]
fn the_weight_of_a_stray_slot_is_ignored() {
    let cases = [false, true].map(|doweight_stage1| {
        let problem = MoeProblem { doweight_stage1, ..problem(FP8, 33, SMALL) };
        let mut case = Moe::random(problem).routed("NaN weights", |token, column| [token as i32 % 4, -1][column]);
        case.topk_weight.write(0, &[[0.5, f32::NAN]; 33]);
        case
    });
    check_all(cases, 1);
}

#[test]
fn the_ranks_of_expert_parallelism_sum_to_the_whole() {
    let (report, whole_problem) = (Report::default(), problem(FP8, 33, [256, 128, 8, 3]));
    let whole = Moe::on(&Checkpoint::random(whole_problem.expert_shape(), 1.0).biased([true; 2]).pack(), whole_problem);
    let ids = integers(&whole.topk_ids.bytes());
    let rank = |experts: &[usize], filter, table: &[i32]| {
        let layer = whole.layer.checkpoint.part(experts).pack();
        let case = Moe::on(&layer, MoeProblem { expert: 4, ..whole_problem }).filtered(filter, table);
        case.routed("a rank", |token, column| ids[3 * token + column])
    };
    let ranks = [
        rank(&[0, 2, 3, 7], ExpertFilter::Mask, &[1, 0, 1, 1, 0, 0, 0, 1]),
        rank(&[6, 1, 5, 4], ExpertFilter::Map, &[-1, 1, -1, -1, 3, 2, 0, -1]),
    ];
    let plans = plan(&report, &ranks, 2);
    let expected = Expected { limit: Limit::Within(whole.problem().tolerance()), ..whole.expected() };
    for kernels in plans[0].iter().zip(&plans[1]) {
        let mut sum = vec![0.0; expected.values.len()];
        for (kernel, case) in [kernels.0, kernels.1].into_iter().zip(&ranks) {
            let Some(outputs) = kernel.run(&report, case, Stream::DEFAULT) else { continue };
            kernel.judge(&report, case, &case.expected(), &outputs);
            sum.iter_mut().zip(outputs.out.values(Dtype::Bf16)).for_each(|(sum, part)| *sum += part);
        }
        report.check(format_args!("{} plus the other rank", kernels.0), expected.miss(&sum));
    }
}

#[test]
fn masks_and_maps_never_lead_outside_the_local_experts() {
    let problem = problem(FP8, 33, [256, 128, 5, 3]);
    let layer = Checkpoint::random(problem.expert_shape(), 1.0).pack();
    let case = |filter, table: &[i32]| Moe::on(&layer, problem).filtered(filter, table);
    let spread = |token: usize, column: usize| ((3 * token + column) % 11) as i32 - 1;
    let shared = |token: usize, column: usize| if column == 2 { 8 } else { ((token + 3 * column) % 8) as i32 };
    let mut long = vec![0; 4096];
    [0, 31, 1024, 2049, 4095].into_iter().for_each(|id| long[id] = 7);
    let cases = [
        case(ExpertFilter::Mask, &[0, 0, 0, 0, 1, 1, 1, 1, 1]).routed("shared expert", shared),
        case(ExpertFilter::Map, &[0, 1, 2, 3, -1, -1, -1, -1, 4]).routed("shared expert", shared),
        case(ExpertFilter::Mask, &[1; 8]).routed("too many ones", spread),
        case(ExpertFilter::Map, &[4, 5, -7, i32::MAX, 0, 0, 1, 1024]).routed("strays in the map", spread),
        case(ExpertFilter::Mask, &long)
            .routed("long mask", |token, column| [0, 31, 32, 1024, 2049, 4095, 4096][(token + column) % 7]),
    ];
    check_all(cases, 1);
}

#[test]
fn a_fused_shared_expert_takes_every_token() {
    let routed = |token: usize, column: usize| if column == 8 { 32 } else { ((5 * token + 3 * column) % 32) as i32 };
    check_all(
        [1, 270].map(|token| Moe::random(problem(A8W4, token, [512, 128, 33, 9])).routed("shared expert", routed)),
        2,
    );
}

#[test]
fn model_sized_layers_are_right_on_the_default_kernel() {
    let tokens: &[usize] = if on_cpu() { &[1] } else { &[1, 16, 600] };
    for (scheme, sizes) in [(A8W4, [4096, 2048, 64, 6]), (FP8, [6144, 512, 33, 9])] {
        let layer = Checkpoint::random(problem(scheme, 1, sizes).expert_shape(), 1.0).pack();
        check_all(tokens.iter().map(|&token| Moe::on(&layer, problem(scheme, token, sizes))), 1);
    }
}

#[test]
fn many_slots_are_sorted_and_taken_in_chunks() {
    let mask: Vec<_> = (0..900).map(|id| i32::from(id % 3 == 1)).collect();
    let masked = Moe::random(problem(FP8, 2300, [128, 32, 300, 8]))
        .filtered(ExpertFilter::Mask, &mask)
        .routed("strays and a mask", |token, column| ((token * 37 + column * 101) % 911) as i32 - 5);
    check_all([Moe::random(problem(A8W4, 2100, [2048, 32, 16, 16])), masked], 1);
}

#[test]
fn scales_too_far_apart_to_fold_stay_accurate() {
    let mut cases = Vec::new();
    for scheme in [A4W4, A8W4, A16W4, A8W8, A16W8] {
        let (problem, group_bytes) = (problem(scheme, 33, SMALL), scheme.0.row_bytes(MX_GROUP));
        // Changes the scale and codes of one group in every four.
        let case = |note, change: &dyn Fn(&mut u8, &mut [u8])| {
            let mut checkpoint = Checkpoint::random(problem.expert_shape(), 1.0);
            for (all_codes, all_scales) in checkpoint.codes.iter_mut().zip(&mut checkpoint.scales) {
                let (mut codes, mut scales) = (all_codes.bytes(), all_scales.bytes());
                let groups = scales.iter_mut().zip(codes.chunks_mut(group_bytes));
                groups.skip(1).step_by(4).for_each(|(scale, codes)| change(scale, codes));
                all_codes.write(0, &codes);
                all_scales.write(0, &scales);
            }
            Moe::on(&checkpoint.pack(), problem).noted(note)
        };
        cases.push(case("faint groups", &|scale, _| *scale -= 30));
        cases.push(case("zero groups with any scale", &|scale, codes| {
            *scale = [0, 127, 200][usize::from(codes[0]) % 3];
            codes.fill(0);
        }));
        if scheme.0 == WeightFormat::Mxfp8 {
            cases.push(case("tiny codes under a large scale", &|scale, codes| {
                *scale += 15;
                codes.iter_mut().for_each(|code| *code &= 0x81);
            }));
        }
    }
    check_all(cases, 1);
}

#[test]
fn the_first_stage_alone_leaves_the_result_untouched() {
    let (report, cases) = (Report::default(), [Moe::random(problem(FP8, 33, SMALL))]);
    for kernel in plan(&report, &cases, 2).remove(0) {
        let mut outputs = kernel.outputs(&cases[0]);
        let args = cases[0].args(outputs.out.mem_mut(), outputs.workspace.mem_mut());
        let ran = kernel.plan.run(Stream::DEFAULT, Args::Moe(args, None, Stages::First));
        report.ok(&kernel, ran.and_then(|()| device().synchronize(Stream::DEFAULT)));
        report.check(&kernel, outputs.out.bytes().iter().any(|&byte| byte != 0xFF).then_some("wrote the result"));
    }
}

#[test]
#[ignore = "needs gigabytes"]
fn huge_batches_are_indexed_past_31_bits() {
    check_all([Moe::random(problem(FP8, 37_450, [7168, 128, 8, 8]))], 1);
}

#[test]
#[ignore = "needs gigabytes"]
fn huge_layers_reach_their_last_expert() {
    for scheme in [A8W4, FP8].into_iter().take(if on_cpu() { 1 } else { 2 }) {
        let last = |token: usize, column: usize| (384 - column * (47 - token)) as i32;
        check_all([Moe::random(problem(scheme, 2, [7168, 1024, 385, 9])).routed("last expert", last)], 2);
    }
}
