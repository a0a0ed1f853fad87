//! The rules that turn a config into layers.

use proptest::prelude::*;
use serde_json::{Value, json};
use tilehone_core::{Activation, ActivationFormat, Dtype, Problem, WeightFormat};
use tilehone_models::{Config, Deployment, Engine, Model, Shape};

fn dense() -> Value {
    json!({"architectures": ["MistralForCausalLM"], "hidden_size": 1024, "num_hidden_layers": 4,
           "num_attention_heads": 16, "num_key_value_heads": 2, "intermediate_size": 3072})
}

fn latent() -> Value {
    json!({"model_type": "deepseek_v9", "hidden_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 16,
           "q_lora_rank": 384, "kv_lora_rank": 256, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 48,
           "first_k_dense_replace": 1, "intermediate_size": 4096, "moe_intermediate_size": 576,
           "n_routed_experts": 32, "n_shared_experts": 1, "num_experts_per_tok": 4,
           "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})
}

fn with(mut config: Value, changes: Value) -> Value {
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn layers(config: &Value, deployment: Deployment) -> Result<Model, String> {
    Config::parse(&config.to_string()).and_then(|config| config.layers(&deployment)).map_err(|e| e.to_string())
}

fn tp(tp: usize) -> Deployment {
    Deployment { tp, ..Deployment::default() }
}

fn listing(config: &Value, deployment: Deployment) -> Vec<String> {
    layers(config, deployment).unwrap().layers.iter().map(|layer| format!("{} {}", layer.name, layer.shape)).collect()
}

fn experts(config: &Value, deployment: Deployment) -> tilehone_core::MoeProblem {
    match layers(config, deployment).unwrap().layers.pop().unwrap().problem {
        Ok(Problem::Moe(problem)) => problem,
        other => panic!("the last layer is {other:?}"),
    }
}

fn not_run(config: &Value, deployment: Deployment) -> Vec<&'static str> {
    layers(config, deployment).unwrap().layers.iter().filter(|l| l.problem.is_err()).map(|l| l.name).collect()
}

#[test]
fn kv_heads_are_duplicated_once_ranks_outnumber_them() {
    assert_eq!(listing(&dense(), tp(2))[0], "attn.qkv_proj N=640 K=1024");
    assert_eq!(listing(&dense(), tp(8))[0], "attn.qkv_proj N=256 K=1024");
}

#[test]
fn transformers_keeps_projections_apart() {
    let apart = listing(&dense(), Deployment { engine: Engine::Transformers, ..tp(1) });
    let wanted = [
        "attn.q_proj N=1024 K=1024",
        "attn.k_proj N=128 K=1024",
        "attn.v_proj N=128 K=1024",
        "attn.o_proj N=1024 K=1024",
        "mlp.gate_proj N=3072 K=1024",
        "mlp.up_proj N=3072 K=1024",
        "mlp.down_proj N=1024 K=3072",
    ];
    assert_eq!(apart, wanted);
}

#[test]
fn latent_attention_without_a_query_rank_projects_queries_directly() {
    let found = listing(&with(latent(), json!({"q_lora_rank": null})), tp(2));
    assert_eq!(found[..2], ["attn.q_proj N=768 K=1024", "attn.kv_a_proj_with_mqa N=288 K=1024"]);
}

#[test]
fn expert_parallel_ranks_hold_whole_experts_and_the_fused_shared_one() {
    let deployment = Deployment { ep: 4, fuse_shared: true, ..tp(4) };
    let found = listing(&latent(), deployment);
    assert_eq!(found.last().unwrap(), "experts model_dim=1024 inter_dim=576 expert=9 topk=5");
    assert!(!found.iter().any(|layer| layer.starts_with("shared.")));
    assert_eq!(experts(&latent(), Deployment { engine: Engine::Sglang, tp: 8, ..deployment }).inter_dim, 288);
}

#[test]
fn mx_experts_are_cut_between_groups_and_padded_on_request() {
    let deployment = Deployment { weights: Some(WeightFormat::Mxfp4), ..tp(4) };
    assert_eq!(experts(&latent(), tp(4)).inter_dim, 144);
    assert_eq!(experts(&latent(), deployment).inter_dim, 160);
    assert_eq!(experts(&latent(), Deployment { pad_experts: 256, ..deployment }).inter_dim, 256);
}

#[test]
fn formats_come_from_the_config() {
    let quark = json!({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4", "group_size": 32}}});
    let problem = experts(&with(latent(), json!({"quantization_config": quark, "torch_dtype": "float16"})), tp(1));
    assert_eq!((problem.weights, problem.activations), (WeightFormat::Mxfp4, ActivationFormat::Mxfp8));
    assert_eq!(problem.dtype, Dtype::F16);
    assert_eq!(experts(&with(latent(), json!({"expert_dtype": "fp4"})), tp(1)).weights, WeightFormat::Mxfp4);
    assert_eq!(experts(&with(latent(), json!({"model_type": "gpt_oss"})), tp(1)).activation, Activation::Swiglu);
}

#[test]
fn modules_that_the_checkpoint_keeps_wide_are_named_and_not_run() {
    let excluding = |patterns: Value| {
        let quantization = with(latent()["quantization_config"].clone(), json!({"modules_to_not_convert": patterns}));
        with(latent(), json!({"quantization_config": quantization}))
    };
    assert_eq!(not_run(&excluding(json!(["model.layers.*.self_attn.o_proj"])), tp(1)), ["attn.o_proj"]);
    assert_eq!(not_run(&excluding(json!(["re:.*shared_experts.*"])), tp(1)).len(), 2);
    assert_eq!(not_run(&excluding(json!(["model.layers.0.mlp"])), tp(1)), ["mlp.gate_up_proj", "mlp.down_proj"]);
    assert!(not_run(&excluding(json!(["gate", "model.layers.0.self_attn"])), tp(1)).is_empty());
    let all_fp8 = Deployment { weights: Some(WeightFormat::Fp8), ..tp(1) };
    assert!(not_run(&excluding(json!(["self_attn"])), all_fp8).is_empty());
}

#[test]
fn other_formats_are_not_run() {
    for quantization in [json!({"quant_method": "awq"}), json!({"quant_method": "fp8"})] {
        assert_eq!(not_run(&with(dense(), json!({"quantization_config": quantization})), tp(1)).len(), 4);
    }
}

#[test]
fn errors_name_the_field() {
    let cases = [
        (with(dense(), json!({"architectures": ["GPTNeoXForCausalLM"]})), tp(1), "`architectures` is \"GPTNeoX"),
        (json!({"model_type": "mamba"}), tp(1), "`model_type` is \"mamba\""),
        (with(dense(), json!({"mamba_d_state": 16})), tp(1), "`mamba_d_state`"),
        (dense(), tp(3), "`num_attention_heads` is 16, which --tp 3"),
        (with(dense(), json!({"num_key_value_heads": 3})), tp(2), "`num_key_value_heads` is 3"),
        (with(dense(), json!({"intermediate_size": 3001})), tp(2), "`intermediate_size` is 3001"),
        (latent(), Deployment { ep: 5, ..tp(1) }, "`n_routed_experts` is 32, which --ep 5"),
        (
            with(latent(), json!({"n_shared_experts": 0})),
            Deployment { fuse_shared: true, ..tp(1) },
            "`n_shared_experts`",
        ),
        (json!({"model_type": "qwen9", "text_config": {}}), tp(1), "`text_config.hidden_size` is missing"),
        (with(dense(), json!({"hidden_size": 1e30})), tp(1), "`hidden_size` is 1e"),
        (with(dense(), json!({"hidden_size": 10.5})), tp(1), "`hidden_size` is 10.5"),
        (with(dense(), json!({"head_dim": 1 << 24})), tp(1), "attn.qkv_proj"),
        (dense(), Deployment { ep: 2, ..tp(1) }, "--ep applies to experts"),
        (latent(), Deployment { activations: Some(ActivationFormat::Mxfp4), ..tp(1) }, "must be one of: fp8"),
    ];
    for (config, deployment, wanted) in cases {
        let error = layers(&config, deployment).unwrap_err();
        assert!(error.contains(wanted), "{error:?} lacks {wanted:?}");
    }
}

#[test]
fn an_unknown_architecture_follows_the_rules_on_request() {
    let renamed = with(dense(), json!({"architectures": ["NewForCausalLM"]}));
    assert_eq!(listing(&renamed, Deployment { any_architecture: true, ..tp(2) }), listing(&dense(), tp(2)));
}

#[test]
fn sizes_may_be_floats_or_text() {
    let retyped = with(dense(), json!({"hidden_size": 1024.0, "intermediate_size": " 3072"}));
    assert_eq!(listing(&retyped, tp(1)), listing(&dense(), tp(1)));
}

#[test]
fn pythons_non_finite_numbers_are_read_past_but_are_no_sizes() {
    let read = |fields: &str| {
        let text = dense().to_string().replacen('{', &format!("{{{fields},"), 1);
        Config::parse(&text).and_then(|config| config.layers(&tp(1))).map_err(|error| error.to_string())
    };
    assert_eq!(read(r#""limits": [NaN, -Infinity, Infinity], "note": "\"NaN""#), layers(&dense(), tp(1)));
    assert!(read(r#""head_dim": NaN"#).unwrap_err().contains("`head_dim`"));
}

#[test]
fn token_counts_are_the_powers_of_two_that_cover_the_maximum() {
    let mut layer = layers(&dense(), tp(1)).unwrap().layers.remove(0);
    let counts =
        |layer: &tilehone_models::Layer, most| layer.problems(most).iter().map(Problem::tokens).collect::<Vec<_>>();
    assert_eq!(counts(&layer, 1), [1]);
    assert_eq!(counts(&layer, 9), [1, 2, 4, 8, 16]);
    layer.rows_per_token = 4;
    assert_eq!(counts(&layer, 2), [1, 2, 4, 8]);
    assert_eq!(counts(&layer, 32768).last(), Some(&32768));
}

fn any_value() -> impl Strategy<Value = Value> {
    prop_oneof![
        (0..70_u64).prop_map(Value::from),
        prop::sample::select(vec![1_u64 << 24, (1 << 24) + 1, u64::MAX]).prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        prop::sample::select(vec![json!(null), json!(true), json!("x"), json!([0, "dense"]), json!({})]),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(4), ..ProptestConfig::default() })]

    #[test]
    fn any_fields_give_valid_problems_or_an_error(
        changes in prop::collection::vec((any::<prop::sample::Index>(), any_value()), 0..4),
        degree in 0..9_usize,
        fuse_shared: bool,
    ) {
        let mut config = latent();
        let mut fields: Vec<String> = config.as_object().unwrap().keys().cloned().collect();
        fields.extend(["o_lora_rank", "index_n_heads", "layer_types", "moe_layer_freq", "text_config"].map(String::from));
        for (field, value) in changes {
            config[field.get(&fields)] = value;
        }
        for layer in layers(&config, Deployment { fuse_shared, ..tp(degree) }).into_iter().flat_map(|m| m.layers) {
            prop_assert!(layer.problems(64).iter().all(|problem| problem.validate().is_ok()));
        }
    }

    #[test]
    fn fusion_keeps_the_number_of_weights(heads in 1..9_usize, width in 1..500_usize, degree in 1..5_usize) {
        let sizes = json!({"num_attention_heads": heads * degree, "intermediate_size": width * degree,
                           "moe_intermediate_size": width * degree});
        let weights = |engine| -> usize {
            let model = layers(&with(latent(), sizes.clone()), Deployment { engine, ..tp(degree) }).unwrap();
            model.layers.iter().map(|layer| if let Shape::Gemm { n, k } = layer.shape { n * k } else { 0 }).sum()
        };
        prop_assert_eq!(weights(Engine::Vllm), weights(Engine::Transformers));
    }
}
