//! The two f32 vectors through which a step talks to the host, so that it uploads once and downloads once.

use std::ops::Range;

use fp8_core::DType;
use fp8_host::{Device, Tensor};

use super::optim::Optimizer;
use crate::error::Result;

/// Some consecutive elements of such a vector.
pub(super) struct Slot {
    pub on_device: Tensor,
    range: Range<usize>,
}

impl Slot {
    /// Its part of the host's copy of the vector.
    pub fn of<'v>(&self, values: &'v [f32]) -> &'v [f32] {
        &values[self.range.clone()]
    }

    /// Writes that part.
    pub fn fill(&self, values: &mut [f32], own: impl IntoIterator<Item = f32>) {
        values[self.range.clone()].iter_mut().zip(own).for_each(|(place, value)| *place = value);
    }
}

/// A vector with slots of these lengths. An empty one is absent.
fn allocate<const N: usize>(device: &Device, lengths: [usize; N]) -> Result<(Tensor, [Option<Slot>; N])> {
    let vector = device.tensor(DType::F32, &[lengths.iter().sum()])?;
    let (mut slots, mut start) = ([const { None }; N], 0);
    for (slot, length) in slots.iter_mut().zip(lengths).filter(|(_, length)| *length > 0) {
        let range = start..start + length;
        start = range.end;
        *slot = Some(Slot { on_device: vector.slice(0, range.clone())?, range });
    }
    Ok((vector, slots))
}

/// What varies from step to step, besides the tokens.
pub(super) struct StepInputs {
    pub vector: Tensor,
    /// See [`Optimizer::scalars`].
    pub optimizer: Slot,
    /// The weight of a token's loss.
    pub token_weight: Slot,
    /// Under delayed scaling, the amax that each history gives.
    pub fixed_amaxes: Option<Slot>,
}

impl StepInputs {
    pub fn new(device: &Device, amaxes: usize) -> Result<Self> {
        let (vector, [Some(optimizer), Some(token_weight), fixed_amaxes]) =
            allocate(device, [Optimizer::SCALARS, 1, amaxes])?
        else {
            unreachable!("those lengths are above 0")
        };
        Ok(Self { vector, optimizer, token_weight, fixed_amaxes })
    }
}

/// What a step reports.
pub(super) struct StepResults {
    pub vector: Tensor,
    pub token_losses: Slot,
    /// Of the gradients.
    pub sum_squares: Slot,
    /// The bits of i32, `[micro-batches, routers, experts]`.
    pub expert_loads: Option<Slot>,
    /// Under delayed scaling, the amax that each operand had.
    pub seen_amaxes: Option<Slot>,
    /// What a [`Probe`](fp8_nn::quant::Probe) measures.
    pub probe: Slot,
    /// The largest attention logit of each head, which it measures too.
    pub max_logits: Slot,
    /// Under QK-clip, a bound on those.
    pub logit_bounds: Option<Slot>,
}

/// The lengths of those slots.
pub(super) struct ResultSizes {
    pub tokens: usize,
    pub expert_loads: usize,
    pub amaxes: usize,
    pub probe: usize,
    pub max_logits: usize,
    pub logit_bounds: usize,
}

impl StepResults {
    pub fn new(device: &Device, sizes: ResultSizes) -> Result<Self> {
        let lengths =
            [sizes.tokens, 1, sizes.expert_loads, sizes.amaxes, sizes.probe, sizes.max_logits, sizes.logit_bounds];
        let (
            vector,
            [
                Some(token_losses),
                Some(sum_squares),
                expert_loads,
                seen_amaxes,
                Some(probe),
                Some(max_logits),
                logit_bounds,
            ],
        ) = allocate(device, lengths)?
        else {
            unreachable!("a step has tokens, linear layers and attention")
        };
        Ok(Self { vector, token_losses, sum_squares, expert_loads, seen_amaxes, probe, max_logits, logit_bounds })
    }
}
