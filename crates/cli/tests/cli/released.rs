//! The tables that release 0.1 shipped, which stand for those that its users have stored.

use std::process::Command;

use tempfile::TempDir;
use tilehone_tables::{Step, Tables};

use crate::support::{run, tilehone};

fn released_tables() -> TempDir {
    let (folder, archive) = (TempDir::new().unwrap(), "tests/released/tables.tar.gz");
    run(Command::new("tar").args(["-xzf", archive, "-C"]).arg(folder.path())).exits(0);
    folder
}

#[test]
fn check_finds_nothing_in_the_released_tables() {
    let ran = run(tilehone().arg("check").arg(released_tables().path())).exits(0);
    assert!([&ran.stdout, &ran.stderr].iter().any(|text| text.starts_with("0 errors, 0 warnings")), "{ran:?}");
}

#[test]
fn every_released_row_resolves_to_its_own_kernel() {
    let tables = Tables::read(&[released_tables().path()]).unwrap();
    assert_eq!((tables.rows().count(), tables.warnings().len()), (2044, 0));
    for row in tables.rows() {
        let catalog = tilehone::catalog_for(&row.target).unwrap();
        let fits = |kernel: &_| *kernel == row.kernel && catalog.fits(&row.target, &row.problem, kernel).is_ok();
        assert_eq!(tables.lookup(&row.target, &row.problem, fits).step, Step::Exact, "{}", row.origin);
    }
}

#[test]
fn every_released_kernel_keeps_its_name_and_id() {
    let listed = run(tilehone().args(["kernels", "--format", "csv"])).exits(0).stdout;
    let pairs = listed.lines().map(|line| line.split(',').skip(1).take(2).collect::<Vec<_>>().join(","));
    let pairs: std::collections::HashSet<String> = pairs.collect();
    let released = include_str!("../../../core/src/released_kernel_ids.csv");
    assert_eq!(released.lines().filter(|pair| pairs.contains(*pair)).count(), 1 + 1824);
}
