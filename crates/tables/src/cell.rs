//! What each column holds, and the ways in which people spell it.

use std::borrow::Cow;

use crate::escape::quoted;

pub(crate) const ACTIVATIONS: [&str; 6] = [
    "ActivationType.No",
    "ActivationType.Silu",
    "ActivationType.Gelu",
    "ActivationType.Swiglu",
    "ActivationType.Situv2",
    "ActivationType.GeluTanh",
];

pub(crate) const QUANT_TYPES: [&str; 9] = [
    "QuantType.No",
    "QuantType.per_Tensor",
    "QuantType.per_Token",
    "QuantType.per_1x32",
    "QuantType.per_1x128",
    "QuantType.per_128x128",
    "QuantType.per_256x128",
    "QuantType.per_1024x128",
    "QuantType.per_1x16",
];

/// The members above that we added in AITER's manner, and that it cannot read.
pub(crate) const OUR_MEMBERS: [&str; 2] = ["ActivationType.GeluTanh", "QuantType.per_1x16"];

/// Each torch type of AITER's tables, with its short name.
const DTYPES: [(&str, &str); 8] = [
    ("torch.bfloat16", "bf16"),
    ("torch.float16", "fp16"),
    ("torch.float32", "fp32"),
    ("torch.int8", "i8"),
    ("torch.int4", "i4"),
    ("torch.float8_e4m3fn", "fp8"),
    ("torch.float8_e4m3fnuz", "fnuz"),
    ("torch.float4_e2m1fn_x2", "fp4"),
];

/// The largest size. Kernels index with 32 bits.
pub(crate) const MAX_SIZE: i64 = i32::MAX as i64;

/// The type of a column.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A positive integer.
    Size,
    Integer,
    Flag,
    /// 0, 1 or 2.
    Flat,
    /// A number, or blank.
    Number,
    /// A number with an optional `%`, or blank.
    Ratio,
    Dtype,
    Gfx,
    Activation,
    Quant,
    Libtype,
    Text,
}

#[rustfmt::skip]
const COLUMNS: [(Kind, &[&str]); 12] = [
    (Kind::Size, &[
        "cu_num", "B", "M", "N", "K", "b", "m", "n", "k", "token", "model_dim", "inter_dim", "expert", "topk", "block_m",
    ]),
    (Kind::Integer, &["kernelId", "solidx", "splitK", "ksplit"]),
    (Kind::Flag, &["use_g1u1", "doweight_stage1", "run_1stage", "xbf16", "bias", "scaleAB", "bpreshuffle"]),
    (Kind::Flat, &["flat"]),
    (Kind::Number, &["us", "us1", "us2", "tflops", "bw"]),
    (Kind::Ratio, &["errRatio", "err_ratio", "err1", "err2"]),
    (Kind::Dtype, &["dtype", "outdtype", "q_dtype_a", "q_dtype_w"]),
    (Kind::Gfx, &["gfx"]),
    (Kind::Activation, &["act_type"]),
    (Kind::Quant, &["q_type"]),
    (Kind::Libtype, &["libtype"]),
    (Kind::Text, &["kernelName", "kernelName1", "kernelName2", "_tag", "H", "Hg", "V"]),
];

/// Whether two column names differ at most in letter case, spaces, hyphens and underscores.
pub(crate) fn same_name(a: &str, b: &str) -> bool {
    letters(a).eq(letters(b))
}

/// The spelling that all the same names have in common.
pub(crate) fn plain_name(name: &str) -> String {
    letters(name).collect()
}

fn letters(name: &str) -> impl Iterator<Item = char> {
    name.chars().filter(|c| !matches!(c, ' ' | '-' | '_')).map(|c| c.to_ascii_lowercase())
}

impl Kind {
    /// The type and the usual spelling of a column, if tables have it.
    pub fn known(column: &str) -> Option<(Self, &'static str)> {
        let all = || COLUMNS.iter().flat_map(|&(kind, names)| names.iter().map(move |&name| (kind, name)));
        all().find(|&(_, name)| name == column).or_else(|| all().find(|&(_, name)| same_name(name, column)))
    }

