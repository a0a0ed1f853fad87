//! The lookups that AITER and tilehone print, behind whatever a server puts before them.

use tilehone_core::{Error, Result};

use crate::config::MAX_SIZE;

const MOE_COLUMNS: [&str; 12] = [
    "token",
    "model_dim",
    "inter_dim",
    "expert",
    "topk",
    "act_type",
    "dtype",
    "q_dtype_a",
    "q_dtype_w",
    "q_type",
    "use_g1u1",
    "doweight_stage1",
];
const PLAIN: &str = "a8w8_blockscale_tuned_gemm";
const PRESHUFFLED: &str = "a8w8_blockscale_bpreshuffle_tuned_gemm";
const MOE: &str = "tuned_fmoe";

/// One lookup in a log.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sighting {
    /// The base name of the table family that was searched.
    pub family: &'static str,
    /// The columns of that family's shape list, in order, and their cells.
    pub key: Vec<(&'static str, String)>,
    /// Whether a tuned row served it.
    pub tuned: bool,
    /// The table's file name, if `family` is a guess because that name holds no family's.
    pub unfamiliar_table: Option<String>,
}

type Parser = fn(&str) -> Option<Sighting>;

/// How each kind of message begins.
const OPENINGS: [(&str, Parser); 5] = [
    ("tuned step=", ours),
    ("shape is M:", gemm),
    ("shape M:", gemm),
    ("[fused_moe] using ", moe),
    ("[fused_moe] no tuned FlyDSL config ", moe),
];

/// The lookups in one line of a log: none for most lines, and several where ranks wrote over each other.
///
/// A message that begins as a lookup does but cannot be read, because it is cut short for instance, gives an error.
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
        parse(message).ok_or_else(|| Error::Input(format!("cannot read the lookup `{}`", excerpt())))
    };
    starts.iter().zip(ends).map(read).collect()
}

/// The name or number that follows `label`, quoted or not.
fn after<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    let rest = text.split_once(label)?.1.trim_start_matches([' ', '\'']);
    rest.split(|c: char| !(c.is_ascii_alphanumeric() || "._".contains(c))).next().filter(|word| !word.is_empty())
}

fn size(text: &str) -> Option<String> {
    text.trim().parse::<usize>().ok().filter(|&size| size <= MAX_SIZE).map(|size| size.to_string())
}

fn gemm(message: &str) -> Option<Sighting> {
    let (query, outcome, tuned) = match message.split_once("not found tuned config") {
        Some((query, outcome)) => (query, outcome, false),
        None => message.split_once("found padded_M").map(|(query, outcome)| (query, outcome, true))?,
    };
    let mut key = Vec::new();
    for (column, label) in [("M", "M:"), ("N", "N:"), ("K", "K:")] {
        key.push((column, size(after(query, label)?)?));
    }
    let path = outcome.split_once(" in ")?.1.split([',', '!']).next()?.trim();
    let table = path.rsplit(['/', '\\']).next()?;
    let preshuffled = table.contains("bpreshuffle");
    let family = if query.contains("otype=") {
        let labels = [" bias=", " dtype=", " otype=", " scaleAB=", " bpreshuffle="];
        for (column, label) in ["bias", "dtype", "outdtype", "scaleAB", "bpreshuffle"].into_iter().zip(labels) {
            key.push((column, after(query, label)?.into()));
        }
        "bf16_tuned_gemm"
    } else if !outcome.contains('!') {
        return None; // The table's name, which tells the remaining families apart, may be cut short.
    } else if let Some(dtype) = after(query, "q_dtype_w:") {
        key.push(("q_dtype_w", dtype.into()));
        if preshuffled || outcome.contains(" libtype is ") { "a8w8_bpreshuffle_tuned_gemm" } else { "a8w8_tuned_gemm" }
    } else if table.contains("a4w4") || outcome.contains(", splitK is ") {
        "a4w4_blockscale_tuned_gemm"
    } else if preshuffled {
        PRESHUFFLED
    } else {
        PLAIN
    };
    let unfamiliar_table = (family == PLAIN && !table.contains("a8w8_blockscale")).then(|| table.to_owned());
    Some(Sighting { family, key, tuned, unfamiliar_table })
}

fn moe(message: &str) -> Option<Sighting> {
    let (choice, rest) = message.split_once(" for (")?;
    let items: Vec<&str> = rest.split_once(')')?.0.split(',').collect();
    // Over its releases, AITER has put `cu_num` and then `gfx` in front.
    let items = &items[items.len().checked_sub(MOE_COLUMNS.len()).filter(|&extra| extra <= 2)?..];
    let mut key = Vec::new();
    for (column, item) in MOE_COLUMNS.into_iter().zip(items) {
        let named = |prefix: &str| after(item, prefix).map(|name| format!("{prefix}{name}"));
        let cell = match column {
            "act_type" => named("ActivationType.")?,
            "q_type" => named("QuantType.")?,
            "dtype" | "q_dtype_a" | "q_dtype_w" => named("torch.")?,
            "use_g1u1" | "doweight_stage1" => match item.trim() {
                "True" | "1" => "1".into(),
                "False" | "0" => "0".into(),
                _ => return None,
            },
            _ => size(item)?,
        };
        key.push((column, cell));
    }
    Some(Sighting { family: MOE, key, tuned: choice.contains("kernelName1="), unfamiliar_table: None })
}

/// `[un]tuned step=default gfx=... cu_num=... family=... M=3 N=512 K=7168 kernel=... [tune_at=4]`
fn ours(message: &str) -> Option<Sighting> {
    let (fields, rest) = message.split_once(" kernel=")?;
    let family = [PLAIN, PRESHUFFLED, MOE].into_iter().find(|&name| after(fields, " family=") == Some(name))?;
    let columns: &[&str] = if family == MOE { &MOE_COLUMNS } else { &["M", "N", "K"] };
    let cell = |&column: &&'static str| Some((column, after(fields, &format!(" {column}="))?.to_owned()));
    let mut key: Vec<_> = columns.iter().map(cell).collect::<Option<_>>()?;
    // A miss stands for a range of token counts, and names the count whose row would serve them all.
    if let Some(tokens) = after(rest, " tune_at=") {
        key[0].1 = size(tokens)?;
    }
    Some(Sighting { family, key, tuned: matches!(after(fields, "step=")?, "exact" | "padded"), unfamiliar_table: None })
}
