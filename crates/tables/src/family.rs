//! AITER's table families: their names and columns.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use tilehone_core::{Error, Problem, Result, WeightFormat, WeightLayout};

use crate::Sheet;

/// A kind of table. A file belongs to the family whose name is in its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Family {
    /// FP8 block-scale GEMM. We run it.
    Blockscale,
    /// FP8 block-scale GEMM on pre-shuffled weights. We run it.
    BlockscalePreshuffled,
    /// Fused MoE. We run it.
    Fmoe,
    /// 8-bit GEMM with a scale per row. We run its FP8 rows.
    A8w8,
    /// 8-bit GEMM with a scale per row, on pre-shuffled weights.
    A8w8Preshuffled,
    /// MXFP4 GEMM.
    A4w4,
    /// 16-bit GEMM. We run it.
    Bf16,
    /// MoE whose shared expert has its own type.
    Fhmoe,
    /// MoE by grouped GEMMs.
    GroupedFmoe,
    /// Batched 8-bit GEMM with a scale per row.
    A8w8Batched,
    /// Batched 16-bit GEMM. We run it.
    Bf16Batched,
    /// Batched FP8 block-scale GEMM. We run it with any scales, and AITER with E8M0 ones.
    MxscaleBatched,
    /// Linear attention.
    ChunkGdn,
}

#[rustfmt::skip]
const FHMOE_KEY: [&str; 16] = [
    "token", "model_dim", "inter_dim", "expert", "topk", "act_type", "dtype", "q_dtype_a", "q_dtype_w", "q_type",
    "use_g1u1", "doweight_stage1", "shared_expert_id", "hidden_pad", "intermediate_pad", "gate_mode",
];

#[rustfmt::skip]
const GDN_KEY: [&str; 10] = [
    "H", "Hg", "V", "is_varlen", "use_h0", "store_fs", "snapshot_bf16", "state_bf16", "total_chunks", "max_seq_chunks",
];

impl Family {
    /// Every family.
    pub const ALL: [Self; 13] = [
        Self::Blockscale,
        Self::BlockscalePreshuffled,
        Self::Fmoe,
        Self::A8w8,
        Self::A8w8Preshuffled,
        Self::A4w4,
        Self::Bf16,
        Self::Fhmoe,
        Self::GroupedFmoe,
        Self::A8w8Batched,
        Self::Bf16Batched,
        Self::MxscaleBatched,
        Self::ChunkGdn,
    ];

