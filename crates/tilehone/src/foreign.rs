//! GPU memory and streams that another library owns.
#![allow(unsafe_code)]

use tilehone_core::{device_span, foreign_stream};

use crate::{Mem, MemMut, Stream};

/// `len` bytes at `address` on CUDA device `ordinal`, to read.
///
/// # Safety
/// The range must lie in one allocation of that device's primary context. It must stay allocated, and nothing may
/// write it, until all work that is given it has finished; for a captured graph, that is every replay.
pub const unsafe fn mem<'a>(ordinal: usize, address: u64, len: usize) -> Mem<'a> {
    Mem::Device(device_span(ordinal, address, len))
}

/// `len` bytes at `address` on CUDA device `ordinal`, to write.
///
/// # Safety
/// As for [`mem`], and nothing else may read the range in that time either.
pub const unsafe fn mem_mut<'a>(ordinal: usize, address: u64, len: usize) -> MemMut<'a> {
    MemMut::Device(device_span(ordinal, address, len))
}

/// A `CUstream` or `cudaStream_t`.
///
/// # Safety
/// `handle` must be a live stream of the primary context of the device that it is used with, for as long as the
/// result is used.
pub const unsafe fn stream(handle: usize) -> Stream {
    foreign_stream(handle)
}
