//! What `merge` and `report` may replace, and what they keep of it.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::process::Command;

use super::{Folder, amd};
use crate::support::run;

fn rows(counts: impl IntoIterator<Item = usize>) -> String {
    amd(&counts.into_iter().map(|m| (m, "5", "ck_a")).collect::<Vec<_>>())
}

fn names_in(folder: &Folder) -> String {
    folder.shell("echo $(ls -A)").exits(0).stdout
}

#[test]
fn merge_adds_to_an_output_that_is_among_its_inputs() {
    let folder = Folder::with(&[("tuned.csv", &rows(1..=128)), ("new.csv", &rows(129..=131))]);
    assert!(!folder.run("merge tuned.csv new.csv -o ./tuned.csv").exits(0).stderr.contains("warning"));
    assert_eq!((folder.read("tuned.csv"), names_in(&folder)), (rows(1..=131), "new.csv tuned.csv\n".into()));
}

#[test]
fn merge_keeps_a_backup_of_every_output_that_loses_something() {
    let folder = Folder::with(&[("tuned.csv", &rows(1..=128)), ("new.csv", &rows(1..=3)), ("notes", "my notes\n")]);
    let warning = folder.run("merge new.csv -o tuned.csv").exits(0).stderr;
    assert!(warning.contains("tuned.csv held 125 rows that the result lacks") && warning.contains("tuned.csv.bak"));
    // The second run loses nothing, and the third must not replace the first one's backup.
    assert!(!folder.run("merge new.csv -o tuned.csv").exits(0).stderr.contains("warning"));
    folder.write("faster.csv", amd(&[(1, "4", "ck_b")]));
    assert!(folder.run("merge tuned.csv faster.csv -o tuned.csv").exits(0).stderr.contains("held 1 row"));
    assert_eq!([folder.read("tuned.csv.bak"), folder.read("tuned.csv.2.bak")], [rows(1..=128), rows(1..=3)]);

    folder.run("merge new.csv -o notes").exits(0);
    assert_eq!(folder.read("notes.bak"), "my notes\n");
    folder.write("list.csv", "M,N,K\n1,512,256\n");
    folder.run("merge list.csv -o new.csv").exits(0);
    assert_eq!(folder.read("new.csv.bak"), rows(1..=3));
}

#[test]
fn a_report_replaces_no_table_and_takes_no_name_of_another_format() {
    let folder = Folder::with(&[("a.csv", &rows([1])), ("tuned.csv", &rows([2])), ("tuned", &rows([2]))]);
    for (output, cause) in [("tuned.csv", "ends in .csv"), ("tuned", "holds a tuned table"), ("x.png", "ends in .png")]
    {
        assert!(folder.run(&format!("report a.csv -o {output}")).exits(2).stderr.contains(cause), "{output}");
    }
    assert_eq!([folder.read("tuned.csv"), folder.read("tuned")], [rows([2]), rows([2])]);
    assert_eq!(names_in(&folder), "a.csv tuned tuned.csv\n");
}

#[test]
fn an_output_that_is_a_stream_is_added_to() {
    let folder = Folder::with(&[("a.csv", &rows([1])), ("log", "earlier\n")]);
    folder.shell("$TILEHONE merge a.csv -o /dev/stdout >> log; $TILEHONE report a.csv -o /dev/stdout >> log").exits(0);
    assert!(folder.read("log").starts_with(&format!("earlier\n{}<!doctype html>", rows([1]))));
    assert_eq!(folder.run("merge a.csv -o /dev/stdout").exits(0).stdout, rows([1]));
}

#[test]
fn a_write_that_runs_out_of_room_leaves_the_old_file_whole() {
    let folder = Folder::with(&[("a.csv", &rows(1..200)), ("m.csv", &rows([1]))]);
    let ran = folder.shell(r#"trap "" XFSZ; ulimit -f 1; exec "$TILEHONE" merge a.csv -o m.csv"#);
    assert!(ran.exits(2).stderr.contains("m.csv: cannot be written"));
    assert_eq!((folder.read("m.csv"), names_in(&folder)), (rows([1]), "a.csv m.csv\n".into()));
}

#[test]
#[ignore = "needs root, to act as two users"]
fn as_root_a_table_keeps_its_owner_and_group_whoever_writes_it() {
    let (owner, colleague, group) = (61001, 61002, 61000);
    let folder = Folder::with(&[("tuned.csv", &rows([1]))]);
    // The other user may be unable to reach the build folder.
    folder.shell("cp $TILEHONE tilehone; chmod 777 . tilehone").exits(0);
    let table = folder.0.path().join("tuned.csv");
    chown(&table, Some(owner), Some(group)).unwrap();
    fs::set_permissions(&table, fs::Permissions::from_mode(0o660)).unwrap();
    for (user, last) in [(colleague, 2), (0, 3), (owner, 4)] {
        folder.write("new.csv", rows([last]));
        folder.shell("chmod 644 new.csv").exits(0);
        let mut merge = Command::new(folder.0.path().join("tilehone"));
        merge.current_dir(folder.0.path()).uid(user).gid(group);
        run(merge.args(["merge", "tuned.csv", "new.csv", "-o", "tuned.csv"])).exits(0);
        let found = fs::metadata(&table).unwrap();
        assert_eq!((found.uid(), found.gid(), found.mode() & 0o777), (owner, group, 0o660));
        assert_eq!(folder.read("tuned.csv"), rows(1..=last));
    }
}

#[test]
#[ignore = "needs root, to make a mount namespace"]
fn as_root_a_table_that_is_a_bind_mount_is_written_through() {
    let folder = Folder::with(&[("host.csv", &rows([1])), ("mounted.csv", ""), ("new.csv", &rows([2]))]);
    let inside = "mount --bind host.csv mounted.csv && $TILEHONE merge mounted.csv new.csv -o mounted.csv";
    folder.shell(&format!("unshare --map-root-user --mount sh -c '{inside}'")).exits(0);
    assert_eq!((folder.read("host.csv"), names_in(&folder)), (rows([1, 2]), "host.csv mounted.csv new.csv\n".into()));
}
