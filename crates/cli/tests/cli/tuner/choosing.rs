//! Which candidate wins, and when a row is replaced.

use super::{Desk, parse, says};

fn winner(desk: &Desk, column: &str) -> String {
    let name = desk.column("table.csv", column).remove(0);
    name.split_once("_faulty_").map_or(name.clone(), |(_, fault)| fault.into())
}

#[test]
fn the_fastest_candidate_wins_and_its_time_is_the_row_s() {
    let desk = Desk::with_gemms([16]);
    desk.tune("timed500x500,timed400x400,timed300x300,timed450x450", "").exits(0);
    assert_eq!(winner(&desk, "kernelName"), "timed300x300");
    let us: f64 = desk.column("table.csv", "us")[0].parse().unwrap();
    assert!((294.0..=306.0).contains(&us), "{us}");
}

#[test]
fn the_default_stays_unless_it_is_beaten_beyond_noise() {
    let desk = Desk::with_gemms([16]);
    desk.tune("timed500x500,timed498x498", "").exits(0);
    assert_eq!(winner(&desk, "kernelName"), "timed500x500");
}

#[test]
fn a_moe_s_winner_holds_on_skewed_routing_too() {
    let desk = Desk::with_moe("32,2048,768,128,8");
    desk.tune("alone,timed500x500,timed300x700,timed400x450", "").exits(0);
    assert_eq!(winner(&desk, "kernelName1"), "timed400x450");
    assert_eq!(desk.statuses("timed300x700"), ["lost"]);
}

#[test]
fn a_retune_within_noise_leaves_the_row_alone() {
    let desk = Desk::new();
    desk.write("shapes.csv", "M,N,K\n16,7168,512\n");
    desk.tune("timed500x500", "").exits(0);
    let first = desk.read("table.csv");
    for rivals in ["timed500x500", "timed495x495,timed500x500"] {
        says(&desk.tune(rivals, "--all").exits(0).stdout, "0 improved, 1 unchanged");
        assert_eq!(desk.read("table.csv"), first);
    }
    says(&desk.tune("timed450x450", "--all").exits(0).stdout, "1 improved");
    assert_eq!((desk.rows("table.csv").len(), winner(&desk, "kernelName")), (1, "timed450x450".into()));
}

#[test]
fn a_retune_corrects_a_time_that_is_far_off() {
    let desk = Desk::with_gemms([16]);
    desk.tune("timed500x500", "").exits(0);
    let us = desk.column("table.csv", "us").remove(0);
    desk.write("table.csv", &desk.read("table.csv").replace(&us, "99999"));
    says(&desk.tune("timed500x500", "--all").exits(0).stdout, "retimed");
    assert_eq!(desk.column("table.csv", "us"), [us]);
}

#[test]
fn compare_reports_both_times_and_the_spread_and_leaves_the_table_alone() {
    let desk = Desk::with_gemms([16]);
    desk.tune("timed500x500", "").exits(0);
    let before = desk.read("table.csv");
    let ran = desk.tune("timed400x400", "--all --compare --format csv").exits(0);
    assert_eq!(desk.read("table.csv"), before);

    let row = &parse(&ran.stdout)[0];
    let [old, new, low, speedup, high] = ["before_us", "after_us", "speedup_low", "speedup", "speedup_high"]
        .map(|name| row[name].parse::<f64>().unwrap());
    assert!((old - 500.0).abs() <= 10.0 && (new - 400.0).abs() <= 8.0, "{row:?}");
    assert!(1.2 < low && low < speedup && speedup < high && high < 1.31, "{row:?}");
    let folder = ran.stderr.lines().find_map(|line| line.split("candidate tables are in ").nth(1)).unwrap();
    assert_eq!(desk.read(&format!("{folder}/report.csv")), ran.stdout);
    says(&desk.read(&format!("{folder}/a8w8_blockscale_tuned_gemm.csv")), "timed400x400");
}

#[test]
fn update_improved_saves_only_gains_that_reach_the_threshold() {
    let desk = Desk::with_gemms([1, 64]);
    let faults = "timed500x500,timed450x450@1,timed300x300@64";
    let ran = desk.tune(faults, "--compare --update_improved --min_improvement_pct 20").exits(0);
    says(&ran.stdout, "1 improved, 1 unchanged");
    assert_eq!(desk.column("table.csv", "M"), ["64"]);
    desk.write("table.csv", "");
    desk.tune(faults, "--compare --update_improved").exits(0);
    assert_eq!(desk.column("table.csv", "M"), ["1", "64"]);
}

#[test]
fn compare_starts_from_the_row_that_serves_a_shape_by_padding() {
    let desk = Desk::with_gemms([16]);
    desk.tune("timed500x500,timed300x300", "").exits(0);
    desk.list_gemms("shapes.csv", [9]);
    let ran = desk.tune("timed500x500,timed300x300", "--compare --format csv").exits(0);
    let row = &parse(&ran.stdout)[0];
    assert!(row["before_kernel"].ends_with("timed300x300") && row["result"] == "unchanged", "{row:?}");
}

#[test]
fn a_wrong_row_is_replaced_and_the_comparison_exits_1() {
    let desk = Desk::with_gemms([16]);
    desk.tune("timed500x500", "").exits(0);
    desk.write("table.csv", &desk.read("table.csv").replace("timed500x500", "zeros"));
    says(&desk.tune("timed900x900", "--all --compare --update_improved").exits(1).stdout, "MISMATCH before");
    assert_eq!(winner(&desk, "kernelName"), "timed900x900");
}

#[test]
fn a_row_whose_kernel_has_left_the_registry_is_tuned_again() {
    let desk = Desk::with_gemms([16]);
    desk.tune("timed500x500", "").exits(0);
    desk.write("table.csv", &desk.read("table.csv").replace("faulty_timed500x500", "gone"));
    desk.tune("timed900x900", "").exits(0);
    assert_eq!((desk.rows("table.csv").len(), winner(&desk, "kernelName")), (1, "timed900x900".into()));
}
