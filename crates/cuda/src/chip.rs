//! What planners and cost models know of a card, from its name in tables alone.

use tilehone_core::{Error, Libtype, Result, Target};

/// The most shared memory that one CTA can have on Hopper.
pub const SHARED_LIMIT: usize = 232_448;
/// The SM clock that cost models count in, per microsecond. Under load Hopper runs near this.
pub const CLOCKS_PER_US: f64 = 1700.0;

/// A compute capability: 90 for Hopper.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Arch(pub u32);

impl Arch {
    pub const HOPPER: Self = Self(90);

    /// NVRTC's name for it. Only the `a` variant has `wgmma`.
    pub fn name(self) -> String {
        format!("sm_{}{}", self.0, if self == Self::HOPPER { "a" } else { "" })
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Chip {
    pub arch: Arch,
    pub sms: usize,
    /// Read bandwidth, roughly: it ranks candidates and is never reported.
    pub bytes_per_us: f64,
    /// What a GEMM loses by loading through too few SMs, relative to an H100.
    pub narrow_loss: f64,
    /// Likewise, by leaving no SM free for the next call.
    pub blocked_loss: f64,
}

impl Chip {
    /// Fails for a target that is not an NVIDIA GPU of sm_80 or later.
    pub fn of(target: &Target) -> Result<Self> {
        let arch = target.architecture().strip_prefix("sm").and_then(|digits| digits.parse().ok());
        match arch {
            Some(arch @ 80..) if (1..=4096).contains(&target.cu_num) => {
                let (bytes_per_us, narrow_loss, blocked_loss) =
                    if target.gfx.ends_with("h200") { (4.5e6, 1.44, 1.22) } else { (3.15e6, 1.0, 1.0) };
                Ok(Self { arch: Arch(arch), sms: target.cu_num, bytes_per_us, narrow_loss, blocked_loss })
            }
            _ => Err(Error::Unsupported(format!("{target} is not an NVIDIA GPU of sm_80 or later"))),
        }
    }

    pub fn libtypes(self) -> &'static [Libtype] {
        if self.arch == Arch::HOPPER { &[Libtype::Wgmma, Libtype::Mma, Libtype::Cublaslt] } else { &[Libtype::Mma] }
    }

    pub fn require(self, libtype: Libtype) -> Result<()> {
        if self.libtypes().contains(&libtype) {
            return Ok(());
        }
        Err(Error::Unsupported(format!("{libtype} kernels do not run on sm_{}", self.arch.0)))
    }

    /// CTAs that run at once, one to an SM, in clusters of this size. Clusters of four leave a tenth of the SMs idle.
    pub fn resident(self, cluster: usize) -> usize {
        let usable = if cluster > 2 { self.sms * 10 / 11 } else { self.sms };
        (usable / cluster).max(1) * cluster
    }
}

/// The `gfx` of a card: `sm90_h100` for an "NVIDIA H100 80GB HBM3".
pub fn gfx_name(arch: Arch, card: &str) -> String {
    let card = card.to_ascii_lowercase();
    let mut words = card.split(|c: char| !c.is_ascii_alphanumeric());
    let model = words.find(|word| word.contains(|c: char| c.is_ascii_digit()));
    format!("sm{}_{}", arch.0, model.unwrap_or("gpu"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cards_are_named_by_their_model() {
        for (arch, card, gfx) in [
            (90, "NVIDIA H100 80GB HBM3", "sm90_h100"),
            (90, "NVIDIA H200", "sm90_h200"),
            (80, "NVIDIA A100-SXM4-80GB", "sm80_a100"),
            (89, "NVIDIA GeForce RTX 4090", "sm89_4090"),
            (90, "NVIDIA Graphics Device", "sm90_gpu"),
        ] {
            assert_eq!(gfx_name(Arch(arch), card), gfx);
        }
    }

    #[test]
    fn other_targets_are_refused() {
        for gfx in ["gfx950", "x86_avx2", "sm75_t4", "sm"] {
            assert!(Chip::of(&Target { gfx: gfx.into(), cu_num: 64 }).is_err(), "{gfx}");
        }
    }
}
