//! The projections of each kind of attention.

use tilehone_core::Result;

use super::builder::Builder;
use super::linear::{Axis, Linear, Precision};
use crate::architecture::Family;
use crate::config::whole;
use crate::deployment::Engine;
use crate::quantization::Tool;

const HEADS: &str = "num_attention_heads";

/// Adds the present decoder layer's attention.
pub(super) fn add(builder: &mut Builder<'_>) -> Result<()> {
    if builder.fields.is_set("o_lora_rank") {
        low_rank_output(builder)
    } else if builder.fields.is_set("kv_lora_rank") {
        latent(builder)
    } else {
        grouped_query(builder)
    }
}

fn grouped_query(builder: &mut Builder<'_>) -> Result<()> {
    let (fields, hidden, ranks) = (&builder.fields, builder.hidden, builder.ranks.attention);
    let kind = fields.item("layer_types")?;
    let is_global = kind.is_some_and(|kind| kind == "full_attention");
    let shares_k_and_v = is_global && fields.flag("attention_k_eq_v")? == Some(true);
    // MiMo gives its sliding-window layers sizes of their own, and Gemma its global layers.
    let is_windowed = fields.item("hybrid_layer_pattern")?.and_then(whole) == Some(1);
    let field = |own: &'static str, applies, usual| if applies && fields.is_set(own) { own } else { usual };
    let kv_field = fields.spelling(&["num_attention_groups", "num_key_value_heads"]);
    let kv_field = field("num_global_key_value_heads", shares_k_and_v, kv_field);
    let kv_field = field("swa_num_key_value_heads", is_windowed, kv_field);
    let head_field = field("swa_head_dim", is_windowed, field("global_head_dim", is_global, "head_dim"));
    let value_field = field("swa_v_head_dim", is_windowed, "v_head_dim");

    // Step lists each layer's query heads, or gives other heads to the layers of one kind.
    const LISTED: &str = "num_attention_heads_per_layer";
    const OTHER: &str = "attention_other_setting";
    let heads = if let Some(listed) = fields.item(LISTED)? {
        let size = whole(listed).filter(|&size| size > 0).ok_or_else(|| fields.error(LISTED, "must list sizes"))?;
        builder.cut(LISTED, size, ranks)?
    } else if fields.get(OTHER).is_some_and(|other| Some(&other["attention_type"]) == kind) {
        builder.cut(OTHER, fields.nested_size(OTHER, HEADS)?, ranks)?
    } else {
        builder.shard(field("swa_num_attention_heads", is_windowed, HEADS), ranks)?
    };
    let head_dim = if fields.get(head_field).is_some() {
        fields.size(head_field)?
    } else if hidden.is_multiple_of(heads.whole) {
        hidden / heads.whole
    } else {
        return Err(fields.error("head_dim", format_args!("is missing, and `{HEADS}` does not divide `hidden_size`")));
    };
    let value_dim = fields.size_or(value_field, head_dim)?;
    // Once there are more ranks than KV heads, each rank holds a copy of one.
    let kv_heads = fields.size_or(kv_field, heads.whole)?;
    let kv_heads = builder.cut(kv_field, kv_heads, if ranks.is_multiple_of(kv_heads) { kv_heads } else { ranks })?;

    let has_gate_in_q = fields.flag("attn_output_gate")?.unwrap_or(fields.is_set("linear_num_value_heads"));
    let has_gate_per_head = fields.flag("use_head_wise_attn_gate")? == Some(true);
    let bias = fields.flag("attention_bias")? == Some(true);
    let reuses_kv = fields.layer + fields.count("num_kv_shared_layers")? >= builder.depth;
    let q = ("attn.q_proj", heads.times(head_dim).times(if has_gate_in_q { 2 } else { 1 }));
    let k = ("attn.k_proj", kv_heads.times(head_dim));
    // Where keys serve as values, the checkpoint has no `v_proj`, and a fused layer holds `k_proj` twice.
    let v = (if shares_k_and_v { k.0 } else { "attn.v_proj" }, kv_heads.times(value_dim));
    let projection = match () {
        () if reuses_kv => Linear::new(q.0, q.1, hidden),
        () if shares_k_and_v && !builder.fuses() => Linear::fused("attn.qkv_proj", &[q, k], hidden),
        () => Linear::fused("attn.qkv_proj", &[q, k, v], hidden),
    };
    builder.linear(Linear { bias: bias || builder.architecture.is("qwen2"), ..projection })?;
    if builder.family == Family::MuseGlimmer {
        builder.linear(Linear::new("attn.output_gate_proj", heads.times(head_dim), hidden))?;
    }
    if has_gate_per_head {
        builder.linear(Linear::new("attn.g_proj", heads, hidden).with(Precision::Small))?;
    }
    let bias = bias && builder.family != Family::Qwen;
    builder.linear(Linear { bias, ..Linear::new("attn.o_proj", hidden, heads.times(value_dim)) })
}

