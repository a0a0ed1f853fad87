//! cuBLASLt's matmul.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::{Mutex, OnceLock, PoisonError};

use cudarc::cublaslt::sys::{
    self, cublasLtMatmulDescAttributes_t as Attribute, cublasStatus_t as Status, cudaDataType,
};
use libloading::os::unix::Library;
use tilehone_core::{BLOCK, Dtype, Error, Result, Stream, WeightFormat};

use super::{Context, Pointer, locate};

/// The first version with 128x128 scales, and with one for each row.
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

/// `out[m][g][n] = bias[g][n] + x[m][g][k] * w[g][n][k]^T`, for each `g` of a batch.
///
/// FP8 needs one matrix, with `n` a multiple of 16 and `k` of 128; block scales also need `m` to be a multiple of 4.
#[derive(Debug, Clone, Copy)]
pub struct Product {
    /// M, N and K.
    pub sizes: [usize; 3],
    pub batch: usize,
    pub weights: WeightFormat,
    /// The type of 16-bit operands.
    pub half: Dtype,
    pub out: Dtype,
    /// Whether there is a bias, of the result's type.
    pub has_bias: bool,
    /// Elements between tokens, at least `k`, and between the matrices' parts of one.
    pub x_strides: [usize; 2],
}

impl Product {
    /// Scratch for the library. Its 16-bit kernels for Hopper ask for more.
    pub const fn workspace_bytes(weights: WeightFormat) -> usize {
        if matches!(weights, WeightFormat::Unquantized) { 32 << 20 } else { 4 << 20 }
    }

    /// Bytes of the weights' scales, and of the tokens'.
    const fn scale_bytes(&self) -> [usize; 2] {
        let [m, n, k] = self.sizes;
        match self.weights {
            WeightFormat::Fp8 => [4 * n.div_ceil(BLOCK) * (k / BLOCK).next_multiple_of(4), 4 * m * (k / BLOCK)],
            WeightFormat::Fp8Channel => [4 * n, 4 * m],
            _ => [0, 0],
        }
    }

    /// The weights, the tokens and the result. The library's matrices are column-major, so its A is the weights.
    const fn matrices(&self) -> [Matrix; 3] {
        let ([m, n, k], is_fp8) = (self.sizes, !matches!(self.weights, WeightFormat::Unquantized));
        let (element, bytes) = if is_fp8 { (cudaDataType::CUDA_R_8F_E4M3, 1) } else { (data_type(self.half), 2) };
        let out_strides = [self.batch * n, n];
        [
            Matrix { element, bytes, sizes: [k, n, self.batch], strides: [k, n * k] },
            Matrix { element, bytes, sizes: [k, m, self.batch], strides: self.x_strides },
            Matrix {
                element: data_type(self.out),
                bytes: self.out.bytes(),
                sizes: [n, m, self.batch],
                strides: out_strides,
            },
        ]
    }
}

const fn data_type(dtype: Dtype) -> cudaDataType {
    match dtype {
        Dtype::Bf16 => cudaDataType::CUDA_R_16BF,
        Dtype::F16 => cudaDataType::CUDA_R_16F,
        Dtype::F32 => cudaDataType::CUDA_R_32F,
    }
}

/// One operand of a [`Product`].
struct Matrix {
    element: cudaDataType,
    /// Of an element.
    bytes: usize,
    /// Rows, columns and the batch.
    sizes: [usize; 3],
    /// Elements between columns, and between the batch's matrices.
    strides: [usize; 2],
}

impl Matrix {
    /// Bytes from the first element to the end of the last.
    const fn span(&self) -> usize {
        let [rows, columns, batch] = self.sizes;
        self.bytes * (rows + (columns - 1) * self.strides[0] + (batch - 1) * self.strides[1])
    }

    /// The alignment that every column has.
    const fn alignment(&self) -> u32 {
        1 << (((self.strides[0] | self.strides[1]) * self.bytes) | 16).trailing_zeros()
    }
}

/// The operands of a [`Product`], at multiples of 16. Those that it lacks are null.
#[derive(Debug, Clone, Copy)]
pub struct Matmul<'a> {
    pub x: Pointer<'a>,
    /// `[k / 128][m]`, or `[m]`.
    pub x_scale: Pointer<'a>,
    pub w: Pointer<'a>,
    /// `[ceil(n / 128)][k / 128 rounded up to 4]`, or `[n]`. Without the padding the answers are silently wrong.
    pub w_scale: Pointer<'a>,
    pub bias: Pointer<'a>,
    pub out: Pointer<'a>,
    /// [`Product::workspace_bytes`], aligned to 256.
    pub workspace: Pointer<'a>,
}

/// A matmul as the library describes it.
struct Descriptors {
    operation: sys::cublasLtMatmulDesc_t,
    layouts: [sys::cublasLtMatrixLayout_t; 3],
    preference: sys::cublasLtMatmulPreference_t,
}

