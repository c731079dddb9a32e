//! SIGINT, SIGTERM and SIGUSR1 ask a run to save a checkpoint and exit.

use std::process::Child;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::{consts, flag};

use crate::failure::{Failure, Result};

#[cfg(unix)]
const SIGNALS: [i32; 3] = [consts::SIGINT, consts::SIGTERM, consts::SIGUSR1];
#[cfg(not(unix))]
const SIGNALS: [i32; 2] = [consts::SIGINT, consts::SIGTERM];

/// By default, signals are left to the system.
#[derive(Default)]
pub struct Signals {
    nothing_to_save: Arc<AtomicBool>,
    received: Arc<AtomicBool>,
    caught: bool,
}

impl Signals {
    /// From now on a signal ends the process at once, with the status of a stopped run.
    pub fn catch(&mut self) -> Result<()> {
        self.nothing_to_save.store(true, Ordering::SeqCst);
        if std::mem::replace(&mut self.caught, true) {
            return Ok(());
        }
        let catch = |signal| {
            flag::register_conditional_shutdown(signal, Failure::STOPPED.into(), self.nothing_to_save.clone())?;
            flag::register(signal, self.received.clone()).map(drop)
        };
        SIGNALS.into_iter().try_for_each(catch).map_err(|cause| Failure::run(format!("cannot catch signals: {cause}")))
    }

    /// From now on a signal is only noted, for the job to end in good order. So is a second one, since launchers often pass on what we have had already.
    pub fn defer(&self) {
        self.nothing_to_save.store(false, Ordering::SeqCst);
    }

    pub fn received(&self) -> bool {
        self.received.load(Ordering::SeqCst)
    }
}

/// Asks a process that has not been waited for to stop.
pub fn terminate(child: &mut Child) {
    // SAFETY: until it is waited for, the number is still its own.
    #[cfg(unix)]
    unsafe {
        libc::kill(child.id() as i32, consts::SIGTERM)
    };
    #[cfg(not(unix))]
    let _ = child.kill();
}
