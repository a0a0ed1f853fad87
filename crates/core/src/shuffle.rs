//! AITER's weight and scale shuffles, and their inverses.
//!
//! Every function takes a stack of equal row-major matrices, such as a layer's experts, and `rows` is the height of one.

use crate::{E8m0, Error, Result};

/// Bytes of a row that stay together.
const PIECE: usize = 16;

/// AITER's `shuffle_weight(w, (tile_rows, 16))`.
pub fn shuffle_weight(w: &[u8], rows: usize, row_bytes: usize, tile_rows: usize) -> Result<Vec<u8>> {
    Weights { rows, row_bytes, tile_rows, gate_up: false }.permute(w, Direction::Shuffle)
}

/// Undoes [`shuffle_weight`].
pub fn unshuffle_weight(w: &[u8], rows: usize, row_bytes: usize, tile_rows: usize) -> Result<Vec<u8>> {
    Weights { rows, row_bytes, tile_rows, gate_up: false }.permute(w, Direction::Unshuffle)
}

/// AITER's `shuffle_weight_a16w4(w, 16, gate_up)`. With `gate_up`, gate and up rows alternate in sixteens.
pub fn shuffle_weight_a16w4(w: &[u8], rows: usize, row_bytes: usize, gate_up: bool) -> Result<Vec<u8>> {
    Weights { rows, row_bytes, tile_rows: 16, gate_up }.permute(w, Direction::Shuffle)
}

/// Undoes [`shuffle_weight_a16w4`].
pub fn unshuffle_weight_a16w4(w: &[u8], rows: usize, row_bytes: usize, gate_up: bool) -> Result<Vec<u8>> {
    Weights { rows, row_bytes, tile_rows: 16, gate_up }.permute(w, Direction::Unshuffle)
}

/// AITER's `shuffle_scale` of E8M0 `[rows][columns]`, padded with zeros to multiples of 256 rows and 8 columns.
pub fn shuffle_scale(scales: &[u8], columns: usize) -> Result<Vec<u8>> {
    let rows = count("scale", scales, columns)?;
    Ok(Scales { rows, columns, gate_up: None }.shuffle(scales, rows.next_multiple_of(256), 0))
}

/// Undoes [`shuffle_scale`], giving `[rows][columns]` without the padding. `rows` counts all experts' rows.
pub fn unshuffle_scale(shuffled: &[u8], rows: usize, columns: usize) -> Result<Vec<u8>> {
    Scales { rows, columns, gate_up: None }.unshuffle(shuffled)
}

/// AITER's `shuffle_scale_a16w4` of E8M0 `[expert][rows][columns]`, padded with ones to a multiple of 8 columns.
pub fn shuffle_scale_a16w4(scales: &[u8], rows: usize, columns: usize, gate_up: bool) -> Result<Vec<u8>> {
    require_multiple("scale", "rows", rows, 32)?;
    let all_rows = count("scale", scales, rows * columns)? * rows;
    Ok(Scales { rows: all_rows, columns, gate_up: gate_up.then_some(rows) }.shuffle(scales, all_rows, E8m0::ONE.0))
}

/// Undoes [`shuffle_scale_a16w4`], giving `[experts][rows][columns]`. Without `gate_up` it is [`unshuffle_scale`].
pub fn unshuffle_scale_a16w4(
    shuffled: &[u8],
    experts: usize,
    rows: usize,
    columns: usize,
    gate_up: bool,
) -> Result<Vec<u8>> {
    if gate_up {
        require_multiple("scale", "rows", rows, 32)?;
    }
    Scales { rows: experts * rows, columns, gate_up: gate_up.then_some(rows) }.unshuffle(shuffled)
}

#[derive(Clone, Copy)]
enum Direction {
    Shuffle,
    Unshuffle,
}

struct Weights {
    rows: usize,
    row_bytes: usize,
    tile_rows: usize,
    gate_up: bool,
}

impl Weights {
    fn permute(&self, from: &[u8], direction: Direction) -> Result<Vec<u8>> {
        let Self { rows, row_bytes, tile_rows, gate_up } = *self;
        require_multiple("w", "rows", rows, if gate_up { 2 * tile_rows } else { tile_rows })?;
        require_multiple("w", "bytes in a row", row_bytes, PIECE)?;
        let mut to = vec![0; from.len()];
        for row in 0..count("w", from, rows * row_bytes)? * rows {
            let moved = if gate_up { interleaved(row, rows) } else { row };
            let first = moved / tile_rows * tile_rows * row_bytes + moved % tile_rows * PIECE;
            for column in (0..row_bytes).step_by(PIECE) {
                let (plain, shuffled) = (row * row_bytes + column, first + column * tile_rows);
                let (source, target) = match direction {
                    Direction::Shuffle => (plain, shuffled),
                    Direction::Unshuffle => (shuffled, plain),
                };
                to[target..][..PIECE].copy_from_slice(&from[source..][..PIECE]);
            }
        }
        Ok(to)
    }
}

struct Scales {
    /// Of all experts.
    rows: usize,
    columns: usize,
    /// An expert's rows, if its gate and up rows alternate.
    gate_up: Option<usize>,
}

impl Scales {
    /// Where each byte goes, in row-major order.
    fn positions(&self) -> impl Iterator<Item = usize> {
        let Self { rows, columns, gate_up } = *self;
        (0..rows).flat_map(move |row| {
            let row = gate_up.map_or(row, |rows| interleaved(row, rows));
            let first = row / 32 * 32 * columns.next_multiple_of(8) + row % 16 * 4 + row / 16 % 2;
            (0..columns).map(move |column| first + column / 8 * 256 + column % 4 * 64 + column / 4 % 2 * 2)
        })
    }

    fn shuffle(&self, scales: &[u8], padded_rows: usize, padding: u8) -> Vec<u8> {
        let mut shuffled = vec![padding; padded_rows * self.columns.next_multiple_of(8)];
        self.positions().zip(scales).for_each(|(position, &scale)| shuffled[position] = scale);
        shuffled
    }

    fn unshuffle(&self, shuffled: &[u8]) -> Result<Vec<u8>> {
        let (rows, columns, held) = (self.rows, self.columns, shuffled.len());
        let bytes = [32, 256].map(|unit| rows.next_multiple_of(unit) * columns.next_multiple_of(8));
        if !(bytes[0]..=bytes[1]).contains(&held) {
            let problem = format!("holds {held} bytes, but {rows} x {columns} scales take {} once shuffled", bytes[1]);
            return Err(Error::operand("scale", problem));
        }
        Ok(self.positions().map(|position| shuffled[position]).collect())
    }
}

/// Where `row` of a stack goes when each matrix's two halves alternate in sixteens.
const fn interleaved(row: usize, rows: usize) -> usize {
    let (half, index) = (row % rows / (rows / 2), row % (rows / 2));
    row / rows * rows + index / 16 * 32 + half * 16 + index % 16
}

/// How many items of `item_bytes` there are.
fn count(name: &'static str, bytes: &[u8], item_bytes: usize) -> Result<usize> {
    require_multiple(name, "bytes", bytes.len(), item_bytes)?;
    Ok(bytes.len().checked_div(item_bytes).unwrap_or(0))
}

fn require_multiple(name: &'static str, what: &str, size: usize, unit: usize) -> Result<()> {
    if size.is_multiple_of(unit) {
        return Ok(());
    }
    Err(Error::operand(name, format!("has {size} {what}, but this shuffle needs a multiple of {unit}")))
}
