//! cuBLASLt's block-scale FP8 matmul.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::{Mutex, OnceLock, PoisonError};

use cudarc::cublaslt::sys::{
    self, cublasLtMatmulDescAttributes_t as Attribute, cublasStatus_t as Status, cudaDataType,
};
use libloading::os::unix::Library;
use tilehone_core::{BLOCK, Dtype, Error, Result, Stream};

use super::{Context, Pointer, locate};

/// Scratch for the library.
pub const WORKSPACE_BYTES: usize = 4 << 20;
/// The first version with 128x128 scales.
const OLDEST: usize = 120_900;

struct Found {
    library: &'static Library,
    path: PathBuf,
    version: usize,
}

/// The first library that is new enough, looked for once.
fn found() -> Result<&'static Found> {
    static FOUND: OnceLock<Option<Found>> = OnceLock::new();
    let load = |path: PathBuf| {
        let library = locate::open(&path)?;
        // SAFETY: this is the signature in cublasLt.h.
        let version = unsafe { library.get::<unsafe extern "C" fn() -> usize>("cublasLtGetVersion").ok()?() };
        (version >= OLDEST).then_some(Found { library, path, version })
    };
    let missing = "cuBLASLt 12.9 or later was not found; it is optional, and comes with `pip install nvidia-cublas`";
    let found = FOUND.get_or_init(|| locate::candidates("cublasLt", "cublas").into_iter().find_map(load));
    found.as_ref().ok_or_else(|| Error::Unavailable(missing.into()))
}

/// The path and version of the library that is called.
pub fn library() -> Result<(&'static Path, usize)> {
    found().map(|found| (found.path.as_path(), found.version))
}

/// The type of one of `cudarc`'s wrappers, which has the arguments of the C function that it is named after.
trait Wrapper {
    type Function: Copy;
}

macro_rules! wrappers {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first, $($rest),*> Wrapper for unsafe fn($first, $($rest),*) -> Status {
            type Function = unsafe extern "C" fn($first, $($rest),*) -> Status;
        }
        wrappers!($($rest)*);
    };
}
wrappers!(A B C D E F G H I J K L M N O P);

/// The function `name` of the library that was found. `cudarc` would call whichever one the system's loader names first.
///
/// # Safety
/// The wrapper must be that of `name`.
unsafe fn function<W: Wrapper>(_: W, name: &str) -> Result<W::Function> {
    let Found { library, path, .. } = found()?;
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    let symbol = unsafe { library.get::<W::Function>(name) };
    symbol.map(|function| *function).map_err(|_| Error::Unavailable(format!("{} lacks {name}", path.display())))
}

/// Calls the library, in an `unsafe` block of the caller's.
macro_rules! call {
    (@inferred $argument:expr) => { _ };
    ($name:ident($($argument:expr),* $(,)?)) => {{
        let wrapper: unsafe fn($(call!(@inferred $argument)),*) -> Status = sys::$name;
        function(wrapper, stringify!($name)).and_then(|function| match function($($argument),*) {
            Status::CUBLAS_STATUS_SUCCESS => Ok(()),
            Status::CUBLAS_STATUS_NOT_SUPPORTED => Err(Error::Unsupported("cuBLASLt has no kernel for this call".into())),
            status => Err(Error::Device(format!("{} failed with {status:?}", stringify!($name)))),
        })
    }};
}

/// `out[m][n] = x[m][k] * w[n][k]^T`, with `m` a multiple of 4, `n` of 16 and `k` of 128. Addresses are multiples of 16.
#[derive(Debug, Clone, Copy)]
pub struct Matmul<'a> {
    pub x: Pointer<'a>,
    /// `[k / 128][m]`.
    pub x_scale: Pointer<'a>,
    pub w: Pointer<'a>,
    /// `[ceil(n / 128)][k / 128 rounded up to 4]`. Without the padding the answers are silently wrong.
    pub w_scale: Pointer<'a>,
    pub out: Pointer<'a>,
    /// [`WORKSPACE_BYTES`], aligned to 256.
    pub workspace: Pointer<'a>,
}

/// A matmul as the library describes it. Its matrices are column-major, so A is the weights.
struct Descriptors {
    operation: sys::cublasLtMatmulDesc_t,
    layouts: [sys::cublasLtMatrixLayout_t; 3],
    preference: sys::cublasLtMatmulPreference_t,
}

