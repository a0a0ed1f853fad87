//! Tokens that arrive as FP8 with their scales, as an all-to-all delivers them. Gaps between the scales hold NaN.

use tilehone_core::*;

use crate::operands::misnamed;
use crate::support::for_each_format;
use crate::support::moe::{FP8, Form, Moe, SMALL, problem};
use crate::support::report::Report;
use crate::support::run::{check_all, plan};

for_each_format! {
    [fp8: Fp8, mxfp4: Mxfp4, mxfp8: Mxfp8, int4: Int4, nvfp4: Nvfp4, fp8_channel: Fp8Channel, bf16: Unquantized]
    [scales_are_read_by_rows_and_by_columns]
}

fn scales_are_read_by_rows_and_by_columns(format: WeightFormat) {
    let cases = Form::of(format).flat_map(|form| {
        let case = |token, sizes, strides| form.case(form.problem(token, sizes)).with_fp8_tokens(strides);
        let in_f16 = MoeProblem { dtype: Dtype::F16, ..form.problem(33, SMALL) };
        [
            case(33, SMALL, [2, 1, 0]),
            case(33, [328, 200, 4, 2], [1, 36, 0]),
            case(3, [512, 256, 6, 3], [1, 3, 0]),
            case(200, [512, 256, 6, 3], [9, 2, 0]),
            form.case(in_f16).with_fp8_tokens([1, 33, 0]),
        ]
    });
    check_all(cases, 1);
}

#[test]
fn options_apply_to_fp8_tokens_too() {
    let mut rounded = Moe::random(problem(FP8, 33, SMALL));
    rounded.spec.ue8m0 = true;
    let weighted = Moe::random(MoeProblem { doweight_stage1: true, ..problem(FP8, 33, SMALL) });
    let mapped = Moe::random(problem(FP8, 33, SMALL)).filtered(ExpertFilter::Map, &[-1, 3, 0, -1]);
    let empty = Moe::random(problem(FP8, 0, SMALL));
    check_all([rounded, weighted, mapped, empty].map(|case| case.with_fp8_tokens([1, 36, 0])), 1);
}

#[test]
fn a_bad_code_or_scale_spoils_its_own_row_alone() {
    let cases = Form::of(WeightFormat::Fp8Channel).chain([FP8.into()]).map(|form| {
        let mut case = form.case(form.problem(33, [328, 200, 4, 2])).with_fp8_tokens([3, 1, 0]);
        // A kernel that read a whole last block of token 3 would meet this.
        case.x.write(4 * 328, &[0x7Fu8]);
        case.x_scale.as_mut().unwrap().write(4 * (9 * 3 + 2), &[f32::NAN]);
        case.noted("NaN in tokens 4 and 9")
    });
    check_all(cases, 1);
}

#[test]
fn each_chunk_of_a_long_batch_reads_its_own_scales() {
    check_all([Moe::random(problem(FP8, 2100, [2048, 8, 16, 16])).with_fp8_tokens([1, 2100, 0])], 1);
}

#[test]
fn scales_that_are_missing_or_too_few_are_named() {
    let (report, cases) = (Report::default(), [Moe::random(problem(FP8, 33, SMALL)).with_fp8_tokens([1, 36, 0])]);
    let scales = cases[0].x_scale.as_ref().unwrap().mem();
    for kernel in plan(&report, &cases, 1).remove(0) {
        let mut outputs = kernel.outputs(&cases[0]);
        for scales in [None, Some(scales.slice(0..scales.len() - 4))] {
            let args =
                Args::Moe(cases[0].args(outputs.out.mem_mut(), outputs.workspace.mem_mut()), scales, Stages::Both);
            report.check(&kernel, misnamed(&kernel.plan.run(Stream::DEFAULT, args), "x_scale"));
        }
    }
}
