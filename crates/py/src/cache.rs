//! A bounded cache of plans.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::Python;

/// Plans per generation: enough for every layer shape of a model at each batch size that a server captures.
const GENERATION: usize = 4096;

/// Keeps the plans used in this generation or the last. Dropping a plan is safe under a captured graph, because the
/// device owns the loaded kernels.
pub(crate) struct PlanCache<K, P>(Mutex<Generations<K, P>>);

struct Generations<K, P> {
    young: HashMap<K, Arc<P>>,
    old: HashMap<K, Arc<P>>,
}

impl<K: Hash + Eq + Copy, P: Send> PlanCache<K, P> {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(Generations { young: HashMap::new(), old: HashMap::new() }))
    }

    /// Planning may compile for a second, so it holds neither the GIL nor the cache's lock.
    pub(crate) fn get_or_plan(
        &self,
        py: Python<'_>,
        key: K,
        plan: impl FnOnce() -> tilehone::Result<P> + Send,
    ) -> tilehone::Result<Arc<P>> {
        let survivor = {
            let mut generations = self.lock();
            if let Some(plan) = generations.young.get(&key) {
                return Ok(Arc::clone(plan));
            }
            generations.old.remove(&key)
        };
        let plan = survivor.map_or_else(|| py.detach(plan).map(Arc::new), Ok)?;
        let mut generations = self.lock();
        if generations.young.len() == GENERATION {
            generations.old = std::mem::take(&mut generations.young);
        }
        generations.young.insert(key, Arc::clone(&plan));
        Ok(plan)
    }

    fn lock(&self) -> MutexGuard<'_, Generations<K, P>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
