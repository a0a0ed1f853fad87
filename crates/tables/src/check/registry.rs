//! The kernel names that rows may use: AITER's from a `registry.csv`, and ours from the back ends.

use std::collections::HashMap;

use tilehone_core::{Catalog, Kernel, Libtype, Result, Role, Target, kernel_id};

use super::finding::Rule;
use super::spelling::integer;
use super::tree::Tree;
use crate::amd::number_after;
use crate::cell::is_word;
use crate::escape::quoted;
use crate::sheet::Sheet;
use crate::table::TableRow;

pub(super) const REGISTRY_FILE: &str = "registry.csv";

/// A rule that a kernel breaks, and how.
pub(super) type Fault = (Rule, String);

/// The ids of each name.
type Ids = HashMap<String, Vec<i64>>;

pub(super) struct Registry<'a> {
    /// AITER's kernels by libtype.
    listed: HashMap<String, Ids>,
    catalogs: &'a [&'a dyn Catalog],
}

impl<'a> Registry<'a> {
    pub fn read(tree: &Tree, catalogs: &'a [&'a dyn Catalog]) -> Result<Self> {
        let mut registry = Self { listed: HashMap::new(), catalogs };
        let Some(bytes) = tree.files.get(REGISTRY_FILE) else { return Ok(registry) };
        let sheet = Sheet::parse(&tree.root().join(REGISTRY_FILE), bytes.clone())?;
        let columns = sheet.require(&["libtype", "kernelId", "kernelName"], "a registry")?;
        for record in sheet.records() {
            let [libtype, id, name] = [0, 1, 2].map(|index| record.cell(columns[index]));
            registry.listed.entry(libtype.into()).or_default().entry(name.into()).or_default().extend(integer(id));
        }
        Ok(registry)
    }

    /// The back end that runs on the device named `gfx`.
    pub fn catalog(&self, gfx: &str) -> Option<&'a dyn Catalog> {
        let target = Target { gfx: gfx.into(), cu_num: 1 };
        let is_name = is_word(gfx) && gfx == gfx.to_ascii_lowercase();
        self.catalogs.iter().copied().find(|catalog| is_name && !catalog.libtypes(&target).is_empty())
    }

    /// Checks one of the kernels of an AMD row, given the row's `libtype` and `kernelId` cells.
    pub fn amd_fault(&self, name: &str, libtype: &str, id: &str) -> Option<Fault> {
        if let Some(rest) = name.strip_prefix("_ZN5aiter")
            && let Some(stated) = number_after(name, "_ZN5aiter")
            && let Some(inner) = rest.trim_start_matches(|c: char| c.is_ascii_digit()).strip_suffix('E')
            && inner.len() != stated
        {
            let message = format!("{} states a length of {stated}, but its name is {} long", quoted(name), inner.len());
            return Some((Rule::UnknownKernel, message));
        }
        let (libtype, names) = self.listed_for(name, libtype)?;
        let Some(ids) = names.get(name).or_else(|| names.get(flydsl_stem(name)?)) else {
            return Some((Rule::UnknownKernel, format!("{REGISTRY_FILE} has no {libtype} kernel {}", quoted(name))));
        };
        id_fault(name, "kernelId", integer(id)?, ids)
    }

    /// Whether `registry.csv` lists the names of this kernel's libtype.
    pub fn covers(&self, name: &str, libtype: &str) -> bool {
        self.listed_for(name, libtype).is_some()
    }

    /// A kernel's libtype, which its name implies where the row has none, and that libtype's ids by name.
    fn listed_for(&self, name: &str, libtype: &str) -> Option<(&String, &Ids)> {
        let by_prefix = ["flydsl", "opus", "cktile"].into_iter().find(|prefix| name.starts_with(prefix));
        let implied = match by_prefix {
            Some(libtype) => libtype,
            None if name.starts_with("_ZN") => "asm",
            None if name.ends_with("_cktile") => "cktile",
            None => "ck",
        };
        self.listed.get_key_value(if libtype.is_empty() { implied } else { libtype })
    }

    /// Checks the kernels of one of our rows.
    pub fn our_faults(&self, row: &TableRow<'_>) -> Vec<Fault> {
        let mut faults = Vec::new();
        if let Some(catalog) = self.catalog(&row.target.gfx)
            && let Err(message) = check_ours(catalog, row, &mut faults)
        {
            faults.push((Rule::UnknownKernel, message));
        }
        faults
    }
}

/// FlyDSL's lists leave off a tail of `[_kw<n>][_fp4][_fp8][_sbm<n>]`.
fn flydsl_stem(name: &str) -> Option<&str> {
    let is_listed_so = name.starts_with("flydsl_moe1_a") || name.starts_with("flydsl_moe2_a");
    let stem = ["_sbm", "_fp8", "_fp4", "_kw"].into_iter().fold(name, |name, tail| {
        let shorter = name.trim_end_matches(|c: char| c.is_ascii_digit());
        name.strip_suffix(tail).or(shorter.strip_suffix(tail)).unwrap_or(name)
    });
    is_listed_so.then_some(stem)
}

fn id_fault(name: &str, column: &str, id: i64, ids: &[i64]) -> Option<Fault> {
    let known = ids.first().filter(|_| !ids.contains(&id))?;
    Some((Rule::KernelIdMismatch, format!("{column} is {id}, but the registry has {} as {known}", quoted(name))))
}

fn check_ours(catalog: &dyn Catalog, row: &TableRow<'_>, faults: &mut Vec<Fault>) -> std::result::Result<(), String> {
    let problem = row.key.problem().map_err(|error| error.to_string())?;
    let roles: &[Role] = if row.key.family().is_moe() { &[Role::MoeStage1, Role::MoeStage2] } else { &[Role::Gemm] };
    let mut entries = Vec::new();
    for (name, &role) in row.kernels().zip(roles) {
        let unknown = || format!("{} is not in the registry, which `tilehone kernels` lists", quoted(name));
        let entry = catalog.entry(name).ok_or_else(unknown)?;
        if entry.role != role {
            return Err(format!("{} is a {:?} kernel, but its column needs a {role:?} one", quoted(name), entry.role));
        }
        if let Some(block_m) = integer(row.get("block_m")).filter(|&stated| stated != entry.block_m as i64) {
            let message = format!("block_m is {block_m}, but {} has tiles of {}", quoted(name), entry.block_m);
            faults.push((Rule::BlockMMismatch, message));
        }
        for column in ["kernelId", "solidx"] {
            faults
                .extend(integer(row.get(column)).and_then(|id| id_fault(name, column, id, &[kernel_id(name).into()])));
        }
        entries.push(entry);
    }
    let Some(first) = entries.first() else { return Ok(()) };
    let (libtype, stated): (Libtype, _) = (first.libtype, row.get("libtype"));
    if !stated.is_empty() && stated != libtype.name() {
        return Err(format!("libtype is {stated}, but {} is a {libtype} kernel", quoted(&first.name)));
    }
    if !catalog.libtypes(&row.target).contains(&libtype) {
        return Err(format!("{libtype} kernels do not run on {}", row.target.gfx));
    }
    let kernel = Kernel { libtype, name: first.name.clone(), name2: entries.get(1).map(|second| second.name.clone()) };
    catalog.fits(&row.target, &problem, &kernel).map_err(|error| format!("{kernel} cannot serve {problem}: {error}"))
}
