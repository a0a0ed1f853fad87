//! Compares a tree with the one that it was changed from.

use std::collections::{HashMap, HashSet, VecDeque};
use std::path::Path;

use super::{Finding, Rule, Tree};
use crate::{Family, Record, Sheet, Table, text};

/// The findings of `tree` that `base` does not have. A finding stays old when its line moves, even to another file.
pub fn added_findings(tree: &Tree, findings: Vec<Finding>, base: &Tree, base_findings: &[Finding]) -> Vec<Finding> {
    let mut old: HashMap<_, Vec<&str>> = HashMap::new();
    for (mark, finding) in marks(base, base_findings).into_iter().zip(base_findings) {
        old.entry(mark).or_default().push(&finding.file);
    }
    // A line and its copy in another file have one mark, and it is the copy that is new.
    let marks = marks(tree, &findings);
    let mut is_new = vec![true; findings.len()];
    for same_file_only in [true, false] {
        for ((is_new, mark), finding) in
            is_new.iter_mut().zip(&marks).zip(&findings).filter(|((is_new, _), _)| **is_new)
        {
            if let Some(files) = old.get_mut(mark)
                && let Some(at) = files.iter().position(|&file| !same_file_only || file == finding.file)
            {
                files.swap_remove(at);
                *is_new = false;
            }
        }
    }
    findings.into_iter().zip(is_new).filter_map(|(finding, is_new)| is_new.then_some(finding)).collect()
}

/// What identifies each finding: its rule, and its line's text or, if it is about a whole file, that file's name.
fn marks(tree: &Tree, findings: &[Finding]) -> Vec<(Rule, String)> {
    let mut marks = Vec::with_capacity(findings.len());
    for of_file in findings.chunk_by(|a, b| a.file == b.file) {
        let name = &of_file[0].file;
        let text = tree.files.get(name).and_then(|bytes| text::decode(Path::new(name), bytes.clone()).ok());
        let lines: Vec<&str> = text::lines(text.as_deref().unwrap_or_default()).map(|line| line.text).collect();
        marks.extend(of_file.iter().map(|finding| {
            let mark = match finding.rule {
                Rule::OrphanFile | Rule::LineEnding | Rule::StraySpace => name.clone(),
                Rule::BadHeader => format!("{name}: {}", finding.message),
                _ => lines.get(finding.line - 1).map_or("", |line| line.trim()).to_owned(),
            };
            (finding.rule, mark)
        }));
    }
    marks
}

/// A row, as far as additivity is concerned.
struct Content {
    line: usize,
    /// Its cells under their columns' names, so that a new line ending or an empty new column changes nothing.
    cells: String,
    key: Option<String>,
}

/// A finding for each row of `base` that `tree` changes, removes or moves.
pub fn non_additions(tree: &Tree, base: &Tree) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (name, old_bytes) in &base.files {
        let family = Family::ALL.into_iter().find(|&family| base.picks(family, name));
        let Some(family) = family.filter(|_| tree.files.get(name) != Some(old_bytes)) else { continue };
        let old = contents(name, old_bytes, family);
        match tree.files.get(name) {
            Some(bytes) => compare(name, &old, &contents(name, bytes, family), &mut findings),
            None if old.is_empty() => {}
            None => {
                let message = format!("the file is gone, with its {} rows", old.len());
                findings.push(Finding::new(Rule::NotAdditive, name, 1, message));
            }
        }
    }
    findings
}

fn contents(name: &str, bytes: &[u8], family: Family) -> Vec<Content> {
    let Ok(sheet) = Sheet::parse(Path::new(name), bytes.to_vec()) else { return Vec::new() };
    let table = Table::new(sheet.clone(), family).ok();
    let content = |record: Record<'_>| {
        let names = sheet.columns().iter().map(String::as_str).chain(std::iter::repeat(""));
        let mut cells: Vec<_> = names.zip(&record.cells).filter(|(_, cell)| !cell.is_empty()).collect();
        cells.sort();
        let (line, cells) = (record.line, format!("{cells:?}"));
        let row = table.as_ref().and_then(|table| table.row(record).ok());
        let key =
            row.map(|row| format!("{}, {}{}", row.target, row.key, if row.is_fallback() { " (fallback)" } else { "" }));
        Content { line, cells, key }
    };
    sheet.records().map(content).collect()
}

fn compare(file: &str, old: &[Content], new: &[Content], findings: &mut Vec<Finding>) {
    let mut unclaimed: HashMap<&str, VecDeque<usize>> = HashMap::new();
    new.iter().for_each(|row| unclaimed.entry(&row.cells).or_default().push_back(row.line));
    let kept: Vec<Option<usize>> = old.iter().map(|row| unclaimed.get_mut(row.cells.as_str())?.pop_front()).collect();
    let claimed: HashSet<usize> = kept.iter().flatten().copied().collect();
    let in_order = longest_rise(&kept.iter().flatten().copied().collect::<Vec<_>>());
    let fresh = new.iter().filter(|row| !claimed.contains(&row.line));
    let fresh: HashMap<&str, usize> = fresh.filter_map(|row| Some((row.key.as_deref()?, row.line))).collect();

    // Removed rows have no line of their own, so each run of them is reported at the line that it followed.
    let mut removed: Vec<(usize, &Content, usize)> = Vec::new();
    let mut anchor = 1;
    for (row, kept) in old.iter().zip(kept) {
        let mut report = |line, what: &str| {
            let message = format!("this row {what}; it was line {} in the base", row.line);
            findings.push(Finding::new(Rule::NotAdditive, file, line, message));
        };
        match (kept, row.key.as_deref().and_then(|key| fresh.get(key)), removed.last_mut()) {
            (Some(line), ..) if in_order.contains(&line) => anchor = line,
            (Some(line), ..) => report(line, "has moved"),
            (None, Some(&line), _) => report(line, "has changed"),
            (None, None, Some((line, _, count))) if *line == anchor => *count += 1,
            (None, None, _) => removed.push((anchor, row, 1)),
        }
    }
    findings.extend(removed.into_iter().map(|(line, first, count)| {
        let what = if count == 1 { "a row was".into() } else { format!("{count} rows were") };
        let key = first.key.as_ref().map(|key| format!(": {key}")).unwrap_or_default();
        let message = format!("{what} removed after this line, from line {} of the base{key}", first.line);
        Finding::new(Rule::NotAdditive, file, line, message)
    }));
}

/// The most values that can stay where they are while the sequence rises.
fn longest_rise(values: &[usize]) -> HashSet<usize> {
    // `ends[n]` is the position of the least value that ends a rise of n + 1.
    let mut ends: Vec<usize> = Vec::new();
    let mut previous = Vec::with_capacity(values.len());
    for (position, value) in values.iter().enumerate() {
        let length = ends.partition_point(|&end| values[end] < *value);
        previous.push(length.checked_sub(1).map(|shorter| ends[shorter]));
        if length == ends.len() { ends.push(position) } else { ends[length] = position }
    }
    std::iter::successors(ends.last().copied(), |&position| previous[position])
        .map(|position| values[position])
        .collect()
}
