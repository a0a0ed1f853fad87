//! What holds for every command.

use crate::support::{run, tilehone};

#[test]
fn bad_usage_exits_with_2_and_leaves_stdout_empty() {
    let ran = run(tilehone().arg("no-such-command")).exits(2);
    assert!(ran.stderr.contains("no-such-command"));
    assert_eq!(ran.stdout, "");
}

#[test]
fn the_version_goes_to_stdout() {
    assert_eq!(run(tilehone().arg("--version")).exits(0).stdout, format!("tilehone {}\n", env!("CARGO_PKG_VERSION")));
}
