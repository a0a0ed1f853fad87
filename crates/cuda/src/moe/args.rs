//! The twins of the MoE kernels' `Args`, whose fields are explained where the kernels declare them.

use tilehone_core::{Activation, MoeSpec};

use crate::runtime::Pointer;
use crate::runtime::args::{kernel_enum, kernel_struct};

kernel_enum! {
    /// What `filter` holds.
    pub enum Filter: u32 { Unfiltered, Mask, Map }
}

kernel_struct! {
    /// See `mask.cuh`.
    pub struct RowMask<'a> in mask {
        counts: Pointer<'a>, capacity: usize, first_token: usize, token_count: usize, padding: u32,
    }

    /// See `prepare.cu`.
    pub struct PrepareArgs<'a> {
        x: Pointer<'a>, x_scales: Pointer<'a>, ids: Pointer<'a>, filter: Pointer<'a>, weights: Pointer<'a>,
        tokens: Pointer<'a>, token_scales: Pointer<'a>, tile_count: Pointer<'a>, tiles: Pointer<'a>,
        token_of_row: Pointer<'a>, weight_of_row: Pointer<'a>, row_of_slot: Pointer<'a>,
        counters: Pointer<'a>, sorter_counts: Pointer<'a>, panels: Pointer<'a>,
        mask: RowMask<'a>, row_stride: usize, block_stride: usize, expert_stride: usize,
        token_count: usize, columns: usize, blocks: usize, topk: usize, experts: usize,
        filter_kind: Filter, filter_len: usize,
        tile_shift: u32, granule: usize, sorters: usize, counter_count: usize,
        fetchers: usize, fetches: usize, panel_bytes: usize, expert_panels: usize, only_counts: u32,
    }

    /// See `schedule.cuh`.
    pub struct GemmArgs<'a> {
        panels: Pointer<'a>, factors: Pointer<'a>, bias: Pointer<'a>, tokens: Pointer<'a>, token_scales: Pointer<'a>,
        tile_count: Pointer<'a>, tiles: Pointer<'a>, token_of_row: Pointer<'a>, weight_of_row: Pointer<'a>,
        out: Pointer<'a>, out_scales: Pointer<'a>, partials: Pointer<'a>, counters: Pointer<'a>, tickets: Pointer<'a>,
        row_tiles: usize, blocks: usize, gating: Gating, expert_tiles: usize, plane_rows: usize,
        fetches: usize, next_expert_panels: usize, next_panels: Pointer<'a>, early: EarlySum<'a>,
    }

    /// See `schedule.cuh`.
    pub struct EarlySum<'a> in early {
        results: Pointer<'a>, row_of_slot: Pointer<'a>, weights: Pointer<'a>, out: Pointer<'a>,
        token_count: usize, out_pitch: usize, planes: usize, gemm_cost: f32,
    }

    /// See `totals.cuh`.
    pub struct Gating { limit: f32, alpha: f32, up_offset: f32, beta: f32, linear_beta: f32 }

    /// See `cluster/layout.cuh`.
    pub struct ClusterArgs<'a> {
        x: Pointer<'a>, ids: Pointer<'a>, weights: Pointer<'a>, padding: Pointer<'a>, map: Pointer<'a>,
        panels1: Pointer<'a>, factors1: Pointer<'a>, bias1: Pointer<'a>,
        panels2: Pointer<'a>, factors2: Pointer<'a>, bias2: Pointer<'a>,
        partials: Pointer<'a>, taken: Pointer<'a>,
        token_count: usize, columns: usize, topk: usize, experts: usize, map_len: usize,
        blocks: usize, slices: usize, row_tiles: usize, ranks: usize, gating: Gating, scale: f32,
    }

    /// See `cluster/sum.cu`.
    pub struct SumArgs<'a> {
        partials: Pointer<'a>, taken: Pointer<'a>, out: Pointer<'a>,
        topk: usize, slices: usize, pitch: usize, out_pitch: usize, is_sparse: u32,
    }

    /// See `rescale.cu`.
    pub struct RescaleArgs<'a> {
        codes: Pointer<'a>, scales: Pointer<'a>, mask: RowMask<'a>,
        rows: usize, blocks: usize, row_pitch: usize, block_pitch: usize,
    }

    /// See `unmask.cu`.
    pub struct UnmaskArgs<'a> {
        results: Pointer<'a>, out: Pointer<'a>, mask: RowMask<'a>, out_chunks: usize, out_pitch: usize,
    }

    /// See `combine.cu`.
    pub struct CombineArgs<'a> {
        results: Pointer<'a>, row_of_slot: Pointer<'a>, weights: Pointer<'a>, out: Pointer<'a>,
        token_count: usize, plane_rows: usize, out_chunks: usize, out_pitch: usize, planes_each: usize,
    }
}

impl Gating {
    pub fn of(spec: &MoeSpec) -> Self {
        let (alpha, up_offset) = match spec.problem.activation {
            Activation::Swiglu => (1.702, 1.0),
            Activation::GeluTanh => (1.595_769, 0.0),
            Activation::Silu | Activation::Gelu | Activation::Situv2 => (1.0, 0.0),
        };
        let [beta, linear_beta] = spec.betas;
        Self { limit: spec.limit(), alpha, up_offset, beta, linear_beta }
    }
}