    pub fn of(column: &str) -> Self {
        Self::known(column).map_or(Self::Text, |(kind, _)| kind)
    }

    /// The one spelling of a key's cell, so that equal values are equal texts. The error follows the column's name.
    pub fn canonical(self, cell: &str) -> Result<Cow<'_, str>, String> {
        let is_plain_size = cell.len() < 10 && !cell.starts_with('0') && cell.bytes().all(|byte| byte.is_ascii_digit());
        let wrong = |expected: &str| must_be(cell, expected);
        let one_of = |names: &[&'static str]| {
            let found = names.iter().find(|name| is_member(name, cell));
            found.map(|&name| name.into()).ok_or_else(|| wrong(&format!("one of {}", names.join(", "))))
        };
        match self {
            Self::Size if is_plain_size && !cell.is_empty() => Ok(cell.into()),
            Self::Size => size(cell).map(|size| size.to_string().into()),
            Self::Flag => flag(cell).map(flag_text).ok_or_else(|| wrong("0, 1, true or false")),
            Self::Activation => one_of(&ACTIVATIONS),
            Self::Quant => one_of(&QUANT_TYPES),
            Self::Dtype => {
                match DTYPES.iter().find(|(name, short)| is_member(name, cell) || short.eq_ignore_ascii_case(cell)) {
                    Some(&(name, _)) => Ok(name.into()),
                    None if is_torch_name(cell) => Ok(cell.into()),
                    None => Err(wrong("a torch type such as torch.bfloat16")),
                }
            }
            _ if cell.contains(',') => Err(wrong("one value, with no comma")),
            _ => Ok(match (flag(cell), integer(cell)) {
                (Some(value), _) => flag_text(value),
                (_, Ok(value)) => value.to_string().into(),
                _ => cell.into(),
            }),
        }
    }
}

pub(crate) fn must_be(cell: &str, expected: &str) -> String {
    format!("is {}, but must be {expected}", if cell.is_empty() { "empty".into() } else { quoted(cell) })
}

/// Whether `cell` is `Type.Member` or `Member`, in any letter case, and with or without underscores.
fn is_member(name: &str, cell: &str) -> bool {
    name.eq_ignore_ascii_case(cell) || name.split_once('.').is_some_and(|(_, member)| same_name(member, cell))
}

pub(crate) fn is_torch_name(cell: &str) -> bool {
    cell.strip_prefix("torch.").is_some_and(is_word)
}

pub(crate) fn is_word(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

fn flag_text(value: bool) -> Cow<'static, str> {
    Cow::Borrowed(if value { "1" } else { "0" })
}

pub(crate) fn flag(cell: &str) -> Option<bool> {
    let is = |names: [&str; 4]| names.iter().any(|name| name.eq_ignore_ascii_case(cell));
    let on = is(["1", "true", "1.0", "yes"]);
    if on || is(["0", "false", "0.0", "no"]) {
        return Some(on);
    }
    integer(cell).ok().filter(|value| (0..=1).contains(value)).map(|value| value == 1)
}

pub(crate) fn size(cell: &str) -> Result<usize, String> {
    match integer(cell)? {
        value @ 1..=MAX_SIZE => Ok(value as usize),
        _ => Err(must_be(cell, &format!("from 1 to {MAX_SIZE}"))),
    }
}

