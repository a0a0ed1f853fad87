//! Flags that several commands share.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use tilehone_core::{Catalog, Error, Kernel, Libtype, Place, Problem, Result, Target, WeightFormat};
use tilehone_tables::{amd, is_amd};

use crate::output;

/// A device, as `--device` names it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DeviceName {
    /// The CPU.
    Cpu,
    /// The NVIDIA GPU with this ordinal.
    Cuda(usize),
}

impl FromStr for DeviceName {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            other => {
                let ordinal = other.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok());
                ordinal.map(Self::Cuda).ok_or("a device is `cpu`, `cuda` or `cuda:N`")
            }
        }
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// `--device`.
#[derive(Debug, Clone, Args)]
pub struct DeviceOption {
    /// `cpu`, `cuda` or `cuda:N` [default: the GPU if there is one]
    #[arg(long)]
    pub device: Option<DeviceName>,
}

/// `--gfx` and `--cu-num`.
#[derive(Debug, Clone, Args)]
pub struct TargetOptions {
    /// The target, as tables name it: sm90_h100, x86_avx2, gfx950... [default: this machine's device]
    #[arg(long, value_name = "NAME")]
    pub gfx: Option<String>,
    /// The target's SMs or compute units, or threads on a CPU
    #[arg(long, alias = "cu_num", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub cu_num: Option<u32>,
}

impl TargetOptions {
    /// The target that the flags name, if they name one.
    pub fn named(&self) -> Result<Option<Target>> {
        match (&self.gfx, self.cu_num) {
            (Some(gfx), Some(cu_num)) => Ok(Some(Target { gfx: gfx.to_ascii_lowercase(), cu_num: cu_num as usize })),
            (None, None) => Ok(None),
            _ => Err(Error::Input("a target needs both --gfx and --cu-num, as in --gfx gfx950 --cu-num 256".into())),
        }
    }

    /// The target that the flags name, or else the device's, which is then said. An AMD target has no kernels of ours.
    pub fn resolve(&self, device: &DeviceOption) -> Result<(Target, Option<Kernels>)> {
        let place = match (self.named()?, device.device) {
            (Some(_), Some(_)) => return Err(Error::Input("give either --device, or --gfx and --cu-num".into())),
            (Some(target), None) => return Kernels::for_target(&target).map(|kernels| (target, kernels)),
            (None, Some(DeviceName::Cpu)) => Place::Host,
            (None, Some(DeviceName::Cuda(ordinal))) => Place::Cuda(ordinal),
            (None, None) => tilehone::default_place(),
        };
        let backend = tilehone::open_backend(place)?;
        let target = backend.info().target.clone();
        let libtypes = Libtype::ALL.into_iter().filter(|&libtype| backend.available(libtype).is_ok()).collect();
        output::note(format_args!("device: {place} ({target})"));
        Ok((target, Some(Kernels { catalog: backend.catalog(), libtypes })))
    }
}

/// The kernels that one of our targets can run.
pub struct Kernels {
    pub catalog: &'static dyn Catalog,
    pub libtypes: Vec<Libtype>,
}

impl Kernels {
    /// Those of a target that need not be here, less what `TILEHONE_DISABLE` lists. An AMD target has none.
    pub fn for_target(target: &Target) -> Result<Option<Self>> {
        if is_amd(target) {
            return Ok(None);
        }
        let catalog = tilehone::catalog_for(target).ok_or_else(|| {
            let (gfx, known) = (target.gfx.escape_debug(), "names look like sm90_h100, x86_avx2 and gfx950");
            Error::Input(format!("tilehone has no kernels for --gfx {gfx}; {known}"))
        })?;
        let disabled = Libtype::disabled()?;
        let libtypes = catalog.libtypes(target).into_iter().filter(|libtype| !disabled.contains(libtype)).collect();
        Ok(Some(Self { catalog, libtypes }))
    }

    /// Whether dispatch would accept `kernel` for `problem`.
    pub fn serves(&self, target: &Target, problem: &Problem, kernel: &Kernel) -> bool {
        self.libtypes.contains(&kernel.libtype) && self.catalog.fits(target, problem, kernel).is_ok()
    }
}

/// The tables for AMD targets, with a warning if there are none: none are built in.
pub fn amd_tables(paths: &[PathBuf]) -> Result<amd::Tables> {
    let tables = amd::Tables::load(paths)?;
    if tables.files().is_empty() {
        tracing::warn!("no tables were read; give AITER's `configs` folder with --tables");
    }
    Ok(tables)
}

/// `--tables`.
#[derive(Debug, Clone, Args)]
pub struct TablesOption {
    /// A table or folder of tables, whose rows win over the built-in ones and TILEHONE_TABLES; may be repeated
    #[arg(long, value_name = "PATH", value_delimiter = ':')]
    pub tables: Vec<PathBuf>,
}

#[derive(Args)]
pub struct WeightsOption {
    /// Take every shape's weights to be in this format, whatever the lists say
    #[arg(long, value_name = "FORMAT", value_parser = weight_format(), ignore_case = true)]
    pub weights: Option<WeightFormat>,
}

/// Reads the name of a weight format.
pub fn weight_format() -> impl TypedValueParser<Value = WeightFormat> {
    PossibleValuesParser::new(WeightFormat::ALL.map(WeightFormat::name)).try_map(|name| name.to_lowercase().parse())
}
