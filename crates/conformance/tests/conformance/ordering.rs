//! Calls among other work: graphs, streams, threads, and operands that the previous call is still writing.
#![allow(unsafe_code)]

use std::mem::swap;

use tilehone_core::*;

use crate::support::gemm::{Gemm, linear, plain, row_major};
use crate::support::memory::{Guarded, POISON};
use crate::support::moe::{A8W4, A16W4, FP8, Moe, problem};
use crate::support::report::{Limit, Report, differing_bytes};
use crate::support::run::{Case, plan};
use crate::support::{device, on_cpu};

pub fn new_stream() -> Stream {
    // SAFETY: each test here waits for the stream before it reads or frees what it gave to that stream's work.
    unsafe { device().harness().new_stream() }.unwrap()
}

/// Replays a call with new inputs each turn, and makes an eager call on the same workspace in between.
pub fn replay<C: Case>(mut cases: Vec<C>, most: usize) {
    let report = Report::default();
    let plans = plan(&report, &cases, most);
    for (case, kernel) in
        plans.iter().enumerate().flat_map(|(case, kernels)| kernels.iter().map(move |kernel| (case, kernel)))
    {
        let case = &mut cases[case];
        let Some(mut outputs) = kernel.run(&report, case, Stream::DEFAULT) else { continue };
        let (mut eager, mut right) = (Vec::new(), true);
        let mut step = |step| {
            match step {
                Replay::Enqueue(stream) => kernel.enqueue(case, stream, &mut outputs)?,
                Replay::Before(turn) => {
                    case.redraw(turn as u64 + 1);
                    outputs.out.poison();
                    kernel.enqueue(case, Stream::DEFAULT, &mut outputs)?;
                    device().synchronize(Stream::DEFAULT)?;
                    eager = outputs.out.bytes();
                    outputs.out.poison();
                }
                Replay::After(turn) if right => {
                    let subject = format_args!("{kernel}, replay {turn} against an eager call");
                    right = report.check(subject, differing_bytes(&outputs.out.bytes(), &eager))
                        && kernel.judge(&report, case, &case.expected(), &outputs);
                }
                Replay::After(_) => {}
            }
            Ok(())
        };
        // SAFETY: the case and the outputs outlive the replays, and the stream is not kept.
        report.ok(kernel, unsafe { device().harness().repeat(if on_cpu() { 10 } else { 100 }, &mut step) });
    }
}

#[test]
fn a_split_k_gemm_survives_graph_replay() {
    replay(vec![Gemm::random(plain(4, 384, 7168)), Gemm::random(linear(4, 384, 1024, Dtype::Bf16))], 3);
}

/// Calls each kernel 20 times, back to back, from each of two threads with a stream each. All give the same bits.
pub fn repeat_on_two_streams<C: Case>(cases: Vec<C>, most: usize) {
    let report = Report::default();
    for (case, kernels) in cases.iter().zip(plan(&report, &cases, most)) {
        let expected = case.expected();
        for kernel in &kernels {
            let Some(first) = kernel.run(&report, case, Stream::DEFAULT) else { continue };
            kernel.judge(&report, case, &expected, &first);
            let (want, start) = (first.out.bytes(), std::sync::Barrier::new(2));
            let work = |mut workspace: Guarded, mut outs: Vec<Guarded>, stream: Stream| {
                start.wait();
                let calls = outs
                    .iter_mut()
                    .try_for_each(|out| case.enqueue(&*kernel.plan, stream, out.mem_mut(), workspace.mem_mut()));
                report.ok(kernel, calls.and_then(|()| device().synchronize(stream)));
                report.check(
                    format_args!("{kernel}, repeated"),
                    outs.iter().find_map(|out| differing_bytes(&out.bytes(), &want)),
                );
            };
            let kits = [(); 2].map(|()| {
                let outs = (0..if on_cpu() { 10 } else { 20 }).map(|_| Guarded::new(want.len())).collect();
                (Guarded::new(kernel.workspace_bytes), outs, new_stream())
            });
            std::thread::scope(|scope| {
                for (workspace, outs, stream) in kits {
                    let work = &work;
                    scope.spawn(move || work(workspace, outs, stream));
                }
            });
        }
    }
}

#[test]
fn a_gemm_repeats_its_bits_from_two_threads() {
    repeat_on_two_streams([plain(4, 384, 7168), linear(200, 512, 1024, Dtype::Bf16)].map(Gemm::random).into(), 3);
}

