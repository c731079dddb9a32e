//! Measures the operands of linear layers on the device, as a step produces them.

use std::iter::zip;

use fp8_core::Quantization;
use fp8_core::abi::{Inspect, Reduction};
use fp8_host::{Ranks, Result, Stream, Tensor};
use serde::{Deserialize, Serialize};

use super::{Operand, OperandId, QuantizationSpec};
use crate::mesh::largest;
use crate::params::{Layout, ParamStore, Parameter};

/// The limits past which an operand is harmed.
const MAX_FLUSHED: f32 = 0.5;
const MAX_SATURATED: f32 = 0.05;
const MIN_SNR_DB: f32 = 10.0;

/// The f32 for one quantized copy: its amax, the five sums of [`Inspect`], and padding.
const COPY: usize = 8;
/// Those for one operand: by rows, and transposed.
const SLOT: usize = 2 * COPY;

/// The measuring of one step.
pub struct Probe {
    /// Zero before the step, and part of its one read.
    slots: Tensor,
    /// Likewise: the largest attention logit of each head.
    pub(crate) max_logits: Tensor,
    /// The weights of the model's linear layers, in their order.
    linears: Vec<Parameter>,
}

/// One operand over one step. Of its two quantized copies, each figure is that of the worse.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Reading {
    /// The linear layer's name. Modules that share a GEMM are joined, as in `mlp.gate_proj+up_proj`.
    pub layer: String,
    /// `input`, `weight`, or the `gradient` of the output.
    pub operand: String,
    /// The largest magnitude, or `None` if a value was not finite.
    pub amax: Option<f32>,
    /// What quantizing did, if the operand is finite, not all zero, and quantized.
    #[serde(flatten)]
    pub loss: Option<Loss>,
}

/// What an operand lost by being quantized.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Loss {
    /// The share of its non-zero values that were beyond the format's largest.
    pub saturated: f32,
    /// The share of them that became zero.
    pub flushed: f32,
    /// The energy of the values over that of their errors, in decibels.
    pub snr_db: f32,
}

impl Probe {
    /// The f32 that a model of so many linear layers needs.
    pub fn len(linears: usize) -> usize {
        3 * linears * SLOT
    }

    pub fn new(slots: Tensor, max_logits: Tensor, layout: &Layout) -> Self {
        Self { slots, max_logits, linears: layout.linears().collect() }
    }

    /// That of an operand, which is the same on all ranks. Slots are in the order of a step: forward, and then backward.
    /// Adapters have none.
    fn slot(&self, identity: OperandId) -> Option<usize> {
        let place = self.linears.binary_search(&identity.parts().0).ok()?;
        Some(match identity {
            OperandId::Input(_) => 2 * place,
            OperandId::Weight(_) => 2 * place + 1,
            OperandId::Gradient(_) => 3 * self.linears.len() - 1 - place,
        })
    }

    /// Queues the comparison of `values` with their `copies`, which are in `spec`.
    pub fn measure(&self, stream: &Stream, values: &Tensor, copies: &Operand, spec: QuantizationSpec) -> Result<()> {
        let Some(slot) = spec.identity.and_then(|identity| self.slot(identity)) else { return Ok(()) };
        let inspect = |quantized: Option<&Tensor>, transposed: bool| {
            let start = slot * SLOT + usize::from(transposed) * COPY;
            let (amax, sums) = (self.slots.slice(0, start..start + 1)?, self.slots.slice(0, start + 1..start + 6)?);
            let op = Inspect::new(values, &amax, &sums).image(quantized).transposed(transposed);
            stream.run(op.groups(copies.groups.as_ref()))
        };
        inspect(copies.rows.as_ref(), false)?;
        // Square scale blocks give both quantized copies the same values.
        let differs = |how: &Quantization| {
            spec.rows.is_none_or(|rows| rows != *how || how.scaling.unit != how.scaling.unit.transposed())
        };
        spec.transposed.filter(differs).map_or(Ok(()), |_| inspect(copies.transposed.as_ref(), true))
    }

    /// What the downloaded `slots` of all ranks say, in the order of the step: forward, and then backward.
    pub fn readings(self, store: &ParamStore, ranks: &Ranks, slots: &[f32]) -> Result<Vec<Reading>> {
        let (amaxes, mut slots) = (largest(ranks, slots)?, slots.to_vec());
        ranks.reduce(&mut slots, Reduction::SUM)?;
        zip(&mut slots, amaxes).step_by(COPY).for_each(|(slot, amax)| *slot = amax);
        let reading = |(owner, slot): (OperandId, &[f32])| {
            let ((weight, operand), amax) = (owner.parts(), Some(slot[0]).filter(|amax| amax.is_finite()));
            let loss = amax.and_then(|_| slot.chunks(COPY).filter_map(Loss::of).reduce(Loss::worst));
            Reading { layer: store.layout[weight].layer_name(), operand: operand.to_owned(), amax, loss }
        };
        let forward = self.linears.iter().flat_map(|&weight| [OperandId::Input(weight), OperandId::Weight(weight)]);
        let owners = forward.chain(self.linears.iter().rev().copied().map(OperandId::Gradient));
        Ok(zip(owners, slots.chunks(SLOT)).filter(|(owner, _)| owner.is_made_in_a_step(store)).map(reading).collect())
    }
}

impl Loss {
    /// Where the errors have no energy that an f32 can hold, as when every value is exact.
    const BEST_DB: f32 = 100.0;

    fn of(quantized: &[f32]) -> Option<Self> {
        let &[_, nonzero, saturated, flushed, signal, noise, ..] = quantized else { return None };
        let snr_db = (10.0 * (signal / noise).log10()).min(Self::BEST_DB);
        (nonzero > 0.0).then(|| Self { saturated: saturated / nonzero, flushed: flushed / nonzero, snr_db })
    }

    /// What is wrong, if it is past a limit.
    pub fn problem(&self) -> Option<String> {
        if self.flushed > MAX_FLUSHED {
            Some(format!("{:.1}% of its values are flushed to zero", 100.0 * self.flushed))
        } else if self.saturated > MAX_SATURATED {
            Some(format!("{:.1}% of its values are saturated", 100.0 * self.saturated))
        } else {
            (self.snr_db < MIN_SNR_DB).then(|| format!("its signal is only {:.1} dB above its noise", self.snr_db))
        }
    }

    /// The worse of each figure.
    #[must_use]
    pub fn worst(self, other: Self) -> Self {
        Self {
            saturated: self.saturated.max(other.saturated),
            flushed: self.flushed.max(other.flushed),
            snr_db: self.snr_db.min(other.snr_db),
        }
    }
}
