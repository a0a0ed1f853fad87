//! `tilehone doctor`.

use clap::Args;
use tilehone_core::{Error, Libtype, Result};
use tilehone_tables::Tables;

use super::backend;
use super::columns::count;
use crate::Answer;
use crate::options::{DeviceName, DeviceOption, TablesOption};
use crate::output::{Format, Rows};

#[derive(Args)]
pub struct Doctor {
    #[command(flatten)]
    device: DeviceOption,
    #[command(flatten)]
    tables: TablesOption,
    /// How to print the findings
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

impl Doctor {
    /// A machine without a GPU is in good health, unless a GPU was asked for.
    pub fn run(self) -> Result<Answer> {
        let mut rows = Rows::new(["subject", "status", "detail"]);
        let mut say = |subject: &str, found: Result<String>| {
            let (status, detail) = match &found {
                Ok(detail) => ("ok", detail.clone()),
                Err(error @ Error::Unavailable(_)) => ("missing", error.to_string()),
                Err(error) => ("error", error.to_string()),
            };
            rows.push([subject, status, &detail.split_whitespace().collect::<Vec<_>>().join(" ")]);
            found.is_ok()
        };
        say("tilehone", Ok(env!("CARGO_PKG_VERSION").into()));
        say("CPU", backend::open(DeviceName::Cpu).map(|cpu| backend::describe(cpu.info())));
        for finding in tilehone_cuda::diagnose() {
            say(finding.subject, finding.outcome);
        }

        let device = backend::choose(self.device.device);
        let backend = backend::open(device);
        let described = backend.as_ref().map(|backend| format!("{device}, {}", backend::describe(backend.info())));
        let mut fine = say("device", described.map_err(Error::clone));
        let backend = backend.ok();
        if let Some(backend) = &backend {
            let mut usable = |libtype: Libtype| {
                say(&format!("libtype {libtype}"), backend.available(libtype).map(|()| "available".into()))
            };
            fine &= backend.catalog().libtypes(&backend.info().target).into_iter().filter(|&l| usable(l)).count() > 0;
        }

        let tables = Tables::load(&self.tables.tables).and_then(|tables| {
            let target = backend.as_ref().map(|backend| &backend.info().target);
            let own = tables.rows().filter(|row| Some(&row.target) == target).count();
            let (rows, files) = (count(tables.rows().count(), "row"), count(tables.files().len(), "file"));
            let advice = if own == 0 { "; `tilehone tune` makes them, and TILEHONE_TABLES finds them" } else { "" };
            match tables.warnings() {
                [] => Ok(format!("{rows} in {files}, {own} for this device{advice}")),
                faults => Err(Error::Input(format!("{}; `tilehone check` says more", count(faults.len(), "fault")))),
            }
        });
        fine &= say("tables", tables);
        rows.print(self.format)?;
        Ok(fine.into())
    }
}
