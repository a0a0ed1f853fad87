//! The rules, and a breach of one.

use std::fmt;

use serde::{Serialize, Serializer};

/// How much a finding matters. Only errors fail a check.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// The table will be misread, or a row cannot work.
    Error,
    /// The table works, but deserves a look.
    Warning,
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Error { "error" } else { "warning" })
    }
}

macro_rules! rules {
    ($($rule:ident $severity:ident $name:literal,)*) => {
        /// A rule. `docs/tables.md` defines each.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum Rule {
            $(#[doc = concat!("`", $name, "`.")] $rule,)*
        }

        impl Rule {
            /// Every rule, errors first.
            pub const ALL: &[Self] = &[$(Self::$rule,)*];

            /// The name in outputs.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$rule => $name,)*
                }
            }

            /// How much a breach matters.
            pub const fn severity(self) -> Severity {
                match self {
                    $(Self::$rule => Severity::$severity,)*
                }
            }
        }
    };
}

rules! {
    ConflictMarker Error "conflict-marker",
    BadHeader Error "bad-header",
    MalformedRow Error "malformed-row",
    BadValue Error "bad-value",
    DuplicateKey Error "duplicate-key",
    FailedTiming Error "failed-timing",
    UnknownKernel Error "unknown-kernel",
    WrongArchDtype Error "wrong-arch-dtype",
    BlockMMismatch Error "block-m-mismatch",
    NotAdditive Error "not-additive",
    InconsistentMetrics Warning "inconsistent-metrics",
    ShadowedRow Warning "shadowed-row",
    HighError Warning "high-error",
    UntimedRow Warning "untimed-row",
    ImpossibleSpeed Warning "impossible-speed",
    TimingInversion Warning "timing-inversion",
    UnreachableRow Warning "unreachable-row",
    OrphanFile Warning "orphan-file",
    LineEnding Warning "line-ending",
    StraySpace Warning "stray-space",
    KernelIdMismatch Warning "kernel-id-mismatch",
    NewKernel Warning "new-kernel",
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Serialize for Rule {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// A line that breaks a rule.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Finding {
    /// The rule.
    pub rule: Rule,
    /// The rule's severity.
    pub severity: Severity,
    /// The file's path from the checked folder.
    pub file: String,
    /// The line, from 1.
    pub line: usize,
    /// What is wrong.
    pub message: String,
    /// The file and line of the row that it conflicts with.
    #[serde(skip)]
    pub other: Option<(String, usize)>,
    /// What to do.
    #[serde(skip)]
    pub help: Option<String>,
}

impl Finding {
    pub(super) fn new(rule: Rule, file: &str, line: usize, message: impl Into<String>) -> Self {
        Self {
            rule,
            severity: rule.severity(),
            file: file.into(),
            line,
            message: message.into(),
            other: None,
            help: None,
        }
    }

    pub(super) fn help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }

    pub(super) fn other(self, file: &str, line: usize) -> Self {
        Self { other: Some((file.into(), line)), ..self }
    }

    /// The message, the other row and the help, as one sentence for outputs that have one field for them.
    pub fn full_message(&self) -> String {
        let other = self.other.as_ref().map(|(file, line)| format!(" (see {file}:{line})")).unwrap_or_default();
        let help = self.help.as_ref().map(|help| format!("; {help}")).unwrap_or_default();
        format!("{}{other}{help}", self.message)
    }
}

/// Orders findings by place, and keeps the first for each rule and line.
pub(super) fn sort(findings: &mut Vec<Finding>) {
    findings.sort_by(|a, b| (&a.file, a.line, a.rule).cmp(&(&b.file, b.line, b.rule)));
    findings.dedup_by(|a, b| (&a.file, a.line, a.rule) == (&b.file, b.line, b.rule));
}
