//! The fused MoE.
#![allow(clippy::too_many_arguments, reason = "positional arguments are the cheapest way in from Python")]

use std::sync::Arc;

use pyo3::prelude::*;
use tilehone::{ExpertFilter, ExpertLayout, ExpertShape, ExpertWeights, MoeArgs, MoeProblem, MoeSpec, Place};

use crate::device::Device;
use crate::error::Result;
use crate::names;
use crate::operand::{self, Tensor};

/// A [`MoeSpec`] with its limit as bits, so that it can be hashed.
pub(crate) type MoeKey = (MoeProblem, ExpertLayout, ExpertFilter, Option<u32>);

/// Experts, hidden size and width.
type Sizes = (usize, usize, usize);

/// [`Sizes`], then 0 or 1 for each bias and for folded scales, then the packed bytes. Integers, because a custom
/// operator's schema can carry them.
type Layout = [usize; 7];

/// `w1`, `w2`, their scales and their biases.
#[derive(FromPyObject)]
pub(crate) struct Checkpoint(Tensor, Tensor, Tensor, Tensor, Option<Tensor>, Option<Tensor>);

impl Checkpoint {
    fn weights(&self, shape: ExpertShape, place: Place) -> ExpertWeights<'_> {
        let Self(w1, w2, w1_scale, w2_scale, bias1, bias2) = self;
        ExpertWeights {
            shape,
            w1: w1.mem(place),
            w2: w2.mem(place),
            w1_scale: w1_scale.mem(place),
            w2_scale: w2_scale.mem(place),
            bias1: bias1.as_ref().map(|bias| bias.mem(place)),
            bias2: bias2.as_ref().map(|bias| bias.mem(place)),
        }
    }
}

fn expert_shape(weights: &str, (expert, model_dim, inter_dim): Sizes) -> Result<ExpertShape> {
    Ok(ExpertShape { expert, model_dim, inter_dim, format: names::weights(weights)? })
}

fn read_layout(weights: &str, layout: Layout) -> Result<ExpertLayout> {
    let [expert, model_dim, inter_dim, bias1, bias2, folded, bytes] = layout;
    let shape = expert_shape(weights, (expert, model_dim, inter_dim))?;
    Ok(ExpertLayout { shape, bias1: bias1 != 0, bias2: bias2 != 0, folded: folded != 0, bytes })
}

#[pyfunction]
pub(crate) fn expert_layout(
    py: Python<'_>,
    device: &Device,
    stream: usize,
    weights: &str,
    sizes: Sizes,
    checkpoint: Checkpoint,
) -> Result<Layout> {
    let weights = checkpoint.weights(expert_shape(weights, sizes)?, device.inner.place());
    let layout = py.detach(|| device.inner.expert_layout(operand::stream(stream), &weights))?;
    Ok([sizes.0, sizes.1, sizes.2, layout.bias1.into(), layout.bias2.into(), layout.folded.into(), layout.bytes])
}

#[pyfunction]
pub(crate) fn pack_experts(
    py: Python<'_>,
    device: &Device,
    stream: usize,
    weights: &str,
    layout: Layout,
    checkpoint: Checkpoint,
    mut packed: Tensor,
) -> Result<()> {
    let (layout, place) = (read_layout(weights, layout)?, device.inner.place());
    let weights = checkpoint.weights(layout.shape, place);
    Ok(py.detach(|| device.inner.pack_experts(operand::stream(stream), &weights, &layout, packed.mem_mut(place)))?)
}

/// A MoE that is ready to run.
#[pyclass(frozen, module = "tilehone._native")]
pub(crate) struct MoePlan {
    plan: Arc<tilehone::MoePlan>,
    place: Place,
    #[pyo3(get)]
    workspace_bytes: usize,
}

/// `filter` is whether it is a mask rather than a map, and its length.
#[pyfunction]
pub(crate) fn plan_moe(
    py: Python<'_>,
    device: &Device,
    weights: &str,
    layout: Layout,
    size: (usize, usize),
    dtype: &str,
    activations: Option<&str>,
    activation: &str,
    swiglu_limit: Option<f32>,
    doweight_stage1: bool,
    filter: Option<(bool, usize)>,
) -> Result<MoePlan> {
    let (layout, (token, topk)) = (read_layout(weights, layout)?, size);
    let ExpertShape { expert, model_dim, inter_dim, format } = layout.shape;
    let problem = MoeProblem {
        token,
        model_dim,
        inter_dim,
        expert,
        topk,
        activation: names::activation(activation)?,
        dtype: names::dtype(dtype)?,
        activations: names::activations(activations, format)?,
        weights: format,
        doweight_stage1,
    };
    let filter = match filter {
        None => ExpertFilter::None,
        Some((true, len)) => ExpertFilter::Mask(len),
        Some((false, len)) => ExpertFilter::Map(len),
    };
    let spec = MoeSpec { problem, layout, filter, swiglu_limit };
    let key = (problem, layout, filter, swiglu_limit.map(f32::to_bits));
    let plan = device.moes.get_or_plan(py, key, || device.inner.plan_moe(&spec))?;
    Ok(MoePlan { workspace_bytes: plan.workspace_bytes(), plan, place: device.inner.place() })
}

#[pymethods]
impl MoePlan {
    fn run(
        &self,
        py: Python<'_>,
        stream: usize,
        x: Tensor,
        packed: Tensor,
        topk_weight: Tensor,
        topk_ids: Tensor,
        filter: Option<Tensor>,
        mut out: Tensor,
        workspace: Option<Tensor>,
    ) -> Result<()> {
        let place = self.place;
        let mut workspace = workspace.unwrap_or_default();
        let args = MoeArgs {
            x: x.mem(place),
            weights: packed.mem(place),
            topk_weight: topk_weight.mem(place),
            topk_ids: topk_ids.mem(place),
            filter: filter.as_ref().map(|filter| filter.mem(place)),
            out: out.mem_mut(place),
            workspace: workspace.mem_mut(place),
        };
        Ok(py.detach(|| self.plan.run(operand::stream(stream), args))?)
    }
}
