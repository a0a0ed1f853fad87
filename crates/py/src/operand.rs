//! Tensors as memory.
//!
//! The `unsafe` here rests on what the Python package has checked: each tensor is contiguous, or has the strides that
//! its plan was given, and is on the device of the call, and the stream is torch's current one there. The call's
//! arguments keep the tensors alive until it returns, and torch's allocator reuses GPU memory only in that stream's order.
#![allow(unsafe_code)]

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::slice;

use pyo3::intern;
use pyo3::prelude::*;
use tilehone::{Error, Mem, MemMut, Place, Result, Stream, foreign};

/// The memory of a torch tensor.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Tensor {
    address: usize,
    len: usize,
}

impl FromPyObject<'_, '_> for Tensor {
    type Error = PyErr;

    fn extract(tensor: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let py = tensor.py();
        let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let len = tensor.getattr(intern!(py, "nbytes"))?.extract()?;
        if address == 0 && len > 0 {
            return Err(pyo3::exceptions::PyValueError::new_err("a tensor has no storage"));
        }
        Ok(Self { address, len })
    }
}

impl Tensor {
    /// A strided tensor, whose first and last elements are `len` bytes apart, both included.
    pub(crate) fn spanning(self, len: usize) -> Self {
        Self { len, ..self }
    }

    /// Refuses an output that shares memory with an input.
    pub(crate) fn apart_from(&self, name: &'static str, inputs: &[Self]) -> Result<()> {
        let overlaps =
            |other: &Self| self.address.max(other.address) < (self.address + self.len).min(other.address + other.len);
        if inputs.iter().any(overlaps) { Err(Error::operand(name, "shares memory with an input")) } else { Ok(()) }
    }

    pub(crate) fn mem(&self, place: Place) -> Mem<'_> {
        match place {
            // SAFETY: the module's contract.
            Place::Cuda(ordinal) => unsafe { foreign::mem(ordinal, self.address as u64, self.len) },
            Place::Host if self.len == 0 => Mem::Host(&[]),
            // SAFETY: the module's contract; `extract` refused a null address.
            Place::Host => Mem::Host(unsafe { slice::from_raw_parts(with_exposed_provenance(self.address), self.len) }),
        }
    }

    /// For a tensor that the package has just allocated, or one that passed [`Tensor::apart_from`].
    pub(crate) fn mem_mut(&mut self, place: Place) -> MemMut<'_> {
        match place {
            // SAFETY: the module's contract, and no other operand overlaps this one.
            Place::Cuda(ordinal) => unsafe { foreign::mem_mut(ordinal, self.address as u64, self.len) },
            Place::Host if self.len == 0 => MemMut::Host(&mut []),
            Place::Host => {
                // SAFETY: as above; `extract` refused a null address.
                MemMut::Host(unsafe { slice::from_raw_parts_mut(with_exposed_provenance_mut(self.address), self.len) })
            }
        }
    }
}

/// Torch's current stream, or 0 on the CPU.
pub(crate) fn stream(handle: usize) -> Stream {
    // SAFETY: the module's contract. Torch never destroys its streams.
    unsafe { foreign::stream(handle) }
}
