//! Recomputation (selective activation checkpointing): trades memory for time, without the layers knowing.
//!
//! A block's forward pass is [traced](Trace) once: the values that it allocates, the ops that write them, and those of
//! them that its backward pass reads. The [`RecomputeOrder`] orders those values by the time that it takes to recompute
//! each, per byte. A block that drops some runs `forward` twice, and a `Pass` skips whatever each run does not need.
//!
//! Quantized weights are values like any other, except that one which is kept serves the whole step.

mod order;
mod pass;
mod trace;

pub use order::{Candidate, Choices, RecomputeOrder};
pub(crate) use pass::{Pass, Run, Store};
pub(crate) use trace::Tracer;
pub use trace::{BANDWIDTH, Origin, Trace, Value};
