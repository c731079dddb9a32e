//! What is decided before the first step, by running it on a device that only records.
//!
//! The ranks of a pipeline stage must recompute the same values, since that may take the help of all. So each goes by the
//! least room and the highest peak of any, and by the recompute order of the first.

mod auto_recipe;
mod layout;
mod memory_plan;
mod offload;
mod projection;
mod refusal;
mod simulated_routing;
mod step_size;

use fp8_core::Recipe;
use fp8_host::{Detours, Ranks, Stream};
use fp8_nn::params::StateOnHost;
use fp8_nn::recompute::{Choices, Offload, RecomputeOrder};
use rayon::prelude::*;

pub use self::memory_plan::{HostPlan, MemoryPlan, PlannedValue};
pub use self::projection::{Projection, StageProjection};
use crate::base::QuantizedWeight;
use crate::data::{Batch, Corpus};
use crate::device_memory::{gib, room};
use crate::error::Result;
use crate::feed::table_sizes;
use crate::progress::Progress;
use crate::setting::STATE;
use crate::source::Source;
use crate::train::config::{Settings, State};
use crate::train::metrics::Sampler;
use crate::train::trainer::Trainer;

/// The narrowest width at which FP8 has been measured to save more than quantizing costs: 8%, on Hopper.
pub(crate) const NARROWEST_GAIN: usize = 576;
/// What a GPU keeps free for the buffers of its communicators.
const COLLECTIVES_HEADROOM: u64 = 2 << 30;
/// The bytes of pinned memory for each byte of the device's own that its page tables take.
const PINNED_PER_TABLE_BYTE: u64 = 512;
/// How often the planner tries to spend the memory that is left over.
const REFILLS: usize = 4;
/// A rough plan may recompute one in so many of its candidates more than it must.
const ROUGH_PARTS: usize = 32;
/// The share of the room that it takes, since the exact one may need a little more.
const ROUGH_ROOM: f64 = 0.98;

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub state: State,
    pub choices: Choices,
    pub peak_bytes: u64,
    /// The most that it holds in pinned host memory.
    pub host_bytes: u64,
    /// The ops of a step that the device refuses as they are written.
    pub detours: Detours,
    /// Where the ranks are imaginary, those of the ranks along the pipeline after the first.
    pub later_stages: Vec<Plan>,
}

impl Plan {
    /// One that has had no dry run.
    pub fn new(state: State, choices: Choices) -> Self {
        Self { state, choices, peak_bytes: 0, host_bytes: 0, detours: Detours::default(), later_stages: Vec::new() }
    }

    /// That of each rank along the pipeline.
    pub fn stages(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(&self.later_stages)
    }

    /// What it needs of the device's memory.
    fn device_bytes(&self) -> u64 {
        self.peak_bytes + self.host_bytes / PINNED_PER_TABLE_BYTE
    }

    pub fn highest_peak(&self) -> u64 {
        self.stages().map(|plan| plan.peak_bytes).fold(0, u64::max)
    }
}

/// Plans one run.
#[derive(Clone, Copy)]
pub(crate) struct Planner<'s, 'a> {
    pub stream: &'s Stream,
    pub source: &'a Source,
    pub settings: Settings,
    pub validation: Option<&'a Corpus>,
}

/// The fastest plan that fits, or else the least memory that is needed.
type Fit = std::result::Result<Plan, u64>;

/// A plan that is only compared with others needs fewer dry runs than one that will run.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Effort {
    Rough,
    Exact,
}

impl Planner<'_, '_> {
    /// The fastest plan with the state that was asked for, or else with fp32 if the device has room for that. So the
    /// host's memory decides no result.
    pub fn plan(self, progress: &mut dyn Progress) -> Result<Plan> {
        self.settings.check()?;
        let (device, asked) = (self.stream.device(), self.settings.state);
        let mut state = asked.unwrap_or(State::Fp32);
        let mut on_device = self.fit(state)?;
        let fp32_bytes = on_device.as_ref().err().copied().filter(|_| asked.is_none());
        if fp32_bytes.is_some() {
            (state, on_device) = (State::Bf16, self.fit(State::Bf16)?);
        }
        let plan = match self.with_offload(state, on_device)? {
            Ok(plan) => plan,
            Err(needed) => return Err(self.refusal(state, needed)?),
        };
        if let Some(needed) = fp32_bytes {
            progress.note(&format!(
                "using {STATE} bf16: fp32 would need at least {}, and {}",
                gib(needed),
                self.limit()?
            ));
        }
        if let Some(note) = self.slowness_of_state(&plan)? {
            progress.note(&note);
        }
        if plan.detours.on_cpu > 0 {
            progress.note(&format!("{device} lacks some ops, which the CPU backend runs; `fp8 check` shows which"));
        }
        let (native, emulated) = (device.info().native_fp8.is_set(), plan.detours.emulated > 0);
        let width = self.source.config.hidden;
        if let Some(note) = slowness(self.settings.recipe, &device.to_string(), native, emulated, width) {
            progress.note(&note);
        }
        Ok(plan)
    }

