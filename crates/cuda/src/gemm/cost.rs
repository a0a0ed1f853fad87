//! What the GEMM families' cost models share. Their constants were fitted to candidates' times, so that the cheapest is
//! as close to the fastest as can be, on an H100 and an H200 together.

use tilehone_core::WeightFormat;

use crate::chip::Chip;

/// The larger of two times that overlap, and somewhat more where they are close.
pub fn overlapped(a: f64, b: f64) -> f64 {
    (a.powi(4) + b.powi(4)).sqrt().sqrt()
}

/// The share of a call's CTAs that find no SM free until the same call before it has ended.
pub fn blocked_share(chip: Chip, ctas: usize) -> f64 {
    (2.0 - chip.sms as f64 / ctas as f64).clamp(0.0, 1.0)
}

/// The share by which a launch falls short of the SMs that it takes to draw the memory's whole bandwidth.
pub fn narrow_share(chip: Chip, ctas: usize) -> f64 {
    (1.0 - ctas as f64 / (0.85 * chip.sms as f64)).max(0.0)
}

/// The `count` cheapest of `costs`, cheapest first.
pub fn cheapest<T>(costs: impl Iterator<Item = (T, f64)>, count: usize) -> Vec<(T, f64)> {
    let mut costs: Vec<_> = costs.collect();
    costs.sort_by(|a, b| a.1.total_cmp(&b.1));
    costs.truncate(count);
    costs
}

/// The constants of the streaming kernel's model that depend on the weights. A pair is a fixed part, and one per token.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct StreamFit {
    /// To load one row of a K block.
    pub row_clocks: f64,
    /// For a warpgroup to multiply one K block.
    pub math_clocks: [f64; 2],
    pub step_clocks: f64,
    /// Per token, to store a tile.
    pub store_clocks: f64,
    /// For each doubling of the CTAs that share K.
    pub split_us: [f64; 2],
    /// If every CTA must wait for the call before.
    pub blocked_us: f64,
    pub narrow_loss: f64,
    /// From reading the weights again for a second tile of tokens.
    pub rereading_loss: f64,
    /// From a ring of one stage.
    pub shallow_loss: f64,
    /// From clusters that run in several waves.
    pub split_waves_loss: f64,
}

impl StreamFit {
    pub const FP8: Self = Self {
        row_clocks: 3.21,
        math_clocks: [126.0, 4.1],
        step_clocks: 21.5,
        store_clocks: 9.74,
        split_us: [0.21, 0.008],
        blocked_us: 0.88,
        narrow_loss: 0.23,
        rereading_loss: 0.0,
        shallow_loss: 0.0,
        split_waves_loss: 0.0,
    };
    pub const HALF: Self = Self {
        row_clocks: 1.79,
        math_clocks: [88.0, 0.82],
        step_clocks: 41.6,
        store_clocks: 11.1,
        split_us: [0.11, 0.0038],
        blocked_us: 1.58,
        narrow_loss: 0.38,
        rereading_loss: 0.126,
        shallow_loss: 0.166,
        split_waves_loss: 0.07,
    };

    pub fn of(weights: WeightFormat) -> Self {
        if weights == WeightFormat::Unquantized { Self::HALF } else { Self::FP8 }
    }
}
