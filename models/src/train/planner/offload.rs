//! Offload: how much of the host's memory a run may pin, and whether it is faster for doing so.

use fp8_host::LinkRates;
use fp8_nn::mesh::Mesh;
use fp8_nn::params::StateOnHost;
use fp8_nn::pipeline::Schedule;
use fp8_nn::recompute::Offload;

use super::{Effort, Fit, Plan, Planner};
use crate::device_memory::{free_on_host, gib};
use crate::error::Result;
use crate::progress::Progress;
use crate::setting::{GLOBAL_BATCH, GRAD_ACCUM, HOST_MEMORY};
use crate::train::config::{Settings, State};

/// The share of the host's free memory that the ranks of a machine pin by default.
const SAFE_SHARE: f64 = 0.8;
/// What a rank leaves free in any case: for its data, the weights on their way in or out, and compilers.
const HOST_HEADROOM: u64 = 2 << 30;
/// The share of a step that offload must save in a run that fits without it, since the estimate may be off by some.
const LEAST_GAIN: f64 = 0.05;
/// The same for offloading more of the state.
const LEAST_FURTHER_GAIN: f64 = 0.01;
/// A state that frees less than one in so many of the device's bytes is offloaded only to fit, which spares its dry runs.
const SMALLEST_STATE: u64 = 32;
/// The share of a step above which a run is told what the copies of its state take.
const NOTABLE_SHARE: f64 = 0.1;
/// The bytes a second that PCIe 5 moves in both directions at once. Each earlier generation has half.
const PCIE_5: f64 = 48e9;
const EARLIER_GENERATIONS: f64 = 4.0;
/// The share of a rate that a link must reach to count as having it.
const NEARLY: f64 = 0.95;
/// The peak in BF16 of the H100, whose clock plans go by. Cards with less than half of it mostly have PCIe 4.
const H100_PEAK: f64 = 989e12;
/// The share of the host's room that activations are planned to fill, where they do not leave in the order of a stack.
const ROOM_WITH_GAPS: f64 = 0.8;

/// The bytes a second between the host and a card that is not there, given its `peak` in BF16.
pub(super) fn assumed_link_rate(peak: f64) -> f64 {
    if peak < H100_PEAK / 2.0 { PCIE_5 / 2.0 } else { PCIE_5 }
}

/// The generations of PCIe by which a link of this `rate` is behind, in quarters so that its plans repeat. A step that waits
/// for copies loses more than one that recomputes a little too much, so this errs on the slow side.
fn generations_behind(rate: f64) -> f64 {
    ((4.0 * (NEARLY * PCIE_5 / rate).log2()).ceil() / 4.0).clamp(0.0, EARLIER_GENERATIONS)
}

impl Planner<'_, '_> {
    /// The [plan](Self::plan), with its memory reserved. If the system will not pin what seemed free, it is one that does
    /// not offload.
    pub fn plan_and_reserve(self, progress: &mut dyn Progress) -> Result<Plan> {
        let device = self.stream.device();
        // What an earlier run has left pinned would count as used.
        device.reserve_pinned(0)?;
        let plan = self.plan(progress)?;
        device.reserve(plan.peak_bytes)?;
        if plan.choices.offload.room == 0 {
            return Ok(plan);
        }
        let failure = device.reserve_pinned(plan.host_bytes).err();
        if !self.stream.ranks().any(failure.is_some())? {
            return Ok(plan);
        }
        if let Some(error) = failure {
            progress.warn(&format!("{error}; planning without offload, though a lower {HOST_MEMORY} may work"));
        }
        device.reserve(0)?;
        Self { settings: Settings { host_memory: Some(0), ..self.settings }, ..self }.plan_and_reserve(progress)
    }

    /// A plan that offloads, if nothing fits `on_device` or if it is clearly faster. Several ranks share the links to their
    /// host with each other and with the network, so they offload only to fit.
    pub fn with_offload(self, state: State, on_device: Fit) -> Result<Fit> {
        // The seconds that a step must stay under, and those that none can.
        let (mut to_beat, mut least) = (f64::INFINITY, 0.0);
        if let Ok(plan) = &on_device {
            if self.stream.ranks().count() > 1 || !plan.choices.is_traced() {
                return Ok(on_device);
            }
            let [planned, fastest] = self.step_seconds(plan)?;
            (to_beat, least) = ((1.0 - LEAST_GAIN) * planned, fastest);
        }
        let room = if least < to_beat { self.host_room()? } else { 0 };
        let Some(link) = (room > 0).then(|| self.link()).transpose()?.flatten() else { return Ok(on_device) };
        let mut best = on_device;
        for on_host in StateOnHost::ALL {
            let state_bytes = self.state_bytes_on_host(state, on_host);
            if state_bytes > room || least + state_bytes as f64 * link.duplex_seconds_per_byte >= to_beat {
                break;
            }
            if best.is_ok() && on_host.has_moments() && state_bytes < self.room()? / SMALLEST_STATE {
                continue;
            }
            let offload = self.offload(on_host, room, link);
            match (self.fit_offloading(Effort::Exact, state, offload)?, &mut best) {
                (Ok(plan), _) => {
                    let (plan, [planned, fastest]) = self.with_the_better_packing(plan)?;
                    if planned < to_beat {
                        (best, to_beat, least) = (Ok(plan), (1.0 - LEAST_FURTHER_GAIN) * planned, fastest);
                    }
                }
                // Any less was refused for the host's sake.
                (Err(needed), Err(so_far)) if needed > self.room()? => *so_far = needed.min(*so_far),
                _ => {}
            }
        }
        Ok(best)
    }

