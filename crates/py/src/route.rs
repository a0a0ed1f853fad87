//! Routing.

use pyo3::prelude::*;
use tilehone_core::{RouteArgs, Router, Score, by_name};

use crate::device::Device;
use crate::error::Result;
use crate::formats;
use crate::operand::{self, Tensor};

#[pyclass(frozen, name = "Router", module = "tilehone._native")]
pub(crate) struct CheckedRouter(pub(crate) Router);

#[pyfunction]
pub(crate) fn router(
    sizes: (usize, usize, usize, usize),
    dtype: &str,
    score: &str,
    flags: (bool, bool, bool),
    scale: f32,
) -> Result<CheckedRouter> {
    let ((experts, topk, groups, topk_groups), (biased, renormalize, padded)) = (sizes, flags);
    let (dtype, score) = (formats::dtype(dtype)?, by_name("score", score, Score::ALL, Score::name)?);
    let router = Router { experts, dtype, topk, score, biased, groups, topk_groups, renormalize, scale, padded };
    Ok(router.validate().map(|()| CheckedRouter(router))?)
}

#[pyfunction]
pub(crate) fn route(
    py: Python<'_>,
    device: &Device,
    stream: usize,
    router: &CheckedRouter,
    tokens: usize,
    tensors: (Tensor, Option<Tensor>, Option<Tensor>, Tensor, Tensor),
) -> Result<()> {
    let ((logits, bias, padding, mut weights, mut ids), place) = (tensors, device.inner.place());
    let bias = bias.as_ref().map(|bias| bias.mem(place));
    let mut args = RouteArgs::new(logits.mem(place), bias, weights.mem_mut(place), ids.mem_mut(place));
    args.padding = padding.as_ref().map(|padding| padding.mem(place));
    Ok(py.detach(|| device.inner.backend().route(operand::stream(stream), &router.0, tokens, args))?)
}
