//! How long a step might take on many GPUs: each pipeline stage's dry run, replayed on its streams.
//!
//! The ops take the time that they have been measured to take on an H100, scaled by the card's peak. The links are a model.

use std::collections::{BTreeMap, HashMap};

use fp8_core::Card;
use fp8_host::{Arithmetic, COLLECTIVE_MULTIPROCESSORS, Call, Entry, Links, Traffic, Work};
use rayon::prelude::*;

use super::offload::assumed_link_rate;
use super::{Plan, Planner};
use crate::error::Result;
use crate::train::metrics::Sampler;
use crate::train::trainer::Trainer;

/// The share of the dense peak that kernels reach within a step, where the card is at its power limit.
const FP8_GEMM: f64 = 0.57;
const BF16_GEMM: f64 = 0.67;
const ATTENTION: f64 = 0.55;
/// The FLOP of the BF16 peak for each byte that a pass over memory moves.
const FLOPS_PER_BYTE: f64 = 410.0;
/// Seconds, for a launch and for the host to answer a download.
const LAUNCH: f64 = 3e-6;
const DOWNLOAD: f64 = 40e-6;
/// The speed that a kernel loses for each multiprocessor that it lacks. The others run faster on its power.
const LOSS_PER_MULTIPROCESSOR: f64 = 0.0045;
/// Where kernels leave it no room, a collective starts only as the GEMM that runs lets go of multiprocessors. It waits for
/// this share of what is left of that GEMM, by a fit to simulations on an H100.
const WAIT_FOR_GEMM: f64 = 0.7;
/// The share of the memory's bandwidth that an op on the side stream gets.
const SIDE_BANDWIDTH: f64 = 0.3;
/// The tokens of the busiest rank's experts, over their even share.
pub(super) const EXPERT_IMBALANCE: f64 = 1.1;

/// The time of a step, by a model of the card and of its links. No cluster has confirmed it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Projection {
    /// Of the whole step.
    pub seconds: f64,
    /// For each rank along the pipeline.
    pub stages: Vec<StageProjection>,
    /// Whether the card is known. If not, it is taken for an H100.
    pub knows_card: bool,
    #[doc(hidden)]
    pub links: Links,
}

/// The step of one rank, in seconds.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct StageProjection {
    /// Until it has ended.
    pub seconds: f64,
    /// The time of its kernels.
    pub compute: f64,
    /// The time that it waits, by what it waits for.
    pub waits: BTreeMap<&'static str, f64>,
    /// How long each of its exchanges along the pipeline waits for the other stages to begin it.
    #[doc(hidden)]
    pub delays: Vec<f64>,
}

/// What a replay goes by.
#[derive(Clone, Copy)]
struct Rates {
    /// FLOP/s.
    peak_bf16: f64,
    peak_fp8: f64,
    /// The share of the experts' rows that are used.
    occupancy: f64,
    links: Links,
}

/// One rank on its way through its timeline.
struct Replay<'t> {
    entries: std::slice::Iter<'t, Entry>,
    rates: Rates,
    /// When each stream has done what it has so far.
    main: f64,
    side: f64,
    /// The same for the copies from the host, and for those to it.
    copies: [f64; 2],
    /// When each job may begin, and then when it has ended.
    jobs: HashMap<usize, f64>,
    /// The multiprocessors that persistent kernels leave.
    room: u32,
    /// What is left of the running GEMM, on average over the main stream's time.
    rest_of_gemm: f64,
    result: StageProjection,
}

impl Planner<'_, '_> {
    /// What each rank along the pipeline does in a step that does not measure its operands.
    pub fn timelines(self, plan: &Plan) -> Result<Vec<Vec<Entry>>> {
        let record = |(stage, plan): (usize, &Plan)| {
            let stream = &self.on_stage(stage);
            let mut trainer = Trainer::empty(Planner { stream, ..self }, Plan::new(plan.state, plan.choices.clone()))?;
            trainer.transpose_base()?;
            trainer.sampler = Sampler::after(0, 0);
            trainer.gradients_hold_weights = plan.choices.offload.leaves_weights;
            stream.device().take_timeline();
            trainer.step(&self.blank_batch(0), 0.0).map(|_| stream.device().take_timeline())
        };
        Vec::from_iter(plan.stages()).into_par_iter().enumerate().map(record).collect()
    }
}

