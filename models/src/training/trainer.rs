//! One step of training. It uploads at its start, reads once at its end, and waits for nothing between.

use std::time::Instant;

use fp8_core::DType;
use fp8_core::abi::Fill;
use fp8_host::{Stream, Tensor};

use super::optimizer::Optimizer;
use super::plan::{self, Plan};
use super::settings::{Settings, State};
use crate::data::{Batch, Corpus};
use crate::delayed::{Amaxes, Histories};
use crate::error::Result;
use crate::layers::attention::Sequences;
use crate::layers::head::Targets;
use crate::model::Model;
use crate::progress::Progress;
use crate::source::Source;

/// A model with everything that training it needs, on a device.
pub struct Trainer<'a> {
    pub(super) model: Model<'a>,
    pub(super) settings: Settings,
    pub(super) plan: Plan,
    pub(super) validation: Option<&'a Corpus>,
    pub(super) optimizer: Optimizer,
    pub(super) histories: Histories,
    rope: Tensor,
    /// i32: the step's inputs, then its targets.
    ids: Tensor,
    /// f32: the optimizer's scalars, the weight of a token's loss, and the fixed amaxes.
    scalars: Tensor,
    /// f32: each token's loss, the gradients' sum of squares, and the seen amaxes.
    results: Tensor,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Outcome {
    pub loss: f64,
    /// Before clipping.
    pub grad_norm: f64,
    pub seconds: f64,
}

impl Outcome {
    /// A step whose gradient is not finite changes nothing.
    pub fn was_skipped(&self) -> bool {
        !self.grad_norm.is_finite()
    }
}

impl<'a> Trainer<'a> {
    /// Rehearses a step and a validation without running them, which compiles every op and finds how much memory they
    /// take. Then it reserves that memory and loads the weights, or refuses a run that cannot fit.
    pub fn new(
        stream: &Stream,
        source: &'a Source,
        settings: Settings,
        validation: Option<&'a Corpus>,
        progress: &mut dyn Progress,
    ) -> Result<Self> {
        settings.check()?;
        let plan = plan::choose(stream, source, settings, validation, progress)?;
        stream.device().reserve(plan.peak_bytes)?;
        let trainer = Self::empty(stream, source, settings, validation, plan)?;
        trainer.model.fill(settings.seed, progress)?;
        Ok(trainer)
    }

    /// A trainer whose weights are not yet written.
    pub(super) fn empty(
        stream: &Stream,
        source: &'a Source,
        settings: Settings,
        validation: Option<&'a Corpus>,
        plan: Plan,
    ) -> Result<Self> {
        let device = stream.device();
        let mut model = Model::empty(stream, source, settings.recipe, plan.state.dtype())?;
        model.context = model.context.max(settings.seq_len);
        let linears = model.llama.blocks.iter().flat_map(|block| block.linears());
        let histories = Histories::new(linears.filter(|_| settings.recipe.is_delayed()).map(|linear| linear.weight));
        Ok(Self {
            optimizer: Optimizer::new(&model)?,
            rope: model.rope_table(settings.seq_len)?,
            ids: device.tensor(DType::I32, &[2 * settings.tokens()])?,
            scalars: device.tensor(DType::F32, &[Optimizer::SCALARS + 1 + histories.len()])?,
            results: device.tensor(DType::F32, &[settings.tokens() + 1 + histories.len()])?,
            model,
            settings,
            plan,
            validation,
            histories,
        })
    }

    /// The state that was asked for, or else chosen.
    pub fn state(&self) -> State {
        self.plan.state
    }

    /// The most device memory that the run will hold in tensors, in bytes.
    pub fn predicted_peak(&self) -> u64 {
        self.plan.peak_bytes
    }

    /// Frees all but the weights.
    pub fn into_model(self) -> Model<'a> {
        self.model
    }

    pub(super) fn step(&mut self, batch: &Batch, rate: f64) -> Result<Outcome> {
        let start = Instant::now();
        let (stream, tokens) = (&self.model.stream, self.settings.tokens());
        // The loss is the mean over the step's targets, however they fall among its micro-batches.
        let token_weight = 1.0 / batch.counted().max(1) as f64;
        let scalars = self.optimizer.scalars(&self.settings, rate).into_iter();
        let scalars: Vec<_> = scalars.chain([token_weight as f32]).chain(self.histories.fixed()).collect();
        stream.upload(&self.ids, &batch.joined())?;
        stream.upload(&self.scalars, &scalars)?;

        stream.run(Fill::new(&self.results))?;
        stream.run(Fill::new(&self.optimizer.gradients))?;
        self.sum_gradients()?;
        let (scalars, sum_squares) =
            (self.scalars.slice(0, 0..Optimizer::SCALARS)?, self.results.slice(0, tokens..tokens + 1)?);
        self.optimizer.update(&self.model, &self.settings, &scalars, &sum_squares)?;

        let results = stream.download::<f32>(&self.results)?;
        let outcome = Outcome {
            loss: results[..tokens].iter().copied().map(f64::from).sum::<f64>() * token_weight,
            grad_norm: f64::from(results[tokens]).sqrt(),
            seconds: start.elapsed().as_secs_f64(),
        };
        if !outcome.was_skipped() {
            self.optimizer.updates += 1;
            self.histories.record(&results[tokens + 1..]);
        }
        Ok(outcome)
    }

    fn sum_gradients(&self) -> Result<()> {
        let Settings { seq_len, batch, .. } = self.settings;
        let (tokens, slots) = (self.settings.tokens(), self.histories.len());
        let last = |tensor: &Tensor| tensor.slice(0, tensor.elements() - slots..tensor.elements());
        let amaxes = match slots {
            0 => None,
            _ => Some(Amaxes { histories: &self.histories, fixed: last(&self.scalars)?, seen: last(&self.results)? }),
        };
        let mut step = self.model.step().training(&self.optimizer.gradients, amaxes);
        let token_weight = self.scalars.slice(0, Optimizer::SCALARS..Optimizer::SCALARS + 1)?;
        let sequences = Sequences { count: batch, rope: &self.rope, past: None };
        for start in (0..tokens).step_by(batch * seq_len) {
            let from = |tensor: &Tensor, start| tensor.slice(0, start..start + batch * seq_len);
            let targets = Targets { ids: &from(&self.ids, tokens + start)?, losses: &from(&self.results, start)? };
            self.model.llama.train(&mut step, &from(&self.ids, start)?, sequences, targets, &token_weight)?;
        }
        Ok(())
    }

    /// The share of the device's dense peak that a speed amounts to: of its FP8 peak if products run in FP8.
    pub(super) fn peak_share(&self, tokens_per_s: f64) -> Option<f64> {
        let info = self.model.stream.device().info();
        let in_fp8 = self.settings.recipe.is_fp8() && info.native_fp8.is_set() && self.plan.detours.emulated == 0;
        let peak = if in_fp8 { info.peak_fp8 } else { info.peak_bf16 };
        (peak > 0.0).then(|| tokens_per_s * self.model.source.config.flops_per_token(self.settings.seq_len) / peak)
    }
}
