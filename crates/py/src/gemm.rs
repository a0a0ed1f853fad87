//! The block-scale GEMM.
#![allow(clippy::too_many_arguments, reason = "positional arguments are the cheapest way in from Python")]

use std::sync::Arc;

use pyo3::prelude::*;
use tilehone::Dispatched;
use tilehone_core::{Args, GemmArgs, GemmInput, GemmProblem, GemmSpec, Place, Plan, Spec, WeightLayout};

use crate::device::Device;
use crate::error::Result;
use crate::formats;
use crate::operand::{self, Tensor};

/// A GEMM that is ready to run.
#[pyclass(frozen, module = "tilehone._native")]
pub(crate) struct GemmPlan {
    plan: Arc<Dispatched>,
    place: Place,
    x_scale_bytes: usize,
    #[pyo3(get)]
    workspace_bytes: usize,
}

/// `values` is the type of activations that are not yet quantised; without it, `scale_strides` are those of `x_scale`.
#[pyfunction]
pub(crate) fn plan_gemm(
    py: Python<'_>,
    device: &Device,
    size: (usize, usize, usize),
    preshuffled: bool,
    values: Option<&str>,
    scale_strides: (usize, usize),
    out: &str,
    bias: Option<&str>,
    constant_weights: bool,
    ue8m0: bool,
) -> Result<GemmPlan> {
    let (m, n, k) = size;
    let layout = if preshuffled { WeightLayout::Preshuffled } else { WeightLayout::Plain };
    let input = match values {
        Some(dtype) => GemmInput::Values(formats::dtype(dtype)?),
        None => GemmInput::Quantized { scale_strides: scale_strides.into() },
    };
    let (out, bias) = (formats::dtype(out)?, bias.map(formats::dtype).transpose()?);
    let spec = GemmSpec {
        problem: GemmProblem::fp8(m, n, k, layout),
        input,
        out,
        bias,
        constant_weights,
        ue8m0,
        x_strides: None,
    };
    let plan = device.gemms.get_or_plan(py, spec, || device.inner.plan(&Spec::Gemm(spec)))?;
    let workspace_bytes = plan.workspace_bytes();
    Ok(GemmPlan { plan, place: device.inner.place(), x_scale_bytes: spec.x_scale_bytes(), workspace_bytes })
}

#[pymethods]
impl GemmPlan {
    fn run(
        &self,
        py: Python<'_>,
        stream: usize,
        x: Tensor,
        x_scale: Option<Tensor>,
        w: Tensor,
        w_scale: Tensor,
        bias: Option<Tensor>,
        mut out: Tensor,
        workspace: Option<Tensor>,
    ) -> Result<()> {
        let place = self.place;
        let x_scale = x_scale.map(|scale| scale.spanning(self.x_scale_bytes));
        out.apart_from("out", &[x, x_scale.unwrap_or_default(), w, w_scale, bias.unwrap_or_default()])?;
        let mut workspace = workspace.unwrap_or_default();
        let args = GemmArgs {
            x: x.mem(place),
            x_scale: x_scale.as_ref().map(|scale| scale.mem(place)),
            w: w.mem(place),
            w_scale: w_scale.mem(place),
            bias: bias.as_ref().map(|bias| bias.mem(place)),
            out: out.mem_mut(place),
            workspace: workspace.mem_mut(place),
        };
        Ok(py.detach(|| self.plan.run(operand::stream(stream), Args::Gemm(args)))?)
    }
}

#[pyfunction]
pub(crate) fn pack_linear(
    py: Python<'_>,
    device: &Device,
    stream: usize,
    size: (usize, usize),
    w: Tensor,
    mut packed: Tensor,
) -> Result<()> {
    let (device, stream, (n, k)) = (&device.inner, operand::stream(stream), size);
    GemmProblem::fp8(0, n, k, WeightLayout::Plain).validate()?;
    Ok(py.detach(|| device.pack_linear(stream, n, k, w.mem(device.place()), packed.mem_mut(device.place())))?)
}
