//! Reads, checks, merges, looks up and writes tuning tables, in AITER's layout and columns.
//!
//! | Layer | Items |
//! |---|---|
//! | Files as people save them | [`text`], [`Sheet`] |
//! | Any of AITER's families | [`Family`], [`Key`], [`Table`], [`discover`] |
//! | Shape lists | [`shapes`] |
//! | Our devices | [`Tables`] to look up, [`Writer`] to save |
//! | AMD GPUs | [`amd`] |
//! | Tools | [`check`], [`diff()`], [`merge()`], [`report`] |
//!
//! Reading never writes, and writing leaves every other line byte for byte.
#![forbid(unsafe_code)]

pub mod amd;
mod atomic;
mod cell;
pub mod check;
mod diff;
mod discover;
mod edit;
mod family;
mod key;
mod lookup;
mod merge;
mod near;
mod origin;
mod queries;
pub mod report;
pub mod shapes;
mod sheet;
mod table;
mod tables;
pub mod text;
mod writer;

pub use atomic::replace_file;
pub use diff::{Change, Side, diff};
pub use discover::{discover, paths_from_env};
pub use family::Family;
pub use key::{Key, is_amd};
pub use lookup::{Lookup, Span, Step};
pub use merge::{Merged, merge};
pub use near::{Difference, NearMiss};
pub use origin::Origin;
pub use queries::Query;
pub use sheet::{Record, Sheet};
pub use table::{Table, TableRow};
pub use tables::{Row, Tables};
pub use writer::{Measurement, Writer};
