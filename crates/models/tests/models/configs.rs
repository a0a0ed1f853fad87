//! The rules that turn a config into layers.

use std::collections::BTreeSet;

use proptest::prelude::*;
use serde_json::{Value, json};
use tilehone_core::{Activation, ActivationFormat, Dtype, Problem, WeightFormat};
use tilehone_models::{Config, Deployment, Engine, Scheme, Shape};

use crate::support::*;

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
    let found = listing(&latent(), deployment.clone());
    assert_eq!(found.last().unwrap(), "experts model_dim=1024 inter_dim=576 expert=9 topk=5");
    assert!(!found.iter().any(|layer| layer.starts_with("shared.")));
    assert_eq!(experts(&latent(), Deployment { engine: Engine::Sglang, tp: 8, ..deployment }).inter_dim, 288);
}

#[test]
fn mx_experts_are_cut_between_groups_and_padded_on_request() {
    let deployment = Deployment { weights: Some(Scheme::Mxfp4), ..tp(4) };
    assert_eq!(experts(&latent(), tp(4)).inter_dim, 144);
    assert_eq!(experts(&latent(), deployment.clone()).inter_dim, 160);
    assert_eq!(experts(&latent(), Deployment { pad_experts: 256, ..deployment }).inter_dim, 256);
}

#[test]
fn formats_come_from_the_config() {
    let quark = json!({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4", "group_size": 32},
                       "input_tensors": {"dtype": "fp4", "group_size": 32}}});
    let problem = experts(&with(latent(), json!({"quantization_config": quark, "torch_dtype": "float16"})), tp(1));
    assert_eq!((problem.weights, problem.activations), (WeightFormat::Mxfp4, ActivationFormat::Mxfp8));
    assert_eq!(problem.dtype, Dtype::F16);
    assert_eq!(experts(&with(latent(), json!({"expert_dtype": "fp4"})), tp(1)).weights, WeightFormat::Mxfp4);
    assert_eq!(experts(&with(latent(), json!({"model_type": "gpt_oss"})), tp(1)).activation, Activation::Swiglu);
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
    let mut layer = layers(&latent(), tp(1)).unwrap().layers.remove(0);
    let counts =
        |layer: &tilehone_models::Layer, most| layer.problems(most).iter().map(Problem::tokens).collect::<Vec<_>>();
    assert_eq!(counts(&layer, 1), [1]);
    assert_eq!(counts(&layer, 9), [1, 2, 4, 8, 16]);
    layer.rows_per_token = 4;
    assert_eq!(counts(&layer, 2), [1, 2, 4, 8]);
    assert_eq!(counts(&layer, 32768).last(), Some(&32768));
}

#[test]
fn a_field_that_is_zero_or_empty_announces_nothing() {
    let unused = json!({"shared_intermediate_size": 0, "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0,
                        "attn_type_list": [1, 1, 1, 1], "mamba_d_state": null, "linear_attn_config": {}});
    assert_eq!(layers(&with(dense(), unused), tp(2)).unwrap(), layers(&dense(), tp(2)).unwrap());
}

#[test]
fn gemmas_global_layers_have_sizes_of_their_own() {
    let kind = |layer: usize| if layer % 6 == 5 { "full_attention" } else { "sliding_attention" };
    let gemma = json!({"model_type": "gemma4", "hidden_size": 5376, "num_hidden_layers": 12, "intermediate_size": 21504,
                       "num_attention_heads": 32, "head_dim": 256, "num_key_value_heads": 16, "global_head_dim": 512,
                       "num_global_key_value_heads": 4, "attention_k_eq_v": true,
                       "layer_types": (0..12).map(kind).collect::<Vec<_>>()});
    let model = layers(&gemma, tp(1)).unwrap();
    let found: Vec<_> = model.layers[..4].iter().map(|layer| format!("{} x{}", layer.shape, layer.count)).collect();
    assert_eq!(found, ["N=16384 K=5376 x10", "N=5376 K=8192 x10", "N=20480 K=5376 x2", "N=5376 K=16384 x2"]);
    assert_eq!(model.warnings, [""; 0]);
}

#[test]
fn single_layers_may_override_sizes() {
    let found = listing(&with(dense(), json!({"per_layer_config": {"2": {"intermediate_size": 512}}})), tp(1));
    assert_eq!(found[4..], ["mlp.gate_up_proj N=1024 K=1024", "mlp.down_proj N=1024 K=512"]);
}

#[test]
fn a_size_that_no_rule_reads_is_named() {
    let model = layers(&with(dense(), json!({"side_head_dim": 96, "sliding_window_size": 128})), tp(1)).unwrap();
    assert_eq!(model.warnings, ["no rule reads `side_head_dim`, so layers may be missing or have other sizes"]);
    assert!(model.notes[0].contains("not been checked against an engine's model of \"MistralForCausalLM\""));
}

#[test]
fn the_docs_list_the_checked_architectures() {
    let page = include_str!("../../../../docs/bring-up.md");
    let listed = page.split('`').filter(|word| word.ends_with("ForCausalLM") || word.ends_with("Generation"));
    assert_eq!(BTreeSet::from_iter(listed), tilehone_models::checked_architectures().collect());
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
        let others = "o_lora_rank index_n_heads layer_types moe_layer_freq text_config per_layer_config vocab_size";
        fields.extend(others.split(' ').map(String::from));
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
