//! Random routings for a MoE.

use fastrand::Rng;
use tilehone_core::MoeProblem;

/// One call's `topk_ids` and `topk_weight`.
pub(super) struct Routing {
    pub ids: Vec<i32>,
    pub weights: Vec<f32>,
}

impl Routing {
    /// Sends each token to distinct experts, and to the shared one last where the sizes imply one.
    ///
    /// A skewed draw sends half of the choices to an eighth of the experts, and a fair part to the very first.
    pub fn draw(problem: &MoeProblem, skewed: bool, rng: &mut Rng) -> Self {
        let shared = usize::from(problem.has_shared_expert());
        let (routed, choices) = (problem.expert - shared, problem.topk - shared);
        let favourite = rng.usize(..routed);
        let mut ids = Vec::with_capacity(problem.token * problem.topk);
        let mut weights = Vec::with_capacity(ids.capacity());
        let mut last_token = vec![usize::MAX; routed];
        for token in 0..problem.token {
            for choice in 0..choices {
                let uniform = rng.f64();
                let rank = (if skewed { uniform.powi(3) } else { uniform } * routed as f64) as usize;
                let mut expert = (favourite + rank) % routed;
                while choice < routed && last_token[expert] == token {
                    expert = (expert + 1) % routed;
                }
                last_token[expert] = token;
                ids.push(expert as i32);
            }
            ids.extend(std::iter::repeat_n(routed as i32, shared));
            weights.extend((0..problem.topk).map(|_| (0.5 + rng.f32()) / problem.topk as f32));
        }
        Self { ids, weights }
    }

    /// How many experts get a token.
    pub fn experts_used(&self, experts: usize) -> usize {
        let mut used = vec![false; experts];
        self.ids.iter().for_each(|&id| used[id as usize] = true);
        used.into_iter().filter(|&used| used).count()
    }
}

#[cfg(test)]
mod tests {
    use tilehone_core::{Activation, ActivationFormat, Dtype, WeightFormat};

    use super::*;

    fn draw(token: usize, expert: usize, topk: usize, skewed: bool) -> Routing {
        let problem = MoeProblem {
            token,
            model_dim: 128,
            inter_dim: 128,
            expert,
            topk,
            activation: Activation::Silu,
            dtype: Dtype::Bf16,
            activations: ActivationFormat::Fp8,
            weights: WeightFormat::Fp8,
            doweight_stage1: false,
        };
        Routing::draw(&problem, skewed, &mut Rng::with_seed(7))
    }

    fn loads(routing: &Routing, experts: i32) -> Vec<usize> {
        (0..experts).map(|expert| routing.ids.iter().filter(|&&id| id == expert).count()).collect()
    }

    #[test]
    fn a_token_has_distinct_experts_and_the_shared_one_last() {
        for skewed in [false, true] {
            for ids in draw(200, 257, 9, skewed).ids.chunks(9) {
                assert_eq!(ids[8], 256);
                assert!((0..8).all(|slot| (0..256).contains(&ids[slot]) && !ids[..slot].contains(&ids[slot])));
            }
        }
    }

    #[test]
    fn an_even_draw_is_even_and_a_skewed_one_is_not() {
        let (even, skewed) = (loads(&draw(4096, 128, 8, false), 128), loads(&draw(4096, 128, 8, true), 128));
        assert!(even.iter().all(|load| (190..330).contains(load)), "{even:?}");
        assert!(skewed.iter().any(|&load| load > 8 * 256), "{skewed:?}");
    }

    #[test]
    fn more_slots_than_experts_repeat_experts() {
        let routing = draw(3, 2, 4, false);
        assert_eq!((routing.ids.len(), routing.experts_used(2)), (12, 2));
    }
}
