//! Packing a layer's experts.

use pyo3::prelude::*;
use tilehone_core::{ExpertShape, ExpertWeights, Holds, Place, TensorShape};

use crate::device::Device;
use crate::error::Result;
use crate::operand::{self, Tensor};

/// Experts, hidden size and width.
type Sizes = (usize, usize, usize);

fn expert_shape(weights: &str, (expert, model_dim, inter_dim): Sizes) -> Result<ExpertShape> {
    Ok(ExpertShape { expert, model_dim, inter_dim, format: weights.parse()?, variant: tilehone_core::Variant::USUAL })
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
    Ok(expert_shape(weights, sizes)?.tensors().into_iter().take(6).map(described).collect())
}

/// `w1`, `w2`, their scales and their biases.
#[derive(FromPyObject)]
pub(crate) struct Checkpoint(Tensor, Tensor, Tensor, Tensor, Option<Tensor>, Option<Tensor>);

impl Checkpoint {
    fn weights(&self, shape: ExpertShape, place: Place) -> ExpertWeights<'_> {
        let Self(w1, w2, w1_scale, w2_scale, bias1, bias2) = self;
        ExpertWeights {
            bias1: bias1.as_ref().map(|bias| bias.mem(place)),
            bias2: bias2.as_ref().map(|bias| bias.mem(place)),
            ..ExpertWeights::plain(shape, [w1, w2, w1_scale, w2_scale].map(|tensor| tensor.mem(place)))
        }
    }
}

/// Describes one buffer of packed experts.
#[pyclass(frozen, module = "tilehone._native")]
pub(crate) struct ExpertLayout(pub(crate) tilehone_core::ExpertLayout);

#[pymethods]
impl ExpertLayout {
    /// Reads what [`ExpertLayout::stored`] gives.
    #[new]
    fn new(weights: &str, stored: [usize; 7]) -> Result<Self> {
        let [expert, model_dim, inter_dim, bias1, bias2, folded, bytes] = stored;
        let shape = expert_shape(weights, (expert, model_dim, inter_dim))?;
        Ok(Self(tilehone_core::ExpertLayout {
            shape,
            bias1: bias1 != 0,
            bias2: bias2 != 0,
            folded: folded != 0,
            bytes,
        }))
    }

    /// Version 1 of the layout as integers, which is how pickles and the custom operators' schemas hold it.
    fn stored(&self) -> [usize; 7] {
        let tilehone_core::ExpertLayout { shape, bias1, bias2, folded, bytes } = self.0;
        [shape.expert, shape.model_dim, shape.inter_dim, bias1.into(), bias2.into(), folded.into(), bytes]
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
