//! Routing one token.

use super::{Router, Score};

/// Each expert's score.
pub fn scores(score: Score, logits: &[f32]) -> Vec<f32> {
    let each = |function: &dyn Fn(f32) -> f32| Vec::from_iter(logits.iter().map(|&logit| function(logit)));
    match score {
        Score::Sigmoid => each(&|logit| 1.0 / (1.0 + (-logit).exp())),
        // Past 20, softplus is its argument in f32.
        Score::SqrtSoftplus => each(&|logit| if logit > 20.0 { logit } else { logit.exp().ln_1p() }.sqrt()),
        Score::Softmax => {
            let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let sum: f32 = each(&|logit| (logit - largest).exp()).iter().sum();
            each(&|logit| (logit - largest).exp() / sum)
        }
    }
}

/// The `count` best of `among`, best first.
fn best(values: &[f32], among: impl Iterator<Item = usize>, count: usize) -> Vec<usize> {
    // Adding zero makes both zeros alike.
    let key = |&index: &usize| if values[index].is_nan() { f32::NAN.copysign(-1.0) } else { values[index] + 0.0 };
    let mut order = Vec::from_iter(among);
    order.sort_by(|left, right| key(right).total_cmp(&key(left)));
    order.truncate(count);
    order
}

/// A token's experts, best first, each with its weight. `bias` is empty if the router has none.
pub fn route(router: &Router, logits: &[f32], bias: &[f32]) -> Vec<(usize, f32)> {
    let (scores, size) = (scores(router.score, logits), router.experts / router.groups);
    let mut choices = scores.clone();
    choices.iter_mut().zip(bias).for_each(|(choice, bias)| *choice += bias);

    let leaders = 1 + usize::from(router.biased);
    let standing = |group: &[f32]| best(group, 0..size, leaders).into_iter().map(|index| group[index]).sum();
    let standings: Vec<f32> = choices.chunks(size).map(standing).collect();
    let groups = best(&standings, 0..router.groups, router.topk_groups);
    let chosen = best(&choices, (0..router.experts).filter(|expert| groups.contains(&(expert / size))), router.topk);

    let sum: f32 = chosen.iter().map(|&expert| scores[expert]).sum();
    let divisor = if router.renormalize && sum != 0.0 { sum } else { 1.0 };
    chosen.into_iter().map(|expert| (expert, scores[expert] / divisor * router.scale)).collect()
}
