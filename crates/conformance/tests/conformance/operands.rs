//! Operands that are wrong or awkward: each is handled, or refused by name.

use tilehone_core::*;

use crate::support::device;
use crate::support::experts::Checkpoint;
use crate::support::gemm::{Gemm, linear, plain};
use crate::support::memory::Guarded;
use crate::support::moe::{A8W4, A8W8, FP8, Moe, problem};
use crate::support::report::Report;
use crate::support::run::{Case, check_all, plan};

pub fn misnamed<T>(result: &Result<T>, operand: &str) -> Option<String> {
    match result {
        Err(Error::Operand { name, .. }) if *name == operand => None,
        Err(error) => Some(format!("the error does not name `{operand}`: {error}")),
        Ok(_) => Some(format!("a bad `{operand}` was accepted")),
    }
}

fn shorten(operand: &mut Mem<'_>) {
    *operand = operand.slice(0..operand.len() - 4);
}

/// As many bytes on a device that is not the one under test.
#[allow(unsafe_code)]
fn misplace(operand: &mut Mem<'_>) {
    // SAFETY: no work is given the range, since a call checks where its operands are before it reads them.
    *operand = Mem::Device(unsafe { DeviceSpan::new(63, 1 << 20, operand.len()) });
}

#[test]
fn a_gemm_names_the_operand_of_the_wrong_size_or_place() {
    wrong_gemm_operands_are_named(Gemm::random(GemmSpec { bias: Some(Dtype::F32), ..plain(4, 256, 256) }));
}

/// Shortens and misplaces each operand that the case has.
pub fn wrong_gemm_operands_are_named(case: Gemm) {
    let (report, cases) = (Report::default(), [case]);
    let given = cases[0].operands().into_iter().filter(|(_, operand)| !operand.mem().is_empty());
    let names: Vec<_> = given.map(|(name, _)| name).collect();
    for kernel in plan(&report, &cases, 1).remove(0) {
        let mut outputs = kernel.outputs(&cases[0]);
        for (name, spoil) in names.iter().flat_map(|&name| [shorten, misplace].map(|spoil| (name, spoil))) {
            let mut args = cases[0].args(outputs.out.mem_mut(), outputs.workspace.mem_mut());
            spoil(match name {
                "x" => &mut args.x,
                "x_scale" => args.x_scale.as_mut().unwrap(),
                "w" => &mut args.w,
                "w_scale" => &mut args.w_scale,
                _ => args.bias.as_mut().unwrap(),
            });
            report.check(&kernel, misnamed(&kernel.plan.run(Stream::DEFAULT, Args::Gemm(args)), name));
        }
        let args = cases[0].args(outputs.out.mem_mut().slice(0..16), outputs.workspace.mem_mut());
        report.check(&kernel, misnamed(&kernel.plan.run(Stream::DEFAULT, Args::Gemm(args)), "out"));
    }
}

#[test]
fn a_moe_names_the_operand_of_the_wrong_size_or_place() {
    let (report, cases) = (Report::default(), [Moe::random(problem(FP8, 33, [256, 128, 4, 2]))]);
    for kernel in plan(&report, &cases, 1).remove(0) {
        let mut outputs = kernel.outputs(&cases[0]);
        for (name, spoil) in ["x", "packed", "topk_weight", "topk_ids"]
            .into_iter()
            .flat_map(|name| [shorten, misplace].map(|spoil| (name, spoil)))
        {
            let mut args = cases[0].args(outputs.out.mem_mut(), outputs.workspace.mem_mut());
            spoil(match name {
                "x" => &mut args.x,
                "packed" => &mut args.weights,
                "topk_weight" => &mut args.topk_weight,
                _ => &mut args.topk_ids,
            });
            report
                .check(&kernel, misnamed(&kernel.plan.run(Stream::DEFAULT, Args::Moe(args, None, Stages::Both)), name));
        }
        let args = cases[0].args(outputs.out.mem_mut(), outputs.workspace.mem_mut().slice(0..16));
        report.check(
            &kernel,
            misnamed(&kernel.plan.run(Stream::DEFAULT, Args::Moe(args, None, Stages::Both)), "workspace"),
        );
    }
    let mut weights = cases[0].layer.checkpoint.weights();
    shorten(&mut weights.w2_scale);
    report.check("packing", misnamed(&device().expert_layout(Stream::DEFAULT, &weights), "w2_scale"));
}

