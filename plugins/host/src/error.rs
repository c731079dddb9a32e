//! What can go wrong between a host and a backend.

use std::fmt::{self, Write};

use fp8_core::abi::{Op, Status, View};

/// What this crate's functions return.
pub type Result<T> = std::result::Result<T, Error>;

/// The kind of an [`Error`], for callers that can do something about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request is fine, and the device does not serve it.
    Unsupported,
    /// The request breaks a contract.
    Invalid,
    /// The device has no room.
    OutOfMemory,
    /// A driver, library, device or backend is missing.
    Unavailable,
    /// A file cannot serve as a plugin.
    BadPlugin,
    /// The backend failed.
    Failed,
}

/// A failure, with a message for users.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// What kind of failure it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    #[doc(hidden)]
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn from_status(status: Status, message: String) -> Self {
        let kind = match status {
            Status::UNSUPPORTED => ErrorKind::Unsupported,
            Status::INVALID => ErrorKind::Invalid,
            Status::OUT_OF_MEMORY => ErrorKind::OutOfMemory,
            Status::UNAVAILABLE => ErrorKind::Unavailable,
            _ => ErrorKind::Failed,
        };
        Self { kind, message }
    }

    /// Says where it happened.
    pub(crate) fn context(self, place: impl fmt::Display) -> Self {
        Self::new(self.kind, format!("{place}: {}", self.message))
    }
}

/// For code that answers in C, or a backend that is built on another.
impl From<Error> for fp8_sdk::Error {
    fn from(error: Error) -> Self {
        let status = match error.kind {
            ErrorKind::Unsupported => Status::UNSUPPORTED,
            ErrorKind::Invalid => Status::INVALID,
            ErrorKind::OutOfMemory => Status::OUT_OF_MEMORY,
            ErrorKind::Unavailable => Status::UNAVAILABLE,
            ErrorKind::BadPlugin | ErrorKind::Failed => Status::FAILED,
        };
        Self::new(status, error.message)
    }
}

/// An op with its views, as in `add(a: f32[3], b: f32[3], out: f32[3])`.
pub(crate) fn describe(op: &Op<View>) -> String {
    let (mut text, mut separator) = (op.name().to_owned(), "(");
    op.map(|name, _, view| write!(text, "{}{name}: {view}", std::mem::replace(&mut separator, ", ")));
    text + ")"
}
