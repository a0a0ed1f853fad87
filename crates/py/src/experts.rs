//! Packing a layer's experts.

use pyo3::prelude::*;
use tilehone_core::{Dtype, Error, ExpertShape, ExpertWeights, Holds, Place, TensorShape, Variant};

use crate::device::Device;
use crate::error::Result;
use crate::operand::{self, Tensor};

/// Experts, hidden size and width, and then the variant: the group, 1 for fp16, and 1 for zero points.
type Sizes = [usize; 6];

fn expert_shape(weights: &str, [expert, model_dim, inter_dim, group, is_f16, zeros]: Sizes) -> Result<ExpertShape> {
    let variant = Variant { group, half: if is_f16 == 0 { Dtype::Bf16 } else { Dtype::F16 }, zero_points: zeros != 0 };
    let shape = ExpertShape { expert, model_dim, inter_dim, format: weights.parse()?, variant };
    if !Variant::GROUPS.contains(&group) {
        shape.validate()?;
    }
    Ok(shape)
}

/// Each tensor of a checkpoint, in the order that [`Checkpoint`] has them: its name, what it holds, and its shape.
#[pyfunction]
pub(crate) fn expert_tensors(weights: &str, sizes: Sizes) -> Result<Vec<(&'static str, &'static str, Vec<usize>)>> {
    let described = |TensorShape { name, holds, sizes }| match holds {
        Holds::Codes => (name, "codes", sizes),
        Holds::Scales => (name, "scales", sizes),
        Holds::Bias => (name, "bias", sizes),
        Holds::ZeroPoints => (name, "zero_points", sizes),
        Holds::GlobalScales => (name, "global_scales", sizes),
    };
    let shape = expert_shape(weights, sizes)?;
    shape.validate()?;
    Ok(shape.tensors().into_iter().map(described).collect())
}

/// Those of [`expert_tensors`] that the experts have.
#[derive(FromPyObject)]
pub(crate) struct Checkpoint([Option<Tensor>; 10]);

impl Checkpoint {
    fn weights(&self, shape: ExpertShape, place: Place) -> ExpertWeights<'_> {
        ExpertWeights::of_tensors(shape, self.0.each_ref().map(|given| given.as_ref().map(|tensor| tensor.mem(place))))
    }
}

/// Describes one buffer of packed experts.
#[pyclass(frozen, module = "tilehone._native")]
pub(crate) struct ExpertLayout(pub(crate) tilehone_core::ExpertLayout);

#[pymethods]
impl ExpertLayout {
    /// Reads what [`ExpertLayout::stored`] gives.
    #[new]
    fn new(weights: &str, stored: Vec<usize>) -> Result<Self> {
        let ([expert, model_dim, inter_dim, bias1, bias2, folded, bytes], [group, is_f16, zeros]) =
            match stored.split_first_chunk() {
                Some((&first, [])) => (first, [Variant::USUAL.group, 0, 0]),
                Some((&first, &[group, is_f16, zeros])) => (first, [group, is_f16, zeros]),
                _ => return Err(Error::operand("packed", "has a layout that this version cannot read").into()),
            };
        let shape = expert_shape(weights, [expert, model_dim, inter_dim, group, is_f16, zeros])?;
        Ok(Self(tilehone_core::ExpertLayout {
            shape,
            bias1: bias1 != 0,
            bias2: bias2 != 0,
            folded: folded != 0,
            bytes,
        }))
    }

    /// The layout as integers, which is how pickles and the custom operators' schemas hold it. Version 1 has seven.
    /// Version 2, which only an unusual variant needs, adds that variant's three.
    fn stored(&self) -> Vec<usize> {
        let tilehone_core::ExpertLayout { shape, bias1, bias2, folded, bytes } = self.0;
        let ExpertShape { expert, model_dim, inter_dim, variant, .. } = shape;
        let mut stored = vec![expert, model_dim, inter_dim, bias1.into(), bias2.into(), folded.into(), bytes];
        if variant != Variant::USUAL {
            stored.extend([variant.group, (variant.half == Dtype::F16).into(), variant.zero_points.into()]);
        }
        stored
    }

    #[getter]
    const fn experts(&self) -> usize {
        self.0.shape.expert
    }

    #[getter]
    const fn model_dim(&self) -> usize {
        self.0.shape.model_dim
    }

    #[getter]
    const fn nbytes(&self) -> usize {
        self.0.bytes
    }
}

#[pyfunction]
pub(crate) fn expert_layout(
    py: Python<'_>,
    device: &Device,
    stream: usize,
    weights: &str,
    sizes: Sizes,
    checkpoint: Checkpoint,
) -> Result<ExpertLayout> {
    let weights = checkpoint.weights(expert_shape(weights, sizes)?, device.inner.place());
    Ok(ExpertLayout(py.detach(|| device.inner.backend().expert_layout(operand::stream(stream), &weights))?))
}

#[pyfunction]
pub(crate) fn pack_experts(
    py: Python<'_>,
    device: &Device,
    stream: usize,
    layout: &ExpertLayout,
    checkpoint: Checkpoint,
    mut packed: Tensor,
) -> Result<()> {
    let (backend, place) = (device.inner.backend(), device.inner.place());
    let weights = checkpoint.weights(layout.0.shape, place);
    Ok(py.detach(|| backend.pack_experts(operand::stream(stream), &weights, &layout.0, packed.mem_mut(place)))?)
}
