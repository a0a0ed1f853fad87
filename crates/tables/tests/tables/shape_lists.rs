//! Reading and writing shape lists.

use std::fs;

use tilehone_core::{GemmProblem, Problem, Result, WeightLayout};
use tilehone_tables::text::{MAX_FILE_BYTES, MAX_LINE_BYTES};
use tilehone_tables::{Key, shapes};

use crate::support::*;

fn read(text: impl AsRef<[u8]>) -> Result<Vec<Problem>> {
    let folder = tempfile::tempdir().unwrap();
    let listed = shapes::read_problems(&[write(folder.path(), "list.csv", text)], false)?;
    Ok(listed.into_iter().map(|(problem, _)| problem).collect())
}

#[track_caller]
fn assert_refused(text: impl AsRef<[u8]>, expected: &str) {
    let error = read(text).unwrap_err().to_string();
    assert!(error.contains(expected), "{error}");
}

#[test]
fn a_bad_list_is_refused_with_its_line_and_cause() {
    assert_refused("M,N,K\n1,2,3\n\n1,x,3\n", "list.csv:4: N is `x`, but must be a whole number");
    assert_refused("M,N,K\r\n0,2,3\r\n", "list.csv:2: M is `0`");
    assert_refused("M,N,K\n1,2\n", "list.csv:2: the row has 2 cells, but the header has 3");
    assert_refused("M,N,K\n1,4,096,128\n", "list.csv:2: the row has 4 cells");
    assert_refused("M;N;K\n1;4.000;128\n", "write 4000 or 4");
    assert_refused("M,N,K\n#REF!,2,3\n", "list.csv:2: M is `#REF!`");
    assert_refused("M,N,K\n#N/A,2,3\n", "list.csv:2: M is `#N/A`");
    assert_refused("M,N\n1,2\n", "list.csv:1: the header `M,N` lacks K");
    assert_refused("M,N,K,n\n1,2,3,4\n", "two columns named N");
    assert_refused("1,2,3\nM,N,K\n4,5,6\n", "list.csv:1: this row lies above the header");
    assert_refused("1,2,3\n", "lacks M, N, K");
    assert_refused("", "the file is empty");
    assert_refused(b"PK\x03\x04\0\0", "workbook");
    assert_refused("B,M,N,K\n2,1,2,3\n", "no kernels for the a8w8_tuned_batched_gemm family");
}

#[test]
fn what_we_do_not_run_is_refused_by_name() {
    let fp8 = "torch.float8_e4m3fn";
    let cases = [
        (FP8_CELLS.replace(fp8, "torch.float8_e4m3fnuz"), "does not run FNUZ"),
        (FP8_CELLS.replace("Silu", "No"), "act_type is ActivationType.No"),
        (FP8_CELLS.replace(fp8, "torch.int4"), "runs INT4 experts only with per_1x32 scales"),
        (FP8_CELLS.replace(fp8, "torch.int8"), "q_dtype_w is torch.int8"),
        (FP8_CELLS.replace(fp8, "torch.bfloat16"), "runs bf16 experts only with No scales"),
        (FP8_CELLS.replace(",1,0", ",0,0"), "use_g1u1 is 0"),
        (FP8_CELLS.replace("per_1x128", "per_256x128"), "q_type is QuantType.per_256x128"),
        (FP8_CELLS.replacen(fp8, "torch.bfloat16", 1), "q_dtype_a is torch.bfloat16"),
    ];
    for (cells, expected) in cases {
        let text = format!("{MOE_KEY}\n1,7168,256,257,9,{cells}\n");
        assert_refused(&text, expected);
        assert_refused(&text, "list.csv:2: ");
    }
}

#[test]
fn files_lines_and_sizes_past_the_limits_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let sparse = folder.path().join("large.csv");
    fs::File::create(&sparse).unwrap().set_len(MAX_FILE_BYTES as u64 + 1).unwrap();
    assert!(shapes::read(&[sparse], false).unwrap_err().to_string().contains("over the limit of 256 MB"));
    assert_refused(
        format!("M,N,K\n{}\n", "1".repeat(MAX_LINE_BYTES + 1)),
        "list.csv:2: the line is over the limit of 1 MB",
    );
    assert_refused(format!("M,N,K{}\n", ",".repeat(20_000)), "over the limit of 16384 columns");
    assert_refused("M,N,K\n2000000000,2000000000,2000000000\n", "overflows 64 bits");
    assert_refused("M,N,K\n1,99999999999999999999,1\n", "must be from 1 to 2147483647");
    assert_refused("M,N,K\n1,16777217,1\n", "list.csv:2: N is 16777217");
}

#[test]
fn a_folder_gives_its_lists_each_shape_once_in_the_layout_that_the_name_says() {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path(), "a_untuned_gemm.csv", "M,N,K,q_dtype_w\n1,512,256,torch.float8_e4m3fn\n1, 512, 256,");
    write(folder.path(), "model_configs/b_bpreshuffle_untuned_gemm.csv", "M,N,K\n1,512,256\n");
    write(folder.path(), "model_configs/untuned_fmoe.csv", format!("{MOE_KEY}\n4,7168,256,257,9,{FP8_CELLS}"));
    write(folder.path(), GEMM_FILE, gemm_text(&[line(9, "wgmma_a", "9")]));
    let read = |preshuffle| -> Vec<Problem> {
        shapes::read_problems(&[folder.path()], preshuffle).unwrap().into_iter().map(|(problem, _)| problem).collect()
    };
    let shuffled = Problem::Gemm(GemmProblem::fp8(1, 512, 256, WeightLayout::Preshuffled));
    assert_eq!(read(false), [gemm(1), shuffled, Problem::Moe(moe(4, 257, 9))]);
    assert_eq!(read(true), [shuffled, Problem::Moe(moe(4, 257, 9))]);
}

#[test]
fn recording_appends_without_repeats_in_the_form_of_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = write(folder.path(), "a8w8_blockscale_untuned_gemm.csv", "k;n;m\r\n256;512;1");
    let keys = [gemm(0), gemm(1), gemm(2), gemm(2), Problem::Moe(moe(4, 257, 9))].each_ref().map(Key::from);
    let added =
        |keys| shapes::record(folder.path(), keys).unwrap().into_iter().map(|(_, rows)| rows).collect::<Vec<_>>();
    assert_eq!((added(&keys), added(&keys)), (vec![1, 1], vec![0, 0]));
    assert_eq!(fs::read_to_string(&path).unwrap(), "k;n;m\r\n256;512;1\r\n256;512;2\r\n");
    let moe_list = fs::read_to_string(folder.path().join("untuned_fmoe.csv")).unwrap();
    assert_eq!(moe_list, format!("{MOE_KEY}\n4,7168,256,257,9,{FP8_CELLS}\n"));
}
