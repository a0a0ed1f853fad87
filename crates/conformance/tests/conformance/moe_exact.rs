//! Each stage of the MoE alone, on inputs that make all arithmetic exact, so that the bits must match.
//!
//! A bias keeps every gate so high that its sigmoid is 1. The stage that is not under test has one weight per row, and
//! only passes values on. A device may round each slot's result before the weighted sum, so a test has either one slot
//! per token, with a power of two for its weight, or results that 8 bits hold.

use tilehone_core::*;

use crate::support::experts::{Checkpoint, Factors, Projection};
use crate::support::memory::Guarded;
use crate::support::moe::{FP8, Form, Moe};
use crate::support::run::{Case, check_all};
use crate::support::{EXACT_WEIGHTS, Rng, for_each_format};

for_each_format! {
    [fp8: Fp8, mxfp4: Mxfp4, mxfp8: Mxfp8, int4: Int4, nvfp4: Nvfp4, fp8_channel: Fp8Channel, bf16: Unquantized]
    [
        the_first_stage_and_its_requantising_give_exact_bits,
        the_second_stage_gives_exact_bits,
        slots_are_weighted_and_summed_in_f32,
        tokens_keep_all_their_bits,
        a_result_beyond_fp16_is_weighted_before_it_is_rounded,
    ]
}

/// Ragged both ways, and long enough to split K.
const SIZES: [usize; 4] = [704, 320, 4, 2];

#[derive(Clone, Copy, PartialEq)]
enum Rows {
    Zero,
    /// One weight per row.
    Selecting,
    Dense,
}

/// A matrix in which each scale is `scale` or twice that.
fn matrix(rng: &mut Rng, shape: &ExpertShape, [rows, columns]: [usize; 2], kind: Rows, scale: f32) -> Factors {
    let mut codes =
        if kind == Rows::Dense { rng.picks(&EXACT_WEIGHTS, rows * columns) } else { vec![0.0; rows * columns] };
    if kind == Rows::Selecting {
        let shift = rng.below(columns);
        (0..rows).for_each(|row| codes[row * columns + (3 * row + shift) % columns] = rng.pick(&[-1.0, 1.0]));
    }
    // Each matrix shares the scale out in its own way between the global scale and those of the groups.
    let share = if shape.format.has_global_scale() { rng.pick(&[1.0 / 256.0, 1.0, 128.0]) } else { 1.0 };
    let scales = rng.picks(&[share, 2.0 * share], shape.scheme().scale_shape(rows, columns).iter().product());
    Factors { codes, scales, global_scale: scale / share }
}

fn case((form, problem): (Form, MoeProblem), first: Rows, second: Rows) -> Moe {
    let MoeProblem { token, model_dim, inter_dim, expert, topk, activations, .. } = problem;
    let (rng, shape, mut bias1) = (&mut Rng(token as u64), form.shape(&problem), Vec::new());
    // Dense gate values have a deviation under 10. Otherwise the gate is 32, and up undoes that factor.
    let (gate, scale, height) =
        if first == Rows::Dense { (first, 1.0 / 16.0, 96.0) } else { (Rows::Zero, 1.0 / 32.0, 32.0) };
    let checkpoint = Checkpoint::of(shape, |projection, sizes| match projection {
        Projection::Gate => matrix(rng, &shape, sizes, gate, scale),
        Projection::Up => matrix(rng, &shape, sizes, first, scale),
        Projection::Down => {
            let down = matrix(rng, &shape, sizes, second, 1.0);
            bias1.extend(vec![height; inter_dim]);
            bias1.extend(rng.picks(if first == Rows::Dense { &[-2.0f32, 0.0, 0.5] } else { &[0.0] }, inter_dim));
            down
        }
    });
    let bias2 = (first != Rows::Dense).then(|| Guarded::of(&rng.picks(&[-1.0f32, 0.0, 0.5, 2.0], expert * model_dim)));
    let layer = Checkpoint { biases: [Some(Guarded::of(&bias1)), bias2], ..checkpoint }.pack();

    let one_slot = first == Rows::Dense || second == Rows::Dense;
    let live = |token: usize, column: usize| !one_slot || token % topk == column;
    let mut case = Moe::on(&layer, problem)
        .routed("exact", |token, column| if live(token, column) { rng.below(expert) as i32 } else { -1 });
    let (group, unit) = if activations == ActivationFormat::Fp8 { (BLOCK, 0.875) } else { (MX_GROUP, 1.0) };
    case.x.write(0, &problem.dtype.encode(&rng.exact_tokens(token, model_dim, group, unit)));
    let weights: &[f32] = if one_slot { &[0.25, 0.5, 1.0] } else { &[0.125, 0.375, 0.625, 1.0, -0.75] };
    case.topk_weight.write(0, &rng.picks(weights, token * topk));
    Moe { exact: true, ..case }
}

