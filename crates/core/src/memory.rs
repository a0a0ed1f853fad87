//! Bytes on the host or on a GPU, behind one type so that callers need not know the back end.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// Where memory lives.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Place {
    /// The host's memory.
    Host,
    /// The memory of the CUDA device with this ordinal.
    Cuda(usize),
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// An ordered queue of work on a GPU. CPU work ignores it, and is done when its call returns.
///
/// Safe code has only the default stream, on which work runs in the order of its borrows:
///
/// ```compile_fail,E0133
/// tilehone_core::Stream::from_handle(7);
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Default)]
pub struct Stream(usize);

impl Stream {
    /// The device's default stream.
    pub const DEFAULT: Self = Self(0);

    /// The `CUstream`.
    pub const fn handle(self) -> usize {
        self.0
    }

    /// Wraps a `CUstream`.
    ///
    /// # Safety
    /// `handle` must be a live stream of the device that it is used with, for as long as the result is used. Until work
    /// on it has been waited for, its operands must not be freed, nor used by other work that conflicts.
    #[allow(unsafe_code)]
    pub const unsafe fn from_handle(handle: usize) -> Self {
        Self(handle)
    }
}

/// A range of GPU memory that may be read for `'a`.
#[derive(Debug, Clone, Copy)]
pub struct DeviceSpan<'a> {
    ordinal: usize,
    address: u64,
    len: usize,
    borrow: PhantomData<&'a ()>,
}

/// A range of GPU memory that may be written for `'a`. Like `&mut`, it cannot be copied or made from a shared range.
#[derive(Debug)]
pub struct DeviceSpanMut<'a>(DeviceSpan<'a>);

#[allow(unsafe_code)]
impl<'a> DeviceSpan<'a> {
    /// Wraps `len` bytes at `address` on CUDA device `ordinal`.
    ///
    /// # Safety
    /// The range must lie in one allocation of that device. It must stay allocated, and nothing may write it, until
    /// all work that is given it has finished.
    pub const unsafe fn new(ordinal: usize, address: u64, len: usize) -> Self {
        Self { ordinal, address, len, borrow: PhantomData }
    }

    /// The same range, to write.
    ///
    /// # Safety
    /// Nothing else may read or write the range until all work that is given the result has finished.
    pub const unsafe fn assume_exclusive(self) -> DeviceSpanMut<'a> {
        DeviceSpanMut(self)
    }

    fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len, "{range:?} is outside {} bytes", self.len);
        Self { address: self.address + range.start as u64, len: range.len(), ..self }
    }
}