    /// With so much of the `state` on the host, and `room` to pin. QK-clip may change weights after their update.
    pub fn offload(self, state: StateOnHost, room: u64, link: Offload) -> Offload {
        Offload { state, room, leaves_weights: state.has_weights() && self.settings.qk_clip == 0.0, ..link }
    }

    /// The `plan`, or the one that offloads the largest values first if that is faster, with its [`Self::step_seconds`].
    fn with_the_better_packing(self, plan: Plan) -> Result<(Plan, [f64; 2])> {
        let seconds @ [planned, fastest] = self.step_seconds(&plan)?;
        if planned - self.state_seconds(&plan) > fastest / (1.0 - LEAST_GAIN)
            && let offload = (Offload { largest_first: true, ..plan.choices.offload })
            && let Ok(other) = self.fit_offloading(Effort::Exact, plan.state, offload)?
            && let others = self.step_seconds(&other)?
            && others[0] < planned
        {
            return Ok((other, others));
        }
        Ok((plan, seconds))
    }

    /// Says so if a step is too short for the copies of its state to be a small part of it.
    pub(super) fn slowness_of_state(self, plan: &Plan) -> Result<Option<String>> {
        if !plan.choices.offload.state.has_moments() {
            return Ok(None);
        }
        let share = self.state_seconds(plan) / self.step_seconds(plan)?[0];
        let remedy = format!("a larger {GRAD_ACCUM} or {GLOBAL_BATCH} makes that less");
        Ok((share > NOTABLE_SHARE)
            .then(|| format!("copying the offloaded state takes about {:.0}% of a step; {remedy}", 100.0 * share)))
    }

    /// A plan that offloads only if nothing else fits.
    pub(super) fn fit_somehow(self, state: State) -> Result<Fit> {
        let on_device = self.fit(state)?;
        if on_device.is_ok() { Ok(on_device) } else { self.with_offload(state, on_device) }
    }

    /// The most of the state that the host has room for.
    pub(super) fn most_on_host(self, state: State) -> Result<StateOnHost> {
        let room = self.host_room()?;
        let has_room = |&on_host: &StateOnHost| self.state_bytes_on_host(state, on_host) < room;
        Ok(StateOnHost::ALL.into_iter().rfind(has_room).unwrap_or_default())
    }

    /// About how long the blocks and the state's copies take in a step of the slowest rank: as planned, and on a device with
    /// room for everything.
    pub(super) fn step_seconds(self, plan: &Plan) -> Result<[f64; 2]> {
        let (offload, micro_batches, mut seconds) = (plan.choices.offload, self.settings.grad_accum, [0f64; 2]);
        for (later, stage) in plan.stages().enumerate() {
            let stream = &self.on_stage(self.stream.ranks().rank() / self.stage_ranks() + later);
            let choices = match stage.choices.is_traced() {
                true => stage.choices.clone(),
                false => Planner { stream, ..self }.offloading_order(plan.state, offload)?.without(0),
            };
            seconds[0] = seconds[0].max(choices.step_seconds(micro_batches));
            seconds[1] = seconds[1].max(choices.least_step_seconds(micro_batches));
        }
        seconds[0] += self.state_seconds(plan);
        Ok([self.most_of_any_rank(seconds[0])?, self.most_of_any_rank(seconds[1])?])
    }

    fn state_seconds(self, Plan { state, choices, .. }: &Plan) -> f64 {
        self.state_bytes_on_host(*state, choices.offload.state) as f64 * choices.offload.duplex_seconds_per_byte
    }

    fn most_of_any_rank(self, number: f64) -> Result<f64> {
        Ok(self.stream.ranks().each(number.to_bits())?.into_iter().map(f64::from_bits).fold(0.0, f64::max))
    }

    /// Of a rank's even share.
    pub(super) fn state_bytes_on_host(self, state: State, on_host: StateOnHost) -> u64 {
        let config = &self.source.config;
        let moments = if on_host.has_moments() { self.settings.optimizer.moments(config) } else { 0 };
        let weights = if on_host.has_weights() { config.trainable_parameters() } else { 0 };
        moments.saturating_add(weights).saturating_mul(state.dtype().bytes()) / self.stream.ranks().count() as u64
    }

