//! One step of training. It uploads at its start, reads once at its end, and on one device waits for nothing between.

use std::ops::Range;
use std::time::Instant;

use fp8_core::DType;
use fp8_core::abi::Fill;
use fp8_host::{Stream, Tensor};

use super::health::Sampler;
use super::optimizer::Optimizer;
use super::plan::{Job, Plan};
use super::settings::{Settings, State};
use crate::balance::{Loads, Router};
use crate::data::{Batch, Corpus};
use crate::delayed::{Amaxes, Histories};
use crate::error::{Result, refuse};
use crate::feed::Feed;
use crate::layers::head::Targets;
use crate::memory::Trace;
use crate::model::Model;
use crate::probe::{Probe, Reading};
use crate::progress::Progress;
use crate::sharding::{agree, largest, total};
use crate::source::Source;
use crate::step::{Step, Training};

/// A model with everything that training it needs, on a device.
pub struct Trainer<'a> {
    pub(super) model: Model<'a>,
    pub(super) settings: Settings,
    pub(super) plan: Plan,
    pub(super) validation: Option<&'a Corpus>,
    pub(super) optimizer: Optimizer,
    pub(super) histories: Histories,
    pub(super) sampler: Sampler,
    /// Whether an update has begun and not ended, so that a failure may have left the state half changed.
    pub(super) is_updating: bool,
    rope: Tensor,
    /// See [`Training::counting`].
    counting: Option<Tensor>,
    feed: Feed,
    /// f32: the optimizer's scalars, the weight of a token's loss, and the fixed amaxes.
    scalars: Tensor,
    /// f32: each token's loss, the gradients' sum of squares, the bits of the experts' loads, and the seen amaxes.
    results: Tensor,
    /// f32: the step's one read, which is `results` and then the slots of a [`Probe`].
    read: Tensor,
}

