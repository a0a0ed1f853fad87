//! The rules for our rows, and the comparison with a base.

use tilehone_tables::check::{Finding, Rule, Tree, check, check_against};

use crate::support::*;

fn new_findings(tree: &Tree, base: &Tree) -> Vec<Finding> {
    check_against(tree, base, &[&Registry], false).unwrap().findings
}

fn findings(tree: &Tree) -> Vec<Finding> {
    check(tree, &[&Registry]).unwrap().findings
}

fn places(findings: &[Finding]) -> Vec<(Rule, usize)> {
    findings.iter().map(|finding| (finding.rule, finding.line)).collect()
}

fn gemm_tree(lines: &[String]) -> Tree {
    tree(&[(GEMM_FILE, gemm_text(lines))])
}

#[test]
fn our_gemm_rows_are_checked_against_our_registry() {
    let good = line(64, "wgmma_a", "9");
    let cases = [
        (good.replace("wgmma_a", "wgmma_gone"), Rule::UnknownKernel),
        (good.replace("wgmma_a", "wgmma_up"), Rule::UnknownKernel),
        (good.replace(",wgmma,", ",mma,"), Rule::UnknownKernel),
        (good.replace(",512,", ",511,"), Rule::UnknownKernel),
        (good.replace(",wgmma,", ",wgmma,1"), Rule::KernelIdMismatch),
        (good.replace("sm90_h100", "h100"), Rule::BadValue),
        (good.replace("sm90_h100,132", "gfx950,256"), Rule::BadValue),
        (line(64, "wgmma_a", "0.001"), Rule::ImpossibleSpeed),
    ];
    assert_eq!(findings(&gemm_tree(&[good, line(64, "mma_a", "30")])), []);
    for (line, rule) in cases {
        assert_eq!(places(&findings(&gemm_tree(std::slice::from_ref(&line)))), [(rule, 2)], "{line}");
    }
    let twice = [line(64, "mma_a", "9"), line(64, "mma_a", "8")];
    assert_eq!(places(&findings(&gemm_tree(&twice))), [(Rule::DuplicateKey, 3)]);
}

#[test]
fn our_moe_rows_may_have_any_token_count_and_each_activation() {
    let header = format!("gfx,cu_num,{MOE_KEY},block_m,kernelName1,kernelName2,us");
    let row = format!("sm90_h100,132,40,7168,256,257,9,{FP8_CELLS},16,wgmma_up,wgmma_down,90");
    let found = |second: &str| places(&findings(&tree(&[("tuned_fmoe.csv", format!("{header}\n{row}\n{second}\n"))])));
    let gelu = row.replace("Silu", "Gelu");
    assert_eq!(found(&gelu), []);
    assert_eq!(found(&gelu.replace(",16,", ",32,")), [(Rule::BlockMMismatch, 3)]);
    assert_eq!(found(&gelu.replace("wgmma_up,wgmma_down", "wgmma_down,wgmma_up")), [(Rule::UnknownKernel, 3)]);
    assert_eq!(found(&gelu.replace("e4m3fn", "e4m3fnuz")), [(Rule::WrongArchDtype, 3)]);
}

#[test]
fn a_stage_with_over_a_tenth_of_its_outputs_wrong_is_warned_of() {
    let rules = |errors: &str| {
        let header = format!("gfx,cu_num,{MOE_KEY},block_m,kernelName1,kernelName2,us,err1,err2");
        let row = format!("sm90_h100,132,40,7168,256,257,9,{FP8_CELLS},16,wgmma_up,wgmma_down,90,{errors}");
        places(&findings(&tree(&[("tuned_fmoe.csv", format!("{header}\n{row}\n"))])))
    };
    assert_eq!(rules("10.0%,9.9%"), []);
    assert_eq!([rules("10.1%,0.0%"), rules("0.0%,10.1%")], [[(Rule::HighError, 2)]; 2]);
}

#[test]
fn a_mangled_name_must_state_its_own_length() {
    let row = |name| line_on("gfx950,256", 1, "asm_x", "9").replace("asm_x", name);
    assert_eq!(findings(&gemm_tree(&[row("_ZN5aiter6kernelE")])), []);
    assert_eq!(places(&findings(&gemm_tree(&[row("_ZN5aiter7kernelE")]))), [(Rule::UnknownKernel, 2)]);
}

#[test]
fn a_finding_stays_old_when_its_line_moves_but_its_copy_is_new() {
    let failed = line(8, "wgmma_a", "-1");
    let base = gemm_tree(std::slice::from_ref(&failed));
    let new = |tree: Tree| new_findings(&tree, &base);
    assert_eq!(new(gemm_tree(&[line(1, "wgmma_a", "9"), failed.clone()])), []);
    let moved = ("model_configs/x_a8w8_blockscale_tuned_gemm.csv", gemm_text(std::slice::from_ref(&failed)));
    assert_eq!(new(tree(std::slice::from_ref(&moved))), []);

    let copied = new(tree(&[(GEMM_FILE, gemm_text(&[failed])), moved.clone()]));
    assert_eq!(places(&copied), [(Rule::DuplicateKey, 2), (Rule::FailedTiming, 2)]);
    assert!(copied.iter().all(|finding| finding.file == moved.0));
}

