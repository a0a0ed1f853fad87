//! AITER's tuner flags, and bad input.

use super::{Desk, QUICK, examples, parse, says};
use crate::support::run;

#[test]
fn flags_that_do_not_apply_say_why() {
    let desk = Desk::with_gemms([1]);
    let flags = "--batch 10 -k --shape_grouped --blockPerCu 1 2 --grouped-gemm --mxfp4-flydsl --mp 4";
    let ran = desk.tune(QUICK, flags).exits(0);
    for flag in ["--batch", "--splitK", "--shape_grouped", "--blockPerCu", "--grouped-gemm", "--mxfp4-flydsl"] {
        says(&ran.stderr, &format!("{flag} changes nothing: "));
    }
    says(&ran.stderr, "--mp 4 is cut to 1");
    says(&desk.tune(QUICK, "--libtype cktile").exits(2).stderr, "selects AMD kernels");
    says(&desk.tune(QUICK, "--libtype wgmma").exits(2).stderr, "--libtype leaves no kernel");
}

#[test]
fn aiter_s_long_spellings_work() {
    let desk = Desk::with_gemms([8, 2, 4]);
    let line = "tune --untune_file shapes.csv --tune_file table.csv:other.csv --profile_file journal.csv --last \
                --libtype portable --errRatio 0.05 --warmup 5 --iters 101 --timeout 1800 --verbose";
    says(&desk.run(QUICK, line).exits(0).stderr, " winner ");
    assert_eq!([desk.column("table.csv", "M"), desk.column("table.csv", "libtype")], [["4"], ["portable"]]);
    assert!(desk.column("journal.csv", "libtype").iter().all(|libtype| libtype == "portable"));
}

#[test]
fn sort_decides_where_new_rows_go() {
    for (sort, order) in [("Yes", ["2", "4", "8"]), ("f", ["8", "2", "4"])] {
        let desk = Desk::with_gemms([8, 2, 4]);
        desk.tune(QUICK, &format!("--sort {sort}")).exits(0);
        assert_eq!(desk.column("table.csv", "M"), order);
    }
}

#[test]
fn preshuffle_tunes_that_family_and_a_rerun_finds_its_rows() {
    let desk = Desk::with_gemms([3]);
    says(&desk.tune(QUICK, "--preshuffle").exits(0).stdout, "preshuffled");
    says(&desk.tune(QUICK, "--preshuffle").exits(0).stdout, "1 tuned already");
    says(&desk.run(QUICK, "verify table.csv --preshuffle").exits(0).stdout, "preshuffled");

    let named = "a8w8_blockscale_bpreshuffle_tuned_gemm_x.csv";
    says(&desk.run(QUICK, &format!("tune -i shapes.csv -o {named}")).exits(0).stdout, "preshuffled");
}

#[test]
fn a_table_as_its_own_list_retunes_this_device_s_rows_alone() {
    let desk = Desk::with_gemms([1, 2]);
    desk.tune("timed500x500", "").exits(0);
    desk.write("table.csv", &desk.read("table.csv").replacen(",1,1,256", ",99,1,256", 1));
    desk.run("timed100x100", "tune -i table.csv -o table.csv --all").exits(0);
    let retuned: Vec<bool> = desk.column("table.csv", "kernelName").iter().map(|name| name.ends_with("100")).collect();
    assert_eq!(retuned, [false, true]);
}

#[test]
fn run_config_without_a_table_checks_and_times_the_shapes_that_have_no_row() {
    let desk = Desk::with_gemms([16]);
    desk.tune("timed500x500", "").exits(0);
    desk.list_gemms("shapes.csv", [9, 16]);
    let before = desk.read("table.csv");
    let rows = parse(&desk.tune("timed700x700", "--format csv --run_config").exits(0).stdout);
    assert_eq!(rows.len(), 1);
    assert_eq!([&rows[0]["M"], &rows[0]["step"], &rows[0]["status"]], ["9", "padded", "OK"]);
    assert!((rows[0]["us"].parse::<f64>().unwrap() - 500.0).abs() <= 10.0);
    assert_eq!(desk.read("table.csv"), before);
    says(&desk.run("zeros", "tune -i shapes.csv --run_config").exits(1).stdout, "0/2 OK, 2 mismatches");
}

#[test]
fn bad_input_is_refused_by_name_before_any_tuning() {
    let desk = Desk::with_gemms([1]);
    desk.write("word.csv", "M,N,K\n1,256,256\n2,wide,256\n");
    desk.write("empty_batch.csv", "M,N,K\n0,256,256\n");
    let list = desk.read("shapes.csv");
    for (line, message) in [
        ("tune -i word.csv -o table.csv", "word.csv:3"),
        ("tune -i empty_batch.csv -o table.csv", "empty_batch.csv:2"),
        ("tune -i absent.csv -o table.csv", "absent.csv"),
        ("tune -i shapes.csv", "needs -o"),
        ("tune -o table.csv", "needs -i"),
        ("tune -i shapes.csv -o shapes.csv", "shapes.csv"),
        ("tune -i shapes.csv -o tuned_fmoe.csv", "its name makes it a table of"),
        ("tune -i shapes.csv -o table.csv -o2 shapes.csv", "holds a shape list"),
        ("tune -i shapes.csv -o table.csv -o2 table.csv", "both name"),
        ("tune -i shapes.csv -o table.csv --update_improved", "--compare"),
        ("tune -i shapes.csv -o table.csv --timeout 0", "above 0"),
        ("tune -i shapes.csv -o table.csv --device cuda:999", "cannot start a worker on cuda:999"),
        ("verify absent.csv", "absent.csv"),
    ] {
        says(&desk.run(QUICK, line).exits(2).stderr, message);
    }
    let mixed = run(desk.command(QUICK, "tune -o table.csv").arg("-i").arg(examples()));
    says(&mixed.exits(2).stderr, "give -o a folder");
    assert!(!desk.path("table.csv").exists());
    assert_eq!(desk.read("shapes.csv"), list);
}

#[test]
fn a_missing_python_is_named() {
    let desk = Desk::with_gemms([1]);
    let mut command = desk.command(QUICK, "tune -i shapes.csv -o table.csv --ray local");
    says(&run(command.env("TILEHONE_PYTHON", "absent-python")).exits(2).stderr, "cannot run absent-python");
}
