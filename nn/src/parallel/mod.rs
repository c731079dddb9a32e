//! Spreads a model over ranks, without the layers knowing.
//!
//! FSDP makes the matrices of one block whole just before it runs. Experts stay where they are, and a token dispatcher
//! takes tokens to them.

mod all_to_all;
mod collector;
mod fsdp;
mod token_dispatcher;

pub(crate) use all_to_all::AllToAllPlan;
pub use all_to_all::{ExpertCapacity, Overflow};
pub use collector::Collector;
use fp8_core::abi::{Reduction, SumSquares};
use fp8_host::{Result, Stream, Tensor};
pub(crate) use fsdp::Fsdp;
pub(crate) use token_dispatcher::{Routing, TokenDispatcher};

use crate::params::Placement;

/// All-reduces the flat `gradients` over their replicas, and adds the squares of all ranks' to `sum_squares`.
pub fn reduce_gradients(
    stream: &Stream,
    placement: &Placement,
    gradients: &Tensor,
    sum_squares: &Tensor,
) -> Result<()> {
    for (sharding, elements) in &placement.sections {
        let (gradients, replicas) = (gradients.slice(0, elements.clone())?, placement.mesh.replicas(*sharding));
        replicas.all_reduce(&gradients, Reduction::SUM)?;
        if replicas.is_first() {
            stream.run(SumSquares::new(&gradients, sum_squares))?;
        }
    }
    placement.mesh.world.all_reduce(sum_squares, Reduction::SUM)
}
