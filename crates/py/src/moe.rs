//! The fused MoE.
#![allow(clippy::too_many_arguments, reason = "positional arguments are the cheapest way in from Python")]

use std::sync::Arc;

use pyo3::prelude::*;
use tilehone::Dispatched;
use tilehone_core::{
    Args, Dtype, ExpertFilter, ExpertShape, MoeArgs, MoeProblem, MoeSpec, Place, Plan, Router, Score, Spec, Stages,
};

use crate::device::Device;
use crate::error::Result;
use crate::experts::ExpertLayout;
use crate::formats;
use crate::operand::{self, Tensor};
use crate::route::CheckedRouter;

/// A MoE's spec with its floats as bits, so that it can be hashed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct MoeKey {
    call: (MoeProblem, tilehone_core::ExpertLayout, ExpertFilter, [bool; 2]),
    floats: (Option<u32>, [u32; 2]),
    tokens: (Option<[usize; 3]>, Option<usize>),
    router: Option<RouterKey>,
}

type RouterKey = ([usize; 3], Dtype, Score, [bool; 3], u32);

impl MoeKey {
    fn of(spec: MoeSpec) -> Self {
        let MoeSpec {
            problem,
            layout,
            filter,
            swiglu_limit,
            ue8m0,
            as_sglang,
            betas,
            x_scale_strides,
            capacity,
            router,
        } = spec;
        Self {
            call: (problem, layout, filter, [ue8m0, as_sglang]),
            floats: (swiglu_limit.map(f32::to_bits), betas.map(f32::to_bits)),
            tokens: (x_scale_strides, capacity),
            router: router.map(
                |Router { experts, dtype, topk: _, score, biased, groups, topk_groups, renormalize, scale, padded }| {
                    ([experts, groups, topk_groups], dtype, score, [biased, renormalize, padded], scale.to_bits())
                },
            ),
        }
    }
}

/// A MoE that is ready to run.
#[pyclass(frozen, module = "tilehone._native")]
pub(crate) struct MoePlan {
    plan: Arc<Dispatched>,
    place: Place,
    /// What the scales of the tokens span. A call that routes has their padding in that place.
    x_scale_bytes: Option<usize>,
    #[pyo3(get)]
    workspace_bytes: usize,
}

/// `filter` is whether it is a mask rather than a map, and its length. A masked call has a `capacity`.
/// `activations` may be `fp8_as_sglang`, which only the SGLang plug-in asks for.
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
    betas: Option<(Option<f32>, Option<f32>)>,
    x_scale_strides: Option<(usize, usize, usize)>,
    capacity: Option<usize>,
    router: Option<&CheckedRouter>,
    optional: bool,
) -> Result<MoePlan> {
    let (layout, (token, topk)) = (layout.0, size);
    let ExpertShape { expert, model_dim, inter_dim, format, .. } = layout.shape;
    let as_sglang = activations == Some("fp8_as_sglang");
    let activations = if as_sglang { Some("fp8") } else { activations };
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
    let (beta, linear_beta) = betas.unwrap_or_default();
    let betas = [beta.unwrap_or(MoeSpec::BETAS[0]), linear_beta.unwrap_or(MoeSpec::BETAS[1])];
    let (x_scale_strides, router) = (x_scale_strides.map(Into::into), router.map(|router| router.0));
    let spec =
        MoeSpec { problem, layout, filter, swiglu_limit, ue8m0, as_sglang, betas, x_scale_strides, capacity, router };
    let plan = device
        .moes
        .get_or_plan(py, (MoeKey::of(spec), optional), || device.inner.plan_call(&Spec::Moe(spec), optional))?;
    let (place, x_scale_bytes) = (device.inner.place(), x_scale_strides.map(|_| spec.x_scale_bytes()));
    Ok(MoePlan { workspace_bytes: plan.workspace_bytes(), plan, place, x_scale_bytes })
}

#[pymethods]
impl MoePlan {
    fn run(
        &self,
        py: Python<'_>,
        stream: usize,
        x: Tensor,
        x_scale: Option<Tensor>,
        packed: Tensor,
        topk_weight: Option<Tensor>,
        topk_ids: Tensor,
        filter: Option<Tensor>,
        mut out: Tensor,
        workspace: Option<Tensor>,
    ) -> Result<()> {
        let (place, topk_weight) = (self.place, topk_weight.unwrap_or_default());
        let x_scale = x_scale.map(|scale| self.x_scale_bytes.map_or(scale, |bytes| scale.spanning(bytes)));
        let inputs = [x, x_scale.unwrap_or_default(), packed, topk_weight, topk_ids, filter.unwrap_or_default()];
        out.apart_from("out", &inputs)?;
        let x_scale = x_scale.as_ref().map(|scale| scale.mem(place));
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
        Ok(py.detach(|| self.plan.run(operand::stream(stream), Args::Moe(args, x_scale, Stages::Both)))?)
    }
}
