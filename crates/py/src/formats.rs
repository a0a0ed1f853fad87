//! What Python is told of the formats and of AITER's shuffles, and the way from their names back to the enums.

use pyo3::prelude::*;
use tilehone_core::{
    Activation, ActivationFormat, Dtype, Error, QuantScheme, Result, Shuffle, Variant, WeightFormat, by_name,
};

/// A quantiser's name, the bits of a code, the torch types of its codes and of its scales, and its group.
type Scheme = (&'static str, usize, &'static [&'static str], &'static [&'static str], (usize, usize));

fn described(QuantScheme { name, element, scale, group, .. }: QuantScheme) -> Scheme {
    (name, element.describe().bits, element.describe().torch_dtypes, scale.describe().torch_dtypes, group)
}

/// Of those that share a name, the usual one is first.
#[pyfunction]
pub(crate) fn schemes() -> Vec<Scheme> {
    QuantScheme::all().map(described).collect()
}

/// Each weight format's name, its usual scheme, the activations that such experts run with, the usual first, and the
/// format that such a linear layer runs as.
#[pyfunction]
pub(crate) fn weight_formats() -> Vec<(&'static str, Scheme, Vec<&'static str>, Option<&'static str>)> {
    let of_format = |format: WeightFormat| {
        let activations = format.activations().iter().map(|format| format.name()).collect();
        (format.name(), described(format.scheme()), activations, format.describe().linear.map(WeightFormat::name))
    };
    WeightFormat::ALL.map(of_format).into()
}

/// The axes and their new order, for the shuffle called `kind` of matrices of this size, or for its inverse.
#[pyfunction]
pub(crate) fn shuffle(
    kind: &str,
    rows: usize,
    row_bytes: usize,
    inverse: bool,
) -> crate::error::Result<(Vec<usize>, Vec<usize>)> {
    let shuffle = match kind {
        "weights" => Shuffle::weights(rows, row_bytes),
        "gate_up" => Shuffle::gate_up(rows, row_bytes),
        "scales" => Shuffle::scales(row_bytes),
        _ => return Err(Error::operand("kind", format!("is `{kind}`, which is no shuffle")).into()),
    };
    let Shuffle { axes, order } = if inverse { shuffle.inverse() } else { shuffle };
    Ok((axes, order))
}

/// See [`Shuffle::padded_scales`].
#[pyfunction]
pub(crate) const fn padded_scales(rows: usize, columns: usize) -> [usize; 3] {
    Shuffle::padded_scales(rows, columns)
}

pub(crate) fn dtype(name: &str) -> Result<Dtype> {
    by_name("dtype", name, Dtype::ALL, Dtype::name)
}

/// INT4 has a choice of `group`, and its scales are fp16 if the values are.
pub(crate) fn scheme(name: &str, group: usize, values: Dtype) -> Result<QuantScheme> {
    let usual = by_name("scheme", name, QuantScheme::all(), |scheme| scheme.name)?;
    if usual != WeightFormat::Int4.scheme() {
        return Ok(usual);
    }
    if !Variant::GROUPS.contains(&group) {
        return Err(Error::operand("group", format!("is {group}, but must be one of {:?}", Variant::GROUPS)));
    }
    Ok(WeightFormat::Int4.scheme_of(Variant { group, half: values, zero_points: false }))
}

/// `None` is the usual format for `weights`.
pub(crate) fn activations(name: Option<&str>, weights: WeightFormat) -> Result<ActivationFormat> {
    let usable = weights.activations();
    let Some(name) = name else {
        let none = || Error::operand("weights", format!("is `{}`, which experts cannot be", weights.name()));
        return usable.first().copied().ok_or_else(none);
    };
    let format = by_name("activations", name, ActivationFormat::ALL, ActivationFormat::name)?;
    if usable.contains(&format) {
        return Ok(format);
    }
    let usable: Vec<_> = usable.iter().map(|format| format.name()).collect();
    Err(Error::operand("activations", format!("is `{name}`, but these weights run only with {}", usable.join(", "))))
}

pub(crate) fn activation(name: &str) -> Result<Activation> {
    by_name("activation", name, Activation::ALL, Activation::name)
}
