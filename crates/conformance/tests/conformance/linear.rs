//! GEMMs on 16-bit and per-channel FP8 weights, and batches. Rows narrower than 64 get exact inputs.

use tilehone_core::Dtype::{Bf16, F16, F32};
use tilehone_core::*;

use crate::operands::{Pick, misalign, wrong_gemm_operands_are_named};
use crate::ordering::{chain, new_stream, repeat_on_two_streams, replay};
use crate::support::gemm::{Gemm, row_major};
use crate::support::kernels::{sampled, spread};
use crate::support::memory::Guarded;
use crate::support::report::Report;
use crate::support::run::{Case, check_all, check_chosen, plan};
use crate::support::{Rng, device, for_each, on_cpu};

for_each! {
    [
        bf16: Layers(WeightFormat::Unquantized, 1),
        bf16_batched: Layers(WeightFormat::Unquantized, 3),
        fp8_channel: Layers(WeightFormat::Fp8Channel, 1),
        fp8_batched: Layers(WeightFormat::Fp8, 3),
    ]
    [
        exact_inputs_give_exact_bits,
        kernels_from_all_over_the_registry_are_exact_at_every_edge,
        model_sized_layers_are_right,
        sizes_need_not_be_whole_blocks,
        one_kernel_serves_every_token_count,
        bias_of_any_type_is_added_before_the_one_rounding,
        tokens_and_scales_are_read_by_their_strides,
        one_signed_data_keeps_the_limit,
        nan_spoils_what_it_touches_and_no_more,
        wrong_operands_are_handled_or_named,
        graphs_and_threads_repeat_the_bits,
        a_call_waits_for_the_one_that_writes_its_input,
    ]
}

/// A format of weights, and the size of their batch.
#[derive(Clone, Copy)]
struct Layers(WeightFormat, usize);

const BF16: Layers = Layers(WeightFormat::Unquantized, 1);

impl Layers {
    fn is_quantized(self) -> bool {
        self.0 != WeightFormat::Unquantized
    }

    /// The call that the tuner times. A batch of FP8 is widened to whole blocks, which it needs.
    fn tuned(self, m: usize, n: usize, k: usize) -> GemmSpec {
        let Self(weights, batch) = self;
        let [n, k] = [n, k].map(|size| if weights == WeightFormat::Fp8 { size.next_multiple_of(BLOCK) } else { size });
        GemmSpec::tuned(GemmProblem { weights, batch, ..GemmProblem::fp8(m, n, k, WeightLayout::Plain) })
    }

    /// `linear` on 16-bit tokens.
    fn linear(self, m: usize, n: usize, k: usize, dtype: Dtype) -> GemmSpec {
        GemmSpec { input: GemmInput::Values(dtype), out: dtype, ..self.tuned(m, n, k) }
    }

    /// The tuned call, and another with the other form or type of tokens.
    fn both(self, m: usize, n: usize, k: usize) -> [GemmSpec; 2] {
        [self.tuned(m, n, k), self.linear(m, n, k, if self.is_quantized() { Bf16 } else { F16 })]
    }
}

fn exact_inputs_give_exact_bits(layers: Layers) {
    let sizes = [(0, 128, 128), (1, 256, 128), (5, 384, 1024), (64, 256, 512), (130, 512, 384), (300, 640, 1152)];
    check_all(sizes.into_iter().flat_map(|(m, n, k)| layers.both(m, n, k)).map(Gemm::exact), 2);
}

fn kernels_from_all_over_the_registry_are_exact_at_every_edge(layers: Layers) {
    let cases = [layers.tuned(141, 328, 1160), layers.tuned(21, 40, 648)].map(Gemm::exact);
    // A batch runs on the same main loops, so a few kernels are enough for it.
    check_chosen(cases, |problem| if layers.1 == 1 { sampled(problem) } else { spread(problem, 5) });
}

fn model_sized_layers_are_right(layers: Layers) {
    let tokens: &[usize] = if on_cpu() { &[1, 24] } else { &[1, 16, 64, 256, 2048] };
    let (n, k, batch) = match layers {
        Layers(_, 1) => (2112, 7168, 1),
        Layers(WeightFormat::Fp8, _) => (1024, 4096, 2),
        _ => (512, 128, 64),
    };
    check_all(tokens.iter().map(|&m| Gemm::random(Layers(layers.0, batch).linear(m, n, k, Bf16))), 2);
}

