//! What a kernel's name spells.

use std::fmt;

use tilehone_core::{Entry, Error, Libtype, Result, Role};

use crate::engine::{Engine, engines};

/// The instructions that multiply.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    Portable,
    Avx2,
    /// AVX-512's bf16 dot product. Where it is missing, or would round an operand, the same tiles run on `Avx2`.
    Avx512Bf16,
}

impl Unit {
    pub const fn libtype(self) -> Libtype {
        match self {
            Self::Portable => Libtype::Portable,
            Self::Avx2 | Self::Avx512Bf16 => Libtype::Avx2,
        }
    }

    /// The unit that runs these tiles, given whether the operands are exact in bf16.
    pub const fn for_operands(self, exact_in_bf16: bool) -> Self {
        if matches!(self, Self::Avx512Bf16) && !exact_in_bf16 { Self::Avx2 } else { self }
    }

    pub fn engine(self) -> Result<&'static dyn Engine> {
        let engines = engines();
        let engine = match self {
            Self::Portable => Some(&engines.portable),
            Self::Avx2 => engines.avx2.as_ref(),
            Self::Avx512Bf16 => engines.avx512_bf16.as_ref().or(engines.avx2.as_ref()),
        };
        engine.map(Box::as_ref).ok_or_else(|| Error::Unavailable("avx2 needs a CPU with AVX2, FMA and F16C".into()))
    }
}

/// How weights reach the multiplier.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Family {
    /// Decoded in registers, again for every four tokens.
    Stream,
    /// Decoded into a panel, once per tile.
    Panel,
}

/// A kernel: `avx2_gemm_panel_bf16_128x512` multiplies bf16 pairs, in tiles of 128 tokens by 512 weight rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Config {
    pub unit: Unit,
    pub role: Role,
    pub family: Family,
    pub block_m: usize,
    /// In a MoE's first stage, this many gate rows and as many up rows.
    pub block_n: usize,
}

impl Config {
    /// Every kernel, in the registry's order.
    pub fn all() -> impl Iterator<Item = Self> {
        let shapes = [(Family::Stream, 16), (Family::Panel, 64), (Family::Panel, 128), (Family::Panel, 256)];
        [Unit::Avx512Bf16, Unit::Avx2, Unit::Portable].into_iter().flat_map(move |unit| {
            [Role::Gemm, Role::MoeStage1, Role::MoeStage2].into_iter().flat_map(move |role| {
                // The first stage requantises its own tile, so that must be whole blocks wide.
                let widths: &[usize] = if role == Role::MoeStage1 { &[128, 256] } else { &[32, 128, 256, 512] };
                shapes.into_iter().flat_map(move |(family, block_m)| {
                    widths.iter().map(move |&block_n| Self { unit, role, family, block_m, block_n })
                })
            })
        })
    }

    /// Whether a tile of this many tokens is streamed. A panel kernel streams thin ones too: an expert with few rows.
    pub fn streams(&self, tokens: usize) -> bool {
        let thin = match self.unit {
            Unit::Portable => 4,
            Unit::Avx2 => 8,
            Unit::Avx512Bf16 => 12,
        };
        self.family == Family::Stream || tokens <= thin
    }

    pub fn entry(&self) -> Entry {
        let Self { unit, role, block_m, .. } = *self;
        Entry { libtype: unit.libtype(), name: self.to_string(), role, block_m, split_k: 1 }
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let role = match self.role {
            Role::Gemm => "gemm",
            Role::MoeStage1 => "moe1",
            Role::MoeStage2 => "moe2",
        };
        let family = if self.family == Family::Stream { "stream" } else { "panel" };
        let operands = if self.unit == Unit::Avx512Bf16 { "bf16" } else { "f32" };
        write!(f, "{}_{role}_{family}_{operands}_{}x{}", self.unit.libtype(), self.block_m, self.block_n)
    }
}
