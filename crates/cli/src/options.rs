//! Flags that several commands share.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use clap::Args;
use tilehone_core::{Error, Result, Target};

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
}

/// `--tables`.
#[derive(Debug, Clone, Args)]
pub struct TablesOption {
    /// A table or folder of tables, whose rows win over the built-in ones and TILEHONE_TABLES; may be repeated
    #[arg(long, value_name = "PATH", value_delimiter = ':')]
    pub tables: Vec<PathBuf>,
}
