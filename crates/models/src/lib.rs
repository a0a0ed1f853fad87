//! Turns a model's checkpoint or a server log into layers and problems.
//!
//! [`Config::parse`] reads a `config.json`, and [`Config::layers`] gives the layers that one rank of a [`Deployment`]
//! runs, each with the [`Scheme`] of its weights. [`parse_log_line`] finds the lookups in a log. Nothing here touches
//! a file or the network.
#![forbid(unsafe_code)]

mod architecture;
mod config;
mod decoder;
mod deployment;
mod fields;
mod layer;
mod log;
mod plug_in;
mod quantization;
mod scheme;
mod tensors;

pub use architecture::checked_architectures;
pub use config::Config;
pub use deployment::{Deployment, Engine};
pub use layer::{Experts, Gating, Layer, Model, Role, Shape};
pub use log::{Sighting, parse_log_line};
pub use scheme::Scheme;

/// The largest size in a config. Products of two, with small factors, cannot overflow.
const MAX_SIZE: usize = 1 << 24;