    /// Without the host's memory.
    pub fn fit(self, state: State) -> Result<Fit> {
        self.fit_with(Effort::Exact, state)
    }

    fn fit_with(self, effort: Effort, state: State) -> Result<Fit> {
        self.fit_offloading(effort, state, Offload::default())
    }

    /// A plan fits if those of all pipeline stages do.
    fn fit_offloading(self, effort: Effort, state: State, offload: Offload) -> Result<Fit> {
        let (ranks, [stages, ..]) = (self.stream.ranks(), self.settings.model_parallel_ranks());
        if !ranks.are_imaginary() || stages == 1 {
            let own = self.fit_stage(effort, state, offload)?;
            let needed = ranks.each(own.as_ref().err().copied().unwrap_or(0))?.into_iter().fold(0, u64::max);
            return Ok(if needed > 0 { Err(needed) } else { own });
        }
        // The others have less to hold, so they neither recompute more nor keep these waiting.
        let fullest = [0, stages - 1, self.stage_with_most_weights()?];
        let of_stage = |stage| match effort {
            Effort::Rough if !fullest.contains(&stage) => Ok(Ok(Plan::new(state, Choices::default()))),
            _ => Planner { stream: &self.on_stage(stage), ..self }.fit_stage(effort, state, offload),
        };
        let fits = (0..stages).into_par_iter().map(of_stage).collect::<Result<Vec<_>>>()?;
        if let Some(&needed) = fits.iter().filter_map(|fit| fit.as_ref().err()).max() {
            return Ok(Err(needed));
        }
        let mut plans: Vec<_> = fits.into_iter().flatten().collect();
        let first = plans.remove(0);
        Ok(Ok(Plan { later_stages: plans, ..first }))
    }

    /// The first such rank along the pipeline, since it has the most micro-batches in flight.
    fn stage_with_most_weights(self) -> Result<usize> {
        let (config, ranks) = (&self.source.config, self.stream.ranks());
        let ((_, layout), mesh) = (config.decoder(), self.settings.mesh(config, ranks)?);
        let mut weights = vec![0; mesh.pipeline.count()];
        for parameter in layout.parameters() {
            if let Some(block) = layout.block_of(parameter) {
                weights[mesh.pipeline_rank_of(block)] += layout[parameter].elements();
            }
        }
        Ok((0..weights.len()).rev().max_by_key(|&stage| weights[stage]).unwrap_or(0))
    }

    /// A dry run for the first of the imaginary ranks that have this place along the pipeline.
    fn on_stage(self, stage: usize) -> Stream {
        self.stream.dry_run().with_ranks(&Ranks::imaginary(stage * self.stage_ranks(), self.stream.ranks().count()))
    }

    /// The ranks that have the same blocks.
    fn stage_ranks(self) -> usize {
        self.stream.ranks().count() / self.settings.model_parallel_ranks()[0]
    }