fn sizes_need_not_be_whole_blocks(layers: Layers) {
    let large = [(1, 2624, 6144), (1, 960, 576), (150, 200, 2880), (70, 200, 100)];
    let small = [(1, 1, 1), (3, 1, 128), (131, 1, 72), (9, 17, 100), (200, 17, 576), (5, 200, 72), (67, 129, 129)];
    let exact = small.into_iter().flat_map(|(m, n, k)| layers.both(m, n, k)).map(Gemm::exact);
    check_all(large.map(|(m, n, k)| Gemm::random(layers.tuned(m, n, k))).into_iter().chain(exact), 1);
}

fn one_kernel_serves_every_token_count(layers: Layers) {
    let cases = [1, 2, 3, 33, 63, 64, 65, 512].map(|m| Gemm::random(layers.linear(m, 256, 512, Bf16)));
    check_chosen(cases, |problem| spread(&problem.with_tokens(64), 2));
}

fn bias_of_any_type_is_added_before_the_one_rounding(layers: Layers) {
    let options = [(Bf16, Bf16), (Bf16, F32), (F16, F16), (F16, Bf16)];
    let cases = [(6, 264, 2048), (140, 203, 256)].into_iter().flat_map(|(m, n, k)| {
        options.map(|(dtype, bias)| Gemm::exact(GemmSpec { bias: Some(bias), ..layers.linear(m, n, k, dtype) }))
    });
    check_all(cases, 1);
}

fn tokens_and_scales_are_read_by_their_strides(layers: Layers) {
    let mut cases = Vec::new();
    for spec in [layers.tuned(3, 256, 384), layers.tuned(141, 256, 384)] {
        let (GemmProblem { m, k, batch, .. }, count) = (spec.problem, spec.problem.token_scales());
        if layers.is_quantized() {
            let with = |scale_strides| GemmSpec { input: GemmInput::Quantized { scale_strides }, ..spec };
            cases.extend([row_major(spec), with([1, m]), with([2 * count + 1, 2])].map(Gemm::exact));
            // One scale serves the whole tensor.
            cases.push(Gemm::random(with([0, 0])));
        } else {
            // These are a slice of wider rows, matrices before tokens, rows that are not aligned, and one shared row.
            let with = |strides| GemmSpec { x_strides: Some(strides), ..spec };
            let strides = [[batch * (k + 64) + 8, k + 64], [k, m * k], [batch * (k + 1) + 2, k + 1], [0, k], [k, 0]];
            cases.extend(strides.map(with).map(Gemm::exact));
        }
    }
    check_all(cases, 2);
}

fn one_signed_data_keeps_the_limit(layers: Layers) {
    let cases = [2, 130].map(|m| {
        let mut case = Gemm::random(layers.linear(m, 128, 7168, F16));
        let (mut rng, code_bytes) = (Rng(1), layers.0.row_bytes(1));
        let mut w = case.w.bytes();
        w.chunks_mut(code_bytes).for_each(|code| code[code_bytes - 1] &= 0x7F);
        case.w.write(0, &w);
        case.set_tokens(&Vec::from_iter((0..m * layers.1 * 7168).map(|_| rng.uniform(0.5, 1.5))));
        case.noted("one-signed")
    });
    check_all(cases, 2);
}

fn nan_spoils_what_it_touches_and_no_more(layers: Layers) {
    let mut cases = Vec::new();
    for m in [5, 133] {
        // K is no whole number of blocks, so a kernel that read a whole last block would meet the next row's NaN.
        let spec = layers.linear(m, 256, 328, Bf16);
        let (k, row_bytes) = (spec.problem.k, layers.0.row_bytes(spec.problem.padded_k()));
        let (mut tokens, width) = (Gemm::random(spec), layers.1 * k);
        tokens.x.write(width * 2, &Bf16.encode(&[f32::NAN]));
        tokens.x.write(2 * width * 2, &vec![0u16; width]);
        tokens.x.write((4 * width - 1) * 2, &Bf16.encode(&[f32::INFINITY]));
        let mut weights = Gemm::exact(spec);
        weights.w.write(77 * row_bytes, &[0xFFu8; 2]);
        cases.extend([tokens.noted("zero, NaN and infinite tokens"), weights.noted("NaN in row 77 of w")]);
    }
    check_all(cases, 2);
}

fn wrong_operands_are_handled_or_named(layers: Layers) {
    let spec = GemmSpec { bias: Some(Bf16), ..layers.linear(5, 256, 512, Bf16) };
    wrong_gemm_operands_are_named(Gemm::random(spec));
    let operands: [(_, _, Pick<Gemm>); 5] = [
        ("x", 2, |case| Some(&mut case.x)),
        ("w", 2, |case| Some(&mut case.w)),
        ("w_scale", 4, |case| Some(&mut case.w_scale)),
        ("bias", 2, |case| case.bias.as_mut()),
        ("out", 2, |_| None),
    ];
    misalign([Gemm::random(spec)], &operands);
}

