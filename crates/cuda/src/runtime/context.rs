//! A device's primary context, which PyTorch shares.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{CStr, c_int};
use std::ptr;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use tilehone_core::{Error, Place, Result, Stream, Target};

use super::cache::Cache;
use super::source::SourceId;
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

/// The `CUfunction` of a kernel, once a thread has loaded it.
type Slot = Arc<Mutex<Option<usize>>>;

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
    pub(super) cache: Option<Cache>,
    pub(super) functions: Mutex<HashMap<SourceId, Slot>>,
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

/// A green context confines its owner's work to some of the SMs, which work in the primary context would leave.
fn refuse_green_context() -> Result<()> {
    let mut green = ptr::null_mut();
    // SAFETY: the pointer is valid, and the null stream stands for the thread's current context, which exists.
    let asked = unsafe { call!(cuStreamGetGreenCtx(ptr::null_mut(), &mut green)) };
    if asked.is_ok() && !green.is_null() {
        let problem = "a green context is current, but tilehone runs in the GPU's primary context and would leave it";
        return Err(Error::Device(problem.into()));
    }
    Ok(())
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
            if differs && !current.is_null() {
                refuse_green_context()?;
            }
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

    pub fn synchronize(&self, stream: Stream) -> Result<()> {
        let _current = self.enter()?;
        // SAFETY: whoever made the `Stream` vouched for it.
        unsafe { call!(cuStreamSynchronize(handle(stream))) }
    }

    /// A stream that is never destroyed, unless the caller does so.
    ///
    /// # Safety
    /// As for [`Stream::from_handle`].
    pub unsafe fn new_stream(&self) -> Result<Stream> {
        let _current = self.enter()?;
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is valid, the stream is live, and the caller vouches for the rest.
        unsafe {
            call!(cuStreamCreate(&mut raw, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
            Ok(Stream::from_handle(raw as usize))
        }
    }
}
