//! Recomputation (selective activation checkpointing): trades memory for time, without the layers knowing.
//!
//! A block's forward pass is [traced](Trace) once: the values that it allocates, the ops that write them, and those of
//! them that its backward pass reads. The [`RecomputeOrder`] orders those values by the time that it takes to recompute
//! each, per byte. A block that drops some runs `forward` twice, and a `Pass` skips whatever each run does not need.
//!
//! Quantized weights are values like any other, except that one which is kept serves the whole step. So is the copy of
//! a master weight that lies on the host. A value that is kept may be offloaded there too, between its block's two passes,
//! or borrow the memory of gradients.

mod choices;
mod order;
mod pass;
mod trace;

pub(crate) use choices::Activation;
pub use choices::{Borrowed, Candidate, Choices, Fate, Offload};
pub use order::RecomputeOrder;
pub(crate) use pass::{Pass, Run, Store};
pub use trace::{BANDWIDTH, Origin, Trace, Value};
pub(crate) use trace::{Form, Tracer};
