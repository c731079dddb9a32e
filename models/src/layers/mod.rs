//! The layers, each with its forward and backward pass side by side.
//!
//! `forward` returns its result and what `backward` will need. `backward` consumes that, so memory is freed as the pass
//! moves on, and adds to the gradients of its weights. A layer that begins with a GEMM says in which
//! [`QuantizationSpec`](crate::operand::QuantizationSpec) it wants its input, and one that ends with a GEMM does the same for the
//! gradient of its output.
//!
//! So that [`memory`](crate::memory) can run it again, `forward` allocates and runs only through its `Step`, always in the
//! same order, and no op reads elements that a later one changes in place.

pub(crate) mod attention;
pub(crate) mod bias;
pub(crate) mod block;
pub(crate) mod core_attention;
pub(crate) mod embedding;
pub(crate) mod experts;
pub(crate) mod feed_forward;
pub(crate) mod head;
pub(crate) mod latent_attention;
pub(crate) mod linear;
pub(crate) mod norm;
pub(crate) mod qk_norm;
pub(crate) mod router;
pub(crate) mod spec;
