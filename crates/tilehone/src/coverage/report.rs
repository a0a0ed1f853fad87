//! What a check of coverage found.

use tilehone_tables::Key;

/// What a check found.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Report {
    /// Each shape that was checked.
    pub shapes: Vec<Checked>,
    /// Assumptions that the check made, and the layers that it left out.
    pub notes: Vec<String>,
    /// Answers that may surprise, such as one that another version of AITER would give differently.
    pub warnings: Vec<String>,
    /// The keys whose rows would close the gaps of the required shapes, and of any other quantised layer that we run.
    #[doc(hidden)]
    pub keys_to_tune: Vec<Key>,
}

impl Report {
    /// Whether no required shape has a gap.
    pub fn passes(&self) -> bool {
        self.shapes.iter().all(|shape| !shape.is_required || shape.gaps.is_empty())
    }
}

/// One shape's answer.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Checked {
    /// The layer's name, or the table family's.
    pub name: String,
    /// The key in words, less the token count.
    pub shape: String,
    /// Whether its gaps fail the check. Those of a 16-bit linear layer do so only on request.
    pub is_required: bool,
    /// The token counts that are not tuned, in rising order.
    pub gaps: Vec<Gap>,
}

/// Neighbouring token counts of one shape that no tuned row serves.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Gap {
    /// The first of them.
    pub from: usize,
    /// The last of them.
    pub to: usize,
    /// The name of the step at which the lookup ends, such as `nearest` or `miss`.
    pub step: &'static str,
    /// The reason, as a clause.
    pub why: String,
}
