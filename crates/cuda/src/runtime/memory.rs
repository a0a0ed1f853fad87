//! Memory on a GPU: allocating it, copying it, and the addresses that kernels are given.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr;

use cudarc::driver::sys;
use tilehone_core::{Buffer, DeviceMemory, DeviceSpan, DeviceSpanMut, Error, Mem, MemMut, Result, Stream};

use super::args::{Bytes, Declaration, Field};
use super::context::{Context, call, handle};

/// An address within an operand, which knows where that ends. No other address can reach a kernel or a copy.
#[derive(Debug, Clone, Copy)]
pub struct Pointer<'a> {
    address: u64,
    len: usize,
    operand: PhantomData<Mem<'a>>,
}

impl Pointer<'_> {
    pub const NULL: Self = Self { address: 0, len: 0, operand: PhantomData };

    /// The address `bytes` further on. Panics past the operand's end.
    #[must_use]
    pub fn at(self, bytes: usize) -> Self {
        Self { address: self.covering(bytes) + bytes as u64, len: self.len - bytes, ..self }
    }

    /// The first address from here on that is a multiple of `align`.
    #[must_use]
    pub fn aligned_up(self, align: u64) -> Self {
        self.at((self.address.next_multiple_of(align) - self.address) as usize)
    }

    pub const fn is_aligned(self, align: u64) -> bool {
        self.address.is_multiple_of(align)
    }

    /// The address. Panics unless `bytes` of the operand follow it.
    pub(super) fn covering(self, bytes: usize) -> u64 {
        assert!(bytes <= self.len, "{bytes} bytes are asked of {}", self.len);
        self.address
    }
}

impl Field for Pointer<'_> {
    fn write(&self, to: &mut Bytes) {
        self.address.write(to);
    }

    fn declare(name: &str, to: &mut Declaration) {
        u64::declare(name, to);
    }
}

/// Lays regions out one after another, each aligned for TMA.
#[derive(Debug, Default, Clone, Copy)]
pub struct Regions {
    pub bytes: usize,
}

impl Regions {
    /// The offset of a new region.
    pub fn take(&mut self, bytes: usize) -> usize {
        let at = self.bytes;
        self.bytes += bytes.next_multiple_of(256);
        at
    }
}

impl Context {
    /// The start of the operand `name`, which must lie on this device at a multiple of `align`. One that is absent is
    /// the null pointer.
    pub fn pointer<'a>(
        &self,
        name: &'static str,
        operand: impl Into<Option<Mem<'a>>>,
        align: usize,
    ) -> Result<Pointer<'a>> {
        let Some(operand) = operand.into() else { return Ok(Pointer::NULL) };
        operand.expect(name, self.place(), operand.len())?;
        if operand.is_empty() || operand.address().is_multiple_of(align as u64) {
            return Ok(Pointer { address: operand.address(), len: operand.len(), operand: PhantomData });
        }
        Err(Error::operand(name, format!("must be aligned to {align} bytes; pass a contiguous copy")))
    }

    pub fn alloc(&'static self, len: usize) -> Result<Buffer> {
        let _current = self.enter()?;
        let mut address = 0;
        // SAFETY: the pointer is valid.
        unsafe { call!(cuMemAlloc_v2(&mut address, len.max(1))) }.map_err(|error| match error {
            Error::OutOfMemory(_) => Error::OutOfMemory(format!("cannot allocate {len} bytes on {}", self.place())),
            other => other,
        })?;
        Ok(Buffer::device(Box::new(Allocation { context: self, address, len })))
    }

    pub fn upload(&self, from: &[u8], to: &MemMut<'_>) -> Result<()> {
        to.as_mem().expect("the upload's destination", self.place(), from.len())?;
        let _current = self.enter()?;
        if !from.is_empty() {
            // SAFETY: both sides hold `from.len()` bytes.
            unsafe { call!(cuMemcpyHtoD_v2(to.as_mem().address(), from.as_ptr().cast(), from.len())) }?;
        }
        // A copy from pageable memory may return before it lands.
        self.synchronize(Stream::DEFAULT)
    }

    pub fn download(&self, from: Mem<'_>, to: &mut [u8]) -> Result<()> {
        from.expect("the download's source", self.place(), to.len())?;
        let _current = self.enter()?;
        if to.is_empty() {
            return Ok(());
        }
        // SAFETY: both sides hold `to.len()` bytes, and the call returns once they are copied.
        unsafe { call!(cuMemcpyDtoH_v2(to.as_mut_ptr().cast(), from.address(), to.len())) }
    }

    pub fn fill(&self, stream: Stream, to: Pointer<'_>, len: usize, byte: u8) -> Result<()> {
        let _current = self.enter()?;
        // SAFETY: the range lies within an operand, which outlives the work as the contract of `Stream` demands.
        if len == 0 { Ok(()) } else { unsafe { call!(cuMemsetD8Async(to.covering(len), byte, len, handle(stream))) } }
    }

    /// Copies `rows` rows of `width` bytes, at least one. Each side is an address and the bytes between its rows.
    pub fn copy_rows(
        &self,
        stream: Stream,
        from: (Pointer<'_>, usize),
        to: (Pointer<'_>, usize),
        width: usize,
        rows: usize,
    ) -> Result<()> {
        let _current = self.enter()?;
        let (from_pitch, to_pitch) = (from.1.max(width), to.1.max(width));
        let copy = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
            srcHost: ptr::null(),
            srcDevice: from.0.covering((rows - 1) * from_pitch + width),
            srcArray: ptr::null_mut(),
            srcPitch: from_pitch,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
            dstHost: ptr::null_mut(),
            dstDevice: to.0.covering((rows - 1) * to_pitch + width),
            dstArray: ptr::null_mut(),
            dstPitch: to_pitch,
            WidthInBytes: width,
            Height: rows,
        };
        // SAFETY: both ranges lie within operands, which outlive the work as the contract of `Stream` demands.
        unsafe { call!(cuMemcpy2DAsync_v2(&copy, handle(stream))) }
    }

    /// Copies contiguous rows of `width` bytes into rows of `pitch`, and zeroes the rest of each.
    pub fn pad_rows(
        &self,
        stream: Stream,
        from: Pointer<'_>,
        to: Pointer<'_>,
        width: usize,
        pitch: usize,
        rows: usize,
    ) -> Result<()> {
        self.fill(stream, to, if pitch > width { rows * pitch } else { 0 }, 0)?;
        self.copy_rows(stream, (from, width), (to, pitch), width, rows)
    }
}

struct Allocation {
    context: &'static Context,
    address: u64,
    len: usize,
}

impl DeviceMemory for Allocation {
    fn span(&self) -> DeviceSpan<'_> {
        // SAFETY: the allocation is ours until it is dropped, and writing it takes `&mut self`.
        unsafe { DeviceSpan::new(self.context.ordinal, self.address, self.len) }
    }

    fn span_mut(&mut self) -> DeviceSpanMut<'_> {
        // SAFETY: the result borrows the allocation exclusively.
        unsafe { self.span().assume_exclusive() }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let _current = self.context.enter();
        // The driver does not promise that freeing waits. After a fault the wait fails, but nothing runs any more.
        let _ = self.context.synchronize(Stream::DEFAULT);
        // SAFETY: the allocation is ours. The default stream has finished with it, and whoever vouched for another
        // stream has waited for that one.
        unsafe { sys::cuMemFree_v2(self.address) };
    }
}
