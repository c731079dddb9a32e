//! The `config.toml` of a run's folder, which repeats the run and resumes it.

use std::fs;
use std::path::{Path, PathBuf};

use clap::{Args, Command};
use fp8_core::Recipe;
use fp8_models::{Course, Origin, Progress, RunFolder, Schedule, Settings, Source, State};
use toml::{Table, Value};

use crate::args::keys::{absolute, flag_of, keys_of};
use crate::args::{DEFAULT_MODEL, RecipeChoice, TrainArgs};
use crate::config_file::{self, Line};
use crate::console::Console;
use crate::failure::{Failure, Result};

/// These belong to one attempt or to its machines, and `epochs` has become `steps`. All other flags are saved.
pub const NOT_SAVED: &[&str] = &[
    "resume",
    "stop_at",
    "gpus",
    "pipeline_ranks",
    "tensor_ranks",
    "context_ranks",
    "shard_ranks",
    "expert_ranks",
    "machine_ranks",
    "timeout",
    "epochs",
];
/// The first line of the file.
const HEADING: &str = "# To repeat this run: fp8 train --config THIS_FILE --out NEW_FOLDER\n";
/// A default that changes results needs a new version, and a step in [`migrate`].
const VERSION: i64 = 2;

/// Defaults are spelled out and paths are absolute, so that it means the same from any folder and in any release.
#[derive(Clone)]
pub struct RunConfig(Vec<(String, Value)>);

impl RunConfig {
    /// The flags in the order of `--help`, with the values that they came to.
    pub fn new(args: &TrainArgs, source: &Source, settings: &Settings, state: State, course: &Course) -> Result<Self> {
        let mut keys = keys_of(args)?;
        keys.extend(keys_of(settings)?.into_iter().chain(keys_of(course)?));
        keys.insert("state".into(), state.name().into());
        keys.insert("bf16_layers".into(), source.bf16_layers().to_vec().into());
        if let Some((rank, alpha)) = source.lora() {
            keys.extend([("lora_rank".into(), (rank as i64).into()), ("lora_alpha".into(), alpha.into())]);
        }
        if settings.global_batch.is_some() {
            keys.remove("grad_accum");
        }
        keys.retain(|key, value| !NOT_SAVED.contains(&key) && value.as_array().is_none_or(|items| !items.is_empty()));
        let flags = TrainArgs::augment_args(Command::new("train"));
        Ok(Self(flags.get_arguments().filter_map(|flag| keys.remove_entry(flag.get_id().as_str())).collect()))
    }

    /// What the run in `out` has, if it got as far as writing it.
    pub fn saved(out: &Path) -> Result<Option<Self>> {
        let entries = RunFolder::config(out).exists().then(|| read_saved(out)).transpose()?;
        Ok(entries.map(|entries| Self(entries.into_iter().map(|(_, key, value)| (key, value)).collect())))
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.iter().find(|(name, _)| name == key).map(|(_, value)| value)
    }

    /// The value of a key, without quotes. It is empty if there is none.
    pub fn text(&self, key: &str) -> String {
        self.get(key).map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned)).unwrap_or_default()
    }

    /// Each key with its text.
    pub fn texts(&self) -> Vec<(String, String)> {
        self.0.iter().map(|(key, _)| (key.clone(), self.text(key))).collect()
    }

    pub fn schedule(&self) -> Option<Schedule> {
        Value::Table(self.0.iter().cloned().collect()).try_into().ok()
    }

    /// The strings in the list of a key.
    fn list(&self, key: &str) -> impl Iterator<Item = &str> {
        self.get(key).and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
    }

    /// Whether those are the `given` paths, however they are spelled.
    fn has_paths(&self, key: &str, given: &[PathBuf]) -> Result<bool> {
        Ok(paths(&Vec::from_iter(self.list(key).map(PathBuf::from)))? == paths(given)?)
    }

    /// The keys of either that the two do not agree on.
    pub fn differences<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a str> {
        let entries = self.0.iter().chain(other.0.iter().filter(|(key, _)| self.get(key).is_none()));
        entries.map(|(key, _)| &key[..]).filter(|key| self.get(key) != other.get(key))
    }

    /// Whether its `min_lr` is what its `lr` would give anyway.
    pub fn has_default_min_lr(&self) -> bool {
        let [lr, min_lr] = ["lr", "min_lr"].map(|key| self.get(key).and_then(Value::as_float));
        lr.map(|lr| Schedule::new(1, lr).min_lr) == min_lr
    }

    /// Starts a new folder with it, or writes it into the one that is `resumed` and says what has changed.
    pub fn write(&self, out: &Path, resumed: Option<RunFolder>, console: &mut Console) -> Result<RunFolder> {
        let mut text = format!("{HEADING}version = {VERSION}\n");
        text.extend(self.0.iter().map(|(key, value)| format!("{key} = {value}\n")));
        let Some(folder) = resumed else { return Ok(RunFolder::create(out, &text, &console.ranks(), console)?) };
        if folder.step() == 0 {
            console.note(&format!("the run in {} has no checkpoint, so it starts again", out.display()));
        }
        if let Some(saved) = Self::saved(out)? {
            for key in self.differences(&saved) {
                let [old, new] =
                    [&saved, self].map(|config| config.get(key).map_or("not set".into(), Value::to_string));
                console.note(&format!("`{key}` was {old}, and is {new} from step {}", folder.step() + 1));
            }
        }
        folder.set_config(&text)?;
        Ok(folder)
    }
}

