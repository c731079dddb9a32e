//! Notices a broken link. NCCL's kernels would wait on it for ever, and the library tells only those who ask.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::Duration;

use fp8_sdk::{Error, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// The first asynchronous error of any communicator. A process joins one job.
static FAILURE: OnceLock<Error> = OnceLock::new();

/// Fails once a link between ranks has broken. Its collectives were then aborted and their results are undefined, so a
/// backend asks this after each wait for its device.
pub fn check_links() -> Result<()> {
    FAILURE.get().cloned().map_or(Ok(()), Err)
}

/// A thread that polls a job's communicators, and aborts them all when one fails. It ends when this is dropped.
#[derive(Default)]
pub(super) struct Watchdog {
    live: Mutex<Vec<u64>>,
    /// Held during each call on a communicator, which an abort would free.
    calls: Mutex<()>,
}

impl Watchdog {
    pub fn start(
        poll: impl Fn(u64) -> Result<()> + Send + 'static,
        abort: impl Fn(u64) + Send + Sync + 'static,
    ) -> Arc<Self> {
        let watchdog = Arc::<Self>::default();
        let weak = Arc::downgrade(&watchdog);
        thread::spawn(move || {
            while let Some(watchdog) = weak.upgrade() {
                let state = lock(&watchdog.live).iter().try_for_each(|&handle| poll(handle));
                if let Err(failure) = state {
                    return watchdog.abort_all(failure, &abort);
                }
                drop(watchdog);
                thread::sleep(POLL_INTERVAL);
            }
        });
        watchdog
    }

    pub fn watch(&self, handle: u64) {
        lock(&self.live).push(handle);
    }

    /// Stops watching a communicator, and says whether it is still there to be destroyed.
    pub fn release(&self, handle: u64) -> bool {
        let mut live = lock(&self.live);
        live.iter().position(|&other| other == handle).map(|index| live.remove(index)).is_some()
    }

    pub fn unless_aborted(&self, call: impl FnOnce() -> Result<()>) -> Result<()> {
        let _in_call = lock(&self.calls);
        check_links().and_then(|()| call())
    }

    fn abort_all(&self, failure: Error, abort: &(impl Fn(u64) + Sync)) {
        // Said at once, since a call that is stuck in the library would keep the error from ever being returned.
        eprintln!("warning: {failure}");
        FAILURE.get_or_init(|| failure);
        let _no_call = lock(&self.calls);
        let handles = std::mem::take(&mut *lock(&self.live));
        // Side by side, since each abort waits for the device, and so for the kernels of the others.
        thread::scope(|scope| handles.into_iter().for_each(|handle| drop(scope.spawn(move || abort(handle)))));
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_broken_link_aborts_every_communicator_and_fails_later_calls_with_its_reason() {
        let (abort, aborted) = mpsc::channel();
        let poll = |handle| if handle == 3 { Err(Error::failed("the remote process has exited")) } else { Ok(()) };
        let watchdog = Watchdog::start(poll, move |handle| abort.send(handle).unwrap());
        [1, 2].into_iter().for_each(|handle| watchdog.watch(handle));
        assert!(watchdog.unless_aborted(|| Ok(())).is_ok() && watchdog.release(2));

        watchdog.watch(3);
        let mut aborted: Vec<_> = aborted.iter().collect();
        aborted.sort_unstable();
        assert_eq!(aborted, [1, 3]);
        for outcome in [check_links(), watchdog.unless_aborted(|| unreachable!())] {
            assert_eq!(outcome.unwrap_err().to_string(), "the remote process has exited");
        }
        assert!(!watchdog.release(1), "it would be freed twice");
    }
}
