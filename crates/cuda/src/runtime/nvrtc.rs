//! NVRTC, loaded by path: `cudarc` would take whichever version the system's loader names first.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs, ptr};

use libloading::os::unix::Library;
use tilehone_core::{Error, Result};

use super::locate;

const HOW_TO_GET: &str = "install it with `pip install nvidia-cuda-nvrtc==13.0.88`, or set CUDA_HOME to a CUDA 13 \
                          toolkit or TILEHONE_NVRTC to libnvrtc.so.13";
const HOW_TO_GET_12: &str = "this driver is for CUDA 12, and cannot run what NVRTC 13 makes: install driver 580 or later, \
                             or NVRTC 12 with `pip install nvidia-cuda-nvrtc-cu12`";
/// Older compilers lack some of the PTX that the kernels use, or schedule `wgmma` badly.
const OLDEST: (c_int, c_int) = (12, 8);

type Program = *mut c_void;
type Texts = *const *const c_char;
type Size = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type Fetch = unsafe extern "C" fn(Program, *mut u8) -> c_int;

/// A compiled kernel, with what the compiler said of it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Binary {
    pub cubin: Vec<u8>,
    pub log: String,
}

impl Binary {
    /// The lines that report a spill, or a `wgmma` loop that was serialised. The compiler calls them mere information.
    pub fn complaints(&self) -> Vec<&str> {
        let spills =
            |line: &str| line.contains("spill") && !line.contains(" 0 bytes spill stores, 0 bytes spill loads");
        self.log.lines().filter(|line| line.contains("C75") || spills(line)).collect()
    }
}

pub struct Nvrtc {
    library: &'static Library,
    pub path: PathBuf,
    pub version: String,
    /// Tells builds apart in the cache. NVRTC reports no patch level, so the library's size stands in for it.
    pub build: String,
}

/// The compiler, looked for once.
pub fn get() -> Result<&'static Nvrtc> {
    static NVRTC: OnceLock<Result<Nvrtc>> = OnceLock::new();
    NVRTC.get_or_init(find).as_ref().map_err(Clone::clone)
}

fn find() -> Result<Nvrtc> {
    let (paths, missing) = match env::var_os("TILEHONE_NVRTC").filter(|value| !value.is_empty()).map(PathBuf::from) {
        None => (locate::candidates("nvrtc", "cuda_nvrtc"), "NVRTC 12.8 or later was not found".into()),
        Some(path) if path.as_os_str() == "none" => (Vec::new(), "NVRTC is turned off by TILEHONE_NVRTC=none".into()),
        Some(path) => {
            let missing = format!("TILEHONE_NVRTC={} does not lead to NVRTC 12.8 or later", path.display());
            (if path.is_dir() { locate::starting_with(&path, "libnvrtc.so") } else { vec![path] }, missing)
        }
    };
    let advice = if locate::driver_major() == Some(12) { HOW_TO_GET_12 } else { HOW_TO_GET };
    paths.iter().find_map(|path| Nvrtc::load(path)).ok_or_else(|| Error::Unavailable(format!("{missing}; {advice}")))
}

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::Compile("a kernel's source holds a NUL".into()))
}

fn pointers(texts: &[CString]) -> Vec<*const c_char> {
    texts.iter().map(|text| text.as_ptr()).collect()
}

impl Nvrtc {
    fn load(path: &Path) -> Option<Self> {
        // NVRTC opens its built-ins by bare name, which fails in a pip install unless they are loaded already.
        for builtins in path.parent().map(|at| locate::starting_with(at, "libnvrtc-builtins.so.")).unwrap_or_default() {
            locate::open(&builtins);
        }
        let library = locate::open(path)?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: this is the signature in nvrtc.h, and both pointers are valid.
        unsafe {
            library.get::<unsafe extern "C" fn(&mut c_int, &mut c_int) -> c_int>("nvrtcVersion").ok()?(
                &mut major, &mut minor,
            )
        };
        let version = format!("{major}.{minor}");
        let build = format!("{version}-{}", fs::metadata(path).map_or(0, |file| file.len()));
        ((major, minor) >= OLDEST).then(|| Self { library, path: path.into(), version, build })
    }

    /// # Safety
    /// `F` must be the signature of `name`.
    unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let symbol = unsafe { self.library.get::<F>(name) };
        symbol
            .map(|function| *function)
            .map_err(|_| Error::Unavailable(format!("{} lacks {name}", self.path.display())))
    }

    /// # Safety
    /// `program` must be live, and `what` one of its outputs.
    unsafe fn fetch(&self, program: Program, what: &str) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: each output has this pair of functions, and the buffer has the size that the first gives.
        unsafe {
            self.function::<Size>(&format!("nvrtcGet{what}Size"))?(program, &mut size);
            let mut bytes = vec![0; size];
            if size > 0 {
                self.function::<Fetch>(&format!("nvrtcGet{what}"))?(program, bytes.as_mut_ptr());
            }
            Ok(bytes)
        }
    }

    /// Compiles `text`, which may include any of `headers` by name.
    pub fn compile(&self, name: &str, text: &str, headers: &[(&str, &str)], options: &[String]) -> Result<Binary> {
        type Create = unsafe extern "C" fn(&mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int;
        type Compile = unsafe extern "C" fn(Program, c_int, Texts) -> c_int;
        type Destroy = unsafe extern "C" fn(&mut Program) -> c_int;

        let (file, text) = (c_string(name)?, c_string(text)?);
        let names = headers.iter().map(|header| c_string(header.0)).collect::<Result<Vec<_>>>()?;
        let bodies = headers.iter().map(|header| c_string(header.1)).collect::<Result<Vec<_>>>()?;
        let flags = options.iter().map(|option| c_string(option)).collect::<Result<Vec<_>>>()?;
        let mut program = ptr::null_mut();
        // SAFETY: these are the signatures in nvrtc.h. Every string outlives the calls, each count is its array's
        // length, and the program is used only between its creation and its destruction.
        let (status, log, cubin) = unsafe {
            let (count, bodies, names) = (headers.len() as c_int, pointers(&bodies), pointers(&names));
            let create = self.function::<Create>("nvrtcCreateProgram")?;
            if create(&mut program, text.as_ptr(), file.as_ptr(), count, bodies.as_ptr(), names.as_ptr()) != 0 {
                return Err(Error::Compile(format!("NVRTC could not start on {name}")));
            }
            let compile = self.function::<Compile>("nvrtcCompileProgram")?;
            let status = compile(program, flags.len() as c_int, pointers(&flags).as_ptr());
            let outputs = (status, self.fetch(program, "ProgramLog"), self.fetch(program, "CUBIN"));
            self.function::<Destroy>("nvrtcDestroyProgram")?(&mut program);
            outputs
        };
        let log = String::from_utf8_lossy(&log?).trim_end_matches('\0').to_owned();
        if status != 0 {
            return Err(Error::Compile(format!(
                "NVRTC {} failed on {name} {}:\n{log}",
                self.version,
                options.join(" ")
            )));
        }
        Ok(Binary { cubin: cubin?, log })
    }
}
