//! The rules that compare the rows of a family.

use std::collections::HashMap;

use tilehone_core::Target;

use super::finding::{Finding, Rule};
use crate::family::Family;
use crate::key::Key;
use crate::table::TableRow;

#[derive(Clone, Copy)]
struct Seen<'a> {
    /// Its position in the family.
    order: usize,
    file: &'a str,
    line: usize,
    tokens: usize,
    us: Option<f64>,
}

impl Seen<'_> {
    fn finding(&self, rule: Rule, message: String, other: &Seen<'_>) -> Finding {
        Finding::new(rule, self.file, self.line, message).other(other.file, other.line)
    }
}

pub(super) struct Keys<'a> {
    family: Family,
    count: usize,
    /// By target, shape, and whether they are fallback rows.
    shapes: HashMap<(Target, Key, bool), Vec<Seen<'a>>>,
}

impl<'a> Keys<'a> {
    pub fn new(family: Family) -> Self {
        Self { family, count: 0, shapes: HashMap::new() }
    }

    pub fn add(&mut self, file: &'a str, row: TableRow<'_>) {
        let seen = Seen { order: self.count, file, line: row.record.line, tokens: row.key.tokens(), us: row.us() };
        let is_fallback = row.is_fallback();
        self.shapes.entry((row.target, row.key.into_shape(), is_fallback)).or_default().push(seen);
        self.count += 1;
    }

    /// `base_line` gives a row's place in the base. Of rows with one key, one that was there is not the duplicate.
    pub fn report(mut self, base_line: impl Fn(&str, usize) -> Option<(String, usize)>, findings: &mut Vec<Finding>) {
        let base_file = format!("{}.csv", self.family.name());
        let seniority = |row: &Seen<'_>| {
            let place = base_line(row.file, row.line).map(|(file, line)| (file != base_file, file, line));
            (place.is_none(), place)
        };
        for ((target, shape, _), rows) in &mut self.shapes {
            rows.sort_by_key(|row| row.tokens);
            rows.chunk_by_mut(|a, b| a.tokens == b.tokens).for_each(|twins| twins.sort_by_cached_key(seniority));
            rows.dedup_by(|later, first| {
                let is_duplicate = later.tokens == first.tokens;
                findings.extend(is_duplicate.then(|| duplicate(target, shape, first, later)));
                is_duplicate
            });
            inversions(self.family, rows, findings);
        }
        if self.family == Family::Fmoe {
            self.shadows(findings);
        }
    }

    fn shadows(&self, findings: &mut Vec<Finding>) {
        let mut rivals: HashMap<_, Vec<(&Seen<'_>, &str)>> = HashMap::new();
        for ((target, shape, is_fallback), rows) in &self.shapes {
            if *is_fallback || crate::key::is_ours(target) {
                continue;
            }
            let (Some(activation), Ok(common)) = (shape.get("act_type"), shape.with("act_type", "No")) else {
                continue;
            };
            for row in rows {
                rivals.entry((target, common.with_tokens(row.tokens))).or_default().push((row, activation));
            }
        }
        for rows in rivals.values_mut() {
            rows.sort_by_key(|(row, _)| row.order);
            let (first, served) = rows[0];
            for (row, activation) in &rows[1..] {
                let message = format!("AITER ignores act_type, so it serves {activation} from the row for {served}");
                findings.push(row.finding(Rule::ShadowedRow, message, first));
            }
        }
    }
}

fn duplicate(target: &Target, shape: &Key, first: &Seen<'_>, later: &Seen<'_>) -> Finding {
    let help = match first.us.zip(later.us) {
        Some((other, this)) if this < other => format!("keep one; this row is faster ({this} us against {other} us)"),
        Some((other, this)) if other < this => format!("keep one; the other is faster ({other} us against {this} us)"),
        _ => "keep one".into(),
    };
    let message = format!("two tunings for {target}, {}", shape.with_tokens(later.tokens));
    later.finding(Rule::DuplicateKey, message, first).help(help)
}

/// `rows` are one shape's, in rising order of tokens.
fn inversions(family: Family, rows: &[Seen<'_>], findings: &mut Vec<Finding>) {
    let column = family.token_column().unwrap_or_default();
    let mut fastest: Option<(f64, &Seen<'_>)> = None;
    for (us, row) in rows.iter().rev().filter_map(|row| Some((row.us?, row))) {
        match fastest {
            Some((least, larger)) if us > 2.0 * least => {
                let (small, large) = (row.tokens, larger.tokens);
                let message = format!("{column}={small} takes {us} us, over twice the {least} us of {column}={large}");
                findings.push(row.finding(Rule::TimingInversion, message, larger).help("tune it again"));
            }
            Some((least, _)) if least < us => {}
            _ => fastest = Some((us, row)),
        }
    }
}
