//! Every format of experts with every option, on random data.

use tilehone_core::*;

use crate::ordering::{repeat_on_two_streams, replay};
use crate::support::moe::*;
use crate::support::run::check_all;
use crate::support::{Rng, for_each_format, on_cpu};

for_each_format! {
    [fp8: Fp8, mxfp4: Mxfp4, mxfp8: Mxfp8, int4: Int4, nvfp4: Nvfp4, fp8_channel: Fp8Channel, bf16: Unquantized]
    [
        few_tokens_and_many_are_right,
        every_variant_is_right_in_both_types,
        every_option_works,
        widths_need_not_be_whole_blocks,
        a_bad_token_spoils_its_own_row_alone,
        experts_take_from_one_row_to_three_hundred,
        strays_masks_and_maps_lead_only_to_local_experts,
        an_empty_batch_gives_an_empty_result,
        a_wide_sweep_of_kernels_is_right,
        graphs_and_threads_repeat_the_bits,
    ]
}

fn few_tokens_and_many_are_right(format: WeightFormat) {
    let cases = |form: Form| [3, 200].map(|token| form.case(form.problem(token, [512, 256, 6, 3])));
    check_all(Form::of(format).flat_map(cases), 2);
}

fn every_variant_is_right_in_both_types(format: WeightFormat) {
    let cases = Form::every_variant(format).flat_map(|form| {
        [Dtype::Bf16, Dtype::F16].map(|dtype| form.case(MoeProblem { dtype, ..form.problem(33, SMALL) }))
    });
    check_all(cases, if format == WeightFormat::Int4 { 1 } else { 2 });
}

fn every_option_works(format: WeightFormat) {
    let options = [
        (Activation::Gelu, None, true, [true, false]),
        (Activation::Swiglu, None, false, [true, true]),
        (Activation::Swiglu, Some(2.5), true, [false, true]),
        (Activation::Silu, Some(1.5), true, [true, true]),
        (Activation::Gelu, Some(2.0), false, [false, false]),
        (Activation::GeluTanh, Some(2.0), false, [true, false]),
        (Activation::Situv2, None, false, [false, false]),
        (Activation::Situv2, Some(6.0), true, [true, true]),
        (Activation::Situv2, None, true, [false, false]),
    ];
    let cases = Form::of(format).flat_map(|form| {
        options.map(|(activation, limit, doweight_stage1, biases)| {
            let problem = MoeProblem { activation, doweight_stage1, ..form.problem(33, SMALL) };
            let gain = if matches!(activation, Activation::Swiglu | Activation::Situv2) { 5.0 } else { 2.0 };
            let mut case = Moe::on(&form.checkpoint(&problem, gain).biased(biases).pack(), problem).capped(limit);
            // Only Situv2 may heed these. A huge bound leaves up as it is, which needs a tanh that is accurate near 0.
            case.spec.betas = match (limit, doweight_stage1) {
                (Some(_), _) => [1.5, 3.0],
                (None, true) => [4.0, 2f32.powi(30)],
                (None, false) => MoeSpec::BETAS,
            };
            case
        })
    });
    check_all(cases, 1);
}

fn widths_need_not_be_whole_blocks(format: WeightFormat) {
    // The last groups are partial in the first sizes, and whole groups of 32 in the second.
    let cases = Form::of(format).flat_map(|form| {
        [(33, [328, 200, 4, 2]), (3, [352, 96, 4, 2]), (33, [72, 8, 4, 2])].map(|(token, sizes)| {
            let problem = form.problem(token, sizes);
            Moe::on(&form.checkpoint(&problem, 1.0).biased([true; 2]).pack(), problem)
        })
    });
    check_all(cases, 1);
}

fn a_bad_token_spoils_its_own_row_alone(format: WeightFormat) {
    let cases = Form::of(format).map(|form| {
        let idle = |token: usize, column: usize| [0, 1, 3][(token + column) % 3];
        let mut case = form.case(form.problem(33, SMALL)).routed("zero, NaN and infinite tokens", idle);
        case.x.write(4 * 512, &[0u16; 256]);
        case.x.write(9 * 512 + 2, &Dtype::Bf16.encode(&[f32::NAN]));
        case.x.write(32 * 512 + 510, &Dtype::Bf16.encode(&[f32::INFINITY]));
        case
    });
    check_all(cases, 2);
}

