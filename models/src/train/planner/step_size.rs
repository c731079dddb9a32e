//! The default step on a GPU: enough tokens for the optimizer's time to be small, in the fastest micro-batches that fit.

use fp8_host::Stream;
use fp8_nn::recompute::BANDWIDTH;

use super::{Planner, stand_in};
use crate::data::Corpus;
use crate::error::Result;
use crate::source::Source;
use crate::train::config::{Settings, State};
use crate::train::optim::OptimizerKind;

/// On each rank. AdamW then takes about 3% of a dense model's step.
const STEP_TOKENS: usize = 1 << 15;
/// Muon takes as small a part with so many tokens, on all ranks together, for each unit of the model's width.
const MUON_TOKENS_PER_WIDTH: usize = 64;
/// On all ranks together: the batch with which Llama 2 was trained.
const GLOBAL_TOKENS: usize = 1 << 22;
/// A step grows only while an epoch keeps so many, since a model learns less from fewer updates.
const FINE_TUNING_STEPS: usize = 100;
const PRETRAINING_STEPS: usize = 2000;

impl Settings {
    /// The same with a `batch` and a `grad_accum` that keep a GPU busy. It changes nothing on a CPU.
    ///
    /// The tokens of a step depend only on the sequence length, the optimizer, the number of ranks and the size of the `data`. The
    /// card's memory decides only how they are cut into micro-batches.
    pub fn sized_for(self, stream: &Stream, source: &Source, data: Option<&Corpus>) -> Result<Self> {
        let (device, ranks) = (stream.device(), stream.ranks());
        let steps = if source.is_pretrained() { FINE_TUNING_STEPS } else { PRETRAINING_STEPS };
        let in_data = data.map_or(usize::MAX, |data| data.windows() / steps / ranks.count());
        let for_muon = match self.optimizer {
            OptimizerKind::Muon if source.lora().is_none() => {
                MUON_TOKENS_PER_WIDTH * source.config.hidden / ranks.count()
            }
            _ => 0,
        };
        let sequences: usize = 1
            << (STEP_TOKENS.max(for_muon).min(GLOBAL_TOKENS / ranks.count()) / self.seq_len)
                .min(in_data)
                .max(1)
                .ilog2();
        if device.info().host_memory.is_set() || sequences <= self.batch {
            return Ok(self);
        }

        let stream = &stand_in(stream)?;
        let in_batches_of =
            |batch| Self { batch, grad_accum: sequences / batch, global_batch: None, ..self }.on_ranks(ranks.count());
        let planner =
            |batch| in_batches_of(batch).map(|settings| Planner { stream, source, settings, validation: None });
        let state = match self.state {
            Some(state) => state,
            None if planner(1)?.fit(State::Fp32)?.is_ok() => State::Fp32,
            None => State::Bf16,
        };
        let fastest = |may_offload| -> Result<Option<usize>> {
            let (mut best, mut least) = (None, f64::INFINITY);
            for batch in (0..=sequences.ilog2()).rev().map(|doublings| 1 << doublings) {
                match planner(batch)?.varying_seconds(state, may_offload)? {
                    Some(seconds) if seconds >= least => break,
                    Some(seconds) => (best, least) = (Some(batch), seconds),
                    None => {}
                }
            }
            Ok(best)
        };
        let batch = match fastest(false)? {
            None => fastest(true)?,
            on_device => on_device,
        };
        in_batches_of(batch.unwrap_or(1))
    }
}

impl Planner<'_, '_> {
    /// The part of a step's time that depends on the size of its micro-batches, if they fit: the forward passes with all
    /// that they recompute, and each one's reading and writing of the gradients. With offload it is more of the step.
    fn varying_seconds(self, state: State, may_offload: bool) -> Result<Option<f64>> {
        let Ok(plan) = (if may_offload { self.fit_somehow(state)? } else { self.fit(state)? }) else { return Ok(None) };
        let micro_batches = self.settings.grad_accum;
        let blocks = match (may_offload, plan.choices.is_traced()) {
            (true, _) => self.step_seconds(&plan)?[0],
            (_, true) => plan.choices.seconds(micro_batches),
            _ => self.recompute_order(state)?.without(0).seconds(micro_batches),
        };
        let gradient_bytes = self.source.config.trainable_parameters() * state.dtype().bytes();
        Ok(Some(blocks + (2 * micro_batches as u64 * gradient_bytes) as f64 / BANDWIDTH))
    }
}
