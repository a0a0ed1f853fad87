//! The formats and calls of `tilehone::layers`, on the CPU, against the reference.

use tilehone::layers::{Experts, Format, Gating, Linear, Moe, PackedExperts, RouteArgs, Routing, Score};
use tilehone::{Device, Dtype, GemmArgs, Mem, MemMut, MoeArgs, Place, QuantizeArgs, Settings, Stream, Tables};
use tilehone_core::accuracy::Errors;
use tilehone_core::{Activation, reference};

const STREAM: Stream = Stream::DEFAULT;
const NOTHING: Mem<'_> = Mem::Host(&[]);
const SIZE: usize = 128;

fn cpu() -> Device {
    Device::new(Place::Host, Settings::from(Tables::load(&[]).unwrap())).unwrap()
}

/// Values that every quantiser here keeps, up to the rounding of its scale: each is -1, 0 or 1.
fn signs(count: usize, seed: usize) -> Vec<f32> {
    (0..count).map(|index| ((index + seed) * (index + 7) / 5 % 3) as f32 - 1.0).collect()
}

fn product(x: &[f32], w: &[f32]) -> Vec<f32> {
    w.chunks(x.len()).map(|row| row.iter().zip(x).map(|(w, x)| w * x).sum()).collect()
}

fn stored(format: Format, values: &[f32]) -> (Vec<u8>, Vec<u8>) {
    if let Format::Half(dtype) = format {
        return (dtype.encode(values), Vec::new());
    }
    if let Format::Int4(group, dtype) = format {
        // Its quantiser puts the largest magnitude between two codes.
        let codes = values.chunks(2).map(|pair| (pair[0] + 8.0) as u8 | ((pair[1] + 8.0) as u8) << 4);
        return (codes.collect(), dtype.encode(&vec![1.0; values.len() / group]));
    }
    let size = [values.len() / SIZE, SIZE];
    let (codes, scales) = format.bytes(size[0], size[1]).unwrap();
    let (mut codes, mut scales) = (vec![0; codes], vec![0; scales]);
    let args = QuantizeArgs { x: Mem::of(values), codes: MemMut::of(&mut codes), scales: MemMut::of(&mut scales) };
    cpu().quantize_to(STREAM, format, Dtype::F32, size, args).unwrap();
    (codes, scales)
}

fn assert_close(got: &[u8], dtype: Dtype, want: &[f32], limit: f64, format: Format) {
    let errors = Errors::measure(&dtype.decode(got), want, SIZE);
    assert!(errors.row <= limit, "{format:?}: {errors}");
}

#[test]
fn a_linear_layer_runs_in_each_of_its_formats() {
    let (device, w, x) = (cpu(), signs(2 * SIZE * SIZE, 1), signs(2 * SIZE, 2));
    for format in [Format::Half(Dtype::Bf16), Format::Fp8, Format::Fp8Channel, Format::Fp8Tiles, Format::Mxfp8] {
        let batch = if format == Format::Fp8Channel { 1 } else { 2 };
        let (w, x) = (&w[..batch * SIZE * SIZE], &x[..batch * SIZE]);
        let (codes, scales) = stored(format, w);
        let (codes, scales) = (device.upload(&codes).unwrap(), device.upload(&scales).unwrap());
        let (runs_as, codes, scales) =
            match device.fold_linear(STREAM, format, [batch, SIZE, SIZE], codes.mem(), scales.mem()) {
                Ok(folded) => (folded.format, folded.w, folded.w_scale),
                Err(_) => (format, codes, scales),
            };
        let out_type = if runs_as == Format::Half(Dtype::Bf16) { Dtype::F32 } else { Dtype::Bf16 };
        let plan =
            device.plan_linear(&Linear::new(runs_as, [1, SIZE, SIZE]).unwrap().batch(batch).out(out_type)).unwrap();
        let tokens = device.upload(&Dtype::Bf16.encode(x)).unwrap();
        let [mut out, mut space] =
            [batch * SIZE * out_type.bytes(), plan.workspace_bytes()].map(|bytes| device.alloc(bytes).unwrap());
        let (x_scale, bias, workspace) = (None, None, space.mem_mut());
        let args = GemmArgs {
            x: tokens.mem(),
            x_scale,
            w: codes.mem(),
            w_scale: scales.mem(),
            bias,
            out: out.mem_mut(),
            workspace,
        };
        plan.run(STREAM, args).unwrap();
        let want: Vec<_> = x.chunks(SIZE).zip(w.chunks(SIZE * SIZE)).flat_map(|(x, w)| product(x, w)).collect();
        assert_close(out.mem().host("out").unwrap(), out_type, &want, 0.003, format);
    }
}

