//! Routing, alone and within a MoE.

use tilehone_core::*;

use crate::support::kernels::{for_few_tokens, side_by_side};
use crate::support::memory::Guarded;
use crate::support::moe::{FP8, INT4, Moe, integers, problem};
use crate::support::run::breach;
use crate::support::{Rng, device};

/// Those of Qwen3, Kimi K2.5, DeepSeek-V3, V2 and V4, and the smallest, the largest and a ragged one.
fn routers() -> Vec<Router> {
    let sigmoid =
        |experts, topk| Router { score: Score::Sigmoid, biased: true, scale: 2.5, ..Router::new(experts, topk) };
    vec![
        Router { dtype: Dtype::Bf16, ..Router::new(128, 8) },
        Router { padded: true, ..sigmoid(384, 8) },
        Router { groups: 8, topk_groups: 4, ..sigmoid(256, 8) },
        Router { groups: 8, topk_groups: 3, renormalize: false, scale: 16.0, ..Router::new(160, 6) },
        Router { score: Score::SqrtSoftplus, ..sigmoid(384, 6) },
        Router::new(1, 1),
        sigmoid(1024, 32),
        Router { groups: 5, topk_groups: 2, dtype: Dtype::F16, renormalize: false, ..sigmoid(70, 3) },
    ]
}

struct Inputs {
    router: Router,
    logits: Guarded,
    bias: Guarded,
    /// Every third token, if the router is padded.
    padding: Option<Guarded>,
}

impl Inputs {
    fn new(router: Router, logits: &[f32], bias: &[f32]) -> Self {
        let bias = Guarded::of(if router.biased { bias } else { &[] });
        let padding = Vec::from_iter((0..logits.len() / router.experts).map(|token| u8::from(token % 3 == 2)));
        let padding = router.padded.then(|| Guarded::of(&padding));
        Self { router, logits: Guarded::of(&router.dtype.encode(logits)), bias, padding }
    }

    /// Logits and biases from a few values each, so that ties are common and exact, and no other choice is close.
    fn coarse(router: Router, tokens: usize) -> Self {
        let (mut rng, values) = (Rng(router.experts as u64), Vec::from_iter((-20..20).map(|step| step as f32 / 8.0)));
        Self::new(router, &rng.picks(&values, tokens * router.experts), &rng.picks(&[0.0, 0.171], router.experts))
    }

    fn tokens(&self) -> usize {
        self.logits.mem().len() / self.router.row_bytes()
    }

    fn route(&self) -> [Guarded; 2] {
        let [mut weights, mut ids] = [(); 2].map(|()| Guarded::new(self.tokens() * self.router.topk * 4));
        let bias = self.router.biased.then(|| self.bias.mem());
        let mut args = RouteArgs::new(self.logits.mem(), bias, weights.mem_mut(), ids.mem_mut());
        args.padding = self.padding.as_ref().map(Guarded::mem);
        device().route(Stream::DEFAULT, &self.router, self.tokens(), args).unwrap();
        assert_eq!(breach([("topk_weight", &weights), ("topk_ids", &ids)]), None);
        [weights, ids]
    }

    fn check(&self) {
        let ([weights, ids], router) = (self.route(), &self.router);
        let (logits, bias) = (self.logits.values(router.dtype), self.bias.values(Dtype::F32));
        let want = logits.chunks(router.experts).flat_map(|logits| reference::route(router, logits, &bias));
        let got = integers(&ids.bytes()).into_iter().zip(weights.values(Dtype::F32));
        for (slot, (got, want)) in got.zip(want).enumerate() {
            let is_padding = router.padded && slot / router.topk % 3 == 2;
            let want = if is_padding { (-1, 0.0) } else { (want.0 as i32, want.1) };
            let is_close = (got.1 - want.1).abs() <= 1e-5 * want.1.abs() + 1e-30 || (got.1.is_nan() && want.1.is_nan());
            assert!(got.0 == want.0 && is_close, "{router:?}: slot {slot} has {got:?}, not {want:?}");
        }
    }
}

