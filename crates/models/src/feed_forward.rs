//! Dense MLPs, shared experts and routed experts.

use serde_json::Value;
use tilehone_core::{Activation, Dtype, Error, MX_GROUP, MoeProblem, Problem, Result, WeightFormat};

use crate::config::whole;
use crate::precision::Stored;
use crate::walk::{UNQUANTIZED, Walk};
use crate::{Engine, Layer, Shape, family};

/// The names of a gated MLP's layers: fused, gate, up and down.
type Names = [&'static str; 4];
const DENSE: Names = ["mlp.gate_up_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"];
const SHARED: Names = ["shared.gate_up_proj", "shared.gate_proj", "shared.up_proj", "shared.down_proj"];

impl Walk<'_> {
    pub fn feed_forward(&mut self) -> Result<()> {
        let count_field = self.config.spelling(&["n_routed_experts", "num_experts", "num_local_experts"]);
        let routed = self.config.count(count_field)? > 0;
        if !routed {
            self.refuse_expert_settings(count_field)?;
        }
        let dense = if routed { self.dense_layers()? } else { (0..self.depth).collect() };
        let sparse: Vec<usize> = (0..self.depth).filter(|layer| !dense.contains(layer)).collect();
        if !dense.is_empty() {
            self.at = dense;
            self.gated_mlp(DENSE, "mlp", self.shard("intermediate_size")?)?;
        }
        self.at = sparse;
        if self.at.is_empty() { Ok(()) } else { self.mixture(count_field) }
    }

    fn refuse_expert_settings(&self, count_field: &str) -> Result<()> {
        if self.config.count("num_experts_per_tok")? > 0 {
            let problem = "is set, but `n_routed_experts`, `num_experts` and `num_local_experts` are not";
            return Err(self.config.error("num_experts_per_tok", problem));
        }
        let flags = [
            ("--ep", self.deployment.ep > 1),
            ("--fuse-shared", self.deployment.fuse_shared),
            ("--pad-experts", self.deployment.pad_experts > 1),
            ("--weights mxfp4", self.deployment.weights == Some(WeightFormat::Mxfp4)),
            ("--weights mxfp8", self.deployment.weights == Some(WeightFormat::Mxfp8)),
            ("--activations", self.deployment.activations.is_some_and(|a| a != WeightFormat::Fp8.activations()[0])),
        ];
        match flags.iter().find(|(_, given)| *given) {
            Some((flag, _)) => Err(Error::Input(format!(
                "{flag} applies to experts, but the model has none: no `n_routed_experts`, `num_experts` or \
                 `{count_field}`"
            ))),
            None => Ok(()),
        }
    }

    /// The layers of a MoE model that have a dense MLP.
    fn dense_layers(&self) -> Result<Vec<usize>> {
        let config = self.config;
        let layers = 0..self.depth;
        let kinds = config.list("mlp_layer_types")?;
        if !kinds.is_empty() {
            return Ok(layers.filter(|&layer| kinds.get(layer).is_some_and(|kind| kind == "dense")).collect());
        }
        if let Some(Value::Array(marks)) = config.get("moe_layer_freq") {
            return Ok(layers.filter(|&layer| marks.get(layer).and_then(whole) == Some(0)).collect());
        }
        let first_sparse = config.count("first_k_dense_replace")?;
        let (period, step) = (config.size_or("moe_layer_freq", 1)?, config.size_or("decoder_sparse_step", 1)?);
        let listed: Vec<usize> = config.list("mlp_only_layers")?.iter().filter_map(whole).collect();
        Ok(layers
            .filter(|&i| i < first_sparse || i % period != 0 || (i + 1) % step != 0 || listed.contains(&i))
            .collect())
    }

    fn gated_mlp(&mut self, [fused, gate, up, down]: Names, module: &str, width: usize) -> Result<()> {
        let [gate_module, up_module, down_module] = ["gate", "up", "down"].map(|part| format!("{module}.{part}_proj"));
        self.fused(fused, &[(gate, &gate_module, width), (up, &up_module, width)], self.hidden)?;
        self.linear((down, &down_module, self.hidden), width)
    }

    fn mixture(&mut self, count_field: &str) -> Result<()> {
        let (config, deployment) = (self.config, self.deployment);
        let width_field = config.spelling(&["moe_intermediate_size", "intermediate_size"]);
        let topk_field = config.spelling(&["experts_per_token", "num_experts_per_tok"]);
        let (count, topk) = (config.size(count_field)?, config.size(topk_field)?);
        if topk > count {
            return Err(config.error(topk_field, format_args!("is {topk}, but `{count_field}` is only {count}")));
        }
        let format = self.expert_format();
        let fused = self.shared_experts(width_field)?;
        let model_dim = self.hidden.next_multiple_of(deployment.pad_experts);
        let inter_dim = self.expert_width(width_field, &format)?.next_multiple_of(deployment.pad_experts);
        let (expert, topk) = (self.divide(count_field, count, "ep", deployment.ep)? + fused, topk + fused);

        if let (Ok(weights), Some(asked)) = (&format, deployment.activations)
            && !weights.activations().contains(&asked)
        {
            let (weights, known) = (Stored::As(*weights), weights.activations());
            let known = format!("{known:?}").replace("Unquantized", "bf16").replace(['[', ']'], "").to_lowercase();
            return Err(Error::Input(format!("with {weights} experts, --activations must be one of: {known}")));
        }
        let problem = format.and_then(|weights| {
            let problem = MoeProblem {
                token: 1,
                model_dim,
                inter_dim,
                expert,
                topk,
                activation: self.activation()?,
                dtype: self.dtype(),
                activations: deployment.activations.unwrap_or(weights.activations()[0]),
                weights,
                doweight_stage1: false,
            };
            problem.validate().map(|()| Problem::Moe(problem)).map_err(|error| error.to_string())
        });
        let shape = Shape::Moe { model_dim, inter_dim, expert, topk };
        self.model.layers.push(Layer { name: "experts", shape, problem, rows_per_token: 1 });
        self.leave("router", UNQUANTIZED);
        Ok(())
    }

    /// Adds the shared experts as linear layers, or returns how many join the routed ones.
    fn shared_experts(&mut self, routed_field: &'static str) -> Result<usize> {
        let (config, deployment) = (self.config, self.deployment);
        let routed_width = config.size(routed_field)?;
        let own_field = config.spelling(&["shared_intermediate_size", "shared_expert_intermediate_size"]);
        let (field, module, width) = match config.count(own_field)? {
            0 => (routed_field, "mlp.shared_experts", config.count("n_shared_experts")? * routed_width),
            width => (own_field, "mlp.shared_expert", width),
        };
        if field == "shared_expert_intermediate_size" {
            self.leave("shared.gate", UNQUANTIZED);
        }
        if !deployment.fuse_shared {
            if width > 0 {
                self.gated_mlp(SHARED, module, self.divide(field, width, "tp", deployment.tp)?)?;
                if deployment.engine == Engine::Sglang && deployment.ep == 1 && config.has("kv_lora_rank") {
                    self.note(
                        "SGLang may fuse this model's shared expert by default; --fuse-shared gives those shapes",
                    );
                }
            }
            return Ok(0);
        }
        if !self.fuses() {
            return Err(Error::Input("transformers does not fuse shared experts; leave out --fuse-shared".into()));
        }
        if width == 0 {
            let problem =
                "and `shared_expert_intermediate_size` are missing or 0, so --fuse-shared has nothing to fuse";
            return Err(config.error("n_shared_experts", problem));
        }
        if !width.is_multiple_of(routed_width) {
            let problem = format_args!("is {width}, but --fuse-shared needs a multiple of `{routed_field}`");
            return Err(config.error(field, problem));
        }
        let shared = self.stored(&format!("{module}.down_proj"), |precision| &precision.linear);
        if let (Some(shared), Ok(routed)) = (shared, self.expert_format())
            && shared != Stored::As(routed)
            && deployment.weights.is_none()
        {
            self.note(format!("the shared expert is stored in {shared}; fusion needs it in {}", Stored::As(routed)));
        }
        Ok(width / routed_width)
    }

    fn expert_format(&self) -> std::result::Result<WeightFormat, String> {
        match (self.deployment.weights, self.stored("mlp.experts.0.down_proj", |precision| &precision.experts)) {
            (Some(format), _) | (None, Some(Stored::As(format))) => Ok(format),
            (None, None) => Ok(WeightFormat::Fp8),
            (None, Some(stored)) => Err(format!("stored in {stored}; --weights names the format they are served in")),
        }
    }

    fn expert_width(&self, field: &str, format: &std::result::Result<WeightFormat, String>) -> Result<usize> {
        let (tp, ep, width) = (self.deployment.tp, self.deployment.ep, self.config.size(field)?);
        let slices = match self.deployment.engine {
            _ if ep == 1 => tp,
            Engine::Sglang if tp > ep && tp.is_multiple_of(ep) => tp / ep,
            Engine::Sglang if tp > ep => return Err(Error::Input(format!("--ep {ep} does not divide --tp {tp}"))),
            _ => 1,
        };
        let slice = self.divide(field, width, "tp", slices)?;
        // MX weights are cut between groups, which leaves the last rank short and padded.
        let grouped = slices > 1 && matches!(format, Ok(WeightFormat::Mxfp4 | WeightFormat::Mxfp8));
        Ok(if grouped { slice.next_multiple_of(MX_GROUP) } else { slice })
    }

    fn activation(&self) -> std::result::Result<Activation, String> {
        // gpt-oss's config says "silu".
        if family::is(self.config, "gptoss") || self.config.has("swiglu_alpha") {
            return Ok(Activation::Swiglu);
        }
        let field = self.config.spelling(&["hidden_activation", "hidden_act"]);
        match self.config.get(field).and_then(Value::as_str).unwrap_or("silu").to_ascii_lowercase().as_str() {
            "silu" | "swish" => Ok(Activation::Silu),
            "gelu" => Ok(Activation::Gelu),
            "swigluoai" => Ok(Activation::Swiglu),
            other => Err(format!("`{field}` is {other:?}, but the kernels have silu, gelu and swigluoai")),
        }
    }

    fn dtype(&self) -> Dtype {
        let name = self.config.anywhere("dtype").or_else(|| self.config.anywhere("torch_dtype"));
        if name.is_some_and(|name| name == "float16") { Dtype::F16 } else { Dtype::Bf16 }
    }
}
