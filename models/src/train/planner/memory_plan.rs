//! A plan, told to people.

use fp8_host::{Call, Entry, Stream, Traffic};
use fp8_nn::params::{Layout, Parameter};
use fp8_nn::pipeline::Schedule;
use fp8_nn::quant::OperandId;
use fp8_nn::recompute::{Choices, Fate, Offload, Origin, Value};
use serde::Serialize;

use super::{Plan, Planner, Projection};
use crate::error::Result;
use crate::progress::Progress;
use crate::source::Source;
use crate::train::config::{Settings, State};
use crate::train::trainer::Trainer;

/// Where the memory of a run goes, in bytes, and what the run recomputes or offloads so as to fit.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MemoryPlan {
    /// The state that was asked for, or else chosen.
    pub state: State,
    /// What the run may take.
    pub room: u64,
    /// The most that it holds at once: the sum of the kinds below.
    pub peak: u64,
    /// The weights, in the state's precision, and the base model under adapters.
    pub weights: u64,
    /// The gradients of those that train.
    pub gradients: u64,
    /// The optimizer's moments.
    pub moments: u64,
    /// The quantized or BF16 copies of the blocks' weights that are made once for a step.
    pub cached_weights: u64,
    /// What the blocks keep for the backward pass, their inputs included.
    pub activations: u64,
    /// What they keep besides in the place of gradients, which counts among those.
    pub borrowed: u64,
    /// The rest: logits, the values of the block at work, workspaces and gaps.
    pub working: u64,
    /// What lies on the host. None of it counts above.
    pub host: HostPlan,
    /// Each kind of value that a block may keep, in the order of the forward pass.
    pub values: Vec<PlannedValue>,
    /// About what share of the blocks' forward passes is spent again, in time.
    pub recomputed_share: f64,
    /// What a rank sends in a step, for each kind of collective in each group, if the experts' load is even.
    pub traffic: Vec<Traffic>,
    /// The rank along the pipeline that all of the above is of: the one with the highest peak.
    pub pipeline_rank: usize,
    /// How long a step might take.
    pub projection: Projection,
}

/// What a run offloads to pinned host memory, in bytes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HostPlan {
    /// What a rank may pin.
    pub room: u64,
    /// What it does pin: the sum of the kinds below.
    pub peak: u64,
    /// The master weights.
    pub weights: u64,
    /// The gradients whose place is [borrowed](MemoryPlan::borrowed).
    pub gradients: u64,
    /// The optimizer's moments.
    pub moments: u64,
    /// What the blocks keep there for the backward pass.
    pub activations: u64,
    /// The bytes a second that a run which offloads takes its link to move, in one direction while the other is idle.
    pub link_rate: Option<f64>,
    /// The same in each direction while both are busy.
    pub duplex_link_rate: Option<f64>,
}

/// The fate of one kind of value.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PlannedValue {
    /// As in `mlp.down_proj input`.
    pub name: String,
    /// Whether it is a copy of a weight, which is quantized at each use unless it is kept.
    pub of_weights: bool,
    /// Its size in one block.
    pub bytes: u64,
    /// The blocks that keep it.
    pub kept_in: Vec<usize>,
    /// The blocks that keep it in the place of gradients.
    pub borrowing_in: Vec<usize>,
    /// The blocks that offload it.
    pub offloaded_in: Vec<usize>,
    /// The blocks that recompute it.
    pub remade_in: Vec<usize>,
}

