//! The run that this one resumes or starts from.

use fp8_data::files::partial;
use fp8_models::{Origin, Progress, RunFolder, Summary, read_metrics};

use super::has_folder;
use crate::args::TrainArgs;
use crate::console::Console;
use crate::course::ROUNDING_ERROR;
use crate::failure::{Failure, Result};
use crate::run_config;

/// The run to resume, if there is one. Otherwise `--out` is free for a new one.
pub fn earlier_run(args: &TrainArgs, console: &mut Console) -> Result<Option<RunFolder>> {
    if has_folder(args) {
        console.signals.catch()?;
    }
    let Some(out) = &args.out else {
        return if args.resume { Err(Failure::input("--resume needs the run's folder; give --out")) } else { Ok(None) };
    };
    let resumed = args.resume.then(|| RunFolder::resume(out, &console.ranks(), console)).transpose()?.flatten();
    match resumed {
        Some(_) => run_config::check_model(args, out)?,
        None => RunFolder::check(out)?,
    }
    // Ranks that were killed before their first step have left their tokens.
    if resumed.is_none() && console.rank() == Some(0) {
        _ = partial::sweep(out);
    }
    if args.resume && resumed.is_none() {
        console.note(&format!("{} has no run to resume, so a new one starts", out.display()));
    }
    Ok(resumed)
}

/// Whether the flags make a run that has finished longer.
pub fn asks_for_more(args: &TrainArgs, folder: &RunFolder, summary: &Summary) -> Result<bool> {
    if folder.has_run_out_of(args.given.count("patience"))? {
        return Ok(false);
    }
    let Some(asked) = args.epochs else { return Ok(args.steps.is_some_and(|asked| asked > summary.steps)) };
    let mut epochs_per_step = f64::INFINITY;
    read_metrics(folder.path(), |line| {
        epochs_per_step =
            line["epoch"].as_f64().zip(line["step"].as_f64()).map_or(epochs_per_step, |(epoch, step)| epoch / step);
    })?;
    // Epochs were rounded up to whole steps, so only a number beyond rounding errors asks for more.
    Ok(asked > epochs_per_step * summary.steps as f64 * (1.0 + ROUNDING_ERROR))
}

/// The checkpoint that a phase starts from unless it has `done` steps of its own, and the flags with that very checkpoint
/// as `--init-from`, since its run may save newer ones.
pub fn with_origin(args: &TrainArgs, done: u64, console: &mut Console) -> Result<(TrainArgs, Option<Origin>)> {
    let mut args = args.clone();
    if let Some(out) = args.out.as_ref().filter(|_| done > 0) {
        args.init_from = run_config::origin_of(out)?;
        return Ok((args, None));
    }
    let Some(path) = &args.init_from else { return Ok((args, None)) };
    let mut origin = Origin::open(path, &console.ranks(), console)?;
    run_config::check_origin(&args, &origin)?;
    if run_config::keeps_data(&args, &origin)? {
        origin.keep_data();
    }
    args.init_from = Some(origin.path().into());
    Ok((args, Some(origin)))
}
