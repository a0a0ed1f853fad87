//! Discovery, layers and the five steps.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use tilehone_core::{GemmProblem, Libtype, Problem, Target, WeightFormat, WeightLayout};
use tilehone_tables::{Family, Step, Tables, Writer};

use crate::support::*;

fn at(tables: &Tables, m: usize) -> (Step, usize) {
    let found = tables.lookup(&h100(), &gemm(m), |_| true);
    (found.step, found.row.map_or(0, |row| row.problem.tokens()))
}

fn kernel_at(tables: &Tables, m: usize) -> &str {
    &tables.lookup(&h100(), &gemm(m), |_| true).row.unwrap().kernel.name
}

#[test]
fn each_token_count_takes_its_step() {
    let tables = tables(&[16, 256, 8192].map(|m| line(m, "wgmma_a", "9")));
    let expected = [
        (0, Step::Padded, 16),
        (1, Step::Padded, 16),
        (16, Step::Exact, 16),
        (17, Step::Nearest, 16),
        (127, Step::Nearest, 16),
        (128, Step::Padded, 256),
        (257, Step::Nearest, 256),
        (4096, Step::Padded, 8192),
        (100_000, Step::Padded, 8192),
    ];
    for (m, step, row) in expected {
        assert_eq!(at(&tables, m), (step, row), "M={m}");
    }
    let ranges: Vec<_> = tables.rows().map(|row| tables.serves(row)).collect();
    assert_eq!(ranges, [1..=16, 128..=256, 4096..=usize::MAX]);
}

#[test]
fn the_rows_of_a_16_bit_layer_leave_more_tokens_to_the_default_on_every_card() {
    let (tables, h200) = (Tables::built_in(), Target { gfx: "sm90_h200".into(), ..h100() });
    for (batch, n, k) in [(1, 2112, 7168), (8, 512, 128)] {
        let of = |m| GemmProblem {
            weights: WeightFormat::Unquantized,
            batch,
            ..GemmProblem::fp8(m, n, k, WeightLayout::Plain)
        };
        let step = |target, m| tables.lookup(target, &Problem::Gemm(of(m)), |_| true).step;
        assert_eq!(
            [37, 64, 65, 4096].map(|m| step(&h200, m)),
            [Step::Padded, Step::Exact, Step::Default, Step::Default]
        );
        let other = Target { cu_num: 114, ..h200.clone() };
        assert_eq!([64, 65].map(|m| step(&other, m)), [Step::Borrowed, Step::Default]);
        let last = tables.spans(&h200, &Problem::Gemm(of(1)), 8192, |_| true).pop().unwrap();
        assert_eq!((last.tokens, last.answer), (65..=8192, (Step::Default, None)));
    }
}

#[test]
fn only_a_top_row_of_8192_or_more_serves_larger_counts() {
    assert_eq!(at(&tables(&[line(4096, "wgmma_a", "9")]), 4097), (Step::Nearest, 4096));
    let gap = tables(&[8192, 65536].map(|m| line(m, "wgmma_a", "9")));
    assert_eq!(at(&gap, 8193), (Step::Nearest, 8192));
}

#[test]
fn thousands_of_large_rows_are_each_asked_about_once_for_all_their_spans() {
    let tables = tables(&(1..=2048).map(|step| line(8192 + 3 * step, "wgmma_a", "9")).collect::<Vec<_>>());
    let asked = std::cell::Cell::new(0);
    let spans = tables.spans(&h100(), &gemm(1), 20_000, |_| asked.replace(asked.get() + 1) < usize::MAX);
    assert_eq!((asked.get(), spans.len()), (2048, 2 + 2 * 2048));
    assert_eq!(at(&tables, 9000), (Step::Padded, 9002));
}

