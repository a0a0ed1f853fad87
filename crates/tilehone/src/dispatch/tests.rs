use std::fs;

use tilehone_core::{
    Activation, ActivationFormat, Args, Dtype, ExpertLayout, GemmProblem, MoeProblem, MoeSpec, Place, Stream,
    WeightFormat, WeightLayout,
};

use super::*;
use crate::backends::open_backend;

const fn gemm(m: usize) -> Problem {
    Problem::Gemm(GemmProblem::fp8(m, 384, 640, WeightLayout::Plain))
}

/// A plan that does nothing.
struct Idle;

impl Plan for Idle {
    fn workspace_bytes(&self) -> usize {
        0
    }

    fn run(&self, _: Stream, _: Args<'_>) -> Result<()> {
        Ok(())
    }
}

/// A call at M=64 that any kernel suits and plans.
fn call() -> Call<'static> {
    Call {
        problem: gemm(64),
        is_optional: false,
        local_tokens: None,
        local_part: None,
        slow_path: None,
        suits: &|_| true,
        plan: &|_| Ok(Box::new(Idle)),
    }
}

/// The CPU, with three of its kernels, best first.
struct Bench {
    backend: Arc<dyn Backend>,
    kernels: Vec<Kernel>,
}

impl Bench {
    fn new() -> Self {
        let backend = open_backend(Place::Host).unwrap();
        let candidates = backend.catalog().candidates(&backend.info().target, &gemm(64));
        let kernels = candidates.into_iter().map(|candidate| candidate.kernel).take(3).collect();
        Self { backend, kernels }
    }

    /// Rows at M=64, each a kernel and a tag.
    fn settings(&self, rows: &[(&str, &str)]) -> Settings {
        self.settings_at(&Vec::from_iter(rows.iter().map(|&(name, tag)| (64, name, tag))))
    }

    fn settings_at(&self, rows: &[(usize, &str, &str)]) -> Settings {
        let Target { gfx, cu_num } = &self.backend.info().target;
        let mut text = String::from("gfx,cu_num,M,N,K,libtype,kernelId,splitK,us,kernelName,tflops,bw,errRatio,_tag\n");
        for (m, name, tag) in rows {
            let libtype = name.split('_').next().unwrap();
            text += &format!("{gfx},{cu_num},{m},384,640,{libtype},0,0,9.0,{name},1,1,0.0,{tag}\n");
        }
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("a8w8_blockscale_tuned_gemm.csv"), text).unwrap();
        crate::Tables::read(&[folder.path()]).unwrap().into()
    }

    fn winner_and_fallback(&self) -> Settings {
        self.settings(&[(&self.kernels[1].name, ""), (&self.kernels[2].name, "fallback")])
    }

    fn choose(&self, settings: &Settings, m: usize, refused: &[&Kernel]) -> Result<Choice> {
        let planner = |kernel: &Kernel| match refused.contains(&kernel) {
            true => Err(Error::Unsupported("it takes no bias".into())),
            false => (call().plan)(kernel),
        };
        self.dispatch(settings, &Call { problem: gemm(m), plan: &planner, ..call() })
    }

    fn dispatch(&self, settings: &Settings, call: &Call<'_>) -> Result<Choice> {
        Ok(Dispatcher::new(settings.clone()).plan(&*self.backend, call)?.choice)
    }
}

#[test]
fn a_refused_call_goes_to_the_fallback_row_and_then_down_the_candidates() {
    let bench = Bench::new();
    let (settings, [best, winner, fallback]) = (bench.winner_and_fallback(), [0, 1, 2].map(|i| &bench.kernels[i]));
    let outcome = |refused: &[&Kernel]| {
        let choice = bench.choose(&settings, 64, refused).unwrap();
        (choice.step, choice.kernel, choice.fallback)
    };
    assert_eq!(outcome(&[]), (Step::Exact, winner.clone(), false));
    assert_eq!(outcome(&[winner]), (Step::Exact, fallback.clone(), true));
    assert_eq!(outcome(&[winner, fallback]), (Step::Default, best.clone(), false));
    assert_eq!(bench.choose(&Settings::default(), 64, &[best]).unwrap().kernel, *winner);
}

#[test]
fn a_row_that_would_be_slow_on_the_call_gives_way_only_to_another_tuned_row() {
    let bench = Bench::new();
    let [winner, fallback] = [1, 2].map(|i| bench.kernels[i].clone());
    let chosen = |settings: Settings| {
        let choice = bench.dispatch(&settings, &Call { suits: &|kernel| *kernel != winner, ..call() });
        choice.map(|choice| (choice.step, choice.kernel))
    };
    assert_eq!(chosen(bench.winner_and_fallback()), Ok((Step::Exact, fallback)));
    assert_eq!(chosen(bench.settings(&[(&winner.name, "")])), Ok((Step::Exact, winner.clone())));
}