impl Descriptors {
    /// Takes the addresses of the scales and the bias.
    fn new(product: &Product, [w_scale, x_scale, bias]: [u64; 3]) -> Result<Self> {
        use sys::cublasLtMatmulMatrixScale_t as Scale;
        let mut made = Self { operation: ptr::null_mut(), layouts: [ptr::null_mut(); 3], preference: ptr::null_mut() };
        let compute = sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
        // SAFETY: a `Handle` exists, so the library is loaded, and the pointer is valid.
        unsafe { call!(cublasLtMatmulDescCreate(&mut made.operation, compute, cudaDataType::CUDA_R_32F)) }?;
        made.set(Attribute::CUBLASLT_MATMUL_DESC_TRANSA, 1u32)?;
        let modes = match product.weights {
            WeightFormat::Fp8 => Some([
                Scale::CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F,
                Scale::CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F,
            ]),
            WeightFormat::Fp8Channel => Some([Scale::CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F; 2]),
            _ => None,
        };
        if let Some([of_weights, of_tokens]) = modes {
            made.set(Attribute::CUBLASLT_MATMUL_DESC_A_SCALE_MODE, of_weights as u32)?;
            made.set(Attribute::CUBLASLT_MATMUL_DESC_B_SCALE_MODE, of_tokens as u32)?;
            made.set(Attribute::CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, w_scale)?;
            made.set(Attribute::CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, x_scale)?;
        }
        if product.has_bias {
            made.set(Attribute::CUBLASLT_MATMUL_DESC_EPILOGUE, sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS as u32)?;
            made.set(Attribute::CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, data_type(product.out) as u32)?;
            made.set(Attribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias)?;
            if product.batch > 1 {
                made.set(Attribute::CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, product.sizes[1] as u64)?;
            }
        }
        for (layout, matrix) in made.layouts.iter_mut().zip(product.matrices()) {
            describe(layout, &matrix)?;
        }
        Ok(made)
    }

    fn set<T>(&self, attribute: Attribute, value: T) -> Result<()> {
        // SAFETY: the descriptor is live, and the pointer is valid for the size given with it.
        unsafe {
            call!(cublasLtMatmulDescSetAttribute(
                self.operation,
                attribute,
                ptr::from_ref(&value).cast(),
                size_of::<T>()
            ))
        }
    }

    /// Adds what the heuristic needs to know.
    fn prefer(&mut self, product: &Product) -> Result<()> {
        use sys::cublasLtMatmulPreferenceAttributes_t as Preference;
        let [a, b, d] = product.matrices().map(|matrix| matrix.alignment().to_ne_bytes());
        // Parts of K that were rounded to the result's type before they are added would break the limit of accuracy.
        // The kernels for block scales keep it unasked.
        let reductions = match product.weights {
            WeightFormat::Fp8 => sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_MASK as u32,
            _ => sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32,
        };
        let workspace_bytes = Product::workspace_bytes(product.weights) as u64;
        let preferences = [
            (Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace_bytes.to_ne_bytes()[..]),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, &a),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, &b),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, &d),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, &d),
            (Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &reductions.to_ne_bytes()),
        ];
        // SAFETY: the library is loaded, and every pointer is valid for the size given with it.
        unsafe {
            call!(cublasLtMatmulPreferenceCreate(&mut self.preference))?;
            preferences.into_iter().try_for_each(|(attribute, value)| {
                call!(cublasLtMatmulPreferenceSetAttribute(
                    self.preference,
                    attribute,
                    value.as_ptr().cast(),
                    value.len()
                ))
            })
        }
    }
}

/// Makes the library's description of `matrix` in `layout`.
fn describe(layout: &mut sys::cublasLtMatrixLayout_t, matrix: &Matrix) -> Result<()> {
    use sys::cublasLtMatrixLayoutAttribute_t as Layout;
    let Matrix { element, sizes: [rows, columns, batch], strides, .. } = *matrix;
    let settings = [
        (Layout::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &(batch as u32).to_ne_bytes()[..]),
        (Layout::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &(strides[1] as u64).to_ne_bytes()),
    ];
    // SAFETY: the library is loaded, and every pointer is valid for the size given with it.
    unsafe {
        call!(cublasLtMatrixLayoutCreate(&raw mut *layout, element, rows as u64, columns as u64, strides[0] as i64))?;
        settings.into_iter().filter(|_| batch > 1).try_for_each(|(attribute, value)| {
            call!(cublasLtMatrixLayoutSetAttribute(*layout, attribute, value.as_ptr().cast(), value.len()))
        })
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
    product: Product,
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

    /// The kernel that the library's heuristic picks.
    pub fn choose(self, product: Product) -> Result<Algorithm> {
        // The heuristic goes by the alignment of these addresses, and reads nothing.
        let mut described = Descriptors::new(&product, [256, 256, 16])?;
        described.prefer(&product)?;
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
                Ok(Algorithm { raw: result.algo, product })
            }
        })
    }

    pub fn run(self, stream: Stream, matmul: &Matmul<'_>, algorithm: &Algorithm) -> Result<()> {
        let (product, workspace_bytes) = (&algorithm.product, Product::workspace_bytes(algorithm.product.weights));
        let ([w_bytes, x_bytes, out_bytes], [of_weights, of_tokens]) =
            (product.matrices().map(|matrix| matrix.span()), product.scale_bytes());
        let bias = matmul.bias.covering(if product.has_bias {
            product.batch * product.sizes[1] * product.out.bytes()
        } else {
            0
        });
        let described =
            Descriptors::new(product, [matmul.w_scale.covering(of_weights), matmul.x_scale.covering(of_tokens), bias])?;
        let ([a, b, d], out) = (described.layouts, matmul.out.covering(out_bytes) as *mut c_void);
        let _current = self.context.enter()?;
        // SAFETY: the descriptors are live and the algorithm is theirs. Each range lies within an operand, which
        // outlives the work as the contract of `Stream` demands.
        unsafe {
            call!(cublasLtMatmul(
                self.raw as sys::cublasLtHandle_t,
                described.operation,
                ptr::from_ref(&1f32).cast(),
                matmul.w.covering(w_bytes) as *const c_void,
                a,
                matmul.x.covering(x_bytes) as *const c_void,
                b,
                ptr::from_ref(&0f32).cast(),
                out,
                d,
                out,
                d,
                &algorithm.raw,
                matmul.workspace.covering(workspace_bytes) as *mut c_void,
                workspace_bytes,
                stream.handle() as sys::cudaStream_t,
            ))
        }
    }
}
