//! `tilehone shapes`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::tempdir;
use tilehone_testing::shared_test;

use crate::support::{run, tilehone};

pub const CONFIG: &str = r#"{"architectures": ["MixtralForCausalLM"], "hidden_size": 256, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 128,
    "num_local_experts": 4, "num_experts_per_tok": 2}"#;
pub const GEMMS: &str = "layer,N,K\nattn.qkv_proj,512,256\nattn.o_proj,256,256\n";

pub fn shapes(folder: &Path, arguments: &str) -> Command {
    let mut command = tilehone();
    command.current_dir(folder).env("HF_HUB_OFFLINE", "1").env("HF_HOME", folder).env_remove("HF_HUB_CACHE");
    command.arg("shapes").args(arguments.split(' '));
    command
}

pub fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

/// The rows of an `expected` file by model and TP degree.
fn expected(path: &Path) -> BTreeMap<(String, String), BTreeSet<String>> {
    let mut rows: BTreeMap<_, BTreeSet<String>> = BTreeMap::new();
    for line in fs::read_to_string(path).unwrap().lines().skip(1) {
        let [model, tp, rest] = line.splitn(3, ',').collect::<Vec<_>>()[..] else { panic!("{line}") };
        rows.entry((model.into(), tp.into())).or_default().insert(rest.into());
    }
    rows
}

#[shared_test]
fn real_configs_give_exactly_the_expected_linear_layers(shared: &Path) {
    let models = shared.join("models");
    for ((model, tp), wanted) in expected(&models.join("expected.csv")) {
        let ran = run(&mut shapes(&models, &format!("{model} --tp {tp} --list gemm"))).exits(0);
        assert_eq!(ran.stdout.lines().skip(1).map(String::from).collect::<BTreeSet<_>>(), wanted, "{model} TP{tp}");
    }
}

#[shared_test]
fn real_configs_give_exactly_the_expected_experts(shared: &Path) {
    let models = shared.join("models");
    for ((model, tp), wanted) in expected(&models.join("expected_moe.csv")) {
        let rows = |flag| run(&mut shapes(&models, &format!("{model} --tp {tp} --list moe{flag}"))).stdout;
        let found = ["", " --fuse-shared"].into_iter().filter_map(|flag| rows(flag).lines().nth(1).map(String::from));
        assert_eq!(found.collect::<BTreeSet<_>>(), wanted, "{model} TP{tp}");
    }
}

#[shared_test]
fn kimis_config_gives_the_list_of_its_bring_up(shared: &Path) {
    let (models, list) = (shared.join("models"), shared.join("bring-ups/kimi_tp2_untuned_fmoe.csv"));
    let work = tempdir().unwrap();
    let flags = "Kimi-K2.5 --tp 2 --fuse-shared --weights mxfp4 --activations mxfp4 -o";
    run(shapes(&models, flags).arg(work.path())).exits(0);
    assert_eq!(fs::read_to_string(work.path().join("untuned_fmoe.csv")).unwrap(), fs::read_to_string(list).unwrap());
}

/// `scripts/retune` tunes these lists, and so decides which deployments the built-in rows cover.
#[shared_test]
fn the_repositorys_lists_hold_the_layouts_that_the_engines_recommend(shared: &Path) {
    let lists = Path::new("../../tables/model_configs");
    for (list, deployment) in [
        ("kimi_tp8", "models/Kimi-K2.5 --tp 8 --all-layers"),
        ("kimi_ep8", "models/Kimi-K2.5 --tp 8 --ep 8"),
        ("dsv4_ep8", "models/DeepSeek-V4-Pro --tp 8 --ep 8"),
        ("glm52_dp8", "models/GLM-5.2-FP8 --dp 8 --ep 8"),
        ("dsv4flash_tp4", "configs/DeepSeek-V4-Flash --tp 4"),
        ("qwen3_30b", "configs/Qwen3-30B-A3B-FP8"),
        ("gptoss", "models/gpt-oss-120b"),
    ] {
        let work = tempdir().unwrap();
        run(shapes(shared, &format!("{deployment} -o")).arg(work.path())).exits(0);
        for card in ["sm90_h100", "sm90_h200"] {
            let coverage = format!("coverage {deployment} --gfx {card} --cu-num 132");
            run(tilehone().current_dir(shared).args(coverage.split(' '))).exits(0);
        }
        for entry in fs::read_dir(work.path()).unwrap().map(Result::unwrap) {
            let family = entry.file_name().into_string().unwrap();
            // Expert parallelism leaves the linear layers as they are at TP8.
            let list = if family.contains("gemm") { list.replace("ep8", "tp8") } else { list.into() };
            let [wanted, listed] =
                [entry.path(), lists.join(format!("{list}_{family}"))].map(|path| fs::read_to_string(path).unwrap());
            let missing = Vec::from_iter(wanted.lines().filter(|&row| !listed.lines().any(|other| other == row)));
            assert!(missing.is_empty(), "{list}_{family} lacks {missing:?}");
        }
    }
}