/// Picks an operand of a case, or none for the result.
pub type Pick<C> = fn(&mut C) -> Option<&mut Guarded>;

/// Moves each operand in turn off its alignment by `skew` bytes.
pub fn misalign<C: Case>(mut cases: [C; 1], operands: &[(&str, usize, Pick<C>)]) {
    let report = Report::default();
    let (kernels, [case]) = (plan(&report, &cases, 2).remove(0), &mut cases);
    let expected = case.expected();
    for (kernel, &(name, skew, pick)) in
        kernels.iter().flat_map(|kernel| operands.iter().map(move |operand| (kernel, operand)))
    {
        let mut outputs = kernel.outputs(case);
        pick(case).unwrap_or(&mut outputs.out).skew(skew);
        let subject = format!("{kernel}, {name} moved by {skew}");
        match kernel.enqueue(case, Stream::DEFAULT, &mut outputs).and_then(|()| device().synchronize(Stream::DEFAULT)) {
            refused @ Err(Error::Operand { .. }) => report.check(subject, misnamed(&refused, name)),
            result => {
                report.ok(&subject, result).is_some()
                    && report.check(subject, (!kernel.judge(&report, case, &expected, &outputs)).then_some("see above"))
            }
        };
        pick(case).unwrap_or(&mut outputs.out).skew(0);
    }
}

#[test]
fn misaligned_gemm_operands_are_handled_or_named() {
    let operands: [(_, _, Pick<Gemm>); 6] = [
        ("x", 1, |case| Some(&mut case.x)),
        ("x_scale", 4, |case| case.x_scale.as_mut()),
        ("w", 1, |case| Some(&mut case.w)),
        ("w_scale", 4, |case| Some(&mut case.w_scale)),
        ("out", 2, |_| None),
        ("out", 8, |_| None),
    ];
    misalign([Gemm::random(plain(130, 256, 512))], &operands);
    let biased = GemmSpec { bias: Some(Dtype::Bf16), ..linear(5, 256, 512, Dtype::Bf16) };
    misalign([Gemm::random(biased)], &[("x", 2, |case| Some(&mut case.x)), ("bias", 2, |case| case.bias.as_mut())]);
}

#[test]
fn misaligned_moe_operands_are_handled_or_named() {
    let operands: [(_, _, Pick<Moe>); 5] = [
        ("x", 2, |case| Some(&mut case.x)),
        ("topk_weight", 4, |case| Some(&mut case.topk_weight)),
        ("topk_ids", 4, |case| Some(&mut case.topk_ids)),
        ("topk_ids", 1, |case| Some(&mut case.topk_ids)),
        ("out", 2, |_| None),
    ];
    misalign([Moe::random(problem(FP8, 33, [256, 128, 4, 2]))], &operands);
}

/// FNUZ weights hold these bytes wherever a block has its largest value.
const NAN_CODES: [u8; 2] = [0x7F, 0xFF];

#[test]
fn nan_in_a_gemms_weights_is_never_taken_for_a_number() {
    let cases = [2, 130].into_iter().zip(NAN_CODES).map(|(m, code)| {
        let mut case = Gemm::random(plain(m, 256, 512));
        case.w.write(77 * 512 + 300, &[code]);
        case.noted("NaN in row 77 of w")
    });
    check_all(cases, 3);
}

#[test]
fn nan_in_an_experts_weights_is_refused_or_spoils_its_tokens() {
    let mut cases = Vec::new();
    for (scheme, byte) in [(FP8, NAN_CODES[0]), (A8W8, NAN_CODES[1]), (A8W4, 0xFF)] {
        let problem = problem(scheme, 33, [256, 128, 4, 2]);
        let mut checkpoint = Checkpoint::random(problem.expert_shape(), 1.0);
        let spoilt = if scheme == A8W4 { &mut checkpoint.scales[0] } else { &mut checkpoint.codes[0] };
        spoilt.write(1000, &[byte]);
        match checkpoint.try_pack() {
            Err(error) => assert!(error.to_string().contains("NaN"), "{error}"),
            Ok(layer) => cases.push(Moe::on(&layer, problem).noted("NaN in expert 0")),
        }
    }
    if !cases.is_empty() {
        check_all(cases, 1);
    }
}
