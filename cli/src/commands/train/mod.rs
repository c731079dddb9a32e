//! `fp8 train`

mod announce;
mod corpora;
mod earlier;
mod ending;
mod phases;

use fp8_models::{Mlflow, Progress, RunFolder, SharedReader, Trainer};

use self::announce::{announce_course, announce_example, announce_model};
pub use self::corpora::{Corpora, corpora};
use self::earlier::{asks_for_more, earlier_run, with_origin};
use self::ending::{Ending, Trained, finished_before};
pub use self::phases::run;
use crate::args::{RecipeChoice, StepArgs, TrainArgs};
use crate::console::Console;
use crate::course::{Past, course};
use crate::failure::{Failure, Result};
use crate::run_config::{self, RunConfig};

/// Where a run without `--out` makes its folder.
const RUNS: &str = "runs";

/// Takes a run as far as it goes this time. `read` keeps its data for a later run that has the same. `admit` may
/// refuse the config that the flags come to, before the run's folder changes.
pub fn attempt(
    args: &TrainArgs,
    read: &mut Option<Corpora>,
    admit: impl FnOnce(&RunConfig) -> Result<()>,
    console: &mut Console,
) -> Result<Ending> {
    args.mlflow.as_ref().map(|url| Mlflow::new(url, Vec::new())).transpose()?;
    let mut resumed = earlier_run(args, console)?;
    if let Some(folder) = &mut resumed
        && let Some(summary) = folder.outcome()?
    {
        if !asks_for_more(args, folder, &summary)? {
            return finished_before(args, folder, &summary);
        }
        folder.extend(summary.steps, console)?;
    }
    let done = resumed.as_ref().map_or(0, RunFolder::step);
    let (args, origin) = with_origin(args, done, console)?;
    let args = &args;
    let mut source = match resumed.as_ref().map(RunFolder::source).transpose()?.flatten() {
        Some(saved) => args.step.rope.apply(saved)?,
        None => args.step.source_from(origin.as_ref(), console)?,
    };
    if (done > 0 || origin.is_some()) && source.lora().is_none() && args.step.tuning.lora_rank.is_some() {
        return Err(Failure::input(
            "the checkpoint has no adapters; to add some, give its model to a new run as --model",
        ));
    }
    source.adopt_tokenizer(&args.data)?;
    let mut settings = args.step.settings(&mut source, console)?;
    source.check_base()?;
    if let Some(saved) = resumed.as_ref().and_then(RunFolder::global_batch)
        && !args.step.given.has("global_batch")
        && let ranks @ 2.. = console.ranks().count()
    {
        settings.global_batch = Some(saved);
        settings = args.step.deal(settings, ranks, console)?;
    }
    let mut reader = SharedReader::new(args.out.as_deref().unwrap_or(RUNS.as_ref()), &console.ranks());
    let corpora = read.take().map_or_else(|| corpora(args, &source, settings.seq_len, &mut reader, console), Ok)?;
    let (data, validation) = read.insert(corpora).clone();
    if data.seq_len() != settings.seq_len {
        let fitted = StepArgs { sequences: args.step.sequences.fitted_to(&data), ..args.step.clone() };
        settings = fitted.settings(&mut source, console)?;
    }
    settings.documents = data.documents_per_window();
    if data.has_rendered_chats() {
        source.stop_after_turns(console)?;
    }

    let stream = args.step.device.open(Some(settings.recipe), console)?;
    if done == 0 {
        settings = args.step.size_step(&stream, &source, settings, Some(&data))?;
    }
    settings = args.step.lay_out(&stream, &source, settings, console)?;
    let course = course(args, &source, &settings, &data, &Past::of(args.out.as_deref(), done, origin.as_ref())?)?;
    resumed.as_ref().map_or(Ok(()), |folder| folder.admit(&settings, &data, &course))?;
    settings.recipe = match args.out.as_ref().filter(|_| done > 0 && args.step.recipe == RecipeChoice::Auto) {
        Some(out) => {
            let recipe = run_config::chosen_recipe(out, &mut source)?;
            console.note(&format!("--recipe auto keeps {recipe}, in which the run was saved"));
            recipe
        }
        None => args.step.choose_recipe(&stream, &mut source, settings, console)?,
    };
    let mut trainer = Trainer::new(&stream, &source, settings, validation.as_ref(), console)?;
    let mut folder = None;
    if has_folder(args) {
        trainer.check_disk_space(args.out.as_deref().unwrap_or(RUNS.as_ref()), &course, done)?;
        let config = RunConfig::new(args, &source, &settings, trainer.state(), &course)?;
        admit(&config)?;
        let out = args.out.clone().map_or_else(|| RunFolder::new_path(RUNS.as_ref(), &console.ranks()), Ok)?;
        let folder = folder.insert(config.write(&out, resumed, console)?);
        folder.describe_data(&data, validation.as_ref())?;
        if let Some(origin) = origin {
            console.say(&format!("starting from {}, with its optimizer's state", origin.path().display()));
            folder.start_from(origin);
        }
        if let Some(url) = &args.mlflow {
            folder.track(Mlflow::new(url, config.texts())?);
        }
    }
    announce_model(args, &source, settings.recipe, &trainer, done > 0 || args.init_from.is_some(), console);
    announce_course(args, &settings, &data, &course, console);
    match &folder {
        None => console.say("note: without --data or --out, this is a demonstration, and its result is not saved"),
        Some(folder) if args.out.is_none() => {
            console.say(&format!("saving to {0}; --resume --out {0} goes on with it", folder.path().display()))
        }
        Some(_) => {}
    }
    announce_example(&data.example(&source)?, console);
    if done > 0 {
        console.say(&format!("resuming after step {done}"));
    }

    console.start_run(done, course.schedule.steps);
    console.signals.defer();
    let summary = trainer.train(&data, course, folder.as_mut(), console);
    console.end_run();
    let trained = Trained { summary: summary?, done, trainer, folder };
    trained.ending(args, &settings, &data, &course, &stream, console)
}

/// Only the demonstration on the manual has none.
fn has_folder(args: &TrainArgs) -> bool {
    let saves = ["save_every", "stop_at", "keep_best"].iter().any(|key| args.given.asks_for(key));
    args.out.is_some() || !args.data.is_empty() || args.init_from.is_some() || args.mlflow.is_some() || saves
}
