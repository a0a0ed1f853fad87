//! The names of an operator's kernels.

use std::collections::HashMap;

use tilehone_core::{Error, Result};

/// A family's valid configurations. A name is read by finding it here, so no other spelling parses.
pub struct Registry<C> {
    pub configs: Vec<C>,
    pub by_name: HashMap<String, C>,
}

impl<C: Copy> Registry<C> {
    pub fn new(configs: Vec<C>, name: impl Fn(&C) -> String) -> Self {
        Self { by_name: configs.iter().map(|config| (name(config), *config)).collect(), configs }
    }

    /// `role` is what the error calls the kind of kernel that was needed.
    pub fn parse(&self, name: &str, role: &str) -> Result<C> {
        let unknown = || Error::Unsupported(format!("`{name}` is not a {role} kernel; `tilehone kernels` lists them"));
        self.by_name.get(name).copied().ok_or_else(unknown)
    }
}
