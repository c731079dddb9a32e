//! Counts calls into a backend, so that another thread can tell when none of them returns.

use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Default)]
pub(crate) struct Calls {
    started: AtomicU64,
    returned: AtomicU64,
}

impl Calls {
    pub fn count<T>(&self, call: impl FnOnce() -> T) -> T {
        self.started.fetch_add(1, Ordering::Relaxed);
        let result = call();
        self.returned.fetch_add(1, Ordering::Relaxed);
        result
    }

    /// How many have returned, unless all have.
    pub fn in_progress(&self) -> Option<u64> {
        let returned = self.returned.load(Ordering::Relaxed);
        (self.started.load(Ordering::Relaxed) > returned).then_some(returned)
    }
}
