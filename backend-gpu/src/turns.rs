//! Ops are prepared on several threads. These locks keep that from disturbing autotuning and self-checks.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::lock;

static DEVICE: Mutex<()> = Mutex::new(());
/// How many threads are making plans. None can begin while it is locked.
static PLANNERS: Mutex<usize> = Mutex::new(0);
static FEWER_PLANNERS: Condvar = Condvar::new();

/// One timing or self-check has the device at a time. Two would time each other, and hipBLASLt's handle serves only one
/// stream at once.
pub(crate) fn trying() -> MutexGuard<'static, ()> {
    lock(&DEVICE)
}

pub(crate) struct Planning(());

/// Any number of threads may make plans. They take no other turn meanwhile.
pub(crate) fn planning() -> Planning {
    *lock(&PLANNERS) += 1;
    Planning(())
}

impl Drop for Planning {
    fn drop(&mut self) {
        *lock(&PLANNERS) -= 1;
        FEWER_PLANNERS.notify_all();
    }
}

/// Autotuning waits until no plan is being made: compilers take the cores, and loads stall the driver.
/// While it waits it holds no planner back, or kernels would compile one after another between the timings.
pub(crate) fn timing() -> MutexGuard<'static, usize> {
    FEWER_PLANNERS.wait_while(lock(&PLANNERS), |planners| *planners > 0).unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;
    use std::time::Duration;

    use super::*;

    #[test]
    fn autotuning_that_waits_lets_planners_pass() {
        let (first, (sender, receiver)) = (planning(), mpsc::channel());
        let timing_thread = thread::spawn(|| drop(timing()));
        thread::sleep(Duration::from_millis(100));
        thread::spawn(move || sender.send(planning()));
        let second = receiver.recv_timeout(Duration::from_secs(5)).unwrap();
        assert!(!timing_thread.is_finished());
        drop((first, second));
        timing_thread.join().unwrap();
    }
}
