//! `--from-log`.

use std::fs;
use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use tempfile::tempdir;

use crate::shapes::{CONFIG, shapes, utf16};
use crate::support::{run, tilehone};

const MISS: &str = "[aiter] shape is M:3, N:512, K:256, not found tuned config in \
                    /tmp/aiter_configs/a8w8_blockscale_tuned_gemm.csv, will use default config!";
const LISTED: &str = "layer,N,K\na8w8_blockscale,512,256\n";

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
        assert_eq!(ran.stdout, LISTED);
    }
}

#[test]
fn a_lookup_is_read_wherever_it_lies_in_a_long_line() {
    let work = tempdir().unwrap();
    for mark in [1 << 20, (1 << 20) - (16 << 10), 2 << 20] {
        for before in [0, 1, 15, 40, MISS.len() - 1] {
            let line = format!("{}{MISS}{}", "#".repeat(mark - before), "#".repeat(1 << 16));
            fs::write(work.path().join("log"), line).unwrap();
            let ran = run(&mut shapes(work.path(), "--from-log log --list gemm")).exits(0);
            assert_eq!((&*ran.stdout, &*ran.stderr), (LISTED, ""), "{before} bytes before {mark}");
        }
    }
}

#[test]
fn a_compressed_log_is_read_or_the_cause_is_named() {
    let work = tempdir().unwrap();
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    writeln!(encoder, "{MISS}").unwrap();
    let gzipped = encoder.finish().unwrap();
    let read = |bytes: &[u8]| {
        fs::write(work.path().join("log"), bytes).unwrap();
        run(&mut shapes(work.path(), "--from-log log --list gemm"))
    };
    assert_eq!(read(&gzipped.repeat(2)).exits(0).stdout, LISTED);
    assert!(read(&gzipped[..60]).exits(2).stderr.contains("log: the gzip data is damaged or cut short"));
    assert!(read(b"\x28\xb5\x2f\xfd....").exits(2).stderr.contains("pipe it from `zstdcat`"));
}

#[test]
fn an_engines_own_warnings_give_shapes_and_the_model_completes_them() {
    let work = tempdir().unwrap();
    let line = |sizes| {
        format!(
            "WARNING [fp8_utils.py:1] Performance might be sub-optimal! Config file not found at \
             /vllm/configs/{sizes},device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128].json\n"
        )
    };
    fs::write(work.path().join("log"), line("N=512,K=256") + &line("E=5,N=64")).unwrap();
    fs::write(work.path().join("config.json"), CONFIG).unwrap();
    let read = |name: &str| fs::read_to_string(work.path().join(name)).unwrap();

    let alone = run(&mut shapes(work.path(), "--from-log log --max-tokens 2 -o out")).exits(0);
    assert!(alone.stderr.contains("inter_dim=64 expert=5 gives no model_dim or topk"), "{}", alone.stderr);
    assert_eq!(read("out/a8w8_blockscale_untuned_gemm.csv"), "M,N,K\n1,512,256\n2,512,256\n");
    run(&mut shapes(work.path(), ". --from-log log --max-tokens 2 -o out")).exits(0);
    assert!(read("out/untuned_fmoe.csv").contains("\n2,256,64,5,3,ActivationType.Silu,"));

    // A check that left out the experts could pass wrongly.
    let arguments = "coverage --from-log log --gfx x86_avx2 --cu-num 3";
    run(tilehone().current_dir(&work).args(arguments.split(' '))).exits(2);
}

#[test]
fn a_lookup_in_an_unknown_family_goes_to_no_list() {
    let work = tempdir().unwrap();
    let foreign = MISS.replace("N:512", "N:64").replace("blockscale", "blockscale_mxscale_bpreshuffle");
    fs::write(work.path().join("log"), format!("{MISS}\n{foreign}\n")).unwrap();
    let ran = run(&mut shapes(work.path(), "--from-log log --list gemm")).exits(0);
    assert_eq!(ran.stdout, LISTED);
    assert!(ran.stderr.contains("log:2: `a8w8_blockscale_mxscale_bpreshuffle_tuned_gemm.csv`"), "{}", ran.stderr);
}