impl Projection {
    pub(super) fn new(planner: Planner, timelines: &[Vec<Entry>]) -> Self {
        let (settings, ranks) = (planner.settings, planner.stream.ranks().count());
        let known = Card::named(planner.stream.device().info().name.as_str()).filter(|card| card.capacity.is_some());
        let card = known.or(Card::named("h100")).expect("that card is listed");
        let links =
            Links { machine_ranks: settings.machine_ranks, rate: card.capacity.map_or(0.0, |capacity| capacity.link) };
        let expert_ranks = settings.mesh_shape(&planner.source.config, ranks).map_or(1, |shape| shape.expert);
        let room = settings.expert_capacity.min(expert_ranks as f64);
        let rates = Rates {
            peak_bf16: card.peaks.bf16 * 1e12,
            peak_fp8: card.peaks.fp8.unwrap_or(card.peaks.bf16) * 1e12,
            occupancy: if expert_ranks > 1 { EXPERT_IMBALANCE / room } else { 1.0 },
            links,
        };

        // All stages make the same exchanges along the pipeline, and each begins when both of its partners have come to it.
        let mut replays: Vec<_> = timelines.iter().map(|timeline| Replay::new(timeline, rates)).collect();
        while let Some(exchanges) =
            Vec::from_iter(replays.iter_mut().map(Replay::until_exchange)).into_iter().collect::<Option<Vec<_>>>()
        {
            let ready: Vec<_> = replays.iter().map(|replay| replay.side).collect();
            for (replay, exchange) in replays.iter_mut().zip(exchanges) {
                let start =
                    exchange.partners.into_iter().flatten().map(|partner| ready[partner]).fold(replay.side, f64::max);
                replay.result.delays.push(start - replay.side);
                replay.side = start + links.seconds(&exchange);
            }
        }
        let stages: Vec<_> =
            replays.into_iter().map(|replay| StageProjection { seconds: replay.main, ..replay.result }).collect();
        Self {
            seconds: stages.iter().map(|stage| stage.seconds).fold(0.0, f64::max),
            stages,
            knows_card: known.is_some(),
            links,
        }
    }

    /// The rank along the pipeline that computes longest.
    pub fn busiest(&self) -> usize {
        (0..self.stages.len()).max_by(|&a, &b| self.stages[a].compute.total_cmp(&self.stages[b].compute)).unwrap_or(0)
    }

    /// What it assumes, in words.
    pub fn assumptions(&self) -> String {
        let [fp8, bf16, attention] = [FP8_GEMM, BF16_GEMM, ATTENTION].map(|share| 100.0 * share);
        format!(
            "GEMMs reach {fp8:.0}% of the FP8 peak or {bf16:.0}% of the BF16 peak, and attention {attention:.0}%; the busiest \
             rank's experts get {EXPERT_IMBALANCE} times their share of the tokens; {}",
            self.links
        )
    }
}

impl<'t> Replay<'t> {
    fn new(timeline: &'t [Entry], rates: Rates) -> Self {
        let (jobs, result) = Default::default();
        let rest_of_gemm = rates.rest_of_gemm(timeline);
        Self {
            entries: timeline.iter(),
            rates,
            main: 0.0,
            side: 0.0,
            copies: [0.0; 2],
            jobs,
            room: 0,
            rest_of_gemm,
            result,
        }
    }

