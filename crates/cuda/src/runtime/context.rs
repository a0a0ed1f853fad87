//! A device's primary context, which PyTorch shares, with its memory and streams.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{CStr, c_int};
use std::ptr;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use tilehone_core::{
    Buffer, DeviceMemory, DeviceSpan, Error, Mem, MemMut, Place, Queue, Result, Stream, Target, device_span,
    foreign_stream,
};

use super::cache::Cache;
use super::{Function, Source};
use crate::chip::{Chip, gfx_name};

const HOW_TO_GET: &str = "install NVIDIA's driver 580 or later (in a container, pass the GPU through), or use the CPU";
/// The first driver that has every call made here.
const OLDEST_DRIVER: c_int = 12080;

/// Turns the status of the driver's `call` into an error that names both.
pub(super) fn check(call: &str, status: CUresult) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory(format!("{call}: the GPU is out of memory"))),
        _ => Err(Error::Device(format!("{call} failed with {status:?}"))),
    }
}

/// Calls the driver, in an `unsafe` block of the caller's.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::runtime::context::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
pub(super) use call;

pub(super) fn handle(stream: Stream) -> sys::CUstream {
    stream.handle() as sys::CUstream
}

/// Starts the driver, and gives the CUDA version that it supports as (major, minor).
pub fn driver_version() -> Result<(c_int, c_int)> {
    static VERSION: OnceLock<Result<c_int>> = OnceLock::new();
    let version = VERSION.get_or_init(|| {
        let mut version = 0;
        // SAFETY: the library is looked for before its first call, and the pointer is valid.
        let started = unsafe {
            if !sys::is_culib_present() {
                return Err(Error::Unavailable(format!("the CUDA driver (libcuda.so.1) was not found; {HOW_TO_GET}")));
            }
            call!(cuInit(0)).and_then(|()| call!(cuDriverGetVersion(&mut version)))
        };
        match started {
            Err(error) => Err(Error::Unavailable(format!("no GPU can be used: {error}; {HOW_TO_GET}"))),
            Ok(()) if version < OLDEST_DRIVER => {
                Err(Error::Unavailable(format!("the driver is older than CUDA 12.8; {HOW_TO_GET}")))
            }
            Ok(()) => Ok(version),
        }
    });
    version.clone().map(|version| (version / 1000, version % 1000 / 10))
}

/// How many GPUs this process can see.
///
/// # Errors
/// If there is no driver, or it finds no GPU.
pub fn device_count() -> Result<usize> {
    driver_version()?;
    let mut count = 0;
    // SAFETY: the driver has started, and the pointer is valid.
    unsafe { call!(cuDeviceGetCount(&mut count)) }?;
    Ok(count as usize)
}

type Slot = Arc<Mutex<Option<Function>>>;

/// Lives as long as the process, as do the modules loaded into it.
pub struct Context {
    raw: usize,
    pub ordinal: usize,
    pub card: String,
    pub target: Target,
    pub chip: Chip,
    pub l2_bytes: usize,
    pub memory_bytes: usize,
    pub(super) shared_limit: usize,
    cache: Option<Cache>,
    #[allow(clippy::type_complexity)]
    functions: Mutex<HashMap<(&'static str, Vec<(&'static str, usize)>), Slot>>,
}

/// Keeps a context current on this thread, and puts the caller's back afterwards.
pub(super) struct Current(bool);

