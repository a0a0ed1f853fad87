//! The block-scale GEMM. Rows narrower than 64 get exact inputs: one bf16 rounding alone can pass their limit.

use tilehone_core::Dtype::{Bf16, F16, F32};
use tilehone_core::{GemmInput, GemmSpec, Stream};

use crate::support::gemm::{Gemm, linear, plain, preshuffled, row_major};
use crate::support::kernels::{sampled, sampled_among, spread};
use crate::support::memory::Guarded;
use crate::support::report::Report;
use crate::support::run::{check_all, check_chosen, plan};
use crate::support::{Rng, device, on_cpu};

#[test]
fn exact_inputs_give_exact_bits() {
    let sizes = [(1, 256, 128), (5, 384, 1024), (64, 256, 512), (130, 512, 384), (300, 640, 1152)];
    check_all(sizes.map(|(m, n, k)| Gemm::exact(plain(m, n, k))), 4);
}

#[test]
fn a_wide_sweep_of_kernels_is_right() {
    // Enough tiles that persistent kernels take several each, with ragged edges both ways.
    let (m, n) = if on_cpu() { (273, 656) } else { (2321, 4240) };
    check_all([Gemm::random(plain(m, n, 1408)), Gemm::random(plain(7, 1168, 3712))], 16);
}

#[test]
fn kernels_from_all_over_the_registry_are_exact_at_every_edge() {
    // Partial and empty tiles both ways, and K blocks that fill neither an unrolled loop nor a split.
    let cases = [plain(141, 328, 1152), plain(21, 40, 640), preshuffled(270, 272, 384), linear(5, 200, 1408, Bf16)];
    check_chosen(cases.map(Gemm::exact), sampled);
}

#[test]
fn snakes_take_every_tile_and_every_block_once() {
    // Wide enough that some columns take K backwards, starting on the blocks that pad an unrolled loop.
    let (m, n) = if on_cpu() { (21, 400) } else { (333, 3344) };
    let small = [plain(m, n, 1152), row_major(plain(m, n, 1536)), preshuffled(m, n, 640)].map(Gemm::exact);
    // Too many tokens for L2, so that there are several bands, and a narrower last one.
    let banded = (!on_cpu()).then(|| [Gemm::random(plain(6301, 1800, 3072)), Gemm::random(plain(35_001, 1800, 512))]);
    check_chosen(small.into_iter().chain(banded.into_iter().flatten()), |problem| sampled_among(problem, "snake"));
}

#[test]
fn a_token_gives_the_same_bits_anywhere_in_its_batch() {
    let (m, n, k) = if on_cpu() { (70, 256, 1024) } else { (6301, 3344, 3072) };
    let one_scale_row = GemmSpec { input: GemmInput::Quantized { scale_strides: [0, 1] }, ..plain(m, n, k) };
    let (report, mut cases) = (Report::default(), [Gemm::random(one_scale_row)]);
    let token = cases[0].x.rows(&[0], k);
    cases[0].x.write(0, &token.repeat(m));
    for kernel in plan(&report, &cases, 1).remove(0).iter().filter(|kernel| kernel.is_ours()) {
        let Some(outputs) = kernel.run(&report, &cases[0], Stream::DEFAULT) else { continue };
        let bytes = outputs.out.bytes();
        let unlike = bytes.chunks(2 * n).position(|row| row != &bytes[..2 * n]);
        report.check(kernel, unlike.map(|row| format!("row {row} differs from row 0")));
    }
}

#[test]
fn model_sized_layers_are_right() {
    let tokens: &[usize] = if on_cpu() { &[1, 24] } else { &[1, 16, 64, 256, 4096] };
    check_all(tokens.iter().map(|&m| Gemm::random(plain(m, 7168, 2048))), 2);
}

#[test]
fn one_kernel_serves_every_token_count() {
    let cases = [1, 2, 3, 33, 63, 64, 65, 512].map(|m| Gemm::random(plain(m, 512, 1024)));
    check_chosen(cases, |problem| spread(&problem.with_tokens(64), 3));
}

#[test]
fn sizes_need_not_be_whole_blocks() {
    let large = [(1, 2624, 6144), (1, 960, 576), (150, 2624, 576), (70, 200, 100)];
    let small = [(1, 1, 1), (3, 1, 128), (131, 1, 72), (9, 17, 100), (200, 17, 576), (5, 200, 72), (67, 129, 129)];
    let exact = small.into_iter().flat_map(|(m, n, k)| [plain(m, n, k), linear(m, n, k, Bf16)]).map(Gemm::exact);
    check_all(large.map(|(m, n, k)| Gemm::random(plain(m, n, k))).into_iter().chain(exact), 2);
}

#[test]
fn an_empty_batch_gives_an_empty_result() {
    check_all([plain(0, 128, 128), preshuffled(0, 128, 128), linear(0, 128, 128, Bf16)].map(Gemm::random), 2);
}

