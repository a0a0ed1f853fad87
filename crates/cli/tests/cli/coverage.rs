//! `tilehone coverage`.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};
use tilehone_core::{GemmProblem, Problem, Target, WeightLayout};
use tilehone_testing::shared_test;

use crate::support::{Ran, run, tilehone};

const OURS: &str = "--gfx x86_avx2 --cu-num 3";
const AMD: &str = "--gfx gfx950 --cu-num 256";
/// Its layers are 384 x 128, 128 x 128, 512 x 128 and 128 x 256.
const DENSE: &str = r#"{"model_type": "llama", "hidden_size": 128, "num_hidden_layers": 1,
    "num_attention_heads": 2, "intermediate_size": 256}"#;

fn coverage(folder: &Path, arguments: &str) -> Ran {
    run(tilehone().current_dir(folder).arg("coverage").args(arguments.split(' ')))
}

fn workspace() -> TempDir {
    let work = tempdir().unwrap();
    fs::write(work.path().join("config.json"), DENSE).unwrap();
    fs::write(work.path().join("list.csv"), "M,N,K\n1,384,128\n").unwrap();
    fs::create_dir(work.path().join("tables")).unwrap();
    work
}

fn cpu_kernel() -> String {
    let problem = Problem::Gemm(GemmProblem::fp8(1, 384, 128, WeightLayout::Plain));
    tilehone_cpu::catalog().candidates(&Target { gfx: "x86_avx2".into(), cu_num: 3 }, &problem).remove(0).kernel.name
}

/// Writes a table with a row for each `M,N,K`, for both targets.
fn write_table<'a>(folder: &Path, kernel: &str, shapes: impl IntoIterator<Item = &'a str>) {
    let libtype = kernel.split('_').next().unwrap();
    let mut table = String::from("gfx,cu_num,M,N,K,libtype,kernelId,splitK,us,kernelName,tflops,bw,errRatio\n");
    for shape in shapes {
        table += &format!("x86_avx2,3,{shape},{libtype},0,0,1,{kernel},1,1,0\ngfx950,256,{shape},ck,0,0,1,k,1,1,0\n");
    }
    fs::write(folder.join("tables/a8w8_blockscale_tuned_gemm.csv"), table).unwrap();
}

fn ranges(ran: &Ran) -> Vec<Value> {
    let rows: Vec<Value> = serde_json::from_str(&ran.stdout).unwrap();
    rows.iter().map(|row| json!([row["from"], row["to"], row["step"]])).collect()
}

#[test]
fn gaps_follow_each_targets_own_rules() {
    let work = workspace();
    write_table(work.path(), &cpu_kernel(), ["16,384,128", "100,384,128"]);
    let gaps = |target| {
        ranges(
            &coverage(work.path(), &format!("-i list.csv --max-tokens 200 --tables tables --format json {target}"))
                .exits(1),
        )
    };
    assert_eq!(gaps(OURS), [json!([17, 49, "nearest"]), json!([101, 200, "nearest"])]);
    assert_eq!(gaps(AMD), [json!([17, 99, "miss"]), json!([101, 200, "miss"])]);
}

#[test]
fn rows_for_the_written_shapes_close_every_gap() {
    for target in [OURS, AMD] {
        let work = workspace();
        let tuned = ["16,384,128", "100,384,128", "64,128,256"];
        write_table(work.path(), &cpu_kernel(), tuned);
        let arguments = format!(". --max-tokens 300 --tables tables {target}");
        coverage(work.path(), &format!("{arguments} -o missing")).exits(1);
        let missing = fs::read_to_string(work.path().join("missing/a8w8_blockscale_untuned_gemm.csv")).unwrap();
        assert!(!missing.contains("\n8,384,128\n"), "{missing}");
        write_table(work.path(), &cpu_kernel(), missing.lines().skip(1).chain(tuned));
        let ran = coverage(work.path(), &arguments).exits(0);
        assert!(ran.stdout.starts_with("4/4 layers tuned at every M up to 300"), "{}", ran.stdout);
    }
}