impl Drop for Current {
    fn drop(&mut self) {
        if self.0 {
            // SAFETY: `enter` pushed a context on this thread.
            unsafe { sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
        }
    }
}

impl Context {
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        static OPEN: Mutex<Vec<&'static Context>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(context) = open.iter().find(|context| context.ordinal == ordinal) {
            return Ok(context);
        }
        let context = Box::leak(Box::new(Self::open(ordinal)?));
        open.push(context);
        Ok(context)
    }

    fn open(ordinal: usize) -> Result<Self> {
        let count = device_count()?;
        if ordinal >= count {
            return Err(Error::Unavailable(format!("there is no cuda:{ordinal}; this process sees {count} GPU(s)")));
        }
        let (mut device, mut name, mut memory_bytes, mut raw) = (0, [0u8; 256], 0, ptr::null_mut());
        // SAFETY: the driver has started, every pointer is valid, and `name` keeps its last NUL.
        unsafe {
            call!(cuDeviceGet(&mut device, ordinal as c_int))?;
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
            call!(cuDeviceTotalMem_v2(&mut memory_bytes, device))?;
            call!(cuDevicePrimaryCtxRetain(&mut raw, device))?;
        }
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: the device exists, and the pointer is valid.
            unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value as usize)
        };
        let card = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        let arch = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? * 10
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let target = Target {
            gfx: gfx_name(crate::chip::Arch(arch as u32), &card),
            cu_num: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        };
        Ok(Self {
            raw: raw as usize,
            ordinal,
            card,
            chip: Chip::of(&target)?,
            target,
            l2_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
            memory_bytes,
            shared_limit: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            cache: Cache::from_env(),
            functions: Mutex::default(),
        })
    }

    pub const fn place(&self) -> Place {
        Place::Cuda(self.ordinal)
    }

    pub(super) fn enter(&self) -> Result<Current> {
        let mut current = ptr::null_mut();
        // SAFETY: the pointer is valid, and this context is retained for good.
        unsafe {
            call!(cuCtxGetCurrent(&mut current))?;
            let differs = current as usize != self.raw;
            if differs {
                call!(cuCtxPushCurrent_v2(self.raw as sys::CUcontext))?;
            }
            Ok(Current(differs))
        }
    }

    /// Runs set-up that the driver would refuse while some stream is being captured.
    pub(super) fn despite_capture<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _current = self.enter()?;
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is valid. The second exchange restores the thread's mode.
        let mut exchange = || unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
        exchange()?;
        let result = work();
        exchange().and(result)
    }

    /// The kernel, compiled and loaded by the first thread that asks for it.
    pub fn function(&'static self, source: &Source) -> Result<Function> {
        let slot =
            self.functions.lock().unwrap_or_else(PoisonError::into_inner).entry(source.id()).or_default().clone();
        let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
        match *slot {
            Some(function) => Ok(function),
            None => Ok(*slot.insert(Function::load(
                self,
                &source.binary(self.chip.arch, self.cache.as_ref())?,
                &source.entry_point(),
            )?)),
        }
    }

    /// Several kernels, of which those not yet loaded are compiled side by side.
    pub fn functions(&'static self, sources: &[Source]) -> Result<Vec<Function>> {
        let is_new = |source: &&Source| {
            !self.functions.lock().unwrap_or_else(PoisonError::into_inner).contains_key(&source.id())
        };
        std::thread::scope(|scope| {
            for source in sources.iter().filter(is_new).skip(1) {
                // Where no thread can start, the loop below compiles it.
                let _ = std::thread::Builder::new().spawn_scoped(scope, || self.function(source));
            }
            sources.iter().map(|source| self.function(source)).collect()
        })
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

    /// # Safety
    /// `to` must lead to `len` writable bytes that outlive the work on `stream`.
    pub unsafe fn fill(&self, stream: Stream, to: u64, len: usize, byte: u8) -> Result<()> {
        let _current = self.enter()?;
        // SAFETY: the caller vouches for the range.
        if len == 0 { Ok(()) } else { unsafe { call!(cuMemsetD8Async(to, byte, len, handle(stream))) } }
    }

    /// Copies `rows` rows of `width` bytes. Each side is an address and the bytes between its rows.
    ///
    /// # Safety
    /// Both sides must cover those rows, and outlive the work on `stream`.
    pub unsafe fn copy_rows(
        &self,
        stream: Stream,
        from: (u64, usize),
        to: (u64, usize),
        width: usize,
        rows: usize,
    ) -> Result<()> {
        let _current = self.enter()?;
        let copy = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
            srcHost: ptr::null(),
            srcDevice: from.0,
            srcArray: ptr::null_mut(),
            srcPitch: from.1.max(width),
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
            dstHost: ptr::null_mut(),
            dstDevice: to.0,
            dstArray: ptr::null_mut(),
            dstPitch: to.1.max(width),
            WidthInBytes: width,
            Height: rows,
        };
        // SAFETY: the caller vouches for both ranges.
        unsafe { call!(cuMemcpy2DAsync_v2(&copy, handle(stream))) }
    }

    /// Copies contiguous rows of `width` bytes into rows of `pitch`, and zeroes the rest of each.
    ///
    /// # Safety
    /// As for [`Context::copy_rows`].
    pub unsafe fn pad_rows(
        &self,
        stream: Stream,
        from: u64,
        to: u64,
        width: usize,
        pitch: usize,
        rows: usize,
    ) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe {
            self.fill(stream, to, if pitch > width { rows * pitch } else { 0 }, 0)?;
            self.copy_rows(stream, (from, width), (to, pitch), width, rows)
        }
    }

    pub fn synchronize(&self, stream: Stream) -> Result<()> {
        let _current = self.enter()?;
        // SAFETY: whoever made the `Stream` vouched for it.
        unsafe { call!(cuStreamSynchronize(handle(stream))) }
    }

    pub fn new_stream(&'static self) -> Result<OwnedStream> {
        let _current = self.enter()?;
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is valid.
        unsafe { call!(cuStreamCreate(&mut raw, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }?;
        Ok(OwnedStream { context: self, stream: foreign_stream(raw as usize) })
    }
}

struct Allocation {
    context: &'static Context,
    address: u64,
    len: usize,
}

impl DeviceMemory for Allocation {
    fn span(&self) -> DeviceSpan<'_> {
        device_span(self.context.ordinal, self.address, self.len)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let _current = self.context.enter();
        // SAFETY: the allocation is ours, and the driver waits for the work that still uses it.
        unsafe { sys::cuMemFree_v2(self.address) };
    }
}

pub struct OwnedStream {
    context: &'static Context,
    stream: Stream,
}

impl Queue for OwnedStream {
    fn stream(&self) -> Stream {
        self.stream
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        let _current = self.context.enter();
        // SAFETY: the stream is ours, and the driver lets its work finish.
        unsafe { sys::cuStreamDestroy_v2(handle(self.stream)) };
    }
}
