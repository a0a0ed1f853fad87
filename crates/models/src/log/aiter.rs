//! The lookups that AITER prints, and those that tilehone prints in its manner.

use super::sighting::{MOE, MOE_COLUMNS, PLAIN, PRESHUFFLED, Reading, Sighting, after, size};

const A8W8: &str = "a8w8_tuned_gemm";
const BF16: &str = "bf16_tuned_gemm";
const BF16_BATCHED: &str = "bf16_tuned_batched_gemm";
const FP8_BATCHED: &str = "batched_gemm_a8w8_blockscale_mxscale_tuned";

/// The families that tilehone logs, with their key columns.
const OUR_FAMILIES: [(&str, &[&str]); 7] = [
    (PLAIN, &["M", "N", "K"]),
    (PRESHUFFLED, &["M", "N", "K"]),
    (MOE, &MOE_COLUMNS),
    (A8W8, &["M", "N", "K", "q_dtype_w"]),
    (BF16, &["M", "N", "K", "bias", "dtype", "outdtype", "scaleAB", "bpreshuffle"]),
    (BF16_BATCHED, &["B", "M", "N", "K"]),
    (FP8_BATCHED, &["b", "m", "n", "k"]),
];

pub(super) fn gemm(message: &str) -> Option<Reading> {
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
        BF16
    } else if !outcome.contains('!') {
        return None; // The table's name, which tells the remaining families apart, may be cut short.
    } else if table.contains("mxscale") {
        return Some(foreign_table(table));
    } else if let Some(dtype) = after(query, "q_dtype_w:") {
        key.push(("q_dtype_w", dtype.into()));
        if preshuffled || outcome.contains(" libtype is ") { "a8w8_bpreshuffle_tuned_gemm" } else { A8W8 }
    } else if table.contains("a4w4") || outcome.contains(", splitK is ") {
        "a4w4_blockscale_tuned_gemm"
    } else if preshuffled {
        PRESHUFFLED
    } else {
        PLAIN
    };
    // Other families' lines have marks of their own, but these three can be told apart only by the table's name.
    let is_guess = key.len() == 3 && !table.contains(family) && !outcome.contains(", splitK is ");
    Some(Reading::Lookup(Sighting { family, key, tuned, unfamiliar_table: is_guess.then(|| table.to_owned()) }))
}

fn foreign_table(table: &str) -> Reading {
    Reading::Foreign(format!("`{}` is a table of a family that tilehone does not know", table.escape_debug()))
}

/// `shape is B:2, M:1, N:1024, K:4096, ...`
pub(super) fn batched_gemm(message: &str) -> Option<Reading> {
    let (message, _) = message.split_once('!')?;
    let (family, columns) = if message.contains("dtype is bf16") {
        (BF16_BATCHED, ["B", "M", "N", "K"])
    } else if message.contains(" on gfx = ") || message.contains("tuned/padded") {
        (FP8_BATCHED, ["b", "m", "n", "k"])
    } else {
        ("a8w8_tuned_batched_gemm", ["B", "M", "N", "K"])
    };
    let cell = |(column, label)| Some((column, size(after(message, label)?)?));
    let key = columns.into_iter().zip(["B:", "M:", "N:", "K:"]).map(cell).collect::<Option<_>>()?;
    Some(Reading::of(family, key, !message.contains("not found")))
}

pub(super) fn moe(message: &str) -> Option<Reading> {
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
    Some(Reading::of(MOE, key, choice.contains("kernelName1=")))
}

/// `[un]tuned step=default gfx=... cu_num=... family=... M=3 N=512 K=7168 kernel=... [tune_at=4]`
pub(super) fn ours(message: &str) -> Option<Reading> {
    let (fields, rest) = message.split_once(" kernel=")?;
    let &(family, columns) = OUR_FAMILIES.iter().find(|&&(name, _)| after(fields, " family=") == Some(name))?;
    let cell = |&column: &&'static str| Some((column, after(fields, &format!(" {column}="))?.to_owned()));
    let mut key: Vec<_> = columns.iter().map(cell).collect::<Option<_>>()?;
    // A miss stands for a range of token counts, and names the count whose row would serve them all.
    if let Some(tokens) = after(rest, " tune_at=") {
        key.iter_mut().find(|(column, _)| matches!(*column, "M" | "m" | "token"))?.1 = size(tokens)?;
    }
    Some(Reading::of(family, key, matches!(after(fields, "step=")?, "exact" | "padded")))
}