    /// The bytes that each rank may pin. A card that is not there has what it is given.
    pub fn host_room(self) -> Result<u64> {
        let (device, ranks) = (self.stream.device(), self.stream.ranks());
        let free = || free_on_host() / ranks.count().min(self.settings.machine_ranks).max(1) as u64;
        let room = match self.settings.host_memory {
            Some(given) if given == 0 || device.is_absent() => given,
            Some(given) => given.min(free().saturating_sub(HOST_HEADROOM)),
            None if device.info().host_memory.is_set() => 0,
            None => {
                let free = free();
                ((SAFE_SHARE * free as f64) as u64).min(free.saturating_sub(HOST_HEADROOM))
            }
        };
        Ok(ranks.each(room)?.into_iter().fold(u64::MAX, u64::min))
    }

    /// Those of the slowest rank's link to its host, unless the backend cannot pin memory. A GPU's link is timed.
    pub(super) fn link_rates(self) -> Result<Option<LinkRates>> {
        let (device, both) = (self.stream.device(), |rate| LinkRates { one_way: rate, duplex: rate });
        let reached = match device.is_absent() {
            true => Some(both(assumed_link_rate(self.peak()))),
            false => {
                device.link_rates()?.map(|own| if device.info().host_memory.is_set() { both(PCIE_5) } else { own })
            }
        };
        let slowest = |rate: Option<f64>| -> Result<_> {
            let most_behind = self.most_of_any_rank(rate.map_or(f64::INFINITY, generations_behind))?;
            Ok(most_behind.is_finite().then(|| PCIE_5 / most_behind.exp2()))
        };
        let (one_way, duplex) = (slowest(reached.map(|own| own.one_way))?, slowest(reached.map(|own| own.duplex))?);
        Ok(one_way.zip(duplex).map(|(one_way, duplex)| LinkRates { one_way, duplex }))
    }

    /// That link on the clock of the traces. A slower card hides more bytes behind the same work.
    fn link(self) -> Result<Option<Offload>> {
        let Some(LinkRates { one_way, duplex }) = self.link_rates()? else { return Ok(None) };
        let clock = self.most_of_any_rank(self.peak() / H100_PEAK)?;
        Ok(Some(Offload {
            seconds_per_byte: clock / one_way,
            duplex_seconds_per_byte: clock / duplex,
            ..Offload::default()
        }))
    }

    fn peak(self) -> f64 {
        Some(self.stream.device().info().peak_bf16).filter(|&peak| peak > 0.0).unwrap_or(H100_PEAK)
    }

    /// The part of so many `bytes` on the host that the activations of one micro-batch may take.
    pub(super) fn share_of_a_micro_batch(self, mesh: &Mesh, bytes: u64) -> u64 {
        let stages = mesh.stages(self.source.config.layers()).len();
        let schedule = Schedule { ranks: mesh.pipeline.count(), stages, micro_batches: self.settings.grad_accum };
        match (bytes, mesh.pipeline.count() > 1 || mesh.overlaps_micro_batches()) {
            (0, _) | (_, false) => bytes,
            // A forward pass may run beside the backward pass that frees its room.
            _ => (ROOM_WITH_GAPS * bytes as f64 / (schedule.most_in_flight(mesh.pipeline.rank()) + 1.0)) as u64,
        }
    }

    /// Says how much more of the host's memory would let the run fit, if any would.
    pub(super) fn lack_on_host(self, state: State) -> Result<Option<String>> {
        let (given, room) = (self.settings.host_memory, self.host_room()?);
        let is_wanted = given.map_or(!self.stream.device().info().host_memory.is_set(), |given| given > 0);
        let Some(link) = is_wanted.then(|| self.link()).transpose()?.flatten() else { return Ok(None) };
        let (config, Settings { seq_len, batch, recipe, .. }) = (&self.source.config, self.settings);
        let inputs = (config.layers() * batch * seq_len * config.hidden) as u64 * recipe.activations().bytes();
        for on_host in StateOnHost::ALL {
            // The shares of ranks are not quite even.
            let enough = self.state_bytes_on_host(state, on_host) * 65 / 64 + inputs;
            if enough > room && self.fit_offloading(Effort::Exact, state, self.offload(on_host, enough, link))?.is_ok()
            {
                let limit = match given == Some(room) {
                    true => format!("{HOST_MEMORY} allows {}", gib(room)),
                    false => format!("the host can spare {}", gib(room)),
                };
                return Ok(Some(format!(
                    "it would fit by offloading to {} of the host's memory, and {limit}",
                    gib(enough)
                )));
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_is_taken_for_hardly_faster_than_it_is() {
        let taken = |rate: f64| (PCIE_5 / generations_behind(rate * 1e9).exp2() / 1e9).round();
        assert_eq!(
            [450.0, 55.0, 46.0, 45.0, 26.0, 24.0, 22.0, 1.0].map(taken),
            [48.0, 48.0, 48.0, 40.0, 24.0, 24.0, 20.0, 3.0]
        );
    }
}
