//! Each stage of the MoE alone, on inputs that make all arithmetic exact, so that the bits must match.
//!
//! A bias keeps every gate so high that its sigmoid is 1. The stage that is not under test has one weight per row, and
//! only passes values on. A device may round each slot's result before the weighted sum, so a test has either one slot
//! per token, with a power of two for its weight, or results that 8 bits hold.

use tilehone_core::*;

use crate::support::memory::Guarded;
use crate::support::moe::{A16W4, A16W8, Checkpoint, FP8, Moe, SCHEMES, Scheme, problem};
use crate::support::run::{Case, check_all};
use crate::support::{EXACT_WEIGHTS, Rng};

/// Ragged both ways, and long enough to split K.
const SIZES: [usize; 4] = [704, 320, 4, 2];

#[derive(Clone, Copy, PartialEq)]
enum Rows {
    Zero,
    /// One weight per row.
    Selecting,
    Dense,
}

/// Appends a matrix's codes and scales. Each scale is `scale` or twice that.
fn push_matrix(
    rng: &mut Rng,
    format: WeightFormat,
    [rows, columns]: [usize; 2],
    kind: Rows,
    scale: f32,
    to: &mut [Vec<u8>; 2],
) {
    let mut values =
        if kind == Rows::Dense { rng.picks(&EXACT_WEIGHTS, rows * columns) } else { vec![0.0; rows * columns] };
    if kind == Rows::Selecting {
        let shift = rng.below(columns);
        (0..rows).for_each(|row| values[row * columns + (3 * row + shift) % columns] = rng.pick(&[-1.0, 1.0]));
    }
    match format {
        WeightFormat::Mxfp4 => {
            to[0].extend(values.chunks(2).map(|pair| E2m1::from_f32(pair[0]).0 | E2m1::from_f32(pair[1]).0 << 4))
        }
        _ => to[0].extend(values.iter().map(|&value| E4m3::from_f32(value).0)),
    }
    let (scales, bytes) = ([scale, 2.0 * scale], format.scale_bytes(rows, columns));
    match format {
        WeightFormat::Fp8 => to[1].extend(Dtype::F32.encode(&rng.picks(&scales, bytes / 4))),
        _ => to[1].extend(rng.picks(&scales.map(|scale| E8m0::round_up(scale).0), bytes)),
    }
}

fn case(problem: MoeProblem, first: Rows, second: Rows) -> Moe {
    let MoeProblem { token, model_dim, inter_dim, expert, topk, weights: format, .. } = problem;
    let (rng, mut w1, mut w2) = (&mut Rng(token as u64), [Vec::new(), Vec::new()], [Vec::new(), Vec::new()]);
    let mut bias1 = Vec::new();
    for _ in 0..expert {
        // Dense gate values have a deviation under 10. Otherwise the gate is 32, and up undoes that factor.
        let (gate, scale, height) =
            if first == Rows::Dense { (first, 1.0 / 16.0, 96.0) } else { (Rows::Zero, 1.0 / 32.0, 32.0) };
        push_matrix(rng, format, [inter_dim, model_dim], gate, scale, &mut w1);
        push_matrix(rng, format, [inter_dim, model_dim], first, scale, &mut w1);
        push_matrix(rng, format, [model_dim, inter_dim], second, 1.0, &mut w2);
        bias1.extend(vec![height; inter_dim]);
        bias1.extend(rng.picks(if first == Rows::Dense { &[-2.0f32, 0.0, 0.5] } else { &[0.0] }, inter_dim));
    }
    let bias2 = (first != Rows::Dense).then(|| Guarded::of(&rng.picks(&[-1.0f32, 0.0, 0.5, 2.0], expert * model_dim)));
    let [codes, scales] = [0, 1].map(|part| [Guarded::of(&w1[part]), Guarded::of(&w2[part])]);
    let layer =
        Checkpoint { shape: problem.expert_shape(), codes, scales, biases: [Some(Guarded::of(&bias1)), bias2] }.pack();

    let one_slot = first == Rows::Dense || second == Rows::Dense;
    let live = |token: usize, column: usize| !one_slot || token % topk == column;
    let mut case = Moe::on(&layer, problem)
        .routed("exact", |token, column| if live(token, column) { rng.below(expert) as i32 } else { -1 });
    let (group, unit) = if format == WeightFormat::Fp8 { (BLOCK, 0.875) } else { (MX_GROUP, 1.0) };
    case.x.write(0, &problem.dtype.encode(&rng.exact_tokens(token, model_dim, group, unit)));
    let weights: &[f32] = if one_slot { &[0.25, 0.5, 1.0] } else { &[0.125, 0.375, 0.625, 1.0, -0.75] };
    case.topk_weight.write(0, &rng.picks(weights, token * topk));
    Moe { exact: true, ..case }
}

