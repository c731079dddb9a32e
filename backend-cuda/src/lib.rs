//! The NVIDIA backend of fp8.