fn the_first_stage_and_its_requantising_give_exact_bits(format: WeightFormat) {
    let cases = Form::calls(format, SIZES).map(|(form, problem)| {
        case((form, MoeProblem { doweight_stage1: problem.token == 200, ..problem }), Rows::Dense, Rows::Selecting)
    });
    check_all(cases, 2);
}

fn the_second_stage_gives_exact_bits(format: WeightFormat) {
    check_all(Form::calls(format, SIZES).map(|call| case(call, Rows::Selecting, Rows::Dense)), 2);
}

fn slots_are_weighted_and_summed_in_f32(format: WeightFormat) {
    check_all(Form::calls(format, [264, 72, 7, 9]).map(|call| case(call, Rows::Selecting, Rows::Selecting)), 1);
}

/// Tokens that arrive as FP8 keep their values, as do unquantised ones beside far larger neighbours.
fn tokens_keep_all_their_bits(format: WeightFormat) {
    let rows = [1, 7, 8, 9, 16, 17, 24, 25, 32, 33, 50];
    let ids: Vec<i32> = (0..).zip(rows).flat_map(|(expert, rows)| std::iter::repeat_n(expert, rows)).collect();
    let cases = Form::of(format).map(|form| {
        if form.scheme.1 != ActivationFormat::Unquantized {
            return case((form, form.problem(5, SIZES)), Rows::Dense, Rows::Selecting).with_fp8_tokens([1, 8, 0]);
        }
        let (problem, mut rng) = (form.problem(ids.len(), [704, 320, rows.len(), 1]), Rng(1));
        let mut case =
            case((form, problem), Rows::Selecting, Rows::Selecting).routed("all bits", |token, _| ids[token]);
        // Any significand, over twelve binades.
        let value = |_| rng.pick(&[-1.0, 1.0]) * (128 + rng.below(128)) as f32 / (128 << rng.below(12)) as f32;
        case.set_tokens(&(0..ids.len() * problem.model_dim).map(value).collect::<Vec<_>>());
        case.topk_weight.write(0, &rng.picks(&[0.25f32, 0.5, 1.0], ids.len()));
        case
    });
    check_all(cases, 5);
}

fn a_result_beyond_fp16_is_weighted_before_it_is_rounded(format: WeightFormat) {
    let cases = Form::of(format).flat_map(|form| {
        [3, 150].map(|tokens| {
            let problem = MoeProblem { dtype: Dtype::F16, ..form.problem(tokens, [256, 128, 2, 2]) };
            let mut checkpoint = form.checkpoint(&problem, 1.0);
            checkpoint.biases[1] = Some(Guarded::of(&[[220_000.0f32; 256], [-70_000.0; 256]].concat()));
            let mut case = Moe::on(&checkpoint.pack(), problem).routed("beyond fp16", |_, column| column as i32);
            case.topk_weight.write(0, &[0.1f32, 0.05].repeat(tokens));
            case
        })
    });
    check_all(cases, 3);
}

#[test]
fn every_int4_variant_gives_exact_bits() {
    let cases = Form::every_variant(WeightFormat::Int4).flat_map(|form| {
        let call = |dtype| (form, MoeProblem { dtype, ..form.problem(33, [328, 200, 4, 2]) });
        [case(call(Dtype::Bf16), Rows::Dense, Rows::Selecting), case(call(Dtype::F16), Rows::Selecting, Rows::Dense)]
    });
    check_all(cases, 1);
}

#[test]
fn vllms_roundings_give_exact_bits() {
    let forms = [FP8, (WeightFormat::Fp8Channel, ActivationFormat::Fp8)].map(Form::from);
    let cases = forms.into_iter().flat_map(|form| {
        [5, 150].map(|tokens| {
            let mut case = case((form, form.problem(tokens, SIZES)), Rows::Dense, Rows::Selecting);
            let (rows, unrounded) = ([0, 1], case.reference(&[0, 1]));
            case.spec.ue8m0 = true;
            assert_ne!(case.reference(&rows), unrounded);
            case
        })
    });
    check_all(cases, 3);
}
