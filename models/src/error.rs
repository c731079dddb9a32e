//! What can go wrong, sorted by who can put it right.

use std::fmt::Display;
use std::path::Path;

/// A failure, worded for the person who started the run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file or a setting is at fault, and the message says how to mend it.
    #[error("{0}")]
    Input(String),
    /// The input was sound, and the run failed all the same.
    #[error("{0}")]
    Run(String),
    /// Step after step had a gradient that was not finite.
    #[error("{0}")]
    Diverged(String),
    /// The device failed, or refused an op.
    #[error(transparent)]
    Device(#[from] fp8_host::Error),
}

/// The result of everything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn in_file(path: &Path, problem: impl Display) -> Self {
        Self::Input(format!("{}: {problem}", path.display()))
    }

    pub(crate) fn at_line(path: &Path, line: u64, problem: impl Display) -> Self {
        Self::Input(format!("{}:{line}: {problem}", path.display()))
    }

    pub(crate) fn reading(path: &Path, cause: std::io::Error) -> Self {
        match cause.kind() {
            std::io::ErrorKind::NotFound => Self::in_file(path, "no such file; check the path"),
            _ => Self::in_file(path, format_args!("cannot be read: {cause}")),
        }
    }

    pub(crate) fn writing(path: &Path, cause: impl Display) -> Self {
        Self::Run(format!("{}: cannot be written: {cause}", path.display()))
    }
}

/// Returns an [`Error::Input`] with the formatted message.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::Error::Input(format!($($message)*)))
    };
}
pub(crate) use refuse;
