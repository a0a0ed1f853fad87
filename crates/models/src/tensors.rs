//! The types and sizes that safetensors headers give a checkpoint's weights.

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;
use tilehone_core::{BLOCK, Error, MX_GROUP, Result};

use crate::MAX_SIZE;
use crate::scheme::Scheme;

/// What may follow a module's path in the name of its codes, and in the name of their scales.
const CODES: [&str; 5] = [".weight", ".weight_packed", ".qweight", "_blocks", ""];
const SCALES: [&str; 8] =
    [".weight_scale_inv", ".weight_scale", ".scale", ".scales", "_scales", "_scale_inv", "_weight_scale", "_scale"];
const NVFP4_GROUP: usize = 16;

/// A header's entry. Its `__metadata__` entry has neither field.
#[derive(Debug, Clone, Deserialize)]
struct Tensor {
    #[serde(default)]
    dtype: String,
    #[serde(default)]
    shape: Vec<usize>,
}

/// The tensors of a checkpoint, by name. Of experts that are stored one by one, only the first is kept.
#[derive(Debug, Clone, Default)]
pub(crate) struct Tensors(BTreeMap<String, Tensor>);

/// A module's weight, as the headers have it.
pub(crate) struct Weight {
    /// Its format, unless the headers lack its scales.
    pub scheme: Option<Scheme>,
    pub outputs: usize,
    pub inputs: usize,
}

impl Tensors {
    pub fn add(&mut self, header: &[u8]) -> Result<()> {
        let tensors: HashMap<String, Tensor> = serde_json::from_slice(header)
            .map_err(|error| Error::Input(format!("not the header of a safetensors file: {error}")))?;
        let is_later_expert = |name: &str| {
            name.split_once("experts.").is_some_and(|(_, rest)| rest.starts_with(|c| ('1'..='9').contains(&c)))
        };
        self.0.extend(tensors.into_iter().filter(|(name, _)| !is_later_expert(name)));
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The paths of the modules whose weights are quantised matrices.
    pub fn quantized_modules(&self) -> impl Iterator<Item = &str> {
        let quantized = self.0.iter().filter(|(_, tensor)| tensor.shape.len() == 2 && !is_float(&tensor.dtype));
        quantized.filter_map(|(name, _)| CODES[..3].iter().find_map(|suffix| name.strip_suffix(suffix)))
    }

    /// The weight of the module at `path`. Of stacked experts, it is one expert's.
    ///
    /// Headers do not say how many integers a 32-bit word holds, so `configured`, the config's format, does.
    pub fn weight(&self, path: &str, configured: &Scheme) -> Option<Weight> {
        let find = |suffixes: &[&'static str]| {
            suffixes.iter().find_map(|&suffix| Some((suffix, self.0.get(&format!("{path}{suffix}"))?)))
        };
        let (suffix, codes) = find(&CODES)?;
        if !codes.shape.iter().all(|size| (1..=MAX_SIZE).contains(size)) {
            return None;
        }
        let (rows, columns) = match (suffix, &codes.shape[..]) {
            ("_blocks", &[_, rows, groups, _]) => {
                return Some(Weight { scheme: Some(Scheme::Mxfp4), outputs: rows, inputs: groups * MX_GROUP });
            }
            (_, &[rows, columns] | &[_, rows, columns]) => (rows, columns),
            _ => return None,
        };
        let scales = find(&SCALES).map(|(_, scales)| scales);
        let grid = scales.map(|scales| match scales.shape[..].get(codes.shape.len() - 2..).unwrap_or_default() {
            [] => (1, 1),
            &[rows] => (rows.max(1), 1),
            &[rows, columns, ..] => (rows.max(1), columns.max(1)),
        });
        let bits = match *configured {
            Scheme::Int { bits, .. } if bits > 0 => bits,
            _ => 4,
        };
        let integers = |bits, inputs: usize, groups: usize| Scheme::Int {
            bits,
            group: if groups > 1 { inputs / groups } else { 0 },
        };
        let (scheme, outputs, inputs) = match (codes.dtype.as_str(), suffix, grid) {
            (dtype, ..) if is_float(dtype) => (Some(Scheme::Unquantized), rows, columns),
            ("F8_E4M3" | "F8_E4M3FNUZ", ..) => (grid.map(|grid| float8((rows, columns), grid)), rows, columns),
            // GPTQ packs along the inputs, and AWQ along the outputs. Both store their matrices transposed.
            ("I32", ".qweight", Some((groups, outputs))) => {
                let inputs = if outputs == columns { rows * 32 / bits } else { rows };
                (Some(integers(bits, inputs, groups)), outputs, inputs)
            }
            ("I32", _, Some((_, groups))) => {
                (Some(integers(bits, columns * 32 / bits, groups)), rows, columns * 32 / bits)
            }
            ("F4", _, Some((_, groups))) => (Some(float4(columns, groups)?), rows, columns),
            ("U8" | "I8", _, Some((_, groups))) => {
                let has_byte_scales = scales.is_some_and(|scales| !is_float(&scales.dtype));
                let is_float4 = has_byte_scales || matches!(configured, Scheme::Mxfp4 | Scheme::Nvfp4);
                match float4(2 * columns, groups) {
                    Some(scheme) if is_float4 => (Some(scheme), rows, 2 * columns),
                    _ if codes.dtype == "I8" => (Some(integers(8, columns, groups)), rows, columns),
                    _ => return None,
                }
            }
            _ => return None,
        };
        Some(Weight { scheme, outputs, inputs })
    }
}

fn is_float(dtype: &str) -> bool {
    matches!(dtype, "BF16" | "F16" | "F32")
}

/// The FP8 format that has this grid of scales for a matrix of this size.
fn float8((rows, columns): (usize, usize), grid: (usize, usize)) -> Scheme {
    let fits = |block_rows, block_columns| grid == (rows.div_ceil(block_rows), columns.div_ceil(block_columns));
    if fits(BLOCK, BLOCK) {
        Scheme::Fp8
    } else if grid == (1, 1) {
        Scheme::Fp8Tensor
    } else if grid == (rows, 1) {
        Scheme::Fp8Channel
    } else {
        let side = |size: usize, scales| size.div_ceil(scales).next_power_of_two();
        Scheme::fp8_blocks(side(rows, grid.0), side(columns, grid.1))
    }
}

/// The 4-bit format that has this many scales in a row of `inputs` weights.
fn float4(inputs: usize, groups: usize) -> Option<Scheme> {
    [(MX_GROUP, Scheme::Mxfp4), (NVFP4_GROUP, Scheme::Nvfp4)]
        .into_iter()
        .find_map(|(group, scheme)| (inputs.div_ceil(group) == groups).then_some(scheme))
}
