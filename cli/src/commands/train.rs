//! `fp8 train`

use std::path::{Path, PathBuf};

use fp8_core::Recipe;
use fp8_models::{Corpus, Course, Model, RunFolder, Sampling, Schedule, Settings, Source, State, Trainer};
use indicatif::HumanCount;
use serde_json::json;

use crate::args::TrainArgs;
use crate::console::{Console, gib, speed};
use crate::device::is_plugin;
use crate::failure::{Failure, Result};

/// The pages of the project's manual.
const MANUAL: &[&str] = include!(concat!(env!("OUT_DIR"), "/manual.rs"));
/// The default length of a run from random weights on the manual: about a minute for `tiny` on two cores.
const MANUAL_STEPS: u64 = 500;
const SAMPLE_PROMPT: &str = "The";

pub fn run(args: &TrainArgs, console: &mut Console) -> Result<()> {
    args.out.as_deref().map_or(Ok(()), RunFolder::check)?;
    let source = args.step.source(console)?;
    let settings = args.step.settings(&source, console)?;
    let mut read = |paths: &[PathBuf]| match paths {
        [] => Ok(None),
        _ => Corpus::read(paths, &source, settings.seq_len, console).map(Some),
    };
    let (data, validation) = (read(&args.data)?, read(&args.val)?);
    let data = match data {
        Some(data) => data,
        None => Corpus::from_documents("the built-in manual", MANUAL, &source, settings.seq_len, console)?,
    };
    let course = course(args, &source, &settings, &data)?;

    let stream = args.step.device.open(Some(settings.recipe), console)?;
    let mut trainer = Trainer::new(&stream, &source, settings, validation.as_ref(), console)?;
    let create =
        |out| Ok::<_, Failure>(RunFolder::create(out, &config_text(args, &settings, trainer.state(), &course)?)?);
    let mut folder = args.out.as_deref().map(create).transpose()?;
    announce(args, &source, &settings, &trainer, &data, &course, console);

    console.start_run(course.schedule.steps);
    let summary = trainer.train(&data, course, folder.as_mut(), console)?;

    let speed = speed(summary.tokens_per_s, summary.peak_share);
    let mut text =
        format!("trained {} steps in {:.1} s at {speed}: loss {:.4}", summary.steps, summary.seconds, summary.loss);
    text.extend(summary.val_loss.map(|loss| format!(", validation loss {loss:.4}")));
    let mut json = json!(summary);
    json["recipe"] = settings.recipe.name().into();
    json["state"] = trainer.state().name().into();
    json["peak_gib"] = gib(stream.device().memory().peak).into();
    json["predicted_peak_gib"] = gib(trainer.predicted_peak()).into();
    if let Some(model) = folder.map(|folder| folder.model()) {
        text += &format!("\nsaved the model in {}", model.display());
        json["model"] = model.to_string_lossy().into();
    }
    if args.data.is_empty() {
        let sample = sample(trainer.into_model(), &settings)?;
        text += &format!("\n\nA sample of what it writes now:\n\n{sample}");
        json["sample"] = sample.into();
    }
    console.result(&text, json);
    Ok(())
}

fn course(args: &TrainArgs, source: &Source, settings: &Settings, data: &Corpus) -> Result<Course> {
    if args.eval_every.is_some() && args.val.is_empty() {
        return Err(Failure::input("--eval-every has nothing to validate on; give --val"));
    }
    if args.epochs.is_some_and(|epochs| !(epochs > 0.0 && epochs.is_finite())) {
        return Err(Failure::input("--epochs must be a number above 0"));
    }
    let steps = match (args.steps, args.epochs) {
        (Some(steps), _) => steps,
        (None, None) if args.data.is_empty() && !source.is_pretrained() => MANUAL_STEPS,
        (None, epochs) => (epochs.unwrap_or(1.0) * data.windows() as f64 / settings.windows() as f64).ceil() as u64,
    };
    let mut schedule = Schedule::new(steps, args.lr.unwrap_or_else(|| source.default_lr()));
    schedule.min_lr = args.min_lr.unwrap_or(schedule.min_lr);
    schedule.warmup = args.warmup.unwrap_or(schedule.warmup);
    schedule.decay = args.schedule.unwrap_or(schedule.decay);
    let mut course = Course::new(schedule);
    (course.shuffle, course.eval_every) = (!args.no_shuffle, args.eval_every);
    course.check()?;
    Ok(course)
}