#[test]
fn refused_rows_are_passed_over_from_the_tuned_ones_outwards_and_then_on_other_devices() {
    let own = [8, 20, 30, 60, 90, 100].map(|m| line(m, "wgmma_a", "9"));
    let others = [
        line(20, "mma_a", "9"),
        line_on("sm90_h100,114", 1, "wgmma_a", "9"),
        line_on("sm90_h200,132", 64, "wgmma_a", "9"),
    ];
    let tables = tables(&[&others[..], &own].concat());
    let passed = tables.lookup(&h100(), &gemm(40), |_| false).passed_over;
    let order: Vec<_> = passed.iter().map(|row| (row.problem.tokens(), row.fallback)).collect();
    assert_eq!(order, [60, 30, 20, 20, 8, 90, 100, 64, 1].into_iter().zip((0..).map(|at| at == 3)).collect::<Vec<_>>());
}

#[test]
fn rows_are_borrowed_only_within_an_architecture_and_as_a_last_resort() {
    let h200 = line_on("sm90_h200,132", 64, "wgmma_b", "9");
    let pcie = line_on("sm90_h100,114", 64, "wgmma_a", "9");
    let a100 = line_on("sm80_a100,108", 64, "mma_a", "9");
    assert_eq!(at(&tables(std::slice::from_ref(&a100)), 64), (Step::Default, 0));
    let others = tables(&[a100, h200.clone(), pcie]);
    assert_eq!((at(&others, 64), kernel_at(&others, 64)), ((Step::Borrowed, 64), "wgmma_a"));
    assert_eq!(at(&tables(&[h200, line(1, "wgmma_a", "9")]), 64), (Step::Nearest, 1));
}

#[test]
fn a_fallback_row_serves_only_when_the_winner_cannot() {
    let tables = tables(&[line(64, "mma_a", "5"), line(64, "wgmma_a", "9")]);
    assert_eq!(kernel_at(&tables, 64), "wgmma_a");
    let found = tables.lookup(&h100(), &gemm(40), |kernel| kernel.libtype != Libtype::Wgmma);
    assert_eq!((found.step, found.row.unwrap().fallback, found.passed_over.len()), (Step::Padded, true, 1));
    assert!(
        tables.explain(&h100(), &gemm(40), &found).contains("wgmma_a (a8w8_blockscale_tuned_gemm.csv:3) cannot run")
    );
    assert_eq!(tables.lookup(&h100(), &gemm(64), |_| false).step, Step::Default);
    assert!(tables.warnings().is_empty());
}

#[test]
fn a_later_layer_wins_even_if_it_is_slower() {
    let later =
        |lines: &[String]| tables(&[line(64, "wgmma_a", "1")]).with_tables([table(GEMM_FILE, gemm_text(lines))]);
    assert_eq!(kernel_at(&later(&[line(64, "wgmma_b", "9")]), 64), "wgmma_b");
    assert_eq!(kernel_at(&later(&[line(64, "mma_a", "9")]), 64), "wgmma_a", "a lone fallback row is a second best");
    assert!(later(&[line(64, "wgmma_b", "9")]).warnings().is_empty());
}

#[test]
fn duplicate_keys_in_read_only_tables_load_write_nothing_and_name_the_winner() {
    let folder = tempfile::tempdir().unwrap();
    let texts =
        [gemm_text(&[line(64, "wgmma_a", "8.4")]), gemm_text(&[line(1, "wgmma_a", "1"), line(64, "wgmma_b", "7.9")])];
    let names = ["model_configs/a_a8w8_blockscale_tuned_gemm.csv", "model_configs/b_a8w8_blockscale_tuned_gemm.csv"];
    let paths = [0, 1].map(|index| write(folder.path(), names[index], &texts[index]));
    paths.iter().for_each(|path| fs::set_permissions(path, fs::Permissions::from_mode(0o444)).unwrap());

    let tables = Tables::read(&[folder.path()]).unwrap();
    assert_eq!(kernel_at(&tables, 64), "wgmma_b");
    let [warning] = tables.warnings() else { panic!("{:?}", tables.warnings()) };
    let [loser, winner] = paths.each_ref().map(|path| path.display());
    assert!(warning.ends_with(&format!("{winner}:3 (7.9 us) wins over {loser}:2 (8.4 us)")), "{warning}");
    assert_eq!(paths.map(|path| fs::read_to_string(path).unwrap()), texts);
    assert_eq!(names_in(&folder.path().join("model_configs")).len(), 2);
}