#[test]
fn a_row_with_an_unknown_kernel_is_passed_over() {
    let bench = Bench::new();
    let choice = bench.choose(&bench.settings(&[("portable_gone", "")]), 64, &[]).unwrap();
    assert_eq!((choice.step, choice.origin), (Step::Default, None));
}

#[test]
fn a_compile_error_is_reported_rather_than_hidden_by_a_slower_kernel() {
    let bench = Bench::new();
    let planner = |kernel: &Kernel| match *kernel == bench.kernels[1] {
        true => Err(Error::Compile("spills".into())),
        false => (call().plan)(kernel),
    };
    let error = bench.dispatch(&bench.winner_and_fallback(), &Call { plan: &planner, ..call() }).unwrap_err();
    assert_eq!(error, Error::Compile("spills".into()));
}

#[test]
fn when_no_kernel_plans_the_error_gives_their_reasons() {
    let planner = |_: &Kernel| Err(Error::Unavailable("no NVRTC".into()));
    let error = Bench::new().dispatch(&Settings::default(), &Call { plan: &planner, ..call() }).unwrap_err();
    assert!(matches!(&error, Error::Unavailable(text) if text.contains("portable: no NVRTC")), "{error}");
}

#[test]
fn strict_mode_refuses_whatever_would_run_untuned_and_says_why() {
    let bench = Bench::new();
    let strict = Settings { strict: true, ..bench.winner_and_fallback() };
    assert_eq!(bench.choose(&strict, 33, &[]).unwrap().step, Step::Padded);
    let refusal = |m, refused: &[&Kernel]| match bench.choose(&strict, m, refused) {
        Err(Error::Untuned(text)) => text,
        other => panic!("{other:?}"),
    };
    assert!(refusal(512, &[]).contains("M is 64, not 512"));
    assert!(refusal(64, &[&bench.kernels[1], &bench.kernels[2]]).contains("cannot run this call: it takes no bias"));
}

#[test]
fn a_call_whose_row_is_optional_is_no_miss() {
    let (bench, folder) = (Bench::new(), tempfile::tempdir().unwrap());
    let dispatcher =
        Dispatcher::new(Settings { strict: true, record: Some(folder.path().into()), ..Settings::default() });
    let is_served = |weights, batch, is_optional| {
        let problem =
            Problem::Gemm(GemmProblem { weights, batch, ..GemmProblem::fp8(4, 384, 640, WeightLayout::Plain) });
        let planned = dispatcher.plan(&*bench.backend, &Call { problem, is_optional, ..call() });
        planned.map(|planned| planned.counters.unwrap().add(planned.choice.step)).is_ok()
    };
    assert!(is_served(WeightFormat::Unquantized, 1, false) && is_served(WeightFormat::Unquantized, 8, false));
    assert!(is_served(WeightFormat::Fp8, 2, false));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    assert!(!is_served(WeightFormat::Fp8Channel, 1, false) && is_served(WeightFormat::Fp8Channel, 1, true));
    assert!(folder.path().join("a8w8_untuned_gemm.csv").exists());
    let stats = dispatcher.counters().read();
    assert_eq!((stats[Step::Default], stats.untuned()), (4, 0));
}

#[test]
fn a_rank_s_share_of_the_experts_gives_its_local_tokens() {
    let spec = |token, filter| {
        let problem = MoeProblem {
            token,
            model_dim: 7168,
            inter_dim: 2048,
            expert: 48,
            topk: 8,
            activation: Activation::Silu,
            dtype: Dtype::Bf16,
            activations: ActivationFormat::Fp8,
            weights: WeightFormat::Fp8,
            doweight_stage1: false,
        };
        let layout =
            ExpertLayout { shape: problem.expert_shape(), bias1: false, bias2: false, folded: false, bytes: 0 };
        Spec::Moe(MoeSpec { filter, ..MoeSpec::timed(problem, layout) })
    };
    let local = |token, filter| local_tokens(&spec(token, filter));
    let slots = |token| match local_part(&spec(token, ExpertFilter::Map(384))) {
        Some(Problem::Moe(part)) => Some(part.token * part.topk),
        _ => None,
    };
    assert_eq!([0, 1, 4, 8].map(slots), [None, Some(1), Some(4), None]);
    assert_eq!(
        [1024, 9, 2, 1, 0].map(|token| local(token, ExpertFilter::Map(384))),
        [Some(128), Some(2), Some(1), None, None]
    );
    assert_eq!(local(1024, ExpertFilter::Mask(385)), Some(128));
    assert_eq!(
        [ExpertFilter::None, ExpertFilter::Map(48), ExpertFilter::Map(8)].map(|filter| local(64, filter)),
        [None; 3]
    );
}

