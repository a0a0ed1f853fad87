//! Every form of lookup line.

use proptest::prelude::*;
use tilehone_models::parse_log_line;

const KEY: &str = "512, 4096, 256, 513, 11, <ActivationType.Silu: 0>, 'torch.bfloat16', 'torch.float8_e4m3fn', \
                   'torch.float8_e4m3fn', 'QuantType.per_1x128', True, False";
const CELLS: &str = "512,4096,256,513,11,ActivationType.Silu,torch.bfloat16,torch.float8_e4m3fn,torch.float8_e4m3fn,\
                     QuantType.per_1x128,1,0";

fn read(line: &str) -> Vec<String> {
    let describe = |sighting: tilehone_models::Sighting| {
        let cells: Vec<String> = sighting.key.into_iter().map(|(_, cell)| cell).collect();
        format!("{} {} {}", sighting.family, cells.join(","), if sighting.tuned { "hit" } else { "miss" })
    };
    parse_log_line(line).into_iter().map(|found| found.map_or("unreadable".into(), describe)).collect()
}

/// Lines, each with what it says.
fn examples() -> Vec<(String, String)> {
    let (query, found) = ("M:3, N:512, K:7168", "found padded_M: 16, N:512, K:7168 is tuned");
    let file = |family: &str| format!("/tmp/bpreshuffle a4w4/{family}_tuned_gemm.csv");
    let miss = |family: &str| format!("not found tuned config in {}, will use default config!", file(family));
    let hit = |family: &str| format!("{found} on cu_num = 256 in {}", file(family));
    let mut lines = Vec::new();
    let mut gemm = |family: &str, cells: &str, hit: String, miss: String| {
        lines.push((hit, format!("{family}_tuned_gemm 3,512,7168{cells} hit")));
        lines.push((miss, format!("{family}_tuned_gemm 3,512,7168{cells} miss")));
    };
    for (family, tail) in [
        ("a8w8_blockscale", " , kernel name is k!"),
        ("a8w8_blockscale_bpreshuffle", " , kernel name is k!"),
        ("a4w4_blockscale", ", kernel name is k, splitK is 0!"),
    ] {
        gemm(
            family,
            "",
            format!("shape is {query}, {}{tail}", hit(family)),
            format!("shape is {query}, {}", miss(family)),
        );
    }
    for (family, libtype) in [("a8w8", ""), ("a8w8_bpreshuffle", " libtype is ck!")] {
        gemm(
            family,
            ",torch.int8",
            format!(
                "shape {query} q_dtype_w:torch.int8, {found}, in {}!{libtype} kernelName is k (kernelId 1)!",
                file(family)
            ),
            format!("shape is {query}, q_dtype_w:torch.int8, {}", miss(family)),
        );
    }
    let types = "dtype='torch.bfloat16' otype='torch.float32' bias=True, scaleAB=False, bpreshuffle=False";
    gemm(
        "bf16",
        ",True,torch.bfloat16,torch.float32,False,False",
        format!("shape is {query} {types} {}, libtype is asm, kernel name is k", hit("bf16")),
        format!("shape is {query} {types}, {} using torch solution:0", miss("bf16")),
    );
    let old_key = KEY.replace("<ActivationType.Silu: 0>", "'ActivationType.Silu'");
    for key in [format!("('gfx950', 256, {KEY})"), format!("(256, {old_key})"), format!("({old_key})")] {
        for (message, outcome) in [
            (format!("using 1stage xbf16 (kernelName1='a', kernelName2=nan) for {key} "), "hit"),
            (format!("using 2stage default for {key} "), "miss"),
            (format!("no tuned FlyDSL config for {key}, using heuristic FlyDSL fallback (kn1='a', kn2='b')"), "miss"),
        ] {
            lines.push((format!("[fused_moe] {message}"), format!("tuned_fmoe {CELLS} {outcome}")));
        }
    }
    let columns =
        "token model_dim inter_dim expert topk act_type dtype q_dtype_a q_dtype_w q_type use_g1u1 doweight_stage1";
    let moe: Vec<_> = columns.split(' ').zip(CELLS.split(',')).map(|(name, cell)| format!("{name}={cell}")).collect();
    for (family, fields, cells) in
        [("a8w8_blockscale_tuned_gemm", "M=3 N=512 K=7168", "3,512,7168"), ("tuned_fmoe", &moe.join(" "), CELLS)]
    {
        for (opening, outcome) in [("untuned step=nearest", "miss"), ("tuned step=padded", "hit")] {
            let line = format!("[tilehone] {opening} gfx=sm90_h100 cu_num=132 family={family} {fields} kernel=k");
            lines.push((line, format!("{family} {cells} {outcome}")));
        }
    }
    let folder = "/opt/engine/configs";
    let device = "device_name=NVIDIA_H200,dtype=fp8_w8a8";
    for block in ["[128,128]", "[128, 128]"] {
        let gemm = format!("{folder}/N=7168,K=2048,{device},block_shape={block}.json");
        let moe = format!("{folder}/E=256,N=192,{device},block_shape={block}.json");
        let warning = "Performance might be sub-optimal! Config file not found at";
        for (line, wanted) in [
            (format!("Using default W8A8 Block FP8 kernel config. {warning} {gemm}"), "7168,2048 miss"),
            (format!("Using configuration from {gemm} for W8A8 Block FP8 kernel."), "7168,2048 hit"),
        ] {
            lines.push((line, format!("a8w8_blockscale_tuned_gemm {wanted}")));
        }
        for (line, outcome) in [
            (format!("Using default MoE config. {warning} {moe}"), "miss"),
            (format!("Using default MoE kernel config. {warning} {moe}, you can create them with a script"), "miss"),
            (format!("Using MoE kernel config from {moe}."), "hit"),
        ] {
            lines.push((line, format!("tuned_fmoe 192,256 {outcome}")));
        }
    }
    lines
}

