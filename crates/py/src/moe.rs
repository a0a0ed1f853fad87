//! The fused MoE.
#![allow(clippy::too_many_arguments, reason = "positional arguments are the cheapest way in from Python")]

use std::sync::Arc;

use pyo3::prelude::*;
use tilehone::Dispatched;
use tilehone_core::{Args, ExpertFilter, ExpertShape, MoeArgs, MoeProblem, MoeSpec, Place, Plan, Spec, Stages};

use crate::device::Device;
use crate::error::Result;
use crate::experts::ExpertLayout;
use crate::formats;
use crate::operand::{self, Tensor};

/// A MoE that is ready to run.
#[pyclass(frozen, module = "tilehone._native")]
pub(crate) struct MoePlan {
    plan: Arc<Dispatched>,
    place: Place,
    #[pyo3(get)]
    workspace_bytes: usize,
}

/// `filter` is whether it is a mask rather than a map, and its length.
#[pyfunction]
pub(crate) fn plan_moe(
    py: Python<'_>,
    device: &Device,
    layout: &ExpertLayout,
    size: (usize, usize),
    dtype: &str,
    activations: Option<&str>,
    activation: &str,
    swiglu_limit: Option<f32>,
    doweight_stage1: bool,
    ue8m0: bool,
    filter: Option<(bool, usize)>,
) -> Result<MoePlan> {
    let (layout, (token, topk)) = (layout.0, size);
    let ExpertShape { expert, model_dim, inter_dim, format, .. } = layout.shape;
    let problem = MoeProblem {
        token,
        model_dim,
        inter_dim,
        expert,
        topk,
        activation: formats::activation(activation)?,
        dtype: formats::dtype(dtype)?,
        activations: formats::activations(activations, format)?,
        weights: format,
        doweight_stage1,
    };
    let filter = match filter {
        None => ExpertFilter::None,
        Some((true, len)) => ExpertFilter::Mask(len),
        Some((false, len)) => ExpertFilter::Map(len),
    };
    let spec = MoeSpec { filter, swiglu_limit, ue8m0, ..MoeSpec::timed(problem, layout) };
    let key = (problem, layout, filter, swiglu_limit.map(f32::to_bits), ue8m0);
    let plan = device.moes.get_or_plan(py, key, || device.inner.plan(&Spec::Moe(spec)))?;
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
        Ok(py.detach(|| self.plan.run(operand::stream(stream), Args::Moe(args, None, Stages::Both)))?)
    }
}