#[shared_test]
fn kimi_as_published_has_aiters_int4_keys_and_16_bit_lists_only_on_request(shared: &Path) {
    let work = tempdir().unwrap();
    let read = |name: &str| fs::read_to_string(work.path().join(name)).unwrap();
    let ran = run(shapes(shared, "models/Kimi-K2.5 --tp 8 --max-tokens 1024 -o").arg(work.path())).exits(0);
    assert!(
        ran.stdout.contains("int4, unquantized activations, silu") && ran.stdout.contains("runs 100.0%"),
        "{ran:?}"
    );
    let aiters = fs::read_to_string(shared.join("aiter/configs/model_configs/kimik2_i4_untuned_fmoe.csv")).unwrap();
    assert_eq!(read("untuned_fmoe.csv").lines().filter(|&line| aiters.lines().any(|other| other == line)).count(), 12);
    assert_eq!(fs::read_dir(work.path()).unwrap().count(), 1);

    run(shapes(shared, "models/Kimi-K2.5 --tp 8 --all-layers -o").arg(work.path())).exits(0);
    let linear = read("bf16_untuned_gemm.csv");
    assert!(linear.contains("\n64,2112,7168,False,") && linear.contains("\n1,384,7168,") && !linear.contains("\n128,"));
    assert!(read("bf16_untuned_batched_gemm.csv").starts_with("B,M,N,K\n8,1,512,128\n"));
}

#[shared_test]
fn every_published_config_is_read_with_no_warning(shared: &Path) {
    let entries = ["models", "configs"].into_iter().flat_map(|folder| fs::read_dir(shared.join(folder)).unwrap());
    let models: Vec<_> = entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()).collect();
    assert!(models.len() >= 38);
    for model in models {
        let ran = run(shapes(shared, "--all-layers").arg(&model)).exits(0);
        // This copy of Nemotron's settings lacks the field by which vLLM recognises them.
        let warnings = usize::from(model.ends_with("NVIDIA-Nemotron-3-Super-120B-A12B-FP8"));
        assert_eq!(ran.stderr.matches("warning").count(), warnings, "{model:?}: {}", ran.stderr);
    }
}

#[shared_test]
fn published_configs_have_their_engines_layers(shared: &Path) {
    for (arguments, rows) in [
        ("configs/Llama-3.1-70B-Instruct-FP8", &["attn.o_proj,N=8192 K=8192,fp8_channel,fp8_tensor,80"][..]),
        ("configs/MiniMax-M2.7", &["attn.qkv_proj,N=8192 K=3072,fp8,", "inter_dim=1536 expert=256 topk=8"]),
        ("configs/gemma-4-26B-A4B", &["mlp.down_proj,N=2816 K=2112,", "model_dim=2816 inter_dim=704 expert=128"]),
        ("configs/Gemma-4-31B-IT-NVFP4", &["attn.qkv_proj,N=20480 K=5376,", "attn.o_proj,N=5376 K=16384,"]),
        ("models/DeepSeek-V3 --tp 8 --ep 16", &["shared.gate_up_proj,N=4096 ", "shared.down_proj,N=7168 K=2048,"]),
        ("models/DeepSeek-V4-Pro --tp 16", &["shared.gate_up_proj,N=512 ", "shared.down_proj,N=7168 K=256,"]),
        ("models/Qwen3-235B-A22B-FP8 --tp 8", &["inter_dim=192 expert=128 topk=8,\"fp8, fp8 activations, silu\""]),
        ("models/Llama-3.3-70B-Instruct --engine vllm", &["attn.o_proj,N=8192 K=8192,bf16,bf16,80"]),
    ] {
        let found = run(&mut shapes(shared, &format!("{arguments} --format csv"))).exits(0).stdout;
        rows.iter().for_each(|row| assert!(found.contains(row), "{arguments} lacks {row}:\n{found}"));
    }
}

