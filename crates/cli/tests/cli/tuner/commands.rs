//! From a shape list to rows that verify, and the commands around that.

use super::{Desk, MOE_HEADER, QUICK, examples, parse, says};
use crate::support::run;

const GEMM_TABLE: &str = "tables/model_configs/tiny_a8w8_blockscale_tuned_gemm.csv";
const MOE_TABLE: &str = "tables/model_configs/tiny_tuned_fmoe.csv";

/// Whether this CPU has a second libtype, for fallback rows.
fn has_avx2(desk: &Desk) -> bool {
    desk.run("", "kernels").exits(0).stdout.contains("avx2")
}

#[test]
fn the_shipped_shapes_tune_verify_check_and_bench() {
    let desk = Desk::new();
    let with_examples = |line: &str| run(desk.command("", line).arg("-i").arg(examples())).exits(0);
    says(&with_examples("tune -o tables/ -o2 journal.csv").stdout, "12 shapes saved, 0 tuned already, 0 failed");
    let fallbacks = if has_avx2(&desk) { 4 } else { 0 };
    assert_eq!((desk.rows(GEMM_TABLE).len(), desk.rows(MOE_TABLE).len()), (8, 4 + fallbacks));
    for row in desk.rows("journal.csv").iter().filter(|row| row["status"] == "winner") {
        assert!(["predicted_us", "screened_us", "final_us", "card", "compiler"].iter().all(|&c| !row[c].is_empty()));
    }
    desk.run("", "check tables").exits(0);

    let rows = 12 + fallbacks;
    let verified = desk.run("", "verify tables").exits(0).stdout;
    assert!(verified.ends_with(&format!("\n{rows}/{rows} OK, 0 mismatches, 0 errors\n")), "{verified}");
    if fallbacks > 0 {
        let mut verify = desk.command("", &format!("verify {MOE_TABLE} --format csv"));
        let served = parse(&run(verify.env("TILEHONE_DISABLE", "avx2")).exits(0).stdout);
        assert_eq!(served.len(), 4);
        assert!(served.iter().all(|row| row["step"] == "exact" && row["kernel"].starts_with("portable_")));
    }

    says(&with_examples("bench --tables tables").stdout, "x over the default (geometric mean)");
    says(&with_examples("tune -o tables/").stdout, "0 shapes saved, 12 tuned already");
    says(&desk.run("", "warm tables").exits(0).stdout, &format!("{rows} rows: 0 kernels compiled, 0 errors"));
}

#[test]
fn odd_sizes_and_every_scheme_tune_and_verify() {
    let desk = Desk::new();
    desk.write("lists/odd_untuned_gemm.csv", "M,N,K\n1,960,576\n3,1,1\n5,7,130\n130,200,384\n");
    desk.write("lists/odd_bpreshuffle_untuned_gemm.csv", "M,N,K\n3,144,256\n");
    let (fp8, fp4, bf16) = ("torch.float8_e4m3fn", "torch.float4_e2m1fn_x2", "torch.bfloat16");
    let schemes = [(fp8, fp8, 128), (fp4, fp4, 32), (fp8, fp4, 32), (bf16, fp4, 32), (fp8, fp8, 32), (bf16, fp8, 32)];
    let rows =
        schemes.iter().zip(["Silu", "Gelu", "Swiglu"].iter().cycle()).enumerate().map(|(i, ((a, w, group), act))| {
            format!("7,200,72,5,3,ActivationType.{act},{bf16},{a},{w},QuantType.per_1x{group},1,{}\n", i % 2)
        });
    desk.write("lists/odd_untuned_fmoe.csv", &format!("{MOE_HEADER}\n{}", rows.collect::<String>()));
    let ran = desk.run("timed2000x2000", "tune -i lists -o tables").exits(0);
    says(&ran.stdout, "11 shapes saved");
    assert!(!ran.stderr.contains("warning"), "{}", ran.stderr);
    assert_eq!(desk.rows("tables/model_configs/odd_a8w8_blockscale_bpreshuffle_tuned_gemm.csv").len(), 1);
    says(&desk.run("", "verify tables").exits(0).stdout, "OK, 0 mismatches, 0 errors");
}

#[test]
fn a_moe_row_counts_only_the_experts_that_were_routed_to() {
    let desk = Desk::with_moe("1,256,128,65,3");
    desk.tune("timed10x10", "").exits(0);
    let row = &desk.rows("table.csv")[0];
    let [us, us1, us2, bw] = ["us", "us1", "us2", "bw"].map(|column| row[column].parse::<f64>().unwrap());
    let bytes = f64::from(3 * (3 * 256 * 128 + 3 * 2 * 4) + 2 * 256 * 2);
    assert!((bw * us * 1e3 / bytes - 1.0).abs() < 1e-3 && (us1 + us2 - us).abs() < 1e-3, "{row:?}");
}

#[test]
fn a_shape_that_another_table_of_the_folder_has_is_not_tuned_again() {
    let desk = Desk::with_gemms([1, 2]);
    desk.run(QUICK, "tune -i shapes.csv -o tables/a8w8_blockscale_tuned_gemm.csv").exits(0);
    desk.list_gemms("shapes.csv", [2, 3]);
    desk.run(QUICK, &format!("tune -i shapes.csv -o {GEMM_TABLE}")).exits(0);
    assert_eq!(desk.column(GEMM_TABLE, "M"), ["3"]);

    desk.run("timed9x9", "tune -i shapes.csv -o tables --all").exits(0);
    let kernels =
        [desk.column("tables/a8w8_blockscale_tuned_gemm.csv", "kernelName"), desk.column(GEMM_TABLE, "kernelName")];
    assert_eq!(kernels.concat().iter().map(|name| name.ends_with("timed9x9")).collect::<Vec<_>>(), [false, true, true]);
}

