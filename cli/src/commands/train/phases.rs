//! Takes a job through the phases of its config.

use std::path::{self, Path, PathBuf};

use fp8_models::{Needs, RunFolder};

use super::attempt;
use super::corpora::read_options;
use super::ending::Ending;
use crate::args::TrainArgs;
use crate::command_line::Phase;
use crate::console::Console;
use crate::failure::{Failure, Result};
use crate::run_config;

/// Takes the run of `args`, and then each of the later `phases`, in a folder within that run's.
pub fn run(args: &TrainArgs, phases: &[Phase], console: &mut Console) -> Result<()> {
    if !phases.is_empty() && args.out.is_none() {
        return Err(Failure::input("a config with phases needs a folder for them; give --out"));
    }
    if let Some(out) = args.out.as_deref().filter(|_| !phases.is_empty()) {
        check_ahead(out, args.resume, phases, console)?;
    }
    let (mut current, mut phases) = (args.clone(), (2..).zip(phases).peekable());
    loop {
        let Ending { mut text, json, finished, last } = attempt(&current, &mut None, |_| Ok(()), console)?;
        if !finished && phases.peek().is_some() {
            text += "\nwith the same --config, the later phases follow";
        }
        console.result(&text, json);
        let has_more = !finished || phases.peek().is_some();
        if has_more && console.ranks().any(console.signals.received())? {
            return Err(Failure::stopped());
        }
        let (Some((number, phase)), Some(last), Some(first), true) = (phases.next(), last, &args.out, finished) else {
            return Ok(());
        };
        // Ranks keep their device, and the next plan must find its memory free.
        console.joined.iter().try_for_each(|stream| stream.device().reserve(0))?;
        console.say(&format!("phase {number}"));
        current = phase.args(&last, &folder_of(number, first), console)?;
    }
}

fn folder_of(number: usize, first: &Path) -> PathBuf {
    first.join(format!("phase-{number}"))
}

/// Refuses now a path that a later phase would refuse after days. The `first` run has that folder.
fn check_ahead(first: &Path, resume: bool, phases: &[Phase], console: &Console) -> Result<()> {
    if !resume {
        RunFolder::check(first)?;
    }
    let mut earlier_folders = vec![first.to_owned()];
    for (number, phase) in (2..).zip(phases) {
        let args = phase.own_args();
        let out = args.out.clone().unwrap_or_else(|| folder_of(number, first));
        let in_phase = |error| {
            let failure = Failure::from(error);
            Failure { message: format!("phase {number}: {}", failure.message), ..failure }
        };
        if !(resume && out.is_dir()) {
            RunFolder::check(&out).map_err(in_phase)?;
        }
        // A phase that has begun is next or has finished, and then its data may be gone.
        if !run_config::has_saved(&out) {
            needs(&args, &earlier_folders).check(&console.ranks()).map_err(in_phase)?;
        }
        earlier_folders.push(out);
    }
    Ok(())
}

/// What a phase names itself, but for a tokenizer or template that the runs in `earlier_folders` are yet to save.
fn needs(args: &TrainArgs, earlier_folders: &[PathBuf]) -> Needs {
    let absolute = |path: &Path| path::absolute(path).unwrap_or_else(|_| path.into());
    let is_given =
        |name: &String| !earlier_folders.iter().any(|folder| absolute(name.as_ref()).starts_with(absolute(folder)));
    let data = [args.data.clone(), args.val.clone()].into_iter().zip(read_options(args));
    Needs {
        data: data.filter(|(paths, _)| !paths.is_empty()).collect(),
        tokenizer: args.step.tokenizer.clone().filter(is_given),
        chat_template: args.step.template.chat_template.clone().filter(is_given),
    }
}