#[derive(Clone, Debug)]
pub(super) struct Outcome {
    pub loss: f64,
    /// Before clipping.
    pub grad_norm: f64,
    /// The least and the greatest, over the mean.
    pub expert_loads: Option<[f64; 2]>,
    pub routers: Vec<Router>,
    /// Present if the step measured its operands.
    pub readings: Option<Vec<Reading>>,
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
    /// take, and what must be recomputed to fit. Then it reserves that memory and loads the weights, or refuses a run
    /// that cannot fit.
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
        let formats = format!("flavor: {}\nscales: {:?}", info.flavor, info.scale_layout);
        let validating = validation.map(Corpus::fingerprint);
        agree(
            stream.ranks(),
            &format!(
                "{settings:#?}\n{:#?}\nweights: {weights:?}\nvalidation: {validating:?}\n{formats}",
                source.config
            ),
        )?;
        let job = Job { stream, source, settings, validation };
        let plan = job.plan(progress)?;
        if settings.aux_loss > 0.0 && source.config.routers().is_none() {
            progress.note("the model has no experts, so --aux-loss has no effect");
        }
        if plan.choices.values().any(|(.., kept)| !kept) {
            progress.note("to fit in memory, some values are recomputed and not kept; `fp8 plan` shows which");
        }
        stream.device().reserve(plan.peak_bytes)?;
        let mut trainer = Self::empty(job, plan)?;
        trainer.model.fill(settings.seed, progress)?;
        Ok(trainer)
    }

    /// A trainer whose weights are not yet written.
    pub(super) fn empty(Job { stream, source, settings, validation }: Job<'_, 'a>, plan: Plan) -> Result<Self> {
        let device = stream.device();
        let mesh = settings.mesh(&source.config, stream.ranks())?;
        let mut model = Model::empty(stream, source, settings.recipe, plan.state.dtype(), mesh)?;
        model.caches_weights = plan.choices.values().all(|(_, value, kept)| kept || !value.of_weights);
        model.context = model.context.max(settings.seq_len);
        // An expert's tokens change too much from step to step for a history, so experts use their current amaxes.
        let remembering = model.decoder.linears().filter(|linear| settings.recipe.is_delayed() && !linear.stacked);
        let histories =
            Histories::new(remembering.map(|linear| linear.weight).filter(|weight| !model.in_bf16.contains(weight)));
        let loads = source.config.routers().map_or(0, |[routers, experts]| settings.grad_accum * routers * experts);
        let heads = source.config.deepseek.map(|_| settings.batch * settings.seq_len * source.config.heads);
        let results = settings.own_tokens() + 1 + loads + histories.len();
        let read = device.tensor(DType::F32, &[results + Probe::len(model.decoder.linears().count())])?;
        Ok(Self {
            sampler: Sampler::after(0, settings.health_every),
            is_updating: false,
            optimizer: Optimizer::new(&model)?,
            rope: model.rope_table(settings.seq_len)?,
            counting: heads.map(|length| counting(stream, length)).transpose()?,
            feed: Feed::new(device, [settings.grad_accum, settings.batch, settings.seq_len], settings.documents)?,
            scalars: device.tensor(DType::F32, &[Optimizer::SCALARS + 1 + histories.len()])?,
            results: read.slice(0, 0..results)?,
            read,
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
        self.step_over(batch, rate, self.settings.grad_accum)
    }

    /// A dry run needs only the first few of the `micro_batches`.
    pub(super) fn step_over(&mut self, batch: &Batch, rate: f64, micro_batches: usize) -> Result<Outcome> {
        let start = Instant::now();
        let (stream, ranks, tokens) = (&self.model.stream, &self.model.ranks().clone(), self.settings.own_tokens());
        // The loss is the mean over the step's targets, however they fall among its micro-batches and ranks.
        let token_weight = 1.0 / total(ranks, batch.counted() as f64)?.max(1.0);
        let scalars = self.optimizer.scalars(&self.settings, rate).into_iter();
        let scalars: Vec<_> = scalars.chain([token_weight as f32]).chain(self.histories.fixed()).collect();
        self.feed.upload(stream, batch)?;
        stream.upload(&self.scalars, &scalars)?;

        let probe = self.sampler.next().then(|| self.probe()).transpose()?;
        stream.run(Fill::new(&self.read))?;
        stream.run(Fill::new(&self.optimizer.gradients.slice(0, self.model.placement.vectors())?))?;
        self.sum_gradients(micro_batches, probe.as_ref())?;
        let (scalars, sum_squares) =
            (self.scalars.slice(0, 0..Optimizer::SCALARS)?, self.results.slice(0, tokens..tokens + 1)?);
        self.is_updating = true;
        self.optimizer.update(&self.model, &self.settings, &scalars, &sum_squares)?;

        let read = stream.download::<f32>(&self.read)?;
        let (results, slots) = read.split_at(self.results.elements());
        let (loads, amaxes) = results[tokens + 1..].split_at(results.len() - tokens - 1 - self.histories.len());
        let loads = &loads[..loads.len() / self.settings.grad_accum * self.busy_micro_batches()];
        let loads = self.model.source.config.routers().map(|shape| Loads::new(ranks, loads, shape)).transpose()?;
        let amaxes = largest(ranks, amaxes)?;
        let outcome = Outcome {
            loss: total(ranks, results[..tokens].iter().copied().map(f64::from).sum())? * token_weight,
            grad_norm: f64::from(results[tokens]).sqrt(),
            expert_loads: loads.as_ref().map(Loads::extremes),
            routers: loads.iter().flat_map(|loads| loads.routers(&self.model.source.config)).collect(),
            readings: probe.map(|probe| probe.readings(&self.model.layout, ranks, slots)).transpose()?,
            seconds: start.elapsed().as_secs_f64(),
        };
        if !outcome.was_skipped() {
            self.optimizer.updates += 1;
            self.histories.record(&amaxes);
            loads
                .filter(|_| self.settings.balance)
                .map_or(Ok(()), |loads| self.model.biases.balance(stream, &loads))?;
        }
        self.is_updating = false;
        if outcome.was_skipped() {
            self.model.placement.mesh.check_capacity()?;
        }
        Ok(outcome)
    }

    /// Computes the gradients of the last step again, which must have been skipped, to measure its operands.
    pub(super) fn replay(&self) -> Result<Vec<Reading>> {
        let (stream, probe) = (&self.model.stream, self.probe()?);
        stream.run(Fill::new(&self.read))?;
        self.sum_gradients(self.settings.grad_accum, Some(&probe))?;
        let read = stream.download::<f32>(&self.read)?;
        probe.readings(&self.model.layout, self.model.ranks(), &read[self.results.elements()..])
    }

    fn probe(&self) -> Result<Probe> {
        Ok(Probe::new(self.read.slice(0, self.results.elements()..self.read.elements())?))
    }

    fn training_step<'s>(&'s self, probe: Option<&'s Probe>) -> Result<Step<'s>> {
        let (Settings { fp8_swiglu_input, .. }, slots) = (self.settings, self.histories.len());
        let last = |tensor: &Tensor| tensor.slice(0, tensor.elements() - slots..tensor.elements());
        let amaxes = match slots {
            0 => None,
            _ => {
                let fixed = self.histories.are_ready().then(|| last(&self.scalars)).transpose()?;
                Some(Amaxes { histories: &self.histories, fixed, seen: last(&self.results)? })
            }
        };
        let training = Training {
            gradients: &self.optimizer.gradients,
            amaxes,
            choices: &self.plan.choices,
            fp8_swiglu_input,
            auxiliary_loss: self.auxiliary_loss(),
            counting: self.counting.as_ref(),
            loads: self.loads(0)?,
            probe,
        };
        Ok(Step::new(&self.model, Some(training)))
    }

    /// What each block does with a micro-batch.
    pub(super) fn traces(&self) -> Result<Vec<Trace>> {
        let shape = [self.settings.batch * self.settings.seq_len, self.model.source.config.hidden];
        let ids = self.feed.micro_batch(0)?;
        self.model.decoder.traces(&mut self.training_step(None)?, shape, ids.sequences(&self.rope))
    }

    pub(super) fn sum_gradients(&self, micro_batches: usize, probe: Option<&Probe>) -> Result<()> {
        let (mut step, tokens) = (self.training_step(probe)?, self.settings.batch * self.settings.seq_len);
        let token_weight = self.scalars.slice(0, Optimizer::SCALARS..Optimizer::SCALARS + 1)?;
        for number in 0..micro_batches {
            let auxiliary_loss = if number < self.busy_micro_batches() { self.auxiliary_loss() } else { 0.0 };
            step.start_micro_batch(self.loads(number)?, auxiliary_loss);
            let (ids, losses) =
                (self.feed.micro_batch(number)?, self.results.slice(0, number * tokens..(number + 1) * tokens)?);
            let targets = Targets { ids: &ids.targets, losses: &losses };
            self.model.decoder.train(&mut step, &ids.inputs, ids.sequences(&self.rope), targets, &token_weight)?;
        }
        step.finish()
    }

    /// This rank's windows among those of a step. Any past their end only keep it in step with the others.
    pub(super) fn part(&self) -> Range<usize> {
        let (rank, windows) = (self.model.ranks().rank(), self.settings.own_windows());
        rank * windows..(rank + 1) * windows
    }

    /// The micro-batches of this rank that count, which come first.
    fn busy_micro_batches(&self) -> usize {
        (self.settings.windows().saturating_sub(self.part().start) / self.settings.batch).min(self.settings.grad_accum)
    }

    /// The factor on it in one micro-batch.
    fn auxiliary_loss(&self) -> f64 {
        self.settings.aux_loss / (self.settings.windows() / self.settings.batch) as f64
    }

    /// Where a micro-batch leaves the [loads](Training::loads) of its experts, if there are any.
    fn loads(&self, micro_batch: usize) -> Result<Option<Tensor>> {
        let Some(shape @ [routers, experts]) = self.model.source.config.routers() else { return Ok(None) };
        let start = self.settings.own_tokens() + 1 + micro_batch * routers * experts;
        Ok(Some(self.results.slice(0, start..start + routers * experts)?.reinterpret(DType::I32, &shape)?))
    }

    /// The share of the devices' dense peak that a speed amounts to: of their FP8 peak if GEMMs run in FP8.
    pub(super) fn peak_share(&self, tokens_per_s: f64) -> Option<f64> {
        let info = self.model.stream.device().info();
        let in_fp8 = self.settings.recipe.is_fp8() && info.native_fp8.is_set() && self.plan.detours.emulated == 0;
        let peak = self.model.ranks().count() as f64 * if in_fp8 { info.peak_fp8 } else { info.peak_bf16 };
        (peak > 0.0).then(|| tokens_per_s * self.model.source.config.flops_per_token(self.settings.seq_len) / peak)
    }
}

fn counting(stream: &Stream, length: usize) -> Result<Tensor> {
    let Ok(end) = i32::try_from(length) else {
        refuse!("a micro-batch has {length} heads of latent attention, and the limit is 2^31; lower --batch");
    };
    let tensor = stream.device().tensor(DType::I32, &[length])?;
    stream.upload(&tensor, &(0..end).collect::<Vec<_>>())?;
    Ok(tensor)
}