/// Multi-head latent attention. The projections down to the latents are not sharded.
fn latent(builder: &mut Builder<'_>) -> Result<()> {
    let (fields, hidden) = (&builder.fields, builder.hidden);
    let heads = builder.shard(HEADS, builder.ranks.attention)?;
    let (nope, rope) = (fields.size("qk_nope_head_dim")?, fields.count("qk_rope_head_dim")?);
    let (value, kv_rank, q_rank) =
        (fields.size("v_head_dim")?, fields.size("kv_lora_rank")?, fields.count("q_lora_rank")?);
    let is_dequantized = builder.family == Family::Glm5Next
        && builder.deployment.engine == Engine::Vllm
        && matches!(builder.plug_in.tool, Some(Tool::Fp8 | Tool::Quark));
    let precision = if is_dequantized { Precision::Dequantized } else { Precision::Usual };

    let kv_down = ("attn.kv_a_proj_with_mqa", Axis::from(kv_rank + rope));
    let q_down = ("attn.q_a_proj", Axis::from(q_rank));
    let gate = (fields.flag("mla_use_output_gate")? == Some(true)).then(|| ("attn.g_proj", heads.times(value)));
    let mut layers = Vec::new();
    if q_rank == 0 {
        layers.push(Linear::new("attn.q_proj", heads.times(nope + rope), hidden));
        layers.extend([kv_down].into_iter().chain(gate).map(|(name, outputs)| Linear::new(name, outputs, hidden)));
    } else {
        layers.push(match gate {
            Some(gate) => Linear::fused("attn.fused_qkv_a_g_proj", &[q_down, kv_down, gate], hidden),
            None => Linear::fused("attn.fused_qkv_a_proj", &[q_down, kv_down], hidden),
        });
        layers.push(Linear::new("attn.q_b_proj", heads.times(nope + rope), q_rank));
    }
    let is_server = builder.deployment.engine.is_server();
    layers.push(Linear { is_absorbed: is_server, ..Linear::new("attn.kv_b_proj", heads.times(nope + value), kv_rank) });
    layers.push(Linear::new("attn.o_proj", hidden, heads.times(value)));
    if has_own_indexer(builder)? {
        let (index_heads, index_dim) = (fields.size("index_n_heads")?, fields.size("index_head_dim")?);
        layers.push(Linear::new("indexer.wq_b", index_heads * index_dim, fields.size("q_lora_rank")?));
        let parts = [("indexer.wk", Axis::from(index_dim)), ("indexer.weights_proj", Axis::from(index_heads))];
        // SGLang joins these two only where the indexer's rotary embedding is interleaved, as GLM-5's is.
        let engine = builder.deployment.engine;
        let is_joined = match engine {
            Engine::Sglang => fields.flag("indexer_rope_interleave")? == Some(true),
            _ => is_server,
        };
        if is_joined {
            layers.push(Linear::fused("indexer.wk_weights_proj", &parts, hidden).with(Precision::Unquantized));
        } else {
            let [keys, weights] = parts.map(|(name, outputs)| Linear::new(name, outputs, hidden));
            layers.push(if engine == Engine::Atom { keys.with(Precision::Unquantized) } else { keys });
            layers.push(weights.with(Precision::Unquantized));
        }
    }
    for layer in layers {
        builder.linear(if layer.precision == Precision::Usual { layer.with(precision) } else { layer })?;
    }
    // To decode, servers multiply each head's query and result by its two parts of `kv_b_proj`.
    if is_server {
        builder.derived("attn.W_UK", [heads.per_rank(), kv_rank, nope]);
        builder.derived("attn.W_UV", [heads.per_rank(), value, kv_rank]);
    }
    Ok(())
}

