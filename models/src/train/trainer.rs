//! One step of training. It uploads at its start, reads once at its end, and on one device waits for nothing between.

use std::ops::Range;
use std::time::Instant;

use fp8_core::DType;
use fp8_core::abi::Fill;
use fp8_host::{Stream, Tensor};
use fp8_nn::context::{Context, MicroBatch};
use fp8_nn::exec::{BaseTransposes, Training};
use fp8_nn::layers::Targets;
use fp8_nn::mesh::{largest, total};
use fp8_nn::parallel::{ExpertParallel, reduce_gradients};
use fp8_nn::params::Role;
use fp8_nn::pipeline::Pipeline;
use fp8_nn::quant::{Amaxes, Histories, Probe, Reading};
use fp8_nn::recompute::{Fate, Trace, Value};

use super::config::{Settings, State};
use super::metrics::Sampler;
use super::optim::{Optimizer, Update};
use super::planner::{Plan, Planner};
use super::slots::{ResultSizes, StepInputs, StepResults};
use crate::balance::{Loads, Router};
use crate::data::{Batch, Corpus};
use crate::device_memory::gib;
use crate::error::{Result, refuse};
use crate::feed::Feed;
use crate::model::Model;
use crate::progress::Progress;
use crate::ranks::agree;
use crate::setting::{AUX_LOSS, BATCH, QK_CLIP};
use crate::source::Source;

/// A model with everything that training it needs, on a device.
pub struct Trainer<'a> {
    pub(super) model: Model<'a>,
    pub(super) settings: Settings,
    pub(super) plan: Plan,
    pub(super) validation: Option<&'a Corpus>,
    /// Laid out as the trainable weights are.
    pub(super) gradients: Tensor,
    /// Whether the last update has left a copy of the offloaded weights there, which have not changed since.
    pub(super) gradients_hold_weights: bool,
    pub(super) optimizer: Optimizer,
    pub(super) histories: Histories,
    pub(super) sampler: Sampler,
    /// Whether an update has begun and not ended, so that a failure may have left the state half changed.
    pub(super) is_updating: bool,
    base_transposes: BaseTransposes,
    rope: Tensor,
    /// See [`MicroBatch::head_indices`].
    head_indices: Option<Tensor>,
    /// See [`MicroBatch::forced_logits`].
    forced_logits: Option<Tensor>,
    feed: Feed,
    inputs: StepInputs,
    results: StepResults,
}

#[derive(Clone, Debug)]
pub(super) struct Outcome {
    pub loss: f64,
    /// The mean of those of multi-token prediction, if that trains.
    pub mtp_loss: Option<f64>,
    /// Before clipping.
    pub grad_norm: f64,
    /// The least and the greatest, over the mean.
    pub expert_loads: Option<[f64; 2]>,
    pub routers: Vec<Router>,
    /// Present if the step measured its operands.
    pub readings: Option<Vec<Reading>>,
    /// If so, the largest attention logit of each layer.
    pub max_logits: Vec<f32>,
    pub seconds: f64,
}

impl Outcome {
    /// A step whose gradient is not finite changes nothing.
    pub fn was_skipped(&self) -> bool {
        !self.grad_norm.is_finite()
    }
}

