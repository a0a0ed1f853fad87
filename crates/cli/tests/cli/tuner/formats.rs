//! Each weight format, from a list to rows that verify.

use super::{Desk, MOE_HEADER, parse, says};

/// A candidate that puts the races on a simulated clock, and loses them.
const SLOW: &str = "timed2000x2000";

#[test]
fn every_format_of_linear_layer_tunes_verifies_and_benches() {
    let desk = Desk::new();
    desk.write("lists/odd_bf16_untuned_gemm.csv", "M,N,K\n1,200,72\n5,3,130\n");
    desk.write("lists/odd_a8w8_untuned_gemm.csv", "M,N,K,q_dtype_w\n5,200,200,fp8\n3,64,256,fp8\n");
    desk.write("lists/odd_bf16_untuned_batched_gemm.csv", "B,M,N,K\n3,5,72,40\n");
    desk.write("lists/odd_batched_gemm_a8w8_blockscale_mxscale_untuned.csv", "b,m,n,k\n2,5,128,256\n");
    let ran = desk.run(SLOW, "tune -i lists -o tables --fallback").exits(0);
    says(&ran.stdout, "6 shapes saved");
    assert!(!ran.stderr.contains("warning"), "{}", ran.stderr);
    let row = &desk.rows("tables/model_configs/odd_bf16_tuned_gemm.csv")[0];
    assert_eq!(row["solidx"], tilehone_core::kernel_id(&row["kernelName"]).to_string());
    desk.run("", "check tables").exits(0);
    says(&desk.run("", "verify tables").exits(0).stdout, "OK, 0 mismatches, 0 errors");
    says(&desk.run("", "tune -i lists -o tables").exits(0).stdout, "0 shapes saved, 6 tuned already");
    says(&desk.run("", "warm tables").exits(0).stdout, "0 errors");
    let benched = parse(&desk.run(SLOW, "bench -i lists --tables tables --format csv").exits(0).stdout);
    assert_eq!(benched.iter().filter(|row| row["step"] == "exact").count(), 6);
    for (family, flags) in [
        ("bf16", "--m 1 --n 200 --k 72 --bias 1 --outdtype fp32"),
        ("a8w8", "--m 4 --n 200 --k 200"),
        ("bf16_batched_gemm", "--b 3 --m 5 --n 72 --k 40"),
        ("batched_gemm_a8w8_blockscale_mxscale", "--b 2 --m 5 --n 128 --k 256"),
    ] {
        says(
            &desk.run("", &format!("lookup --family {family} {flags} --tables tables")).exits(0).stdout,
            "from the row",
        );
    }
}

#[test]
fn every_format_of_experts_tunes_and_verifies_with_each_stage_within_aiters_tolerance() {
    let desk = Desk::new();
    let rows = [
        "Silu,bf16,bf16,int4,per_1x32",
        "Situv2,fp16,fp16,int4,per_1x32",
        "gelu_tanh,bf16,bf16,fp4,per_1x16",
        "Situv2,bf16,fp8,fp8,per_Token",
        "Silu,fp16,fp16,fp8,per_Tensor",
        "GeluTanh,bf16,bf16,bf16,No",
        "Silu,fp16,fp16,fp16,No",
    ];
    let lines: String = rows.map(|cells| format!("7,72,200,5,3,{cells},1,0\n")).concat();
    desk.write("shapes.csv", &format!("{MOE_HEADER}\n{lines}"));
    let ran = desk.tune(SLOW, "").exits(0);
    says(&ran.stdout, "7 shapes saved");
    assert!(!ran.stderr.contains("warning"), "{}", ran.stderr);
    for row in desk.rows("table.csv") {
        let share = |column: &str| row[column].trim_end_matches('%').parse::<f64>().unwrap();
        assert!(share("err1") < 5.0 && share("err2") < 5.0, "{row:?}");
    }
    says(&desk.run("", "verify table.csv").exits(0).stdout, "OK, 0 mismatches, 0 errors");
    let query =
        "lookup --token 7 --model-dim 72 --inter-dim 200 --expert 5 --topk 3 --q-dtype-w int4 --tables table.csv";
    says(&desk.run("", query).exits(0).stdout, "exact");
}

#[test]
fn a_wrong_candidate_is_caught_in_every_format() {
    for (weights, list) in [("bf16", "B,M,N,K\n3,5,72,40\n"), ("fp8_channel", "M,N,K\n5,200,200\n")] {
        let desk = Desk::new();
        desk.write("shapes.csv", list);
        desk.tune("lastrow", &format!("--weights {weights}")).exits(0);
        assert_eq!(desk.statuses("lastrow"), ["wrong"], "{weights}");
        says(&desk.run("", "verify table.csv").exits(0).stdout, &format!("w={weights}"));
    }
}
