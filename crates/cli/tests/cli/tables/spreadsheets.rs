//! Tables that have been through a spreadsheet or an editor, and text that could act in one or in a terminal.

use super::{FILE, Folder, HEADER, amd};

#[test]
fn a_time_with_a_thousands_separator_does_not_win_a_merge() {
    let grouped = amd(&[(1, "\"1,234\"", "ck_slow")]).replace(",512,", ",\"8,192\",");
    let plain = amd(&[(1, "900", "ck_fast")]).replace(",512,", ",8192,");
    let folder = Folder::with(&[("grouped.csv", &grouped), ("plain.csv", &plain)]);
    folder.run("merge grouped.csv plain.csv -o m.csv").exits(0);
    assert_eq!(folder.read("m.csv"), plain);
    assert!(folder.run("diff grouped.csv plain.csv").exits(0).stdout.contains("| 1234.00 | 900.00 | 1.37x |"));
    folder.run("merge grouped.csv -o alone.csv").exits(0);
    assert!(folder.read("alone.csv").contains(",8192,256,ck,7,0,1234,ck_slow,"));

    folder.write("doubtful.csv", amd(&[(1, "\"1,234\"", "ck_a")]).replace(",0.0\n", ",0\n"));
    let refusal = folder.run("merge doubtful.csv -o m.csv").exits(2).stderr;
    assert!(refusal.contains("doubtful.csv:2: us is `1,234`") && refusal.contains("write 1234 or 1.2340"), "{refusal}");
}

#[test]
fn every_command_names_a_cell_that_it_cannot_use() {
    let tagged = format!("{HEADER},_tag\nsm90_h100,132,1,512,256,mma,0,1,9,mma_a,0,0,0.0,fallback.\n");
    let cases = [
        (amd(&[(1, "8 us", "ck_a")]), "new.csv:2: us is `8 us`, but must be a number"),
        (amd(&[(1, "NaN", "ck_a")]), "new.csv:2: us is `NaN`, but must be a time"),
        (tagged, "new.csv:2: _tag is `fallback.`, not `fallback`"),
    ];
    let folder = Folder::with(&[("old.csv", &amd(&[(1, "9", "ck_a")])), ("empty.csv", "")]);
    for (table, expected) in &cases {
        folder.write("new.csv", table);
        for command in ["diff old.csv new.csv", "report old.csv new.csv -o r.html", "merge old.csv new.csv -o m.csv"] {
            let warning = folder.run(command).exits(0).stderr;
            assert!(warning.contains(expected), "{command}: {warning}");
        }
    }
    let lookup = folder.run("lookup -M 1 -N 512 -K 256 --gfx sm90_h100 --cu-num 132 --tables new.csv");
    assert!(lookup.stderr.contains(cases[2].1), "{lookup:?}");
    assert!(folder.run("diff old.csv empty.csv").exits(0).stderr.contains("empty.csv is empty"));
}

#[test]
fn a_row_whose_first_cell_starts_like_a_comment_is_read_or_warned_of() {
    let row = |m| format!("gfx950,256,{m},512,256,ck,7,0,5,ck_a,0,0,0.0\n");
    let noted = format!("note,{HEADER}\n#123 slow,{},{}", row(1), row(2));
    let doubtful = format!("{HEADER}\n#123 slow {}#{}{}", row(1), row(2), row(4));
    let folder = Folder::with(&[("noted.csv", &noted), ("doubtful.csv", &doubtful)]);
    assert!(folder.run("merge noted.csv -o m.csv").exits(0).stderr.contains("is read as a row"));
    assert_eq!(folder.read("m.csv"), noted);
    let warning = folder.run("diff doubtful.csv noted.csv").exits(0).stderr;
    assert!(
        warning.contains(
            "doubtful.csv:2: the line that starts with `#123 slow gfx950` is read as a comment, not as a row\n"
        )
    );
}

#[test]
fn a_stray_windows_1252_byte_is_warned_of_and_the_other_rows_are_intact() {
    let intact = format!("{HEADER},note\ngfx950,256,1,512,256,ck,7,0,5,ck_a,0,0,0.0,gr\u{f6}\u{df}er\n");
    let folder = Folder::with(&[]);
    folder.write("a.csv", [intact.as_bytes(), b"gfx950,256,2,512,256,ck,7,0,5,ck_a,0,0,0.0,5 \xb5s\n"].concat());
    let warning = folder.run(&format!("merge a.csv -o t/{FILE}")).exits(0).stderr;
    assert!(warning.contains("a.csv:3: bytes that are not UTF-8"), "{warning}");
    assert!(folder.read(&format!("t/{FILE}")).starts_with(&intact));
    assert!(folder.run("check t").exits(0).stdout.contains("in 2 rows"));
}

#[test]
fn comments_and_empty_rows_do_not_survive_a_merge() {
    let clean = amd(&[(1, "5", "ck_a"), (2, "5", "ck_a")]);
    let remarked = clean.replacen('\n', "\n# decode\n,,,,,,,,,,,,\n", 2) + HEADER;
    let folder = Folder::with(&[("a.csv", &remarked), ("list.csv", "M,N,K\n# decode\n1,2,3\n,,\n")]);
    assert!(folder.run(&format!("merge a.csv -o t/{FILE}")).exits(0).stderr.contains("comments of a.csv are left out"));
    assert_eq!(folder.read(&format!("t/{FILE}")), clean);
    folder.run("check t").exits(0);
    folder.run("merge list.csv -o list.csv").exits(0);
    assert_eq!(folder.read("list.csv"), "M,N,K\n1,2,3\n");
    assert!(folder.read("list.csv.bak").contains("# decode"));
}

#[test]
fn control_characters_in_names_are_spelled_out() {
    let name = format!("t/model_configs/\u{1b}[2J\n::error::_{FILE}");
    let table = amd(&[(1, "-1", "ck_\u{1b}[31m"), (2, "5", "\"ck_\n::error::\""), (4, "\u{1b}[2J", "ck_a")]);
    let folder = Folder::with(&[(&name, &table), (&format!("old/{FILE}"), &amd(&[(8, "5", "ck_a")]))]);
    let check = ["table", "csv", "json", "github"].map(|format| format!("check t --base old --format {format}"));
    let diff = ["table", "csv", "json"].map(|format| format!("diff old t --format {format}"));
    let others = ["merge t -o m.csv", "report t -o /dev/stdout"].map(str::to_owned);
    for command in check.iter().chain(&diff).chain(&others) {
        let ran = folder.run(command);
        let text = ran.stdout + &ran.stderr;
        assert!(text.contains("\\u{1b}") || text.contains("\\u001b"), "{command}: {text}");
        assert!(!text.contains('\u{1b}') && !text.contains("\n::error::"), "{command}: {text}");
    }
}

#[test]
fn a_formula_is_text_in_csv_output() {
    let folder = Folder::with(&[("old.csv", &amd(&[(1, "5", "=1+1")])), ("new.csv", &amd(&[(1, "4", "\"@a,b\"")]))]);
    assert!(folder.run("diff old.csv new.csv --format csv").exits(0).stdout.ends_with(",1.25,'=1+1,\"'@a,b\"\n"));
}