#[test]
fn a_moe_repeats_its_bits_from_two_threads() {
    let many = if on_cpu() { 6 } else { 100 };
    repeat_on_two_streams(
        [(FP8, 1), (A8W4, many)].map(|(scheme, token)| Moe::random(problem(scheme, token, [1024, 512, 32, 8]))).into(),
        2,
    );
}

/// Feeds each call's result to the next with no wait, all on one workspace, and judges each by the input that it had.
pub fn chain<C: Case>(mut cases: Vec<C>, most: usize) {
    let (report, stream) = (Report::default(), new_stream());
    let plans = plan(&report, &cases, most);
    for (case, kernels) in cases.iter_mut().zip(plans) {
        for kernel in kernels {
            if kernel.run(&report, case, Stream::DEFAULT).is_none() {
                continue;
            }
            let mut links: Vec<_> = (0..4).map(|_| kernel.outputs(case)).collect();
            let mut workspace = Guarded::new(kernel.workspace_bytes);
            // Each swap leaves the call's input where its result was, and makes the result the next input.
            for link in &mut links {
                report.ok(&kernel, case.enqueue(&*kernel.plan, stream, link.out.mem_mut(), workspace.mem_mut()));
                swap(case.tokens(), &mut link.out);
            }
            report.ok(&kernel, device().synchronize(stream));
            for link in links.iter_mut().rev() {
                swap(case.tokens(), &mut link.out);
                kernel.judge(&report, case, &case.expected(), link);
            }
        }
    }
}

#[test]
fn a_gemm_waits_for_the_call_that_writes_its_input() {
    chain([(3, 2048), (200, 512)].map(|(m, width)| Gemm::random(linear(m, width, width, Dtype::Bf16))).into(), 3);
}

#[test]
fn a_moe_waits_for_the_call_that_writes_its_input() {
    // The cap keeps the values from growing link by link.
    let case = |(scheme, token)| Moe::random(problem(scheme, token, [1024, 256, 6, 3])).capped(Some(2.0));
    chain([(FP8, 2), (A16W4, 40)].map(case).into(), 2);
}

#[test]
fn unpacked_weights_are_not_read_before_they_are_written() {
    let (report, stream, (n, k)) = (Report::default(), new_stream(), (1024, 2048));
    let mut cases = [4, 130].map(|m| Gemm::random(GemmSpec { constant_weights: false, ..row_major(plain(m, n, k)) }));
    let plans = plan(&report, &cases, 2);
    // Tokens have their own values: one that equalled a row of weights would make a single output its row's whole norm.
    let values = [1, 2].map(|seed| Guarded::random(n * k * 2, Random::Normal(Dtype::Bf16, 0.05), seed));
    let quantize = |scheme, rows, codes: &mut Guarded, scales: &mut Guarded| {
        let x = values[usize::from(scheme == QuantScheme::FP8_ROWS)].mem().slice(0..rows * k * 2);
        let args = QuantizeArgs { x, codes: codes.mem_mut(), scales: scales.mem_mut() };
        device().quantize(stream, &QuantizeSpec { scheme, dtype: Dtype::Bf16, rows, columns: k }, args).unwrap();
    };
    for (case, kernels) in cases.iter_mut().zip(plans) {
        for (kernel, filled) in kernels.iter().flat_map(|kernel| [(kernel, false), (kernel, true)]) {
            let Some(mut outputs) = kernel.run(&report, case, Stream::DEFAULT) else { continue };
            outputs.out.poison();
            for operand in [&mut case.x, &mut case.w, &mut case.w_scale] {
                device().fill(stream, operand.mem_mut(), POISON).unwrap();
            }
            quantize(QuantScheme::FP8_ROWS, case.spec.problem.m, &mut case.x, case.x_scale.as_mut().unwrap());
            quantize(WeightFormat::Fp8.scheme(), n, &mut case.w, &mut case.w_scale);
            if filled {
                device().fill(stream, case.w.mem_mut(), E4m3::from_f32(2.0).0).unwrap();
            }
            report.ok(kernel, kernel.enqueue(case, stream, &mut outputs).and_then(|()| device().synchronize(stream)));
            // Equal weights make a row of equal results, each with the whole of one rounding's error.
            let mut expected = case.expected();
            if filled {
                let got = outputs.out.values(Dtype::Bf16);
                expected.limit = Limit::Within(accuracy::Tolerance { row: f64::INFINITY, cosine: Some(1e-5) });
                report.check(format_args!("{kernel}, behind a fill"), expected.miss(&got));
            } else {
                kernel.judge(&report, case, &expected, &outputs);
            }
        }
    }
}