fn graphs_and_threads_repeat_the_bits(layers: Layers) {
    let cases = || vec![Gemm::random(layers.linear(4, 384, if on_cpu() { 1024 } else { 7168 }, Bf16))];
    replay(cases(), 3);
    repeat_on_two_streams(cases(), 3);
}

fn a_call_waits_for_the_one_that_writes_its_input(layers: Layers) {
    chain([(3, 1024), (130, 256)].map(|(m, width)| Gemm::random(layers.linear(m, width, width, Bf16))).into(), 2);
}

#[test]
fn gated_tokens_are_activated_where_fp8_and_fp8_channel_weights_quantise_them() {
    let of_weights = |weights| {
        let sizes = [
            (0, 128, 128, Bf16),
            (1, 384, 256, Bf16),
            (8, 256, 7168, F16),
            (37, 200, 333, Bf16),
            (300, 256, 1160, Bf16),
        ];
        sizes.map(|(m, n, k, dtype)| {
            let spec = Layers(weights, 1).linear(m, n, k, dtype);
            GemmSpec {
                problem: GemmProblem { n, k, ..spec.problem },
                gated: true,
                ue8m0: weights == WeightFormat::Fp8 && m > 32,
                ..spec
            }
        })
    };
    check_all([WeightFormat::Fp8, WeightFormat::Fp8Channel].into_iter().flat_map(of_weights).map(Gemm::random), 2);
    let in_chunks = GemmSpec {
        gated: true,
        ..Layers(WeightFormat::Fp8, 1).linear(if on_cpu() { 1301 } else { 9601 }, 128, 7168, Bf16)
    };
    check_all([Gemm::random(in_chunks)], 1);
}

#[test]
fn bf16_weights_give_f32_results_on_request() {
    let specs = [(1, 384, 7168, 1), (40, 161, 1000, 1), (300, 256, 512, 1), (7, 72, 200, 3)].map(|(m, n, k, batch)| {
        [(Bf16, None), (F16, Some(F32))].map(|(dtype, bias)| GemmSpec {
            out: F32,
            bias,
            ..Layers(BF16.0, batch).linear(m, n, k, dtype)
        })
    });
    check_all(specs.into_iter().flatten().flat_map(|spec| [Gemm::exact(spec), Gemm::random(spec)]), 2);
}

#[test]
fn bf16_weights_are_not_read_before_they_are_written() {
    let (report, stream, (n, k)) = (Report::default(), new_stream(), (256, 1024));
    let writers = [Gemm::random(BF16.tuned(n, k, 512))];
    let mut cases = [4, 130].map(|m| Gemm::random(GemmSpec { constant_weights: false, ..BF16.tuned(m, n, k) }));
    let (writer, plans) = (plan(&report, &writers, 1).remove(0).remove(0), plan(&report, &cases, 2));
    let mut workspace = Guarded::new(writer.workspace_bytes);
    for (case, kernels) in cases.iter_mut().zip(plans) {
        for kernel in kernels {
            let mut outputs = kernel.outputs(case);
            case.w.poison();
            let calls = writers[0]
                .enqueue(&*writer.plan, stream, case.w.mem_mut(), workspace.mem_mut())
                .and_then(|()| kernel.enqueue(case, stream, &mut outputs));
            if report.ok(&kernel, device().synchronize(stream).and(calls)).is_some() {
                kernel.judge(&report, case, &case.expected(), &outputs);
            }
        }
    }
}

#[test]
fn long_batches_of_bf16_and_fp8_channel_tokens_are_taken_in_chunks() {
    let specs =
        [Layers(BF16.0, 2).tuned(1301, 72, 3592), Layers(WeightFormat::Fp8Channel, 1).linear(9601, 72, 7168, Bf16)];
    check_all(specs.map(Gemm::random), 1);
}

#[test]
#[ignore = "needs gigabytes"]
fn huge_bf16_and_fp8_channel_operands_are_indexed_past_31_bits() {
    let (channel, batched) = (Layers(WeightFormat::Fp8Channel, 1), Layers(BF16.0, 300));
    for spec in [
        BF16.tuned(2, 300_048, 7168),
        BF16.tuned(300_003, 128, 7168),
        channel.tuned(2, 300_048, 7168),
        batched.tuned(2, 1024, 7168),
    ] {
        check_all([Gemm::random(spec)], 2);
    }
}
