//! AITER's rules, on tables small enough to read.

use tilehone_tables::amd::{Rules, Step, Tables};
use tilehone_tables::{Family, Key};

use crate::support::*;

fn moe_tables(rows: &[(usize, &str, &str)]) -> Tables {
    let mut text = format!("cu_num,{MOE_KEY},block_m,kernelName1,kernelName2,_tag\n");
    for (token, activation, rest) in rows {
        text += &format!("256,{token},7168,256,257,9,{},32,{rest}\n", FP8_CELLS.replace("Silu", activation));
    }
    Tables::default().with_tables(table("tuned_fmoe.csv", text))
}

fn moe_key(token: usize, topk: usize) -> Key {
    Key::from(&tilehone_core::Problem::Moe(moe(token, 257, topk)))
}

#[test]
fn a_gemm_tries_its_own_m_then_the_fine_then_the_coarse() {
    let lines = [4, 16, 512, 16384].map(|m| line_on("gfx950,256", m, "ck_a", "9"));
    let tables = Tables::default().with_tables(table(GEMM_FILE, gemm_text(&lines)));
    let at = |m| {
        let found = tables.lookup(&target("gfx950", 256), &Key::from(&gemm(m)), false);
        (found.step, found.row.map(|row| row.key.tokens()))
    };
    assert_eq!(
        [4, 3, 257, 17].map(at),
        [(Step::Exact, Some(4)), (Step::Fine, Some(16)), (Step::Coarse, Some(512)), (Step::Miss, None)]
    );
    let why = tables.explain(&target("gfx942", 304), &Key::from(&gemm(3)), false);
    assert!(why.contains("no row at M=3 or 4 or 16") && why.contains("gfx is gfx950, not gfx942"), "{why}");
}

#[test]
fn an_earlier_row_of_another_activation_shadows_the_right_one() {
    let tables = moe_tables(&[(8, "Gelu", "gelu1,b,"), (8, "Silu", "silu1,b,")]);
    let found = tables.lookup(&target("gfx950", 256), &moe_key(5, 9), false);
    assert_eq!((found.step, found.row.unwrap().kernels()), (Step::Padded, vec!["gelu1".into(), "b".into()]));
    assert!(found.warning(&moe_key(5, 9)).unwrap().ends_with("tuned_fmoe.csv:2, which shadows tuned_fmoe.csv:3"));
}

#[test]
fn rows_that_aiter_drops_discards_or_replaces_are_not_tuned() {
    let opus = "opus_moe2_t32_sbm32";
    let (plain, replaced) = (format!("a,{opus},"), format!("cktile_a8w4_bm32,{opus},"));
    let tables = moe_tables(&[(1, "Silu", "a,b,flydsl_fallback"), (2, "Silu", &plain), (4, "Silu", &replaced)]);
    let at = |token, topk, expert_mask| {
        let found = tables.lookup(&target("gfx950", 256), &moe_key(token, topk), expert_mask);
        (found.step, found.is_tuned())
    };
    assert_eq!(at(1, 9, false), (Step::Miss, false));
    assert_eq!(at(2, 9, false), (Step::Exact, true));
    assert_eq!(at(2, 10, true), (Step::Discarded, false));
    assert_eq!(at(2, 1, true), (Step::Miss, false));
    assert_eq!(at(4, 9, false), (Step::Exact, false));
}

#[test]
fn the_later_rules_pad_few_tokens_less_keep_topk_and_prefer_the_calls_activation() {
    let gfx950 = target("gfx950", 256);
    let lines = [4, 16].map(|m| line_on("gfx950,256", m, "ck_a", "9"));
    let gemms = Tables::default().with_tables(table(GEMM_FILE, gemm_text(&lines)));
    let experts = moe_tables(&[(8, "Gelu", "gelu1,b,"), (8, "Silu", "silu1,b,")]);
    let answers = |rules| {
        let (gemms, experts) = (gemms.under(rules), experts.under(rules));
        let row_for = |m| gemms.lookup(&gfx950, &Key::from(&gemm(m)), false).row.map(|row| row.key.tokens());
        let kernel = |topk| experts.lookup(&gfx950, &moe_key(8, topk), true).row.map(|row| row.kernels().remove(0));
        ([3, 5, 9].map(row_for), [9, 10].map(kernel))
    };
    assert_eq!(answers(Rules::E404860), ([Some(16); 3], [None, Some("gelu1".into())]));
    assert_eq!(answers(Rules::Later), ([Some(4), None, Some(16)], [Some("silu1".into()), None]));
}

#[test]
fn the_later_rules_key_batched_rows_on_the_block_of_their_scales() {
    let text = "gfx,b,m,n,k,w_scale_block,libtype,kernelId,splitK,us,kernelName\n\
                gfx950,2,16,1024,4096,32x32,opus,0,0,1,small\ngfx950,2,16,1024,4096,128x128,opus,0,0,2,usual\n";
    let tables = Tables::default().with_tables(table("batched_gemm_a8w8_blockscale_mxscale_tuned.csv", text));
    let key = Key::new(Family::MxscaleBatched, ["2", "16", "1024", "4096"]).unwrap();
    let kernels = |rules| tables.under(rules).lookup(&target("gfx950", 256), &key, false).row.unwrap().kernels();
    assert_eq!([Rules::E404860, Rules::Later].map(kernels), [["small"], ["usual"]]);
}

#[test]
fn every_family_is_named_by_its_file_and_its_short_name() {
    for family in Family::ALL {
        assert_eq!(Family::of_file(format!("model_configs/x_{family}_y.csv").as_ref()), Some(family));
        assert_eq!(Family::of_file(format!("{}.csv", family.untuned_name()).as_ref()), None);
        assert_eq!(family.short_name().parse(), Ok(family));
    }
}