impl<'a> Trainer<'a> {
    /// Does a dry run of a step and a validation, which compiles every op and finds how much memory they
    /// take, and what must be recomputed or offloaded to fit. Then it reserves that memory and loads the weights, or
    /// refuses a run that cannot fit.
    ///
    /// The [ranks](Stream::ranks) of the stream share the model and the work, and all make the same calls.
    pub fn new(
        stream: &Stream,
        source: &'a Source,
        settings: Settings,
        validation: Option<&'a Corpus>,
        progress: &mut dyn Progress,
    ) -> Result<Self> {
        let settings = settings.on_ranks(stream.ranks().count())?;
        let (info, weights) = (stream.device().info(), source.checkpoint.as_ref().map(|weights| weights.folder()));
        let weights = (weights, source.adapter.as_ref().map(|adapters| adapters.folder()));
        let formats = format!("flavor: {}\nscales: {:?}", info.flavor, info.scale_layout);
        let validating = validation.map(Corpus::fingerprint);
        agree(
            stream.ranks(),
            &format!(
                "{settings:#?}\nlayers: {}\n{:#?}\nweights: {weights:?}\nvalidation: {validating:?}\n{formats}",
                source.config.layers(),
                source.config
            ),
        )?;
        let planner = Planner { stream, source, settings, validation };
        let forced_logits = planner.forced_logits()?;
        let plan = planner.plan_and_reserve(progress)?;
        if settings.aux_loss > 0.0 && source.config.routers().is_none() {
            progress.note(&format!("the model has no experts, so {AUX_LOSS} has no effect"));
        }
        if plan.choices.values().any(|(.., fate)| fate == Fate::Recomputed) {
            progress.note("to fit in memory, some values are recomputed and not kept; `fp8 plan` shows which");
        }
        if plan.host_bytes > 0 {
            progress.note(&format!("offloading {} to the host's memory; `fp8 plan` shows what", gib(plan.host_bytes)));
        }
        let mut trainer = Self { forced_logits, ..Self::empty(planner, plan)? };
        let layout = &trainer.model.store().layout;
        let unclipped = layout.attention().iter().filter(|layer| !layer.can_be_clipped(layout)).count();
        if settings.qk_clip > 0.0 && unclipped > 0 {
            progress.note(&format!("{QK_CLIP} has no effect on {unclipped} layers that have QK-norm or are frozen"));
        }
        trainer.fill(settings.seed, progress)?;
        Ok(trainer)
    }

    /// Loads or draws the weights of an [empty](Self::empty) one.
    pub(super) fn fill(&mut self, seed: u64, progress: &mut dyn Progress) -> Result<()> {
        self.model.fill(seed, progress)?;
        self.transpose_base()
    }

    /// This comes before the first step, so that all steps allocate alike.
    pub(super) fn transpose_base(&mut self) -> Result<()> {
        self.base_transposes = self.model.inference().params.transpose_base(&self.plan.choices)?;
        Ok(())
    }

