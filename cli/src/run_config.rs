//! The `config.toml` of a run's folder, which repeats the run and resumes it.

use std::path::{Path, PathBuf};

use fp8_core::Recipe;
use fp8_models::{Course, Progress, RunFolder, Schedule, Settings, Source, State};
use serde_json::json;
use toml::Value;

use crate::args::{DEFAULT_MODEL, RecipeChoice, TrainArgs};
use crate::config_file;
use crate::console::Console;
use crate::device::is_plugin;
use crate::failure::{Failure, Result};

/// Every default is spelled out and every path is absolute, so that it means the same from any folder.
pub struct RunConfig(Vec<(String, Value)>);

impl RunConfig {
    pub fn new(args: &TrainArgs, source: &Source, settings: &Settings, state: State, course: &Course) -> Result<Self> {
        let (step, device, schedule) = (&args.step, &args.step.device.device, course.schedule);
        let located =
            |name: &Option<String>| name.as_ref().map(|name| name_or_path(name, Path::new(name).exists())).transpose();
        let keys = json!({
            "model": name_or_path(&step.model, !Source::is_preset(&step.model) && Path::new(&step.model).exists())?,
            "tokenizer": located(&step.tokenizer)?,
            "chat_template": located(&step.template.chat_template)?,
            "data": paths(&args.data)?,
            "val": paths(&args.val)?,
            "val_fraction": args.val_fraction,
            "field": args.records.field,
            "drop_keys": Some(&args.records.drop_keys).filter(|keys| !keys.is_empty()),
            "recipe": settings.recipe.name(),
            "bf16_layers": Some(source.bf16_layers()).filter(|names| !names.is_empty()),
            "state": state.name(),
            "seq_len": settings.seq_len,
            "batch": settings.batch,
            "grad_accum": settings.global_batch.is_none().then_some(settings.grad_accum),
            "global_batch": settings.global_batch,
            "expert_capacity": step.ranks.expert_capacity,
            "doc_mask": step.windows.doc_mask,
            "steps": schedule.steps,
            "lr": schedule.lr,
            "min_lr": schedule.min_lr,
            "warmup": schedule.warmup,
            "schedule": schedule.decay.name(),
            "weight_decay": settings.weight_decay,
            "betas": settings.betas,
            "clip": settings.clip,
            "no_balance": !settings.balance,
            "aux_loss": settings.aux_loss,
            "fp8_swiglu_input": settings.fp8_swiglu_input,
            "memory": step.memory,
            "seed": settings.seed,
            "eval_every": course.eval_every,
            "no_shuffle": !course.shuffle,
            "health_every": settings.health_every,
            "save_every": course.save_every,
            "keep": course.keep,
            "backend": name_or_path(&device.backend, is_plugin(&device.backend))?,
            "flavor": device.flavor.map(|flavor| flavor.to_string()),
            "deterministic": device.deterministic,
            "plain": device.plain,
            "no_fuse": step.device.no_fuse,
        });
        let entry = |(key, value): (&String, &serde_json::Value)| match Value::try_from(value) {
            Ok(value) => Ok((key.clone(), value)),
            Err(cause) => Err(Failure::input(format!("`{key}` cannot be {value}: {cause}"))),
        };
        let given = keys.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        given.map(entry).collect::<Result<_>>().map(Self)
    }

    /// What the run in `out` has, if it got as far as writing it.
    pub fn saved(out: &Path) -> Result<Option<Self>> {
        let path = RunFolder::config(out);
        let entries = path.exists().then(|| config_file::read(&path)).transpose()?;
        Ok(entries.map(|entries| Self(entries.into_iter().map(|(_, key, value)| (key, value)).collect())))
    }

    fn get(&self, key: &str) -> Option<&Value> {
        self.0.iter().find(|(name, _)| name == key).map(|(_, value)| value)
    }

    /// The value of a key, without quotes. It is empty if there is none.
    pub fn text(&self, key: &str) -> String {
        self.get(key).map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned)).unwrap_or_default()
    }

    /// The strings in the list of a key.
    fn list(&self, key: &str) -> impl Iterator<Item = &str> {
        self.get(key).and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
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
        let mut text = String::from("# To repeat this run: fp8 train --config THIS_FILE --out NEW_FOLDER\n");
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

/// What `--recipe auto` chose for the run in `out`. Timing it again could change the run halfway.
pub fn chosen_recipe(out: &Path, source: &mut Source) -> Result<Recipe> {
    let saved = RunConfig::saved(out)?.unwrap_or(RunConfig(Vec::new()));
    source.keep_in_bf16(&saved.list("bf16_layers").map(String::from).collect::<Vec<_>>(), &mut ())?;
    saved
        .text("recipe")
        .parse()
        .map_err(|_| Failure::input(format!("the config of {} names no recipe; give one with --recipe", out.display())))
}

/// A run resumes with the model in its checkpoint, so flags that name another would be ignored in silence.
pub fn check_model(args: &TrainArgs, out: &Path) -> Result<()> {
    let Some(saved) = RunConfig::saved(out)? else { return Ok(()) };
    let (model, tokenizer, template) = (&args.step.model, &args.step.tokenizer, &args.step.template.chat_template);
    for (key, given) in
        [("model", Some(model)), ("tokenizer", tokenizer.as_ref()), ("chat_template", template.as_ref())]
    {
        let old = saved.get(key).and_then(Value::as_str).or((key == "model").then_some(DEFAULT_MODEL));
        // The original may be gone by now, so nothing tells a name from a path.
        let as_path = given.map(|name| absolute(Path::new(name))).transpose()?;
        if old != given.map(String::as_str) && old != as_path.as_deref() {
            let (out, flag, old) = (out.display(), key.replace('_', "-"), old.unwrap_or("none"));
            return Err(Failure::input(format!(
                "the run in {out} has another --{flag} ({old}); leave that flag out to resume it, or change --out"
            )));
        }
    }
    Ok(())
}

/// Of the flags that people change from one experiment to the next, the first that differs from the run in `out`.
pub fn changed_flag(args: &TrainArgs, out: &Path) -> Result<Option<&'static str>> {
    let Some(saved) = RunConfig::saved(out)? else { return Ok(None) };
    let (data, recipe) = (Vec::from_iter(saved.list("data").map(PathBuf::from)), saved.text("recipe").parse().ok());
    let changes = [
        ("--data", paths(&args.data)? != paths(&data)?),
        ("--lr", args.lr.is_some_and(|lr| saved.text("lr").parse() != Ok(lr))),
        ("--recipe", matches!(args.step.recipe, RecipeChoice::Named(given) if Some(given) != recipe)),
    ];
    Ok(changes.into_iter().find_map(|(flag, differs)| differs.then_some(flag)))
}

fn name_or_path(name: &str, is_path: bool) -> Result<String> {
    if is_path { absolute(Path::new(name)) } else { Ok(name.to_owned()) }
}

fn paths(paths: &[PathBuf]) -> Result<Option<Vec<String>>> {
    (!paths.is_empty()).then(|| paths.iter().map(|path| absolute(path)).collect()).transpose()
}

fn absolute(path: &Path) -> Result<String> {
    // Its components leave out a final slash, so that `data` and `data/` are one.
    let absolute = std::path::absolute(path).map(|path| path.components().collect::<PathBuf>());
    absolute.ok().and_then(|path| path.to_str().map(str::to_owned)).ok_or_else(|| {
        Failure::input(format!("{} is not UTF-8, so config.toml cannot hold it; rename it", path.display()))
    })
}