#[test]
fn additivity_refuses_changed_removed_and_moved_rows() {
    let rows = |counts: &[usize]| counts.iter().map(|&m| line(m, "wgmma_a", "9")).collect::<Vec<_>>();
    let base = gemm_tree(&rows(&[1, 2, 3, 4]));
    let found = |tree: Tree| -> Vec<String> {
        non_additions(&tree, &base).iter().map(|finding| format!("{}: {}", finding.line, finding.message)).collect()
    };
    assert_eq!(found(gemm_tree(&rows(&[9, 1, 2, 8, 3, 4, 7]))), [""; 0]);
    assert_eq!(found(tree(&[(GEMM_FILE, gemm_text(&rows(&[1, 2, 3, 4])).replace('\n', "\r\n"))])), [""; 0]);
    assert_eq!(found(gemm_tree(&rows(&[4, 1, 2, 3]))), ["2: this row has moved; it was line 5 in the base"]);
    let retuned = [rows(&[1, 2, 3]), vec![line(4, "wgmma_b", "8")]].concat();
    assert_eq!(found(gemm_tree(&retuned)), ["5: this row has changed; it was line 5 in the base"]);
    let removed = "2: 2 rows were removed after this line, from line 3 of the base: sm90_h100/132, M=2 N=512 K=256";
    assert_eq!(found(gemm_tree(&rows(&[1, 4]))), [removed]);
    assert_eq!(found(tree(&[(GEMM_FILE, ""); 0])), ["1: the file is gone, with its 4 rows"]);
}

#[test]
fn rows_are_known_by_their_key_and_values_and_not_by_their_text() {
    let base = "cu_num,M,N,K,libtype,us,kernelName\n256,1,512,256,ck,-1,ck_a\n256,2,512,256,ck,5,ck_a\n";
    let respelled = [
        base.replace("cu_num,", "gfx,cu_num,").replace("\n256,", "\ngfx950,256,"),
        base.replace("Name\n", "Name,splitK,_tag\n").replace("ck_a\n", "ck_a,0,\n"),
        base.lines().map(|line| line.rsplit(',').collect::<Vec<_>>().join(",") + "\n").collect(),
        base.replace(",-1,", ",-1.0,")
            .replace(",5,", ",5.000,")
            .replace(",512,", ",512.0,")
            .replace("ck_a", "\"ck_a\""),
    ];
    let gate = |text: &str| check_against(&tree(&[(GEMM_FILE, text)]), &tree(&[(GEMM_FILE, base)]), &[], true).unwrap();
    for text in &respelled {
        assert_eq!((gate(text).findings, gate(text).in_base), (vec![], Some(1)), "{text}");
    }
    // The same edits with another value are changes, although the rest of each line is as it was.
    for text in [respelled[0].replace("gfx950,256,2,", "gfx942,256,2,"), respelled[1].replace("5,ck_a,0,", "5,ck_a,4,")]
    {
        assert_eq!(gate(&text).findings.iter().map(|finding| finding.rule).collect::<Vec<_>>(), [Rule::NotAdditive]);
    }
}

#[test]
fn a_duplicate_is_reported_on_the_new_row_wherever_that_lies() {
    let (old, new) = (line(8, "wgmma_a", "9"), line(8, "wgmma_b", "8"));
    let model = "model_configs/x_a8w8_blockscale_tuned_gemm.csv";
    let only = |line: &String| gemm_text(std::slice::from_ref(line));
    let base = tree(&[(model, only(&old))]);
    let cases = [
        (tree(&[(GEMM_FILE, only(&new)), (model, only(&old))]), (GEMM_FILE, 2)),
        (tree(&[(model, gemm_text(&[new.clone(), old.clone()]))]), (model, 2)),
        (tree(&[(model, gemm_text(&[old, new]))]), (model, 3)),
    ];
    for (tree, place) in cases {
        let found = new_findings(&tree, &base);
        let found: Vec<_> = found.iter().map(|finding| (finding.rule, (finding.file.as_str(), finding.line))).collect();
        assert_eq!(found, [(Rule::DuplicateKey, place)]);
    }
}

#[test]
fn a_kernel_name_that_the_base_lacks_is_shown_with_the_closest() {
    let row = |m, name| line_on("gfx950,256", m, name, "9");
    let old = [row(1, "ck_256x16x64_intrawave_v1"), row(2, "ck_256x128x128_intrawave_v3")];
    let added = |name| new_findings(&gemm_tree(&[&old[..], &[row(4, name)]].concat()), &gemm_tree(&old));
    assert_eq!(added("ck_256x16x64_intrawave_v1"), []);
    let found = added("ck_256x128x128_intrwave_v3");
    assert_eq!(places(&found), [(Rule::NewKernel, 4)]);
    assert!(found[0].message.ends_with("the closest is `ck_256x128x128_intrawave_v3`"), "{found:?}");

    // A registry knows better than the base does.
    let registry = ("registry.csv", "libtype,kernelId,kernelName\nck,0,ck_a\nck,0,ck_b\n".to_owned());
    let with = |lines: &[String]| tree(&[(GEMM_FILE, gemm_text(lines)), registry.clone()]);
    assert_eq!(new_findings(&with(&[row(1, "ck_a"), row(2, "ck_b")]), &with(&[row(1, "ck_a")])), []);
}
