//! What holds for any input.

use std::collections::BTreeMap;
use std::path::Path;

use proptest::collection::{btree_set, vec};
use proptest::prelude::*;
use proptest::sample::select;
use tilehone_core::{Activation, Dtype, Libtype, MoeProblem, Problem, WeightFormat};
use tilehone_tables::check::{Tree, check, check_against};
use tilehone_tables::report::Report;
use tilehone_tables::{Family, Key, Sheet, Step, Tables, Writer, amd, diff, merge, shapes};

use crate::support::*;

/// A table's text with pieces of it overwritten, removed or repeated.
fn damaged() -> impl Strategy<Value = Vec<u8>> {
    let pieces =
        ["", ",", "\"", "\n", "\r", ";", "\t", " ", "-1", "0", "1e999", ".", "#", "\u{feff}", "\u{e9}", "<<<<<<<", "M"];
    let amd_moe = format!(
        "cu_num,{MOE_KEY},block_m,kernelName1,kernelName2,us\n256,8,512,256,8,2,{FP8_CELLS},32,_ZN5aiter1aE,b,9\n"
    );
    let ours = gemm_text(&[line(1, "wgmma_a", "9"), line(2, "mma_a", "9"), line_on("gfx950,256", 4, "ck_a", "9")]);
    (select(vec![ours, amd_moe]), vec((0..400_usize, 0..6_usize, select(pieces.to_vec())), 0..5)).prop_map(
        |(text, cuts)| {
            let mut bytes = text.into_bytes();
            for (at, length, piece) in cuts {
                let at = at % bytes.len();
                bytes.splice(at..bytes.len().min(at + length), piece.bytes());
            }
            bytes
        },
    )
}

fn token_counts() -> impl Strategy<Value = std::collections::BTreeSet<usize>> {
    btree_set(prop_oneof![1..600_usize, (0..15_u32).prop_map(|power| 1 << power)], 0..8)
}