fn announce(
    args: &TrainArgs,
    source: &Source,
    settings: &Settings,
    trainer: &Trainer,
    data: &Corpus,
    course: &Course,
    console: &Console,
) {
    let (model, weights) = (&args.step.model, HumanCount(source.config().parameters()));
    let origin = if source.is_pretrained() { "pretrained" } else { "random" };
    let (recipe, state, peak) = (settings.recipe, trainer.state().name(), gib(trainer.predicted_peak()));
    console.say(&format!(
        "training {model} ({weights} {origin} weights) in {recipe}, with {state} state, in {peak:.2} GiB"
    ));
    let Settings { seq_len, batch, grad_accum, .. } = settings;
    let (Schedule { steps, lr, .. }, tokens) = (course.schedule, HumanCount(data.tokens() as u64));
    let text = if args.data.is_empty() { "its own manual" } else { "data" };
    console.say(&format!(
        "{steps} steps of {seq_len} x {batch} x {grad_accum} tokens at lr {lr:e}, on {tokens} tokens of {text}"
    ));
    if args.out.is_none() {
        console.say("note: without --out, the result is not saved");
    }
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

/// The config that repeats the run from any folder: every default is spelled out, and every path is absolute.
fn config_text(args: &TrainArgs, settings: &Settings, state: State, course: &Course) -> Result<String> {
    let absolute = |path: &Path| match std::path::absolute(path).ok().and_then(|path| path.to_str().map(str::to_owned))
    {
        Some(path) => Ok(path),
        None => {
            Err(Failure::input(format!("{} is not UTF-8, so config.toml cannot hold it; rename it", path.display())))
        }
    };
    let name_or_path =
        |name: &str, is_path: bool| if is_path { absolute(Path::new(name)) } else { Ok(name.to_owned()) };
    let paths = |paths: &[PathBuf]| match paths {
        [] => Ok(None),
        _ => paths.iter().map(|path| absolute(path)).collect::<Result<Vec<_>>>().map(Some),
    };
    let (step, device, schedule) = (&args.step, &args.step.device.device, course.schedule);
    let keys = json!({
        "model": name_or_path(&step.model, !Source::is_preset(&step.model) && Path::new(&step.model).exists())?,
        "tokenizer": step.tokenizer.as_ref().map(|name| name_or_path(name, Path::new(name).exists())).transpose()?,
        "data": paths(&args.data)?,
        "val": paths(&args.val)?,
        "recipe": settings.recipe.name(),
        "state": state.name(),
        "seq_len": settings.seq_len,
        "batch": settings.batch,
        "grad_accum": settings.grad_accum,
        "steps": schedule.steps,
        "lr": schedule.lr,
        "min_lr": schedule.min_lr,
        "warmup": schedule.warmup,
        "schedule": schedule.decay.name(),
        "weight_decay": settings.weight_decay,
        "betas": settings.betas,
        "clip": settings.clip,
        "seed": settings.seed,
        "eval_every": course.eval_every,
        "no_shuffle": !course.shuffle,
        "backend": name_or_path(&device.backend, is_plugin(&device.backend))?,
        "flavor": device.flavor.map(|flavor| flavor.to_string()),
        "deterministic": device.deterministic,
        "plain": device.plain,
        "no_fuse": step.device.no_fuse,
    });
    let mut text = String::from("# To repeat this run: fp8 train --config THIS_FILE --out NEW_FOLDER\n");
    for (key, value) in keys.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        let value = toml::Value::try_from(value)
            .map_err(|cause| Failure::input(format!("`{key}` cannot be {value}: {cause}")))?;
        text += &format!("{key} = {value}\n");
    }
    Ok(text)
}
