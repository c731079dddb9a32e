//! How downloads and tokenizing speak to whoever waits for them. This crate prints nothing itself.

/// Receives news of a job. Every method ignores it by default, and `()` ignores it all.
pub trait Progress {
    /// Something that the user should know, said once.
    fn note(&mut self, _message: &str) {}

    /// Something that may be harming the result.
    fn warn(&mut self, _message: &str) {}

    /// `done` bytes out of `total`. The last call has `done == total`.
    fn transfer(&mut self, _what: &str, _done: u64, _total: u64) {}

    /// Whether to give the job up.
    fn should_stop(&mut self) -> bool {
        false
    }
}

impl Progress for () {}
