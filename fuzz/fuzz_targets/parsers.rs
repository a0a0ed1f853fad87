//! Gives the same bytes to every parser: none may panic, hang or lose a row.
#![no_main]

use std::path::Path;

use libfuzzer_sys::fuzz_target;
use tilehone_models::{Config, Deployment, Engine, parse_log_line};
use tilehone_tables::check::{Tree, check_against};
use tilehone_tables::report::Report;
use tilehone_tables::{Family, Query, Sheet, Table, Tables, amd, diff, merge, shapes, text};

fuzz_target!(|bytes: &[u8]| {
    let path = Path::new("input");
    let Ok(text) = text::decode(path, bytes.to_vec()) else { return };
    config(&text);
    text.lines().for_each(|line| drop(parse_log_line(line)));

    let Ok(sheet) = Sheet::parse(path, bytes.to_vec()) else { return };
    assert_eq!(sheet.to_bytes(), bytes);
    for shape in shapes::parse(&sheet, false).into_iter().flatten() {
        drop(shape.key.problem());
        drop(Query::read_all(&sheet, shape.key.family()));
    }
    let table = Table::from_sheet(sheet, false);
    checker(table.as_ref().map_or(Family::Blockscale, Table::family), bytes);
    if let Ok(table) = table {
        lookups(&table);
        tools([table]);
    }
});

fn config(text: &str) {
    let Ok(config) = Config::parse(text) else { return };
    for (engine, tp, ep) in [(Engine::Vllm, 1, 1), (Engine::Sglang, 4, 4), (Engine::Transformers, 2, 1)] {
        let any_architecture = engine == Engine::Transformers;
        drop(config.layers(&Deployment { engine, tp, ep, any_architecture, ..Deployment::default() }));
    }
}

fn checker(family: Family, bytes: &[u8]) {
    let tree = |bytes: &[u8]| Tree::from_files(Path::new(""), [(format!("{family}.csv"), bytes.to_vec())]);
    let whole = tree(bytes);
    let Ok(checked) = check_against(&whole, &whole, &[], true) else { return };
    assert_eq!(checked.findings, []);
    drop(check_against(&tree(&bytes[..bytes.len() / 2]), &whole, &[], true));
}

fn lookups(table: &Table) {
    let ours = Tables::default().with_tables([Ok(table.clone())]);
    for row in ours.rows() {
        assert!(ours.lookup(&row.target, &row.problem, |_| true).step.is_tuned());
        drop(ours.nearest(&row.target, &row.problem.with_tokens(3)));
    }
    let aiter = amd::Tables::default().with_tables([table.clone()]);
    for row in table.rows().flatten().take(4) {
        drop(aiter.explain(&row.target, &row.key, true));
        drop(aiter.spans(&row.target, &row.key, false, 1 << 20));
    }
}

fn tools(tables: [Table; 1]) {
    assert_eq!(diff(&tables, &tables), []);
    if let Ok(merged) = merge(&tables) {
        let sheet = Sheet::parse(Path::new("merged"), merged.bytes);
        let reread = sheet.and_then(|sheet| Table::new(sheet, tables[0].family())).expect("a merged table reads");
        assert_eq!(reread.rows().flatten().count(), merged.rows);
    }
    assert!(!Report::new(&[(String::new(), tables.into())], None).html().contains("<script"));
}
