//! Cutting memory into aligned parts.

use bytemuck::{Pod, Zeroable};

/// Bytes in a cache line, and the alignment of the widest vector.
pub const LINE_BYTES: usize = 64;
const LINE_WORDS: usize = LINE_BYTES / 4;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f32; LINE_WORDS]);

/// Bytes that [`carve`] needs for parts of these many words, wherever the memory starts.
pub fn bytes_for<const N: usize>(words: [usize; N]) -> usize {
    match lines_for(words) {
        0 => 0,
        lines => (lines + 1) * LINE_BYTES,
    }
}

/// Parts of these many words, each on its own cache lines.
pub fn carve<const N: usize>(bytes: &mut [u8], words: [usize; N]) -> [&mut [f32]; N] {
    split(bytemuck::pod_align_to_mut(bytes).1, words)
}

/// Memory that grows to the largest need, and keeps its contents.
#[derive(Default)]
pub struct Scratch(Vec<Line>);

impl Scratch {
    /// As [`carve`].
    pub fn take<const N: usize>(&mut self, words: [usize; N]) -> [&mut [f32]; N] {
        self.0.resize(self.0.len().max(lines_for(words)), Line::zeroed());
        split(&mut self.0, words)
    }
}

fn lines_for<const N: usize>(words: [usize; N]) -> usize {
    words.iter().map(|words| words.div_ceil(LINE_WORDS)).sum()
}

fn split<const N: usize>(mut lines: &mut [Line], words: [usize; N]) -> [&mut [f32]; N] {
    words.map(|words| {
        let (part, rest) = std::mem::take(&mut lines).split_at_mut(words.div_ceil(LINE_WORDS));
        lines = rest;
        &mut bytemuck::cast_slice_mut(part)[..words]
    })
}

/// Cuts rows into pieces of `width`, and yields each column of pieces: what one tile may write.
pub fn columns<'a, T: Send + 'a, R: IntoIterator<Item = &'a mut [T]>>(
    rows: R,
    row_len: usize,
    width: usize,
) -> impl Iterator<Item = Vec<&'a mut [T]>> + Send + use<'a, T, R> {
    let mut rows: Vec<_> = rows.into_iter().map(|row| row.chunks_mut(width)).collect();
    (0..row_len.div_ceil(width)).map(move |_| rows.iter_mut().filter_map(Iterator::next).collect())
}

/// The size of the equal parts, each at most `most`, that `count` is cut into. The last may be smaller.
pub fn even_part(count: usize, most: usize) -> usize {
    count.div_ceil(count.div_ceil(most).max(1)).max(1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn parts_are_aligned_and_fit_from_any_address(words in [0..99usize, 0..99, 0..99], start in 0..64usize) {
            let mut memory = vec![0; start + bytes_for(words)];
            for (part, words) in carve(&mut memory[start..], words).into_iter().zip(words) {
                prop_assert_eq!(part.len(), words);
                prop_assert!(words == 0 || part.as_ptr().addr().is_multiple_of(LINE_BYTES));
            }
        }

        #[test]
        fn even_parts_are_no_larger_and_no_more(count in 0..100_000usize, most in 1..600usize) {
            let part = even_part(count, most);
            prop_assert!((1..=most).contains(&part));
            prop_assert_eq!(count.div_ceil(part), count.div_ceil(most));
        }
    }
}
