//! The outputs of AITER's own reference functions. They judge both our reference and the kernels.

use std::collections::HashMap;
use std::path::Path;

use safetensors::SafeTensors;
use tilehone_core::*;
use tilehone_testing::shared_test;

use crate::quantize::quantize;
use crate::support::experts::Checkpoint;
use crate::support::gemm::{Gemm, plain, preshuffled, row_major};
use crate::support::memory::Guarded;
use crate::support::moe::{A4W4, A8W4, A8W8, A16W4, A16W8, FP8, Moe, integers, problem};
use crate::support::product;
use crate::support::report::{Report, differing_bytes};
use crate::support::run::{Case, check_all};

struct File {
    name: String,
    metadata: HashMap<String, String>,
    tensors: HashMap<String, (Vec<usize>, Vec<u8>)>,
}

impl File {
    fn bytes(&self, tensor: &str) -> &[u8] {
        &self.tensors[tensor].1
    }

    fn shape(&self, tensor: &str) -> &[usize] {
        &self.tensors[tensor].0
    }

    fn floats(&self, tensor: &str) -> Vec<f32> {
        Dtype::F32.decode(self.bytes(tensor))
    }

    fn upload(&self, tensor: &str) -> Option<Guarded> {
        self.tensors.get(tensor).map(|(_, bytes)| Guarded::of(bytes))
    }

    fn number(&self, key: &str) -> usize {
        self.metadata[key].parse().unwrap()
    }

    /// Checks that `got` is within 1e-5 of a stored tensor's largest magnitude.
    fn check_close(&self, report: &Report, got: &[f32], tensor: &str) {
        let want = self.floats(tensor);
        let largest = want.iter().fold(0.0, |largest, want| want.abs().max(largest));
        let close = |index: usize| (got[index] - want[index]).abs() <= 1e-5 * largest;
        let miss = (0..want.len())
            .find(|&index| !close(index))
            .map(|index| format!("[{index}] got {} want {}", got[index], want[index]));
        report.check(format_args!("{tensor} of {}", self.name), miss);
    }

    fn check_bytes(&self, report: &Report, got: &[u8], tensor: &str) {
        report.check(format_args!("{tensor} of {}", self.name), differing_bytes(got, self.bytes(tensor)));
    }
}

/// The files whose names start with `prefix`, less those of formats that we refuse.
fn files(shared: &Path, prefix: &str) -> Vec<File> {
    let folder = shared.join("aiter/vectors");
    let entries = std::fs::read_dir(&folder).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.retain(|name| name.starts_with(prefix) && !name.contains("fnuz"));
    names.sort();
    let read = |name: String| {
        let bytes = std::fs::read(folder.join(&name)).unwrap();
        let metadata = SafeTensors::read_metadata(&bytes).unwrap().1.metadata().clone().unwrap();
        let views = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
        let tensors = views.map(|(name, view)| (name, (view.shape().to_vec(), view.data().to_vec()))).collect();
        File { name: name.replace(".safetensors", ""), metadata, tensors }
    };
    names.into_iter().map(read).collect()
}

#[shared_test]
fn quantisers_match_bit_for_bit(shared: &Path) {
    let files = files(shared, "quant_");
    let report = Report::default();
    for (file, (prefix, dtype)) in
        files.iter().flat_map(|file| [("bf16", Dtype::Bf16), ("f32", Dtype::F32)].map(|input| (file, input)))
    {
        let scheme = match file.metadata["op"].as_str() {
            "quant_mxfp4" => WeightFormat::Mxfp4.scheme(),
            "quant_mxfp8" => WeightFormat::Mxfp8.scheme(),
            _ => QuantScheme::FP8_ROWS,
        };
        let (shape, x) = &file.tensors[&format!("{prefix}.x")];
        let host = reference::quantize(scheme, &dtype.decode(x), shape[1]);
        let device = quantize(&report, QuantizeSpec { scheme, dtype, rows: shape[0], columns: shape[1] }, x);
        for [codes, scales] in [[host.codes, host.scales]].into_iter().chain(device) {
            file.check_bytes(&report, &codes, &format!("{prefix}.q"));
            file.check_bytes(&report, &scales, &format!("{prefix}.scale"));
        }
    }
}

#[shared_test]
fn shuffles_and_their_inverses_match_bit_for_bit(shared: &Path) {
    let file = files(shared, "shuffle").remove(0);
    let (report, experts) = (Report::default(), file.number("experts"));
    for case in file.tensors.keys().filter_map(|name| name.strip_suffix(".x")) {
        let (plain, shuffled, gate_up) = (format!("{case}.x"), format!("{case}.y"), case.ends_with("gate_up"));
        let (x, y, shape) = (file.bytes(&plain), file.bytes(&shuffled), file.shape(&plain));
        let (rows, width) = (shape[shape.len() - 2], x.len() / shape[..shape.len() - 1].iter().product::<usize>());
        let (mut data, mut steps) = (x.to_vec(), Vec::new());
        if case.starts_with("scale") {
            // Interleaved scales are padded with ones along a row alone, and the others with zeros both ways.
            let ([least, most, columns], interleaved) =
                (Shuffle::padded_scales(rows, width), case.contains("interleave"));
            let padding = if interleaved { E8m0::ONE.0 } else { 0 };
            data = x.chunks(width).flat_map(|row| [row, &vec![padding; columns - width]].concat()).collect();
            data.resize(if interleaved { least } else { most } * columns, padding);
            steps.extend(gate_up.then(|| Shuffle::gate_up(rows / experts, columns)));
            steps.push(Shuffle::scales(columns));
        } else {
            steps.extend(gate_up.then(|| Shuffle::gate_up(rows, width)));
            steps.push(Shuffle::weights(if case == "w_32x16" { 32 } else { 16 }, width));
        }
        file.check_bytes(&report, &steps.iter().fold(data.clone(), |data, step| step.apply(&data)), &shuffled);
        let back = steps.iter().rfold(y.to_vec(), |data, step| step.inverse().apply(&data));
        report.check(format_args!("{plain} of {}", file.name), differing_bytes(&back, &data));
    }
}