/// The keys of a file that `--config` names. One that a run has written keeps the meaning that it had.
pub fn read_any(path: &Path) -> Result<Vec<Line>> {
    let lines = config_file::read(path)?;
    let is_a_runs = fs::read_to_string(path).is_ok_and(|text| text.contains(HEADING.trim_end()));
    migrate(path, lines, if is_a_runs { 1 } else { VERSION })
}

/// The keys of the run in `out`.
pub fn read_saved(out: &Path) -> Result<Vec<Line>> {
    let path = RunFolder::config(out);
    migrate(&path, config_file::read(&path)?, 1)
}

/// Takes the `version` out of the `lines`, and adds on line 0 what an older one implied.
fn migrate(path: &Path, mut lines: Vec<Line>, if_unversioned: i64) -> Result<Vec<Line>> {
    let stated = lines.iter().position(|(_, key, _)| key == "version").map(|position| lines.remove(position));
    let (line, version) = stated.map_or((0, if_unversioned.into()), |(line, _, version)| (line, version));
    let implied = match version {
        Value::Integer(1) => implied_by_version_1(),
        Value::Integer(VERSION) => Table::new(),
        _ => {
            let problem = format!("`version` is {version}, and this fp8 reads 1 to {VERSION}; use a newer fp8");
            return Err(Failure::input(format!("{}:{line}: {problem}", path.display())));
        }
    };
    for (key, value) in implied {
        if lines.iter().all(|(_, other, _)| other.replace('-', "_") != key) {
            lines.push((0, key, value));
        }
    }
    Ok(lines)
}

/// What a run was trained with if its config has no version and lacks the key.
fn implied_by_version_1() -> Table {
    toml::toml! {
        aux_loss = 0.0
        bf16_head = true
        doc_mask = false
        expert_capacity = 3.0
        fp8_swiglu_input = false
        health_every = 100
        keep_best = false
        momentum = 0.95
        no_balance = false
        optimizer = "adamw"
        power_of_two_scales = true
        qk_clip = 0.0
        skip_bad_rows = false
    }
}

/// What `--recipe auto` chose for the run in `out`. Timing it again could change the run halfway.
pub fn chosen_recipe(out: &Path, source: &mut Source) -> Result<Recipe> {
    let saved = RunConfig::saved(out)?.unwrap_or(RunConfig(Vec::new()));
    source.keep_in_bf16(&saved.list("bf16_layers").map(String::from).collect::<Vec<_>>(), &mut ())?;
    saved
        .text("recipe")
        .parse()
        .map_err(|_| Failure::input(format!("the config of {} names no recipe; give one with --recipe", out.display())))
}

/// Whether the run in `out` has got as far as saving anything.
pub fn has_saved(out: &Path) -> bool {
    ["checkpoints", "model", "adapter"].iter().any(|name| out.join(name).exists())
}

/// The checkpoint that the run in `out` has started from, if it is a phase and has saved anything.
pub fn origin_of(out: &Path) -> Result<Option<PathBuf>> {
    let saved = RunConfig::saved(out)?.filter(|_| has_saved(out));
    Ok(saved.and_then(|saved| saved.get("init_from")?.as_str().map(PathBuf::from)))
}

