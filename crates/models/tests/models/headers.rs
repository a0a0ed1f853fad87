//! Safetensors headers, which win over the config.

use proptest::prelude::*;
use serde_json::{Map, Value, json};
use tilehone_models::{Config, Model};

use crate::support::*;

const OUT: &str = "model.layers.0.self_attn.o_proj";

/// A tensor's name after its module's path, its type and its shape.
type Tensor<'a> = (&'a str, &'a str, &'a [usize]);

fn read(config: &Value, module: &str, tensors: &[Tensor<'_>]) -> Result<Model, String> {
    let entry =
        |(name, dtype, shape): &Tensor<'_>| (format!("{module}{name}"), json!({"dtype": dtype, "shape": shape}));
    let mut header: Map<String, Value> = tensors.iter().map(entry).collect();
    header.insert("__metadata__".into(), json!({"format": "pt"}));
    let mut config = Config::parse(&config.to_string()).unwrap();
    config.add_tensors(&serde_json::to_vec(&header).unwrap()).unwrap();
    config.layers(&tp(2)).map_err(|error| error.to_string())
}

#[test]
fn codes_and_scales_give_the_format() {
    let (codes, nibbles) = ((".weight", "F8_E4M3", &[1024, 1024][..]), (".weight", "U8", &[1024, 512][..]));
    let cases: [([Tensor<'_>; 2], &str); 10] = [
        ([codes, (".weight_scale_inv", "F32", &[8, 8])], "fp8"),
        ([codes, (".scale", "F8_E8M0", &[32, 32])], "fp8_32x32"),
        ([codes, (".weight_scale", "F32", &[1024, 1])], "fp8_channel"),
        ([codes, (".weight_scale", "F32", &[])], "fp8_tensor"),
        ([codes, (".weight_scale", "U8", &[1024, 32])], "mxfp8"),
        ([nibbles, (".weight_scale", "U8", &[1024, 32])], "mxfp4"),
        ([nibbles, (".weight_scale", "F8_E4M3", &[1024, 64])], "nvfp4"),
        ([(".weight_packed", "I32", &[1024, 128]), (".weight_scale", "BF16", &[1024, 32])], "int4"),
        ([(".qweight", "I32", &[128, 1024]), (".scales", "F16", &[8, 1024])], "int4"),
        ([(".qweight", "I32", &[1024, 128]), (".scales", "F16", &[8, 1024])], "int4"),
    ];
    for (tensors, wanted) in cases {
        let model = read(&dense(), OUT, &tensors).unwrap();
        assert_eq!(formats(&model, "attn.o_proj"), format!("{wanted} x1, bf16 x3"), "{tensors:?}");
        assert_eq!(layer(&model, "attn.o_proj").shape.to_string(), "N=1024 K=512", "{tensors:?}");
    }
}

#[test]
fn a_module_that_the_config_fails_to_exclude_keeps_its_16_bits() {
    let model = read(&latent(), OUT, &[(".weight", "BF16", &[1024, 768])]).unwrap();
    assert_eq!(formats(&model, "attn.o_proj"), "bf16 x1, fp8 x3");
    assert!(model.warnings[0].contains("hold attn.o_proj in 16 bits, where the config gives FP8 blocks"));
}

#[test]
fn sizes_come_from_the_tensors() {
    let model = read(&dense(), OUT, &[(".weight", "BF16", &[1024, 4096])]).unwrap();
    assert_eq!(layer(&model, "attn.o_proj").shape.to_string(), "N=1024 K=2048");
    assert!(model.warnings[0].contains("give attn.o_proj 4096 inputs, where the config gives 1024"));
    assert!(read(&dense(), OUT, &[(".weight", "BF16", &[1024, 1023])]).unwrap_err().contains("2 ranks cannot share"));
}

#[test]
fn experts_are_read_one_by_one_or_stacked() {
    let apart: [Tensor<'_>; 2] =
        [("0.down_proj.weight", "U8", &[1024, 128]), ("0.down_proj.weight_scale", "U8", &[1024, 8])];
    for tensors in [&apart[..], &[("down_proj_blocks", "U8", &[32, 1024, 8, 16])]] {
        let model = read(&latent(), "model.layers.1.mlp.experts.", tensors).unwrap();
        assert_eq!(formats(&model, "experts"), "mxfp4 x1, fp8 x2");
        assert_eq!(layer(&model, "experts").shape.to_string(), "model_dim=1024 inter_dim=128 expert=32 topk=4");
    }
}

#[test]
fn a_quantised_weight_that_no_rule_lists_is_named() {
    let model = read(&latent(), "model.layers.2.self_attn.side_proj", &[(".weight", "F8_E4M3", &[64, 1024])]).unwrap();
    assert_eq!(model.warnings, ["the tensors hold quantised weights that no rule lists: self_attn.side_proj"]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(4), ..ProptestConfig::default() })]

    #[test]
    fn any_header_gives_valid_problems_or_an_error(
        module in prop::sample::select(vec![OUT, "model.layers.1.mlp.experts.down_proj", "model.layers.1.mlp.gate"]),
        suffix in prop::sample::select(vec![".weight", ".qweight", ".weight_packed", "_blocks"]),
        dtype in prop::sample::select(vec!["BF16", "F8_E4M3", "F4", "U8", "I8", "I32", "?"]),
        [codes, scales] in prop::array::uniform2(
            prop::collection::vec(prop::sample::select(vec![0, 1, 8, 1024, 1 << 24, usize::MAX]), 0..5),
        ),
    ) {
        let model = read(&latent(), module, &[(suffix, dtype, &codes), (".weight_scale", "U8", &scales)]);
        for layer in model.into_iter().flat_map(|model| model.layers) {
            prop_assert!(layer.problems(4).iter().all(|problem| problem.validate().is_ok()));
        }
    }
}
