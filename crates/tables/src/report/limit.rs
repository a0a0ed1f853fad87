//! The least time that a device could take for a row.

use tilehone_core::Target;

use crate::key;
use crate::table::TableRow;

/// What a device can do at best.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Limit {
    /// Memory bandwidth, in GB/s.
    pub gbps: f64,
    /// Dense 8-bit matrix products, in TFLOP/s.
    pub tflops: f64,
}

impl Limit {
    /// The limit of a known card, and where it comes from.
    pub(super) fn of(target: &Target) -> Option<(Self, &'static str)> {
        let (gbps, tflops, source) = match (target.gfx.as_str(), target.cu_num) {
            ("sm90_h100", 132) => (3160.0, 1517.0, "measured"),
            ("sm90_h200", 132) => (4590.0, 1516.0, "measured"),
            ("gfx950", 256) => (8000.0, 5033.0, "nominal, MI355X"),
            ("gfx942", 304) => (5300.0, 2615.0, "nominal, MI300X"),
            _ => return None,
        };
        Some((Self { gbps, tflops }, source))
    }

    pub(super) fn floor_us(&self, work: &Work) -> f64 {
        f64::max(work.bytes / (self.gbps * 1e3), work.flops / (self.tflops * 1e6))
    }

    pub(super) fn raise_to(&mut self, work: &Work, us: f64) {
        self.gbps = self.gbps.max(work.bytes / us / 1e3);
        self.tflops = self.tflops.max(work.flops / us / 1e6);
    }
}

/// What one call must do.
pub(super) struct Work {
    bytes: f64,
    /// In 8-bit operations: on a GPU a 16-bit one costs two, and on gfx950 a 4-bit one costs half.
    flops: f64,
}

impl Work {
    pub fn of(row: &TableRow<'_>) -> Option<Self> {
        let gfx = row.target.gfx.as_str();
        let cost = match row.key.activation_bits() {
            16.. if gfx.starts_with("gfx") || gfx.starts_with("sm") => 2.0,
            4 if gfx == "gfx950" => 0.5,
            _ => 1.0,
        };
        // Our `bw` counts the bytes that move. AITER's counts idle experts, and FP4 as a whole byte.
        let stated = row.number("bw").filter(|bw| key::is_ours(&row.target) && (1e-9..1e9).contains(bw));
        let bytes = stated.zip(row.us()).map(|(bw, us)| bw * us * 1e3).or_else(|| least_bytes(row))?;
        Some(Self { bytes, flops: row.key.flops()? * cost })
    }
}

fn least_bytes(row: &TableRow<'_>) -> Option<f64> {
    let key = &row.key;
    let size = |column: &str| key.size(column).or_else(|| key.size(&column.to_lowercase())).map(|size| size as f64);
    let (tokens, weight_bytes) = (key.tokens() as f64, f64::from(key.weight_bits()) / 8.0);
    if !key.family().is_moe() {
        let (n, k) = (size("N")?, size("K")?);
        return Some(size("B").unwrap_or(1.0) * ((tokens + n) * k * weight_bytes + 2.0 * tokens * n));
    }
    let (model_dim, experts) = (size("model_dim")?, size("expert")?);
    // The expected number of experts that even routing reaches.
    let routed = experts * (1.0 - (1.0 - (size("topk")? / experts).min(1.0)).powf(tokens));
    let matrices = if key.get("use_g1u1") == Some("1") { 3.0 } else { 2.0 };
    Some(routed * matrices * model_dim * size("inter_dim")? * weight_bytes + 4.0 * tokens * model_dim)
}