/// Bytes to read.
#[derive(Debug, Clone, Copy)]
pub enum Mem<'a> {
    /// On the host.
    Host(&'a [u8]),
    /// On a GPU.
    Device(DeviceSpan<'a>),
}

impl<'a> Mem<'a> {
    /// The bytes of a slice.
    pub fn of<T: Pod>(values: &'a [T]) -> Self {
        Self::Host(bytemuck::cast_slice(values))
    }

    /// The size in bytes.
    pub const fn len(&self) -> usize {
        match self {
            Self::Host(bytes) => bytes.len(),
            Self::Device(span) => span.len,
        }
    }

    /// Whether there are no bytes.
    pub const fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where the bytes live.
    pub const fn place(&self) -> Place {
        match self {
            Self::Host(_) => Place::Host,
            Self::Device(span) => Place::Cuda(span.ordinal),
        }
    }

    /// The address of the first byte, in its own address space.
    pub fn address(&self) -> u64 {
        match self {
            Self::Host(bytes) => bytes.as_ptr() as u64,
            Self::Device(span) => span.address,
        }
    }

    /// Some of the bytes. Panics if `range` is out of bounds, as indexing a slice does.
    #[must_use]
    pub fn slice(self, range: Range<usize>) -> Self {
        match self {
            Self::Host(bytes) => Self::Host(&bytes[range]),
            Self::Device(span) => Self::Device(span.slice(range)),
        }
    }

    /// Checks that the operand `name` is at `place` and holds exactly `bytes`.
    pub fn expect(&self, name: &'static str, place: Place, bytes: usize) -> Result<()> {
        if self.len() > bytes {
            return Err(Error::operand(name, format!("holds {} bytes, but its shape takes {bytes}", self.len())));
        }
        self.expect_at_least(name, place, bytes)
    }

    /// Checks that the operand `name` is at `place` and holds `bytes` or more.
    pub fn expect_at_least(&self, name: &'static str, place: Place, bytes: usize) -> Result<()> {
        if bytes > 0 && self.place() != place {
            return Err(Error::operand(name, format!("is on {}, but the operator runs on {place}", self.place())));
        }
        if self.len() < bytes {
            return Err(Error::operand(name, format!("holds {} bytes, but needs {bytes}", self.len())));
        }
        Ok(())
    }

    /// The operand `name` as host values.
    pub fn host<T: Pod>(self, name: &'static str) -> Result<&'a [T]> {
        match self {
            _ if self.is_empty() => Ok(&[]),
            Self::Host(bytes) => bytemuck::try_cast_slice(bytes).map_err(|_| misaligned::<T>(name)),
            Self::Device(_) => Err(not_on_host(name, self.place())),
        }
    }
}

/// Bytes to write. Safe code cannot make these from bytes to read, or from an address:
///
/// ```compile_fail,E0308
/// use tilehone_core::{Mem, MemMut};
/// fn alias(mem: Mem<'_>) -> Option<MemMut<'_>> {
///     if let Mem::Device(span) = mem { Some(MemMut::Device(span)) } else { None }
/// }
/// ```
///
/// ```compile_fail,E0133
/// tilehone_core::DeviceSpan::new(0, 256, 8);
/// ```
#[derive(Debug)]
pub enum MemMut<'a> {
    /// On the host.
    Host(&'a mut [u8]),
    /// On a GPU.
    Device(DeviceSpanMut<'a>),
}

impl<'a> MemMut<'a> {
    /// The bytes of a slice.
    pub fn of<T: Pod>(values: &'a mut [T]) -> Self {
        Self::Host(bytemuck::cast_slice_mut(values))
    }

    /// The same bytes, to read.
    pub fn as_mem(&self) -> Mem<'_> {
        match self {
            Self::Host(bytes) => Mem::Host(bytes),
            Self::Device(span) => Mem::Device(span.0),
        }
    }

    /// The same bytes, for a shorter time.
    pub fn reborrow(&mut self) -> MemMut<'_> {
        match self {
            Self::Host(bytes) => MemMut::Host(bytes),
            Self::Device(span) => MemMut::Device(DeviceSpanMut(span.0)),
        }
    }

    /// Some of the bytes. Panics if `range` is out of bounds, as indexing a slice does.
    #[must_use]
    pub fn slice(self, range: Range<usize>) -> Self {
        match self {
            Self::Host(bytes) => Self::Host(&mut bytes[range]),
            Self::Device(span) => Self::Device(DeviceSpanMut(span.0.slice(range))),
        }
    }

    /// The operand `name` as host values.
    pub fn host<T: Pod>(self, name: &'static str) -> Result<&'a mut [T]> {
        match self {
            _ if self.as_mem().is_empty() => Ok(&mut []),
            Self::Host(bytes) => bytemuck::try_cast_slice_mut(bytes).map_err(|_| misaligned::<T>(name)),
            Self::Device(span) => Err(not_on_host(name, Place::Cuda(span.0.ordinal))),
        }
    }
}

fn misaligned<T>(name: &'static str) -> Error {
    Error::operand(name, format!("is not aligned to its {}-byte elements", size_of::<T>()))
}

fn not_on_host(name: &'static str, place: Place) -> Error {
    Error::operand(name, format!("is on {place}, but the operator runs on cpu"))
}

/// GPU memory that is freed when dropped.
pub trait DeviceMemory: Send + Sync {
    /// All of it, to read.
    fn span(&self) -> DeviceSpan<'_>;

    /// All of it, to write.
    fn span_mut(&mut self) -> DeviceSpanMut<'_>;
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

enum Storage {
    Host { lines: Vec<CacheLine>, len: usize },
    Device(Box<dyn DeviceMemory>),
}

/// Owned memory on the host or a GPU, aligned to 64 bytes or more.
pub struct Buffer(Storage);

impl Buffer {
    /// Zeroed host memory.
    pub fn host(len: usize) -> Result<Self> {
        let mut lines = Vec::new();
        let count = len.div_ceil(size_of::<CacheLine>());
        lines
            .try_reserve_exact(count)
            .map_err(|_| Error::OutOfMemory(format!("cannot allocate {len} bytes on cpu")))?;
        lines.resize(count, CacheLine::zeroed());
        Ok(Self(Storage::Host { lines, len }))
    }

    /// Takes ownership of GPU memory.
    pub fn device(memory: Box<dyn DeviceMemory>) -> Self {
        Self(Storage::Device(memory))
    }

    /// The bytes, to read.
    pub fn mem(&self) -> Mem<'_> {
        match &self.0 {
            Storage::Host { lines, len } => Mem::of(lines).slice(0..*len),
            Storage::Device(memory) => Mem::Device(memory.span()),
        }
    }

    /// The bytes, to write.
    pub fn mem_mut(&mut self) -> MemMut<'_> {
        match &mut self.0 {
            Storage::Host { lines, len } => MemMut::of(lines).slice(0..*len),
            Storage::Device(memory) => MemMut::Device(memory.span_mut()),
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes on {})", self.mem().len(), self.mem().place())
    }
}
