//! The types of release 0.1 whose general forms will grow, as thin adapters to those forms.
//!
//! Programs match these enums with no wildcard and write these structs out in full, so none can gain a variant or a
//! field. A released type that is still shared with `tilehone_core` must be copied here before it grows;
//! `tests/released.rs` stops compiling otherwise.

/// Declares a released enum, with the conversions to and from the general one of the same name.
macro_rules! released_enum {
    ($(#[$doc:meta])* $name:ident { $($(#[$line:meta])* $variant:ident,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
        pub enum $name { $($(#[$line])* $variant,)* }

        impl $name {
            pub(crate) const fn general(self) -> tilehone_core::$name {
                match self { $(Self::$variant => tilehone_core::$name::$variant,)* }
            }

            pub(crate) fn of(general: tilehone_core::$name) -> Option<Self> {
                [$(Self::$variant),*].into_iter().find(|released| released.general() == general)
            }
        }
    };
}

mod device;
mod formats;
mod gemm;
mod moe;
mod problem;
mod tables;

pub use self::device::{GemmPlan, MoePlan};
pub use self::formats::{ActivationFormat, QuantScheme, QuantizeSpec, WeightFormat};
pub use self::gemm::{GemmInput, GemmProblem, GemmSpec};
pub use self::moe::{Activation, ExpertLayout, ExpertShape, ExpertWeights, MoeProblem, MoeSpec};
pub use self::problem::Problem;
pub use self::tables::Tables;
