//! A problem of any family, as tables spell it.

mod problem;

use std::fmt;

use tilehone_core::{Element, Error, Result, Target};

use crate::Family;
use crate::cell::{self, Kind};

pub(crate) const FP8: &str = Element::E4m3.describe().aiter_dtype;
pub(crate) const FNUZ: &str = "torch.float8_e4m3fnuz";

/// Whether `target` is an AMD GPU, for which lookup follows AITER's rules.
pub fn is_amd(target: &Target) -> bool {
    target.gfx.starts_with("gfx")
}

/// Whether `target` is one of our devices. A row with no `gfx` and an unknown `cu_num` is AITER's.
pub(crate) fn is_ours(target: &Target) -> bool {
    !is_amd(target) && !target.gfx.is_empty()
}

/// The key columns of a row, less the target. Unlike a [`Problem`](tilehone_core::Problem), it can be of any family and format.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    family: Family,
    /// The cells in their one spelling, each followed by a comma. The token count's is empty.
    shape: String,
    tokens: usize,
}

impl Key {
    /// A key from its cells, in the order of [`Family::key_columns`].
    pub fn new(family: Family, cells: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        Self::read(family, &Self::kinds(family), cells).map_err(Error::Input)
    }

    pub(crate) fn kinds(family: Family) -> Vec<Kind> {
        family.key_columns().iter().map(|column| Kind::of(column)).collect()
    }

    pub(crate) fn read(
        family: Family,
        kinds: &[Kind],
        cells: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> std::result::Result<Self, String> {
        let mut key = Self { family, shape: String::with_capacity(kinds.len() * 12), tokens: 0 };
        let mut cells = cells.into_iter();
        let mut elements = Some(1_usize);
        let token_column = family.token_column();
        for (&column, &kind) in family.key_columns().iter().zip(kinds) {
            let cell = cells.next();
            let cell = cell.as_ref().map_or("", AsRef::as_ref);
            let named = |problem| format!("{column} {problem}");
            // Grouped MoE rows leave a cell blank, or `topk` at -1, to match any value.
            if family == Family::GroupedFmoe && (cell.is_empty() || (column, cell) == ("topk", "-1")) {
                key.shape += cell;
            } else if token_column == Some(column) {
                key.tokens = cell::size(cell).map_err(named)?;
            } else {
                let cell = kind.canonical(cell).map_err(named)?;
                if kind == Kind::Size {
                    elements = elements.and_then(|product| product.checked_mul(cell.parse().ok()?));
                }
                key.shape += &cell;
            }
            key.shape.push(',');
        }
        let tokens = if family.is_moe() { 1 } else { key.tokens };
        match elements.and_then(|product| product.checked_mul(tokens)) {
            Some(_) => Ok(key),
            None => Err(format!("the product of the sizes in {key} overflows 64 bits")),
        }
    }

    /// The family.
    pub fn family(&self) -> Family {
        self.family
    }

    /// M, or the token count; 0 in a family that has neither.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// The same shape at another token count.
    #[must_use]
    pub fn with_tokens(&self, tokens: usize) -> Self {
        Self { tokens, ..self.clone() }
    }

    /// The same key with one cell changed.
    pub fn with(&self, column: &str, cell: &str) -> Result<Self> {
        let one = self.with_tokens(self.tokens.max(1));
        let cells = one.cells().map(|(name, old)| if name == column { cell.to_owned() } else { old });
        let changed = Self::new(self.family, cells)?;
        Ok(if self.family.token_column() == Some(column) { changed } else { changed.with_tokens(self.tokens) })
    }

    /// The key with no tokens.
    pub(crate) fn into_shape(self) -> Self {
        Self { tokens: 0, ..self }
    }

    /// The shape's numbers, by which shapes are sorted for people.
    pub(crate) fn sizes(&self) -> Vec<usize> {
        self.shape.split(',').filter_map(|cell| cell.parse().ok()).collect()
    }

    /// The width of a weight.
    pub(crate) fn weight_bits(&self) -> u32 {
        match (self.get("q_dtype_w"), self.family) {
            (Some(dtype), _) => bits(dtype),
            (None, Family::A4w4) => 4,
            (None, Family::Bf16 | Family::Bf16Batched | Family::ChunkGdn) => 16,
            (None, _) => 8,
        }
    }

    /// The width of the other input, which sets the rate of the arithmetic.
    pub(crate) fn activation_bits(&self) -> u32 {
        self.get("q_dtype_a").map_or_else(|| self.weight_bits(), bits)
    }

    /// The cell in a key column other than the token count's.
    pub fn get(&self, column: &str) -> Option<&str> {
        let index = self.family.key_columns().iter().position(|&name| name == column)?;
        self.shape.split(',').nth(index)
    }

    /// The size in a key column other than the token count's.
    pub fn size(&self, column: &str) -> Option<usize> {
        self.get(column)?.parse().ok()
    }

    /// Each key column with its cell.
    pub fn cells(&self) -> impl Iterator<Item = (&'static str, String)> {
        let token_column = self.family.token_column();
        self.family.key_columns().iter().zip(self.shape.split(',')).map(move |(&column, cell)| {
            (column, if token_column == Some(column) { self.tokens.to_string() } else { cell.to_owned() })
        })
    }

    /// As [`Key::cells`], with the flags of a 16-bit GEMM spelled as AITER's files have them: `True` and `False`.
    pub fn spelled_cells(&self) -> impl Iterator<Item = (&'static str, String)> {
        self.cells().map(|(column, cell)| match column {
            "bias" | "scaleAB" | "bpreshuffle" => (column, if cell == "1" { "True" } else { "False" }.into()),
            _ => (column, cell),
        })
    }

    /// The key in words, less the token count: `N=7168 K=2048`.
    pub fn describe_shape(&self) -> String {
        self.describe(self.family.token_column())
    }

    fn describe(&self, except: Option<&str>) -> String {
        let cells = self.cells().filter(|(column, _)| Some(*column) != except);
        let word = |(column, cell): (&str, String)| format!("{column}={}", cell.rsplit('.').next().unwrap_or_default());
        crate::text::printable(&cells.map(word).collect::<Vec<_>>().join(" "))
    }

    /// Floating-point operations in one call, if the key gives them.
    pub fn flops(&self) -> Option<f64> {
        let cells = self.family.key_columns().iter().zip(self.shape.split(','));
        let mut flops = 2.0 * self.tokens as f64;
        for (&column, cell) in cells {
            flops *= match column {
                "B" | "N" | "K" | "b" | "n" | "k" | "topk" | "model_dim" | "inter_dim" => {
                    cell.parse::<usize>().ok()? as f64
                }
                "use_g1u1" if cell == "1" => 3.0,
                "use_g1u1" => 2.0,
                _ => 1.0,
            };
        }
        (flops > 0.0).then_some(flops)
    }
}

fn bits(dtype: &str) -> u32 {
    let is = |names: [&str; 2]| names.iter().any(|name| dtype.contains(name));
    if is(["float4", "int4"]) {
        4
    } else if is(["float8", "int8"]) {
        8
    } else {
        16
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.describe(None))
    }
}
