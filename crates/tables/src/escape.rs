//! Keeps users' text as text wherever we write it: on a terminal, in CSV, in JSON, in Markdown and in HTML.

use std::borrow::Cow;
use std::path::Path;

/// Whether a character can steer a terminal, break a line or reorder the text around it.
fn acts(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn spelled_out(text: &str, is_spelled_out: impl Fn(char) -> bool) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if is_spelled_out(character) { shown.extend(character.escape_default()) } else { shown.push(character) }
    }
    shown
}

/// `text` on one line, with its control characters spelled out, as in `\n` and `\u{1b}`.
pub fn printable(text: &str) -> String {
    spelled_out(text, acts)
}

/// As [`printable`], for a whole message, whose own line breaks stay.
pub fn printable_lines(text: &str) -> String {
    spelled_out(text, |character| acts(character) && character != '\n')
}

/// As [`printable`], for a path. Messages use it in place of [`Path::display`].
pub fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy())
}

/// A piece of a file, made fit for a message: in backticks, short, and printable.
pub fn quoted(text: &str) -> String {
    const LONGEST: usize = 160;
    let shown = printable(&text[..text.floor_char_boundary(LONGEST)]);
    format!("`{shown}{}`", if text.len() > LONGEST { "..." } else { "" })
}

/// A cell of CSV output: printable, and with an apostrophe in front if a spreadsheet would take it for a formula.
pub fn csv_cell(text: &str) -> String {
    let start = text.trim_start();
    let is_formula = start.len() > 1 && start.starts_with(['=', '+', '-', '@']) && start.parse::<f64>().is_err();
    format!("{}{}", if is_formula { "'" } else { "" }, printable(text))
}

/// A JSON document with the same values, in which the control characters that JSON allows are escaped as well.
pub fn json(document: &str) -> Cow<'_, str> {
    let is_escaped = |character: char| acts(character) && character != '\n';
    if !document.contains(is_escaped) {
        return document.into();
    }
    let spell = |c: char| if is_escaped(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    document.chars().map(spell).collect()
}

/// A Markdown code span that `text` cannot leave, even inside a table.
pub fn markdown_code(text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("`{}`", printable(text).replace('`', "'").replace('|', "\\|")) }
}

/// `text` as the content, or a quoted attribute, of an HTML or SVG element.
pub(crate) fn markup(text: &str) -> String {
    let text = printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}
