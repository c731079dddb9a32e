//! Spreads a model over ranks, without the layers knowing.
//!
//! FSDP makes the matrices of one block whole just before it runs. Experts stay where they are, and a token dispatcher
//! takes tokens to them. Tensor parallelism gathers the tokens of a linear layer and scatters its sums, and context
//! parallelism trades tokens for heads around attention. On a rank that is alone, each of these does nothing.

mod all_to_all;
mod collector;
mod context_parallel;
mod fsdp;
mod gradients;
mod message;
mod owners;
pub(crate) mod tensor_parallel;
mod token_dispatcher;

pub use all_to_all::ExpertParallel;
pub(crate) use all_to_all::{Assignments, Routing, SharedPlan};
pub use collector::Collector;
pub(crate) use context_parallel::{ContextParallel, HeadKind, sum_counts};
pub(crate) use fsdp::Fsdp;
pub use gradients::reduce_gradients;
pub use owners::{Round, rounds};
pub(crate) use token_dispatcher::TokenDispatcher;
