//! cuBLASLt's block-scale FP8 matmul.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::{Mutex, OnceLock, PoisonError};

use cudarc::cublaslt::sys::{
    self, cublasLtMatmulDescAttributes_t as Attribute, cublasStatus_t as Status, cudaDataType,
};
use tilehone_core::{Dtype, Error, Result, Stream};

use super::{Context, locate};

/// Scratch for the library.
pub const WORKSPACE_BYTES: usize = 4 << 20;
/// The first version with 128x128 scales.
const OLDEST: usize = 120_900;

/// The library's path and version, looked for once.
pub fn library() -> Result<(&'static Path, usize)> {
    static LIBRARY: OnceLock<Option<(PathBuf, usize)>> = OnceLock::new();
    let found = LIBRARY.get_or_init(|| {
        let path = locate::candidates("cublasLt", "cublas").into_iter().find(|path| locate::open(path).is_some())?;
        // SAFETY: the library is looked for, by the names that `cudarc` tries, before its first call.
        let version = unsafe { sys::is_culib_present().then(|| sys::cublasLtGetVersion()) }?;
        (version >= OLDEST).then_some((path, version))
    });
    let missing = "cuBLASLt 12.9 or later was not found; it is optional, and comes with `pip install nvidia-cublas`";
    found.as_ref().map(|(path, version)| (path.as_path(), *version)).ok_or_else(|| Error::Unavailable(missing.into()))
}

macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        match sys::$function($($argument),*) {
            Status::CUBLAS_STATUS_SUCCESS => Ok(()),
            Status::CUBLAS_STATUS_NOT_SUPPORTED => Err(Error::Unsupported("cuBLASLt has no kernel for this call".into())),
            status => Err(Error::Device(format!("{} failed with {status:?}", stringify!($function)))),
        }
    };
}

/// `out[m][n] = x[m][k] * w[n][k]^T`, with `m` a multiple of 4, `n` of 16 and `k` of 128. Addresses are multiples of 16.
#[derive(Debug, Clone, Copy)]
pub struct Matmul {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub out_type: Dtype,
    pub x: u64,
    /// `[k / 128][m]`.
    pub x_scale: u64,
    pub w: u64,
    /// `[ceil(n / 128)][k / 128 rounded up to 4]`. Without the padding the answers are silently wrong.
    pub w_scale: u64,
    pub out: u64,
    /// [`WORKSPACE_BYTES`], aligned to 256.
    pub workspace: u64,
}

/// A matmul as the library describes it. Its matrices are column-major, so A is the weights.
struct Descriptors {
    operation: sys::cublasLtMatmulDesc_t,
    layouts: [sys::cublasLtMatrixLayout_t; 3],
    preference: sys::cublasLtMatmulPreference_t,
}

impl Descriptors {
    fn new(matmul: &Matmul) -> Result<Self> {
        use sys::cublasLtMatmulMatrixScale_t as Scale;
        use sys::cublasLtMatmulPreferenceAttributes_t as Preference;
        let mut made = Self { operation: ptr::null_mut(), layouts: [ptr::null_mut(); 3], preference: ptr::null_mut() };
        let out_type = if matmul.out_type == Dtype::F16 { cudaDataType::CUDA_R_16F } else { cudaDataType::CUDA_R_16BF };
        let (codes, Matmul { m, n, k, .. }) = (cudaDataType::CUDA_R_8F_E4M3, *matmul);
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
            (Attribute::CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, &matmul.w_scale.to_ne_bytes()),
            (Attribute::CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, &matmul.x_scale.to_ne_bytes()),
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
            sys::cublasLtMatmulDescDestroy(self.operation);
            sys::cublasLtMatmulPreferenceDestroy(self.preference);
            for layout in self.layouts {
                sys::cublasLtMatrixLayoutDestroy(layout);
            }
        }
    }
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

    /// The kernel that the library's heuristic picks. It goes by the addresses' alignment, and reads nothing.
    pub fn choose(self, matmul: &Matmul) -> Result<sys::cublasLtMatmulAlgo_t> {
        let described = Descriptors::new(matmul)?;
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
                Ok(result.algo)
            }
        })
    }

    /// # Safety
    /// `algorithm` must be the choice for these sizes. The addresses must cover them, and outlive the work on `stream`.
    pub unsafe fn run(self, stream: Stream, matmul: &Matmul, algorithm: &sys::cublasLtMatmulAlgo_t) -> Result<()> {
        let described = Descriptors::new(matmul)?;
        let ([a, b, d], out) = (described.layouts, matmul.out as *mut c_void);
        let _current = self.context.enter()?;
        // SAFETY: the descriptors are live, and the caller vouches for the rest.
        unsafe {
            call!(cublasLtMatmul(
                self.raw as sys::cublasLtHandle_t,
                described.operation,
                ptr::from_ref(&1f32).cast(),
                matmul.w as *const c_void,
                a,
                matmul.x as *const c_void,
                b,
                ptr::from_ref(&0f32).cast(),
                out,
                d,
                out,
                d,
                algorithm,
                matmul.workspace as *mut c_void,
                WORKSPACE_BYTES,
                stream.handle() as sys::cudaStream_t,
            ))
        }
    }
}
