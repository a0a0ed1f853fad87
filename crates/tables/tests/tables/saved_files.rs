//! Files as people and spreadsheets save them.

use std::path::Path;

use tilehone_tables::check::{Rule, check};
use tilehone_tables::{Family, Sheet, Table, Tables, Writer, diff, merge, shapes};

use crate::support::*;

fn utf16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(order).collect()
}

/// Each form of `clean`, with the rule by which `check` says that AITER would not read it as the clean one.
fn forms(clean: &str) -> Vec<(&'static str, Vec<u8>, Option<Rule>)> {
    let (header, rows) = clean.split_once('\n').unwrap();
    let each_line = |change: fn(&str) -> String| clean.lines().map(|line| change(line) + "\n").collect::<String>();
    let (bad_header, line_ending) = (Some(Rule::BadHeader), Some(Rule::LineEnding));
    let texts = [
        ("mark", format!("\u{feff}{clean}"), line_ending),
        ("CRLF", clean.replace('\n', "\r\n"), line_ending),
        ("CR", clean.replace('\n', "\r"), line_ending),
        ("no final newline", clean.trim_end().into(), None),
        ("semicolons", clean.replace(',', ";"), bad_header),
        ("decimal commas", clean.replace(',', ";").replace("8.5", "8,5"), bad_header),
        ("tabs", clean.replace(',', "\t"), bad_header),
        ("quotes", each_line(|line| format!("\"{}\"", line.replace(',', "\",\""))), None),
        ("spaces", clean.replace(',', " , "), Some(Rule::StraySpace)),
        ("spaces and quotes", each_line(|line| format!("\"{}\"", line.replace(',', "\", \""))), Some(Rule::StraySpace)),
        ("header case", format!("{}\n{rows}", header.to_uppercase()), bad_header),
        ("header order", each_line(|line| line.rsplit(',').collect::<Vec<_>>().join(",")), None),
        ("blank lines", clean.replace('\n', "\n\n  \n"), None),
        ("empty rows", format!("{clean}{}\n", ",".repeat(header.matches(',').count())), Some(Rule::BadValue)),
        ("title", format!("GLM, TP4: M and N by hand\n\n{clean}"), bad_header),
        ("separator hint", format!("sep=;\n{}", clean.replace(',', ";")), bad_header),
        ("comment", format!("{header}\n# decode\n{rows}"), Some(Rule::MalformedRow)),
        ("fence", format!("```csv\n{clean}```\n"), bad_header),
        ("header twice", format!("{clean}{header}\n"), Some(Rule::MalformedRow)),
        ("floats", clean.replace(",512,", ",512.0,"), None),
        ("exponents", clean.replace(",512,", ",5.12E+02,"), Some(Rule::BadValue)),
        ("empty column", each_line(|line| format!("{line},")), bad_header),
    ];
    let mut forms: Vec<_> = texts.into_iter().map(|(name, text, rule)| (name, text.into_bytes(), rule)).collect();
    forms.push(("UTF-16LE", utf16(clean, u16::to_le_bytes), bad_header));
    forms.push(("UTF-16BE", utf16(clean, u16::to_be_bytes), bad_header));
    forms.push(("Windows-1252", [b"Gr\xf6\xdfen\n", clean.as_bytes()].concat(), bad_header));
    forms
}

fn clean_table() -> String {
    gemm_text(&[line(1, "wgmma_a", "8.5"), line(1, "mma_a", "9"), line(64, "wgmma_b", "12")])
}

