//! Keeps loaded kernels in a device's memory.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use fp8_sdk::Result;

use crate::lock;

/// Locked while its module is compiled and loaded.
type Slot<M> = Mutex<Option<Arc<M>>>;

/// The modules of one device, by their source. `M` unloads itself when it is dropped, which is not before the cache is.
pub struct ModuleCache<M>(Mutex<HashMap<String, Arc<Slot<M>>>>);

impl<M> Default for ModuleCache<M> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<M> ModuleCache<M> {
    /// The module of `source`, which `load` makes unless an earlier call has. Threads that want different modules do
    /// not wait for each other.
    pub fn get_or_load(&self, source: &str, load: impl FnOnce() -> Result<M>) -> Result<Arc<M>> {
        let slot = lock(&self.0).entry(source.to_owned()).or_default().clone();
        let mut loaded = lock(&slot);
        match &*loaded {
            Some(module) => Ok(module.clone()),
            None => Ok(loaded.insert(Arc::new(load()?)).clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;
    use std::time::Duration;

    use fp8_sdk::Error;

    use super::*;

    #[test]
    fn a_module_is_loaded_once_and_lives_as_long_as_the_cache() {
        let cache = ModuleCache::default();
        assert!(cache.get_or_load("a", || Err(Error::failed("no room"))).is_err());
        let module = Arc::downgrade(&cache.get_or_load("a", || Ok(1)).unwrap());
        assert_eq!(*cache.get_or_load("a", || Ok(2)).unwrap(), 1);
        assert_eq!(*cache.get_or_load("b", || Ok(3)).unwrap(), 3);
        assert!(module.upgrade().is_some());
        drop(cache);
        assert!(module.upgrade().is_none());
    }

    #[test]
    fn one_load_does_not_hold_up_another() {
        let (cache, (sender, receiver)) = (&ModuleCache::default(), mpsc::channel());
        thread::scope(|scope| {
            let slow = || {
                scope.spawn(move || sender.send(*cache.get_or_load("b", || Ok(1)).unwrap()));
                Ok(receiver.recv_timeout(Duration::from_secs(30)).unwrap() + 1)
            };
            assert_eq!(*cache.get_or_load("a", slow).unwrap(), 2);
        });
    }
}
