//! Ops are prepared on several threads. These locks keep that from disturbing the trials among them.

use std::sync::{Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

static DEVICE: Mutex<()> = Mutex::new(());
static HOST: RwLock<()> = RwLock::new(());

/// One trial has the device at a time. Two would time each other, and hipBLASLt's handle serves only one stream at once.
pub(crate) fn trying() -> MutexGuard<'static, ()> {
    DEVICE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Any number of threads may make plans. They take no other turn meanwhile.
pub(crate) fn planning() -> RwLockReadGuard<'static, ()> {
    HOST.read().unwrap_or_else(PoisonError::into_inner)
}

/// A trial that reads the clock waits until no plan is being made: compilers take the cores, and loads stall the driver.
pub(crate) fn timing() -> RwLockWriteGuard<'static, ()> {
    HOST.write().unwrap_or_else(PoisonError::into_inner)
}
