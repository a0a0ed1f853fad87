//! The lookups that AITER, tilehone, vLLM and SGLang print, behind whatever a server puts before them.

mod aiter;
mod engines;
mod sighting;

use tilehone_core::{Error, Result};

use self::sighting::Reading;
pub use self::sighting::Sighting;

/// Reads a message, or gives nothing if it is damaged.
type Parser = fn(&str) -> Option<Reading>;

/// How each kind of message begins.
const OPENINGS: [(&str, Parser); 10] = [
    ("tuned step=", aiter::ours),
    ("shape is M:", aiter::gemm),
    ("shape M:", aiter::gemm),
    ("shape is B:", aiter::batched_gemm),
    ("[fused_moe] using ", aiter::moe),
    ("[fused_moe] no tuned FlyDSL config ", aiter::moe),
    ("Config file not found at ", engines::missing_file),
    ("MoE config file not found at ", engines::missing_file),
    ("Using configuration from ", engines::found_file),
    ("Using MoE kernel config from ", engines::found_file),
];

/// The lookups in one line of a log: none for most lines, and several where ranks wrote over each other.
///
/// A message that begins as a lookup does gives an error if it cannot be read, because it is cut short for instance,
/// or if it belongs to no known family.
pub fn parse_log_line(line: &str) -> Vec<Result<Sighting>> {
    // Lines copied from a web page come with no-break spaces.
    if line.contains('\u{a0}') {
        return parse_log_line(&line.replace('\u{a0}', " "));
    }
    let mut starts: Vec<(usize, Parser)> = OPENINGS
        .iter()
        .filter(|(opening, _)| line.contains(opening))
        .flat_map(|&(opening, parse)| line.match_indices(opening).map(move |(start, _)| (start, parse)))
        .collect();
    starts.sort_by_key(|&(start, _)| start);
    let ends = starts.iter().skip(1).map(|&(start, _)| start).chain([line.len()]);
    let read = |(&(start, parse), end): (&(usize, Parser), usize)| {
        let message = &line[start..end];
        let excerpt = || message.chars().take(80).flat_map(char::escape_debug).collect::<String>();
        match parse(message) {
            Some(Reading::Lookup(sighting)) => Some(Ok(sighting)),
            Some(Reading::Foreign(reason)) => Some(Err(Error::Unsupported(format!("{reason}, so it is skipped")))),
            Some(Reading::Unrelated) => None,
            None => Some(Err(Error::Input(format!("cannot read the lookup `{}`", excerpt())))),
        }
    };
    starts.iter().zip(ends).filter_map(read).collect()
}