/// A whole number, also as `4096.0`, `4.096e3`, `4,096` or `4 096`.
pub(crate) fn integer(cell: &str) -> Result<i64, String> {
    if let Ok(value) = cell.parse() {
        return Ok(value);
    }
    if let Some((head, tail)) = cell.split_once(['.', ','])
        && is_grouped(cell, &['.', ','])
        && (tail == "000" || (tail.len() == 3 && cell.contains('.')))
    {
        let other = if tail == "000" { format!(" or {head}") } else { String::new() };
        return Err(format!("is `{cell}`, whose mark may separate thousands or decimals; write {head}{tail}{other}"));
    }
    let whole = if is_grouped(cell, &[',']) { cell.replace(',', "").parse().ok() } else { number(cell) };
    // The cast saturates, and sizes that large are refused.
    whole.filter(|value| value.fract() == 0.0).map(|value| value as i64).ok_or_else(|| must_be(cell, "a whole number"))
}

/// Whether `text` is digits in groups of three, separated by one of `marks`.
fn is_grouped(text: &str, marks: &[char]) -> bool {
    let fits = |(index, group): (usize, &str)| {
        let length_fits = if index == 0 { (1..=3).contains(&group.len()) } else { group.len() == 3 };
        length_fits && group.bytes().all(|byte| byte.is_ascii_digit())
    };
    text.contains(marks) && !text.starts_with('0') && text.split(marks).enumerate().all(fits)
}

/// The one mark in a number such as `1,234` or `1.234`, which may be a thousands separator or a decimal mark.
pub(crate) fn ambiguous_mark(cell: &str) -> Option<char> {
    let digits = cell.trim_start_matches(['+', '-']);
    ['.', ','].into_iter().find(|&mark| (5..=7).contains(&digits.len()) && is_grouped(digits, &[mark]))
}

/// A cell's number and its `%`, if it has one.
pub(crate) fn without_percent(cell: &str) -> (&str, &'static str) {
    cell.strip_suffix('%').map_or((cell, ""), |digits| (digits.trim_end(), "%"))
}

/// A number, also with a decimal comma or with marks between thousands. Where both marks occur, the last is decimal.
/// A lone mark is taken to be decimal, so a measurement is read through `Decimals`, which weighs the rest of the file.
pub(crate) fn number(cell: &str) -> Option<f64> {
    // The last stands for a no-break space or an apostrophe in a Windows code page.
    const SPACERS: [char; 9] = [',', '.', ' ', '\u{a0}', '\u{202f}', '\'', '\u{2019}', '_', '\u{fffd}'];
    cell.parse().ok().or_else(|| {
        cell.strip_prefix(|c: char| c.is_ascii_digit() || "+-,".contains(c))?;
        let (whole, fraction) = cell.rsplit_once(['.', ',']).unwrap_or((cell, "0"));
        let whole = if is_grouped(whole, &SPACERS) { whole.replace(SPACERS, "") } else { whole.to_owned() };
        let repeats_mark = cell.matches(',').count() > 1 && !cell.contains('.')
            || cell.matches('.').count() > 1 && !cell.contains(',');
        let point = if repeats_mark && fraction.len() == 3 { "" } else { "." };
        format!("{whole}{point}{fraction}").parse().ok().filter(|_| cell.bytes().any(|byte| byte.is_ascii_digit()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_spreadsheets_write_them() {
        for cell in ["4096", "04096", "+4096", "4096.0", "4096,00", "4.096E+03", "4,096", "4 096", "4'096", "4,096.00"]
        {
            assert_eq!(size(cell), Ok(4096), "{cell}");
        }
        assert_eq!(size("1.048.576"), Ok(1 << 20));
    }

    #[test]
    fn sizes_that_are_not_whole_positive_and_certain_are_refused() {
        for cell in ["", ".", "0", "-1", "1.5", "4k", "nan", "inf", "1e30", "99999999999999999999", "12 34", "4.096"] {
            assert!(size(cell).is_err(), "{cell}");
        }
        assert!(size("4.000").unwrap_err().contains("4000 or 4"));
    }

    #[test]
    fn numbers_take_either_decimal_mark() {
        for cell in ["1234.5", "1234,5", "1,234.5", "1.234,5", "1 234,5"] {
            assert_eq!(number(cell), Some(1234.5), "{cell}");
        }
        assert_eq!(number(""), None);
    }
}
