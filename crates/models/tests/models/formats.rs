//! The format that each quantisation tool's settings give each module.

use serde_json::{Value, json};
use tilehone_models::{Config, Deployment, Engine, Model, Scheme};

use crate::support::*;

fn read(settings: Value) -> Model {
    layers(&quantized(latent(), settings), tp(1)).unwrap()
}

#[track_caller]
fn assert_formats(model: &Model, wanted: &[(&str, &str)]) {
    for &(name, wanted) in wanted {
        assert_eq!(formats(model, name), wanted, "{name}");
    }
}

fn fp8_without(modules: Value) -> Value {
    json!({"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": modules})
}

#[test]
fn quark_gives_attention_a_format_of_its_own() {
    let scheme = |weight: Value| json!({"weight": weight, "input_tensors": {}});
    let glm = json!({
        "architectures": ["GlmMoeDsaForCausalLM"], "hidden_size": 6144, "num_hidden_layers": 4, "num_attention_heads": 64,
        "q_lora_rank": 2048, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256,
        "index_n_heads": 32, "index_head_dim": 128, "first_k_dense_replace": 3, "intermediate_size": 12288,
        "moe_intermediate_size": 2048, "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8,
        "quantization_config": {
            "quant_method": "quark",
            "global_quant_config": scheme(json!({"dtype": "fp4", "group_size": 32})),
            "layer_quant_config": {"*self_attn*": scheme(json!({"dtype": "fp8_e4m3", "block_size": [128, 128]}))},
            "exclude": ["re:.*layers\\.0\\.mlp\\..*"],
        },
    });
    let model = layers(&glm, tp(2)).unwrap();
    let taken = model.layers.iter().filter(|layer| layer.weights == Scheme::Fp8 && layer.runs_as().is_ok());
    assert_eq!(
        taken.map(|layer| layer.shape.to_string()).collect::<Vec<_>>(),
        ["N=2624 K=6144", "N=8192 K=2048", "N=14336 K=512", "N=6144 K=8192", "N=4096 K=2048"]
    );
    assert_formats(&model, &[("experts", "mxfp4 x1"), ("mlp.down_proj", "bf16 x1, mxfp4 x2")]);
}

#[test]
fn compressed_tensors_has_groups_with_targets_and_a_list_to_ignore() {
    let blocks = json!({"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]});
    let model = read(json!({
        "quant_method": "compressed-tensors",
        "config_groups": {
            "rest": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, "strategy": "channel"}},
            "attention": {"targets": ["re:.*self_attn.*"], "weights": blocks, "input_activations": {}},
            "experts": {"targets": ["re:.*mlp\\.experts.*"], "weights": {"type": "int", "num_bits": 4, "group_size": 32}},
        },
        // Only a whole path or a regular expression matches, so the last two entries match nothing.
        "ignore": ["model.layers.1.self_attn.o_proj", "re:.*shared_experts.*", "q_b_proj", "model.layers.0.mlp"],
    }));
    assert_formats(
        &model,
        &[
            ("attn.q_b_proj", "fp8 x4"),
            ("attn.o_proj", "fp8 x3, bf16 x1"),
            ("mlp.down_proj", "fp8_channel x1"),
            ("shared.down_proj", "bf16 x3"),
            ("experts", "int4 x3"),
        ],
    );
}

#[test]
fn each_engine_matches_fp8s_list_in_its_own_way() {
    let config = quantized(latent(), fp8_without(json!(["model.layers.0.self_attn.q_b_proj", "o_proj", "gate"])));
    for (engine, o_proj) in [
        (Engine::Vllm, "fp8 x4"),
        (Engine::Atom, "fp8 x4"),
        (Engine::Sglang, "bf16 x4"),
        (Engine::Transformers, "bf16 x4"),
    ] {
        let model = layers(&config, Deployment { engine, ..tp(1) }).unwrap();
        assert_formats(
            &model,
            &[("attn.q_b_proj", "bf16 x1, fp8 x3"), ("attn.o_proj", o_proj), ("mlp.down_proj", "fp8 x1")],
        );
    }
}

#[test]
fn an_entry_that_the_engine_overlooks_excludes_nothing_and_is_named() {
    let model = read(fp8_without(json!(["model.layers.*.self_attn.o_proj"])));
    assert_eq!(formats(&model, "attn.o_proj"), "fp8 x4");
    assert!(model.warnings[0].contains("\"model.layers.*.self_attn.o_proj\" from quantisation, but vLLM does not"));
}