/// Few tokens and many, the second in f16 for every other scheme.
fn problems(sizes: [usize; 4]) -> impl Iterator<Item = MoeProblem> {
    let pair = move |(scheme, dtype): (Scheme, Dtype)| {
        [problem(scheme, 5, sizes), MoeProblem { dtype, ..problem(scheme, 150, sizes) }]
    };
    SCHEMES.into_iter().zip([Dtype::Bf16, Dtype::F16].into_iter().cycle()).flat_map(pair)
}

#[test]
fn the_first_stage_and_its_requantising_give_exact_bits() {
    let weighted = |problem: MoeProblem| MoeProblem { doweight_stage1: problem.token > 5, ..problem };
    check_all(problems(SIZES).map(|problem| case(weighted(problem), Rows::Dense, Rows::Selecting)), 2);
}

#[test]
fn the_second_stage_gives_exact_bits() {
    check_all(problems(SIZES).map(|problem| case(problem, Rows::Selecting, Rows::Dense)), 2);
}

#[test]
fn slots_are_weighted_and_summed_in_f32() {
    check_all(problems([264, 72, 7, 9]).map(|problem| case(problem, Rows::Selecting, Rows::Selecting)), 1);
}

#[test]
fn bf16_tokens_keep_all_their_bits_beside_far_larger_ones() {
    let rows = [1, 7, 8, 9, 16, 17, 24, 25, 32, 33, 50];
    let ids: Vec<i32> = (0..).zip(rows).flat_map(|(expert, rows)| std::iter::repeat_n(expert, rows)).collect();
    let cases = [A16W4, A16W8].map(|scheme| {
        let (problem, mut rng) = (problem(scheme, ids.len(), [704, 320, rows.len(), 1]), Rng(1));
        let mut case = case(problem, Rows::Selecting, Rows::Selecting).routed("all bits", |token, _| ids[token]);
        // Any significand, over twelve binades.
        let value = |_| rng.pick(&[-1.0, 1.0]) * (128 + rng.below(128)) as f32 / (128 << rng.below(12)) as f32;
        case.x.write(0, &Dtype::Bf16.encode(&(0..ids.len() * problem.model_dim).map(value).collect::<Vec<_>>()));
        case.topk_weight.write(0, &rng.picks(&[0.25f32, 0.5, 1.0], ids.len()));
        case
    });
    check_all(cases, 5);
}

#[test]
fn a_result_beyond_fp16_is_weighted_before_it_is_rounded() {
    let cases = SCHEMES.into_iter().flat_map(|scheme| {
        [3, 150].map(|tokens| {
            let problem = MoeProblem { dtype: Dtype::F16, ..problem(scheme, tokens, [256, 128, 2, 2]) };
            let mut checkpoint = Checkpoint::random(problem.expert_shape(), 1.0);
            checkpoint.biases[1] = Some(Guarded::of(&[[220_000.0f32; 256], [-70_000.0; 256]].concat()));
            let mut case = Moe::on(&checkpoint.pack(), problem).routed("beyond fp16", |_, column| column as i32);
            case.topk_weight.write(0, &[0.1f32, 0.05].repeat(tokens));
            case
        })
    });
    check_all(cases, 5);
}

#[test]
fn vllms_roundings_give_exact_bits() {
    let cases = [5, 150].map(|tokens| {
        let mut case = case(problem(FP8, tokens, SIZES), Rows::Dense, Rows::Selecting);
        let (rows, unrounded) = ([0, 1], case.reference(&[0, 1]));
        case.spec.ue8m0 = true;
        assert_ne!(case.reference(&rows), unrounded);
        case
    });
    check_all(cases, 5);
}
