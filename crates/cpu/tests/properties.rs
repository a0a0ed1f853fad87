//! Properties of the registry and the planners, and every kernel against the reference at random sizes.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use tilehone_core::accuracy::{Errors, Tolerance};
use tilehone_core::reference::{self, quantize};
use tilehone_core::*;

fn values(count: usize, deviation: f32, seed: u64) -> Vec<f32> {
    let mut values = vec![0.0; count];
    let cpu = tilehone_cpu::open().unwrap();
    cpu.harness().fill_random(MemMut::of(&mut values), Random::Normal(Dtype::F32, deviation), seed).unwrap();
    values
}

/// Every kernel, or pair of them, that this machine can run for `problem`.
fn kernels(cpu: &dyn Backend, problem: Problem) -> Vec<Kernel> {
    let entries = || cpu.catalog().entries().iter().filter(|entry| cpu.available(entry.libtype).is_ok());
    let seconds = entries().filter(|entry| entry.role == Role::MoeStage2).map(|entry| Some(entry.name.clone()));
    let seconds: Vec<_> = if matches!(problem, Problem::Moe(_)) { seconds.collect() } else { vec![None] };
    let pairs = entries().filter(|entry| entry.role != Role::MoeStage2).flat_map(|first| {
        seconds.iter().map(|name2| Kernel { libtype: first.libtype, name: first.name.clone(), name2: name2.clone() })
    });
    pairs.filter(|kernel| cpu.catalog().fits(&cpu.info().target, &problem, kernel).is_ok()).collect()
}

fn gemms(m: usize, n: usize, k: usize) -> impl Strategy<Value = GemmProblem> {
    (0..m, 1..n, 1..k, 1..4usize, 0..6).prop_map(|(m, n, k, batch, kind)| {
        let plain = GemmProblem::fp8(m, n, k, WeightLayout::Plain);
        match kind {
            0 => GemmProblem::fp8(m, n.next_multiple_of(16), k.next_multiple_of(128), WeightLayout::Preshuffled),
            1 => GemmProblem { n: n.next_multiple_of(128), k: k.next_multiple_of(128), batch, ..plain },
            2 => GemmProblem { weights: WeightFormat::Fp8Channel, ..plain },
            3 | 4 => GemmProblem { weights: WeightFormat::Unquantized, batch, ..plain },
            _ => plain,
        }
    })
}

fn moes(token: usize, eighths: usize, expert: usize, topk: usize) -> impl Strategy<Value = MoeProblem> {
    let formats = WeightFormat::ALL;
    let schemes: Vec<_> = formats.into_iter().flat_map(|w| w.activations().iter().map(move |&a| (w, a))).collect();
    let activations = select(Activation::ALL.to_vec());
    let options = (select(schemes), activations, select(vec![Dtype::Bf16, Dtype::F16]), any::<bool>());
    (0..token, 1..=eighths, 1..=eighths, 1..=expert, 1..=topk, options).prop_map(
        |(token, model, inter, expert, topk, ((weights, activations), activation, dtype, doweight_stage1))| {
            MoeProblem {
                token,
                model_dim: 8 * model,
                inter_dim: 8 * inter,
                expert,
                topk,
                activation,
                dtype,
                activations,
                weights,
                doweight_stage1,
            }
        },
    )
}

#[test]
fn every_name_is_unique_and_parses_back() {
    let catalog = tilehone_cpu::catalog();
    for (id, entry) in catalog.entries().iter().enumerate() {
        assert_eq!(Libtype::of_kernel(&entry.name), Some(entry.libtype));
        assert_eq!(catalog.entry(&entry.name).as_ref(), Some(entry));
        assert_eq!(catalog.entries().iter().position(|other| other.name == entry.name), Some(id));
    }
    assert_eq!(catalog.entry("avx2_gemm_panel_f32_7x7"), None);
}

#[test]
fn released_layouts_keep_their_sizes() {
    // Each row is padded to whole blocks, and each tensor to whole cache lines.
    let sizes = [(WeightFormat::Fp8, 237_760), (WeightFormat::Mxfp4, 126_272), (WeightFormat::Mxfp8, 245_056)];
    for (format, bytes) in sizes {
        let shape = ExpertShape { expert: 1, model_dim: 328, inter_dim: 200, format, variant: Variant::USUAL };
        let (gate, down) = (shape.gate_bytes(), shape.down_bytes());
        let tensors = [2 * gate.0, down.0, 2 * gate.1, down.1].map(|len| vec![0; len]);
        let weights = ExpertWeights::plain(shape, tensors.each_ref().map(|bytes| Mem::Host(bytes)));
        let layout = tilehone_cpu::open().unwrap().expert_layout(Stream::DEFAULT, &weights).unwrap();
        assert_eq!(layout.bytes, bytes, "{format:?}");
    }
}

