//! How each engine spreads a model over ranks, and what its plug-in takes.

use serde_json::{Value, json};
use tilehone_core::WeightLayout;
use tilehone_models::{Deployment, Engine};

use crate::support::*;

fn shared(config: &Value, deployment: Deployment) -> Vec<String> {
    listing(config, deployment).into_iter().filter(|layer| layer.starts_with("shared.")).collect()
}

fn on(engine: Engine, degree: usize) -> Deployment {
    Deployment { engine, ..tp(degree) }
}

#[test]
fn vllm_shards_no_shared_expert_once_experts_span_several_replicas() {
    let v3 = with(latent(), json!({"hidden_size": 7168, "moe_intermediate_size": 2048}));
    let whole = ["shared.gate_up_proj N=4096 K=7168", "shared.down_proj N=7168 K=2048"];
    assert_eq!(shared(&v3, Deployment { ep: 16, ..tp(8) }), whole);
    assert_eq!(shared(&v3, Deployment { ep: 16, dp: Some(2), ..tp(8) }), whole);
    assert_eq!(shared(&v3, Deployment { replicate_shared: true, ..on(Engine::Sglang, 8) }), whole);
    assert_eq!(shared(&v3, Deployment { ep: 8, ..tp(8) })[1], "shared.down_proj N=7168 K=256");
}

#[test]
fn vllm_pads_deepseek_v4s_shared_expert_to_whole_blocks() {
    let sizes = json!({"model_type": "deepseek_v4", "hidden_size": 7168, "moe_intermediate_size": 3072,
                       "o_lora_rank": 1024, "o_groups": 16, "head_dim": 512});
    let v4 = with(latent(), sizes);
    assert_eq!(shared(&v4, tp(16)), ["shared.gate_up_proj N=512 K=7168", "shared.down_proj N=7168 K=256"]);
}

#[test]
fn data_parallel_ranks_share_the_experts_and_their_tokens() {
    let sizes = |deployment| {
        let model = layers(&latent(), deployment).unwrap();
        let (out, experts) = (layer(&model, "attn.o_proj"), layer(&model, "experts"));
        format!("{}; {}; {} rows", out.shape, experts.shape, experts.rows_per_token)
    };
    let sharded = "N=1024 K=384; model_dim=1024 inter_dim=144 expert=32 topk=4; 2 rows";
    assert_eq!(sizes(Deployment { dp: Some(2), ..tp(2) }), sharded);
    assert_eq!(sizes(Deployment { dp: Some(2), ..on(Engine::Sglang, 4) }), sharded);
    let whole = "N=1024 K=768; model_dim=1024 inter_dim=576 expert=8 topk=4; 4 rows";
    assert_eq!(sizes(Deployment { dp: Some(4), ep: 4, ..tp(1) }), whole);
}

#[test]
fn a_layout_that_the_engine_lacks_is_refused() {
    for (deployment, wanted) in [
        (Deployment { dp: Some(2), ep: 2, ..tp(2) }, "--ep must be 1 or 4"),
        (Deployment { dp: Some(3), ..on(Engine::Sglang, 4) }, "--dp 3 does not divide --tp 4"),
        (Deployment { dp: Some(2), ..on(Engine::Atom, 2) }, "give --tp 1 --dp 4"),
        (Deployment { dp: Some(2), ..on(Engine::Transformers, 1) }, "leave out --dp"),
        (Deployment { dp: Some(0), ..tp(1) }, "--dp is 0"),
    ] {
        let error = layers(&latent(), deployment).unwrap_err();
        assert!(error.contains(wanted), "{error}");
    }
}

#[test]
fn atom_shuffles_weights_and_fuses_a_shared_expert_of_the_experts_format() {
    let model = layers(&latent(), on(Engine::Atom, 2)).unwrap();
    assert_eq!(model.layout, WeightLayout::Preshuffled);
    assert_eq!(layer(&model, "experts").shape.to_string(), "model_dim=1024 inter_dim=288 expert=33 topk=5");
    let fp4 = with(latent(), json!({"expert_dtype": "fp4"}));
    let padded = listing(&fp4, on(Engine::Atom, 2)).pop().unwrap();
    assert_eq!(padded, "experts model_dim=1024 inter_dim=512 expert=32 topk=4");
}

#[test]
fn sglang_keeps_an_indexers_keys_in_fp8_unless_its_rotary_embedding_is_interleaved() {
    let indexer = |engine, is_interleaved: bool| {
        let fields = json!({"index_n_heads": 8, "index_head_dim": 128, "indexer_rope_interleave": is_interleaved});
        let model = layers(&with(latent(), fields), on(engine, 1)).unwrap();
        ["indexer.wk", "indexer.wk_weights_proj"].map(|name| formats(&model, name))
    };
    assert_eq!(indexer(Engine::Sglang, false), ["fp8 x4", ""]);
    assert_eq!(indexer(Engine::Sglang, true), ["", "bf16 x4"]);
    assert_eq!(indexer(Engine::Vllm, false), ["", "bf16 x4"]);
}

#[test]
fn sglang_multiplies_deepseeks_router_and_a_tied_output_layer_itself() {
    let config = with(latent(), json!({"vocab_size": 512, "tie_word_embeddings": true}));
    for (engine, is_ours) in [(Engine::Vllm, true), (Engine::Sglang, false)] {
        let model = layers(&config, on(engine, 1)).unwrap();
        assert_eq!(["router", "lm_head"].map(|name| layer(&model, name).runs_as().is_ok()), [is_ours; 2], "{engine}");
    }
}

