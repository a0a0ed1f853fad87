//! Turns a model's config or a server log into problems.
//!
//! [`Config::parse`] reads a `config.json`, and [`Config::layers`] gives the layers that one rank of a [`Deployment`]
//! runs. [`parse_log_line`] finds the lookups in a log. Nothing here touches a file or the network.
#![forbid(unsafe_code)]

mod attention;
mod config;
mod deployment;
mod exclusions;
mod family;
mod feed_forward;
mod layer;
mod log;
mod precision;
mod walk;

pub use config::Config;
pub use deployment::{Deployment, Engine};
pub use layer::{Layer, Model, Shape};
pub use log::{Sighting, parse_log_line};