#[test]
fn a_name_that_discovery_would_miss_is_pointed_out_only_where_that_matters() {
    let desk = Desk::with_gemms([1]);
    let ran = desk.run(QUICK, "tune -i shapes.csv -o tables/model_configs/dsv4_tuned_gemm.csv").exits(0);
    says(&ran.stderr, "named like dsv4_a8w8_blockscale_tuned_gemm.csv");
    for _ in 0..2 {
        assert!(!desk.run(QUICK, "tune -i shapes.csv -o my_tuned.csv").exits(0).stderr.contains("warning"));
    }
}

#[test]
fn fallback_adds_only_the_missing_row() {
    let desk = Desk::with_gemms([4]);
    desk.tune("timed500x500", "").exits(0);
    let before = desk.read("table.csv");
    desk.tune("timed100x100", "--fallback").exits(0);
    assert!(desk.read("table.csv").starts_with(&before));
    let tags = if has_avx2(&desk) { vec!["", "fallback"] } else { vec![""] };
    assert_eq!(desk.column("table.csv", "_tag"), tags);
    says(&desk.tune(QUICK, "--fallback").exits(0).stderr, "0 shapes to tune");
}

#[test]
fn verify_runs_both_ends_of_each_row_s_range() {
    let desk = Desk::with_gemms([4, 16, 100]);
    desk.tune("timed2000x2000", "").exits(0);
    let rows = parse(&desk.run("", "verify table.csv --format csv").exits(0).stdout);
    assert_eq!(rows.iter().map(|row| &row["checked_at"]).collect::<Vec<_>>(), ["1 4", "5 16", "50 100 101"]);
}

#[test]
fn verify_names_the_line_of_each_row_that_is_wrong_or_does_not_run() {
    let desk = Desk::with_gemms([1, 32, 64, 128]);
    desk.tune("timed500x500", "").exits(0);
    let text = desk.read("table.csv").replacen("timed500x500", "lastrow", 1).replacen("faulty_timed500x500", "gone", 1);
    desk.write("table.csv", &text.replace(",64,256,", ",sixty,256,"));
    for command in ["verify", "tune --run_config"] {
        let ran = desk.run(QUICK, &format!("{command} table.csv")).exits(1);
        says(&ran.stdout, "table.csv:2: at 1 token: row 0 has relative L2 error");
        says(&ran.stdout, "table.csv:3: at 32 tokens: the row's kernel was passed over");
        says(&ran.stderr, "table.csv:4");
        assert!(ran.stdout.ends_with("1/4 OK, 1 mismatches, 2 errors\n"), "{}", ran.stdout);
    }
}

#[test]
fn verify_does_not_pass_a_table_with_no_row_for_the_device() {
    let desk = Desk::with_gemms([1]);
    desk.tune(QUICK, "").exits(0);
    desk.write("table.csv", &desk.read("table.csv").replacen(",1,1,256", ",99,1,256", 1));
    says(&desk.run("", "verify table.csv").exits(1).stderr, "/1, only for ");
}

#[test]
fn bench_times_the_dispatched_the_default_and_a_named_kernel() {
    let desk = Desk::with_gemms([16]);
    let faults = "timed500x500,timed250x250";
    desk.tune(faults, "").exits(0);
    let named = "portable_faulty_timed1000x1000";
    let ran =
        desk.run(faults, &format!("bench -i shapes.csv --tables table.csv --kernel {named} --format csv")).exits(0);
    let rows = parse(&ran.stdout);
    assert_eq!(rows.len(), 3);
    for (row, (role, speedup)) in rows.iter().zip([("dispatched", 2.0), ("default", 1.0), ("named", 0.5)]) {
        assert!(
            row["role"] == role && (row["speedup"].parse::<f64>().unwrap() / speedup - 1.0).abs() < 0.05,
            "{row:?}"
        );
    }
    says(&desk.run("", "bench -i shapes.csv --kernel portable_none").exits(2).stderr, "no kernel `portable_none`");
}

#[test]
fn kernels_lists_every_back_end_s_registry_without_a_device() {
    let list = |flags: &[&str]| {
        parse(&run(crate::support::tilehone().args(["kernels", "--format", "csv"]).args(flags)).exits(0).stdout)
    };
    let libtypes =
        |flags| list(flags).iter().map(|row| row["libtype"].clone()).collect::<std::collections::BTreeSet<_>>();
    assert_eq!(Vec::from_iter(libtypes(&[])), ["avx2", "cublaslt", "mma", "portable", "wgmma"]);
    assert_eq!(Vec::from_iter(libtypes(&["--gfx", "sm80_a100"])), ["mma"]);
    assert_eq!(Vec::from_iter(libtypes(&["--libtype", "portable"])), ["portable"]);
}

#[test]
fn doctor_says_how_to_get_what_is_missing_and_fails_only_on_what_was_asked_for() {
    let desk = Desk::new();
    let rows = parse(&run(desk.command("", "doctor --format csv").env("TILEHONE_NVRTC", "none")).exits(0).stdout);
    let nvrtc = rows.iter().find(|row| row["subject"] == "NVRTC").unwrap();
    assert_eq!(nvrtc["status"], "missing");
    says(&nvrtc["detail"], "TILEHONE_NVRTC");
    desk.run("", "doctor --device cuda:999").exits(1);
}