/// Whether a layer of sparse attention chooses its own tokens. The others reuse an earlier layer's choice.
fn has_own_indexer(builder: &Builder<'_>) -> Result<bool> {
    let fields = &builder.fields;
    if !fields.is_set("index_n_heads") {
        return Ok(false);
    }
    let pattern = fields.get("index_topk_pattern");
    if let Some(kind) = fields.item("indexer_types")? {
        return Ok(kind != "shared");
    }
    if let Some(pattern) = pattern {
        let letter = pattern.as_str().and_then(|letters| letters.get(fields.layer..=fields.layer));
        return Ok(letter.or(pattern[fields.layer].as_str()) != Some("S"));
    }
    let offset =
        if fields.get("index_skip_topk_offset").is_some() { fields.count("index_skip_topk_offset")? } else { 2 };
    Ok((fields.layer + 1).saturating_sub(offset).is_multiple_of(fields.size_or("index_topk_freq", 1)?))
}

/// DeepSeek-V4's attention: one KV head, and an output projection in two steps, of which the first is batched.
fn low_rank_output(builder: &mut Builder<'_>) -> Result<()> {
    let (fields, hidden, ranks) = (&builder.fields, builder.hidden, builder.ranks.attention);
    let (head_dim, q_rank) = (fields.size("head_dim")?, fields.size("q_lora_rank")?);
    let (queries, groups) = (builder.shard(HEADS, ranks)?.times(head_dim), builder.shard("o_groups", ranks)?);
    let middle = groups.times(fields.size("o_lora_rank")?);
    let (q_up, out) = if builder.fuses() { ("attn.wq_b", "attn.wo_b") } else { ("attn.q_b_proj", "attn.o_b_proj") };
    let down = [("attn.q_a_proj", q_rank.into()), ("attn.kv_proj", head_dim.into())];
    let mut layers = vec![
        Linear::fused("attn.fused_wqa_wkv", &down, hidden),
        Linear::new(q_up, queries, q_rank),
        Linear { batch: Some(groups.per_rank()), ..Linear::new("attn.wo_a", middle, queries.whole / groups.whole) },
        Linear::new(out, hidden, middle),
    ];

    // A compressor projects to keys and to gates, and does so twice where its windows overlap.
    let unquantized = |name, outputs: usize, inputs| Linear::new(name, outputs, inputs).with(Precision::Unquantized);
    let ratio = compress_ratio(builder)?;
    let is_v41 = builder.family == Family::DeepseekV41;
    let is_source = fields.lists_layer("kv_source_layer_ids")?;
    if is_v41 && is_source {
        layers.push(unquantized("attn.compressor", head_dim * if ratio > 1 { 2 } else { 1 }, hidden));
    } else if !is_v41 && ratio > 1 {
        layers.push(unquantized("attn.compressor", head_dim * if ratio == 4 { 4 } else { 2 }, hidden));
    }
    let has_indexer = if is_v41 { fields.lists_layer("index_source_layer_ids")? } else { ratio == 4 };
    if fields.is_set("index_n_heads") && fields.is_set("index_head_dim") && has_indexer {
        let (index_heads, index_dim) = (fields.size("index_n_heads")?, fields.size("index_head_dim")?);
        layers.push(Linear::new("indexer.wq_b", index_heads * index_dim, q_rank));
        layers.extend((!is_v41).then(|| unquantized("indexer.compressor", 4 * index_dim, hidden)));
        layers.extend((is_v41 && is_source).then(|| unquantized("indexer.wk", index_dim, head_dim)));
        layers.push(unquantized("indexer.weights_proj", index_heads, hidden));
    }
    if fields.lists_layer("engram_layer_ids")? {
        let hashes = (fields.size("engram_max_ngram_size")? - 1).max(1) * fields.size("engram_n_heads")?;
        let slices = if builder.ranks.sequence_parallel { 1 } else { ranks };
        let outputs = builder.cut("hidden_size", hidden * (fields.size("hc_mult")? + 1), slices)?;
        layers.push(Linear::new("engram.wkv", outputs, Axis::from(hashes).times(fields.size("engram_head_dim")?)));
    }
    layers.into_iter().try_for_each(|layer| builder.linear(layer))
}

/// The number of tokens that the present layer compresses into one key. At 4, a DeepSeek-V4 layer has an indexer.
fn compress_ratio(builder: &Builder<'_>) -> Result<usize> {
    let fields = &builder.fields;
    Ok(match (fields.item("compress_ratios")?, fields.item("layer_types")?) {
        (Some(ratio), _) => whole(ratio).unwrap_or(0),
        (None, Some(kind)) if kind == "heavily_compressed_attention" => 128,
        (None, Some(kind)) if kind != "compressed_sparse_attention" => 0,
        (None, _) => 4,
    })
}
