//! The description of a linear layer, before it is sharded and given a format.

/// One of a weight's two sizes.
#[derive(Debug, Clone, Copy)]
pub(super) struct Axis {
    /// The size in the checkpoint.
    pub whole: usize,
    /// The number of different slices that ranks hold.
    pub slices: usize,
    /// A rank's slice is padded to a multiple of this.
    pub multiple: usize,
}

impl Axis {
    /// The same slices of an axis that is `factor` times as long, as when heads become their elements.
    pub fn times(self, factor: usize) -> Self {
        Self { whole: self.whole.saturating_mul(factor), ..self }
    }

    pub fn per_rank(self) -> usize {
        self.whole.div_ceil(self.slices).checked_next_multiple_of(self.multiple).unwrap_or(usize::MAX)
    }
}

/// An axis that every rank holds whole.
impl From<usize> for Axis {
    fn from(whole: usize) -> Self {
        Self { whole, slices: 1, multiple: 1 }
    }
}

/// How a linear layer gets its format.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Precision {
    /// From the checkpoint, or from `--weights`.
    Usual,
    /// From the checkpoint alone. It is a small layer, which is listed only if it is quantised.
    Small,
    /// The engine builds this small layer in 16 bits, whatever the checkpoint holds.
    Unquantized,
    /// The same, in 32 bits.
    Single,
    /// The engine expands it to 16 bits while loading.
    Dequantized,
}

pub(super) struct Linear {
    pub name: &'static str,
    /// The projections of one input that the checkpoint stores apart, each with its outputs.
    pub parts: Vec<(&'static str, Axis)>,
    pub inputs: Axis,
    pub precision: Precision,
    pub bias: bool,
    /// The engine pads the sum of the parts' outputs to a multiple of this.
    pub multiple: usize,
    /// The number of matrices that its outputs are divided into on a rank, if it is a batched GEMM.
    pub batch: Option<usize>,
    /// Whether decoding reads a 16-bit copy that the engine has folded into its attention, in place of the layer.
    pub is_absorbed: bool,
    /// Whether SGLang's model multiplies it with code of its own, which the plug-in does not reach.
    pub bypasses_sglangs_layers: bool,
    /// Rows of input for each token in a rank's batch.
    pub rows_per_token: usize,
}

impl Linear {
    pub fn new(name: &'static str, outputs: impl Into<Axis>, inputs: impl Into<Axis>) -> Self {
        Self::fused(name, &[(name, outputs.into())], inputs)
    }

    /// Projections that engines other than transformers join into the layer `name`.
    pub fn fused(name: &'static str, parts: &[(&'static str, Axis)], inputs: impl Into<Axis>) -> Self {
        Self {
            name,
            parts: parts.to_vec(),
            inputs: inputs.into(),
            precision: Precision::Usual,
            bias: false,
            multiple: 1,
            batch: None,
            is_absorbed: false,
            bypasses_sglangs_layers: false,
            rows_per_token: 1,
        }
    }

    pub fn with(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }
}
