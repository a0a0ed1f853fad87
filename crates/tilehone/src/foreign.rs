//! GPU memory and streams that another library owns.
#![allow(unsafe_code)]

use tilehone_core::{DeviceSpan, Mem, MemMut, Stream};

/// `len` bytes at `address` on CUDA device `ordinal`, to read.
///
/// # Safety
/// The range must lie in one allocation of that device's primary context. It must stay allocated, and nothing may
/// write it, until all work that is given it has finished; for a captured graph, that is every replay.
pub const unsafe fn mem<'a>(ordinal: usize, address: u64, len: usize) -> Mem<'a> {
    // SAFETY: the caller vouches for the range.
    Mem::Device(unsafe { DeviceSpan::new(ordinal, address, len) })
}

/// `len` bytes at `address` on CUDA device `ordinal`, to write.
///
/// # Safety
/// As for [`mem`], and nothing else may read the range in that time either.
pub const unsafe fn mem_mut<'a>(ordinal: usize, address: u64, len: usize) -> MemMut<'a> {
    // SAFETY: the caller vouches for the range, and that nothing else uses it.
    MemMut::Device(unsafe { DeviceSpan::new(ordinal, address, len).assume_exclusive() })
}

/// A `CUstream` or `cudaStream_t`.
///
/// # Safety
/// `handle` must be a live stream of the primary context of the device that it is used with, for as long as the
/// result is used. Until work on it has been waited for, its operands must not be freed, nor used by other work that
/// conflicts.
pub const unsafe fn stream(handle: usize) -> Stream {
    // SAFETY: the caller vouches for the stream and for its operands.
    unsafe { Stream::from_handle(handle) }
}
