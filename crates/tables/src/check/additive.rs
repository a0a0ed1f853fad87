//! The rule that a change may only add rows.

use std::collections::{HashMap, HashSet};

use super::finding::{Finding, Rule};
use super::pairing::{ChangedFile, Line, Pairing};
use super::tree::Tree;

/// A finding for each row of the base that `tree` changes, removes or moves.
pub(super) fn non_additions(tree: &Tree, pairing: &Pairing<'_>) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (&name, file) in &pairing.changed {
        if tree.files.contains_key(name) {
            compare(name, file, &mut findings);
        } else if let rows @ 1.. = file.old.iter().filter(|line| line.is_row).count() {
            findings.push(Finding::new(Rule::NotAdditive, name, 1, format!("the file is gone, with its {rows} rows")));
        }
    }
    findings
}

fn compare(file: &str, ChangedFile { old, new, kept, .. }: &ChangedFile, findings: &mut Vec<Finding>) {
    let rows: Vec<(&Line, Option<usize>)> =
        old.iter().zip(kept.iter().copied()).filter(|(line, _)| line.is_row).collect();
    let claimed: HashSet<usize> = kept.iter().flatten().copied().collect();
    let in_order = longest_rise(&rows.iter().filter_map(|(_, kept)| *kept).collect::<Vec<_>>());
    let fresh = new.iter().filter(|row| row.is_row && !claimed.contains(&row.number));
    let fresh: HashMap<&str, usize> = fresh.filter_map(|row| Some((row.key.as_deref()?, row.number))).collect();

    // Removed rows have no line of their own, so each run of them is reported at the line that it followed.
    let mut removed: Vec<(usize, &Line, usize)> = Vec::new();
    let mut anchor = 1;
    for (row, kept) in rows {
        let mut report = |line, what: &str| {
            let message = format!("this row {what}; it was line {} in the base", row.number);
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
        let message = format!("{what} removed after this line, from line {} of the base{key}", first.number);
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
