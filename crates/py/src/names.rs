//! The Python spellings of our enums.

use tilehone::{Activation, ActivationFormat, Dtype, Error, QuantScheme, Result, WeightFormat};

fn choose<T: Copy>(argument: &'static str, name: &str, choices: &[(&str, T)]) -> Result<T> {
    choices.iter().find(|(known, _)| *known == name).map(|&(_, value)| value).ok_or_else(|| {
        let known: Vec<_> = choices.iter().map(|(known, _)| *known).collect();
        Error::operand(argument, format!("is `{name}`, but must be one of {}", known.join(", ")))
    })
}

pub(crate) fn dtype(name: &str) -> Result<Dtype> {
    choose("dtype", name, &[("bf16", Dtype::Bf16), ("f16", Dtype::F16), ("f32", Dtype::F32)])
}

pub(crate) fn scheme(name: &str) -> Result<QuantScheme> {
    use QuantScheme::{Fp8Blocks, Fp8Rows, Mxfp4, Mxfp8};
    choose("scheme", name, &[("fp8_1x128", Fp8Rows), ("fp8_128x128", Fp8Blocks), ("mxfp8", Mxfp8), ("mxfp4", Mxfp4)])
}

pub(crate) fn weights(name: &str) -> Result<WeightFormat> {
    use WeightFormat::{Fp8, Mxfp4, Mxfp8};
    choose("weights", name, &[("fp8", Fp8), ("mxfp4", Mxfp4), ("mxfp8", Mxfp8)])
}

/// `None` is the usual format for `weights`.
pub(crate) fn activations(name: Option<&str>, weights: WeightFormat) -> Result<ActivationFormat> {
    use ActivationFormat::{Fp8, Mxfp4, Mxfp8, Unquantized};
    const ALL: [(&str, ActivationFormat); 4] =
        [("fp8", Fp8), ("mxfp8", Mxfp8), ("mxfp4", Mxfp4), ("bf16", Unquantized)];
    let usable = weights.activations();
    let Some(name) = name else { return Ok(usable[0]) };
    let format = choose("activations", name, &ALL)?;
    if usable.contains(&format) {
        return Ok(format);
    }
    let usable: Vec<_> = ALL.iter().filter(|(_, format)| usable.contains(format)).map(|(name, _)| *name).collect();
    Err(Error::operand("activations", format!("is `{name}`, but these weights run only with {}", usable.join(", "))))
}

pub(crate) fn activation(name: &str) -> Result<Activation> {
    use Activation::{Gelu, Silu, Swiglu};
    choose("activation", name, &[("silu", Silu), ("gelu", Gelu), ("swiglu", Swiglu)])
}
