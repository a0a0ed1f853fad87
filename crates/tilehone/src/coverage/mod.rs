//! Shows that no shape falls back to an untuned kernel, by asking the lookup that will serve it.
//!
//! A [`Coverage`] holds one target's tables. For an AMD target, whose name starts with `gfx`, it follows AITER's lookup
//! on AITER's tables.
//!
//! ```no_run
//! use tilehone::Target;
//! use tilehone::coverage::Coverage;
//!
//! let target = Target { gfx: "sm90_h100".into(), cu_num: 132 };
//! let report = Coverage::open(&target, &["tables".into()])?.check_lists(&["work".into()], Some(8192))?;
//! for shape in &report.shapes {
//!     for gap in &shape.gaps {
//!         println!("{}: M from {} to {}: {}", shape.shape, gap.from, gap.to, gap.why);
//!     }
//! }
//! assert!(report.passes());
//! # Ok::<(), tilehone::Error>(())
//! ```

mod aiter_keys;
mod demand;
mod layers;
mod lookup;
mod report;

use std::path::PathBuf;

use tilehone_core::{Error, Libtype, Result, Target};
use tilehone_models::Model;
use tilehone_tables::amd::Rules;
use tilehone_tables::escape::shown;
use tilehone_tables::{Key, shapes};

#[doc(hidden)]
pub use self::demand::{DEFAULT_MAX_TOKENS, powers_of_two};
use self::demand::{Demand, Need};
#[doc(hidden)]
pub use self::layers::{Scope, key_of, keys_to_tune};
use self::lookup::Lookup;
pub use self::report::{Checked, Gap, Report};

/// A target, with its tables and its rules of lookup.
pub struct Coverage {
    lookup: Lookup,
}

impl Coverage {
    /// Reads the built-in tables, those of `TILEHONE_TABLES`, and the files and folders in `tables`. The target need
    /// not be in this machine.
    ///
    /// # Errors
    /// If tilehone has no kernels for the target and it is not an AMD GPU, or a path cannot be read.
    pub fn open(target: &Target, tables: &[PathBuf]) -> Result<Self> {
        Lookup::open(target, tables).map(|lookup| Self { lookup })
    }

    /// Checks the shapes in lists, or in folders of them: at every token count up to `max_tokens`, or else at the
    /// listed counts.
    ///
    /// # Errors
    /// If a list cannot be read, there is no shape, or the target has no kernels for one.
    pub fn check_lists(&self, lists: &[PathBuf], max_tokens: Option<usize>) -> Result<Report> {
        self.check_keys(read_lists(lists, false)?, max_tokens)
    }

    /// Counts a row only if its kernel is of one of these libraries, as on a device that lacks the others.
    #[doc(hidden)]
    #[must_use]
    pub fn with_libtypes(mut self, libtypes: Vec<Libtype>) -> Self {
        self.lookup.set_libtypes(libtypes);
        self
    }

    /// Follows this version of AITER's lookup, if the target is an AMD GPU.
    #[doc(hidden)]
    #[must_use]
    pub fn with_aiter_rules(mut self, rules: Rules) -> Self {
        self.lookup.set_aiter_rules(rules);
        self
    }

    /// As [`Coverage::check_lists`]. A key with no tokens stands for every token count.
    #[doc(hidden)]
    pub fn check_keys(&self, keys: Vec<Key>, max_tokens: Option<usize>) -> Result<Report> {
        self.check(&Demand::of_keys(keys, max_tokens), Report::default())
    }

    /// Checks the layers of a model that the target's kernels would serve.
    #[doc(hidden)]
    pub fn check_model(&self, model: &Model, scope: Scope) -> Result<Report> {
        let mut report = Report::default();
        let demands = match self.lookup.amd_architecture() {
            Some(gfx) => layers::for_aiter(model, scope, gfx, &mut report.notes)?,
            None => layers::for_tilehone(model, scope)?,
        };
        self.check(&demands, report)
    }

    fn check(&self, demands: &[Demand], mut report: Report) -> Result<Report> {
        let mut search = self.lookup.search();
        for demand in demands {
            let gaps = search.gaps(demand)?;
            let rules = self.lookup.aiter_rules();
            if demand.need >= Need::Listed {
                report.keys_to_tune.extend(demand.keys_that_close(&gaps, rules));
            }
            let (name, shape) = (demand.name.clone(), demand.key_sought(rules).describe_shape());
            report.shapes.push(Checked { name, shape, is_required: demand.need == Need::Required, gaps });
        }
        report.warnings = search.into_warnings();
        Ok(report)
    }
}

/// The keys in lists, of which there must be some.
#[doc(hidden)]
pub fn read_lists(lists: &[PathBuf], preshuffle: bool) -> Result<Vec<Key>> {
    let keys: Vec<Key> = shapes::read(lists, preshuffle)?.into_iter().map(|shape| shape.key).collect();
    if keys.is_empty() {
        let names: Vec<String> = lists.iter().map(|list| shown(list)).collect();
        return Err(Error::Input(format!("{}: no shapes to check", names.join(", "))));
    }
    Ok(keys)
}