/// Each call that a file describes, with no stored answer yet.
fn gemms(file: &File) -> Vec<Gemm> {
    let [m, n, k] = ["M", "N", "K"].map(|key| file.number(key));
    let plain = GemmSpec { constant_weights: false, ..row_major(plain(m, n, k)) };
    let calls = [
        (plain, "WQ", "x_scale"),
        (GemmSpec { out: Dtype::F16, ..plain }, "WQ", "x_scale"),
        (preshuffled(m, n, k), "WQ_shuffled", "x_scale_t"),
    ];
    let case = |(spec, w, x_scale)| {
        let (x, w, w_scale) = (file.upload("XQ")?, file.upload(w)?, file.upload("w_scale")?);
        Some(Gemm { x, x_scale: file.upload(x_scale), ..Gemm::on(spec, w, w_scale, None) })
    };
    calls.into_iter().filter_map(case).collect()
}

#[shared_test]
fn the_gemm_reference_matches(shared: &Path) {
    let files = files(shared, "gemm_");
    let report = Report::default();
    for file in &files {
        gemms(file).iter().for_each(|case| file.check_close(&report, &case.expected().values, "out_f32"));
    }
}

#[shared_test]
fn gemm_kernels_are_within_the_limit(shared: &Path) {
    let files = files(shared, "gemm_");
    check_all(
        files
            .iter()
            .flat_map(|file| gemms(file).into_iter().map(|case| Gemm { answer: Some(file.floats("out_f32")), ..case })),
        3,
    );
}

fn moe(file: &File) -> Moe {
    let schemes = [("fp8", FP8), ("a4w4", A4W4), ("a8w4", A8W4), ("a16w4", A16W4), ("mxfp8", A8W8)];
    let scheme = schemes.into_iter().find(|(name, _)| *name == file.metadata["scheme"]).unwrap().1;
    let problem = MoeProblem {
        activation: Activation::ALL
            .into_iter()
            .find(|name| file.metadata["act_type"].ends_with(&format!(".{name:?}")))
            .unwrap(),
        doweight_stage1: file.number("doweight_stage1") == 1,
        ..problem(
            scheme,
            file.number("token"),
            ["model_dim", "inter_dim", "expert", "topk"].map(|key| file.number(key)),
        )
    };
    let upload = |tensor| file.upload(tensor).unwrap();
    let checkpoint = Checkpoint {
        biases: ["bias1", "bias2"].map(|tensor| file.upload(tensor)),
        ..Checkpoint::plain(problem.expert_shape(), ["w1", "w2"].map(upload), ["w1_scale", "w2_scale"].map(upload))
    };
    let [x, topk_weight, topk_ids] = ["hidden_states", "topk_weight", "topk_ids"].map(upload);
    let limit = file.metadata.get("swiglu_limit").map(|limit| limit.parse().unwrap());
    let case = Moe { x, topk_weight, topk_ids, ..Moe::on(&checkpoint.pack(), problem) }.capped(limit).noted(&file.name);
    match file.tensors.get("expert_mask") {
        Some((_, mask)) => case.filtered(ExpertFilter::Mask, &integers(mask)),
        None => case,
    }
}

#[shared_test]
fn each_stage_of_the_moe_reference_matches(shared: &Path) {
    let files = files(shared, "moe_");
    let report = Report::default();
    for file in &files {
        let case = moe(file);
        case.consult(&Vec::from_iter(0..case.spec.problem.token), |layer, x, weights, ids| {
            file.check_close(&report, &layer.stage1(&product, x, weights, ids).unwrap(), "stage1_f32");
            file.check_close(
                &report,
                &layer.stage2(&product, &file.floats("stage1_f32"), weights, ids).unwrap(),
                "out_f32",
            );
        });
    }
}

#[shared_test]
fn moe_kernels_are_within_the_limits(shared: &Path) {
    let files = files(shared, "moe_");
    let quantized = files.iter().map(|file| Moe { answer: Some(file.floats("out_f32")), ..moe(file) });
    let unquantized = files.iter().filter(|file| file.tensors.contains_key("out_a16")).map(|file| {
        let mut case = Moe { answer: Some(Dtype::Bf16.decode(file.bytes("out_a16"))), ..moe(file) };
        case.spec.problem.activations = A16W8.1;
        case
    });
    check_all(quantized.chain(unquantized), 2);
}
