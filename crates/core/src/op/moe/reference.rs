//! The two-stage MoE.

use std::collections::BTreeMap;

use crate::op::gemm::reference::Product;
use crate::op::quantize::reference::round_trip;
use crate::{
    Activation, ActivationFormat, Dtype, Error, ExpertFilter, ExpertWeights, Mem, MoeProblem, MoeSpec, Place, Result,
};

/// A MoE layer. Its methods take any number of tokens, whatever the spec's count, and call the product once per
/// matrix that is routed to.
#[derive(Debug, Clone, Copy)]
pub struct Moe<'a> {
    /// What to compute. The packed layout plays no part.
    pub spec: &'a MoeSpec,
    /// The unpacked codes and scales, wherever the product reads them. The biases in here are not read.
    pub weights: &'a ExpertWeights<'a>,
    /// `[E][2I]`.
    pub bias1: Option<&'a [f32]>,
    /// `[E][H]`.
    pub bias2: Option<&'a [f32]>,
    /// The mask or map that `spec.filter` speaks of; empty if there is none.
    pub filter: &'a [i32],
}

/// The local expert, out of `experts`, that `id` leads to. `table` is the filter's mask or map.
pub fn local_expert(filter: ExpertFilter, table: &[i32], experts: usize, id: i32) -> Option<usize> {
    let id = usize::try_from(id).ok()?;
    let local = match filter {
        ExpertFilter::None => id,
        ExpertFilter::Mask(_) if *table.get(id)? == 0 => return None,
        ExpertFilter::Mask(_) => table[..id].iter().filter(|&&entry| entry != 0).count(),
        ExpertFilter::Map(_) => usize::try_from(*table.get(id)?).ok()?,
    };
    (local < experts).then_some(local)
}

/// The gating function, under the cap of [`MoeSpec::limit`], with [`MoeSpec::betas`]. NaN passes through the cap.
pub fn activate(activation: Activation, limit: f32, [b, c]: [f32; 2], gate: f32, up: f32) -> f32 {
    let (gate, up) = (gate.clamp(f32::NEG_INFINITY, limit), up.clamp(-limit, limit));
    match activation {
        Activation::Silu => gate / (1.0 + (-gate).exp()) * up,
        Activation::Gelu => 0.5 * gate * libm::erfcf(-gate * std::f32::consts::FRAC_1_SQRT_2) * up,
        Activation::Swiglu => gate / (1.0 + (-1.702 * gate).exp()) * (up + 1.0),
        Activation::Situv2 => b * (gate / b).tanh() / (1.0 + (-gate).exp()) * c * (up / c).tanh(),
        // Half of 1 + tanh(z) is the sigmoid of 2z, which does not cancel where z is negative.
        Activation::GeluTanh => gate / (1.0 + (-1.595_769 * (gate + 0.044_715 * gate.powi(3))).exp()) * up,
    }
}

/// SiLU gating with the roundings of [`MoeSpec::ue8m0`].
pub fn silu_in_bf16(limit: f32, gate: f32, up: f32) -> f32 {
    let (gate, up) =
        (Dtype::Bf16.round(gate).clamp(f32::NEG_INFINITY, limit), Dtype::Bf16.round(up).clamp(-limit, limit));
    Dtype::Bf16.round(gate / (1.0 + (-gate).exp())) * up
}

