//! Every signal that asks a process to end makes a run save a checkpoint first.

use std::io;
use std::process::Child;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::{consts, flag};

use crate::failure::{Failure, Result};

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
        let caught = set_up_unix(&self.received).and_then(|()| requests_to_end().into_iter().try_for_each(catch));
        caught.map_err(|cause| Failure::run(format!("cannot catch signals: {cause}")))
    }

    /// From now on a signal is only noted, for the job to end in good order. So is a second one, since launchers often pass on what we have had already.
    pub fn defer(&self) {
        self.nothing_to_save.store(false, Ordering::SeqCst);
    }

    pub fn received(&self) -> bool {
        self.received.load(Ordering::SeqCst)
    }
}

#[cfg(unix)]
fn requests_to_end() -> Vec<i32> {
    use consts::{SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU};
    let mut signals = vec![SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU];
    #[cfg(target_os = "linux")]
    signals.push(libc::SIGPWR);
    // SAFETY: without a new action, the call only writes the present one, of which all zeros are a valid value.
    let is_under_nohup = unsafe {
        let mut present: libc::sigaction = std::mem::zeroed();
        libc::sigaction(SIGHUP, std::ptr::null(), &mut present) == 0 && present.sa_sigaction == libc::SIG_IGN
    };
    signals.extend((!is_under_nohup).then_some(SIGHUP));
    signals
}

#[cfg(not(unix))]
fn requests_to_end() -> Vec<i32> {
    vec![consts::SIGINT, consts::SIGTERM]
}

#[cfg(unix)]
fn set_up_unix(received: &Arc<AtomicBool>) -> io::Result<()> {
    // The way out of a save that hangs. Handlers run in the order in which they were registered.
    flag::register_conditional_default(consts::SIGQUIT, received.clone())?;
    // A write beyond the limit on a file's size then fails, and does not kill.
    flag::register(consts::SIGXFSZ, Arc::default()).map(drop)
}

#[cfg(not(unix))]
fn set_up_unix(_: &Arc<AtomicBool>) -> io::Result<()> {
    Ok(())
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
