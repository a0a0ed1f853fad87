//! The GEMM, and the packing of its weights.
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
    /// The bytes that `x` spans, if it is strided.
    x_bytes: Option<usize>,
    x_scale_bytes: usize,
    #[pyo3(get)]
    workspace_bytes: usize,
}

/// `size` is M, N, K and the batch. `values` is the type of activations that are not yet quantised, and then `strides`
/// are theirs, if they are not contiguous. Without it, `strides` are those of `x_scale`.
#[pyfunction]
pub(crate) fn plan_gemm(
    py: Python<'_>,
    device: &Device,
    weights: &str,
    size: (usize, usize, usize, usize),
    preshuffled: bool,
    values: Option<&str>,
    strides: Option<(usize, usize)>,
    out: &str,
    bias: Option<&str>,
    constant_weights: bool,
    ue8m0: bool,
    optional: bool,
    gated: bool,
) -> Result<GemmPlan> {
    let ((m, n, k, batch), strides) = (size, strides.map(<[usize; 2]>::from));
    let layout = if preshuffled { WeightLayout::Preshuffled } else { WeightLayout::Plain };
    let problem = GemmProblem { m, n, k, layout, weights: weights.parse()?, batch };
    let (input, x_strides) = match values {
        Some(dtype) => (GemmInput::Values(formats::dtype(dtype)?), strides),
        None => (GemmInput::Quantized { scale_strides: strides.unwrap_or_default() }, None),
    };
    let (out, bias) = (formats::dtype(out)?, bias.map(formats::dtype).transpose()?);
    let spec = GemmSpec { problem, input, out, bias, constant_weights, ue8m0, x_strides, gated };
    let plan =
        device.gemms.get_or_plan(py, (spec, optional), || device.inner.plan_call(&Spec::Gemm(spec), optional))?;
    Ok(GemmPlan {
        workspace_bytes: plan.workspace_bytes(),
        plan,
        place: device.inner.place(),
        x_bytes: x_strides.map(|_| 2 * spec.x_len()),
        x_scale_bytes: spec.x_scale_bytes(),
    })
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
        w_scale: Option<Tensor>,
        bias: Option<Tensor>,
        mut out: Tensor,
        workspace: Option<Tensor>,
    ) -> Result<()> {
        let (place, w_scale) = (self.place, w_scale.unwrap_or_default());
        let x = self.x_bytes.map_or(x, |bytes| x.spanning(bytes));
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

/// Pads FP8 rows to whole blocks. `size` is the batch, N and K.
#[pyfunction]
pub(crate) fn pack_linear(
    py: Python<'_>,
    device: &Device,
    stream: usize,
    weights: &str,
    size: [usize; 3],
    w: Tensor,
    mut packed: Tensor,
) -> Result<()> {
    let (device, stream, [batch, n, k]) = (&device.inner, operand::stream(stream), size);
    GemmProblem { m: 0, n, k, layout: WeightLayout::Plain, weights: weights.parse()?, batch }.validate()?;
    let (w, packed) = (w.mem(device.place()), packed.mem_mut(device.place()));
    Ok(py.detach(|| device.pack_linear(stream, batch * n, k, w, packed))?)
}

/// Weights that had E8M0 scales, on their way to the tensors that will hold them.
#[pyclass(frozen, module = "tilehone._native")]
pub(crate) struct Folded(tilehone::Folded);

/// `size` is the batch, N and K.
#[pyfunction]
pub(crate) fn fold(
    py: Python<'_>,
    device: &Device,
    stream: usize,
    weights: &str,
    size: [usize; 3],
    w: Tensor,
    w_scale: Tensor,
) -> Result<Folded> {
    let (device, format, place) = (&device.inner, weights.parse()?, device.inner.place());
    Ok(Folded(py.detach(|| device.fold(operand::stream(stream), format, size, w.mem(place), w_scale.mem(place)))?))
}

#[pymethods]
impl Folded {
    #[getter]
    const fn runs_as(&self) -> &'static str {
        self.0.runs_as.name()
    }

    fn upload(
        &self,
        py: Python<'_>,
        device: &Device,
        stream: usize,
        mut w: Tensor,
        w_scale: Option<Tensor>,
    ) -> Result<()> {
        let (device, place, mut w_scale) = (&device.inner, device.inner.place(), w_scale.unwrap_or_default());
        Ok(py.detach(|| self.0.upload(device, operand::stream(stream), w.mem_mut(place), w_scale.mem_mut(place)))?)
    }
}
