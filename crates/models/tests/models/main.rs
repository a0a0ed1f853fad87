//! From checkpoints and logs to layers.

mod configs;
mod formats;
mod headers;
mod layouts;
mod logs;
mod support;
