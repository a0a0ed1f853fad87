//! Small configs, and short ways to ask for their layers.

use serde_json::{Value, json};
use tilehone_core::{MoeProblem, Problem};
use tilehone_models::{Config, Deployment, Layer, Model, Role};

pub fn dense() -> Value {
    json!({"architectures": ["MistralForCausalLM"], "hidden_size": 1024, "num_hidden_layers": 4,
           "num_attention_heads": 16, "num_key_value_heads": 2, "intermediate_size": 3072})
}

pub fn latent() -> Value {
    json!({"model_type": "deepseek_v9", "hidden_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 16,
           "q_lora_rank": 384, "kv_lora_rank": 256, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 48,
           "first_k_dense_replace": 1, "intermediate_size": 4096, "moe_intermediate_size": 576,
           "n_routed_experts": 32, "n_shared_experts": 1, "num_experts_per_tok": 4,
           "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})
}

pub fn with(mut config: Value, changes: Value) -> Value {
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

pub fn layers(config: &Value, deployment: Deployment) -> Result<Model, String> {
    Config::parse(&config.to_string()).and_then(|config| config.layers(&deployment)).map_err(|e| e.to_string())
}

pub fn tp(tp: usize) -> Deployment {
    Deployment { tp, ..Deployment::default() }
}

pub fn quantized(config: Value, settings: Value) -> Value {
    with(config, json!({"quantization_config": settings}))
}

fn main_layers(model: &Model) -> impl Iterator<Item = &Layer> {
    model.layers.iter().filter(|layer| layer.role == Role::Main)
}

/// The name and shape of each layer that outputs list by default.
pub fn listing(config: &Value, deployment: Deployment) -> Vec<String> {
    main_layers(&layers(config, deployment).unwrap()).map(|layer| format!("{} {}", layer.name, layer.shape)).collect()
}

/// The formats of the layers of one name, each with its count, as in `bf16 x1, fp8 x3`.
pub fn formats(model: &Model, name: &str) -> String {
    let named = model.layers.iter().filter(|layer| layer.name == name);
    named.map(|layer| format!("{} x{}", layer.weights.name(), layer.count)).collect::<Vec<_>>().join(", ")
}

pub fn layer<'a>(model: &'a Model, name: &str) -> &'a Layer {
    model.layers.iter().find(|layer| layer.name == name).unwrap_or_else(|| panic!("no {name} in {model:#?}"))
}

pub fn experts(config: &Value, deployment: Deployment) -> MoeProblem {
    match &layer(&layers(config, deployment).unwrap(), "experts").problem {
        Ok(Problem::Moe(problem)) => *problem,
        other => panic!("the experts are {other:?}"),
    }
}
