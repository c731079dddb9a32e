//! Errors, with the exit status that each earns.

use fp8_host::ErrorKind;

pub type Result<T> = std::result::Result<T, Failure>;

pub struct Failure {
    pub status: u8,
    pub message: String,
    /// The run failed because its gradients were not finite.
    pub diverged: bool,
}

impl Failure {
    /// The status of a run that a signal has stopped, and that can resume.
    pub const STOPPED: u8 = 3;

    /// The input was sound, and the run failed.
    pub fn run(message: impl Into<String>) -> Self {
        Self { status: 1, message: message.into(), diverged: false }
    }

    /// A file, a flag or the choice of a device is at fault.
    pub fn input(message: impl Into<String>) -> Self {
        Self { status: 2, ..Self::run(message) }
    }

    pub fn stopped() -> Self {
        Self { status: Self::STOPPED, ..Self::run("a signal stopped the run") }
    }
}

impl From<fp8_host::Error> for Failure {
    fn from(error: fp8_host::Error) -> Self {
        match error.kind() {
            ErrorKind::Unavailable | ErrorKind::BadPlugin | ErrorKind::Unsupported => Self::input(error.to_string()),
            _ => Self::run(error.to_string()),
        }
    }
}

impl From<fp8_models::Error> for Failure {
    fn from(error: fp8_models::Error) -> Self {
        match error {
            fp8_models::Error::Input(message) => Self::input(message),
            fp8_models::Error::Device(error) => error.into(),
            fp8_models::Error::Diverged(message) => Self { diverged: true, ..Self::run(message) },
            other => Self::run(other.to_string()),
        }
    }
}
