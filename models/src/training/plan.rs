//! What is decided before the first step, by running it on a device that only records.

use fp8_core::Recipe;
use fp8_host::{Detours, Device, Stream};

use super::health::Sampler;
use super::settings::{Settings, State};
use super::trainer::Trainer;
use crate::data::{Batch, Corpus};
use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::source::Source;

/// Below this width, quantizing the operands costs more than FP8 products save.
const NARROWEST_GAIN: usize = 1024;
/// What a GPU's libraries may still allocate for themselves once their kernels run.
const GPU_HEADROOM: u64 = 512 << 20;

#[derive(Clone, Copy, Debug)]
pub(super) struct Plan {
    pub state: State,
    pub peak_bytes: u64,
    /// The ops of a step that the device refuses as they are written.
    pub detours: Detours,
}

/// The plan with the state that was asked for, or else with the most precise one that fits.
pub(super) fn choose(
    stream: &Stream,
    source: &Source,
    settings: Settings,
    validation: Option<&Corpus>,
    progress: &mut dyn Progress,
) -> Result<Plan> {
    let device = stream.device();
    let rehearse = |state| rehearse(stream, source, settings, validation, state);
    let first = rehearse(settings.state.unwrap_or(State::Fp32))?;
    // Asked after the rehearsal, which has loaded the device's libraries.
    let room = room(device)?;
    let plan = if first.peak_bytes <= room {
        first
    } else {
        let small = if first.state == State::Bf16 { first } else { rehearse(State::Bf16)? };
        if settings.state.is_some() || small.peak_bytes > room {
            let refused = if settings.state.is_some() { first } else { small };
            return Err(too_large(device, room, source, refused, small));
        }
        let (needed, room) = (gib(first.peak_bytes), gib(room));
        progress.note(&format!("using --state bf16: fp32 would need {needed}, and {device} has {room} free"));
        small
    };
    if plan.detours.on_cpu > 0 {
        progress.note(&format!("{device} lacks some ops, which the CPU backend runs; `fp8 check` shows which"));
    }
    let (native, emulated) = (device.info().native_fp8.is_set(), plan.detours.emulated > 0);
    if let Some(note) = slowness(settings.recipe, &device.to_string(), native, emulated, source.config.hidden) {
        progress.note(&note);
    }
    Ok(plan)
}

/// Allocates and frees exactly as the run will, so that the same allocator reaches the same height.
fn rehearse(
    stream: &Stream,
    source: &Source,
    settings: Settings,
    validation: Option<&Corpus>,
    state: State,
) -> Result<Plan> {
    let recorder = stream.dry_run();
    let plan = Plan { state, peak_bytes: 0, detours: Detours::default() };
    let mut trainer = Trainer::empty(&recorder, source, settings, validation, plan)?;
    let batch = Batch { inputs: vec![0; settings.tokens()], targets: vec![0; settings.tokens()] };
    // Delayed scaling's first step has no history, and so other ops than the rest.
    for _ in 0..1 + usize::from(settings.recipe.is_delayed()) {
        // A step that measures its operands, and one that does not.
        trainer.sampler = Sampler::after(0, settings.health_every);
        (0..1 + usize::from(settings.health_every > 0)).try_for_each(|_| trainer.step(&batch, 0.0).map(drop))?;
    }
    let detours = recorder.detours();
    if let Some(corpus) = validation {
        // The first batch prepares the weights, the second is like every later one, and the last may be short.
        let windows = corpus.windows().min(2 * settings.batch + corpus.windows() % settings.batch);
        trainer.model.evaluate_first(windows, corpus, settings.batch, &mut ())?;
    }
    Ok(Plan { state, peak_bytes: recorder.device().memory().peak, detours })
}

/// The bytes that a run may reserve. A device that does not know its memory sets no limit here.
pub(crate) fn room(device: &Device) -> Result<u64> {
    let info = device.info();
    let headroom = if info.host_memory.is_set() { 0 } else { GPU_HEADROOM };
    Ok(if info.total_memory == 0 { u64::MAX } else { device.free_memory()?.saturating_sub(headroom) })
}

fn too_large(device: &Device, room: u64, source: &Source, refused: Plan, small: Plan) -> Error {
    let least_state = 4 * State::Bf16.dtype().bytes() * source.config.parameters();
    let remedy = if small.peak_bytes <= room {
        format!("--state bf16 fits ({})", gib(small.peak_bytes))
    } else if least_state < room {
        let state = if refused.state == State::Bf16 { "" } else { "use --state bf16, and " };
        format!("{state}lower --batch or --seq-len, raising --grad-accum to keep the step's size")
    } else {
        format!("weights, gradients and moments alone take {} in bf16, so use a smaller model", gib(least_state))
    };
    let (needed, state, room) = (gib(refused.peak_bytes), refused.state.name(), gib(room));
    Error::Input(format!("the run needs {needed} with --state {state}, and {device} has {room} free; {remedy}"))
}

/// Why `recipe` will be no faster than BF16, if it will not.
fn slowness(recipe: Recipe, device: &str, native_fp8: bool, emulated: bool, width: usize) -> Option<String> {
    let reason = if !recipe.is_fp8() {
        return None;
    } else if !native_fp8 {
        format!("{device} has no FP8 matrix units, so {recipe} is emulated with the same bytes")
    } else if emulated {
        format!("{device} lacks some of {recipe}'s products, so they are emulated with the same bytes")
    } else if width < NARROWEST_GAIN {
        format!("at a width of {width}, {recipe}'s quantizing costs more than its products save")
    } else {
        return None;
    };
    Some(format!("{reason}; expect it to be no faster than bf16"))
}

pub(crate) fn gib(bytes: u64) -> String {
    format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30))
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