#[test]
fn a_miss_names_the_nearest_key_and_the_columns_that_differ() {
    let work = workspace();
    write_table(work.path(), &cpu_kernel(), ["1,384,256"]);
    for target in [OURS, AMD] {
        let ran = coverage(work.path(), &format!("-i list.csv --tables tables {target}")).exits(1);
        assert!(ran.stdout.contains("the nearest key is M=1 N=384 K=256"), "{}", ran.stdout);
        assert!(ran.stdout.contains("K is 256, not 128"), "{}", ran.stdout);
    }
}

#[test]
fn a_row_whose_kernel_cannot_run_covers_nothing() {
    let work = workspace();
    let arguments = format!("coverage -i list.csv --tables tables {OURS}");
    let check =
        |disabled| run(tilehone().current_dir(&work).args(arguments.split(' ')).env("TILEHONE_DISABLE", disabled));
    write_table(work.path(), &cpu_kernel(), ["1,384,128"]);
    check("").exits(0);
    assert!(check("avx2,portable").exits(1).stdout.contains("cannot run"));
    write_table(work.path(), "portable_gone", ["1,384,128"]);
    assert!(check("").exits(1).stdout.contains("cannot run"));
}

#[test]
fn nothing_to_check_is_not_a_pass() {
    let work = workspace();
    fs::write(work.path().join("empty.csv"), "M,N,K\n").unwrap();
    fs::write(work.path().join("awq.json"), DENSE.replace('}', r#", "quantization_config": {"quant_method": "awq"}}"#))
        .unwrap();
    coverage(work.path(), &format!("-i empty.csv {OURS}")).exits(2);
    coverage(work.path(), &format!("awq.json {OURS}")).exits(2);
    assert!(coverage(work.path(), ". --gfx h100 --cu-num 132").exits(2).stderr.contains("--gfx h100"));
}

#[test]
fn a_layer_that_the_engine_quantises_despite_the_config_is_checked() {
    let work = workspace();
    let settings = r#", "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128],
                        "modules_to_not_convert": ["mlp"]}}"#;
    fs::write(work.path().join("config.json"), DENSE.replace('}', settings)).unwrap();
    write_table(work.path(), &cpu_kernel(), ["1,384,128", "1,128,128"]);
    let check = |flags| coverage(work.path(), &format!(". --max-tokens 1 --tables tables {OURS}{flags}"));
    assert!(check("").exits(1).stdout.contains("mlp.down_proj"));
    check(" --engine sglang").exits(0);
    check(" --engine sglang --all-layers").exits(1);
}

#[test]
fn beside_fp8_blocks_other_layers_fail_only_on_request_but_quantised_ones_are_listed() {
    let work = workspace();
    let group = |target, weights| json!({"targets": [target], "weights": weights, "input_activations": {}});
    let mut config: Value = serde_json::from_str(DENSE).unwrap();
    config["quantization_config"] = json!({"quant_method": "compressed-tensors", "config_groups": {
        "blocks": group("re:.*self_attn.*", json!({"type": "float", "block_structure": [128, 128]})),
        "rows": group("re:.*down_proj", json!({"type": "float", "strategy": "channel"})),
    }});
    fs::write(work.path().join("config.json"), config.to_string()).unwrap();
    write_table(work.path(), &cpu_kernel(), ["1,384,128", "1,128,128"]);
    let check = |flags| coverage(work.path(), &format!(". --max-tokens 1 --tables tables {OURS}{flags}"));
    let ran = check(" -o out").exits(0);
    assert!(ran.stdout.contains("mlp.down_proj (not required)") && !ran.stdout.contains("gate_up"), "{}", ran.stdout);
    let lists: Vec<_> = fs::read_dir(work.path().join("out")).unwrap().map(|list| list.unwrap().file_name()).collect();
    assert_eq!(lists, ["a8w8_untuned_gemm.csv"]);
    assert_eq!(ranges(&check(" --all-layers --format json").exits(1)), vec![json!([1, 1, "default"]); 2]);
    assert!(check(" --weights fp8_channel").exits(1).stdout.contains("0/4 layers tuned"));
    assert!(check(" --weights bf16").exits(2).stderr.contains("--all-layers takes them too"));
}

