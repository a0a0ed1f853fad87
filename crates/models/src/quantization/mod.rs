//! The format that a quantisation tool's settings give each module, by that tool's rules as the engine applies them.

mod compressed_tensors;
mod fp8;
mod integer;
mod modelopt;
mod patterns;
mod quark;
mod settings;

use serde_json::Value;
use tilehone_core::Result;

use self::patterns::Rule;
pub(crate) use self::patterns::{Kind, Module};
use self::settings::Settings;
use crate::architecture::{Architecture, Family};
use crate::config::Config;
use crate::deployment::Engine;
use crate::scheme::{Scheme, Stored};

/// The tool that wrote a checkpoint, as its `quant_method` names it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tool {
    Fp8,
    Mxfp4,
    CompressedTensors,
    Quark,
    ModelOpt,
    /// AWQ or GPTQ.
    Integer,
    Other,
}

/// A checkpoint's quantisation settings.
pub(crate) struct Quantization {
    pub tool: Tool,
    rule: Box<dyn Rule>,
}

impl Quantization {
    /// A warning, if the checkpoint has ModelOpt's settings in a form that `engine` does not recognise.
    pub fn unrecognized(config: &Config, engine: Engine) -> Option<String> {
        let (origin, value) = config.quantization()?;
        let is_recognized = value["quant_method"].is_string()
            || value["producer"]["name"] == "modelopt"
            || !value["quantization"]["modelopt_quant_config"].is_null();
        (engine == Engine::Vllm && value["quantization"].is_object() && !is_recognized).then(|| {
            format!("{origin} does not give \"modelopt\" as its `producer.name`, so vLLM builds every layer in 16 bits")
        })
    }

    /// There are none for a checkpoint whose config names no quantisation.
    pub fn read(config: &Config, architecture: &Architecture, engine: Engine) -> Result<Option<Self>> {
        let Some((origin, value)) = config.quantization() else { return Ok(None) };
        let settings = Settings { origin, value, engine };
        // A tool's own file names no method, so its fields tell which tool wrote it.
        let method = match value["quant_method"].as_str() {
            Some(method) => method.to_ascii_lowercase().replace('_', "-"),
            None if value["quantization"].is_object() || value["quant_algo"].is_string() => "modelopt".into(),
            None if value["zero_point"].is_boolean() => "awq".into(),
            None if value["desc_act"].is_boolean() => "gptq".into(),
            None => return Err(settings.error("quant_method", "is missing or not text")),
        };
        let uniform = |linear: Stored, experts: Stored| Box::new(Uniform { linear, experts });
        let (tool, rule): (Tool, Box<dyn Rule>) = match method.as_str() {
            "fp8" | "deepseek-v4-fp8" => (Tool::Fp8, Box::new(fp8::Fp8::read(&settings, config, architecture)?)),
            "mxfp4" | "gpt-oss-mxfp4" => {
                let experts = Stored::new(Scheme::Mxfp4, architecture.family == Family::GptOss);
                (Tool::Mxfp4, uniform(Stored::UNQUANTIZED, experts))
            }
            // vLLM reads this model's checkpoint as `mxfp4`, whatever its list of modules says.
            "compressed-tensors"
                if engine == Engine::Vllm
                    && architecture.family == Family::KimiK3
                    && value["format"] == "mxfp4-pack-quantized" =>
            {
                (Tool::Mxfp4, uniform(Stored::UNQUANTIZED, Scheme::Mxfp4.into()))
            }
            "compressed-tensors" => {
                (Tool::CompressedTensors, Box::new(compressed_tensors::CompressedTensors::read(&settings)?))
            }
            "quark" => (Tool::Quark, Box::new(quark::Quark::read(&settings)?)),
            "mxfp8" => (Tool::ModelOpt, Box::new(modelopt::ModelOpt::read_mxfp8(&settings)?)),
            name if name.starts_with("modelopt") => (Tool::ModelOpt, Box::new(modelopt::ModelOpt::read(&settings)?)),
            "awq" | "awq-marlin" | "auto-awq" => (Tool::Integer, Box::new(integer::Awq::read(&settings)?)),
            "gptq" | "gptq-marlin" | "auto-gptq" => (Tool::Integer, Box::new(integer::Gptq::read(&settings)?)),
            _ => {
                let bits = value.get("bits").and_then(Value::as_u64).map_or(8, |bits| bits.min(16) as usize);
                let unknown = Stored::from(Scheme::other(&format!("the format `{method}`"), bits));
                (Tool::Other, uniform(unknown.clone(), unknown))
            }
        };
        Ok(Some(Self { tool, rule }))
    }

    /// # Errors
    /// If the parts of a fused module have different formats, which no engine loads.
    pub fn format(&self, module: &Module) -> Result<Stored> {
        self.rule.format(module)
    }

    /// An entry that seems meant to exclude `module`, although the engine does not match it so.
    pub fn overlooked_entry(&self, module: &Module) -> Option<&str> {
        self.rule.overlooked_entry(module)
    }
}

/// One format for all linear layers, and one for all experts.
struct Uniform {
    linear: Stored,
    experts: Stored,
}

impl Rule for Uniform {
    fn format(&self, module: &Module) -> Result<Stored> {
        Ok(match module.kind {
            Kind::Linear => self.linear.clone(),
            Kind::Experts => self.experts.clone(),
            Kind::Head => Stored::UNQUANTIZED,
        })
    }
}