#[test]
fn a_bad_row_is_skipped_with_its_line_and_the_others_serve() {
    let cut = line(5, "wgmma_a", "9")[..46].to_owned();
    let bad = [line(0, "wgmma_a", "9"), line(2, "ck_a", "9"), line(3, "wgmma_a", "-1"), line(4, "wgmma_a", "inf"), cut];
    let tables = tables(&[&bad[..], &["<<<<<<< HEAD".into(), line(64, "wgmma_a", "9")]].concat());
    assert_eq!(tables.rows().map(|row| row.origin.line).collect::<Vec<_>>(), [8]);
    for (index, warning) in tables.warnings().iter().enumerate().take(bad.len()) {
        assert!(warning.starts_with(&format!("{GEMM_FILE}:{}: ", index + 2)), "{warning}");
    }
    assert_eq!((tables.warnings().len(), tables.skipped()), (6, 6));
}

#[test]
fn tables_are_found_by_name_and_read_once() {
    let folder = tempfile::tempdir().unwrap();
    let names = [
        GEMM_FILE,
        "model_configs/glm_a8w8_blockscale_tuned_gemm_tp4.csv",
        "model_configs/a8w8_blockscale_bpreshuffle_tuned_gemm_glm.csv",
        "model_configs/a8w8_blockscale_untuned_gemm_glm.csv",
        "model_configs/a8w8_blockscale_tuned_gemm.csv.orig",
        "model_configs/._a8w8_blockscale_tuned_gemm.csv",
        "model_configs/a4w4_blockscale_tuned_gemm_glm.csv",
    ];
    for (index, name) in names.iter().enumerate() {
        write(folder.path(), name, gemm_text(&[line(index + 1, "wgmma_a", "9")]));
    }
    let tables = Tables::read(&[folder.path(), &folder.path().join(GEMM_FILE)]).unwrap();
    let found: Vec<_> = tables.rows().map(|row| (row.problem.tokens(), Family::of(&row.problem))).collect();
    assert_eq!(found, [(1, Family::Blockscale), (3, Family::BlockscalePreshuffled), (2, Family::Blockscale)]);
    assert!(tables.warnings().is_empty());
    assert!(Tables::read(&[folder.path().join("absent")]).unwrap_err().to_string().contains("absent"));
}

#[test]
fn a_near_miss_names_the_key_and_the_columns_that_differ() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tuned_fmoe.csv");
    let rows = [moe(8, 257, 9), moe(32, 257, 9), moe(32, 32, 2)]
        .map(|p| measured(Problem::Moe(p), "wgmma_up+wgmma_down", 9.0));
    Writer::new(&path, Family::Fmoe, false).unwrap().save(&rows, &Registry).unwrap();

    let (tables, asked) = (Tables::read(&[&path]).unwrap(), Problem::Moe(moe(32, 256, 8)));
    let message = tables.explain(&h100(), &asked, &tables.lookup(&h100(), &asked, |_| true));
    assert!(
        message.contains("the nearest key is token=32 model_dim=7168 inter_dim=256 expert=257 topk=9"),
        "{message}"
    );
    assert!(message.ends_with("tuned_fmoe.csv:3), where expert is 257, not 256, and topk is 9, not 8"), "{message}");
}

#[test]
fn the_built_in_tables_have_no_bad_or_duplicate_row() {
    let tables = Tables::built_in();
    assert!(tables.files().len() >= 3);
    assert_eq!(tables.warnings(), [""; 0]);
}