    /// Goes on to its next exchange along the pipeline, or to its end.
    fn until_exchange(&mut self) -> Option<Traffic> {
        while let Some(&entry) = self.entries.next() {
            match entry {
                Entry::Side(Call::Collective(traffic), _) if traffic.name == "send_receive" => return Some(traffic),
                Entry::Side(Call::Collective(traffic), _) => {
                    let seconds = self.rates.links.seconds(&traffic);
                    let lacking = COLLECTIVE_MULTIPROCESSORS.saturating_sub(self.room);
                    let queueing = if lacking > 0 { WAIT_FOR_GEMM * self.rest_of_gemm } else { 0.0 };
                    self.side += queueing + seconds;
                    self.compute(seconds * slowdown(lacking));
                }
                Entry::Side(Call::Launch(_), work) => {
                    self.side += LAUNCH + self.rates.memory_seconds(work) / SIDE_BANDWIDTH
                }
                Entry::Side(call, _) => {
                    self.side += DOWNLOAD;
                    // The host queues nothing more until it has the counts of tokens.
                    if call == Call::Download {
                        self.wait_until(self.side, "tokens");
                    }
                }
                Entry::Main(Call::Launch(_), work) => self.compute(self.rates.kernel_seconds(work, self.room)),
                Entry::Main(Call::Collective(traffic), _) => {
                    self.wait_until(self.main.max(self.side) + self.rates.links.seconds(&traffic), traffic.name);
                }
                Entry::Main(..) => {}
                Entry::Fork(job) => _ = self.jobs.insert(job, self.main),
                Entry::Begin(job) => self.side = self.side.max(self.jobs[&job]),
                Entry::End(job) => _ = self.jobs.insert(job, self.side),
                Entry::Copy { job, bytes, to_host } => {
                    let end = &mut self.copies[usize::from(to_host)];
                    *end = end.max(self.main) + bytes as f64 / assumed_link_rate(self.rates.peak_bf16);
                    self.jobs.insert(job, *end);
                }
                Entry::Follow(job, label) => self.wait_until(self.jobs[&job], label),
                Entry::Room(multiprocessors) => self.room = multiprocessors,
            }
        }
        None
    }

    fn compute(&mut self, seconds: f64) {
        (self.main, self.result.compute) = (self.main + seconds, self.result.compute + seconds);
    }

    fn wait_until(&mut self, time: f64, reason: &'static str) {
        *self.result.waits.entry(reason).or_default() += (time - self.main).max(0.0);
        self.main = self.main.max(time);
    }
}

impl Rates {
    /// On the main stream, if it leaves `room`.
    fn kernel_seconds(self, work: Work, room: u32) -> f64 {
        let arithmetic = self.arithmetic_seconds(work) * (1.0 + slowdown(room));
        LAUNCH + arithmetic.max(self.memory_seconds(work))
    }

    /// A moment falls into a GEMM in proportion to its length, and then has half of it left.
    fn rest_of_gemm(self, timeline: &[Entry]) -> f64 {
        let (mut weighted, mut total) = (0.0, f64::MIN_POSITIVE);
        for entry in timeline {
            let &Entry::Main(Call::Launch(name), work) = entry else { continue };
            let seconds = self.kernel_seconds(work, 0);
            total += seconds;
            if name == "gemm" {
                weighted += seconds * seconds / 2.0;
            }
        }
        weighted / total
    }

    fn arithmetic_seconds(self, work: Work) -> f64 {
        let rate = match work.kind {
            Arithmetic::Fp8Gemm => FP8_GEMM * self.peak_fp8,
            Arithmetic::Bf16Gemm => BF16_GEMM * self.peak_bf16,
            Arithmetic::Attention => ATTENTION * self.peak_bf16,
        };
        self.used_share(work) * work.flops / rate
    }

    fn memory_seconds(self, work: Work) -> f64 {
        self.used_share(work) * work.bytes * FLOPS_PER_BYTE / self.peak_bf16
    }

    fn used_share(self, work: Work) -> f64 {
        if work.has_spare_rows { self.occupancy } else { 1.0 }
    }
}

fn slowdown(multiprocessors: u32) -> f64 {
    f64::from(multiprocessors) * LOSS_PER_MULTIPROCESSOR
}
