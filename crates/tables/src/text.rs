//! From a file's bytes to its text, within limits.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use tilehone_core::Result;

use crate::Origin;
pub use crate::escape::printable;
pub(crate) use crate::escape::quoted;
use crate::origin::file_error;

/// The largest file that is read.
pub const MAX_FILE_BYTES: usize = 256 << 20;
/// The longest line of a table or shape list.
pub const MAX_LINE_BYTES: usize = 1 << 20;

/// A file's text. See [`read_bytes`] and [`decode`].
pub fn read(path: &Path) -> Result<String> {
    decode(path, read_bytes(path)?)
}

/// A file's bytes, unless there are over [`MAX_FILE_BYTES`].
pub fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    read_open(path, &File::open(path).map_err(|error| file_error(path, error))?)
}

pub(crate) fn read_open(path: &Path, file: &File) -> Result<Vec<u8>> {
    let too_large = || file_error(path, format_args!("the file is over the limit of {} MB", MAX_FILE_BYTES >> 20));
    let size = file.metadata().map_err(|error| file_error(path, error))?.len();
    if size > MAX_FILE_BYTES as u64 {
        return Err(too_large());
    }
    // A pipe states no size, so the limit holds for the reading too.
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(|error| file_error(path, error))?;
    if bytes.len() > MAX_FILE_BYTES { Err(too_large()) } else { Ok(bytes) }
}

/// Text from UTF-8, UTF-16 with a byte order mark, or Windows-1252. The mark is dropped. `path` is for messages.
pub fn decode(path: &Path, bytes: Vec<u8>) -> Result<String> {
    Charset::decode(path, bytes).map(|(text, _)| text)
}

/// How a text was stored.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Charset {
    encoding: &'static Encoding,
    pub has_mark: bool,
}

impl Charset {
    pub fn decode(path: &Path, bytes: Vec<u8>) -> Result<(String, Self)> {
        let marked = Encoding::for_bom(&bytes).is_some();
        let (text, encoding) = match String::from_utf8(bytes) {
            Ok(text) if !marked => (text, UTF_8),
            other => {
                let bytes = other.map_or_else(|error| error.into_bytes(), String::into_bytes);
                let (text, encoding, _) = WINDOWS_1252.decode(&bytes);
                (text.into_owned(), encoding)
            }
        };
        if text.contains('\0') {
            let problem = "the file has NUL bytes, so it is a workbook, an archive or other binary data, or UTF-16 \
                           with no byte order mark; save it as UTF-8 text";
            return Err(file_error(path, problem));
        }
        Ok((text, Self { encoding, has_mark: marked }))
    }

    pub fn encode(self, text: &str) -> Vec<u8> {
        let text = if self.has_mark { format!("\u{feff}{text}") } else { text.to_owned() };
        if self.encoding == UTF_16LE {
            text.encode_utf16().flat_map(u16::to_le_bytes).collect()
        } else if self.encoding == UTF_16BE {
            text.encode_utf16().flat_map(u16::to_be_bytes).collect()
        } else {
            self.encoding.encode(&text).0.into_owned()
        }
    }

    /// The encoding's name, unless it is UTF-8.
    pub fn foreign(self) -> Option<&'static str> {
        (self.encoding != UTF_8).then(|| self.encoding.name())
    }
}

/// A line, which LF, CRLF or CR ends.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Line<'a> {
    /// From 1.
    pub number: usize,
    /// The offset of its first byte.
    pub start: usize,
    /// The offset of the next line.
    pub next: usize,
    /// Without the ending.
    pub text: &'a str,
}

pub(crate) fn lines(text: &str) -> impl Iterator<Item = Line<'_>> + Clone {
    let (mut number, mut next) = (0, 0);
    std::iter::from_fn(move || {
        let (start, rest) = (next, &text[next..]);
        if rest.is_empty() {
            return None;
        }
        let length = memchr::memchr2(b'\n', b'\r', rest.as_bytes()).unwrap_or(rest.len());
        let ending = if rest[length..].starts_with("\r\n") { 2 } else { 1 };
        (number, next) = (number + 1, text.len().min(start + length + ending));
        Some(Line { number, start, next, text: &rest[..length] })
    })
}

pub(crate) fn check_line_lengths(path: &Path, text: &str) -> Result<()> {
    let Some(line) = lines(text).find(|line| line.text.len() > MAX_LINE_BYTES) else { return Ok(()) };
    let origin = Origin { path: path.into(), line: line.number };
    Err(origin.error(format_args!("the line is over the limit of {} MB", MAX_LINE_BYTES >> 20)))
}