#[test]
fn every_form_is_read_behind_any_prefix() {
    for prefix in ["", "[aiter] ", "\x1b[1;36m(Worker_TP3 pid=81)\x1b[0;0m [aiter] ", "[10:02:03 AM: K:8] [aiter] "] {
        for (line, wanted) in examples() {
            assert_eq!(read(&format!("{prefix}{line}")), [wanted], "{line}");
        }
    }
}

#[test]
fn no_break_spaces_read_as_spaces() {
    for (line, wanted) in examples() {
        assert_eq!(read(&line.replace(' ', "\u{a0}")), [wanted], "{line}");
    }
}

#[test]
fn messages_that_share_a_line_are_all_read() {
    let (lines, wanted): (Vec<_>, Vec<_>) = examples().into_iter().unzip();
    assert_eq!(read(&lines.join("[aiter] ")), wanted);
}

#[test]
fn other_lines_say_nothing() {
    assert!(read("run_1stage = False, xbf16 = False, ksplit = 0 q_type = QuantType.per_1x128 block_m = 16").is_empty());
}

#[test]
fn a_table_of_no_family_is_pointed_out() {
    let found = parse_log_line("shape is M:1, N:2, K:3, not found tuned config in /x/my.csv, will use default config!");
    assert_eq!(found[0].as_ref().unwrap().unfamiliar_table.as_deref(), Some("my.csv"));
}

#[test]
fn a_lookup_of_another_family_is_not_filed_under_one_of_ours() {
    for (line, named) in [
        (
            "shape is M:1, N:2, K:3, not found tuned config in /x/a8w8_blockscale_mxscale_bpreshuffle_tuned_gemm.csv, \
             will use default config!",
            "`a8w8_blockscale_mxscale_bpreshuffle_tuned_gemm.csv` is a table of a family",
        ),
        (
            "Config file not found at /x/N=64,K=128,device_name=H,dtype=int8_w8a8,block_shape=[128,128].json",
            "is for a GEMM that is not FP8 in 128x128 blocks",
        ),
    ] {
        let error = parse_log_line(line).remove(0).unwrap_err().to_string();
        assert!(error.contains(named), "{error}");
    }
}

#[test]
fn a_line_cut_short_never_gives_another_shape() {
    for (line, wanted) in examples() {
        for end in 0..line.len() {
            let found = read(&line[..end]);
            assert!(found.iter().all(|found| found == "unreadable" || *found == wanted), "{}: {found:?}", &line[..end]);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(4), ..ProptestConfig::default() })]

    #[test]
    fn damaged_lines_give_only_cells_that_need_no_quoting(
        (line, _) in prop::sample::select(examples()),
        at in any::<prop::sample::Index>(),
        damage in ".{0,6}",
    ) {
        let (before, after) = line.split_at(at.index(line.len()));
        for sighting in parse_log_line(&format!("{before}{damage}{after}")).into_iter().flatten() {
            for (_, cell) in sighting.key {
                prop_assert!(!cell.is_empty() && cell.chars().all(|c| c.is_ascii_alphanumeric() || "._".contains(c)));
            }
        }
    }
}
