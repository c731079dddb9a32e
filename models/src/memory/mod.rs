//! Recomputation (selective activation checkpointing): trades memory for time, without the layers knowing.
//!
//! A block's forward pass is [traced](Trace) once: the values that it allocates, the ops that write them, and those of
//! them that its backward pass reads. The [`RecomputeOrder`] orders those values by the time that it takes to recompute
//! each, per byte. A block that drops some runs `forward` twice, and a [`Pass`] skips whatever each run does not need.
//!
//! Quantized weights are values like any other, except that one which is kept serves the whole step.

mod order;
mod pass;
mod trace;

use fp8_host::Tensor;
pub(crate) use order::{Choices, RecomputeOrder};
pub(crate) use pass::{Pass, Run, Store};
pub(crate) use trace::{Origin, Trace, Tracer};

use crate::error::Result;
use crate::layers::block::{Block, Saved};
use crate::layers::core_attention::Sequences;
use crate::step::Step;

/// What a block leaves for its backward pass.
pub(crate) enum Kept<'a> {
    Everything(Box<Saved<'a>>),
    /// Its input, and the values that the plan keeps.
    Some(Box<(Tensor, Store)>),
}

/// Runs the forward pass of the block with this `index`.
pub(crate) fn forward<'a>(
    step: &mut Step,
    index: usize,
    block: &'a Block,
    x: Tensor,
    sequences: Sequences<'a>,
) -> Result<(Tensor, Kept<'a>)> {
    let ((y, saved), store) = step.in_pass(index, None, |step| block.forward(step, &x, sequences))?;
    Ok((y, store.map_or(Kept::Everything(saved.into()), |store| Kept::Some((x, store).into()))))
}

/// All that the block's backward pass reads, recomputed where it was not kept.
pub(crate) fn recall<'a>(
    step: &mut Step,
    index: usize,
    block: &'a Block,
    kept: Kept<'a>,
    sequences: Sequences<'a>,
) -> Result<Saved<'a>> {
    match kept {
        Kept::Everything(saved) => Ok(*saved),
        Kept::Some(some) => {
            let (x, store) = *some;
            let ((_, saved), _) = step.in_pass(index, Some(store), |step| block.forward(step, &x, sequences))?;
            Ok(saved)
        }
    }
}
