//! A failure as the ABI carries it: a status and a message.

use std::fmt;

use fp8_core::abi::{DecodeError, Status};

/// What a backend's functions return.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed. The message is shown to users, so it names the cause and, if there is one, the remedy.
#[derive(Clone, Debug)]
pub struct Error {
    status: Status,
    message: String,
}

impl Error {
    /// An error of any status.
    pub fn new(status: Status, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    /// The request is fine, and this backend does not serve it.
    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new(Status::UNSUPPORTED, message)
    }

    /// A driver, library or device is missing.
    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(Status::UNAVAILABLE, message)
    }

    /// Something went wrong that has no status of its own.
    pub fn failed(message: impl Into<String>) -> Self {
        Self::new(Status::FAILED, message)
    }

    /// The status that the host sees.
    pub fn status(&self) -> Status {
        self.status
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<DecodeError> for Error {
    fn from(error: DecodeError) -> Self {
        let status = if error == DecodeError::Unknown { Status::UNSUPPORTED } else { Status::INVALID };
        Self::new(status, error.to_string())
    }
}
