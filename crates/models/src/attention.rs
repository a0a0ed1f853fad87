//! The projections of each kind of attention.

use tilehone_core::Result;

use crate::family;
use crate::walk::{UNQUANTIZED, Walk};

const HEADS: &str = "num_attention_heads";

impl Walk<'_> {
    pub fn attention(&mut self) -> Result<()> {
        let recurrent = self.linear_attention_layers()?;
        self.at = (0..self.depth).filter(|layer| !recurrent.contains(layer)).collect();
        if self.config.has("o_lora_rank") {
            self.low_rank_output()?;
        } else if self.config.has("kv_lora_rank") {
            self.latent()?;
        } else {
            self.grouped_query()?;
        }
        if self.config.has("index_n_heads") {
            self.indexer()?;
        }
        self.at = recurrent;
        if self.at.is_empty() { Ok(()) } else { self.gated_delta_net() }
    }

    fn linear_attention_layers(&self) -> Result<Vec<usize>> {
        let kinds = self.config.list("layer_types")?;
        if kinds.is_empty() && self.config.has("linear_num_value_heads") {
            let interval = self.config.size_or("full_attention_interval", 4)?;
            return Ok((0..self.depth).filter(|layer| !(layer + 1).is_multiple_of(interval)).collect());
        }
        Ok((0..self.depth.min(kinds.len())).filter(|&layer| kinds[layer] == "linear_attention").collect())
    }

    fn grouped_query(&mut self) -> Result<()> {
        const KV_HEADS: &str = "num_key_value_heads";
        let (config, tp) = (self.config, self.deployment.tp);
        let all_heads = config.size(HEADS)?;
        let head_dim = if config.has("head_dim") {
            config.size("head_dim")?
        } else if self.hidden.is_multiple_of(all_heads) {
            self.hidden / all_heads
        } else {
            return Err(
                config.error("head_dim", format_args!("is missing, and `{HEADS}` does not divide `hidden_size`"))
            );
        };
        let q = self.shard(HEADS)? * head_dim;
        // Once there are more ranks than KV heads, each rank holds a copy of one.
        let kv_heads = config.size_or(KV_HEADS, all_heads)?;
        let kv = head_dim * if tp.is_multiple_of(kv_heads) { 1 } else { self.divide(KV_HEADS, kv_heads, "tp", tp)? };
        let gated = config.flag("attn_output_gate")?.unwrap_or(config.has("linear_num_value_heads"));
        let parts = [
            ("attn.q_proj", "self_attn.q_proj", if gated { 2 * q } else { q }),
            ("attn.k_proj", "self_attn.k_proj", kv),
            ("attn.v_proj", "self_attn.v_proj", kv),
        ];
        self.fused("attn.qkv_proj", &parts, self.hidden)?;
        self.linear(("attn.o_proj", "self_attn.o_proj", self.hidden), q)
    }

    /// Multi-head latent attention. The projections down to the latents are not sharded.
    fn latent(&mut self) -> Result<()> {
        let config = self.config;
        let heads = self.shard(HEADS)?;
        let (nope, rope) = (config.size("qk_nope_head_dim")?, config.count("qk_rope_head_dim")?);
        let (value, kv_rank) = (config.size("v_head_dim")?, config.size("kv_lora_rank")?);
        let kv_down = ("attn.kv_a_proj_with_mqa", "self_attn.kv_a_proj_with_mqa", kv_rank + rope);
        match config.count("q_lora_rank")? {
            0 => {
                self.linear(("attn.q_proj", "self_attn.q_proj", heads * (nope + rope)), self.hidden)?;
                self.linear(kv_down, self.hidden)?;
            }
            q_rank => {
                let q_down = ("attn.q_a_proj", "self_attn.q_a_proj", q_rank);
                self.fused("attn.fused_qkv_a_proj", &[q_down, kv_down], self.hidden)?;
                self.linear(("attn.q_b_proj", "self_attn.q_b_proj", heads * (nope + rope)), q_rank)?;
            }
        }
        self.linear(("attn.kv_b_proj", "self_attn.kv_b_proj", heads * (nope + value)), kv_rank)?;
        self.linear(("attn.o_proj", "self_attn.o_proj", self.hidden), heads * value)
    }

    /// DeepSeek-V4's attention: one KV head, and an output projection in two steps.
    fn low_rank_output(&mut self) -> Result<()> {
        let config = self.config;
        let (head_dim, q_rank) = (config.size("head_dim")?, config.size("q_lora_rank")?);
        let down = [("attn.q_a_proj", "attn.wq_a", q_rank), ("attn.kv_proj", "attn.wkv", head_dim)];
        let (q_up, out) = if self.fuses() { ("attn.wq_b", "attn.wo_b") } else { ("attn.q_b_proj", "attn.o_b_proj") };
        self.fused("attn.fused_wqa_wkv", &down, self.hidden)?;
        self.linear((q_up, "attn.wq_b", self.shard(HEADS)? * head_dim), q_rank)?;
        self.linear((out, "attn.wo_b", self.hidden), self.shard("o_groups")? * config.size("o_lora_rank")?)?;
        self.leave("attn.wo_a", "is a batched GEMM");
        self.leave("attn.compressor", UNQUANTIZED);
        Ok(())
    }

    /// Sparse attention's choice of tokens, which is not sharded.
    fn indexer(&mut self) -> Result<()> {
        let config = self.config;
        let head_dim = config.size("index_head_dim")?;
        let queries = ("indexer.wq_b", "self_attn.indexer.wq_b", config.size("index_n_heads")? * head_dim);
        self.linear(queries, config.size("q_lora_rank")?)?;
        if config.has("o_lora_rank") {
            self.leave("indexer.compressor", UNQUANTIZED);
        } else if self.fuses() {
            self.leave("indexer.wk", UNQUANTIZED);
        } else {
            self.linear(("indexer.wk", "self_attn.indexer.wk", head_dim), self.hidden)?;
        }
        self.leave("indexer.weights_proj", UNQUANTIZED);
        Ok(())
    }

    fn gated_delta_net(&mut self) -> Result<()> {
        let keys = self.shard("linear_num_key_heads")? * self.config.size("linear_key_head_dim")?;
        let values = self.shard("linear_num_value_heads")? * self.config.size("linear_value_head_dim")?;
        if family::is(self.config, "qwen3next") {
            // Its checkpoint holds the fused weight.
            self.linear(("linear_attn.in_proj_qkvz", "linear_attn.in_proj_qkvz", 2 * (keys + values)), self.hidden)?;
        } else {
            let qkv = ("linear_attn.in_proj_qkv", "linear_attn.in_proj_qkv", 2 * keys + values);
            let z = ("linear_attn.in_proj_z", "linear_attn.in_proj_z", values);
            self.fused("linear_attn.in_proj_qkvz", &[qkv, z], self.hidden)?;
        }
        self.leave("linear_attn.in_proj_ba", UNQUANTIZED);
        self.linear(("linear_attn.out_proj", "linear_attn.out_proj", self.hidden), values)
    }
}
