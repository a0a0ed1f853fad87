//! From a file's bytes to its text, within limits.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16LE};
use tilehone_core::Result;

pub use crate::escape::printable;
use crate::origin::{Origin, file_error};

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

/// The bytes of `file` from its present position on.
pub(crate) fn read_open(path: &Path, file: &File) -> Result<Vec<u8>> {
    let size = file.metadata().map_err(|error| file_error(path, error))?.len();
    check_size(path, usize::try_from(size).unwrap_or(usize::MAX))?;
    // A pipe states no size, so the limit holds for the reading too.
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(|error| file_error(path, error))?;
    bytes.shrink_to_fit();
    check_size(path, bytes.len()).map(|()| bytes)
}

pub(crate) fn check_size(path: &Path, bytes: usize) -> Result<()> {
    if bytes <= MAX_FILE_BYTES {
        return Ok(());
    }
    Err(file_error(path, format_args!("the file is over the limit of {} MB", MAX_FILE_BYTES >> 20)))
}

/// Text from UTF-8, or from UTF-16 with a byte order mark. The mark is dropped, and a byte that is invalid becomes
/// U+FFFD. `path` is for messages.
pub fn decode(path: &Path, bytes: Vec<u8>) -> Result<String> {
    StoredText::decode(path, bytes).map(|stored| stored.text)
}

/// A file's text, with what it takes to write it back as it was.
#[derive(Debug, Clone)]
pub(crate) struct StoredText {
    pub text: String,
    encoding: &'static Encoding,
    byte_order_mark: Vec<u8>,
    /// The bytes after the mark, if the text cannot give them back because some are invalid.
    malformed: Option<Vec<u8>>,
}

impl StoredText {
    pub fn decode(path: &Path, mut bytes: Vec<u8>) -> Result<Self> {
        let (text, encoding, is_malformed) = UTF_8.decode(&bytes);
        if text.contains('\0') {
            let problem = "the file has NUL bytes, so it is a workbook, an archive or other binary data, or UTF-16 \
                           with no byte order mark; save it as UTF-8 text";
            return Err(file_error(path, problem));
        }
        let text = text.into_owned();
        let byte_order_mark = bytes.drain(..Encoding::for_bom(&bytes).map_or(0, |(_, length)| length)).collect();
        Ok(Self { text, encoding, byte_order_mark, malformed: is_malformed.then_some(bytes) })
    }

    pub fn has_mark(&self) -> bool {
        !self.byte_order_mark.is_empty()
    }

    pub fn is_malformed(&self) -> bool {
        self.malformed.is_some()
    }

    /// The first line with an invalid byte.
    pub fn malformed_line(&self) -> Option<usize> {
        self.malformed.as_ref()?;
        lines(&self.text).find(|line| line.text.contains(char::REPLACEMENT_CHARACTER)).map(|line| line.number)
    }

    /// The encoding's name, unless it is UTF-8.
    pub fn foreign_encoding(&self) -> Option<&'static str> {
        (self.encoding != UTF_8).then(|| self.encoding.name())
    }

    /// Whether [`StoredText::encode`] gives the file's bytes back from [`StoredText::source`].
    pub fn is_editable(&self) -> bool {
        self.encoding == UTF_8 || !self.is_malformed()
    }

    /// The text in UTF-8, in which the invalid bytes of a UTF-8 file stay as they are.
    pub fn source(&self) -> &[u8] {
        self.malformed.as_deref().filter(|_| self.encoding == UTF_8).unwrap_or(self.text.as_bytes())
    }

    /// A file in this one's encoding, from bytes such as those of [`StoredText::source`].
    pub fn encode(&self, source: Vec<u8>) -> Vec<u8> {
        let mut bytes = self.byte_order_mark.clone();
        if self.encoding == UTF_8 {
            bytes.extend(source);
        } else {
            let unit_bytes = if self.encoding == UTF_16LE { u16::to_le_bytes } else { u16::to_be_bytes };
            bytes.extend(String::from_utf8_lossy(&source).encode_utf16().flat_map(unit_bytes));
        }
        bytes
    }

    /// The bytes that were read.
    pub fn to_bytes(&self) -> Vec<u8> {
        match &self.malformed {
            Some(bytes) => [self.byte_order_mark.as_slice(), bytes].concat(),
            None => self.encode(self.text.clone().into_bytes()),
        }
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
