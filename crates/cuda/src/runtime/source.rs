//! A kernel's source with its macros, and the way from there to a cubin.

use std::any::type_name;
use std::env;
use std::sync::{LazyLock, Once};

use sha2::{Digest, Sha256};
use tilehone_core::{ActivationFormat, Dtype, Element, Error, Result, Scale, Score, WeightFormat};

use super::args::{Declaration, Field, declare_enum};
use super::cache::Cache;
use super::nvrtc::{self, Binary};
use super::wgmma_widths;
use crate::chip::Arch;

/// The version with which every kernel is known to compile cleanly.
const TESTED_NVRTC: &str = "13.0";

/// Each header's name and text, for a file one folder below `src`.
macro_rules! headers {
    ($($folder:literal / $name:literal),* $(,)?) => {
        [$(($name, include_str!(concat!("../", $folder, "/", $name)))),*]
    };
}
pub(crate) use headers;

static WGMMA_WIDTHS: LazyLock<String> = LazyLock::new(wgmma_widths::header);
/// The enums of `tilehone_core` that kernels see.
static ENUMS: LazyLock<String> = LazyLock::new(|| {
    [
        declare_enum("Dtype", "", &Dtype::ALL),
        declare_enum("Element", "CODE_", &Element::ALL),
        declare_enum("Scale", "SCALE_", &Scale::ALL),
        declare_enum("Activations", "AS_", &ActivationFormat::ALL),
        declare_enum("Score", "BY_", &Score::ALL),
        format!("constexpr int ELEMENT_COUNT = {}, SCALE_COUNT = {};\n", Element::ALL.len(), Scale::ALL.len()),
    ]
    .concat()
});
static HEADERS: LazyLock<Vec<(&str, &str)>> = LazyLock::new(|| {
    let mut headers = Vec::from(headers![
        "include" / "prelude.cuh",
        "include" / "numbers.cuh",
        "include" / "quantize.cuh",
        "include" / "pipeline.cuh",
        "include" / "wgmma.cuh",
        "include" / "mma.cuh",
        "gemm" / "operands.cuh",
        "gemm" / "split.cuh",
        "gemm" / "weights.cuh",
        "gemm" / "stream_store.cuh",
        "gemm" / "tile_layout.cuh",
        "gemm" / "tile_walk.cuh",
        "gemm" / "tile_load.cuh",
        "gemm" / "tile_store.cuh",
        "route" / "choose.cuh",
    ]);
    headers.extend_from_slice(crate::moe::HEADERS);
    headers.push(("wgmma_widths.cuh", WGMMA_WIDTHS.as_str()));
    headers
});
static HEADERS_HASH: LazyLock<Sha256> =
    LazyLock::new(|| HEADERS.iter().fold(Sha256::new(), |hash, header| hash.chain_update(header.1)));

/// One instance of a `.cu` file, whose entry point is written as `kernel`.
#[derive(Debug, Clone)]
pub struct Source {
    name: &'static str,
    text: &'static str,
    macros: Vec<(&'static str, usize)>,
    /// The text of `decoder.cuh`, for a kernel that reads packed experts.
    decoder: &'static str,
    pub(super) args_type: &'static str,
    declare_args: fn(&str, &mut Declaration),
}

/// Tells an instance from all others in the process.
pub type SourceId = (&'static str, Vec<(&'static str, usize)>);

impl Source {
    /// `A` is the twin of the kernel's `Args`. The kernel compiles only if every field has the same name, offset and size.
    pub fn new<A: Field>(name: &'static str, text: &'static str) -> Self {
        Self { name, text, macros: Vec::new(), decoder: "", args_type: type_name::<A>(), declare_args: A::declare }
    }

    /// Gives the kernel the decoder of `format`.
    #[must_use]
    pub fn decoding(self, format: WeightFormat, decoder: &'static str) -> Self {
        Self { decoder, ..self }.define("FORMAT", format as usize)
    }

    #[must_use]
    pub fn define(mut self, name: &'static str, value: impl Into<usize>) -> Self {
        self.macros.push((name, value.into()));
        self
    }

