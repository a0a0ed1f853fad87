//! Kernel names, and what a back end knows about them without a device.

use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use crate::{Error, Problem, Result, Role, Spec, Target};

/// A library of kernels. Each of its kernels' names starts with its own name and `_`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Libtype {
    /// TMA and `wgmma` kernels for Hopper.
    Wgmma,
    /// `mma.sync` kernels for sm_80 and later.
    Mma,
    /// NVIDIA's cuBLASLt, on Hopper.
    Cublaslt,
    /// x86 kernels that need AVX2, FMA and F16C.
    Avx2,
    /// CPU kernels in plain Rust.
    Portable,
}

impl Libtype {
    /// Every libtype.
    pub const ALL: [Self; 5] = [Self::Wgmma, Self::Mma, Self::Cublaslt, Self::Avx2, Self::Portable];

    /// The spelling in tables.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Wgmma => "wgmma",
            Self::Mma => "mma",
            Self::Cublaslt => "cublaslt",
            Self::Avx2 => "avx2",
            Self::Portable => "portable",
        }
    }

    /// Whether its kernels run on the CPU.
    pub const fn runs_on_cpu(self) -> bool {
        matches!(self, Self::Avx2 | Self::Portable)
    }

    /// The libtype that a kernel's name starts with.
    pub fn of_kernel(name: &str) -> Option<Self> {
        name.split_once('_')?.0.parse().ok()
    }

    /// The libtypes that `TILEHONE_DISABLE` lists, separated by commas, colons or spaces.
    pub fn disabled() -> Result<Vec<Self>> {
        let list = std::env::var("TILEHONE_DISABLE").unwrap_or_default();
        let names = list.split([',', ':', ' ']).filter(|name| !name.is_empty());
        names.map(|name| name.parse().map_err(|error| Error::Input(format!("TILEHONE_DISABLE: {error}")))).collect()
    }
}

impl FromStr for Libtype {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|libtype| libtype.name().eq_ignore_ascii_case(text)).ok_or_else(|| {
            Error::Input(format!("`{text}` is not a libtype; those are {}", Self::ALL.map(Self::name).join(", ")))
        })
    }
}

impl fmt::Display for Libtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// What a table row chooses: a GEMM's kernel, or a MoE's two.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Kernel {
    /// The library of both names.
    pub libtype: Libtype,
    /// `kernelName`, or `kernelName1`.
    pub name: String,
    /// `kernelName2`.
    pub name2: Option<String>,
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.name2 {
            Some(second) => write!(f, "{}+{second}", self.name),
            None => f.write_str(&self.name),
        }
    }
}

impl FromStr for Kernel {
    type Err = Error;

    /// Reads what `Display` writes. Whether the kernel exists is for [`Catalog::fits`] to say.
    fn from_str(text: &str) -> Result<Self> {
        let (name, name2) = text.split_once('+').map_or((text, None), |(first, second)| (first, Some(second.into())));
        let libtype = Libtype::of_kernel(name).ok_or_else(|| {
            Error::Input(format!("`{text}` is not one of our kernels; `tilehone kernels` lists them"))
        })?;
        Ok(Self { libtype, name: name.into(), name2 })
    }
}

/// The `kernelId` of the kernel with this name. It is informative: dispatch reads only the name.
///
/// The kernels of release 0.1 keep the small numbers that stored tables hold. Any other's id is the FNV-1a hash of its
/// name, brought to nine digits, so kernels can be added and removed in any order.
pub fn kernel_id(name: &str) -> u32 {
    static RELEASED: LazyLock<HashMap<&str, u32>> = LazyLock::new(|| {
        let rows = include_str!("released_kernel_ids.csv").lines().filter_map(|row| row.split_once(','));
        rows.filter_map(|(id, name)| Some((name, id.parse().ok()?))).collect()
    });
    let hash = name.bytes().fold(0x811C_9DC5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    RELEASED.get(name).copied().unwrap_or(100_000_000 + hash % 900_000_000)
}

/// One name in the registry.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    /// The kernel's library.
    pub libtype: Libtype,
    /// The name, which spells the whole configuration.
    pub name: String,
    /// What the kernel computes.
    pub role: Role,
    /// Tokens per tile. A MoE's two stages agree on it, and it is their row's `block_m`.
    pub block_m: usize,
    /// The parts that K is cut into; 1 for none.
    pub split_k: usize,
}

/// A kernel worth timing, with the cost model's estimate.
#[derive(Debug, Clone, PartialEq)]
pub struct Candidate {
    /// The kernel.
    pub kernel: Kernel,
    /// Estimated microseconds per call.
    pub predicted_us: f64,
}

/// A back end's registry and cost model. None of it needs a device.
pub trait Catalog: Send + Sync {
    /// The libtypes that can run on `target`; none if it is another back end's.
    fn libtypes(&self, target: &Target) -> Vec<Libtype>;

    /// Every valid name, in the order of their ids.
    fn entries(&self) -> &[Entry];

    /// What `name` spells, if it is valid.
    fn entry(&self, name: &str) -> Option<Entry>;

    /// Says why `kernel` cannot serve `problem`'s shape. A kernel that serves a shape serves it at every token count.
    fn fits(&self, target: &Target, problem: &Problem, kernel: &Kernel) -> Result<()>;

    /// Whether `kernel` runs this call about as fast as the one that the tuner timed. It does not if it must first
    /// copy operands into its own layouts, and dispatch then prefers another tuned row.
    fn suits(&self, _call: &Spec, _kernel: &Kernel) -> bool {
        true
    }

    /// Why this call takes a slower main loop than any that rows are tuned on, if it does.
    fn slow_path(&self, _call: &Spec) -> Option<&'static str> {
        None
    }

    /// The kernels that the cost model leaves for the tuner, best first, with some of each libtype that fits.
    /// The first one that is available, and that plans, is the default.
    fn candidates(&self, target: &Target, problem: &Problem) -> Vec<Candidate>;

    /// Fills the kernel cache with all that any call of `kernel` on `problem`'s shape can need.
    /// Returns how many kernels were not there yet.
    fn warm(&self, target: &Target, problem: &Problem, kernel: &Kernel) -> Result<usize>;
}
