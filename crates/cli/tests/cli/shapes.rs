//! `tilehone shapes`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use tempfile::tempdir;

use crate::support::{run, shared, tilehone};

pub const CONFIG: &str = r#"{"architectures": ["MixtralForCausalLM"], "hidden_size": 256, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 128,
    "num_local_experts": 4, "num_experts_per_tok": 2}"#;
const GEMMS: &str = "layer,N,K\nattn.qkv_proj,512,256\nattn.o_proj,256,256\n";
const MISS: &str = "[aiter] shape is M:3, N:512, K:256, not found tuned config in \
                    /tmp/aiter_configs/a8w8_blockscale_tuned_gemm.csv, will use default config!";

fn shapes(folder: &Path, arguments: &str) -> Command {
    let mut command = tilehone();
    command.current_dir(folder).env("HF_HUB_OFFLINE", "1").env("HF_HOME", folder).env_remove("HF_HUB_CACHE");
    command.arg("shapes").args(arguments.split(' '));
    command
}

fn utf16(text: &str) -> Vec<u8> {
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

#[test]
fn real_configs_give_exactly_the_expected_linear_layers() {
    let Some(models) = shared("models") else { return };
    for ((model, tp), wanted) in expected(&models.join("expected.csv")) {
        let ran = run(&mut shapes(&models, &format!("{model} --tp {tp} --list gemm"))).exits(0);
        assert_eq!(ran.stdout.lines().skip(1).map(String::from).collect::<BTreeSet<_>>(), wanted, "{model} TP{tp}");
    }
}

#[test]
fn real_configs_give_exactly_the_expected_experts() {
    let Some(models) = shared("models") else { return };
    for ((model, tp), wanted) in expected(&models.join("expected_moe.csv")) {
        let rows = |flag| run(&mut shapes(&models, &format!("{model} --tp {tp} --list moe{flag}"))).stdout;
        let found = ["", " --fuse-shared"].into_iter().filter_map(|flag| rows(flag).lines().nth(1).map(String::from));
        assert_eq!(found.collect::<BTreeSet<_>>(), wanted, "{model} TP{tp}");
    }
}

#[test]
fn kimis_config_gives_the_list_of_its_bring_up() {
    let (Some(models), Some(list)) = (shared("models"), shared("bring-ups/kimi_tp2_untuned_fmoe.csv")) else { return };
    let work = tempdir().unwrap();
    let as_stored = run(shapes(&models, "Kimi-K2.5 --tp 2 -o").arg(work.path())).exits(2);
    assert!(as_stored.stderr.contains("experts (stored in INT4"), "{}", as_stored.stderr);
    let flags = "Kimi-K2.5 --tp 2 --fuse-shared --weights mxfp4 --activations mxfp4 -o";
    run(shapes(&models, flags).arg(work.path())).exits(0);
    assert_eq!(fs::read_to_string(work.path().join("untuned_fmoe.csv")).unwrap(), fs::read_to_string(list).unwrap());
}

#[test]
fn lists_hold_powers_of_two_and_keep_earlier_rows() {
    let work = tempdir().unwrap();
    let read = |name: &str| fs::read_to_string(work.path().join("out").join(name)).unwrap();
    fs::write(work.path().join("config.json"), CONFIG).unwrap();
    let ran = run(&mut shapes(work.path(), ". --max-tokens 2 -o out")).exits(0);
    assert!(ran.stderr.contains("not run by tilehone: router, lm_head"), "{}", ran.stderr);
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

#[test]
fn a_name_is_found_in_the_hugging_face_cache() {
    let work = tempdir().unwrap();
    let repository = work.path().join("hub/models--owner--tiny");
    for (path, text) in [("refs/main", "abc"), ("snapshots/abc/config.json", CONFIG)] {
        fs::create_dir_all(repository.join(path).parent().unwrap()).unwrap();
        fs::write(repository.join(path), text).unwrap();
    }
    assert_eq!(run(&mut shapes(work.path(), "owner/tiny --list gemm")).exits(0).stdout, GEMMS);
}

#[test]
fn a_name_that_is_not_cached_is_downloaded() {
    let work = tempdir().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let hub = std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let request: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{CONFIG}", CONFIG.len()).unwrap();
        request
    });
    let mut command = shapes(work.path(), "owner/tiny@v2 --list gemm");
    command.env_remove("HF_HUB_OFFLINE").envs([
        ("HF_ENDPOINT", &*endpoint),
        ("HF_TOKEN", "made-up"),
        ("no_proxy", "*"),
    ]);
    assert_eq!(run(&mut command).exits(0).stdout, GEMMS);
    let request = hub.join().unwrap();
    assert_eq!(request[0], "GET /owner/tiny/resolve/v2/config.json HTTP/1.1");
    assert!(request.contains(&"Authorization: Bearer made-up".into()), "{request:?}");
}

#[test]
fn a_logs_shapes_go_to_their_families_lists() {
    let work = tempdir().unwrap();
    let hit = "shape is M:8, N:512, K:256, found padded_M: 16, N:512, K:256 is tuned on cu_num = 256 in \
               a8w8_blockscale_tuned_gemm.csv , kernel name is k!";
    let fp4 = MISS.replace("a8w8", "a4w4");
    fs::write(work.path().join("log"), format!("(rank 0) {MISS}\n{MISS}\n{hit}\n{}\n{fp4}", &MISS[..40])).unwrap();
    let read = |name: &str| fs::read_to_string(work.path().join(name)).unwrap();

    let ran = run(&mut shapes(work.path(), "--from-log log -o all")).exits(0);
    assert!(ran.stderr.contains("log:4: cannot read the lookup"), "{}", ran.stderr);
    assert_eq!(read("all/a8w8_blockscale_untuned_gemm.csv"), "M,N,K\n3,512,256\n8,512,256\n");
    assert_eq!(read("all/aiter/a4w4_blockscale_untuned_gemm.csv"), "M,N,K\n3,512,256\n");
    run(&mut shapes(work.path(), "--from-log log --misses-only -o missed")).exits(0);
    assert_eq!(read("missed/a8w8_blockscale_untuned_gemm.csv"), "M,N,K\n3,512,256\n");
    run(&mut shapes(work.path(), "--from-log log --max-tokens 2 -o every")).exits(0);
    assert_eq!(read("every/a8w8_blockscale_untuned_gemm.csv"), "M,N,K\n1,512,256\n2,512,256\n");
}

#[test]
fn a_log_may_hold_other_encodings_binary_noise_and_endless_progress_bars() {
    let work = tempdir().unwrap();
    let bar = "\r 50%|#####     |".repeat((1 << 20) / 17 - 2);
    for bytes in [utf16(MISS), [b"\0\xff\xfe\n", MISS.as_bytes()].concat(), format!("{bar}\r{MISS}{bar}").into_bytes()]
    {
        fs::write(work.path().join("log"), bytes).unwrap();
        let ran = run(&mut shapes(work.path(), "--from-log log --list gemm")).exits(0);
        assert_eq!(ran.stdout, "layer,N,K\na8w8_blockscale,512,256\n");
    }
}
