//! Answers for large inputs. What they cost is shown by `benches/growth.rs`.

use serde_json::{Value, json};

use super::{FILE, Folder, HEADER, Libtype, amd, cpu_kernel};

const COVERAGE: &str = "coverage -i list.csv --tables t --gfx x86_avx2 --cu-num 3 --format json";

/// A folder with a table for the CPU and a shape list, from their `M,N,K` cells.
fn table_and_list(tuned: impl Iterator<Item = String>, listed: impl Iterator<Item = String>) -> Folder {
    let kernel = cpu_kernel(Libtype::Portable);
    let rows: String = tuned.map(|key| format!("x86_avx2,3,{key},portable,0,0,900,{kernel},0,0,0.0\n")).collect();
    let list: String = listed.map(|key| key + "\n").collect();
    Folder::with(&[(&format!("t/{FILE}"), &format!("{HEADER}\n{rows}")), ("list.csv", &format!("M,N,K\n{list}"))])
}

#[test]
fn coverage_finds_the_one_gap_among_2048_values_of_m_over_8192() {
    let key = |m: usize| format!("{m},512,256");
    let tuned = (0..2048).map(|index| key(8192 + 16 * index));
    let folder = table_and_list(tuned, (0..2048).map(|index| key(8200 + 16 * index)).chain([key(4095)]));
    let gaps: Vec<Value> = serde_json::from_str(&folder.run(COVERAGE).exits(1).stdout).unwrap();
    assert_eq!(gaps.iter().map(|gap| json!([gap["from"], gap["to"]])).collect::<Vec<_>>(), [json!([4095, 4095])]);
}

#[test]
fn coverage_names_the_nearest_row_for_each_of_20000_misses() {
    let tuned = (1..=2000).map(|n| format!("1,{},256", 64 * n));
    let folder = table_and_list(tuned, (1..=20_000).map(|n| format!("1,{},320", 64 * n)));
    let gaps: Vec<Value> = serde_json::from_str(&folder.run(COVERAGE).exits(1).stdout).unwrap();
    let why = |gap: &Value| gap["why"].as_str().unwrap().to_owned();
    assert_eq!(gaps.len(), 20_000);
    // Each row is the nearest to the miss with its N, and the last row also to all the wider ones.
    assert_eq!(gaps.iter().filter(|gap| why(gap).ends_with("where K is 256, not 320")).count(), 2000);
    assert_eq!(gaps.iter().filter(|gap| why(gap).contains("M=1 N=128000 K=256")).count(), 18_001);
}

#[test]
fn diff_finds_the_one_change_among_20000_rows_of_one_key() {
    let times: Vec<String> = (1..=20_000).map(|us| us.to_string()).collect();
    let old: Vec<_> = times.iter().map(|us| (1, us.as_str(), "ck_a")).collect();
    let mut new: Vec<_> = old.iter().rev().copied().collect();
    new[0].1 = "5000";
    let folder = Folder::with(&[("old.csv", &amd(&old)), ("new.csv", &amd(&new))]);
    let text = folder.run("diff old.csv new.csv").exits(0).stdout;
    assert!(text.starts_with("**0 added, 0 removed, 1 changed") && text.contains("| 20000.00 | 5000.00 |"), "{text}");
}