/// Two experts, with their values.
fn experts(format: Format) -> (PackedExperts, Vec<f32>, Vec<f32>) {
    let (w1, w2, ones) = (signs(4 * SIZE * SIZE, 3), signs(2 * SIZE * SIZE, 4), [1.0f32; 4]);
    let ((codes1, scales1), (codes2, scales2)) = (stored(format, &w1), stored(format, &w2));
    let mut experts = Experts::new(format, [2, SIZE, SIZE], Mem::of(&codes1), Mem::of(&codes2)).unwrap();
    experts = experts.scales(Mem::of(&scales1), Mem::of(&scales2));
    if format == Format::Nvfp4 {
        experts = experts.global_scales(Mem::of(&ones), Mem::of(&ones[..2]));
    }
    (cpu().pack(STREAM, &experts).unwrap(), w1, w2)
}

fn call(moe: Moe, packed: &PackedExperts, x: &[f32], topk_weight: Mem<'_>, topk_ids: Mem<'_>) -> Vec<u8> {
    let (plan, tokens) = (cpu().plan_experts(&moe).unwrap(), Dtype::Bf16.encode(x));
    let (mut out, mut space) = (vec![0; tokens.len()], vec![0u8; plan.workspace_bytes()]);
    let (x, weights, workspace) = (Mem::of(&tokens), packed.mem(), MemMut::of(&mut space));
    let args = MoeArgs { x, weights, topk_weight, topk_ids, filter: None, out: MemMut::of(&mut out), workspace };
    plan.run(STREAM, args).unwrap();
    out
}

#[test]
fn experts_run_in_each_new_format_routed_and_masked() {
    let (x, logits) = (signs(SIZE, 5), [0.0f32, 1.0]);
    // The nearest e4m3 to a sixth is 3% too large, in each of three matrices.
    let limits = [(Format::Int4(64, Dtype::Bf16), 0.01), (Format::Nvfp4, 0.12), (Format::Fp8Channel, 0.05)];
    for (format, limit) in limits.into_iter().chain([(Format::Half(Dtype::Bf16), 0.01)]) {
        let (packed, w1, w2) = experts(format);
        let z = product(&x, &w1[2 * SIZE * SIZE..]);
        let gated =
            |column| reference::activate(Activation::Situv2, f32::INFINITY, [8.0, 30.0], z[column], z[SIZE + column]);
        let want = product(&Vec::from_iter((0..SIZE).map(gated)), &w2[SIZE * SIZE..]);
        let situ = |moe: Moe| moe.gating(Gating::Situv2(8.0, 30.0), None);

        let given = call(situ(Moe::new(&packed, 1, 1)), &packed, &x, Mem::of(&[1.0f32]), Mem::of(&[1]));
        assert_close(&given, Dtype::Bf16, &want, limit, format);
        let routing = Routing::new(Score::Sigmoid, 2, 1, Dtype::F32);
        assert_eq!(call(situ(Moe::routed(&packed, 1, &routing)), &packed, &x, NOTHING, Mem::of(&logits)), given);
        let masked = call(situ(Moe::masked(&packed, 1, 1)), &packed, &x.repeat(2), NOTHING, Mem::of(&[0, 1]));
        assert_eq!(masked, [vec![0; given.len()], given].concat());
    }
}

#[test]
fn a_bias_chooses_but_does_not_weigh() {
    let routing = Routing::new(Score::Sigmoid, 4, 2, Dtype::F32).biased().grouped(2, 1).weights(false, 3.0);
    let (mut weights, mut ids, bias) = ([0.0f32; 2], [0; 2], [0.0f32, 0.0, 0.5, 1.0]);
    let args = RouteArgs::new(
        Mem::of(&[9.0f32, 9.0, 0.0, 0.0]),
        Some(Mem::of(&bias)),
        MemMut::of(&mut weights),
        MemMut::of(&mut ids),
    );
    cpu().route(STREAM, &routing, 1, args).unwrap();
    assert_eq!((ids, weights), ([3, 2], [1.5, 1.5]));
}

#[test]
fn a_format_that_cannot_be_read_is_named() {
    for format in [Format::Int4(32, Dtype::Bf16), Format::Mxfp8, Format::Half(Dtype::F32)] {
        assert!(Linear::new(format, [1, 8, 8]).unwrap_err().to_string().contains("`format`"), "{format:?}");
    }
    assert!(Format::Int4(0, Dtype::Bf16).bytes(8, 8).unwrap_err().to_string().contains("[32, 64, 128]"));
}