    /// A trainer whose weights are not yet written.
    pub(super) fn empty(Planner { stream, source, settings, validation }: Planner<'_, 'a>, plan: Plan) -> Result<Self> {
        let device = stream.device();
        let mesh = settings.mesh(&source.config, stream.ranks())?;
        let mut model =
            Model::empty(stream, source, settings.recipe, plan.state.dtype(), plan.choices.offload.state, mesh)?;
        let is_cached = |value: &Value| value.of_weights && !value.is_passing();
        model.caches_weights = plan.choices.values().all(|(_, value, fate)| fate == Fate::Kept || !is_cached(value));
        model.context = model.context.max(settings.seq_len);
        model.replica.precision.in_bf16.extend(settings.bf16_head.then_some(model.decoder.head_weight()));
        model.replica.precision.free_scales &= !settings.power_of_two_scales;
        let [routers, experts] = source.config.routers().unwrap_or_default();
        model.replica.experts = ExpertParallel::new(stream, model.store().mesh(), experts, settings.expert_capacity)?;
        let own_tokens = settings.batch * settings.seq_len / model.store().mesh().sequence.count();
        let (layout, precision) = (&model.store().layout, &model.replica.precision);
        // An expert's tokens change too much from step to step for a history, so experts use their current amaxes.
        let dense = layout.linears().filter(|&weight| layout[weight].role == Role::Linear);
        let histories = Histories::new(model.store(), dense.filter(|&weight| precision.recipe_of(weight).is_delayed()));
        let latent_heads = source.config.blocks.iter().filter_map(|block| Some(block.latent()?.heads)).max();
        let heads = latent_heads.map(|heads| own_tokens * heads);
        let sizes = ResultSizes {
            tokens: (1 + source.config.predictors.len()) * settings.grad_accum * own_tokens,
            expert_loads: settings.grad_accum * routers * experts,
            amaxes: histories.count(),
            probe: Probe::len(layout.linears().count()),
            max_logits: layout.heads(),
            logit_bounds: if settings.qk_clip > 0.0 { layout.heads() } else { 0 },
        };
        let results = StepResults::new(device, sizes)?;
        Ok(Self {
            sampler: Sampler::after(0, settings.health_every),
            is_updating: false,
            gradients_hold_weights: false,
            base_transposes: BaseTransposes::default(),
            gradients: model.store().zeros(stream, &model.store().placement, false)?,
            optimizer: Optimizer::new(&model.replica, settings.hyperparameters())?,
            rope: model.rope_table(settings.seq_len)?,
            head_indices: heads.map(|length| head_indices(stream, length)).transpose()?,
            forced_logits: None,
            feed: Feed::new(
                device,
                model.store().mesh(),
                [settings.grad_accum, settings.batch, settings.seq_len],
                settings.documents,
                source.config.predictors.len(),
            )?,
            inputs: StepInputs::new(device, histories.count())?,
            results,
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

    /// The bytes of the host's memory that it has pinned, to offload to.
    pub fn predicted_host_peak(&self) -> u64 {
        self.plan.host_bytes
    }

    /// Frees all but the weights.
    pub fn into_model(self) -> Model<'a> {
        self.model
    }

    pub(super) fn step(&mut self, batch: &Batch, lr: f64) -> Result<Outcome> {
        self.step_over(batch, lr, self.settings.grad_accum)
    }

    /// A dry run needs only the first few of the `micro_batches`.
    pub(super) fn step_over(&mut self, batch: &Batch, lr: f64, micro_batches: usize) -> Result<Outcome> {
        let start = Instant::now();
        let (stream, ranks, results) = (self.model.stream(), self.model.ranks(), &self.results);
        // The loss is the mean over the step's targets, however they fall among its micro-batches and ranks.
        let token_weight = 1.0 / total(self.model.data_parallel(), batch.counted() as f64)?.max(1.0);
        self.feed.upload(stream, batch)?;
        self.upload_inputs(lr, token_weight)?;

        let probe = self.sampler.next().then(|| self.probe());
        stream.run(Fill::new(&results.vector))?;
        let summed = self.sum_gradients(micro_batches, probe.as_ref());
        self.gradients_hold_weights = false;
        summed?;
        self.is_updating = true;
        let (scalars, sum_squares) = (&self.inputs.optimizer.on_device, &results.sum_squares.on_device);
        reduce_gradients(stream, &self.model.store().placement, &self.gradients, sum_squares)?;
        let leaves_weights = self.plan.choices.offload.leaves_weights;
        self.optimizer
            .update(&self.model.replica, Update { gradients: &self.gradients, leaves_weights, scalars, sum_squares })?;

        let read = stream.download::<f32>(&results.vector)?;
        let loads = self.expert_loads(&read)?;
        let amaxes = largest(ranks, results.seen_amaxes.as_ref().map_or(&[], |slot| slot.of(&read)))?;
        let (own, further) = results.token_losses.of(&read).split_at(self.settings.grad_accum * self.feed.own_tokens());
        let mean = |losses: &[f32]| {
            total(ranks, losses.iter().copied().map(f64::from).sum())
                .map(|sum| sum * token_weight / (losses.len() / own.len()) as f64)
        };
        let outcome = Outcome {
            loss: mean(own)?,
            mtp_loss: (!further.is_empty()).then(|| mean(further)).transpose()?,
            grad_norm: f64::from(results.sum_squares.of(&read)[0]).sqrt(),
            expert_loads: loads.as_ref().map(Loads::extremes),
            routers: loads.iter().flat_map(|loads| loads.routers(&self.model.source.config)).collect(),
            max_logits: if probe.is_some() { self.max_logits(&read)? } else { Vec::new() },
            readings: probe
                .map(|probe| probe.readings(self.model.store(), ranks, results.probe.of(&read)))
                .transpose()?,
            seconds: start.elapsed().as_secs_f64(),
        };
        if !outcome.was_skipped() {
            self.optimizer.updates += 1;
            self.gradients_hold_weights = leaves_weights;
            self.histories.record(&amaxes);
            if let Some(bounds) = &results.logit_bounds {
                let threshold = self.settings.qk_clip as f32;
                self.model.store().clip_logits(stream, &largest(ranks, bounds.of(&read))?, threshold)?;
            }
            loads.filter(|_| self.settings.balance).map_or(Ok(()), |loads| loads.balance(&self.model.replica))?;
        }
        self.is_updating = false;
        Ok(outcome)
    }

    fn upload_inputs(&self, lr: f64, token_weight: f64) -> Result<()> {
        let (inputs, mut values) = (&self.inputs, vec![0.0; self.inputs.vector.elements()]);
        inputs.optimizer.fill(&mut values, self.optimizer.scalars(lr));
        inputs.token_weight.fill(&mut values, [token_weight as f32]);
        if let Some(amaxes) = &inputs.fixed_amaxes {
            amaxes.fill(&mut values, self.histories.fixed());
        }
        Ok(self.model.stream().upload(&inputs.vector, &values)?)
    }

    /// Those of all ranks, given the results that this one has `read`.
    fn expert_loads(&self, read: &[f32]) -> Result<Option<Loads>> {
        let (Some(slot), Some([routers, experts])) = (&self.results.expert_loads, self.model.source.config.routers())
        else {
            return Ok(None);
        };
        let counts = &slot.of(read)[..self.busy_micro_batches() * routers * experts];
        Loads::new(self.model.ranks(), counts, [routers, experts]).map(Some)
    }

    /// The largest attention logit of each layer on any rank, given the results that this one has `read`.
    fn max_logits(&self, read: &[f32]) -> Result<Vec<f32>> {
        let of_heads = largest(self.model.ranks(), self.results.max_logits.of(read))?;
        let layers = self.model.store().layout.attention().iter();
        Ok(layers
            .map(|layer| of_heads[layer.heads.clone()].iter().copied().fold(0.0, f32::max).min(f32::MAX))
            .collect())
    }

    /// Computes the gradients of the last step again, which must have been skipped, to measure its operands.
    pub(super) fn replay(&self, outcome: &mut Outcome) -> Result<()> {
        let (stream, probe) = (self.model.stream(), self.probe());
        stream.run(Fill::new(&self.results.vector))?;
        self.sum_gradients(self.settings.grad_accum, Some(&probe))?;
        let read = stream.download::<f32>(&self.results.vector)?;
        outcome.readings =
            Some(probe.readings(self.model.store(), self.model.ranks(), self.results.probe.of(&read))?);
        self.max_logits(&read).map(|max_logits| outcome.max_logits = max_logits)
    }

    fn probe(&self) -> Probe {
        let [slots, max_logits] = [&self.results.probe, &self.results.max_logits].map(|slot| slot.on_device.clone());
        Probe::new(slots, max_logits, &self.model.store().layout)
    }

    pub(super) fn context<'s>(&'s self, probe: Option<&'s Probe>) -> Result<Context<'s>> {
        let fixed = self.inputs.fixed_amaxes.as_ref().filter(|_| self.histories.are_ready());
        let amaxes = self.results.seen_amaxes.as_ref().map(|seen| Amaxes {
            histories: &self.histories,
            fixed: fixed.map(|slot| slot.on_device.clone()),
            seen: seen.on_device.clone(),
        });
        let training = Training {
            choices: &self.plan.choices,
            base_transposes: &self.base_transposes,
            fp8_swiglu_input: self.settings.fp8_swiglu_input,
            amaxes,
            probe,
            logit_bounds: self.results.logit_bounds.as_ref().map(|slot| &slot.on_device),
            gradients_hold_weights: self.gradients_hold_weights,
        };
        Ok(Context::training(&self.model.replica, &self.gradients, training)?)
    }

    pub(super) fn micro_batch(&self, number: usize) -> Result<MicroBatch> {
        let mut batch = self.feed.micro_batch(number, &self.rope)?;
        batch.expert_loads = self.loads(number)?;
        batch.auxiliary_loss = if number < self.busy_micro_batches() { self.auxiliary_loss() } else { 0.0 };
        batch.head_indices = self.head_indices.clone();
        batch.forced_logits = self.forced_logits.clone();
        Ok(batch)
    }

    pub(super) fn targets(&self, number: usize) -> Result<Targets> {
        self.feed.targets(number, &self.results.token_losses.on_device)
    }

    /// One f32: the weight of each token's loss.
    pub(super) fn token_weight(&self) -> &Tensor {
        &self.inputs.token_weight.on_device
    }

    /// What each block does with a micro-batch.
    pub(super) fn traces(&self) -> Result<Vec<Trace>> {
        let shape = [self.feed.own_tokens(), self.model.source.config.hidden];
        let mut batch = self.micro_batch(0)?;
        // All ranks must trace alike, also one that idles.
        batch.auxiliary_loss = self.auxiliary_loss();
        Ok(self.model.decoder.traces(&mut self.context(None)?, &batch, shape)?)
    }

    pub(super) fn sum_gradients(&self, micro_batches: usize, probe: Option<&Probe>) -> Result<()> {
        let with_targets = |number| Ok((self.micro_batch(number)?, self.targets(number)?));
        let (batches, mut ctx) =
            ((0..micro_batches).map(with_targets).collect::<Result<Vec<_>>>()?, self.context(probe)?);
        Ok(Pipeline::new(&ctx, &self.model.decoder, &batches).train(&mut ctx, self.token_weight())?)
    }

    /// This rank's sequences among those of a step. Any past their end only keep it in step with the others.
    pub(super) fn part(&self) -> Range<usize> {
        let (rank, sequences) = (self.model.data_parallel().rank(), self.settings.local_sequences());
        rank * sequences..(rank + 1) * sequences
    }

    /// The micro-batches of this rank that count, which come first.
    fn busy_micro_batches(&self) -> usize {
        (self.settings.windows().saturating_sub(self.part().start) / self.settings.batch).min(self.settings.grad_accum)
    }

    /// The factor on it in one micro-batch.
    fn auxiliary_loss(&self) -> f64 {
        self.settings.aux_loss / (self.settings.windows() / self.settings.batch) as f64
    }

    /// Where a micro-batch leaves the loads of its experts, if there are any.
    fn loads(&self, micro_batch: usize) -> Result<Option<Tensor>> {
        let (Some(slot), Some([routers, experts])) = (&self.results.expert_loads, self.model.source.config.routers())
        else {
            return Ok(None);
        };
        let own = slot.on_device.slice(0, micro_batch * routers * experts..(micro_batch + 1) * routers * experts)?;
        Ok(Some(own.reinterpret(DType::I32, &[routers, experts])?))
    }

    /// The MFU that a speed amounts to: against the devices' dense FP8 peak if GEMMs run in FP8.
    pub(super) fn mfu(&self, tokens_per_s: f64) -> Option<f64> {
        let info = self.model.stream().device().info();
        let in_fp8 = self.settings.recipe.is_fp8() && info.native_fp8.is_set() && self.plan.detours.emulated == 0;
        let peak = self.model.ranks().count() as f64 * if in_fp8 { info.peak_fp8 } else { info.peak_bf16 };
        (peak > 0.0).then(|| tokens_per_s * self.model.flops_per_token(self.settings.seq_len) / peak)
    }
}

fn head_indices(stream: &Stream, length: usize) -> Result<Tensor> {
    let Ok(end) = i32::try_from(length) else {
        refuse!("a micro-batch has {length} heads of latent attention, and the limit is 2^31; lower {BATCH}");
    };
    let tensor = stream.device().tensor(DType::I32, &[length])?;
    stream.upload(&tensor, &(0..end).collect::<Vec<_>>())?;
    Ok(tensor)
}
