//! From one record's text to its cells, and back.

use std::borrow::Cow;
use std::cell::RefCell;

/// A cell without its padding.
pub(crate) fn trim(cell: &str) -> &str {
    // Joining files leaves byte order marks inside, and editors leave zero-width spaces and an end-of-file mark. A
    // no-break space in a Windows code page is not UTF-8, so it arrives as the replacement character.
    let is_padding = |c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}' | '\u{1a}' | '\u{fffd}');
    match cell.as_bytes() {
        [b'!'..=b'~', .., b'!'..=b'~'] | [b'!'..=b'~'] => cell,
        _ => cell.trim_matches(is_padding),
    }
}

/// The first cell of a comma-separated line that is a name or a text with spaces around it. AITER reads tables with
/// pandas, which keeps those spaces, so the cell matches nothing. Around a number it drops them.
pub(crate) fn padded_text(line: &str) -> Option<&str> {
    memchr::memchr2(b' ', b'\t', line.as_bytes())?;
    let mut padded = line.split(',').filter(|cell| cell.len() != cell.trim().len() && !cell.trim().is_empty());
    padded.find(|cell| cell.trim().trim_end_matches('%').parse::<f64>().is_err())
}

/// A record's cells, trimmed and unquoted.
pub(crate) fn split(record: &str, delimiter: u8) -> Vec<Cow<'_, str>> {
    if record.contains('"') {
        let cells = split_bytes(record.as_bytes(), delimiter);
        cells.iter().map(|cell| trim(&String::from_utf8_lossy(cell)).to_owned().into()).collect()
    } else if delimiter == b' ' {
        record.split_whitespace().map(Cow::Borrowed).collect()
    } else {
        let mut cells = Vec::with_capacity(16);
        cells.extend(record.split(char::from(delimiter)).map(|cell| Cow::Borrowed(trim(cell))));
        cells
    }
}

thread_local! {
    /// Building a reader builds its automaton, which takes far longer than reading a line.
    static READER: RefCell<Option<(u8, csv_core::Reader)>> = const { RefCell::new(None) };
}

/// A record's cells, unquoted, whatever their encoding.
pub(crate) fn split_bytes(record: &[u8], delimiter: u8) -> Vec<Vec<u8>> {
    use csv_core::ReadFieldResult::{Field, InputEmpty};

    READER.with_borrow_mut(|cached| {
        cached.take_if(|(built_for, _)| *built_for != delimiter);
        let build = || (delimiter, csv_core::ReaderBuilder::new().delimiter(delimiter).build());
        let (_, reader) = cached.get_or_insert_with(build);
        reader.reset();
        let mut cells = Vec::new();
        let mut cell = vec![0; record.len() + 1];
        let (mut input, mut filled) = (record, 0);
        loop {
            // The reader takes a quote for the start of a cell only as its first byte, so spaces before it must go.
            while let (0, [b' ', rest @ ..]) = (filled, input) {
                input = rest;
            }
            let (state, read, written) = reader.read_field(input, &mut cell[filled..]);
            (input, filled) = (&input[read..], filled + written);
            match state {
                InputEmpty => {}
                Field { .. } => {
                    cells.push(cell[..filled].to_vec());
                    filled = 0;
                }
                _ => return cells,
            }
        }
    })
}

/// A record's text with no line ending, and with quotes where a cell needs them.
pub(crate) fn join(cells: impl IntoIterator<Item = impl AsRef<str>>, delimiter: u8) -> String {
    let cells: Vec<_> = cells.into_iter().collect();
    let cells: Vec<&[u8]> = cells.iter().map(|cell| cell.as_ref().as_bytes()).collect();
    String::from_utf8_lossy(&join_bytes(&cells, delimiter)).into_owned()
}

/// As [`join`], whatever the cells' encoding.
pub(crate) fn join_bytes(cells: &[impl AsRef<[u8]>], delimiter: u8) -> Vec<u8> {
    // A run of spaces is one delimiter, so between spaces only quotes can show an empty cell.
    let hides_a_cell = delimiter == b' ' && cells.iter().any(|cell| cell.as_ref().is_empty());
    let quoting = if hides_a_cell { csv::QuoteStyle::Always } else { csv::QuoteStyle::Necessary };
    let mut builder = csv::WriterBuilder::new();
    let mut writer = builder.delimiter(delimiter).quote_style(quoting).buffer_capacity(256).from_writer(Vec::new());
    writer.write_record(cells).expect("memory takes any record");
    let mut record = writer.into_inner().expect("memory takes any record");
    record.pop();
    record
}
