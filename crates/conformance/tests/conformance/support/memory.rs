//! Device memory between guard bytes.

use std::ops::Range;
use std::sync::LazyLock;

use bytemuck::Pod;
use tilehone_core::{Buffer, Dtype, Mem, MemMut, Random, Stream};

use super::{device, setting};

/// NaN in every format, and -1 as an id, so reading it by mistake shows too.
pub const POISON: u8 = 0xFF;

static GUARD_BYTES: LazyLock<usize> = LazyLock::new(|| if setting("TILEHONE_TEST_GUARDS") == "0" { 0 } else { 1024 });

pub struct Guarded {
    buffer: Buffer,
    inside: Range<usize>,
}

impl Guarded {
    /// Poisoned memory.
    pub fn new(len: usize) -> Self {
        Self::skewed(len, 0)
    }

    /// Poisoned memory that starts `skew` bytes past an aligned address.
    pub fn skewed(len: usize, skew: usize) -> Self {
        let inside = *GUARD_BYTES + skew..*GUARD_BYTES + skew + len;
        let mut guarded = Self { buffer: device().alloc(inside.end + *GUARD_BYTES).unwrap(), inside };
        guarded.poison();
        guarded
    }

    pub fn of<T: Pod>(values: &[T]) -> Self {
        let mut guarded = Self::new(size_of_val(values));
        guarded.write(0, values);
        guarded
    }

    pub fn random(len: usize, values: Random, seed: u64) -> Self {
        let mut guarded = Self::new(len);
        guarded.draw(values, seed);
        guarded
    }

    pub fn draw(&mut self, values: Random, seed: u64) {
        device().harness().fill_random(self.mem_mut(), values, seed).unwrap();
    }

    /// Poisons the contents and restores the guards.
    pub fn poison(&mut self) {
        device().fill(Stream::DEFAULT, self.buffer.mem_mut(), POISON).unwrap();
        device().synchronize(Stream::DEFAULT).unwrap();
    }

    /// Moves the contents to an address that is `skew` bytes past an aligned one.
    pub fn skew(&mut self, skew: usize) {
        let bytes = self.bytes();
        *self = Self::skewed(bytes.len(), skew);
        self.write(0, &bytes);
    }

    pub fn mem(&self) -> Mem<'_> {
        self.buffer.mem().slice(self.inside.clone())
    }

    pub fn mem_mut(&mut self) -> MemMut<'_> {
        self.buffer.mem_mut().slice(self.inside.clone())
    }

    pub fn write<T: Pod>(&mut self, offset: usize, values: &[T]) {
        let to = self.mem_mut().slice(offset..offset + size_of_val(values));
        device().upload(bytemuck::cast_slice(values), to).unwrap();
    }

    pub fn bytes(&self) -> Vec<u8> {
        download(self.mem())
    }

    pub fn values(&self, dtype: Dtype) -> Vec<f32> {
        dtype.decode(&self.bytes())
    }

    /// The bytes of some rows, with one copy per run of neighbours.
    pub fn rows(&self, rows: &[usize], row_bytes: usize) -> Vec<u8> {
        let runs = rows.chunk_by(|left, right| left + 1 == *right);
        let copy = |run: &[usize]| download(self.mem().slice(run[0] * row_bytes..(run[0] + run.len()) * row_bytes));
        runs.map(copy).collect::<Vec<_>>().concat()
    }

    /// The offset, from the start of the contents, of the first guard byte that was written.
    pub fn breach(&self) -> Option<isize> {
        [0..self.inside.start, self.inside.end..self.buffer.mem().len()].into_iter().find_map(|guard| {
            let index = download(self.buffer.mem().slice(guard.clone())).iter().position(|&byte| byte != POISON)?;
            Some((guard.start + index) as isize - self.inside.start as isize)
        })
    }
}

fn download(from: Mem<'_>) -> Vec<u8> {
    let mut bytes = vec![0; from.len()];
    if !bytes.is_empty() {
        device().download(from, &mut bytes).unwrap();
    }
    bytes
}
