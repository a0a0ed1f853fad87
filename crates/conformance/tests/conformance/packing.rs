//! What packing experts takes up, and what it refuses.

use tilehone_core::*;

use crate::operands::misnamed;
use crate::support::experts::Checkpoint;
use crate::support::kernels::spread;
use crate::support::memory::Guarded;
use crate::support::moe::{Form, Moe, SMALL};
use crate::support::report::Report;
use crate::support::run::{breach, check_all};
use crate::support::{device, for_each_format};

for_each_format! {
    [int4: Int4, nvfp4: Nvfp4, fp8_channel: Fp8Channel, bf16: Unquantized]
    [
        packed_experts_are_hardly_larger_than_the_checkpoint,
        a_tensor_that_is_missing_unwanted_or_of_the_wrong_size_is_named,
        nan_in_a_weight_is_refused_or_spoils_its_tokens,
    ]
}

/// Sizes whose last groups are partial.
const RAGGED: [usize; 4] = [328, 200, 3, 2];

fn layout(weights: &ExpertWeights<'_>) -> Result<ExpertLayout> {
    device().expert_layout(Stream::DEFAULT, weights)
}

fn packed_experts_are_hardly_larger_than_the_checkpoint(format: WeightFormat) {
    let report = Report::default();
    for form in Form::every_variant(format) {
        let checkpoint = form.checkpoint(&form.problem(1, [7168, 256, 2, 1]), 1.0);
        let (stored, subject) = (checkpoint.tensors().iter().flatten().map(Mem::len).sum::<usize>(), checkpoint.shape);
        let Some(layer) = report.ok(format_args!("{subject:?}"), checkpoint.try_pack()) else { continue };
        let ratio = layer.layout.bytes as f64 / stored as f64;
        report.check(format_args!("{subject:?}"), (ratio > 1.05).then(|| format!("takes {ratio:.3} times the bytes")));
        report.check(format_args!("{subject:?}"), breach([("packed", &layer.packed)]));
    }
}

fn a_tensor_that_is_missing_unwanted_or_of_the_wrong_size_is_named(format: WeightFormat) {
    let (report, stray) = (Report::default(), Guarded::new(12));
    for form in Form::of(format) {
        let checkpoint = form.checkpoint(&form.problem(1, RAGGED), 1.0).biased([true; 2]);
        let shape = checkpoint.shape;
        for (index, TensorShape { name, holds, .. }) in shape.tensors().into_iter().enumerate() {
            let given = checkpoint.tensors()[index].filter(|tensor| !tensor.is_empty());
            let wrong = given.map_or(stray.mem(), |tensor| tensor.slice(0..tensor.len() - 4));
            let is_needed = given.is_some() && holds != Holds::Bias;
            for replacement in [Some(wrong)].into_iter().chain(is_needed.then_some(None)) {
                let mut tensors = checkpoint.tensors();
                tensors[index] = replacement;
                let result = layout(&ExpertWeights::of_tensors(shape, tensors));
                report.check(format_args!("{shape:?}"), misnamed(&result, name));
            }
        }
        let odd_groups = ExpertShape { variant: Variant { group: 48, ..shape.variant }, ..shape };
        let result = layout(&ExpertWeights { shape: odd_groups, ..checkpoint.weights() });
        report.check(format_args!("{odd_groups:?}"), misnamed(&result, "weights"));
    }
}

fn nan_in_a_weight_is_refused_or_spoils_its_tokens(format: WeightFormat) {
    let mut cases = Vec::new();
    for (form, stage) in Form::of(format).flat_map(|form| [(form, 0), (form, 1)]) {
        let problem = form.problem(33, SMALL);
        let mut checkpoint = form.checkpoint(&problem, 1.0);
        let spoilt = if format == WeightFormat::Unquantized { &mut checkpoint.codes } else { &mut checkpoint.scales };
        spoilt[stage].write(100, &[0xFFu8; 4]);
        match checkpoint.try_pack() {
            Err(error) => assert!(error.to_string().contains("NaN"), "{error}"),
            Ok(layer) => cases.push(Moe::on(&layer, problem).noted(&format!("NaN in w{} of expert 0", stage + 1))),
        }
    }
    if !cases.is_empty() {
        check_all(cases, 1);
    }
}

/// Puts each of `bytes` at the start and at the end of each tensor that `pick` gives, which `names` must then name.
fn refuse(form: Form, names: [&str; 2], bytes: [u8; 2], pick: fn(&mut Checkpoint, usize) -> &mut Guarded) {
    let report = Report::default();
    for (stage, at_end) in [(0, false), (0, true), (1, false), (1, true)] {
        let mut checkpoint = form.checkpoint(&form.problem(1, RAGGED), 1.0);
        let (tensor, byte) = (pick(&mut checkpoint, stage), bytes[usize::from(at_end)]);
        let offset = if at_end { tensor.mem().len() - 1 } else { 0 };
        tensor.write(offset, &[byte]);
        let result = layout(&checkpoint.weights());
        report.check(format_args!("{byte:#x} at {offset} in {:?}", checkpoint.shape), misnamed(&result, names[stage]));
    }
}

#[test]
fn an_int4_zero_point_over_15_is_named() {
    for form in Form::every_variant(WeightFormat::Int4).filter(|form| form.zero_points) {
        refuse(form, ["w1_zero", "w2_zero"], [0x80, 16], |checkpoint, stage| checkpoint.zeros[stage].as_mut().unwrap());
    }
}

#[test]
fn a_nan_code_in_fp8_channel_experts_is_named() {
    let form = Form::of(WeightFormat::Fp8Channel).next().unwrap();
    refuse(form, ["w1", "w2"], [0x7F, 0xFF], |checkpoint, stage| &mut checkpoint.codes[stage]);
}

#[test]
fn int4_and_bf16_experts_refuse_tokens_of_the_other_type() {
    let report = Report::default();
    for form in [WeightFormat::Int4, WeightFormat::Unquantized].into_iter().flat_map(Form::of) {
        let case = form.case(form.problem(33, SMALL));
        let spec = Spec::Moe(MoeSpec { problem: MoeProblem { dtype: Dtype::F16, ..case.spec.problem }, ..case.spec });
        for kernel in spread(&spec.problem(), 1) {
            report.check(format_args!("{kernel} | {case}"), misnamed(&device().plan(&spec, &kernel), "hidden_states"));
        }
    }
}