/// A run resumes with the model in its checkpoint, so flags that name another would be ignored in silence.
pub fn check_model(args: &TrainArgs, out: &Path) -> Result<()> {
    let Some(saved) = RunConfig::saved(out)? else { return Ok(()) };
    let (model, tokenizer, template) = (&args.step.model, &args.step.tokenizer, &args.step.template.chat_template);
    let adapter = args.step.adapter.adapter.as_deref().map(absolute).transpose()?;
    for (key, given) in [
        ("model", Some(model)),
        ("adapter", adapter.as_ref()),
        ("tokenizer", tokenizer.as_ref()),
        ("chat_template", template.as_ref()),
    ] {
        let old = saved.get(key).and_then(Value::as_str).or((key == "model").then_some(DEFAULT_MODEL));
        // The original may be gone by now, so nothing tells a name from a path.
        let as_path = given.map(|name| absolute(Path::new(name))).transpose()?;
        if old != given.map(String::as_str) && old != as_path.as_deref() {
            let (out, flag, old) = (out.display(), flag_of(key), old.unwrap_or("none"));
            return Err(Failure::input(format!(
                "the run in {out} has another {flag} ({old}); leave that flag out to resume it, or change --out"
            )));
        }
    }
    let Some(given) = args.init_from.as_deref().filter(|_| has_saved(out)) else { return Ok(()) };
    let given = PathBuf::from(absolute(given)?);
    let beginning = match origin_of(out)? {
        // It may name the checkpoint's run, which is two folders above it.
        Some(origin) if origin == given || origin.ancestors().nth(2) == Some(&given) => return Ok(()),
        Some(origin) => format!("with another --init-from ({})", origin.display()),
        None => "without --init-from".into(),
    };
    let out = out.display();
    Err(Failure::input(format!(
        "the run in {out} has begun {beginning}; leave that flag out to resume it, or change --out"
    )))
}

/// The same for the run that a phase starts from. Its tokenizer and its template may change.
pub fn check_origin(args: &TrainArgs, origin: &Origin) -> Result<()> {
    let saved = RunConfig::saved(&Origin::run_of(origin.path()))?;
    let old = saved.as_ref().and_then(|saved| saved.get("model")?.as_str()).unwrap_or(DEFAULT_MODEL);
    if args.step.model != old && absolute(Path::new(&args.step.model))? != old {
        return Err(Failure::input("--init-from has its own model; leave out --model"));
    }
    if args.step.adapter.adapter.is_some() {
        return Err(Failure::input("--init-from has its own adapters, or none; leave out --adapter"));
    }
    Ok(())
}

/// Whether a phase trains and validates on what the run that it starts from did.
pub fn keeps_data(args: &TrainArgs, origin: &Origin) -> Result<bool> {
    let Some(saved) = RunConfig::saved(&Origin::run_of(origin.path()))? else { return Ok(false) };
    let has_fraction = saved.get("val_fraction").and_then(Value::as_float) == args.val_fraction;
    Ok(has_fraction && saved.has_paths("data", &args.data)? && saved.has_paths("val", &args.val)?)
}

/// Of the flags that people change from one experiment to the next, the first that differs from the run in `out`.
pub fn changed_flag(args: &TrainArgs, out: &Path) -> Result<Option<&'static str>> {
    let Some(saved) = RunConfig::saved(out)? else { return Ok(None) };
    let recipe = saved.text("recipe").parse().ok();
    let is_mixed = !args.data_weights.is_empty();
    let setting_differs =
        |key| args.step.given.get(key).zip(saved.get(key)).is_some_and(|(given, saved)| given != saved);
    let changes = [
        ("--data", !saved.has_paths("data", &args.data)?),
        ("--data-weights", saved.get("data_weights") != keys_of(args)?.get("data_weights").filter(|_| is_mixed)),
        ("--lr", args.lr.is_some_and(|lr| saved.text("lr").parse() != Ok(lr))),
        ("--optimizer", setting_differs("optimizer")),
        ("--qk-clip", setting_differs("qk_clip")),
        ("--lora-rank", args.step.tuning.lora_rank.is_some_and(|rank| saved.text("lora_rank").parse() != Ok(rank))),
        (
            "--lora-alpha",
            args.step.tuning.lora_alpha.is_some_and(|alpha| saved.text("lora_alpha").parse() != Ok(alpha)),
        ),
        ("--lora-targets", saved.list("lora_targets").ne(&args.step.tuning.lora_targets)),
        ("--freeze", saved.list("freeze").ne(&args.step.tuning.freeze)),
        (
            "--mtp-loss",
            args.step.tuning.mtp_loss.is_some_and(|factor| saved.text("mtp_loss").parse().unwrap_or(0.0) != factor),
        ),
        ("--recipe", matches!(args.step.recipe, RecipeChoice::Named(given) if Some(given) != recipe)),
    ];
    Ok(changes.into_iter().find_map(|(flag, differs)| differs.then_some(flag)))
}

fn paths(paths: &[PathBuf]) -> Result<Vec<String>> {
    paths.iter().map(|path| absolute(path)).collect()
}