#[test]
fn the_files_beside_a_config_give_its_formats() {
    let work = tempdir().unwrap();
    let write = |name, bytes: &[u8]| fs::write(work.path().join(name), bytes).unwrap();
    let listed = || run(&mut shapes(work.path(), ". --format csv")).exits(0);
    write("config.json", CONFIG.as_bytes());
    write("hf_quant_config.json", br#"{"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}"#);
    assert!(listed().stdout.contains("attn.o_proj,N=256 K=256,fp8_channel,fp8_tensor,2\n"));

    let header = br#"{"model.layers.1.self_attn.o_proj.weight": {"dtype": "BF16", "shape": [256, 256]}}"#;
    write("model-1.safetensors", &[&(header.len() as u64).to_le_bytes()[..], header].concat());
    write("model-2.safetensors", b"version https://git-lfs.github.com/spec/v1");
    let ran = listed();
    assert!(ran.stdout.contains("fp8_tensor,1\n") && ran.stdout.contains("bf16,bf16,1\n"), "{}", ran.stdout);
    assert!(ran.stderr.contains("model-2.safetensors: it is not a safetensors file"), "{}", ran.stderr);
}

#[test]
fn the_last_line_gives_the_share_of_the_bytes() {
    let work = tempdir().unwrap();
    fs::write(work.path().join("config.json"), CONFIG).unwrap();
    // Attention has 196,608 weights, two experts as many, and the router 1,024.
    for (arguments, tokens, share) in
        [(".", "0", "0.0%"), (".", "", "50.1%"), (". --weights fp8", "0", "99.4%"), (". --weights bf16", "8", "100.0%")]
    {
        let printed = run(shapes(work.path(), arguments).env("TILEHONE_BF16_TOKENS", tokens)).exits(0).stdout;
        assert!(printed.ends_with(&format!("\ntilehone runs {share} of the weight bytes that one token reads\n")));
    }
}

#[test]
fn a_tuned_table_is_never_taken_for_a_list() {
    let work = tempdir().unwrap();
    let table = "gfx,cu_num,M,N,K,libtype,kernelId,splitK,us,kernelName\ngfx950,256,1,64,128,ck,0,0,1,k\n";
    fs::write(work.path().join("config.json"), CONFIG.replace("experts", "other")).unwrap();
    fs::create_dir(work.path().join("out")).unwrap();
    for (place, file) in [("rows.csv", "rows.csv"), ("out", "out/a8w8_blockscale_untuned_gemm.csv")] {
        fs::write(work.path().join(file), table).unwrap();
        let ran = run(&mut shapes(work.path(), &format!(". -o {place}"))).exits(2);
        assert!(ran.stderr.contains(file) && ran.stderr.contains("tuned table"), "{}", ran.stderr);
        assert_eq!(fs::read_to_string(work.path().join(file)).unwrap(), table);
    }
}

#[test]
fn a_configs_text_cannot_steer_the_terminal_or_start_a_line() {
    let work = tempdir().unwrap();
    let fields = r#"{"x_dim\u001b[2J\nforged": 3, "hidden_act": "\u001b\nforged",
                     "quantization_config": {"quant_method": "=\u001b\nforged"},"#;
    let config = CONFIG.replacen('{', fields, 1).replace("ForCausalLM", "\\u001b\\nforged");
    fs::write(work.path().join("config.json"), config).unwrap();
    for arguments in [".", ". --format csv", ". --weights fp8"] {
        let ran = run(&mut shapes(work.path(), arguments)).exits(0);
        let text = ran.stdout + &ran.stderr;
        assert!(text.contains("forged") && !text.contains('\u{1b}') && !text.contains("\nforged"), "{text}");
    }
}

#[test]
fn lists_hold_powers_of_two_and_keep_earlier_rows() {
    let work = tempdir().unwrap();
    let read = |name: &str| fs::read_to_string(work.path().join("out").join(name)).unwrap();
    fs::write(work.path().join("config.json"), CONFIG).unwrap();
    let ran = run(&mut shapes(work.path(), ". --max-tokens 2 -o out")).exits(0);
    assert!(ran.stderr.contains("for up to 64 tokens: attn.qkv_proj, attn.o_proj, router;"), "{}", ran.stderr);
    let first = "M,N,K\n1,512,256\n2,512,256\n1,256,256\n2,256,256\n";
    assert_eq!(read("a8w8_blockscale_untuned_gemm.csv"), first);
    assert!(read("untuned_fmoe.csv").ends_with(
        "\n2,256,128,4,2,ActivationType.Silu,torch.bfloat16,torch.float8_e4m3fn,torch.float8_e4m3fn,\
         QuantType.per_1x128,1,0\n"
    ));
    run(&mut shapes(work.path(), ". --max-tokens 3 -o out")).exits(0);
    assert_eq!(read("a8w8_blockscale_untuned_gemm.csv"), format!("{first}4,512,256\n4,256,256\n"));
    run(&mut shapes(work.path(), ". --max-tokens 2 -o out --preshuffle")).exits(0);
    assert_eq!(read("a8w8_blockscale_bpreshuffle_untuned_gemm.csv"), first);
}

#[test]
fn a_config_as_windows_saves_it_reads_like_a_clean_one() {
    let work = tempdir().unwrap();
    for bytes in [format!("\u{feff}{CONFIG}").into_bytes(), utf16(&CONFIG.replace('\n', "\r\n"))] {
        fs::write(work.path().join("config.json"), bytes).unwrap();
        assert_eq!(run(&mut shapes(work.path(), "config.json --list gemm")).exits(0).stdout, GEMMS);
    }
}

#[test]
fn errors_name_the_file_and_the_field() {
    let work = tempdir().unwrap();
    fs::write(work.path().join("config.json"), CONFIG).unwrap();
    fs::write(work.path().join("cut.json"), &CONFIG[..100]).unwrap();
    for (arguments, wanted) in [
        ("config.json --tp 3", "config.json: `num_attention_heads` is 4, which --tp 3 does not divide"),
        ("config.json --tp 0", "--tp is 0"),
        ("cut.json", "line 2"),
        ("absent/", "absent/"),
        ("owner/absent", "HF_HUB_OFFLINE"),
        ("--from-log config.json", "no line shows a lookup"),
        ("--from-log config.json --tp 2", "cannot be used with"),
        ("config.json -o one.csv", "give -o a folder"),
    ] {
        let ran = run(&mut shapes(work.path(), arguments)).exits(2);
        assert!(ran.stderr.contains(wanted), "{arguments}: {}", ran.stderr);
    }
}