#[test]
fn other_devices_get_no_cpu_kernels() {
    let problem = Problem::Gemm(GemmProblem::fp8(1, 128, 128, WeightLayout::Plain));
    for gfx in ["sm90_h100", "gfx950", ""] {
        assert_eq!(tilehone_cpu::catalog().candidates(&Target { gfx: gfx.into(), cu_num: 132 }, &problem), []);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 160, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn candidates_fit_are_sorted_and_cover_each_libtype(
        problem in prop_oneof![
            gemms(1 << 24, 1 << 20, 1 << 20).prop_map(Problem::Gemm),
            gemms(40, 300, 300).prop_map(Problem::Gemm),
            moes(1 << 24, 1 << 14, 1024, 32).prop_map(Problem::Moe),
            moes(9, 40, 9, 9).prop_map(Problem::Moe),
        ],
        gfx in select(vec!["x86_avx2", "x86_sse2", "aarch64_neon"]),
        cu_num in 0..200usize,
    ) {
        let (catalog, target) = (tilehone_cpu::catalog(), Target { gfx: gfx.into(), cu_num });
        let candidates = catalog.candidates(&target, &problem);
        prop_assert!(candidates.is_sorted_by(|a, b| 0.0 < a.predicted_us && a.predicted_us <= b.predicted_us));
        for candidate in &candidates {
            prop_assert_eq!(catalog.fits(&target, &problem.with_tokens(1), &candidate.kernel), Ok(()));
        }
        for libtype in catalog.libtypes(&target) {
            prop_assert!(candidates.iter().any(|candidate| candidate.kernel.libtype == libtype));
        }
    }

    #[test]
    fn a_gemm_needs_at_most_64_mb(problem in gemms(1 << 24, 1 << 20, 1 << 20), pick: Index) {
        let cpu = tilehone_cpu::open()?;
        let plan = cpu.plan(&Spec::Gemm(GemmSpec::tuned(problem)), pick.get(&kernels(&*cpu, Problem::Gemm(problem))))?;
        prop_assert!(plan.workspace_bytes() <= 64_000_000);
    }

    #[test]
    fn any_gemm_kernel_matches_the_reference(problem in gemms(150, 600, 700), few in 0..4usize, pick: Index, seed: u64) {
        let problem @ GemmProblem { m, n, k, batch, weights, .. } = GemmProblem { m: problem.m >> (2 * few), ..problem };
        let cpu = tilehone_cpu::open()?;
        let scheme = weights.scheme_of(Variant::for_tokens(weights, Dtype::F16));
        let x_scheme = problem.token_scheme(false).unwrap_or(scheme);
        let x = quantize(x_scheme, &values(m * batch * k, 1.0, seed), k);
        let w = quantize(scheme, &values(batch * n * k, 0.05, !seed), k);
        let (mut packed, mut input) = (w.codes.clone(), GemmInput::Values(Dtype::F16));
        if weights != WeightFormat::Unquantized {
            (packed, input) = (vec![0xFF; batch * n * problem.padded_k()], GemmInput::row_major(&problem));
            cpu.pack_linear(Stream::DEFAULT, batch * n, k, Mem::Host(&w.codes), MemMut::Host(&mut packed))?;
        }
        if problem.layout == WeightLayout::Preshuffled {
            packed = Shuffle::weights(16, k).apply(&packed);
        }
        let spec = GemmSpec { input, out: Dtype::F16, ..GemmSpec::tuned(problem) };
        let kernel = pick.get(&kernels(&*cpu, Problem::Gemm(problem))).clone();
        let plan = cpu.plan(&Spec::Gemm(spec), &kernel)?;
        let mut out = vec![0xFF; m * batch * n * 2];
        plan.run(Stream::DEFAULT, Args::Gemm(GemmArgs {
            x: Mem::Host(&x.codes),
            x_scale: (weights != WeightFormat::Unquantized).then_some(Mem::Host(&x.scales)),
            w: Mem::Host(&packed),
            w_scale: Mem::Host(&w.scales),
            bias: None,
            out: MemMut::Host(&mut out),
            workspace: MemMut::Host(&mut vec![0xFF; plan.workspace_bytes()]),
        }))?;
        // Every part of a token meets every matrix here, and only its own is kept.
        let all = reference::gemm(&reference::product, &w.matrix(), &x.dequantize(), k, None)?;
        let want: Vec<_> = all.chunks(batch * n).enumerate().flat_map(|(part, row)| &row[part % batch * n..][..n]).copied().collect();
        let errors = Errors::measure(&Dtype::F16.decode(&out), &want, n);
        prop_assert!(Tolerance::GEMM.admits(&errors), "{kernel}: {errors}");
    }

    #[test]
    fn any_moe_kernel_matches_the_reference(problem in moes(40, 40, 5, 4), pick: Index, variant: Index, seed: u64) {
        let MoeProblem { token, model_dim, inter_dim, expert, topk, dtype, .. } = problem;
        let cpu = tilehone_cpu::open()?;
        let variants: Vec<_> = Variant::all(problem.weights).filter(|variant| variant.half == problem.expert_shape().variant.half).collect();
        let shape = ExpertShape { variant: *variant.get(&variants), ..problem.expert_shape() };
        let stack = |count: usize, rows: usize, columns: usize| {
            let values = values(count * rows * columns, (columns as f32).powf(-0.5), seed ^ count as u64);
            let parts = values.chunks(rows * columns).map(|part| quantize(shape.scheme(), part, columns));
            let (codes, scales): (Vec<_>, Vec<_>) = parts.map(|part| (part.codes, part.scales)).unzip();
            (codes.concat(), scales.concat())
        };
        let (w1, w2) = (stack(2 * expert, inter_dim, model_dim), stack(expert, model_dim, inter_dim));
        let (bias1, bias2) = (values(expert * 2 * inter_dim, 0.3, 1), values(expert * model_dim, 0.1, 2));
        let [w1, w1_scale, w2, w2_scale] = [&w1.0, &w1.1, &w2.0, &w2.1].map(|bytes| Mem::Host(bytes));
        let zeros = [w1_scale, w2_scale].map(|scales| Vec::from_iter(values(scales.len() / 2, 2.0, 4).iter().map(|draw| (draw + 8.0) as u8)));
        let [w1_zero, w2_zero] = zeros.each_ref().map(|zeros| shape.variant.zero_points.then_some(Mem::Host(zeros)));
        let global_scales = [values(2 * expert, 1.0, 5), values(expert, 1.0, 6)];
        let [w1_global_scale, w2_global_scale] = global_scales.each_ref().map(|scales| shape.format.has_global_scale().then_some(Mem::of(scales)));
        let weights = ExpertWeights {
            shape, w1, w2, w1_scale, w2_scale, w1_zero, w2_zero, w1_global_scale, w2_global_scale,
            bias1: Some(Mem::of(&bias1)),
            bias2: Some(Mem::of(&bias2)),
        };
        let layout = cpu.expert_layout(Stream::DEFAULT, &weights)?;
        let mut packed = vec![0xFF; layout.bytes];
        cpu.pack_experts(Stream::DEFAULT, &weights, &layout, MemMut::Host(&mut packed))?;

        let spec = MoeSpec::timed(problem, layout);
        let kernel = pick.get(&kernels(&*cpu, Problem::Moe(problem))).clone();
        let longest = MoeSpec { problem: MoeProblem { token: 1 << 24, ..problem }, ..spec };
        prop_assert!(cpu.plan(&Spec::Moe(longest), &kernel)?.workspace_bytes() < 300 << 20);
        let plan = cpu.plan(&Spec::Moe(spec), &kernel)?;
        let x = dtype.encode(&values(token * model_dim, 1.0, !seed));
        let topk_weight = values(token * topk, 0.5, 3);
        let ids: Vec<_> = values(token * topk, 2.0, seed).iter().map(|draw| (draw + 2.0) as i32).collect();
        let mut out = vec![0xFF; x.len()];
        plan.run(Stream::DEFAULT, Args::Moe(MoeArgs {
            x: Mem::Host(&x),
            weights: Mem::Host(&packed),
            topk_weight: Mem::of(&topk_weight),
            topk_ids: Mem::of(&ids),
            filter: None,
            out: MemMut::Host(&mut out),
            workspace: MemMut::Host(&mut vec![0xFF; plan.workspace_bytes()]),
        }, None, Stages::Both))?;
        let layer = reference::Moe { spec: &spec, weights: &weights, bias1: Some(&bias1), bias2: Some(&bias2), filter: &[] };
        let want = layer.run(&reference::product, &dtype.decode(&x), &topk_weight, &ids)?;
        let errors = Errors::measure(&dtype.decode(&out), &want, model_dim);
        prop_assert!(problem.tolerance().admits(&errors), "{kernel}: {errors}");
    }
}