    /// The base file's name, less `.csv`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Blockscale => "a8w8_blockscale_tuned_gemm",
            Self::BlockscalePreshuffled => "a8w8_blockscale_bpreshuffle_tuned_gemm",
            Self::Fmoe => "tuned_fmoe",
            Self::A8w8 => "a8w8_tuned_gemm",
            Self::A8w8Preshuffled => "a8w8_bpreshuffle_tuned_gemm",
            Self::A4w4 => "a4w4_blockscale_tuned_gemm",
            Self::Bf16 => "bf16_tuned_gemm",
            Self::Fhmoe => "tuned_fhmoe",
            Self::GroupedFmoe => "tuned_grouped_fmoe",
            Self::A8w8Batched => "a8w8_tuned_batched_gemm",
            Self::Bf16Batched => "bf16_tuned_batched_gemm",
            Self::MxscaleBatched => "batched_gemm_a8w8_blockscale_mxscale_tuned",
            Self::ChunkGdn => "chunk_gdn_h_opt_tuned",
        }
    }

    /// The name of its base shape list, less `.csv`.
    pub fn untuned_name(self) -> String {
        self.name().replace("tuned", "untuned")
    }

    /// The name without `tuned` and a final `gemm`: `a8w8_blockscale`, `fmoe`.
    pub fn short_name(self) -> String {
        self.name().replace("_tuned_gemm", "").replace("tuned_", "").replace("_tuned", "")
    }

    /// The family that holds `problem`'s rows.
    pub const fn of(problem: &Problem) -> Self {
        match problem {
            Problem::Gemm(gemm) => match (gemm.weights, gemm.batch > 1) {
                (WeightFormat::Unquantized, false) => Self::Bf16,
                (WeightFormat::Unquantized, true) => Self::Bf16Batched,
                (WeightFormat::Fp8Channel, false) => Self::A8w8,
                (WeightFormat::Fp8Channel, true) => Self::A8w8Batched,
                (_, true) => Self::MxscaleBatched,
                (_, false) => Self::gemm(matches!(gemm.layout, WeightLayout::Preshuffled)),
            },
            Problem::Moe(_) => Self::Fmoe,
        }
    }

    const fn gemm(preshuffle: bool) -> Self {
        if preshuffle { Self::BlockscalePreshuffled } else { Self::Blockscale }
    }

    /// The family that a tuned table's file name gives, if it gives exactly one.
    pub fn of_file(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy();
        let mut found = Self::ALL.into_iter().filter(|family| name.contains(family.name()));
        found.next().filter(|_| found.next().is_none() && !name.contains("untuned"))
    }

    /// The family that a header suggests. A GEMM with no other mark is block-scale, and pre-shuffled on request or
    /// if the file's name says `bpreshuffle`.
    pub(crate) fn of_header(sheet: &Sheet, preshuffle: bool) -> Self {
        let has = |column| sheet.column(column).is_some();
        let name = sheet.path().file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        let is_shuffled = preshuffle || name.contains("bpreshuffle");
        match () {
            () if has("shared_expert_id") => Self::Fhmoe,
            () if has("max_m") => Self::GroupedFmoe,
            () if ["token", "model_dim", "inter_dim", "topk"].into_iter().any(has) => Self::Fmoe,
            () if has("Hg") => Self::ChunkGdn,
            () if has("scaleAB") || has("outdtype") => Self::Bf16,
            () if has("B") && (has("w_scale_block") || (has("libtype") && !has("cu_num"))) => Self::MxscaleBatched,
            () if has("B") && (has("libtype") || name.contains("bf16")) => Self::Bf16Batched,
            () if has("B") && name.contains("blockscale") => Self::MxscaleBatched,
            () if has("B") => Self::A8w8Batched,
            // A shape list may have this column to spare, but only the per-row families' tables have it.
            () if has("q_dtype_w") && has("kernelName") && !is_shuffled => Self::A8w8,
            () => Self::gemm(is_shuffled),
        }
    }

    /// Whether tilehone has kernels for it.
    pub const fn is_ours(self) -> bool {
        self.our_header().is_some()
    }

    /// Whether it is one of the two that the header `M,N,K` stands for.
    pub const fn is_block_scale(self) -> bool {
        matches!(self, Self::Blockscale | Self::BlockscalePreshuffled)
    }

    /// Whether its keys are a MoE's.
    pub const fn is_moe(self) -> bool {
        matches!(self, Self::Fmoe | Self::Fhmoe | Self::GroupedFmoe)
    }

    /// The key's columns, less `gfx` and `cu_num`: the header of a shape list.
    pub fn key_columns(self) -> &'static [&'static str] {
        match self {
            Self::Blockscale | Self::BlockscalePreshuffled | Self::A4w4 => &["M", "N", "K"],
            Self::A8w8 | Self::A8w8Preshuffled => &["M", "N", "K", "q_dtype_w"],
            Self::Bf16 => &["M", "N", "K", "bias", "dtype", "outdtype", "scaleAB", "bpreshuffle"],
            Self::Fmoe | Self::GroupedFmoe => &FHMOE_KEY[..12],
            Self::Fhmoe => &FHMOE_KEY,
            Self::A8w8Batched | Self::Bf16Batched => &["B", "M", "N", "K"],
            Self::MxscaleBatched => &["b", "m", "n", "k"],
            Self::ChunkGdn => &GDN_KEY,
        }
    }

    /// The key column that counts tokens. Linear attention has none.
    pub fn token_column(self) -> Option<&'static str> {
        self.key_columns().iter().copied().find(|&column| matches!(column, "M" | "m" | "token"))
    }

    /// Whether `cu_num` is part of AITER's key. It is always part of ours.
    pub const fn has_cu_num(self) -> bool {
        !matches!(self, Self::MxscaleBatched)
    }

    /// The columns that name kernels.
    pub const fn kernel_columns(self) -> &'static [&'static str] {
        match self {
            Self::Fmoe | Self::Fhmoe | Self::GroupedFmoe => &["kernelName1", "kernelName2"],
            Self::ChunkGdn => &[],
            _ => &["kernelName"],
        }
    }

    /// The header that we write, if we run the family: AITER's, with any of `cu_num`, `libtype` and `_tag` that it lacks.
    pub(crate) const fn our_header(self) -> Option<&'static str> {
        Some(match self {
            Self::Blockscale | Self::BlockscalePreshuffled => {
                "gfx,cu_num,M,N,K,libtype,kernelId,splitK,us,kernelName,tflops,bw,errRatio,_tag"
            }
            Self::Fmoe => {
                "gfx,cu_num,token,model_dim,inter_dim,expert,topk,act_type,dtype,q_dtype_a,q_dtype_w,q_type,use_g1u1,\
                 doweight_stage1,block_m,ksplit,us1,kernelName1,err1,us2,kernelName2,err2,us,run_1stage,xbf16,flat,\
                 tflops,bw,_tag"
            }
            Self::A8w8 => "gfx,cu_num,M,N,K,q_dtype_w,libtype,kernelId,splitK,us,kernelName,tflops,bw,errRatio,_tag",
            Self::Bf16 => {
                "gfx,cu_num,M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle,libtype,solidx,splitK,us,kernelName,\
                 err_ratio,tflops,bw,_tag"
            }
            Self::Bf16Batched => "gfx,cu_num,B,M,N,K,libtype,kernelId,splitK,us,kernelName,tflops,bw,errRatio,_tag",
            Self::MxscaleBatched => {
                "gfx,cu_num,b,m,n,k,w_scale_block,libtype,kernelId,splitK,us,kernelName,tflops,bw,errRatio,_tag"
            }
            _ => return None,
        })
    }

    /// The short names of the families that we run, for messages.
    pub(crate) fn our_names() -> String {
        Vec::from_iter(Self::ALL.into_iter().filter(|family| family.is_ours()).map(Self::short_name)).join(", ")
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Family {
    type Err = Error;

    /// Takes the name or the short name, with or without `.csv`.
    fn from_str(text: &str) -> Result<Self> {
        let name = text.to_ascii_lowercase();
        let name = name.trim_end_matches(".csv");
        Self::ALL.into_iter().find(|family| family.name() == name || family.short_name() == name).ok_or_else(|| {
            Error::Input(format!("`{text}` is not a family; those are {}", Self::ALL.map(Self::short_name).join(", ")))
        })
    }
}
