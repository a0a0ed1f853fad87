//! `tilehone kernels`.

use clap::Args;
use serde_json::Value;
use tilehone_core::{Libtype, Result, Target, kernel_id};

use super::backend;
use crate::Answer;
use crate::options::{DeviceName, TargetOptions};
use crate::output::{Format, Rows};

#[derive(Args)]
#[command(mut_arg("gfx", |gfx| gfx.help("Only the kernels of this target, such as sm90_h100 or x86_avx2")))]
pub struct Kernels {
    /// Only these libtypes
    #[arg(long, value_delimiter = ',')]
    libtype: Vec<Libtype>,
    /// Only the kernels of this device: `cpu`, `cuda` or `cuda:N`
    #[arg(long, conflicts_with = "gfx")]
    device: Option<DeviceName>,
    #[command(flatten)]
    target: TargetOptions,
    /// How to print the rows
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

impl Kernels {
    pub fn run(self) -> Result<Answer> {
        let target = match (self.device, &self.target.gfx) {
            (Some(device), _) => Some(backend::open(device)?.info().target.clone()),
            (None, Some(gfx)) if self.target.cu_num.is_none() => Some(Target { gfx: gfx.to_lowercase(), cu_num: 1 }),
            (None, _) => self.target.named()?,
        };
        let mut libtypes = match &target {
            Some(target) => backend::catalog(target)?.libtypes(target),
            None => Libtype::ALL.to_vec(),
        };
        libtypes.retain(|libtype| self.libtype.is_empty() || self.libtype.contains(libtype));

        let mut rows = Rows::new(["libtype", "kernelId", "kernelName", "role", "block_m", "splitK"]);
        let entries = tilehone::catalogs().into_iter().flat_map(|catalog| catalog.entries());
        for entry in entries.filter(|entry| libtypes.contains(&entry.libtype)) {
            let (libtype, name) = (entry.libtype.name(), entry.name.as_str());
            rows.push([
                Value::from(libtype),
                kernel_id(name).into(),
                name.into(),
                entry.role.name().into(),
                entry.block_m.into(),
                entry.split_k.into(),
            ]);
        }
        rows.print(self.format)?;
        Ok(Answer::Yes)
    }
}
