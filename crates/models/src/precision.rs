//! How a checkpoint stores its weights.

use std::fmt;

use serde_json::Value;
use tilehone_core::{BLOCK, Error, MX_GROUP, Result, WeightFormat};

use crate::Config;
use crate::config::whole;
use crate::exclusions::Exclusions;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Stored {
    Unquantized,
    As(WeightFormat),
    /// A format that no kernel here reads, described.
    Other(String),
}

impl fmt::Display for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unquantized => f.write_str("16 bits"),
            Self::As(format) => f.write_str(&format!("{format:?}").to_uppercase()),
            Self::Other(description) => f.write_str(description),
        }
    }
}

pub(crate) struct Precision {
    pub linear: Stored,
    pub experts: Stored,
    pub exclusions: Exclusions,
}

impl Precision {
    /// `None` for a checkpoint that is not quantised.
    pub fn read(config: &Config) -> Result<Option<Self>> {
        let Some(quantization) = config.anywhere("quantization_config") else { return Ok(None) };
        let Some(method) = quantization["quant_method"].as_str().map(str::to_ascii_lowercase) else {
            return Err(Error::Input("`quantization_config.quant_method` is missing or not text".into()));
        };
        let linear = match method.as_str() {
            "fp8" => float8(&quantization["weight_block_size"]),
            "mxfp4" => Stored::As(WeightFormat::Mxfp4),
            "mxfp8" => Stored::As(WeightFormat::Mxfp8),
            "compressed-tensors" => compressed_tensors(&quantization["config_groups"]),
            "quark" => quark(&quantization["global_quant_config"]["weight"]),
            _ => Stored::Other(format!("the format {method:?}")),
        };
        let expert_dtype = config.anywhere("expert_dtype").unwrap_or(&quantization["expert_dtype"]);
        let experts = if expert_dtype == "fp4" { Stored::As(WeightFormat::Mxfp4) } else { linear.clone() };
        Ok(Some(Self { linear, experts, exclusions: Exclusions::read(quantization)? }))
    }
}

fn float8(block: &Value) -> Stored {
    match (whole(&block[0]), whole(&block[1])) {
        (Some(BLOCK), Some(BLOCK)) => Stored::As(WeightFormat::Fp8),
        (Some(1), Some(MX_GROUP)) => Stored::As(WeightFormat::Mxfp8),
        (Some(rows), Some(columns)) => Stored::Other(format!("FP8 with {rows}x{columns} blocks")),
        _ => Stored::Other("FP8 without block scales".into()),
    }
}

fn compressed_tensors(groups: &Value) -> Stored {
    let mut formats = groups.as_object().into_iter().flat_map(|groups| groups.values()).map(|group| {
        let weights = &group["weights"];
        let kind = weights["type"].as_str().unwrap_or("int");
        match (kind, whole(&weights["num_bits"]).unwrap_or(8), whole(&weights["group_size"])) {
            ("float", 4, Some(MX_GROUP)) => Stored::As(WeightFormat::Mxfp4),
            ("float", 8, Some(MX_GROUP)) => Stored::As(WeightFormat::Mxfp8),
            ("float", 8, _) => float8(&weights["block_structure"]),
            (kind, bits, _) => Stored::Other(format!("{}{bits}", kind.to_uppercase().escape_debug())),
        }
    });
    match formats.next() {
        None => Stored::Unquantized,
        Some(first) if formats.all(|format| format == first) => first,
        Some(_) => Stored::Other("one of several `config_groups`".into()),
    }
}

fn quark(weight: &Value) -> Stored {
    match (weight["dtype"].as_str().unwrap_or_default(), whole(&weight["group_size"])) {
        ("fp4", Some(MX_GROUP)) => Stored::As(WeightFormat::Mxfp4),
        ("fp8_e4m3", Some(MX_GROUP)) => Stored::As(WeightFormat::Mxfp8),
        ("fp8_e4m3", _) => float8(&weight["block_size"]),
        (dtype, _) => Stored::Other(format!("Quark's {dtype:?}")),
    }
}
