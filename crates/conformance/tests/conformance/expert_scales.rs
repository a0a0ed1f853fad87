//! Experts whose scales or signs are awkward.

use tilehone_core::*;

use crate::support::experts::{Checkpoint, Factors, Projection};
use crate::support::moe::{Form, Moe, NVFP4};
use crate::support::run::check_all;
use crate::support::{Rng, for_each_format};

for_each_format! {
    [int4: Int4, nvfp4: Nvfp4, fp8_channel: Fp8Channel, bf16: Unquantized]
    [one_signed_data_keeps_the_limit, scales_may_be_negative_or_zero, scales_may_be_tiny_or_huge]
}

/// Two blocks each way.
const SIZES: [usize; 4] = [256, 256, 4, 2];
/// Values that every type of code holds. Their root mean square is 3.46.
const CODES: [f32; 11] = [-6.0, -4.0, -3.0, -2.0, -1.0, 0.0, 1.0, 2.0, 3.0, 4.0, 6.0];
/// The scale that gives unit results from 256 of [`CODES`].
const UNIT: f32 = 0.018;

/// A case whose weights are drawn from `codes`. Each group's scale is near `scale(projection, row, first column)`.
fn case(
    (form, problem): (Form, MoeProblem),
    codes: impl Fn(Projection) -> &'static [f32],
    global_scale: impl Fn(Projection) -> f32,
    scale: impl Fn(Projection, usize, usize) -> f32,
) -> Moe {
    let (shape, mut rng) = (form.shape(&problem), Rng(2));
    let checkpoint = Checkpoint::of(shape, |projection, [rows, columns]| {
        let groups =
            (0..rows).flat_map(|row| (0..columns).step_by(shape.scheme().group.1).map(move |left| (row, left)));
        let scales = groups.map(|(row, left)| scale(projection, row, left) * rng.uniform(0.5, 1.5)).collect();
        Factors { codes: rng.picks(codes(projection), rows * columns), scales, global_scale: global_scale(projection) }
    });
    Moe::on(&checkpoint.pack(), problem)
}

/// Multiplies each token's first 128 values, and its others, by these factors.
fn rescale_tokens(case: &mut Moe, factors: [f32; 2]) {
    let MoeProblem { model_dim, dtype, .. } = case.spec.problem;
    let values = case.x.values(dtype).into_iter().enumerate();
    case.set_tokens(&Vec::from_iter(values.map(|(index, value)| value * factors[index % model_dim / BLOCK])));
}

fn one_signed_data_keeps_the_limit(format: WeightFormat) {
    const POSITIVE: &[f32] = &[1.0, 2.0, 3.0, 4.0, 6.0];
    // A kernel that multiplies by nibbles, and subtracts the zero point's share afterwards, cancels most on these.
    const NEAR_ZERO: &[f32] = &[-1.0, 0.0, 0.0, 1.0];
    let kinds = [("positive", [POSITIVE; 2]), ("near zero", [NEAR_ZERO; 2]), ("down near zero", [POSITIVE, NEAR_ZERO])];
    let cases = Form::calls(format, [1024, 128, 2, 1]).flat_map(|call @ (_, problem)| {
        kinds.map(|(note, codes)| {
            let stage = |projection| usize::from(projection == Projection::Down);
            let global_scale = |projection| if codes[stage(projection)] == POSITIVE { 0.0006 } else { 0.04 };
            let mut case = case(call, |projection| codes[stage(projection)], global_scale, |_, _, _| 1.0);
            let mut rng = Rng(3);
            case.set_tokens(&Vec::from_iter((0..problem.token * problem.model_dim).map(|_| rng.uniform(0.5, 1.5))));
            case.noted(&format!("positive tokens, weights {note}"))
        })
    });
    check_all(cases, 1);
}

fn scales_may_be_negative_or_zero(format: WeightFormat) {
    let cases = Form::calls(format, SIZES).map(|call| {
        // Some rows have only zeros for scales, and some only negative ones.
        let sign = |_, row: usize, left: usize| match row % 7 {
            0 => 0.0,
            1 => -1.0,
            _ => [1.0, -1.0, 0.0, -2.0, -0.0][(row + left / 16) % 5],
        };
        let global_scale = |projection| if projection == Projection::Up { -UNIT } else { UNIT };
        case(call, |_| &CODES, global_scale, sign).noted("negative and zero scales")
    });
    check_all(cases, 1);
}

