//! Finds and loads fp8 backends, and drives them through a safe API.
