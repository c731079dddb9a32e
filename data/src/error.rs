//! What can go wrong, sorted by who can put it right.

use std::fmt::Display;
use std::path::Path;

/// A failure, worded for the person who started the run.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file or a setting is at fault, and the message says how to mend it.
    #[error("{0}")]
    Input(String),
    /// The input was sound, and the work failed all the same.
    #[error("{0}")]
    Run(String),
}

/// The result of everything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// A fault in a file.
    pub fn in_file(path: &Path, problem: impl Display) -> Self {
        Self::Input(format!("{}: {problem}", path.display()))
    }

    /// A fault in one line of a file.
    pub fn at_line(path: &Path, line: u64, problem: impl Display) -> Self {
        Self::Input(format!("{}:{line}: {problem}", path.display()))
    }

    /// A file that cannot be read.
    pub fn reading(path: &Path, cause: std::io::Error) -> Self {
        match cause.kind() {
            std::io::ErrorKind::NotFound => Self::in_file(path, "no such file; check the path"),
            _ => Self::in_file(path, format_args!("cannot be read: {cause}")),
        }
    }

    /// A file that cannot be written.
    pub fn writing(path: &Path, cause: impl Display) -> Self {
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