#[test]
fn local_tokens_choose_the_kernel_and_the_call_s_own_key_says_whether_it_is_a_hit() {
    let bench = Bench::new();
    let [small, large] = [1, 2].map(|i| bench.kernels[i].name.as_str());
    let parallel = Call { problem: gemm(512), local_tokens: Some(64), ..call() };
    let chosen = |rows: &[(usize, &str, &str)], strict| {
        let choice = bench.dispatch(&Settings { strict, ..bench.settings_at(rows) }, &parallel);
        choice.map(|choice| (choice.step, choice.kernel.name))
    };
    assert_eq!(chosen(&[(64, small, ""), (512, large, "")], true), Ok((Step::Exact, small.into())));
    assert_eq!(chosen(&[(1, small, ""), (512, large, "")], true), Ok((Step::Exact, large.into())));
    assert_eq!(chosen(&[(64, small, "")], false), Ok((Step::Nearest, small.into())));
    assert!(matches!(chosen(&[(64, small, "")], true), Err(Error::Untuned(text)) if text.contains("M=512")));
    assert_eq!(chosen(&[(32, small, ""), (400, large, "")], false), Ok((Step::Nearest, small.into())));

    let default = |m, local_tokens| {
        bench.dispatch(&Settings::default(), &Call { problem: gemm(m), local_tokens, ..call() }).unwrap().kernel
    };
    assert_eq!(default(4096, Some(1)), default(1, None));
    assert_ne!(default(4096, Some(1)), default(4096, None));
}

#[test]
fn an_empty_batch_needs_no_row() {
    assert!(Bench::new().choose(&Settings { strict: true, ..Settings::default() }, 0, &[]).is_ok());
}

#[test]
fn a_miss_is_recorded_once_at_the_token_count_whose_row_serves_it() {
    let (bench, folder) = (Bench::new(), tempfile::tempdir().unwrap());
    let record = folder.path().join("new");
    let settings = Settings { strict: true, record: Some(record.clone()), ..bench.winner_and_fallback() };
    let served = [512, 64, 3, 300].map(|m| bench.choose(&settings, m, &[]).is_ok());
    assert_eq!(served, [false, true, false, false]);
    let list = fs::read_to_string(record.join("a8w8_blockscale_untuned_gemm.csv")).unwrap();
    assert_eq!(list, "M,N,K\n512,384,640\n4,384,640\n");
}

#[test]
fn a_slow_path_is_said_once_and_never_counted_as_its_row() {
    let bench = Bench::new();
    let dispatcher = Dispatcher::new(Settings { strict: true, ..bench.winner_and_fallback() });
    let lines = Arc::new(Mutex::new(Vec::new()));
    let sink = Arc::clone(&lines);
    let log =
        crate::log::subscriber(tracing::Level::INFO.into(), move |_, line| sink.lock().unwrap().push(line.to_owned()));
    let step = |m, slow_path| {
        dispatcher.plan(&*bench.backend, &Call { problem: gemm(m), slow_path, ..call() }).unwrap().choice.step
    };
    let steps = tracing::subscriber::with_default(log, || [64, 64, 40].map(|m| step(m, Some("its scales are odd"))));
    assert_eq!(steps, [Step::Nearest; 3]);
    assert!(matches!(&lines.lock().unwrap()[..], [line] if line.ends_with("counts as untuned: its scales are odd")));
    assert_eq!(step(64, None), Step::Exact);
}

#[test]
fn a_logged_miss_reads_back_as_the_key_to_tune() {
    let lines = Arc::new(Mutex::new(Vec::new()));
    let sink = Arc::clone(&lines);
    let log =
        crate::log::subscriber(tracing::Level::WARN.into(), move |_, line| sink.lock().unwrap().push(line.to_owned()));
    let weights = WeightFormat::Fp8Channel;
    let problem = Problem::Gemm(GemmProblem { weights, ..GemmProblem::fp8(37, 384, 640, WeightLayout::Plain) });
    let plan = || Bench::new().dispatch(&Settings::default(), &Call { problem, ..call() }).unwrap();
    tracing::subscriber::with_default(log, plan);
    let seen = tilehone_models::parse_log_line(&lines.lock().unwrap()[0]).remove(0).unwrap();
    let key = Key::new(seen.family.parse().unwrap(), seen.key.iter().map(|(_, cell)| cell));
    assert_eq!(key, Ok(Key::from(&problem.with_tokens(64))));
}
