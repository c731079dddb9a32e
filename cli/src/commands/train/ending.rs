//! What a run says when it has ended, as text and as JSON.

use std::path::{Path, PathBuf};

use fp8_core::Recipe;
use fp8_host::Stream;
use fp8_models::{Corpus, Course, Model, RunFolder, Sampling, Settings, Summary, Trainer};
use serde_json::{Value, json};

use crate::args::{TrainArgs, left_out_line};
use crate::console::{Console, gib, speed};
use crate::failure::{Failure, Result};
use crate::run_config;

const SAMPLE_PROMPT: &str = "The";

/// How one attempt at a run ended.
pub struct Ending {
    pub text: String,
    pub json: Value,
    pub finished: bool,
    /// The checkpoint of its last step, if it has a folder.
    pub last: Option<PathBuf>,
}

/// An attempt that has taken its steps.
pub struct Trained<'a> {
    pub summary: Summary,
    /// The steps of the attempts before it.
    pub done: u64,
    pub trainer: Trainer<'a>,
    pub folder: Option<RunFolder>,
}

impl Trained<'_> {
    pub fn ending(
        self,
        args: &TrainArgs,
        settings: &Settings,
        data: &Corpus,
        course: &Course,
        stream: &Stream,
        console: &Console,
    ) -> Result<Ending> {
        let Self { summary, done, trainer, folder } = self;
        let speed = speed(summary.tokens_per_s, summary.peak_share);
        let (steps, seconds) = (summary.steps - done, summary.seconds);
        let plural = if steps == 1 { "" } else { "s" };
        let mut text = format!("trained {steps} step{plural} in {seconds:.1} s at {speed}: loss {:.4}", summary.loss);
        text.extend(summary.val_loss.map(|loss| format!(", validation loss {loss:.4}{}", console.val_losses())));
        text.extend(left_out_line(data.summary().left_out));
        text.extend(best_line(&summary, course, folder.as_ref()));
        let mut json = console.with_sources(json!(summary));
        json["data"] = json!(data.summary());
        json["recipe"] = settings.recipe.name().into();
        json["state"] = trainer.state().name().into();
        json["peak_gib"] = gib(stream.device().memory().peak).into();
        json["predicted_peak_gib"] = gib(trainer.predicted_peak()).into();
        json["host_peak_gib"] = gib(stream.device().pinned_memory().peak).into();
        json["predicted_host_peak_gib"] = gib(trainer.predicted_host_peak()).into();
        let out = folder.as_ref().map(|folder| folder.path().to_owned());
        let last = folder.as_ref().map(|folder| folder.checkpoint_of(summary.steps));
        json["out"] = out.as_deref().map(Path::to_string_lossy).into();
        if let Some(out) = out.as_deref().filter(|_| !summary.finished) {
            text += &format!(
                "\nstopped after step {}; to go on: fp8 train --resume --out {}",
                summary.steps,
                for_a_shell(out)
            );
        } else if let Some(model) = folder.map(|folder| folder.model()) {
            text += &format!("\nsaved the {} in {}", kind_of(&model), model.display());
            json[kind_of(&model)] = model.to_string_lossy().into();
        }
        if args.data.is_empty() && summary.finished && stream.ranks().count() == 1 {
            let sample = sample(trainer.into_model(), settings)?;
            text += &format!("\n\nA sample of what it writes now:\n\n{sample}");
            json["sample"] = sample.into();
        }
        Ok(Ending { text, json, finished: summary.finished, last })
    }
}

/// A job that is queued again after its end must not fail, and one that asks for another run must not seem to succeed.
pub fn finished_before(args: &TrainArgs, folder: &RunFolder, summary: &Summary) -> Result<Ending> {
    let (steps, model, mut summary) = (summary.steps, folder.model(), *summary);
    summary.stopped_early = folder.has_run_out_of(args.given.count("patience"))?;
    let further =
        if summary.stopped_early { "more --patience extends it" } else { "more --steps or --epochs extend it" };
    if args.steps.is_some_and(|asked| asked < steps) {
        return Err(Failure::input(format!(
            "the run has finished, after {steps} steps; for a shorter one, change --out"
        )));
    }
    if let Some(out) = &args.out
        && let Some(flag) = run_config::changed_flag(args, out)?
    {
        let out = out.display();
        return Err(Failure::input(format!(
            "the run in {out} has finished with another {flag}; for a new one, change --out"
        )));
    }
    let mut json = json!(summary);
    (json["out"], json[kind_of(&model)]) = (folder.path().to_string_lossy().into(), model.to_string_lossy().into());
    Ok(Ending {
        text: format!("nothing to do: the run has finished, after {steps} steps; {further}"),
        json,
        finished: true,
        last: Some(folder.checkpoint_of(steps)),
    })
}

/// For the summary of a run that goes by its validation loss.
fn best_line(summary: &Summary, course: &Course, folder: Option<&RunFolder>) -> Option<String> {
    let (step, loss) =
        summary.best_step.zip(summary.best_val_loss).filter(|_| course.keep_best || summary.stopped_early)?;
    let mut line = format!("\nthe lowest validation loss was {loss:.4}, after step {step}");
    line.extend(
        folder
            .filter(|_| course.keep_best)
            .map(|folder| format!(", and is kept in {}", folder.best_checkpoint().display())),
    );
    line.extend(summary.stopped_early.then(|| format!("; --patience has ended the run after step {}", summary.steps)));
    Some(line)
}

/// What the folder of a run's `result` holds.
fn kind_of(result: &Path) -> &'static str {
    if result.ends_with("adapter") { "adapter" } else { "model" }
}

fn for_a_shell(path: &Path) -> String {
    let text = path.to_string_lossy();
    let is_plain = text.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// What `fp8 generate` would write.
fn sample(model: Model, settings: &Settings) -> Result<String> {
    let model = if settings.recipe.is_fp8() { model.with_recipe(Recipe::Bf16) } else { model };
    let (mut sampling, mut text) = (Sampling::default(), SAMPLE_PROMPT.to_owned());
    sampling.seed = settings.seed;
    model.generate(SAMPLE_PROMPT, sampling, |piece| text += piece)?;
    // A model that has barely trained writes bytes that a terminal would act on.
    Ok(text.replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "\u{FFFD}"))
}