fn experts_take_from_one_row_to_three_hundred(format: WeightFormat) {
    let rows = [1, 0, 2, 7, 8, 9, 15, 16, 17, 31, 33, 48, 63, 64, 65, 96, 127, 128, 129, 257, 300, 3, 4, 5];
    let mut ids: Vec<i32> = (0..).zip(rows).flat_map(|(expert, rows)| std::iter::repeat_n(expert, rows)).collect();
    let mut rng = Rng(1);
    (1..ids.len()).for_each(|index| ids.swap(index, rng.below(index + 1)));
    let case = |form: Form| {
        form.case(form.problem(ids.len(), [256, 128, rows.len(), 1])).routed("uneven", |token, _| ids[token])
    };
    check_all(Form::of(format).map(case), 3);
}

fn strays_masks_and_maps_lead_only_to_local_experts(format: WeightFormat) {
    let cases = Form::of(format).flat_map(|form| {
        let problem = form.problem(33, SMALL);
        let layer = form.checkpoint(&problem, 1.0).biased([true; 2]).pack();
        let case = || Moe::on(&layer, problem).routed("strays", |token, column| ((token + 3 * column) % 10) as i32 - 1);
        [
            case(),
            case().filtered(ExpertFilter::Mask, &[1, 0, 1, 1, 0, 0, 0, 1]),
            case().filtered(ExpertFilter::Map, &[-1, 1, -1, -1, 3, 2, 0, -1]),
            case().routed("all to one", |_, _| 3),
        ]
    });
    check_all(cases, 1);
}

fn an_empty_batch_gives_an_empty_result(format: WeightFormat) {
    check_all(Form::of(format).take(1).map(|form| form.case(form.problem(0, SMALL))), 1);
}

fn a_wide_sweep_of_kernels_is_right(format: WeightFormat) {
    // MXFP4 tokens run on the kernels of MXFP8 ones.
    let forms = Form::of(format).filter(|form| form.scheme != A4W4);
    check_all(forms.map(|form| form.case(form.problem(290, [640, 384, 5, 3]))), if on_cpu() { 3 } else { 8 });
}

fn graphs_and_threads_repeat_the_bits(format: WeightFormat) {
    let cases = || Form::of(format).take(1).map(|form| form.case(form.problem(3, [1024, 128, 8, 2]))).collect();
    replay(cases(), 2);
    repeat_on_two_streams(cases(), 2);
}

/// A layer of this format as it is published, with fewer experts.
fn model_sized(form: Form, sizes: [usize; 4]) {
    let tokens: &[usize] = if on_cpu() { &[1] } else { &[1, 16, 600] };
    let layer = form.checkpoint(&form.problem(1, sizes), 1.0).pack();
    check_all(tokens.iter().map(|&token| Moe::on(&layer, form.problem(token, sizes))), 1);
}

#[test]
fn model_sized_int4_layers_are_right() {
    model_sized(INT4.into(), [7168, 256, 48, 8]);
    model_sized(INT4.into(), [7168, 2048, 3, 2]);
}

#[test]
fn model_sized_nvfp4_layers_are_right() {
    model_sized(NVFP4.into(), [2048, 768, 32, 8]);
}

#[test]
fn model_sized_fp8_channel_layers_are_right() {
    Form::of(WeightFormat::Fp8Channel).for_each(|form| model_sized(form, [5120, 192, 20, 8]));
}

#[test]
fn model_sized_bf16_layers_are_right() {
    model_sized(BF16.into(), [2048, 768, 16, 8]);
}

#[test]
#[ignore = "needs gigabytes"]
fn huge_int4_and_bf16_layers_reach_their_last_expert() {
    for (scheme, inter_dim) in [(INT4, 1024), (BF16, 256)] {
        let last = |token: usize, column: usize| (384 - column * (47 - token)) as i32;
        check_all([Moe::random(problem(scheme, 2, [7168, inter_dim, 385, 9])).routed("last expert", last)], 2);
    }
}