    pub fn id(&self) -> SourceId {
        (self.name, self.macros.clone())
    }

    /// The name that profilers show.
    pub fn entry_point(&self) -> String {
        format!("tilehone_{}", self.name)
    }

    fn options(&self, arch: Arch) -> Vec<String> {
        let mut options = ["-std=c++20", "-default-device", "--ptxas-options=-v"].map(String::from).to_vec();
        options.extend([format!("-arch={}", arch.name()), format!("-Dkernel={}", self.entry_point())]);
        options.extend(self.macros.iter().map(|(name, value)| format!("-D{name}={value}")));
        if env::var_os("TILEHONE_BOUNDED_WAITS").is_some_and(|value| value == "1") {
            options.push("-DBOUNDED_WAITS=1".into());
        }
        options
    }

    /// The text with the assertions on its arguments, and the headers that are this instance's own.
    fn texts(&self) -> [String; 3] {
        let mut args = Declaration::default();
        (self.declare_args)("", &mut args);
        [format!("{}{}", self.text, args.assertions()), format!("{}{}", *ENUMS, args.enums), self.decoder.into()]
    }

    fn key(&self, options: &[String]) -> String {
        let hash = HEADERS_HASH.clone().chain_update(self.texts().concat()).chain_update(options.join(" ")).finalize();
        hash[..16].iter().fold(format!("{}-", self.name), |key, byte| format!("{key}{byte:02x}"))
    }

    /// The cubin from the cache, or else from NVRTC. A cache that cannot be written gets one warning.
    pub fn binary(&self, arch: Arch, cache: Option<&Cache>) -> Result<Binary> {
        static WARNING: Once = Once::new();
        let (binary, stored) = self.obtain(arch, cache)?;
        if let Some(Err(error)) = stored {
            WARNING.call_once(|| tracing::warn!("{error}; kernels will be compiled again at the next start"));
        }
        Ok(binary)
    }

    /// Makes sure that the cache holds the cubin. Returns whether it had to be compiled.
    pub fn warm(&self, arch: Arch, cache: Option<&Cache>) -> Result<bool> {
        Ok(self.obtain(arch, cache)?.1.transpose()?.is_some())
    }

    /// The cubin and, if it is new, the outcome of storing it.
    fn obtain(&self, arch: Arch, cache: Option<&Cache>) -> Result<(Binary, Option<Result<()>>)> {
        let (options, compiler) = (self.options(arch), nvrtc::get());
        let (key, build) = (self.key(&options), compiler.as_ref().ok().map(|nvrtc| nvrtc.build.as_str()));
        let cached = || cache.and_then(|cache| cache.read(&key, build));
        if let Some(binary) = cached() {
            return Ok((binary, None));
        }
        let compiler = compiler
            .map_err(|error| Error::Unavailable(format!("{} is not in the kernel cache, and {error}", self.name)))?;
        let _claim = cache.and_then(|cache| cache.claim(&key));
        if let Some(binary) = cached() {
            return Ok((binary, None));
        }
        let [text, enums, decoder] = self.texts();
        let headers = [&HEADERS[..], &[("enums.cuh", &enums), ("decoder.cuh", &decoder)]].concat();
        let binary = compiler.compile(self.name, &text, &headers, &options)?;
        if let Some(complaint) = binary.complaints().first().filter(|_| compiler.version != TESTED_NVRTC) {
            let (name, version) = (self.name, &compiler.version);
            tracing::warn!(
                "{name} may be slow with NVRTC {version}; retune, or use {TESTED_NVRTC}: {}",
                complaint.trim()
            );
        }
        let stored = match cache {
            None => Err(Error::Input("there is no kernel cache: set TILEHONE_CACHE to a folder".into())),
            Some(cache) => cache.write(&key, &compiler.build, &binary).map_err(|error| {
                Error::Input(format!("cannot write the kernel cache {}: {error}", cache.folder.display()))
            }),
        };
        Ok((binary, Some(stored)))
    }
}
