//! The keys and tables of each weight format.

use std::fs;

use tilehone_core::*;
use tilehone_tables::check::{Rule, check_against};
use tilehone_tables::{Family, Key, Recorder, Step, Table, Tables, Writer, diff, merge, shapes};

use crate::support::*;

const BF16_KEY: &str = "M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle";

fn linear(m: usize, weights: WeightFormat, batch: usize) -> Problem {
    Problem::Gemm(GemmProblem { weights, batch, ..GemmProblem::fp8(m, 512, 256, WeightLayout::Plain) })
}

/// A problem of each family of linear layers, with its family's list.
fn linear_layers(m: usize) -> [(Problem, &'static str, String); 4] {
    let flags = "False,torch.bfloat16,torch.bfloat16,False,False";
    [
        (linear(m, WeightFormat::Unquantized, 1), "bf16_untuned_gemm", format!("{BF16_KEY}\n{m},512,256,{flags}\n")),
        (
            linear(m, WeightFormat::Fp8Channel, 1),
            "a8w8_untuned_gemm",
            format!("M,N,K,q_dtype_w\n{m},512,256,torch.float8_e4m3fn\n"),
        ),
        (linear(m, WeightFormat::Unquantized, 8), "bf16_untuned_batched_gemm", format!("B,M,N,K\n8,{m},512,256\n")),
        (
            linear(m, WeightFormat::Fp8, 2),
            "batched_gemm_a8w8_blockscale_mxscale_untuned",
            format!("b,m,n,k\n2,{m},512,256\n"),
        ),
    ]
}

fn rules_broken(name: &str, text: &str) -> Vec<Rule> {
    let report = check_against(&tree(&[(name, text)]), &tree(&[(GEMM_FILE, gemm_text(&[]))]), &[&Registry], false);
    report.unwrap().findings.into_iter().map(|finding| finding.rule).collect()
}

fn read_list(name: &str, text: &str, weights: Option<WeightFormat>) -> Result<Vec<Problem>> {
    let folder = tempfile::tempdir().unwrap();
    let listed = shapes::read_problems_as(&[write(folder.path(), name, text)], false, weights)?;
    Ok(listed.into_iter().map(|(problem, _)| problem).collect())
}

#[test]
fn experts_have_aiter_s_spellings() {
    let spelled = |weights: WeightFormat, dtype, activation| {
        let problem =
            MoeProblem { weights, activations: weights.activations()[0], dtype, activation, ..moe(1, 384, 8) };
        Vec::from_iter(Key::from(&Problem::Moe(problem)).cells().skip(5).take(5).map(|(_, cell)| cell)).join(",")
    };
    assert_eq!(
        spelled(WeightFormat::Int4, Dtype::Bf16, Activation::Silu),
        "ActivationType.Silu,torch.bfloat16,torch.bfloat16,torch.int4,QuantType.per_1x32"
    );
    assert_eq!(
        spelled(WeightFormat::Nvfp4, Dtype::Bf16, Activation::GeluTanh),
        "ActivationType.GeluTanh,torch.bfloat16,torch.bfloat16,torch.float4_e2m1fn_x2,QuantType.per_1x16"
    );
    assert_eq!(
        spelled(WeightFormat::Fp8Channel, Dtype::Bf16, Activation::Situv2),
        "ActivationType.Situv2,torch.bfloat16,torch.float8_e4m3fn,torch.float8_e4m3fn,QuantType.per_Token"
    );
    assert_eq!(
        spelled(WeightFormat::Unquantized, Dtype::F16, Activation::Silu),
        "ActivationType.Silu,torch.float16,torch.float16,torch.float16,QuantType.No"
    );
}

#[test]
fn a_recorded_linear_layer_reads_back_from_its_family_s_list() {
    for (problem, name, text) in linear_layers(4) {
        let folder = tempfile::tempdir().unwrap();
        let recorder = Recorder::new(folder.path());
        for tokens in [3, 4] {
            recorder.record(&Tables::default(), &h100(), &problem.with_tokens(tokens)).unwrap();
        }
        assert_eq!(fs::read_to_string(folder.path().join(format!("{name}.csv"))).unwrap(), text);
        assert_eq!(read_list(&format!("model_{name}.csv"), &text, None), Ok(vec![problem]));
    }
}

#[test]
fn a_saved_row_passes_the_check_and_serves_only_its_own_format_and_device_under_any_file_name() {
    for (problem, ..) in linear_layers(16) {
        let (folder, family) = (tempfile::tempdir().unwrap(), Family::of(&problem));
        for name in [format!("{family}.csv"), "out.csv".into()] {
            let path = folder.path().join(&name);
            for us in [12.0, 9.0] {
                let rows = [measured(problem, "wgmma_a", us), measured(problem, "mma_a", 20.0)];
                Writer::new(&path, family, true).unwrap().save(&rows, &Registry).unwrap();
            }
            let tables = Tables::read(&[&path]).unwrap();
            assert_eq!(Vec::from_iter(tables.rows().map(|row| row.us)), [Some(9.0), Some(20.0)], "{name}");
            let step = |target, problem| tables.lookup(&target, &problem, |_| true).step;
            assert_eq!(step(h100(), problem.with_tokens(5)), Step::Padded);
            assert_eq!(step(target("sm90_h100", 114), problem), Step::Borrowed);
            for other in linear_layers(16).map(|(other, ..)| other).into_iter().chain([gemm(16)]) {
                assert_eq!(step(h100(), other), if other == problem { Step::Exact } else { Step::Default });
            }
            assert_eq!(rules_broken(&format!("{family}.csv"), &fs::read_to_string(&path).unwrap()), []);
        }
    }
}

#[test]
fn our_16_bit_rows_have_one_key_whatever_their_bias_and_types_but_aiter_s_do_not() {
    let name = "bf16_tuned_gemm.csv";
    let text = |device: &str, libtype: &str, rows: &[(&str, u32)]| {
        let id = kernel_id("wgmma_a");
        let line = |&(cells, us): &(&str, u32)| {
            format!("{device},16,512,256,{cells},False,False,{libtype},{id},{us},wgmma_a\n")
        };
        format!("gfx,cu_num,{BF16_KEY},libtype,solidx,us,kernelName\n{}", String::from_iter(rows.iter().map(line)))
    };
    let rows = [("False,torch.bfloat16,torch.bfloat16", 9), ("True,torch.float16,torch.float32", 8)];
    let (ours, theirs) = (text("sm90_h100,132", "wgmma", &rows), text("gfx950,256", "asm", &rows));
    assert_eq!((rules_broken(name, &ours), rules_broken(name, &theirs)), (vec![Rule::DuplicateKey], vec![]));
    let merged = |text: &str| merge(&[table(name, text).unwrap()]).unwrap().rows;
    assert_eq!((merged(&ours), merged(&theirs)), (1, 2));
    let [old, new] = rows.map(|row| [table(name, text("sm90_h100,132", "wgmma", &[row])).unwrap()]);
    assert_eq!(diff(&old, &new).len(), 1);
    let stale = text("sm90_h100,132", "wgmma", &rows[..1]).replace(&kernel_id("wgmma_a").to_string(), "7");
    assert_eq!(rules_broken(name, &stale), [Rule::KernelIdMismatch]);
}

#[test]
fn our_rows_merge_with_aiter_s_whose_header_lacks_a_column() {
    let theirs = [
        "gfx,cu_num,M,N,K,q_dtype_w,kernelId,splitK,us,kernelName\ngfx950,256,1,512,256,torch.int8,3,0,9.0,rowwise\n",
        "gfx,cu_num,B,M,N,K,kernelId,splitK,us,kernelName\ngfx942,304,8,1,512,256,3,0,9.0,batched\n",
        "gfx,b,m,n,k,libtype,kernelId,splitK,us,kernelName\ngfx950,2,1,512,256,opus,3,0,9.0,opus_bmm\n",
    ];
    for ((problem, ..), theirs) in linear_layers(16).into_iter().skip(1).zip(theirs) {
        let (folder, family) = (tempfile::tempdir().unwrap(), Family::of(&problem));
        let (name, path) = (format!("{family}.csv"), folder.path().join("ours.csv"));
        Writer::new(&path, family, true).unwrap().save(&[measured(problem, "wgmma_a", 9.0)], &Registry).unwrap();
        let merged = merge(&[table(&name, theirs).unwrap(), Table::read(&path).unwrap()]).unwrap();
        assert_eq!(rules_broken(&name, &String::from_utf8(merged.bytes.clone()).unwrap()), [], "{name}");
        let tables = Tables::default().with_tables([table(&name, merged.bytes)]);
        assert_eq!((merged.rows, tables.lookup(&h100(), &problem, |_| true).step), (2, Step::Exact));
    }
}

#[test]
fn a_16_bit_list_may_leave_out_what_our_key_lacks() {
    let wanted = Ok(vec![linear(1, WeightFormat::Unquantized, 1)]);
    assert_eq!(read_list("kimi_bf16_untuned_gemm.csv", "M,N,K\n1,512,256\n", None), wanted);
    let old = "M,N,K,bias,dtype,outdtype,scaleAB\n1,512,256,True,torch.bfloat16,torch.float32,False\n";
    assert_eq!(read_list("list.csv", old, None), wanted);
    assert_eq!(read_list("bf16_untuned_gemm.csv", "M,N,K,dtype\n1,512,256,fp16\n", None), wanted);
}

#[test]
fn linear_layers_that_we_do_not_run_are_refused_by_their_column() {
    for (cells, expected) in [
        (
            "False,torch.float8_e4m3fn,torch.bfloat16,True,False",
            "scaleAB is 1, but tilehone runs weights with scales in",
        ),
        ("False,torch.bfloat16,torch.bfloat16,False,True", "bpreshuffle is 1"),
        ("False,torch.float32,torch.float32,False,False", "dtype is torch.float32"),
        ("False,torch.bfloat16,torch.float16,False,False", "outdtype is torch.float16"),
    ] {
        let error = read_list("list.csv", &format!("{BF16_KEY}\n1,512,256,{cells}\n"), None).unwrap_err().to_string();
        assert!(error.contains(&format!("list.csv:2: {expected}")), "{error}");
    }
    let error = read_list("a8w8_untuned_gemm.csv", "M,N,K,q_dtype_w\n1,512,256,torch.int8\n", None).unwrap_err();
    assert!(error.to_string().contains("q_dtype_w is torch.int8"), "{error}");
}

#[test]
fn a_named_format_takes_the_place_of_the_list_s() {
    let read = |text: &str, weights| read_list("list.csv", text, Some(weights)).map_err(|error| error.to_string());
    let (plain, experts) = ("M,N,K\n1,512,256\n", format!("{MOE_KEY}\n4,7168,256,257,9,{FP8_CELLS}\n"));
    for weights in WeightFormat::ALL {
        match weights.describe().linear {
            Some(packed) => assert_eq!(read(plain, weights), Ok(vec![linear(1, packed, 1)])),
            None => assert!(read(plain, weights).unwrap_err().contains("linear layers cannot have")),
        }
        match weights.activations().first() {
            Some(&activations) => {
                let problem = MoeProblem { weights, activations, ..moe(4, 257, 9) };
                assert_eq!(read(&experts, weights), Ok(vec![Problem::Moe(problem)]));
            }
            None => assert!(read(&experts, weights).unwrap_err().contains("experts cannot have")),
        }
    }
    assert_eq!(read("B,M,N,K\n8,1,512,256\n", WeightFormat::Fp8), Ok(vec![linear(1, WeightFormat::Fp8, 8)]));
}
