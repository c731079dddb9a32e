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
        fp8_data::Error::in_file(path, problem).into()
    }

    pub(crate) fn at_line(path: &Path, line: u64, problem: impl Display) -> Self {
        fp8_data::Error::at_line(path, line, problem).into()
    }

    pub(crate) fn reading(path: &Path, cause: std::io::Error) -> Self {
        fp8_data::Error::reading(path, cause).into()
    }

    pub(crate) fn writing(path: &Path, cause: impl Display) -> Self {
        fp8_data::Error::writing(path, cause).into()
    }
}

impl From<fp8_data::Error> for Error {
    fn from(error: fp8_data::Error) -> Self {
        match error {
            fp8_data::Error::Input(message) => Self::Input(message),
            fp8_data::Error::Run(message) => Self::Run(message),
        }
    }
}

/// Returns an [`Error::Input`] with the formatted message.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::Error::Input(format!($($message)*)))
    };
}
pub(crate) use refuse;
