//! The layers, each with its forward and backward pass side by side.
//!
//! `forward` returns its result and what `backward` will need. `backward` consumes that, so memory is freed as the pass
//! moves on, and adds to the gradients of its weights. A layer that begins with a GEMM says in which
//! [`QuantizationSpec`](crate::quant::QuantizationSpec) it wants its input, and one that ends with a GEMM does the same
//! for the gradient of its output.
//!
//! So that it can be [recomputed](crate::recompute), `forward` allocates and runs only through its executor, always in
//! the same order, and no op reads elements that a later one changes in place.

mod adapter;
mod attention;
mod bias;
mod block;
mod core_attention;
mod decoder;
mod embedding;
mod expert_biases;
mod experts;
mod feed_forward;
mod head;
mod latent_attention;
mod linear;
mod norm;
mod prediction;
mod qk_norm;
pub mod rope;
mod router;
mod sinks;
pub mod spec;

pub use decoder::{Activations, Decoder, EMBEDDING_WEIGHT, HEAD_WEIGHT};
pub use head::{Targets, TargetsFirst};
pub use prediction::Lookahead;
