//! What the GEMM families' cost models share. Their constants were fitted to candidates' times, so that the cheapest is
//! as close to the fastest as can be, on an H100 and an H200 together.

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