#[test]
fn a_note_says_where_sglang_would_run_the_experts_in_fp16() {
    let is_noted = |engine, fields| {
        let model = layers(&with(latent(), fields), on(engine, 1)).unwrap();
        model.notes.iter().any(|note| note.contains("--dtype bfloat16"))
    };
    assert!(is_noted(Engine::Sglang, json!({})) && is_noted(Engine::Sglang, json!({"torch_dtype": "float32"})));
    assert!(!is_noted(Engine::Sglang, json!({"dtype": "bfloat16"})) && !is_noted(Engine::Vllm, json!({})));
}

#[test]
fn a_layer_runs_only_where_the_engines_plug_in_takes_it() {
    let runs = |config: &Value, deployment, name| {
        layer(&layers(config, deployment).unwrap(), name).runs_as().map(|_| ()).map_err(String::from)
    };
    assert_eq!(runs(&dense(), tp(1), "attn.o_proj"), Ok(()));
    assert_eq!(
        runs(&dense(), Deployment { half_tokens: 0, ..tp(1) }, "attn.o_proj").unwrap_err(),
        "TILEHONE_BF16_TOKENS is 0"
    );
    assert_eq!(runs(&dense(), on(Engine::Transformers, 1), "attn.o_proj"), Ok(()));
    assert_eq!(runs(&latent(), tp(2), "attn.o_proj"), Ok(()));
    assert!(runs(&latent(), tp(4), "attn.o_proj").unwrap_err().contains("K to be a multiple of 128"));
    assert_eq!(runs(&latent(), tp(1), "experts"), Ok(()));
    assert_eq!(runs(&latent(), on(Engine::Sglang, 1), "experts"), Ok(()));
    assert!(runs(&latent(), on(Engine::Atom, 1), "experts").unwrap_err().contains("no plug-in for ATOM"));

    let unquantized = quantized(latent(), Value::Null);
    assert!(runs(&unquantized, tp(1), "experts").unwrap_err().contains("TILEHONE_BF16_EXPERTS=1"));
    assert_eq!(runs(&unquantized, Deployment { half_experts: true, ..tp(1) }, "experts"), Ok(()));
}

#[test]
fn int4_experts_are_taken_unless_their_groups_are_reordered_or_too_short() {
    let compressed = |weights: Value, activations: Value| {
        let weights = with(json!({"type": "int", "num_bits": 4, "group_size": 32}), weights);
        json!({"quant_method": "compressed-tensors",
               "config_groups": {"all": {"weights": weights, "input_activations": activations}}})
    };
    for (settings, refusal) in [
        (compressed(json!({"actorder": "weight"}), Value::Null), ""),
        (compressed(json!({"actorder": "group"}), Value::Null), "actorder reorders"),
        (compressed(json!({"group_size": 16}), Value::Null), "stored in INT4"),
        (compressed(json!({}), json!({"num_bits": 8})), "with 16-bit activations"),
        (json!({"quant_method": "awq", "group_size": 64}), ""),
        (json!({"quant_method": "gptq", "desc_act": false}), ""),
        (json!({"quant_method": "gptq", "desc_act": true}), "desc_act reorders"),
        (json!({"quant_method": "gptq", "desc_act": true, "group_size": -1}), ""),
        (json!({"quant_method": "gptq", "bits": 8}), "stored in INT8"),
    ] {
        let model = layers(&quantized(latent(), settings.clone()), tp(1)).unwrap();
        match layer(&model, "experts").runs_as() {
            Ok(problem) => {
                assert_eq!((problem.options().as_str(), refusal), ("w=int4 a=bf16 silu bf16", ""), "{settings}")
            }
            Err(reason) => assert!(!refusal.is_empty() && reason.contains(refusal), "{settings}: {reason}"),
        }
        assert!(layer(&model, "attn.o_proj").runs_as().is_err());
    }
}

#[test]
fn servers_decode_latent_attention_with_two_16_bit_batches() {
    let model = layers(&latent(), tp(2)).unwrap();
    let runs_as = |name| (layer(&model, name).runs_as().unwrap().to_string(), layer(&model, name).most_tokens);
    assert_eq!(runs_as("attn.W_UK"), ("M=1 N=256 K=64 w=bf16 B=8".into(), Some(64)));
    assert_eq!(runs_as("attn.W_UV"), ("M=1 N=48 K=256 w=bf16 B=8".into(), Some(64)));
    assert_eq!(runs_as("attn.kv_b_proj"), ("M=1 N=896 K=256".into(), None));
}

#[test]
fn the_share_counts_the_bytes_that_one_token_reads() {
    let blocks = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
    let sizes = json!({"vocab_size": 4096, "num_hidden_layers": 1, "num_local_experts": 8, "num_experts_per_tok": 2});
    let config = quantized(with(dense(), sizes), blocks);
    let ours = 1024.0 * (1280.0 + 1024.0 + 2.0 * 3.0 * 3072.0) * (1.0 + 4.0 / 16384.0);
    let router_and_head = 2.0 * 1024.0 * (8.0 + 4096.0);
    let share_of = |config, half_tokens| layers(config, Deployment { half_tokens, ..tp(1) }).unwrap().share_of_bytes();
    let (share, dense) = (share_of(&config, 0), dense());
    assert!((share - ours / (ours + router_and_head)).abs() < 1e-12, "{share}");
    assert_eq!([share_of(&config, 64), share_of(&dense, 0)], [1.0, 0.0]);
}
