//! The stand-alone quantiser.

use pyo3::prelude::*;
use tilehone_core::{QuantizeArgs, QuantizeSpec};

use crate::device::Device;
use crate::error::Result;
use crate::formats;
use crate::operand::{self, Tensor};

#[pyfunction]
pub(crate) fn quantize(
    py: Python<'_>,
    device: &Device,
    stream: usize,
    scheme: (&str, usize),
    dtype: &str,
    size: (usize, usize),
    tensors: (Tensor, Tensor, Tensor),
) -> Result<()> {
    let ((rows, columns), (x, mut codes, mut scales)) = (size, tensors);
    let place = device.inner.place();
    let dtype = formats::dtype(dtype)?;
    let spec = QuantizeSpec { scheme: formats::scheme(scheme.0, scheme.1, dtype)?, dtype, rows, columns };
    let args = QuantizeArgs { x: x.mem(place), codes: codes.mem_mut(place), scales: scales.mem_mut(place) };
    Ok(py.detach(|| device.inner.backend().quantize(operand::stream(stream), &spec, args))?)
}