#[test]
fn a_saved_shape_list_gives_the_same_shapes() {
    let moe_list = format!("{MOE_KEY}\n1,512,256,8,2,{FP8_CELLS}\n");
    for clean in ["M,N,K\n1,512,256\n64,512,256\n", &moe_list] {
        let keys = |bytes: Vec<u8>| {
            let listed = shapes::parse(&Sheet::parse(Path::new("list.csv"), bytes)?, false);
            listed.map(|listed| listed.into_iter().map(|shape| shape.key).collect::<Vec<_>>())
        };
        let expected = keys(clean.into()).unwrap();
        assert_eq!(expected.len(), clean.lines().count() - 1);
        for (name, bytes, _) in forms(clean) {
            assert_eq!(keys(bytes).as_ref(), Ok(&expected), "{name}");
        }
        assert_eq!(keys(clean.to_lowercase().replace("torch.", "").into()), Ok(expected));
    }
}

#[test]
fn a_saved_table_gives_the_same_rows_and_its_own_bytes_back() {
    let rows = |table: Table| {
        let tables = Tables::default().with_tables([Ok(table)]);
        assert_eq!(tables.warnings(), [""; 0]);
        tables.rows().map(|row| (row.target.clone(), row.problem, row.kernel.clone(), row.us, row.fallback)).collect()
    };
    let clean = [table(GEMM_FILE, clean_table()).unwrap()];
    let expected: Vec<_> = rows(clean[0].clone());
    assert_eq!(expected.len(), 3);
    for (name, bytes, _) in forms(&clean_table()) {
        let saved = [table(GEMM_FILE, bytes.clone()).unwrap()];
        assert_eq!(saved[0].sheet().to_bytes(), bytes, "{name}");
        assert_eq!(rows(saved[0].clone()), expected, "{name}");
        assert_eq!(diff(&clean, &saved), [], "{name}");
        assert_eq!(rows(table(GEMM_FILE, merge(&saved).unwrap().bytes).unwrap()), expected, "{name}");
    }
}

#[test]
fn a_saved_table_takes_new_rows_in_its_own_form() {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes, _) in forms(&clean_table()) {
        let path = write(folder.path(), GEMM_FILE, &bytes);
        let writer = Writer::new(&path, Family::Blockscale, false).unwrap();
        writer.save(&[measured(gemm(128), "wgmma_a", 20.0)], &Registry).unwrap();
        assert!(std::fs::read(&path).unwrap().starts_with(&bytes), "{name}");
        let tokens: Vec<_> = Tables::read(&[path]).unwrap().rows().map(|row| row.problem.tokens()).collect();
        assert_eq!(tokens, [1, 1, 64, 128], "{name}");
    }
}

#[test]
fn check_reports_the_forms_that_aiter_would_misread() {
    for (name, bytes, rule) in forms(&clean_table()) {
        let found = check(&tree(&[(GEMM_FILE, bytes)]), &[&Registry]).unwrap().findings;
        assert_eq!(found.first().map(|finding| finding.rule), rule, "{name}: {found:?}");
    }
}

#[test]
fn merging_turns_every_form_into_one_that_aiter_reads() {
    for (name, bytes, _) in forms(&clean_table()) {
        let merged = merge(&[table(GEMM_FILE, bytes).unwrap()]).unwrap().bytes;
        let found = check(&tree(&[(GEMM_FILE, merged)]), &[&Registry]).unwrap().findings;
        assert!(found.iter().all(|finding| finding.rule == Rule::LineEnding), "{name}: {found:?}");
    }
}

