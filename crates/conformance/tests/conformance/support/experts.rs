//! Experts as a checkpoint holds them, drawn at random or built from chosen codes and scales.

use std::sync::Arc;

use tilehone_core::*;

use super::gemm::CODE_DEVIATION;
use super::memory::Guarded;
use super::{Rng, device};

pub struct Checkpoint {
    pub shape: ExpertShape,
    pub codes: [Guarded; 2],
    pub scales: [Guarded; 2],
    pub biases: [Option<Guarded>; 2],
    pub zeros: [Option<Guarded>; 2],
    pub global_scales: [Option<Guarded>; 2],
}

/// One of an expert's matrices.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Projection {
    Gate,
    Up,
    Down,
}

/// The values of a matrix's codes and of its groups' scales, both row-major, and a factor on the whole.
/// A format that lacks either kind of scale has it multiplied into what it does store.
pub struct Factors {
    pub codes: Vec<f32>,
    pub scales: Vec<f32>,
    pub global_scale: f32,
}

impl Factors {
    /// Appends the bytes of the codes, scales, zero points and global scale. Each zero point is drawn from those that
    /// leave room for its group's codes.
    fn store(&self, rng: &mut Rng, shape: &ExpertShape, columns: usize, to: &mut [Vec<u8>; 4]) {
        let (scheme, [codes, scales, zeros, global_scales]) = (shape.scheme(), to);
        let factor = if shape.format.has_global_scale() { 1.0 } else { self.global_scale };
        global_scales.extend(self.global_scale.to_le_bytes());
        let values: Vec<_> = self.scales.iter().map(|scale| scale * factor).collect();
        match scheme.scale {
            Scale::F32 => scales.extend(Dtype::F32.encode(&values)),
            Scale::Bf16 | Scale::F16 => scales.extend(shape.variant.half.encode(&values)),
            Scale::E8m0 => scales.extend(values.iter().map(|&scale| E8m0::round_up(scale).0)),
            Scale::E4m3 => scales.extend(values.iter().map(|&scale| E4m3::from_f32(scale).0)),
            Scale::None => {}
        }
        for (index, row) in self.codes.chunks(columns).enumerate() {
            for group in row.chunks(scheme.group.1) {
                let mut shift = 0.0;
                if shape.variant.zero_points {
                    let [least, most] = [f32::min, f32::max].map(|pick| group.iter().copied().fold(0.0, pick));
                    let zero = -least as usize + rng.below((16.0 - most + least) as usize);
                    zeros.push(zero as u8);
                    shift = zero as f32 - f32::from(INT4_ZERO);
                }
                let encode = |code: f32| scheme.element.encode(if shift == 0.0 { code } else { code + shift });
                match scheme.element.describe().bits {
                    4 => codes.extend(group.chunks(2).map(|pair| (encode(pair[0]) | encode(pair[1]) << 4) as u8)),
                    8 => codes.extend(group.iter().map(|&code| encode(code) as u8)),
                    _ => codes.extend(group.iter().flat_map(|code| encode(code * values[index]).to_le_bytes())),
                }
            }
        }
    }
}

impl Checkpoint {
    /// Experts that have only codes and scales.
    pub fn plain(shape: ExpertShape, codes: [Guarded; 2], scales: [Guarded; 2]) -> Self {
        Self { shape, codes, scales, biases: [None, None], zeros: [None, None], global_scales: [None, None] }
    }

    /// Weights that turn unit tokens into gate and up values of about `gain`, and a unit intermediate into unit results.
    pub fn random(shape: ExpertShape, gain: f32) -> Self {
        /// NVFP4's codes times its scales have this deviation, which uses the top of e4m3 as real checkpoints do.
        const NVFP4_DEVIATION: f32 = 700.0;
        let (counts, bytes) = ([2 * shape.expert, shape.expert], [shape.gate_bytes(), shape.down_bytes()]);
        let deviations = [gain / (shape.model_dim as f32).sqrt(), 1.0 / (shape.inter_dim as f32).sqrt()];
        let has_global_scale = shape.format.has_global_scale();
        let kinds = deviations.map(|deviation| {
            Random::quantized(
                shape.scheme(),
                CODE_DEVIATION,
                if has_global_scale { NVFP4_DEVIATION } else { deviation },
            )
        });
        let draw = |stage: usize, len: usize, values, seed: u64| {
            Guarded::random(counts[stage] * len, values, seed + 2 * stage as u64)
        };
        let global_scale = |stage: usize| {
            let scale = deviations[stage] / NVFP4_DEVIATION;
            draw(stage, 4, Random::Uniform(0.5 * scale, 1.5 * scale), 8)
        };
        // These codes centre on 8, so a zero point far from it gives its whole group an offset, and sums cancel.
        let zeros = |stage: usize| draw(stage, bytes[stage].1 / 2, Random::Bytes(0, 15), 7);
        Self {
            shape,
            codes: [0, 1].map(|stage| draw(stage, bytes[stage].0, kinds[stage][0], 1)),
            scales: [0, 1].map(|stage| draw(stage, bytes[stage].1, kinds[stage][1], 2)),
            biases: [None, None],
            zeros: [0, 1].map(|stage| shape.variant.zero_points.then(|| zeros(stage))),
            global_scales: [0, 1].map(|stage| has_global_scale.then(|| global_scale(stage))),
        }
    }