    fn fit_stage(self, effort: Effort, state: State, offload: Offload) -> Result<Fit> {
        // A dry run compiles kernels, which is not worth it for a run that is hopeless.
        let state_bytes = self.state_bytes_beside(state, offload.state);
        if state_bytes > self.room()? {
            return Ok(Err(state_bytes));
        }
        // An exact run of several micro-batches in flight is long, so it only confirms what rough ones have found.
        let quick = if self.has_one_in_flight()? { effort } else { Effort::Rough };
        let everything = || Choices::untraced(offload);
        if effort == Effort::Exact {
            self.stream.prepare_ahead(|stream| drop(Planner { stream, ..self }.dry_run(quick, state, everything())));
        }
        let [stage, _] = self.stream.ranks().split(self.stage_ranks())?;
        let most = |bytes| stage.each(bytes).map(|all| all.into_iter().fold(0, u64::max));
        let run = |effort, choices| -> Result<Plan> {
            let plan = self.dry_run(effort, state, choices)?;
            let host_bytes = if offload.room > 0 { most(plan.host_bytes)? } else { 0 };
            Ok(Plan { peak_bytes: most(plan.peak_bytes)?, host_bytes, ..plan })
        };
        let dry_run = |choices| run(quick, choices);
        let mut whole = dry_run(everything())?;
        // Asked after a dry run, which has loaded the device's libraries.
        let room = self.room()?;
        let room = if effort == Effort::Rough { (ROUGH_ROOM * room as f64) as u64 } else { room };
        let fits = |plan: &Plan| plan.device_bytes() <= room && plan.host_bytes <= offload.room;
        if fits(&whole) && quick != effort {
            whole = run(effort, everything())?;
        }
        if fits(&whole) {
            return Ok(Ok(whole));
        }
        let recompute_order = self.offloading_order(state, offload)?;
        let all = recompute_order.candidates.len();
        let (mut too_few, mut enough, mut best) = (0, all, dry_run(recompute_order.without(all))?);
        if !fits(&best) {
            return Ok(Err(best.device_bytes().min(whole.device_bytes())));
        }
        let (slack, refills) = if effort == Effort::Rough { (all / ROUGH_PARTS, 0) } else { (0, REFILLS) };
        while enough - too_few > 1 + slack {
            let middle = too_few.midpoint(enough);
            match dry_run(recompute_order.without(middle))? {
                plan if fits(&plan) => (best, enough) = (plan, middle),
                _ => too_few = middle,
            }
        }
        if quick != effort {
            for count in (0..).map(|doublings| all.min(enough + (1 << doublings) - 1)) {
                match run(effort, recompute_order.without(count))? {
                    plan if fits(&plan) => return Ok(Ok(plan)),
                    plan if count == all => return Ok(Err(plan.device_bytes())),
                    _ => {}
                }
            }
        }
        // The last candidate may have freed more than was needed, so smaller values come back, the dearest first.
        let mut spare = room - best.device_bytes();
        for _ in 0..refills {
            let (mut choices, mut left) = (best.choices.clone(), spare);
            for &candidate in recompute_order.candidates[..too_few].iter().rev() {
                if let Some(rest) = left.checked_sub(candidate.bytes) {
                    choices.set(candidate, true);
                    left = rest;
                }
            }
            match dry_run(choices)? {
                plan if fits(&plan) => return Ok(Ok(plan)),
                _ => spare /= 2,
            }
        }
        Ok(Ok(best))
    }

    fn has_one_in_flight(self) -> Result<bool> {
        let shape = self.settings.mesh_shape(&self.source.config, self.stream.ranks().count())?;
        Ok([shape.pipeline, shape.tensor, shape.context, shape.expert] == [1; 4])
    }

    pub fn recompute_order(self, state: State) -> Result<RecomputeOrder> {
        self.offloading_order(state, Offload::default())
    }

    /// The same in a run that may offload. Activations get the room on the host that the state leaves.
    pub fn offloading_order(self, state: State, offload: Offload) -> Result<RecomputeOrder> {
        let (ranks, stream) = (self.stream.ranks(), &self.stream.dry_run());
        let trainer = Trainer::empty(Planner { stream, ..self }, Plan::new(state, Choices::untraced(offload)))?;
        let left = offload.room.saturating_sub(stream.device().pinned_memory().live);
        let host_bytes = self.share_of_a_micro_batch(trainer.model.store().mesh(), left);
        let everything = Choices::everything(trainer.traces()?, offload);
        let mut order = RecomputeOrder::new(everything, self.settings.grad_accum, host_bytes);
        if !ranks.rank().is_multiple_of(self.stage_ranks()) {
            let first = self.on_stage(ranks.rank() / self.stage_ranks());
            order.candidates = Planner { stream: &first, ..self }.offloading_order(state, offload)?.candidates;
        }
        Ok(order)
    }

    /// Allocates and frees exactly as the run will, so that the same allocator reaches the same height.
    pub fn dry_run(self, effort: Effort, state: State, choices: Choices) -> Result<Plan> {
        let (recorder, settings) = (self.stream.dry_run(), self.settings);
        let mut trainer = Trainer::empty(Planner { stream: &recorder, ..self }, Plan::new(state, choices))?;
        QuantizedWeight::dry_run_all(&recorder, trainer.model.store())?;
        trainer.transpose_base()?;
        let micro_batches = settings.grad_accum.min(match effort {
            // The first micro-batch prepares the weights, and the second is like every later one.
            _ if self.has_one_in_flight()? => 2,
            // Three groups of them fill the pipeline, but later ones may leave other gaps in memory.
            Effort::Rough => 3 * settings.model_parallel_ranks()[0],
            Effort::Exact => usize::MAX,
        });
        // Delayed scaling's first step has no history, and so other ops than the rest. So has each table of documents.
        let first = settings.recipe.is_delayed().then_some(settings.documents);
        let tables = first.into_iter().chain(table_sizes(settings.documents));
        // Further rounds of tokens take more memory, and a step without them leaves other gaps.
        let may_burst = trainer.model.store().mesh().expert.count() > 1;
        let bursts = if may_burst && effort == Effort::Exact { &[true, false][..] } else { &[may_burst] };
        for (count, &has_bursts) in tables.flat_map(|count| bursts.iter().map(move |burst| (count, burst))) {
            let batch = self.blank_batch(count);
            trainer.model.replica.experts.expect_bursts(has_bursts);
            // A step that measures its operands, and one that does not.
            trainer.sampler =
                Sampler::after(0, if settings.health_every > 1 { u64::MAX } else { settings.health_every });
            for _ in 0..1 + usize::from(settings.health_every > 0 && effort == Effort::Exact) {
                trainer.step_over(&batch, 0.0, micro_batches)?;
            }
            // A dry run sees only zeros, which make no history.
            trainer.histories.record(&vec![1.0; trainer.histories.count()]);
        }
        let detours = recorder.detours();
        for (_, corpus) in self.validation.into_iter().flat_map(Corpus::sources) {
            // The same holds here, and the last batch may be short.
            let round = trainer.model.evaluation_round(settings.batch);
            let sequences = corpus.windows().min(2 * round + corpus.windows() % round);
            trainer.model.evaluate_first(sequences, &corpus, settings.batch, &mut ())?;
        }
        let (peak_bytes, host_bytes) = (recorder.device().memory().peak, recorder.device().pinned_memory().peak);
        Ok(Plan { peak_bytes, host_bytes, detours, ..trainer.plan })
    }

