//! Loading and launching a kernel.
#![allow(unsafe_code)]

use std::any::type_name;
use std::ffi::c_void;
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::{self, CUfunction_attribute as Attribute, CUlaunchAttributeID as Id};
use tilehone_core::{Error, Result, Stream};

use super::args::{Bytes, Field};
use super::context::{call, handle};
use super::nvrtc::Binary;
use super::{Context, Source, TensorMap};

/// The most tensor maps that a kernel takes.
const MOST_MAPS: usize = 6;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Geometry {
    pub grid: [usize; 2],
    pub threads: usize,
    pub shared_bytes: usize,
    /// CTAs per cluster, along x.
    pub cluster: usize,
}

impl Geometry {
    pub const fn new(ctas: usize, threads: usize) -> Self {
        Self { grid: [ctas, 1], threads, shared_bytes: 0, cluster: 1 }
    }
}

#[derive(Clone, Copy)]
pub struct Function {
    context: &'static Context,
    raw: usize,
    args_type: &'static str,
}

impl Context {
    /// The kernel, compiled and loaded by the first thread that asks for it.
    pub fn function(&'static self, source: &Source) -> Result<Function> {
        let slot = lock(&self.functions).entry(source.id()).or_default().clone();
        let mut slot = lock(&slot);
        let raw = match *slot {
            Some(raw) => raw,
            None => {
                *slot.insert(self.load(&source.binary(self.chip.arch, self.cache.as_ref())?, &source.entry_point())?)
            }
        };
        Ok(Function { context: self, raw, args_type: source.args_type })
    }

    /// Loads several kernels, and compiles the new ones side by side.
    pub fn preload(&'static self, sources: &[&Source]) -> Result<()> {
        let is_new = |source: &&&Source| !lock(&self.functions).contains_key(&source.id());
        // These threads end with the call. A pool's would be missing in a forked child, and it would wait for ever.
        std::thread::scope(|scope| {
            for source in sources.iter().filter(is_new).skip(1) {
                // Where no thread can start, the loop below compiles it.
                let _ = std::thread::Builder::new().spawn_scoped(scope, || self.function(source));
            }
            sources.iter().try_for_each(|source| self.function(source).map(drop))
        })
    }

    fn load(&self, binary: &Binary, entry_point: &str) -> Result<usize> {
        let name = format!("{entry_point}\0");
        let (mut module, mut raw, mut static_bytes) = (ptr::null_mut(), ptr::null_mut(), 0);
        // SAFETY: the cubin is NVRTC's and its checksum has held, `name` ends in a NUL, and every pointer is valid.
        self.despite_capture(|| unsafe {
            call!(cuModuleLoadData(&mut module, binary.cubin.as_ptr().cast())).map_err(|error| match error {
                Error::Device(cause) => {
                    Error::Device(format!("{cause}; kernels from NVRTC 13 need driver 580 or later"))
                }
                other => other,
            })?;
            call!(cuModuleGetFunction(&mut raw, module, name.as_ptr().cast()))?;
            call!(cuFuncGetAttribute(&mut static_bytes, Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, raw))?;
            let dynamic_bytes = self.shared_limit as i32 - static_bytes;
            call!(cuFuncSetAttribute(raw, Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic_bytes))
        })?;
        Ok(raw as usize)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

type Attributes = [sys::CUlaunchAttribute; 2];

/// The overlap with the previous kernel, and then the cluster.
fn attributes(geometry: &Geometry) -> Attributes {
    let mut attributes =
        [Id::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, Id::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION]
            .map(|id| sys::CUlaunchAttribute { id, pad: [0; 4], value: sys::CUlaunchAttributeValue { pad: [0; 64] } });
    attributes[0].value.programmaticStreamSerializationAllowed = 1;
    attributes[1].value.clusterDim.x = geometry.cluster as u32;
    attributes[1].value.clusterDim.y = 1;
    attributes[1].value.clusterDim.z = 1;
    attributes
}

impl Function {
    /// Asks for the split of L1 and shared memory that the big kernels use. An SM must drain to change it, so a small
    /// kernel with another split could not run beside its neighbours in a chain.
    pub fn beside_big_kernels(self) -> Result<Self> {
        let carveout = Attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
        let _current = self.context.enter()?;
        // SAFETY: the function's module is never unloaded.
        unsafe { call!(cuFuncSetAttribute(self.raw as sys::CUfunction, carveout, 100)) }.map(|()| self)
    }

    /// How many clusters of this geometry the card can hold at once. That depends on how its SMs are grouped.
    pub fn resident_clusters(self, geometry: &Geometry) -> Result<usize> {
        let (mut attributes, mut clusters) = (attributes(geometry), 0);
        let config = self.config(Stream::DEFAULT, geometry, &mut attributes);
        // SAFETY: the function's module is never unloaded, and the attributes outlive the call.
        self.context.despite_capture(|| unsafe {
            call!(cuOccupancyMaxActiveClusters(&mut clusters, self.raw as sys::CUfunction, &config))
        })?;
        Ok(clusters as usize)
    }

    /// The result points to `attributes`.
    fn config(self, stream: Stream, geometry: &Geometry, attributes: &mut Attributes) -> sys::CUlaunchConfig {
        sys::CUlaunchConfig {
            gridDimX: geometry.grid[0] as u32,
            gridDimY: geometry.grid[1] as u32,
            gridDimZ: 1,
            blockDimX: geometry.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: geometry.shared_bytes as u32,
            hStream: handle(stream),
            attrs: attributes.as_mut_ptr(),
            numAttrs: u32::from(self.context.chip.arch.0 >= 90) + u32::from(geometry.cluster > 1),
        }
    }

    /// Enqueues the kernel, which from sm_90 on may start before the previous one ends.
    ///
    /// This crate's kernels, with the plans that size their launches, are trusted to stay within the operands that
    /// their pointers lead to. No other kernel can be loaded, and the conformance suite checks them with guard bytes.
    pub fn launch<A: Field>(self, stream: Stream, geometry: &Geometry, maps: &[TensorMap], args: &A) -> Result<()> {
        assert_eq!(type_name::<A>(), self.args_type, "these are another kernel's arguments");
        let args = &Bytes::of(args);
        let mut parameters = [ptr::null_mut::<c_void>(); MOST_MAPS + 1];
        for (parameter, map) in parameters.iter_mut().zip(maps) {
            *parameter = ptr::from_ref(map).cast_mut().cast();
        }
        parameters[maps.len()] = ptr::from_ref(args).cast_mut().cast();

        let mut attributes = attributes(geometry);
        let config = self.config(stream, geometry, &mut attributes);
        let _current = self.context.enter()?;
        // SAFETY: the kernel has asserted the layout of these arguments, which the driver copies before it returns. Every
        // pointer in them lies within an operand, which outlives the work as the contract of `Stream` demands.
        unsafe {
            call!(cuLaunchKernelEx(&config, self.raw as sys::CUfunction, parameters.as_mut_ptr(), ptr::null_mut()))
        }
    }
}