#[test]
fn a_16_bit_layer_with_no_row_in_aiters_tables_fails_only_on_request() {
    let work = workspace();
    let header = "gfx,cu_num,M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle,libtype,solidx,splitK,us,kernelName";
    let row = "gfx950,256,16,384,128,False,torch.bfloat16,torch.bfloat16,False,False,asm,0,0,1,k";
    fs::write(work.path().join("tables/bf16_tuned_gemm.csv"), format!("{header}\n{row}\n")).unwrap();
    let check =
        |flags| coverage(work.path(), &format!(". --weights bf16 --max-tokens 16 --tables tables {AMD}{flags}"));
    let ran = check(" -o none").exits(0);
    assert!(ran.stdout.contains("1/4 16-bit or batched layers tuned"), "{}", ran.stdout);
    assert_eq!(fs::read_dir(work.path().join("none")).unwrap().count(), 0);
    assert_eq!(ranges(&check(" --format json").exits(0)).len(), 0);
    assert_eq!(ranges(&check(" --format json --all-layers -o all").exits(1)), vec![json!([1, 16, "miss"]); 3]);
    assert!(work.path().join("all/bf16_untuned_gemm.csv").is_file());
}

#[test]
fn a_warning_says_where_aiters_other_rules_would_answer_differently() {
    let work = workspace();
    write_table(work.path(), &cpu_kernel(), ["16,384,128"]);
    for command in ["coverage -i list.csv", "lookup --m 1 --n 384 --k 128"] {
        let ask = |rules| {
            let arguments = format!("{command} --tables tables {AMD}{rules}");
            run(tilehone().current_dir(&work).args(arguments.split(' ')))
        };
        assert!(ask("").exits(0).stderr.contains("--aiter-rules later answers differently"));
        assert!(ask(" --aiter-rules later").exits(1).stderr.contains("--aiter-rules e404860 answers differently"));
    }
    write_table(work.path(), &cpu_kernel(), ["1,384,128"]);
    assert_eq!(coverage(work.path(), &format!("-i list.csv --tables tables {AMD}")).exits(0).stderr, "");
}

#[shared_test]
fn kimi_as_published_has_an_answer_for_every_layer_on_gfx950(shared: &Path) {
    let ran = coverage(shared, &format!("models/Kimi-K2.5 --tp 8 {AMD} --tables aiter/configs"));
    let experts = ran.stdout.lines().find(|line| line.starts_with("experts: ")).expect(&ran.stdout);
    assert!(experts.contains("model_dim=7168 inter_dim=256 expert=384 topk=8") && experts.contains("int4"));
    for layer in ["attn.fused_qkv_a_proj", "attn.q_b_proj", "attn.o_proj", "mlp.down_proj", "shared.down_proj"] {
        assert!(ran.stdout.contains(&format!("{layer} (not required): ")), "{layer}: {}", ran.stdout);
    }
    assert!(!ran.stderr.contains("not checked"), "{}", ran.stderr);
}

#[shared_test]
fn kimi_is_covered_only_after_its_bring_up(shared: &Path) {
    let bring_ups = shared.join("bring-ups");
    let model = "../models/Kimi-K2.5 --tp 2 --fuse-shared --weights mxfp4 --activations mxfp4";
    for source in ["-i kimi_tp2_untuned_fmoe.csv", model] {
        let before = coverage(&bring_ups, &format!("{source} {AMD} --tables kimi-tp2/before")).exits(1);
        assert!(before.stdout.contains("M 1 to 32768: miss; the nearest key is"), "{}", before.stdout);
        coverage(&bring_ups, &format!("{source} {AMD} --tables kimi-tp2/after")).exits(0);
    }
}
