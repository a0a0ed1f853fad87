//! AITER's orders of weights and scales. Each is described as a transposition, which Python applies to tensors on any
//! device, and the reference to bytes.

/// A reordering of bytes: each run of them is viewed as an array of shape `axes`, whose axes are put in `order`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Shuffle {
    /// The shape of one run before the shuffle.
    pub axes: Vec<usize>,
    /// For each axis after the shuffle, the axis that it was before.
    pub order: Vec<usize>,
}

impl Shuffle {
    /// The rows in a tile of weights, unless the caller asks for others. Gate and up rows alternate in runs of this.
    pub const TILE_ROWS: usize = 16;
    /// The bytes of a row that stay together.
    pub const PIECE_BYTES: usize = 16;

    /// AITER's `shuffle_weight(w, (tile_rows, 16))`, for rows of whole pieces.
    pub fn weights(tile_rows: usize, row_bytes: usize) -> Self {
        Self { axes: vec![tile_rows, row_bytes / Self::PIECE_BYTES, Self::PIECE_BYTES], order: vec![1, 0, 2] }
    }

    /// Makes the two halves of each matrix of `rows` rows alternate, as `gate_mode="interleave"` has them.
    pub fn gate_up(rows: usize, row_bytes: usize) -> Self {
        Self { axes: vec![2, rows / (2 * Self::TILE_ROWS), Self::TILE_ROWS * row_bytes], order: vec![1, 0, 2] }
    }

    /// AITER's `shuffle_scale`, for E8M0 scales that are padded as [`Shuffle::padded_scales`] says.
    pub fn scales(columns: usize) -> Self {
        Self { axes: vec![2, 16, columns / 8, 2, 4], order: vec![2, 4, 1, 3, 0] }
    }

    /// The least rows that hold a matrix of scales once it is shuffled, the rows that AITER pads to, and the columns.
    pub const fn padded_scales(rows: usize, columns: usize) -> [usize; 3] {
        [rows.next_multiple_of(32), rows.next_multiple_of(256), columns.next_multiple_of(8)]
    }

    /// The shuffle that undoes this one.
    #[must_use]
    pub fn inverse(&self) -> Self {
        let mut order: Vec<usize> = (0..self.order.len()).collect();
        order.sort_by_key(|&axis| self.order[axis]);
        Self { axes: self.order.iter().map(|&axis| self.axes[axis]).collect(), order }
    }

    /// Shuffles `bytes`. Panics unless they are whole runs.
    pub fn apply(&self, bytes: &[u8]) -> Vec<u8> {
        let mut sources = vec![0];
        for &axis in &self.order {
            let (size, stride) = (self.axes[axis], self.axes[axis + 1..].iter().product::<usize>());
            sources =
                sources.into_iter().flat_map(|first| (0..size).map(move |index| first + index * stride)).collect();
        }
        bytes.chunks(sources.len().max(1)).flat_map(|run| sources.iter().map(|&source| run[source])).collect()
    }
}
