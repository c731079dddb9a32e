//! What a run says of itself before its first step.

use fp8_core::Recipe;
use fp8_models::{Corpus, Course, Schedule, Settings, Source, Trainer};
use indicatif::HumanCount;

use crate::args::TrainArgs;
use crate::console::{Console, gib};

pub fn announce_model(
    args: &TrainArgs,
    source: &Source,
    recipe: Recipe,
    trainer: &Trainer,
    is_resumed: bool,
    console: &Console,
) {
    let (model, weights) = (&args.step.model, HumanCount(source.config().parameters()));
    let origin = match source.is_pretrained() {
        true if is_resumed => "saved",
        true => "pretrained",
        false => "random",
    };
    let (state, peak) = (trainer.state().name(), gib(trainer.predicted_peak()));
    console.say(&format!(
        "training {model} ({weights} {origin} weights) in {recipe}, with {state} state, in {peak:.2} GiB"
    ));
    let trained = HumanCount(source.config().trainable_parameters());
    match source.lora() {
        Some((rank, alpha)) => {
            console.say(&format!("only adapters train: {trained} weights, with rank {rank} and alpha {alpha}"))
        }
        None if trained.0 < weights.0 => console.say(&format!("{trained} of them train, and the others are frozen")),
        None => {}
    }
}

pub fn announce_course(args: &TrainArgs, settings: &Settings, data: &Corpus, course: &Course, console: &Console) {
    let Settings { seq_len, batch, grad_accum, .. } = *settings;
    let (Schedule { steps, lr, warmup, .. }, tokens) = (course.schedule, HumanCount(data.tokens() as u64));
    let text = if args.data.is_empty() { "its own manual" } else { "data" };
    let micro_batches = settings.windows() / batch;
    console.say(&format!(
        "{steps} steps of {seq_len} x {batch} x {micro_batches} tokens at lr {lr:e}, on {tokens} tokens of {text}"
    ));
    let all_weights: f64 = args.data_weights.iter().sum();
    for ((name, source), weight) in data.sources().zip(&args.data_weights) {
        let share = weight / all_weights;
        let epochs = share * steps as f64 * settings.tokens() as f64 / source.tokens() as f64;
        console.say(&format!("  {:.1}% from {name}: about {epochs:.2} passes over it", 100.0 * share));
    }
    let sharing: usize =
        [settings.pipeline_ranks, settings.tensor_ranks, settings.context_ranks].into_iter().flatten().product();
    if let idle @ 1.. = grad_accum * console.ranks().count() / sharing - micro_batches {
        console
            .say(&format!("note: the micro-batches do not go round, so ranks idle through {idle} more in each step"));
    }
    if warmup > steps.saturating_add(course.schedule.schedule_offset.unwrap_or(0)) {
        console.say(&format!("note: the run ends within its --warmup of {warmup} steps, so it never reaches --lr"));
    }
}

/// Quoted, so that line ends show, and no character acts on the terminal.
pub fn announce_example(stretches: &[(String, bool)], console: &Console) {
    if !stretches.is_empty() {
        console.say("the first chat, as the model sees it:");
    }
    for (text, learned) in stretches {
        console.say(&format!("  {:7} {text:?}", if *learned { "learned" } else { "given" }));
    }
}