impl MemoryPlan {
    /// What [`Trainer::new`] would choose, or its refusal. It takes none of the device's memory, and its
    /// [ranks](Stream::ranks) may be imaginary.
    pub fn new(stream: &Stream, source: &Source, settings: Settings, progress: &mut dyn Progress) -> Result<Self> {
        let settings = settings.on_ranks(stream.ranks().count())?;
        let imaginary = &stream.dry_run();
        let planner = Planner { stream: imaginary, source, settings, validation: None };
        let plans = planner.plan(progress)?;
        let timelines = planner.timelines(&plans)?;
        let (pipeline_rank, plan) =
            plans.stages().enumerate().max_by_key(|(_, plan)| plan.peak_bytes).expect("there is a stage");
        let trainer = Trainer::empty(Planner { stream: &planner.on_stage(pipeline_rank), ..planner }, plan.clone())?;
        let Plan { state, choices, peak_bytes: peak, host_bytes, .. } = &trainer.plan;
        let on_host = choices.offload.state;
        // Without the time of fetching weights, which is no recomputation.
        let offload = Offload { seconds_per_byte: 0.0, ..choices.offload };
        let everything = Choices::everything(trainer.traces()?, offload);
        let mut choices = if choices.is_traced() { choices.clone() } else { everything.clone() };
        choices.offload = offload;

        let fate_of = |value: &Value, fate| match trainer.plan.choices.is_traced() {
            false if value.is_passing() => Fate::Offloaded,
            _ => fate,
        };
        let fates = Vec::from_iter(choices.values().map(|(block, value, fate)| (block, value, fate_of(value, fate))));
        let kept = |of_weights| {
            let kept = fates.iter().filter(|&&(_, value, fate)| fate == Fate::Kept && value.of_weights == of_weights);
            kept.map(|(_, value, _)| value.bytes).sum::<u64>()
        };
        let mesh = trainer.model.store().mesh();
        let inputs: u64 = choices.inputs().filter(|&(.., fate)| fate == Fate::Kept).map(|(_, bytes, _)| bytes).sum();
        let of_a_micro_batch = kept(false) + inputs;
        let stages = mesh.stages(source.config.layers()).len();
        let schedule = Schedule { ranks: mesh.pipeline.count(), stages, micro_batches: settings.grad_accum };
        let (cached_weights, activations) =
            (kept(true), (of_a_micro_batch as f64 * schedule.most_in_flight(pipeline_rank)) as u64);
        let (store, gradients) = (trainer.model.store(), trainer.gradients.view().span());
        let all_moments: u64 = trainer.optimizer.state(store).iter().map(|(_, state)| state.flat.view().span()).sum();
        let host_weights = if on_host.has_weights() { store.weights.view().span() } else { 0 };
        let host_moments = if on_host.has_moments() { all_moments } else { 0 };
        let borrowed = choices.borrowed_bytes();
        let host_gradients = if settings.grad_accum > 1 { borrowed } else { 0 };
        let link = if *host_bytes > 0 { planner.link_rates()? } else { None };
        let host = HostPlan {
            room: if offload.room > 0 { offload.room } else { planner.host_room()? },
            peak: *host_bytes,
            weights: host_weights,
            gradients: host_gradients,
            moments: host_moments,
            activations: host_bytes.saturating_sub(host_weights + host_gradients + host_moments),
            link_rate: link.map(|rates| rates.one_way),
            duplex_link_rate: link.map(|rates| rates.duplex),
        };
        let (weights, moments) = (store.bytes() - host_weights, all_moments - host_moments);
        let [least, planned] = [&everything, &choices].map(|choices| choices.seconds(settings.grad_accum));
        Ok(Self {
            state: *state,
            room: planner.room()?,
            peak: *peak,
            weights,
            gradients,
            moments,
            cached_weights,
            activations,
            borrowed,
            working: peak.saturating_sub(weights + gradients + moments + cached_weights + activations),
            host,
            values: values(&choices, &fates, &store.layout),
            recomputed_share: if least > 0.0 { planned / least - 1.0 } else { 0.0 },
            traffic: traffic(&timelines[pipeline_rank]),
            pipeline_rank,
            projection: Projection::new(planner, &timelines),
        })
    }
}

/// Sums up the collectives of a step.
fn traffic(timeline: &[Entry]) -> Vec<Traffic> {
    let mut sums: Vec<Traffic> = Vec::new();
    for &entry in timeline {
        let (Entry::Main(Call::Collective(new), _) | Entry::Side(Call::Collective(new), _)) = entry else { continue };
        match sums.iter_mut().find(|sum| (sum.name, sum.ranks, sum.stride) == (new.name, new.ranks, new.stride)) {
            Some(sum) => sum.bytes += new.bytes,
            None => sums.push(new),
        }
    }
    sums
}

fn values(choices: &Choices, fates: &[(usize, &Value, Fate)], layout: &Layout) -> Vec<PlannedValue> {
    let name = |value: &Value| match value.origin {
        Origin::Operand(OperandId::Weight(weight)) => {
            format!("{} weights, {}", module(layout, weight), if value.saved { "backward" } else { "forward" })
        }
        Origin::Master(weight) => format!("{} weights, master", module(layout, weight)),
        Origin::Operand(identity) => format!("{} {}", module(layout, identity.parts().0), identity.parts().1),
        Origin::Gemm(weight) => format!("{} result", module(layout, weight)),
        Origin::Named(name) => name.into(),
        Origin::Unwritten => "unwritten".into(),
        Origin::Op(op) => format!("{op} result"),
    };
    let mut values = Vec::new();
    if choices.inputs().any(|(.., fate)| fate == Fate::Offloaded) {
        for (block, bytes, fate) in choices.inputs() {
            add(&mut values, PlannedValue::new("block input".into(), false, bytes), block, fate);
        }
    }
    for &(block, value, fate) in fates {
        add(&mut values, PlannedValue::new(name(value), value.of_weights, value.bytes), block, fate);
    }
    values
}

/// Notes the `fate` of a `value` in a `block`, under the first such kind that this block does not have yet.
fn add(values: &mut Vec<PlannedValue>, value: PlannedValue, block: usize, fate: Fate) {
    let is_the_same = |other: &PlannedValue| {
        let has_it = [&other.kept_in, &other.borrowing_in, &other.offloaded_in, &other.remade_in]
            .map(|blocks| blocks.last())
            .contains(&Some(&block));
        other.name == value.name && other.bytes == value.bytes && !has_it
    };
    let index = values.iter().position(is_the_same).unwrap_or(values.len());
    if index == values.len() {
        values.push(value);
    }
    match fate {
        Fate::Kept => values[index].kept_in.push(block),
        Fate::Borrowing => values[index].borrowing_in.push(block),
        Fate::Offloaded => values[index].offloaded_in.push(block),
        Fate::Recomputed => values[index].remade_in.push(block),
    }
}

impl PlannedValue {
    fn new(name: String, of_weights: bool, bytes: u64) -> Self {
        Self {
            name,
            of_weights,
            bytes,
            kept_in: Vec::new(),
            borrowing_in: Vec::new(),
            offloaded_in: Vec::new(),
            remade_in: Vec::new(),
        }
    }
}

/// A linear layer's name within its block, as in `mlp.gate_proj+up_proj`.
fn module(layout: &Layout, weight: Parameter) -> String {
    // After `model.layers.N`.
    layout[weight].layer_name().splitn(4, '.').last().unwrap_or_default().to_owned()
}
