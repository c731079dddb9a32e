//! Turns a Rust trait into an fp8 backend, built in or loadable.
