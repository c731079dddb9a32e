//! Where the flags of a run come from: the command line, its config, and the run that it resumes or starts from.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{ArgMatches, Command, CommandFactory, Parser};
use fp8_models::{Origin, RunFolder};

use crate::args::{self, Cli, TrainArgs};
use crate::config_file::{self, Line, PHASE, file_flags, keys};
use crate::console::Console;
use crate::failure::{Failure, Result};
use crate::run_config::{self, NOT_SAVED, RunConfig};

/// Keys that a phase does not take from the run that it starts from: the checkpoint has them, or `course` derives them.
/// That run may be another's, whose MLflow server must get neither our figures nor our credentials.
const NOT_INHERITED: [&str; 15] = [
    "mlflow",
    "init_from",
    "adapter",
    "tokenizer",
    "chat_template",
    "rope_theta",
    "rope_scaling",
    "steps",
    "lr",
    "min_lr",
    "warmup",
    "schedule",
    "decay_start",
    "decay_share",
    "schedule_offset",
];
/// Nor these, if it has the key before them.
const NOT_INHERITED_WITH: [(&str, &[&str]); 4] = [
    (
        "data",
        &[
            "data_weights",
            "val",
            "val_fraction",
            "field",
            "drop_keys",
            "skip_bad_rows",
            "eval_every",
            "patience",
            "keep_best",
        ],
    ),
    ("grad_accum", &["global_batch"]),
    ("global_batch", &["grad_accum"]),
    ("no_balance", &["aux_loss"]),
];

/// What the process was asked to do.
pub struct CommandLine {
    pub cli: Cli,
    /// All of it as flags, those of config files included.
    pub arguments: Vec<OsString>,
    pub phases: Vec<Phase>,
}

/// A `[[phase]]` of a config: a run that starts from the one before it.
pub struct Phase {
    /// Its own keys, and the flags that hold for the whole job.
    flags: Vec<OsString>,
    /// The names of those keys.
    settled: Vec<String>,
}

/// The process's arguments, over those of the file that they name, over those of the run that they resume or start from. Bad
/// flags and `--help` end the process.
pub fn parse(console: &mut Console) -> Result<CommandLine> {
    let (mut arguments, root): (Vec<OsString>, _) = (env::args_os().collect(), built());
    let (run, mut settled, mut phases) = (root.find_subcommand("train").unwrap_or(&root), Vec::new(), Vec::new());
    let (command, given) = subcommand(&root, &arguments);
    if let Some(path) = named_config(&given) {
        let mut lines = run_config::read_any(&path)?;
        let has_phases = lines.extract_if(.., |(_, key, _)| key == PHASE).count() > 0;
        arguments.extend(file_flags((&path, lines), command, run, &given, &mut settled, console)?);
        if has_phases && std::ptr::eq(command, run) {
            phases = phases_of(&path, run, &subcommand(&root, &arguments).1, console)?;
        } else if has_phases {
            console.say(&format!("note: this command takes only the first phase of {}", path.display()));
        }
    }
    add_saved_flags(&root, &mut arguments, settled, console)?;
    Ok(CommandLine { cli: Cli::parse_from(&arguments), arguments, phases })
}

fn built() -> Command {
    let mut root = Cli::command();
    root.build();
    root
}

/// Checks them all now, so that no job finds a bad key after days. `given` are the flags of the `run` before them.
fn phases_of(path: &Path, run: &Command, given: &ArgMatches, console: &mut Console) -> Result<Vec<Phase>> {
    let is_shared = |key: &str| key == "mlflow" || NOT_SAVED.contains(&key) && !["epochs", "stop_at"].contains(&key);
    let mut shared = Vec::new();
    for arg in keys(run).filter(|arg| is_shared(arg.get_id().as_str())) {
        let (id, flag) = (arg.get_id().as_str(), format!("--{}", arg.get_long().unwrap_or_default()));
        if given.value_source(id) == Some(ValueSource::CommandLine) {
            let value = given.get_raw(id).into_iter().flatten().filter(|_| arg.get_action().takes_values());
            shared.extend([OsString::from(flag)].into_iter().chain(value.map(OsString::from)));
        }
    }
    let phase = |lines: Vec<Line>| {
        let mut settled = Vec::new();
        let is_the_jobs = |key: &str| is_shared(key) || ["init_from", "model", "adapter", "stop_at"].contains(&key);
        if let Some((line, key, _)) = lines.iter().find(|(_, key, _)| is_the_jobs(&key.replace('-', "_"))) {
            let problem = format!("`{key}` belongs to the whole job; put it above the first [[{PHASE}]]");
            return Err(Failure::input(format!("{}:{line}: {problem}", path.display())));
        }
        let none = run.clone().get_matches_from(["train"]);
        let own = file_flags((path, lines), run, run, &none, &mut settled, console)?;
        Ok(Phase { flags: [shared.clone(), own].concat(), settled })
    };
    config_file::read_phases(path)?.into_iter().map(phase).collect()
}

