//! Finds what is wrong in a folder of tables. Unlike the other readers, it takes nothing that AITER would misread.

mod additive;
mod base;
mod file;
mod finding;
mod kernel_names;
mod keys;
mod pairing;
mod registry;
mod row;
mod run;
mod spelling;
mod tree;

pub use self::base::check_against;
pub use self::finding::{Finding, Rule, Severity};
pub use self::run::{Checked, check};
pub use self::tree::Tree;
