//! The form of a call's tensors: all that the Python package checks of them, read at once through DLPack's C interface.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::{ptr, slice};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyCapsule, PyTuple};
use pyo3::{ffi, intern};

/// The widest alignment that a kernel asks for.
pub(crate) const GPU_ALIGNMENT: usize = 16;

/// DLPack's `DLTensor`, with its device and its type each as one number.
#[repr(C)]
struct Description {
    data: *mut c_void,
    device: u64,
    rank: i32,
    dtype: u32,
    shape: *const u64,
    strides: *const u64,
    byte_offset: usize,
}

type Describe = unsafe extern "C" fn(*mut ffi::PyObject, *mut Description) -> c_int;

/// The start of DLPack's `DLPackExchangeAPI`. Only the version is the same in every major version.
#[repr(C)]
struct Exchange {
    version: [u32; 2],
    unused: [*const c_void; 4],
    describe: Option<Describe>,
}

/// `torch.Tensor`, and the function that describes one.
fn torch_exchange(py: Python<'_>) -> PyResult<(Py<PyAny>, Describe)> {
    let class = py.import("torch")?.getattr("Tensor")?;
    let capsule = class.getattr("__dlpack_c_exchange_api__")?.cast_into::<PyCapsule>()?;
    let exchange = capsule.pointer_checked(Some(c"dlpack_exchange_api"))?.cast::<Exchange>().as_ptr();
    // SAFETY: a capsule of that name holds a table that lasts as long as the process, and the version says which.
    let describe = unsafe { if (*exchange).version[0] == 1 { (*exchange).describe } else { None } };
    Ok((class.unbind(), describe.ok_or_else(|| PyRuntimeError::new_err("this torch does not offer DLPack 1"))?))
}

/// Bytes that are equal for two calls only if their tensors agree in device, type, shape, strides, alignment and lazy
/// negation. An operand may be `None`. There is no form if one is anything else that DLPack cannot describe.
#[pyfunction]
pub(crate) fn form_of<'py>(operands: &Bound<'py, PyTuple>) -> PyResult<Option<Bound<'py, PyBytes>>> {
    static TORCH: PyOnceLock<(Py<PyAny>, Describe)> = PyOnceLock::new();
    let py = operands.py();
    let (class, describe) = TORCH.get_or_try_init(py, || torch_exchange(py))?;
    let mut form = Vec::with_capacity(64);
    for operand in operands.iter_borrowed() {
        if operand.is_none() {
            form.push(u64::MAX);
            continue;
        }
        if !operand.is_instance(class.bind(py))? {
            return Ok(None);
        }
        let (data, shape, strides) = (ptr::null_mut(), ptr::null(), ptr::null());
        let mut tensor = Description { data, device: 0, rank: 0, dtype: 0, shape, strides, byte_offset: 0 };
        // SAFETY: the operand is a live tensor, and this thread holds the GIL.
        if unsafe { describe(operand.as_ptr(), &mut tensor) } != 0 {
            // The package's own checks will name the operand and its fault.
            drop(PyErr::take(py));
            return Ok(None);
        }
        let misalignment = (tensor.data.addr() + tensor.byte_offset) % GPU_ALIGNMENT;
        form.extend([tensor.rank as u64, tensor.device, tensor.dtype.into(), misalignment as u64]);
        for axes in [tensor.shape, tensor.strides].into_iter().filter(|_| tensor.rank > 0) {
            // SAFETY: DLPack gives `rank` of each, which hold until Python runs again.
            form.extend(unsafe { slice::from_raw_parts(axes, tensor.rank as usize) });
        }
        form.push(operand.call_method0(intern!(py, "is_neg"))?.is_truthy()?.into());
    }
    Ok(Some(PyBytes::new(py, bytemuck::cast_slice(&form))))
}
