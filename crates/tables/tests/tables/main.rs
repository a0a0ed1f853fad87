//! The library's behaviour, through its public API.

mod amd;
mod check;
mod formats;
mod lookup;
mod output_files;
mod properties;
mod recording;
mod saved_files;
mod shape_lists;
mod support;
mod writer;
