//! A call's tokens, in 16 bits or as FP8 with scales, and their operand rows.

use tilehone_core::{ActivationFormat, BLOCK, MoeProblem, MoeSpec};

use crate::convert;
use crate::engine::Engine;
use crate::isa::E4M3;

pub struct Tokens<'a> {
    pub spec: &'a MoeSpec,
    pub x: &'a [u8],
    /// Empty unless `x` holds codes.
    pub scales: &'a [[u8; 4]],
}

impl Tokens<'_> {
    /// Makes the operand row of row `index` of `x`. `values` is scratch for one token.
    pub fn load(&self, engine: &dyn Engine, index: usize, values: &mut [f32], row: &mut [f32]) {
        let MoeProblem { model_dim, dtype, activations, .. } = self.spec.problem;
        if let Some([down, along, across]) = self.spec.x_scale_strides {
            let height = self.spec.capacity.unwrap_or(usize::MAX);
            let first = index / height * across + index % height * down;
            let scale = |block: usize| f32::from_le_bytes(self.scales[first + block * along]);
            let codes = &self.x[index * model_dim..][..model_dim];
            if activations == ActivationFormat::Fp8 {
                return engine.load_codes(codes, &scale, row);
            }
            for (block, (values, codes)) in values.chunks_mut(BLOCK).zip(codes.chunks(BLOCK)).enumerate() {
                let scale = scale(block);
                values.iter_mut().zip(codes).for_each(|(value, &code)| *value = E4M3[usize::from(code)] * scale);
            }
            convert::round(dtype, values);
        } else {
            let row_bytes = model_dim * dtype.bytes();
            convert::widen(dtype, &self.x[index * row_bytes..][..row_bytes], values);
        }
        engine.load_values(values, self.spec.activation_scheme(), row);
    }
}
