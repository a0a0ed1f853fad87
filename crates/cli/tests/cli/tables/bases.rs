//! Bases and git revisions, in `check`, `diff` and `report`.

use super::{FILE, Folder, amd};

const TABLE: &str = "t/a8w8_blockscale_tuned_gemm.csv";

fn rows(counts: &[usize]) -> String {
    amd(&counts.iter().map(|&m| (m, "5", "ck_a")).collect::<Vec<_>>())
}

/// A repository whose branch `main` has these files.
fn repository(files: &[(&str, &str)]) -> Folder {
    let folder = Folder::with(files);
    folder.shell("git init -qb main; git add .; git commit -qm first").exits(0);
    folder
}

#[test]
fn check_counts_only_what_is_new_since_a_git_revision() {
    let name = format!("t/model_configs/x_{FILE}");
    let folder = repository(&[(&name, &rows(&[2]))]);
    folder.write(&name, amd(&[(1, "-1", "ck_a"), (2, "5", "ck_a")]));
    assert!(folder.run("check t --base HEAD --additive").exits(1).stdout.contains("1 new error"));
    folder.shell("git commit -qam rows").exits(0);
    folder.write(&name, amd(&[(4, "5", "ck_a"), (1, "-1", "ck_a"), (2, "5", "ck_a")]));
    folder.run("check t").exits(1);
    assert!(folder.run("check t --base HEAD --additive").exits(0).stdout.contains("0 new errors"));
    folder.run("check t --base HEAD~1").exits(1);

    folder.write(&name, amd(&[(1, "-1", "ck_a"), (2, "4", "ck_b")]));
    folder.run("check t --base HEAD").exits(0);
    assert!(folder.run("check t --base HEAD --additive").exits(1).stdout.contains("this row has changed"));
    assert!(folder.run("check t --base nowhere").exits(2).stderr.contains("neither a folder nor a git revision"));
}

#[test]
fn a_removed_row_fails_the_gate_however_the_tables_and_the_base_are_named() {
    let folder = repository(&[(TABLE, &rows(&[1, 2])), ("t/mine.txt", &rows(&[1, 2]))]);
    folder.shell("cp -r t before; ln -s t link").exits(0);
    [TABLE, "t/mine.txt"].into_iter().for_each(|name| folder.write(name, rows(&[1])));
    let in_place = ["t", "./t/", "link", "$PWD/t", TABLE, "t/mine.txt"];
    let bases = ["main", "refs/heads/main", "main:t", "main:./t", "before"];
    let commands =
        in_place.iter().flat_map(|tables| bases.map(|base| format!("$TILEHONE check {tables} --base {base}")));
    let from_inside = ["main", "main:t", "main:./"].map(|base| format!("cd t; $TILEHONE check . --base {base}"));
    for command in commands.chain(from_inside) {
        let ran = folder.shell(&format!("{command} --additive"));
        assert!(ran.status == 1 && ran.stdout.contains("a row was removed"), "{command}: {ran:?}");
    }
}

#[test]
fn a_hook_in_a_linked_worktree_stops_the_removal_of_a_row() {
    let folder = repository(&[(TABLE, &rows(&[1, 2]))]);
    folder.write(".git/hooks/pre-commit", "#!/bin/sh\nexec \"$TILEHONE\" check t --base main --additive\n");
    folder.shell("chmod +x .git/hooks/pre-commit; git worktree add -qb work linked").exits(0);
    let commit = |counts: &[usize]| {
        folder.write(&format!("linked/{TABLE}"), rows(counts));
        folder.shell("cd linked; git commit -qam rows")
    };
    assert!(commit(&[1]).exits(1).stderr.contains("a row was removed"));
    commit(&[1, 2, 4]).exits(0);
}

#[test]
fn a_base_that_is_ambiguous_or_has_no_tables_is_an_error() {
    let folder = repository(&[("README", "")]);
    folder.write(TABLE, rows(&[1, 2]));
    folder.shell("git add .; git commit -qm rows; git branch both; git tag both HEAD~1; mkdir main empty").exits(0);
    folder.write("lists/a8w8_blockscale_untuned_gemm.csv", "M,N,K\n1,2,3\n");
    folder.write("blank.csv", "");
    folder.write(TABLE, rows(&[1]));
    let refusals = [
        ("t --base main", "both a path and a git revision"),
        ("t --base both", "fits several revisions"),
        ("t --base ./main", "no tuned tables"),
        ("t --base empty", "no tuned tables"),
        ("t --base lists", "no tuned tables"),
        ("t --base HEAD~1", "no tables to compare with"),
        ("t --base HEAD:tables", "no such path"),
        ("t --base HEAD:README", "must be a folder"),
        (&format!("{TABLE} --base empty"), "no tuned tables"),
        (&format!("{TABLE} --base blank.csv"), "no tuned tables"),
    ];
    for (arguments, cause) in refusals {
        let ran = folder.run(&format!("check {arguments} --additive")).exits(2);
        assert!(ran.stderr.contains(cause), "{arguments}: {ran:?}");
    }
    folder.shell("$TILEHONE check t --additive --base ''").exits(2);
    folder.run("check t --base refs/heads/main --additive").exits(1);
}