    /// The matrices that `make` gives, for each expert in turn, from their rows and columns.
    pub fn of(shape: ExpertShape, mut make: impl FnMut(Projection, [usize; 2]) -> Factors) -> Self {
        let (ExpertShape { model_dim, inter_dim, .. }, mut rng) = (shape, Rng(1));
        let mut stacks: [[Vec<u8>; 4]; 2] = Default::default();
        for projection in (0..shape.expert).flat_map(|_| [Projection::Gate, Projection::Up, Projection::Down]) {
            let stage = usize::from(projection == Projection::Down);
            let sizes = [[inter_dim, model_dim], [model_dim, inter_dim]][stage];
            make(projection, sizes).store(&mut rng, &shape, sizes[1], &mut stacks[stage]);
        }
        let upload = |tensor: usize| stacks.each_ref().map(|stack| Guarded::of(&stack[tensor]));
        Self {
            zeros: upload(2).map(|zeros| shape.variant.zero_points.then_some(zeros)),
            global_scales: upload(3).map(|scales| shape.format.has_global_scale().then_some(scales)),
            ..Self::plain(shape, upload(0), upload(1))
        }
    }

    /// Gives either GEMM a bias that is too large to go unnoticed.
    pub fn biased(mut self, which: [bool; 2]) -> Self {
        let widths = [2 * self.shape.inter_dim, self.shape.model_dim];
        let bias = |stage: usize| {
            Guarded::random(self.shape.expert * widths[stage] * 4, Random::Normal(Dtype::F32, 1.0), 5 + stage as u64)
        };
        self.biases = [0, 1].map(|stage| which[stage].then(|| bias(stage)));
        self
    }

    /// A copy of some experts.
    pub fn part(&self, experts: &[usize]) -> Self {
        let copy = |all: &Guarded| Guarded::of(&all.rows(experts, all.mem().len() / self.shape.expert));
        let [biases, zeros, global_scales] = [&self.biases, &self.zeros, &self.global_scales]
            .map(|pair| pair.each_ref().map(|tensor| tensor.as_ref().map(copy)));
        let [codes, scales] = [&self.codes, &self.scales].map(|pair| pair.each_ref().map(copy));
        Self { shape: ExpertShape { expert: experts.len(), ..self.shape }, codes, scales, biases, zeros, global_scales }
    }

    /// The tensors in the order of [`ExpertShape::tensors`].
    pub fn tensors(&self) -> [Option<Mem<'_>>; 10] {
        let always = self.codes.iter().chain(&self.scales).map(Some);
        let others = self.biases.iter().chain(&self.zeros).chain(&self.global_scales).map(Option::as_ref);
        let tensors: Vec<_> = always.chain(others).collect();
        std::array::from_fn(|index| tensors[index].map(Guarded::mem))
    }

    pub fn weights(&self) -> ExpertWeights<'_> {
        ExpertWeights::of_tensors(self.shape, self.tensors())
    }

    pub fn try_pack(self) -> Result<Arc<Layer>> {
        let layout = device().expert_layout(Stream::DEFAULT, &self.weights())?;
        let mut packed = Guarded::new(layout.bytes);
        device().pack_experts(Stream::DEFAULT, &self.weights(), &layout, packed.mem_mut())?;
        Ok(Arc::new(Layer { checkpoint: self, layout, packed }))
    }

    pub fn pack(self) -> Arc<Layer> {
        let shape = self.shape;
        self.try_pack().unwrap_or_else(|error| panic!("packing {shape:?}: {error}"))
    }
}

/// Packed experts, beside the checkpoint that the reference reads.
pub struct Layer {
    pub checkpoint: Checkpoint,
    pub layout: ExpertLayout,
    pub packed: Guarded,
}
