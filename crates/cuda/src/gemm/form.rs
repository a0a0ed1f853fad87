//! What a GEMM's weights, rather than its kernel's name, compile in.

use tilehone_core::{BLOCK, Dtype, Element, GemmInput, GemmProblem, GemmSpec, Variant, WeightFormat, WeightLayout};

use crate::runtime::Source;

/// Bytes in a row of packed weights.
pub const fn row_bytes(problem: &GemmProblem) -> usize {
    problem.weights.row_bytes(problem.padded_k())
}

/// The blocks in which the kernels walk K: 128 bytes of a row, whatever its type.
pub const fn row_blocks(problem: &GemmProblem) -> usize {
    row_bytes(problem).div_ceil(BLOCK)
}

/// Whether every row of weights starts at a multiple of 16 bytes, as TMA and wide loads need.
pub const fn has_aligned_rows(problem: &GemmProblem) -> bool {
    row_bytes(problem).is_multiple_of(16)
}

/// The elements between the tokens that a kernel reads, and between the matrices' parts of one.
pub fn token_strides(spec: &GemmSpec) -> [usize; 2] {
    let (GemmProblem { m, batch, .. }, k) = (spec.problem, spec.problem.padded_k());
    let [token, matrix] = spec.x_strides.unwrap_or([batch * k, k]);
    // The stride of an axis with one entry may be anything.
    [if m > 1 { token } else { batch * k }, if batch > 1 { matrix } else { k }]
}

/// Whether every row of weights and of tokens starts at a multiple of 16 bytes.
pub fn is_aligned(spec: &GemmSpec) -> bool {
    has_aligned_rows(&spec.problem) && token_strides(spec).iter().all(|stride| stride.is_multiple_of(8))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Form {
    pub layout: WeightLayout,
    pub weights: WeightFormat,
    pub element: Element,
    pub is_batched: bool,
}

impl Form {
    fn new(problem: &GemmProblem, half: Dtype) -> Self {
        let GemmProblem { layout, weights, batch, .. } = *problem;
        let element = weights.scheme_of(Variant::for_tokens(weights, half)).element;
        Self { layout, weights, element, is_batched: batch > 1 }
    }

    pub fn of(spec: &GemmSpec) -> Self {
        Self::new(&spec.problem, if let GemmInput::Values(dtype) = spec.input { dtype } else { Dtype::Bf16 })
    }

    /// The forms of all calls on `problem`'s shape, that of the tuner's call first.
    pub fn all(problem: &GemmProblem) -> Vec<Self> {
        let mut forms = Vec::from([Dtype::Bf16, Dtype::F16].map(|half| Self::new(problem, half)));
        forms.dedup();
        forms
    }

    pub const fn element_bytes(self) -> usize {
        self.weights.row_bytes(1)
    }

    /// Gives a kernel the macros of `operands.cuh` and `weights.cuh`.
    pub fn define(self, source: Source) -> Source {
        source
            .define("ELEMENT", self.element as usize)
            .define("PER_CHANNEL", self.weights == WeightFormat::Fp8Channel)
            .define("BATCHED", self.is_batched)
            .define("SHUFFLED", self.layout == WeightLayout::Preshuffled)
    }
}
