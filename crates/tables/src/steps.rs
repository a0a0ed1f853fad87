//! The order in which one device's rows of a shape serve a token count.

use std::fmt;

use serde::Serialize;

/// Rows up to this M serve every smaller M.
const ALWAYS_PADDED: usize = 16;
/// A shape's largest row serves every larger M from this one on: by then more tokens only add more tiles.
pub(crate) const OPEN_ENDED: usize = 8192;

/// How a lookup ended, from best to worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Step {
    /// A row has the same key.
    Exact,
    /// The shape's next larger M, up to twice M or 16; or its largest, if M is above that and that is 8192 or more.
    Padded,
    /// The shape's closest M.
    Nearest,
    /// A row of another card or unit count of the same architecture.
    Borrowed,
    /// No row: the cost model chooses.
    Default,
}

impl Step {
    /// Every step, from best to worst.
    pub const ALL: [Self; 5] = [Self::Exact, Self::Padded, Self::Nearest, Self::Borrowed, Self::Default];

    /// The name in outputs and logs.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Exact => "exact",
            Self::Padded => "padded",
            Self::Nearest => "nearest",
            Self::Borrowed => "borrowed",
            Self::Default => "default",
        }
    }

    /// Whether the row was tuned for this problem on this device.
    pub const fn is_tuned(self) -> bool {
        matches!(self, Self::Exact | Self::Padded)
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The least M that pads up to a row at `tuned`.
pub(crate) const fn least_padded_to(tuned: usize) -> usize {
    if tuned <= ALWAYS_PADDED { 0 } else { tuned.div_ceil(2) }
}

/// A row's token count, and its position among all the rows.
pub(crate) type Slot = (usize, usize);

/// The rows that one device has for one shape.
#[derive(Debug, Clone, Default)]
pub(crate) struct DeviceRows {
    /// In rising order of tokens. Rows with one token count come best first.
    pub slots: Vec<Slot>,
    /// The largest token count that has a row. It stays when rows that cannot run are taken out of `slots`.
    pub largest: usize,
}

impl DeviceRows {
    /// The rows from this token count on.
    pub fn starting_at(&self, tokens: usize) -> &[Slot] {
        &self.slots[self.count_below(tokens)..]
    }

    /// The largest token count below this one that has a row.
    pub fn below(&self, tokens: usize) -> Option<usize> {
        self.slots[..self.count_below(tokens)].last().map(|&(tokens, _)| tokens)
    }

    fn count_below(&self, tokens: usize) -> usize {
        self.slots.partition_point(|&(other, _)| other < tokens)
    }

    /// The rows with too few tokens to count as tuned for `wanted`, those that do count, and those with too many.
    fn split(&self, wanted: usize) -> [&[Slot]; 3] {
        let start = self.count_below(if self.largest >= OPEN_ENDED { wanted.min(self.largest) } else { wanted });
        let end = self.slots.partition_point(|&(tokens, _)| least_padded_to(tokens) <= wanted);
        [&self.slots[..start], &self.slots[start..end], &self.slots[end..]]
    }

    /// The positions of the rows that count as tuned for `wanted`, best first.
    pub fn tuned(&self, wanted: usize) -> impl Iterator<Item = (Step, usize)> {
        let step = move |tokens| if tokens == wanted { Step::Exact } else { Step::Padded };
        self.split(wanted)[1].iter().map(move |&(tokens, position)| (step(tokens), position))
    }

    /// The positions of the other rows, from the closest token count outwards. Of two as close, the larger is first.
    pub fn untuned(&self, wanted: usize) -> impl Iterator<Item = (Step, usize)> {
        let [below, _, above] = self.split(wanted);
        let mut below = below.chunk_by(|a, b| a.0 == b.0).rev().flatten().peekable();
        let mut above = above.iter().peekable();
        std::iter::from_fn(move || {
            let goes_down =
                below.peek().is_some_and(|low| above.peek().is_none_or(|high| wanted - low.0 < high.0 - wanted));
            let &(_, position) = if goes_down { below.next() } else { above.next() }?;
            Some((Step::Nearest, position))
        })
    }
}