impl Phase {
    /// Its flags without those that it will take from the run before it.
    pub fn own_args(&self) -> TrainArgs {
        train_args([vec!["fp8".into(), "train".into()], self.flags.clone()].concat())
    }

    /// Its flags, once the run before it has ended with the checkpoint `last`. It goes to `out` unless it names a folder.
    pub fn args(&self, last: &Path, out: &Path, console: &mut Console) -> Result<TrainArgs> {
        let with_path = |flag: &str, path: &Path| OsString::from_iter([flag.as_ref(), path.as_os_str()]);
        let mut arguments = vec!["fp8".into(), "train".into(), with_path("--init-from=", last)];
        arguments.extend(self.settled.iter().all(|key| key != "out").then(|| with_path("--out=", out)));
        arguments.extend(self.flags.clone());
        add_saved_flags(&built(), &mut arguments, self.settled.clone(), console)?;
        let mut args = train_args(arguments);
        if let Some(out) = args.out.as_deref().filter(|_| args.resume)
            && let Some(origin) = run_config::origin_of(out)?
        {
            // Only the step must be the same, since the job's folder may have moved.
            if origin.file_name() != last.file_name() {
                let (out, origin) = (out.display(), origin.display());
                return Err(Failure::input(format!(
                    "the phase in {out} has begun from {origin}, where the run before it no longer ends; to begin it \
                     again, move that phase's folder away"
                )));
            }
            args.init_from = Some(origin);
        }
        Ok(args)
    }
}

fn train_args(arguments: Vec<OsString>) -> TrainArgs {
    let args::Command::Train(args) = Cli::parse_from(arguments).command else { unreachable!("they say train") };
    *args
}

/// Adds the flags of the run that `arguments` resume, or else of the one that they start from, but for `settled` keys.
fn add_saved_flags(
    root: &Command,
    arguments: &mut Vec<OsString>,
    mut settled: Vec<String>,
    console: &mut Console,
) -> Result<()> {
    let run = root.find_subcommand("train").unwrap_or(root);
    let (command, given) = subcommand(root, arguments);
    if let Some(out) = resumed_run(&given)
        && let Some(saved) = RunConfig::saved(out)?
    {
        // Spelled out, the default would not follow a new learning rate, and might lie above it.
        if given.contains_id("lr") && saved.has_default_min_lr() {
            settled.push("min_lr".into());
        }
        if given.get_one::<f64>("lr").is_some_and(|lr| saved.text("lr").parse() != Ok(*lr)) {
            settled.push("decay_share".into());
        }
        if given.get_flag("no_balance") && saved.text("no_balance") != "true" {
            settled.push("aux_loss".into());
        }
        let path = RunFolder::config(out);
        arguments.extend(file_flags(
            (&path, run_config::read_saved(out)?),
            command,
            run,
            &given,
            &mut settled,
            console,
        )?);
    } else if let Some(origin) =
        given.try_get_one::<PathBuf>("init_from").ok().flatten().map(|path| Origin::run_of(path))
        && RunFolder::config(&origin).exists()
    {
        let is_given = |key: &str| given.value_source(key) == Some(ValueSource::CommandLine);
        let displaced = NOT_INHERITED_WITH.iter().filter(|(key, _)| is_given(key)).flat_map(|(_, keys)| *keys);
        settled.extend(NOT_INHERITED.iter().chain(displaced).map(|key| key.to_string()));
        let file = (&*RunFolder::config(&origin), run_config::read_saved(&origin)?);
        arguments.extend(file_flags(file, command, run, &given, &mut settled, console)?);
    }
    Ok(())
}

/// The command that `arguments` name, and its flags.
fn subcommand<'a>(root: &'a Command, arguments: &[OsString]) -> (&'a Command, ArgMatches) {
    let (mut command, mut flags) = (root, root.clone().get_matches_from(arguments));
    while let Some((name, inner)) = flags.remove_subcommand() {
        (command, flags) = (command.find_subcommand(name).unwrap_or(command), inner);
    }
    (command, flags)
}

fn named_config(flags: &ArgMatches) -> Option<PathBuf> {
    flags.try_get_one("config").ok()?.cloned()
}

/// The run whose config fills in for `flags`. One that saved nothing has no say in a start that is described anew, whose
/// defaults, such as the steps of an epoch, may be others.
fn resumed_run(flags: &ArgMatches) -> Option<&PathBuf> {
    let (&resume, out) = (flags.try_get_one("resume").ok()??, flags.try_get_one::<PathBuf>("out").ok()??);
    let is_described = ["model", "data"].iter().all(|id| flags.value_source(id) == Some(ValueSource::CommandLine));
    (resume && (run_config::has_saved(out) || !is_described)).then_some(out)
}
