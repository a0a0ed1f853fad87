//! The table commands on AITER's own tables, against answers from its own code.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tilehone_tables::{Family, Sheet, Table, merge, shapes};

use crate::support::{run, tilehone};

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn checked(folder: &Path, status: i32) -> Value {
    serde_json::from_str(&run(tilehone().arg("check").arg(folder).args(["--format", "json"])).exits(status).stdout)
        .unwrap()
}

#[tilehone_testing::shared_test]
fn lookup_gives_every_answer_that_aiter_gave(shared: &Path) {
    let aiter = shared.join("aiter");
    let files = entries(&aiter.join("lookups"));
    assert_eq!(files.len(), 7);
    for file in files {
        let mut lookup = tilehone();
        lookup.arg("lookup").arg("--family").arg(file.file_stem().unwrap()).arg("--queries").arg(&file);
        let answers = run(lookup.arg("--tables").arg(aiter.join("configs"))).exits(1).stdout;
        let expected = fs::read_to_string(&file).unwrap().replace("want_", "");
        assert_eq!(answers.lines().count(), expected.lines().count());
        answers.lines().zip(expected.lines()).for_each(|(answer, expected)| assert_eq!(answer, expected, "{file:?}"));
    }
}

#[tilehone_testing::shared_test]
fn check_gives_exactly_the_findings_of_each_case(shared: &Path) {
    let cases = shared.join("table-cases");
    let places = |document: &Value| {
        let place = |found: &Value| json!([found["rule"], found["severity"], found["file"], found["line"]]).to_string();
        let mut places: Vec<String> = document["findings"].as_array().unwrap().iter().map(place).collect();
        places.sort();
        places
    };
    let cases: Vec<_> = entries(&cases).into_iter().filter(|case| case.is_dir()).collect();
    assert!(cases.len() >= 14);
    for case in cases {
        let expected: Value = serde_json::from_slice(&fs::read(case.join("expect.json")).unwrap()).unwrap();
        assert_eq!(places(&checked(&case, expected["exit"].as_i64().unwrap() as i32)), places(&expected), "{case:?}");
    }
}

#[tilehone_testing::shared_test]
fn check_counts_the_known_findings_in_aiters_tables(shared: &Path) {
    let configs = shared.join("aiter/configs");
    let mut counts = BTreeMap::new();
    for finding in checked(&configs, 1)["findings"].as_array().unwrap() {
        *counts.entry(finding["rule"].as_str().unwrap().to_owned()).or_insert(0) += 1;
    }
    let expected = json!({
        "malformed-row": 8, "duplicate-key": 1, "failed-timing": 1, "inconsistent-metrics": 916, "shadowed-row": 449,
        "high-error": 299, "untimed-row": 255, "impossible-speed": 184, "timing-inversion": 140, "unreachable-row": 11,
        "orphan-file": 1,
    });
    assert_eq!(json!(counts), expected);
}

#[tilehone_testing::shared_test]
fn aiters_registries_know_every_name_but_not_every_id(shared: &Path) {
    let aiter = shared.join("aiter");
    let count = |family: Family, rule: &str| {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("model_configs")).unwrap();
        for file in tilehone_tables::discover(&[aiter.join("configs")]).unwrap() {
            if Family::of_file(&file) == Some(family) {
                fs::copy(&file, folder.path().join("model_configs").join(file.file_name().unwrap())).unwrap();
            }
        }
        fs::copy(aiter.join(format!("registry/{}.csv", family.short_name())), folder.path().join("registry.csv"))
            .unwrap();
        let text = run(tilehone().arg("check").arg(folder.path()).args(["--format", "csv"])).stdout;
        assert!(text.lines().count() > 100);
        text.lines().filter(|line| line.starts_with(rule)).count()
    };
    assert_eq!(count(Family::Fmoe, "unknown-kernel"), 0);
    assert!(count(Family::Blockscale, "kernel-id-mismatch") > 0);
}

#[tilehone_testing::shared_test]
fn aiters_lists_of_gemms_and_experts_read_and_those_of_our_formats_are_problems(shared: &Path) {
    let mut runnable = BTreeMap::new();
    let lists = shapes::files(&[shared.join("aiter/configs")]).unwrap();
    for file in lists.iter().filter(|file| !file.to_string_lossy().contains("chunk_gdn")) {
        for shape in shapes::read(&[file], false).unwrap() {
            let is_foreign =
                ["torch.int8", "torch.float8_e4m3fnuz"].contains(&shape.key.get("q_dtype_w").unwrap_or(""));
            if shape.key.family().is_ours() && !is_foreign {
                let problem = shape.key.problem().unwrap_or_else(|error| panic!("{}: {error}", shape.origin));
                *runnable.entry(Family::of(&problem)).or_insert(0) += 1;
            }
        }
    }
    assert!(runnable[&Family::Bf16] > 3000 && runnable[&Family::A8w8] > 30 && runnable[&Family::Bf16Batched] == 26);
    let tables = tilehone_tables::Tables::read(&[shared.join("aiter/configs")]).unwrap();
    assert_eq!((tables.rows().count(), tables.warnings()), (0, &[][..]));
}

#[tilehone_testing::shared_test]
fn the_bring_ups_only_add_rows(shared: &Path) {
    let bring_ups = shared.join("bring-ups");
    for (name, added) in [("kimi-tp2", 32), ("dsv4", 106)] {
        let [before, after] = ["before", "after"].map(|side| bring_ups.join(name).join(side));
        let text = run(tilehone().arg("diff").args([&before, &after]).args(["--format", "json"])).exits(0).stdout;
        let counts: Value = serde_json::from_str(&text).unwrap();
        assert_eq!(json!([counts["added"], counts["removed"], counts["changed"]]), json!([added, 0, 0]));
        run(tilehone().arg("check").arg(&after).arg("--additive").arg("--base").arg(&before)).exits(0);
        let swapped = run(tilehone().arg("check").arg(&before).arg("--additive").arg("--base").arg(&after)).exits(1);
        assert!(swapped.stdout.contains("error[not-additive]"));
    }
}

#[tilehone_testing::shared_test]
fn each_of_aiters_files_is_written_back_byte_for_byte(shared: &Path) {
    let configs = shared.join("aiter/configs");
    let files = [entries(&configs), entries(&configs.join("model_configs"))].concat();
    assert!(files.len() > 160);
    for file in files.iter().filter(|file| file.is_file()) {
        let bytes = fs::read(file).unwrap();
        assert!(Sheet::read(file).unwrap().to_bytes() == bytes, "{file:?}");
        if Family::of_file(file).is_some() {
            let merged = merge(&[Table::read(file).unwrap()]).unwrap();
            // One table has two rows with one key.
            assert_eq!(merged.dropped, usize::from(file.ends_with("tuned_grouped_fmoe.csv")));
            assert!(merged.dropped > 0 || merged.bytes == bytes, "{file:?}");
        }
    }
}