#[test]
fn every_router_gives_the_references_experts_and_weights() {
    side_by_side(&routers(), |&router| [0, 1, 5, 67].map(|tokens| Inputs::coarse(router, tokens).check()));
}

#[test]
fn ties_go_to_the_lower_index_and_nan_comes_last() {
    side_by_side(&routers(), |&router| {
        let (size, zeros) = (router.experts, vec![0.0; router.experts]);
        let first = Inputs::new(router, &zeros, &zeros).route();
        assert_eq!(integers(&first[1].bytes()), Vec::from_iter(0..router.topk as i32));
        let row = |values: [f32; 3]| Vec::from_iter((0..size).map(|expert| values[expert % 3]));
        let rows = [[f32::NAN; 3], [f32::NAN, 1.0, -0.0], [f32::NEG_INFINITY, -200.0, 3.0], [200.0, 0.0, -200.0]];
        Inputs::new(router, &rows.map(row).concat(), &zeros).check();
    });
}

#[test]
fn a_moe_that_routes_has_the_bits_of_one_that_is_routed() {
    let calls = routers().into_iter().zip([FP8, INT4].repeat(4)).take(4);
    let calls = Vec::from_iter(calls.flat_map(|call| [1, 8, 70].map(|tokens| (call, tokens))));
    side_by_side(&calls, |&((router, scheme), tokens)| {
        // A quarter of the experts are local.
        let map = Vec::from_iter((0..router.experts as i32).map(|id| if id % 4 == 0 { id / 4 } else { -1 }));
        let problem = problem(scheme, tokens, [512, 128, router.experts / 4, router.topk]);
        let (mut case, inputs) =
            (Moe::random(problem).filtered(ExpertFilter::Map, &map), Inputs::coarse(router, tokens));
        [case.topk_weight, case.topk_ids] = inputs.route();
        for kernel in for_few_tokens(&Problem::Moe(problem)) {
            let result = |router: Option<Router>| {
                let plan = device().plan(&Spec::Moe(MoeSpec { router, ..case.spec }), &kernel).unwrap();
                let [mut out, mut space] = [tokens * 512 * 2, plan.workspace_bytes()].map(Guarded::new);
                let mut args = case.args(out.mem_mut(), space.mem_mut());
                if router.is_some() {
                    (args.topk_ids, args.topk_weight) = (inputs.logits.mem(), inputs.bias.mem());
                }
                let padding = router.and(inputs.padding.as_ref()).map(Guarded::mem);
                plan.run(Stream::DEFAULT, Args::Moe(args, padding, Stages::Both)).unwrap();
                assert_eq!(breach([("out", &out), ("workspace", &space)]), None);
                out.bytes()
            };
            assert!(result(Some(router)) == result(None), "{kernel} | {case} | {router:?}");
        }
    });
}

#[test]
fn an_impossible_router_is_refused_by_name() {
    let usual = Router::new(8, 2);
    for (router, name) in [
        (Router::new(8, 9), "topk"),
        (Router::new(8, 0), "topk"),
        (Router::new(1025, 1), "logits"),
        (Router { groups: 3, ..usual }, "groups"),
        (Router { groups: 0, ..usual }, "groups"),
        (Router { groups: 8, topk_groups: 2, biased: true, ..usual }, "groups"),
        (Router { groups: 2, topk_groups: 3, ..usual }, "topk_groups"),
        (Router { groups: 8, ..usual }, "topk"),
        (Router { scale: f32::NAN, ..usual }, "scale"),
    ] {
        let args = RouteArgs::new(Mem::Host(&[]), None, MemMut::Host(&mut []), MemMut::Host(&mut []));
        let error = device().route(Stream::DEFAULT, &router, 0, args).unwrap_err().to_string();
        assert!(error.contains(&format!("`{name}`")), "{error}");
    }
}