impl Moe<'_> {
    /// The f32 result, `[token][H]`, for tokens `x`, `[token][H]`, and their routing, `[token][topk]`.
    pub fn run(&self, product: Product<'_>, x: &[f32], topk_weight: &[f32], topk_ids: &[i32]) -> Result<Vec<f32>> {
        let intermediate = self.stage1(product, x, topk_weight, topk_ids)?;
        self.stage2(product, &intermediate, topk_weight, topk_ids)
    }

    /// The activation's output before any rounding, `[token][topk][I]`; zero for slots that lead to no expert.
    pub fn stage1(&self, product: Product<'_>, x: &[f32], topk_weight: &[f32], topk_ids: &[i32]) -> Result<Vec<f32>> {
        let MoeProblem { model_dim, inter_dim, topk, activation, activations, dtype, doweight_stage1, .. } =
            self.spec.problem;
        let routes = self.routes(topk_weight, topk_ids)?;
        Mem::of(x).expect("x", Place::Host, topk_ids.len() / topk * model_dim * 4)?;
        let x = match self.spec.x_scale_strides {
            Some(_) if activations == ActivationFormat::Fp8 => x.to_vec(),
            Some(_) => self.requantize(&Vec::from_iter(x.iter().map(|&value| dtype.round(value))), model_dim),
            None => self.requantize(x, model_dim),
        };
        let mut out = vec![0.0; topk_ids.len() * inter_dim];
        for (expert, slots) in routes {
            let tokens = gather(&x, model_dim, slots.iter().map(|slot| slot / topk));
            let half = |half: usize| -> Result<Vec<f32>> {
                let (index, mut z) = (2 * expert + half, product(&self.unbiased().gate_or_up(expert, half), &tokens)?);
                for (z, &slot) in z.chunks_mut(inter_dim).zip(&slots) {
                    let weight = if doweight_stage1 { topk_weight[slot] } else { 1.0 };
                    for (z, column) in z.iter_mut().zip(index * inter_dim..) {
                        *z = *z * weight + self.bias1.map_or(0.0, |bias| bias[column]);
                    }
                }
                Ok(z)
            };
            let (gate, up) = (half(0)?, half(1)?);
            for ((gate, up), slot) in gate.chunks(inter_dim).zip(up.chunks(inter_dim)).zip(&slots) {
                for ((out, &gate), &up) in out[slot * inter_dim..].iter_mut().zip(gate).zip(up) {
                    let limit = self.spec.limit();
                    *out = if self.spec.ue8m0 {
                        silu_in_bf16(limit, gate, up)
                    } else {
                        activate(activation, limit, self.spec.betas, gate, up)
                    };
                }
            }
        }
        Ok(out)
    }

    /// The f32 result, `[token][H]`, from stage 1's `intermediate`, which is first rounded and requantised.
    pub fn stage2(
        &self,
        product: Product<'_>,
        intermediate: &[f32],
        topk_weight: &[f32],
        topk_ids: &[i32],
    ) -> Result<Vec<f32>> {
        let MoeProblem { model_dim, inter_dim, topk, doweight_stage1, .. } = self.spec.problem;
        let routes = self.routes(topk_weight, topk_ids)?;
        Mem::of(intermediate).expect("intermediate", Place::Host, topk_ids.len() * inter_dim * 4)?;
        let intermediate = self.as_stored(intermediate);
        let mut out = vec![0.0; topk_ids.len() / topk * model_dim];
        for (expert, slots) in routes {
            let down = self.unbiased().down(expert);
            let y = product(&down, &gather(&intermediate, inter_dim, slots.iter().copied()))?;
            for (y, &slot) in y.chunks(model_dim).zip(&slots) {
                let weight = if doweight_stage1 { 1.0 } else { topk_weight[slot] };
                for ((out, y), column) in out[slot / topk * model_dim..].iter_mut().zip(y).zip(expert * model_dim..) {
                    *out += weight * (y + self.bias2.map_or(0.0, |bias| bias[column]));
                }
            }
        }
        Ok(out)
    }

    /// The intermediate as stage 2 reads it: rounded to the operator's type, and then requantised.
    pub fn as_stored(&self, intermediate: &[f32]) -> Vec<f32> {
        let MoeProblem { inter_dim, dtype, .. } = self.spec.problem;
        self.requantize(&Vec::from_iter(intermediate.iter().map(|&value| dtype.round(value))), inter_dim)
    }

    /// Checks the layer and the routing, and lists the slots of each expert that has some.
    fn routes(&self, topk_weight: &[f32], topk_ids: &[i32]) -> Result<BTreeMap<usize, Vec<usize>>> {
        let MoeProblem { model_dim, inter_dim, expert, topk, .. } = self.spec.problem;
        self.spec.validate()?;
        self.unbiased().check(self.weights.w1.place())?;
        for (name, bias, width) in [("bias1", self.bias1, 2 * inter_dim), ("bias2", self.bias2, model_dim)] {
            bias.map_or(Ok(()), |bias| Mem::of(bias).expect(name, Place::Host, expert * width * 4))?;
        }
        if topk_weight.len() != topk_ids.len() || !topk_ids.len().is_multiple_of(topk) {
            let problem = format!("holds {} ids, for {} weights in rows of {topk}", topk_ids.len(), topk_weight.len());
            return Err(Error::operand("topk_ids", problem));
        }
        let mut routes = BTreeMap::<_, Vec<_>>::new();
        for (slot, &id) in topk_ids.iter().enumerate() {
            if let Some(local) = local_expert(self.spec.filter, self.filter, expert, id) {
                routes.entry(local).or_default().push(slot);
            }
        }
        Ok(routes)
    }

    fn requantize(&self, values: &[f32], columns: usize) -> Vec<f32> {
        let scheme = self.spec.activation_scheme();
        scheme.map_or_else(|| values.to_vec(), |scheme| round_trip(scheme, values, columns))
    }

    fn unbiased(&self) -> ExpertWeights<'_> {
        ExpertWeights { shape: self.spec.layout.shape, bias1: None, bias2: None, ..*self.weights }
    }
}

fn gather(values: &[f32], width: usize, rows: impl Iterator<Item = usize>) -> Vec<f32> {
    rows.map(|row| &values[row * width..][..width]).collect::<Vec<_>>().concat()
}