#[test]
fn preshuffled_weights_are_read_in_their_order() {
    let exact = [(1, 16, 128), (19, 208, 384), (133, 400, 640)].map(|(m, n, k)| Gemm::exact(preshuffled(m, n, k)));
    let random = [(4, 2624, 3072), (600, 1024, 512)].map(|(m, n, k)| Gemm::random(preshuffled(m, n, k)));
    check_all(exact.into_iter().chain(random), 3);
}

#[test]
fn scales_are_read_by_their_strides() {
    let mut cases = Vec::new();
    for (m, blocks) in [(3, 8), (141, 8), (141, 5)] {
        let with =
            |scale_strides| GemmSpec { input: GemmInput::Quantized { scale_strides }, ..plain(m, 256, 128 * blocks) };
        cases.extend([[blocks, 1], [1, m], [blocks + 4, 1], [1, 256], [2 * blocks + 1, 2]].map(with).map(Gemm::exact));
        cases.extend([[0, 1], [1, 0]].map(with).map(Gemm::random));
    }
    check_all(cases, 2);
}

#[test]
fn sixteen_bit_input_is_quantised_first() {
    let few = [(1, 256, 2048), (2, 20_000, 384), (3, 128, 7296), (8, 400, 4096), (9, 256, 2048), (15, 256, 896)];
    let sizes = few.into_iter().chain([(37, 384, 576), (260, 256, 1024)]);
    check_all(sizes.flat_map(|(m, n, k)| [Bf16, F16].map(|dtype| Gemm::random(linear(m, n, k, dtype)))), 2);
}

#[test]
fn sixteen_bit_input_takes_ue8m0_scales_on_request() {
    let specs = [1, 8, 33, 300].map(|m| GemmSpec { ue8m0: true, ..linear(m, 384, 1024, Bf16) });
    check_all(specs.map(Gemm::random), 3);
}

#[test]
fn bias_of_any_type_is_added_before_the_one_rounding() {
    let options = [(F16, None), (Bf16, Some(Bf16)), (Bf16, Some(F32)), (F16, Some(F16)), (F16, Some(Bf16))];
    let specs = [plain(6, 264, 2048), plain(140, 264, 256), row_major(plain(140, 203, 256))];
    check_all(
        specs.into_iter().flat_map(|spec| options.map(|(out, bias)| Gemm::exact(GemmSpec { out, bias, ..spec }))),
        2,
    );
}

#[test]
fn a_bad_token_spoils_its_own_row_alone() {
    let cases = [(5, 320), (5, 384), (133, 320)].map(|(m, k)| {
        let mut case = Gemm::random(linear(m, 256, k, Bf16));
        case.x.write(k * 2, &Bf16.encode(&[f32::NAN]));
        case.x.write(2 * k * 2, &vec![0u16; k]);
        case.x.write((4 * k - 1) * 2, &Bf16.encode(&[f32::INFINITY]));
        case.noted("zero, NaN and infinite tokens")
    });
    // With K = 320, a kernel that read a whole last block would meet the next token's NaN.
    let mut codes = Gemm::random(plain(9, 256, 320));
    codes.x.write(4 * 320, &[0x7Fu8]);
    check_all(cases.into_iter().chain([codes.noted("a NaN code")]), 2);
}

#[test]
fn many_tokens_are_taken_in_chunks_that_fit_the_workspace() {
    check_all([linear(9601, 72, 7168, Bf16), row_major(plain(9601, 72, 7100))].map(Gemm::random), 1);
}

#[test]
fn packing_pads_rows_with_zeros() {
    for (n, k) in [(1, 1), (17, 100), (5, 128), (200, 576)] {
        let w = Rng(1).picks(&[1u8, 0x38, 0xC0], n * k);
        let mut packed = Guarded::new(n * k.next_multiple_of(128));
        device().pack_linear(Stream::DEFAULT, n, k, Guarded::of(&w).mem(), packed.mem_mut()).unwrap();
        let padded = w.chunks(k).flat_map(|row| [row, &[0; 128][..k.next_multiple_of(128) - k]].concat());
        assert_eq!((packed.bytes(), packed.breach()), (padded.collect(), None), "N={n} K={k}");
    }
}

#[test]
#[ignore = "needs gigabytes"]
fn huge_tokens_are_indexed_past_31_bits() {
    check_all([Gemm::random(plain(300_003, 128, 7168))], 2);
}

#[test]
#[ignore = "needs gigabytes"]
fn huge_weights_are_indexed_past_31_bits() {
    check_all([plain(2, 300_048, 7168), preshuffled(2, 300_048, 7168)].map(Gemm::random), 2);
}

#[test]
#[ignore = "needs gigabytes"]
fn huge_results_are_indexed_past_31_bits() {
    check_all([Gemm::random(plain(131_203, 16_384, 128))], 2);
}
