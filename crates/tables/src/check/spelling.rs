//! The spellings of a cell that AITER reads as they were meant.

use tilehone_core::Libtype;

use crate::cell::{ACTIVATIONS, Kind, MAX_SIZE, OUR_MEMBERS, QUANT_TYPES, is_torch_name};

const AMD_LIBTYPES: [&str; 10] =
    ["ck", "cktile", "asm", "flydsl", "opus", "triton", "skinny", "torch", "hipblaslt", "rocblas"];

/// What the cell should have been, unless it is that. `is_amd` says whose row it is, and `is_our_device`
/// whether a back end of ours runs on a `gfx`.
pub(super) fn fault(kind: Kind, cell: &str, is_amd: bool, is_our_device: impl Fn(&str) -> bool) -> Option<String> {
    let expect = |is_valid: bool, expected: &str| (!is_valid).then(|| expected.to_owned());
    let one_of = |names: &[&str]| {
        let mut known = names.iter().copied().filter(|name| !(is_amd && OUR_MEMBERS.contains(name)));
        let all = known.clone();
        (!known.any(|name| name == cell)).then(|| format!("one of {}", Vec::from_iter(all).join(", ")))
    };
    let is_within = |least, most| integer(cell).is_some_and(|value| (least..=most).contains(&value));
    let is_number = |cell: &str| cell.parse::<f64>().is_ok();
    match kind {
        Kind::Size => expect(is_within(1, MAX_SIZE), "a positive integer below 2^31"),
        Kind::Integer => expect(integer(cell).is_some(), "an integer"),
        Kind::Flag => {
            let is_word = cell.eq_ignore_ascii_case("true") || cell.eq_ignore_ascii_case("false");
            expect(is_word || is_within(0, 1), "0, 1, true or false")
        }
        Kind::Flat => expect(is_within(0, 2), "0, 1 or 2"),
        Kind::Number => expect(cell.is_empty() || is_number(cell), "a number"),
        Kind::Ratio => {
            expect(cell.is_empty() || is_number(cell.strip_suffix('%').unwrap_or(cell)), "a number or a percentage")
        }
        Kind::Dtype => {
            let is_misspelt = || Kind::Dtype.canonical(cell).is_ok_and(|usual| usual != cell);
            expect(is_torch_name(cell) && !is_misspelt(), "a torch type such as torch.bfloat16")
        }
        Kind::Gfx => {
            let digits = cell.strip_prefix("gfx").filter(|digits| !digits.is_empty());
            let is_hex =
                digits.is_some_and(|digits| digits.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')));
            expect(is_hex || is_our_device(cell), "a device such as gfx950, sm90_h100 or x86_avx2")
        }
        Kind::Activation => one_of(&ACTIVATIONS),
        Kind::Quant => one_of(&QUANT_TYPES),
        Kind::Libtype if is_amd => one_of(&AMD_LIBTYPES),
        Kind::Libtype => one_of(&Libtype::ALL.map(Libtype::name)).filter(|_| !AMD_LIBTYPES.contains(&cell)),
        Kind::Text => None,
    }
}

/// An integer, which pandas may have written as `4096.0`.
pub(super) fn integer(cell: &str) -> Option<i64> {
    match cell.split_once('.') {
        Some((whole, zeros)) if zeros.bytes().all(|byte| byte == b'0') => whole.parse().ok(),
        _ => cell.parse().ok(),
    }
}