/// The steps as the manual states them, for one device.
fn stated_step(tuned: &[usize], m: usize) -> (Step, Option<usize>) {
    let (next, largest) = (tuned.iter().copied().find(|&row| row >= m), tuned.last().copied());
    match (next, largest) {
        (Some(row), _) if row == m => (Step::Exact, next),
        (Some(row), _) if row <= 16.max(2 * m) => (Step::Padded, next),
        (None, Some(8192..)) => (Step::Padded, largest),
        (_, Some(_)) => (Step::Nearest, tuned.iter().rev().copied().min_by_key(|row| row.abs_diff(m))),
        (_, None) => (Step::Default, None),
    }
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn no_reader_panics_and_every_sheet_gives_its_bytes_back(bytes in prop_oneof![4 => damaged(), 1 => vec(1..=255_u8, 0..200)]) {
        let tree = tree(&[(GEMM_FILE, &bytes), ("tuned_fmoe.csv", &bytes)]);
        let findings = check(&tree, &[&Registry]).unwrap().findings;
        prop_assert_eq!(check_against(&tree, &tree, &[&Registry], true).unwrap().findings, []);
        prop_assert!(findings.iter().all(|finding| (1..=bytes.len() + 1).contains(&finding.line)));
        let Ok(sheet) = Sheet::parse(Path::new("any.csv"), bytes.clone()) else { return Ok(()) };
        prop_assert_eq!(&sheet.to_bytes(), &bytes);
        if let Err(error) = shapes::parse(&sheet, false) {
            prop_assert!(error.to_string().starts_with("any.csv:"), "{error}");
        }
        let Ok(read) = table("any.csv", bytes) else { return Ok(()) };
        let warnings = Tables::default().with_tables([Ok(read.clone())]).warnings().to_vec();
        prop_assert!(warnings.iter().all(|warning| warning.contains("any.csv:")), "{warnings:?}");
        let read = [read];
        prop_assert_eq!(diff(&read, &read), []);
        if let Ok(merged) = merge(&read) {
            prop_assert_eq!(table("any.csv", merged.bytes).unwrap().rows().flatten().count(), merged.rows);
        }
        prop_assert!(!Report::new(&[(String::new(), read.into())], None).html().contains("NaN"));
    }

    #[test]
    fn the_additive_gate_passes_exactly_when_the_base_is_a_subsequence(old in vec(1..5_usize, 1..5), new in vec(1..5_usize, 0..7)) {
        let rows = |counts: &[usize]| gemm_text(&counts.iter().map(|&m| line(m, "wgmma_a", "9")).collect::<Vec<_>>());
        let mut left = new.iter();
        let is_subsequence = old.iter().all(|m| left.any(|other| other == m));
        let refused = non_additions(&tree(&[(GEMM_FILE, rows(&new))]), &tree(&[(GEMM_FILE, rows(&old))]));
        prop_assert_eq!(refused.is_empty(), is_subsequence, "{:?}", refused);
    }

    #[test]
    fn a_problem_survives_its_spelling(
        sizes in (1..9999_usize, 1..=1024_usize, 1..=32_usize),
        activation in select(Activation::ALL.to_vec()),
        dtype in select(vec![Dtype::Bf16, Dtype::F16]),
        weights in select(Vec::from_iter(WeightFormat::of_experts())),
        (choice, doweight_stage1) in (0..3_usize, any::<bool>()),
    ) {
        let activations = weights.activations()[choice % weights.activations().len()];
        let problem = MoeProblem { activation, dtype, weights, activations, doweight_stage1, ..moe(sizes.0, sizes.1, sizes.2) };
        let key = Key::from(&Problem::Moe(problem));
        prop_assert_eq!(Key::new(Family::Fmoe, key.cells().map(|(_, cell)| cell)), Ok(key.clone()));
        prop_assert_eq!(key.problem(), Ok(Problem::Moe(problem)));
    }
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn lookup_takes_the_stated_step_and_rows_serve_their_ranges(tuned in token_counts(), probes in vec(1..20_000_usize, 20)) {
        let tuned: Vec<usize> = tuned.into_iter().collect();
        let tables = tables(&tuned.iter().map(|&m| line(m, "wgmma_a", "9")).collect::<Vec<_>>());
        for m in (1..700).chain(probes) {
            let found = tables.lookup(&h100(), &gemm(m), |_| true);
            prop_assert_eq!((found.step, found.row.map(|row| row.problem.tokens())), stated_step(&tuned, m), "M={}", m);
            let serving = tables.rows().find(|row| tables.serves(row).contains(&m));
            prop_assert_eq!(serving, found.row.filter(|_| found.step.is_tuned()));
        }
    }

    #[test]
    fn spans_agree_with_a_lookup_at_each_count(winners in token_counts(), others in token_counts(), borrowed in token_counts(), wgmma in any::<bool>()) {
        let mut lines: Vec<_> = winners.iter().map(|&m| line(m, "wgmma_a", "9")).collect();
        lines.extend(others.iter().map(|&m| line(m, "mma_a", "9")));
        lines.extend(borrowed.iter().map(|&m| line_on("sm90_h200,132", m, "mma_a", "9")));
        let (tables, usable) = (tables(&lines), |kernel: &tilehone_core::Kernel| wgmma || kernel.libtype == Libtype::Mma);
        let spans = tables.spans(&h100(), &gemm(1), 700, usable);
        let by_span: Vec<_> = spans.iter().flat_map(|span| span.tokens.clone().map(|_| span.answer)).collect();
        let by_count = (1..=700).map(|m| tables.lookup(&h100(), &gemm(m), usable)).map(|found| (found.step, found.row));
        prop_assert!(by_count.eq(by_span));
    }

    #[test]
    fn aiters_spans_agree_with_a_lookup_at_each_count(tuned in btree_set((1..40_usize, 0..10_u32), 0..8), n in select(vec!["512", "8192"])) {
        let counts: std::collections::BTreeSet<usize> = tuned.into_iter().map(|(odd, power)| odd << power).collect();
        let lines: Vec<_> = counts.into_iter().map(|m| line_on("gfx950,256", m, "ck_a", "9").replace(",512,256,", &format!(",{n},256,"))).collect();
        let tables = amd::Tables::default().with_tables(table(GEMM_FILE, gemm_text(&lines)));
        let (target, key) = (target("gfx950", 256), Key::from(&gemm(1)).with("N", n).unwrap());
        for span in tables.spans(&target, &key, false, 20_000) {
            for m in span.tokens.clone().step_by(13).chain([*span.tokens.end()]) {
                prop_assert_eq!(&tables.lookup(&target, &key.with_tokens(m), false), &span.answer, "M={}", m);
            }
        }
    }

    #[test]
    fn saving_keeps_the_last_row_of_each_key_and_new_keys_are_additive(saves in vec((1..12_usize, 1..999_u32, any::<bool>()), 1..8), sort in any::<bool>()) {
        let folder = tempfile::tempdir().unwrap();
        let writer = Writer::new(&folder.path().join(GEMM_FILE), Family::Blockscale, sort).unwrap();
        let mut expected = BTreeMap::new();
        for (m, us, fallback) in saves {
            let before = Tree::read(folder.path()).unwrap();
            writer.save(&[measured(gemm(m), if fallback { "mma_a" } else { "wgmma_a" }, us.into())], &Registry).unwrap();
            let is_retuned = expected.insert((m, fallback), Some(f64::from(us))).is_some_and(|old| old != Some(us.into()));
            prop_assert_eq!(non_additions(&Tree::read(folder.path()).unwrap(), &before).len(), usize::from(is_retuned));
        }
        let tables = Tables::read(&[folder.path()]).unwrap();
        prop_assert!(tables.warnings().is_empty());
        prop_assert_eq!(tables.rows().map(|row| ((row.problem.tokens(), row.fallback), row.us)).collect::<BTreeMap<_, _>>(), expected);
    }
}
