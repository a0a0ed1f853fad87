//! Linear layers with E8M0 scales, made into weights that the GEMM kernels read.
//!
//! Each 128x128 block takes the largest of its scales, and its other codes are shifted down to match. That is exact
//! until a code falls among e4m3's subnormal numbers, so the loss is measured.

use std::sync::LazyLock;

use tilehone_core::{
    BLOCK, Dtype, E4m3, E8m0, GemmProblem, MX_GROUP, Mem, MemMut, Result, Stream, WeightFormat, WeightLayout,
};

use crate::Device;

/// The most that folding may change a row, as a share of its norm.
const MOST_LOSS: f64 = 0.001;
/// Every code becomes zero when it is shifted this far.
const LONGEST_SHIFT: usize = 19;

/// What a shift does to one code. The squares are in units of the code's own scale.
#[derive(Clone, Copy)]
struct Shifted {
    code: u8,
    square: f32,
    error_square: f32,
}

static SHIFTED: LazyLock<[[Shifted; 256]; LONGEST_SHIFT + 1]> = LazyLock::new(|| {
    std::array::from_fn(|shift| {
        std::array::from_fn(|code| {
            let (value, factor) = (E4m3(code as u8).to_f32(), (1u32 << shift) as f32);
            let shifted = E4m3::from_f32(value / factor);
            let square = |value: f32| if value.is_nan() { 0.0 } else { value * value };
            Shifted { code: shifted.0, square: square(value), error_square: square(value - shifted.to_f32() * factor) }
        })
    })
});

/// A layer's weights on the host, in a form that kernels read.
pub struct Folded {
    /// `Fp8`, or `Unquantized` in bf16 if folding would lose too much.
    pub runs_as: WeightFormat,
    pub(crate) weights: Vec<u8>,
    pub(crate) scales: Vec<f32>,
}

impl Folded {
    /// Copies the weights and their scales to `device`, after the work of `stream`, and waits.
    pub fn upload(&self, device: &Device, stream: Stream, w: MemMut<'_>, w_scale: MemMut<'_>) -> Result<()> {
        let (backend, scales) = (device.backend(), Dtype::F32.encode(&self.scales));
        backend.synchronize(stream)?;
        backend.upload(&self.weights, w)?;
        if scales.is_empty() { Ok(()) } else { backend.upload(&scales, w_scale) }
    }
}

impl Device {
    /// Reads `[batch][n][k]` weights of a `format` with E8M0 scales, after the work of `stream`, and folds them.
    #[doc(hidden)]
    pub fn fold(
        &self,
        stream: Stream,
        format: WeightFormat,
        [batch, n, k]: [usize; 3],
        w: Mem<'_>,
        w_scale: Mem<'_>,
    ) -> Result<Folded> {
        GemmProblem { batch, ..GemmProblem::fp8(0, n, k, WeightLayout::Plain) }.validate()?;
        w.expect("w", self.place(), batch * n * k)?;
        w_scale.expect("w_scale", self.place(), batch * format.scale_bytes(n, k))?;
        self.synchronize(stream)?;
        let (mut codes, mut scales) = (vec![0; w.len()], vec![0; w_scale.len()]);
        self.download(w, &mut codes)?;
        self.download(w_scale, &mut scales)?;
        // The matrices of a batch are whole blocks, so they fold as one.
        let stored = Stored { codes: &codes, scales: &scales, k, group_rows: format.scheme().group.0 };
        Ok(stored.folded().unwrap_or_else(|row| {
            tracing::warn!(
                "the {} layer with N={n} and K={k} runs as bf16, in twice the memory: its scales vary so widely that \
                 folding them would change row {row} by over {MOST_LOSS}",
                format.name()
            );
            stored.dequantized()
        }))
    }
}

/// e4m3 rows of `k`, with an E8M0 scale for each 32 columns of `group_rows` rows.
struct Stored<'a> {
    codes: &'a [u8],
    scales: &'a [u8],
    k: usize,
    group_rows: usize,
}

impl Stored<'_> {
    /// Each group of a row: its codes and its scale.
    fn groups(&self, row: usize) -> impl Iterator<Item = (&[u8], u8)> {
        let scales = &self.scales[row / self.group_rows * self.k.div_ceil(MX_GROUP)..];
        self.codes[row * self.k..][..self.k].chunks(MX_GROUP).zip(scales.iter().copied())
    }

    /// The folded weights, or else the first row that would lose too much.
    fn folded(&self) -> std::result::Result<Folded, usize> {
        let (rows, k_blocks, per_block) = (self.codes.len() / self.k, self.k.div_ceil(BLOCK), BLOCK / MX_GROUP);
        let (mut weights, mut scales) = (vec![0; rows * k_blocks * BLOCK], Vec::new());
        for top in (0..rows).step_by(BLOCK) {
            let (band, mut largest) = (top..rows.min(top + BLOCK), vec![0; k_blocks]);
            for row in band.clone() {
                for (group, (codes, scale)) in self.groups(row).enumerate() {
                    if E8m0(scale).to_f32().is_nan() {
                        return Err(row);
                    }
                    // Some quantisers give a group of zeros the scale 1, which says nothing about the block.
                    if codes.iter().any(|code| code & 0x7F != 0) {
                        largest[group / per_block] = scale.max(largest[group / per_block]);
                    }
                }
            }
            for row in band {
                let (mut square, mut error_square) = (0.0, 0.0);
                let targets = weights[row * k_blocks * BLOCK..].chunks_mut(MX_GROUP);
                for (group, ((codes, scale), target)) in self.groups(row).zip(targets).enumerate() {
                    let shift = usize::from(largest[group / per_block].saturating_sub(scale));
                    let (table, mut sums) = (&SHIFTED[shift.min(LONGEST_SHIFT)], [0.0; 2]);
                    for (&code, target) in codes.iter().zip(target) {
                        let shifted = table[usize::from(code)];
                        *target = shifted.code;
                        sums = [sums[0] + shifted.square, sums[1] + shifted.error_square];
                    }
                    let unit = f64::from(E8m0(scale).to_f32()).powi(2);
                    square += f64::from(sums[0]) * unit;
                    error_square += f64::from(sums[1]) * unit;
                }
                if error_square > MOST_LOSS * MOST_LOSS * square {
                    return Err(row);
                }
            }
            scales.extend(largest.into_iter().map(|scale| E8m0(scale).to_f32()));
        }
        Ok(Folded { runs_as: WeightFormat::Fp8, weights, scales })
    }

    /// A code times a power of two is exact in bf16.
    fn dequantized(&self) -> Folded {
        let values: [f32; 256] = std::array::from_fn(|code| E4m3(code as u8).to_f32());
        let mut weights = Vec::with_capacity(2 * self.codes.len());
        for row in 0..self.codes.len() / self.k {
            let scaled =
                self.groups(row).flat_map(|(codes, scale)| codes.iter().map(move |&code| (code, E8m0(scale).to_f32())));
            let row: Vec<_> = scaled.map(|(code, scale)| values[usize::from(code)] * scale).collect();
            weights.extend(Dtype::Bf16.encode(&row));
        }
        Folded { runs_as: WeightFormat::Unquantized, weights, scales: Vec::new() }
    }
}