#[test]
fn a_time_is_read_with_the_marks_that_its_file_uses() {
    let times = |delimiter: &str, rows: &[[&str; 2]]| -> Vec<Option<f64>> {
        let row = |[n, us]: &[&str; 2]| format!("256|1|\"{n}\"|256|\"{us}\"|ck_a\n");
        let text = format!("cu_num|M|N|K|us|kernelName\n{}", rows.iter().map(row).collect::<String>());
        table(GEMM_FILE, text.replace('|', delimiter)).unwrap().rows().map(|row| row.unwrap().us()).collect()
    };
    assert_eq!(times(",", &[["8,192", "1,234"]]), [Some(1234.0)]);
    assert_eq!(times(",", &[["512", "1,234"], ["640", "8.5"]]), [Some(1234.0), Some(8.5)]);
    assert_eq!(times(",", &[["512", "1,234"], ["640", "8,5"]]), [Some(1.234), Some(8.5)]);
    assert_eq!(times(",", &[["512", "1.234"], ["640", "1,234.5"]]), [Some(1.234), Some(1234.5)]);
    assert_eq!(times(";", &[["512", "1,234"]]), [Some(1.234)]);
    let beside_a_percentage = "cu_num;M;N;K;us;errRatio;kernelName\n256;1;512;256;28,438;0.0%;ck_a\n";
    assert_eq!(table(GEMM_FILE, beside_a_percentage).unwrap().rows().next().unwrap().unwrap().us(), Some(28.438));
    // Nothing in these files tells thousands from decimals.
    assert_eq!(times(",", &[["512", "1,234"]]), [None]);
    assert_eq!(times(";", &[["512", "1.234"], ["640", "8,5"]]), [None, Some(8.5)]);
}

#[test]
fn a_time_saved_among_decimal_commas_reads_back_as_it_was() {
    let folder = tempfile::tempdir().unwrap();
    let path =
        write(folder.path(), GEMM_FILE, clean_table().replace(',', ";").replace("8.5", "8,5").replace("0.0", "0"));
    let writer = Writer::new(&path, Family::Blockscale, false).unwrap();
    writer.save(&[measured(gemm(128), "wgmma_a", 17.125)], &Registry).unwrap();
    let times: Vec<_> = Tables::read(&[path]).unwrap().rows().filter_map(|row| row.us).collect();
    assert_eq!(times, [8.5, 9.0, 12.0, 17.125]);
}

#[test]
fn one_windows_1252_byte_garbles_no_other_row_and_survives_a_save() {
    let folder = tempfile::tempdir().unwrap();
    let noted = |m, note: &[u8]| [line(m, "wgmma_a", "9").as_bytes(), b",", note, b"\n"].concat();
    let head = [format!("{GEMM_HEADER},note\n").into(), noted(1, "gr\u{f6}\u{df}er".as_bytes()), noted(2, b"5 \xb5s")]
        .concat();
    let path = write(folder.path(), GEMM_FILE, [head.clone(), noted(4, b"caf\xe9")].concat());
    let read = Table::read(&path).unwrap();
    assert_eq!(read.rows().next().unwrap().unwrap().get("note"), "gr\u{f6}\u{df}er");

    let writer = Writer::new(&path, Family::Blockscale, false).unwrap();
    writer.save(&[measured(gemm(4), "wgmma_b", 7.0)], &Registry).unwrap();
    let saved = std::fs::read(&path).unwrap();
    assert!(saved.starts_with(&head) && saved.ends_with(b",caf\xe9\n"));
    let times: Vec<_> = Tables::read(&[path]).unwrap().rows().filter_map(|row| row.us).collect();
    assert_eq!(times, [9.0, 9.0, 7.0]);
}

#[test]
fn sizes_grouped_by_a_windows_1252_space_are_still_read() {
    let sheet = Sheet::parse(Path::new("list.csv"), b"M;N;K\n1;4\xa0096;512\xa0\n".into()).unwrap();
    assert_eq!(shapes::parse(&sheet, false).unwrap()[0].key.to_string(), "M=1 N=4096 K=512");
}

#[test]
fn a_quoted_cell_may_span_lines_but_a_stray_quote_swallows_nothing() {
    let lines = |text: &str| -> Vec<usize> {
        Sheet::parse(Path::new("list.csv"), text.into()).unwrap().records().map(|record| record.line).collect()
    };
    assert_eq!(lines("M,N,K,note\n1,2,3,\"two\nlines\"\n4,5,6,\n"), [2, 4]);
    assert_eq!(lines("M,N,K,note\n1,2,3,\"stray\n4,5,6,\n7,8,9,5\"\n"), [2, 3, 4]);
}
