//! The cases that check and time every op of an fp8 backend.