impl Descriptors {
    fn new([m, n, k]: [usize; 3], out_type: Dtype, [w_scale, x_scale]: [u64; 2]) -> Result<Self> {
        use sys::cublasLtMatmulMatrixScale_t as Scale;
        use sys::cublasLtMatmulPreferenceAttributes_t as Preference;
        let mut made = Self { operation: ptr::null_mut(), layouts: [ptr::null_mut(); 3], preference: ptr::null_mut() };
        let out_type = if out_type == Dtype::F16 { cudaDataType::CUDA_R_16F } else { cudaDataType::CUDA_R_16BF };
        let codes = cudaDataType::CUDA_R_8F_E4M3;
        let settings = [
            (Attribute::CUBLASLT_MATMUL_DESC_TRANSA, &1u32.to_ne_bytes()[..]),
            (
                Attribute::CUBLASLT_MATMUL_DESC_A_SCALE_MODE,
                &(Scale::CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F as u32).to_ne_bytes(),
            ),
            (
                Attribute::CUBLASLT_MATMUL_DESC_B_SCALE_MODE,
                &(Scale::CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F as u32).to_ne_bytes(),
            ),
            (Attribute::CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, &w_scale.to_ne_bytes()),
            (Attribute::CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, &x_scale.to_ne_bytes()),
        ];
        let preferences = [
            (Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &(WORKSPACE_BYTES as u64).to_ne_bytes()[..]),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, &16u32.to_ne_bytes()),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, &16u32.to_ne_bytes()),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, &16u32.to_ne_bytes()),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, &16u32.to_ne_bytes()),
        ];
        // SAFETY: a `Handle` exists, so the library is loaded. Every pointer is valid for the size given with it.
        unsafe {
            let compute = sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
            call!(cublasLtMatmulDescCreate(&mut made.operation, compute, cudaDataType::CUDA_R_32F))?;
            for (attribute, value) in settings {
                call!(cublasLtMatmulDescSetAttribute(made.operation, attribute, value.as_ptr().cast(), value.len()))?;
            }
            for (layout, (element, rows, columns)) in
                made.layouts.iter_mut().zip([(codes, k, n), (codes, k, m), (out_type, n, m)])
            {
                call!(cublasLtMatrixLayoutCreate(layout, element, rows as u64, columns as u64, rows as i64))?;
            }
            call!(cublasLtMatmulPreferenceCreate(&mut made.preference))?;
            for (attribute, value) in preferences {
                call!(cublasLtMatmulPreferenceSetAttribute(
                    made.preference,
                    attribute,
                    value.as_ptr().cast(),
                    value.len()
                ))?;
            }
        }
        Ok(made)
    }
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        // SAFETY: each descriptor is ours, or null, which the library ignores.
        unsafe {
            let _ = call!(cublasLtMatmulDescDestroy(self.operation));
            let _ = call!(cublasLtMatmulPreferenceDestroy(self.preference));
            for layout in self.layouts {
                let _ = call!(cublasLtMatrixLayoutDestroy(layout));
            }
        }
    }
}

/// A kernel of the library, with the call that it was chosen for.
pub struct Algorithm {
    raw: sys::cublasLtMatmulAlgo_t,
    sizes: [usize; 3],
    out_type: Dtype,
}

/// The library's state for one device, which lives as long as the process and which threads may share.
#[derive(Clone, Copy)]
pub struct Handle {
    context: &'static Context,
    raw: usize,
}

impl Handle {
    pub fn get(context: &'static Context) -> Result<Self> {
        static OPEN: Mutex<Vec<Handle>> = Mutex::new(Vec::new());
        library()?;
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(handle) = open.iter().find(|handle| handle.context.ordinal == context.ordinal) {
            return Ok(*handle);
        }
        let mut raw = ptr::null_mut();
        // SAFETY: the library is loaded, and the pointer is valid.
        context.despite_capture(|| unsafe { call!(cublasLtCreate(&mut raw)) })?;
        open.push(Self { context, raw: raw as usize });
        Ok(open[open.len() - 1])
    }

    /// The kernel that the library's heuristic picks for M, N and K.
    pub fn choose(self, sizes: [usize; 3], out_type: Dtype) -> Result<Algorithm> {
        // The heuristic goes by the alignment of the scales' addresses, and reads nothing.
        let described = Descriptors::new(sizes, out_type, [256; 2])?;
        let ([a, b, d], handle, mut found) = (described.layouts, self.raw as sys::cublasLtHandle_t, 0);
        // SAFETY: the descriptors are live, there is room for the one result asked for, and zeros are a valid result.
        self.context.despite_capture(|| unsafe {
            let mut result: sys::cublasLtMatmulHeuristicResult_t = std::mem::zeroed();
            let (operation, preference) = (described.operation, described.preference);
            call!(cublasLtMatmulAlgoGetHeuristic(
                handle,
                operation,
                a,
                b,
                d,
                d,
                preference,
                1,
                &mut result,
                &mut found
            ))?;
            if found == 0 {
                Err(Error::Unsupported("cuBLASLt has no kernel for this call".into()))
            } else {
                Ok(Algorithm { raw: result.algo, sizes, out_type })
            }
        })
    }

    pub fn run(self, stream: Stream, matmul: &Matmul<'_>, algorithm: &Algorithm) -> Result<()> {
        let [m, n, k] = algorithm.sizes;
        let w_scale = matmul.w_scale.covering(4 * n.div_ceil(BLOCK) * (k / BLOCK).next_multiple_of(4));
        let scales = [w_scale, matmul.x_scale.covering(4 * m * (k / BLOCK))];
        let described = Descriptors::new(algorithm.sizes, algorithm.out_type, scales)?;
        let ([a, b, d], out) = (described.layouts, matmul.out.covering(2 * m * n) as *mut c_void);
        let _current = self.context.enter()?;
        // SAFETY: the descriptors are live and the algorithm is theirs. Each range lies within an operand, which
        // outlives the work as the contract of `Stream` demands.
        unsafe {
            call!(cublasLtMatmul(
                self.raw as sys::cublasLtHandle_t,
                described.operation,
                ptr::from_ref(&1f32).cast(),
                matmul.w.covering(n * k) as *const c_void,
                a,
                matmul.x.covering(m * k) as *const c_void,
                b,
                ptr::from_ref(&0f32).cast(),
                out,
                d,
                out,
                d,
                &algorithm.raw,
                matmul.workspace.covering(WORKSPACE_BYTES) as *mut c_void,
                WORKSPACE_BYTES,
                stream.handle() as sys::cudaStream_t,
            ))
        }
    }
}
