//! Reads, checks, merges, looks up and writes tuning tables, in AITER's layout and columns.
//!
//! | Layer | Items |
//! |---|---|
//! | Files as people save them | [`text`], [`Sheet`] |
//! | Writing | [`OutputFile`] for every file, [`escape`] for users' text |
//! | Any of AITER's families | [`Family`], [`Key`], [`Table`], [`discover`] |
//! | Shape lists | [`shapes`], [`Recorder`] |
//! | Our devices | [`Tables`] to look up, [`Writer`] to save |
//! | AMD GPUs | [`amd`] |
//! | Folders at git revisions | [`Source`] |
//! | Tools | [`check`], [`diff_sources`], [`merge_files`], [`report`] |
//!
//! Reading never writes, and writing leaves every other line byte for byte.
#![forbid(unsafe_code)]

pub mod amd;
mod cell;
pub mod check;
mod csv_line;
mod decimals;
mod diff;
mod discover;
mod edit;
pub mod escape;
mod family;
mod git;
mod key;
mod lookup;
mod merge;
mod near;
mod near_index;
mod origin;
mod output_file;
mod queries;
mod recorder;
pub mod report;
pub mod shapes;
mod sheet;
mod source;
mod steps;
mod table;
mod tables;
pub mod text;
mod values;
mod writer;

pub use diff::{Change, ChangeKind, Side, Tally, diff, diff_sources};
pub use discover::{discover, paths_from_env};
pub use family::Family;
pub use key::{Key, is_amd};
pub use lookup::{Lookup, Span, needs_row};
pub use merge::{MergeOutcome, Merged, merge, merge_files};
pub use near::{Difference, NearMiss};
pub use origin::Origin;
pub use output_file::{Content, OutputFile, is_stream, replace_file};
pub use queries::Query;
pub use recorder::Recorder;
pub use sheet::{Record, Sheet};
pub use source::Source;
pub use steps::Step;
pub use table::{Table, TableRow};
pub use tables::{Row, Tables};
pub use writer::{Measurement, Writer};