fn scales_may_be_tiny_or_huge(format: WeightFormat) {
    let cases = Form::calls(format, SIZES).flat_map(|call @ (_, problem)| {
        let powers = if problem.dtype == Dtype::F16 { [-10, 10] } else { [-100, 100] };
        powers.into_iter().flat_map(move |power| [0, 1].map(|stage| shifted(call, stage, power, [0, 0])))
    });
    check_all(cases, 1);
}

/// A case in which one stage's global scale is multiplied by `2^power`, and the scales of its two blocks of columns by
/// `2^powers`. That stage's input is divided by as much, so that every column still counts.
fn shifted(call: (Form, MoeProblem), stage: usize, power: i32, powers: [i32; 2]) -> Moe {
    let (whole, blocks) = (2f32.powi(power), powers.map(|power| 2f32.powi(power)));
    let is_shifted = |projection| usize::from(projection == Projection::Down) == stage;
    let global_scale = |projection| match projection {
        _ if is_shifted(projection) => UNIT * whole,
        Projection::Up => UNIT / whole,
        _ => UNIT,
    };
    let scale = |projection, row: usize, left: usize| match projection {
        _ if is_shifted(projection) => blocks[left / BLOCK],
        Projection::Up => blocks[row / BLOCK].recip(),
        _ => 1.0,
    };
    let mut case = case(call, |_| &CODES, global_scale, scale);
    if stage == 0 {
        rescale_tokens(&mut case, blocks.map(|block| (whole * block).recip()));
    }
    case.noted(&format!("w{} scales times 2^{:?}", stage + 1, powers.map(|block| block + power)))
}

/// On a GPU a bf16 scale is exact down to 2^-120 of its row's largest.
#[test]
fn int4_scales_may_lie_far_apart_along_a_row() {
    let cases = Form::calls(WeightFormat::Int4, SIZES).flat_map(|call @ (_, problem)| {
        let powers: &[_] = match (problem.dtype, problem.token) {
            (Dtype::F16, _) => &[[0, -6], [-10, 10]],
            (_, 3) => &[[0, -12], [-40, 0], [40, -40], [-50, 50], [55, -55]],
            _ => &[[40, -40], [-55, 55]],
        };
        powers.iter().flat_map(move |&powers| [0, 1].map(|stage| shifted(call, stage, 0, powers)))
    });
    check_all(cases, 1);
}

#[test]
fn faint_int4_groups_add_next_to_nothing() {
    let cases = Form::calls(WeightFormat::Int4, SIZES).flat_map(|call @ (_, problem)| {
        // The second of each pair makes subnormal scales.
        let powers = if problem.dtype == Dtype::F16 { [-7, -16] } else { [-30, -124] };
        powers.map(|power| {
            let scale = |_, row: usize, left: usize| if (row + left / 32) % 3 == 1 { 2f32.powi(power) } else { 1.0 };
            case(call, |_| &CODES, |_| UNIT, scale).noted(&format!("some scales times 2^{power}"))
        })
    });
    check_all(cases, 1);
}

#[test]
fn nvfp4_scales_may_be_subnormal_or_span_all_of_e4m3() {
    let cases = Form::calls(NVFP4.0, SIZES).flat_map(|call| {
        let subnormal = case(call, |_| &CODES, |_| 128.0 * UNIT, |_, _, _| 1.0 / 128.0).noted("subnormal scales");
        [subnormal, shifted(call, 0, 0, [8, -8]), shifted(call, 1, 0, [-8, 8])]
    });
    check_all(cases, 1);
}

#[test]
fn nvfp4_gate_and_up_have_their_own_global_scales() {
    let cases = Form::calls(NVFP4.0, SIZES).flat_map(|call| {
        [[3.0, 0.01, 1.0], [0.2, 40.0, 0.3]].map(|factors| {
            let global_scale = |projection| UNIT * factors[projection as usize];
            case(call, |_| &CODES, global_scale, |_, _, _| 1.0).noted(&format!("global scales as {factors:?}"))
        })
    });
    check_all(cases, 1);
}