#[test]
fn a_gfx_column_added_in_front_makes_no_finding_new() {
    let table = amd(&[(1, "-1", "ck_a"), (2, "5", "ck_a"), (2, "6", "ck_a")]);
    let folder = repository(&[(TABLE, &table.replace("gfx,", "").replace("gfx950,", ""))]);
    folder.write(TABLE, table);
    let summary = folder.run("check t --base main --additive").exits(0).stdout;
    assert_eq!(summary, "0 new errors, 0 new warnings in 3 rows of 1 table; 2 more in the base too\n");
}

#[test]
fn github_is_shown_the_duplicate_that_was_added() {
    let untouched = format!("t/model_configs/x_{FILE}");
    let folder = repository(&[(TABLE, &rows(&[1])), (&untouched, &rows(&[2]))]);
    folder.write(TABLE, rows(&[1, 2]));
    let marks = |flags: &str| -> Vec<String> {
        let text = folder.run(&format!("check t --format github{flags}")).exits(1).stdout;
        text.lines().filter_map(|line| Some(line.split_once(",title=")?.0.to_owned())).collect()
    };
    assert_eq!(marks(" --base main"), [format!("::error file={TABLE},line=3")]);
    assert_eq!(marks(""), [format!("::error file={untouched},line=2"), format!("::notice file={TABLE},line=3")]);
}

#[test]
fn a_misspelt_kernel_is_caught_without_a_registry() {
    let folder = repository(&[(TABLE, &amd(&[(1, "5", "ck_intrawave_v1"), (2, "5", "ck_other")]))]);
    folder.write(TABLE, amd(&[(1, "5", "ck_intrawave_v1"), (2, "5", "ck_other"), (4, "5", "ck_intrwave_v1")]));
    let text = folder.run("check t --base main --additive").exits(0).stdout;
    let warning =
        "warning[new-kernel]: no row of the base has the kernel `ck_intrwave_v1`; the closest is `ck_intrawave_v1`";
    assert!(text.starts_with(&format!("{warning}\n  --> {TABLE}:4\n")), "{text}");
}

#[test]
fn diff_takes_revisions_of_folders_and_files() {
    let model = format!("t/model_configs/x_{FILE}");
    let folder = repository(&[(TABLE, &rows(&[1, 2])), (&model, &rows(&[8]))]);
    folder.write(&model, rows(&[8, 16]));
    folder.shell(&format!("cp {model} a:b.csv; git commit -qam more")).exits(0);
    let commands = [
        "$TILEHONE diff HEAD~1:t t".to_owned(),
        "$TILEHONE diff HEAD~1:t main:t".to_owned(),
        "cd t; $TILEHONE diff HEAD~1:./ .".to_owned(),
        format!("$TILEHONE diff HEAD~1:{model} {model}"),
        format!("$TILEHONE diff HEAD~1:{model} a:b.csv"),
    ];
    for command in commands {
        let text = folder.shell(&command).exits(0).stdout;
        assert!(text.starts_with("**1 added, 0 removed, 0 changed**") && text.contains("| 16 | added |"), "{command}");
    }
    assert!(folder.run("diff main:tables t").exits(2).stderr.contains("no such path"));
    assert!(folder.run("diff nowhere:t t").exits(2).stderr.contains("neither a folder nor a git revision"));
}

#[test]
fn a_report_of_changes_has_only_the_shapes_that_changed() {
    let table = |us: [&str; 3]| {
        let shape = |(n, us)| format!("gfx950,256,1,{n},256,ck,7,0,{us},ck_a,0,0,0.0\n");
        amd(&[]) + &[512, 640, 768].into_iter().zip(us).map(shape).collect::<String>()
    };
    let folder = repository(&[(TABLE, &table(["5", "5", "5"]))]);
    folder.write(TABLE, table(["4", "5.0", "3"]));
    let shapes = |flags: &str, output: &str| {
        folder.run(&format!("report main:t t -o {output}{flags}")).exits(0);
        ["N=512", "N=640", "N=768"].map(|shape| folder.read(output).contains(shape))
    };
    assert_eq!(shapes("", "r.html"), [true, true, true]);
    assert_eq!(shapes(" --changed", "r.html"), [true, false, true]);
    assert_eq!(shapes(" --changed", "r.svg"), [true, false, true]);
    assert!(folder.read("r.svg").contains("main:t: gfx950/256"));
    assert!(folder.run("report t t --changed -o r.html").exits(0).stderr.contains("0 shapes"));
    assert!(folder.run("report t --changed -o r.html").exits(2).stderr.contains("needs two inputs"));
}