    /// With so many `documents` in each sequence.
    pub fn blank_batch(self, documents: usize) -> Batch {
        let (mut batch, sequence) = (Batch::default(), vec![0; self.settings.seq_len + 1]);
        (0..self.settings.local_sequences())
            .for_each(|_| batch.push_documents(&sequence, 1..documents.min(sequence.len())));
        batch
    }

    /// Of a rank's even share of the weights, the gradients and the optimizer's state.
    pub fn state_bytes(self, state: State) -> u64 {
        self.state_bytes_beside(state, StateOnHost::Nothing)
    }

    /// The part of those that is not `on_host`.
    fn state_bytes_beside(self, state: State, on_host: StateOnHost) -> u64 {
        let (config, dtype) = (&self.source.config, state.dtype());
        let moments = self.settings.optimizer.moments(config).saturating_mul(dtype.bytes());
        let all = config.least_bytes(self.settings.recipe, dtype, 2).saturating_add(moments);
        (all / self.stream.ranks().count() as u64).saturating_sub(self.state_bytes_on_host(state, on_host))
    }

    pub fn room(self) -> Result<u64> {
        let (device, ranks) = (self.stream.device(), self.stream.ranks());
        let headroom = if ranks.count() > 1 && !device.info().host_memory.is_set() { COLLECTIVES_HEADROOM } else { 0 };
        let rooms = ranks.each(room(device)?.saturating_sub(headroom))?;
        Ok(rooms.into_iter().fold(self.settings.memory.unwrap_or(u64::MAX), u64::min))
    }
}

/// A card like that of `stream` that is not there, with as many imaginary ranks. It compiles no kernel for the shapes that
/// are only tried, and is the same on all ranks.
#[doc(hidden)]
pub fn stand_in(stream: &Stream) -> Result<Stream> {
    let (device, ranks) = (stream.device(), stream.ranks());
    let mut info = *device.info();
    info.free_memory = ranks.each(device.free_memory()?)?.into_iter().fold(u64::MAX, u64::min);
    Ok(device.dry_run_as(info).stream().with_ranks(&Ranks::imaginary(0, ranks.count())))
}

/// Why `recipe` will be no faster than BF16, if it will not.
fn slowness(recipe: Recipe, device: &str, native_fp8: bool, emulated: bool, width: usize) -> Option<String> {
    let reason = if !recipe.is_fp8() {
        return None;
    } else if !native_fp8 {
        format!("{device} has no FP8 matrix units, so {recipe} is emulated with the same bytes")
    } else if emulated {
        format!("{device} lacks some of {recipe}'s GEMMs, so they are emulated with the same bytes")
    } else if width < NARROWEST_GAIN {
        format!("at a width of {width}, {recipe}'s quantizing costs about what its GEMMs save")
    } else {
        return None;
    };
    Some(format!("{reason}; expect it to be no faster than bf16"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fp8_that_will_not_be_faster_says_so() {
        let note =
            |recipe, native, emulated, width| slowness(recipe, "gpu", native, emulated, width).unwrap_or_default();
        assert!(note(Recipe::Tilewise, true, false, 256).contains("width of 256"));
        assert!(note(Recipe::Tilewise, false, false, 4096).contains("no FP8 matrix units"));
        assert!(note(Recipe::Mxfp8, true, true, 4096).contains("emulated"));
        assert_eq!(note(Recipe::Tilewise, true, false, 4096), "");
        assert_eq!(note(Recipe::Bf16, false, false, 256), "");
    }
}