#[test]
fn the_parts_of_a_fused_layer_must_agree() {
    let config = quantized(latent(), fp8_without(json!(["model.layers.0.mlp.up_proj"])));
    let error = layers(&config, tp(1)).unwrap_err();
    assert!(error.contains("model.layers.0.mlp.gate_proj and model.layers.0.mlp.up_proj different formats"), "{error}");
    let apart = layers(&config, Deployment { engine: Engine::Transformers, ..tp(1) }).unwrap();
    assert_formats(&apart, &[("mlp.gate_proj", "fp8 x1"), ("mlp.up_proj", "bf16 x1")]);
}

#[test]
fn modelopt_may_keep_its_settings_in_a_file_of_its_own() {
    let mut config = Config::parse(&dense().to_string()).unwrap();
    assert!(config.needs_quantization_file());
    let mut file = json!({"quantization": {"quant_algo": "FP8", "exclude_modules": ["model.layers.3.mlp*"]}});
    config.set_quantization_file("hf_quant_config.json", &file.to_string()).unwrap();
    assert!(config.layers(&tp(1)).unwrap().warnings[0].contains("so vLLM builds every layer in 16 bits"));
    file["producer"] = json!({"name": "modelopt"});
    config.set_quantization_file("hf_quant_config.json", &file.to_string()).unwrap();
    let model = config.layers(&tp(1)).unwrap();
    assert_formats(&model, &[("attn.qkv_proj", "fp8_tensor x4"), ("mlp.down_proj", "fp8_tensor x3, bf16 x1")]);
}

#[test]
fn modelopt_in_mixed_precision_lists_each_module() {
    let mixed = json!({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"});
    assert!(layers(&quantized(latent(), mixed.clone()), tp(1)).unwrap_err().contains("quantized_layers` is missing"));
    let listed = json!({"model.layers.1.mlp.experts.0.up_proj": {"quant_algo": "NVFP4"},
                        "model.layers.0.self_attn.o_proj": {"quant_algo": "FP8"}});
    assert_formats(
        &read(with(mixed, json!({"quantized_layers": listed}))),
        &[("experts", "nvfp4 x1, bf16 x2"), ("attn.o_proj", "fp8_tensor x1, bf16 x3"), ("mlp.down_proj", "bf16 x1")],
    );
}

#[test]
fn awq_excludes_by_any_piece_of_a_path() {
    let model = read(json!({"quant_method": "awq", "bits": 4, "modules_to_not_convert": ["shared_exp", "kv_b"]}));
    assert_formats(&model, &[("shared.down_proj", "bf16 x3"), ("attn.kv_b_proj", "bf16 x4"), ("experts", "int4 x3")]);
    assert_eq!(Vec::from_iter(model.tunable(false).iter().map(|(layer, _)| layer.name)), ["experts"]);
}

#[test]
fn gptq_takes_the_first_dynamic_pattern_that_matches() {
    let dynamic = json!({"-:.*layers\\.0\\..*": {}, "+:.*o_proj": {"bits": 8}});
    let model = read(json!({"quant_method": "gptq", "bits": 4, "dynamic": dynamic}));
    assert_formats(&model, &[("attn.o_proj", "bf16 x1, int8 x3"), ("attn.q_b_proj", "bf16 x1, int4 x3")]);
}

#[test]
fn an_unknown_tools_layers_are_named_and_not_run() {
    let model = read(json!({"quant_method": "hqq"}));
    assert!(layer(&model, "attn.o_proj").runs_as().unwrap_err().contains("the format `hqq`"));
    assert!(model.tunable(false).is_empty());
}

#[test]
fn weights_named_on_request_replace_the_checkpoints() {
    let config = quantized(latent(), json!({"quant_method": "awq"}));
    let served = |scheme| layers(&config, Deployment { weights: Some(scheme), ..tp(1) }).unwrap();
    assert_formats(&served(Scheme::Fp8), &[("attn.o_proj", "fp8 x4"), ("experts", "fp8 x3"), ("router", "bf16 x3")]);
    assert_formats(&served(Scheme::Mxfp4), &[("attn.o_proj", "int4 x4"), ("experts", "mxfp4 x3")]);
}

#[test]
fn unusable_settings_are_named() {
    for (settings, wanted) in [
        (json!({"bits": 4}), "`quantization_config.quant_method` is missing"),
        (json!({"quant_method": "fp8", "weight_block_size": 128}), "weight_block_size` must be a list of two"),
        (fp8_without(json!("lm_head")), "modules_to_not_convert` must be a list"),
        (json!({"quant_method": "quark", "exclude": ["re:("]}), "exclude` holds \"re:(\""),
    ] {
        let error = layers(&quantized(latent(), settings), tp(1)).unwrap_err();
        assert!(error.contains(wanted), "{error}");
    }
}
