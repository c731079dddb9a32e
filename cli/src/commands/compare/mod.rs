//! `fp8 compare`: is FP8 safe for this model, and which optimizer suits it?
//!
//! Runs from random weights part ways by chance, by far more than a recipe moves them. Branches of one trained checkpoint
//! do not, so each recipe takes such a branch, in pairs with `bf16` that see the same data. Optimizers differ by more
//! than chance, and from the first step on, so each of theirs is a whole run.

mod gap;
mod table;

use std::path::{Path, PathBuf};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, value_parser};
use fp8_core::Recipe;
use fp8_models::{Decay, Model, OptimizerKind, RunFolder, Schedule, SharedReader};

use self::table::{Branch, Contender};
use super::train::{self, Corpora};
use crate::args::values::Warmup;
use crate::args::{AdapterArgs, RecipeChoice, StepArgs, TrainArgs};
use crate::console::Console;
use crate::failure::{Failure, Result};
use crate::report::RunLog;
use crate::run_config::{self, RunConfig};

const BASELINE: Recipe = Recipe::Bf16;
/// Compared besides `--recipe`, unless `--recipes` says otherwise.
const USUAL: [Recipe; 2] = [Recipe::Rowwise, Recipe::Tensorwise];
/// The keys of a config in which runs may differ and still compare, beside the one that is compared.
const FREE: [&str; 5] = ["seed", "eval_every", "health_every", "save_every", "keep"];
/// The folder of the run that all others branch from.
const TRUNK: &str = "trunk";
/// By default the trunk is so many times as long as a branch.
const TRUNK_PER_BRANCH: u64 = 6;

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct CompareArgs {
    /// The recipes to compare with bf16, which may include bf16 [default: that of --recipe, rowwise and tensorwise]
    #[arg(long, value_name = "A,B", value_delimiter = ',', num_args = 1..)]
    pub recipes: Vec<Recipe>,
    /// Compare these optimizers with the first of them instead, in whole runs of --recipe
    #[arg(long, value_name = "A,B", value_delimiter = ',', num_args = 1.., value_parser = optimizer_by_name())]
    #[arg(conflicts_with_all = ["recipes", "branch_steps"])]
    pub optimizers: Vec<OptimizerKind>,
    /// How many branches each takes, each with its own order of the data
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u64).range(2..=gap::MOST_PAIRS))]
    pub seeds: u64,
    /// From random weights, the length of the branches that follow the --steps in bf16 [default: a sixth of those]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub branch_steps: Option<u64>,
    #[command(flatten)]
    pub train: TrainArgs,
}

fn optimizer_by_name() -> impl TypedValueParser<Value = OptimizerKind> {
    let named = |name: String| OptimizerKind::ALL.iter().copied().find(|optimizer| optimizer.name() == name);
    PossibleValuesParser::new(OptimizerKind::ALL.iter().map(|optimizer| optimizer.name()))
        .map(move |name| named(name).expect("it is one of those"))
}

/// What sets one contender apart from the others.
#[derive(Clone, Copy, PartialEq)]
enum Variant {
    Recipe(Recipe),
    Optimizer(OptimizerKind),
}

impl Variant {
    /// Its key in a config.
    fn key(self) -> &'static str {
        match self {
            Self::Recipe(_) => "recipe",
            Self::Optimizer(_) => "optimizer",
        }
    }

    fn apply(self, step: &mut StepArgs) {
        match self {
            Self::Recipe(recipe) => step.recipe = RecipeChoice::Named(recipe),
            Self::Optimizer(optimizer) => step.given.set(self.key(), optimizer.name()),
        }
    }
}

/// What the runs of a comparison share.
struct Comparison<'a> {
    out: &'a Path,
    /// The flags of a branch, but for its variant, its seed and its folder.
    args: TrainArgs,
    corpora: Option<Corpora>,
    first: Option<FirstBranch>,
}

/// What all other branches must be like.
struct FirstBranch {
    name: String,
    config: RunConfig,
    /// The key in which they are meant to differ.
    compared: &'static str,
}

impl FirstBranch {
    fn admit(&self, folder: &Path, config: &RunConfig) -> Result<()> {
        let Some(key) = differences(config, &self.config).find(|&key| key != self.compared) else { return Ok(()) };
        Err(Failure::input(format!("{} and {} differ in `{key}`; change --out", folder.display(), self.name)))
    }
}

pub fn run(args @ CompareArgs { seeds, branch_steps, train, .. }: &CompareArgs, console: &mut Console) -> Result<()> {
    let (out, contenders) = (check(train)?, contenders(args)?);
    let has_trunk =
        args.optimizers.is_empty() && train.init_from.is_none() && !train.step.source(console)?.is_pretrained();
    if branch_steps.is_some() && !has_trunk {
        return Err(Failure::input(
            "with trained weights each branch is the whole run; give --steps, not --branch-steps",
        ));
    }
    let first_seed = train.step.given.count("seed").unwrap_or(0);
    let seeds: Vec<_> = (0..*seeds).map(|number| first_seed.wrapping_add(number)).collect();
    if !train.resume {
        let branches = contenders.iter().flat_map(|(name, _)| seeds.iter().map(move |seed| format!("{name}-{seed}")));
        branches.chain([TRUNK.into()]).try_for_each(|name| RunFolder::check(&out.join(name)))?;
    }

    console.quiet_steps = true;
    let mut comparison = Comparison { out, args: train.clone(), corpora: None, first: None };
    let first = if has_trunk { TRUNK.into() } else { format!("{}-{first_seed}", contenders[0].0) };
    if let Some(first) = RunConfig::saved(&out.join(first))? {
        follow(&mut comparison.args.step, &first);
    }
    if has_trunk {
        console.say("the trunk, in bf16");
        comparison.grow_trunk(*branch_steps, console)?;
    }
    let (mut results, count) = (Vec::new(), contenders.len() * seeds.len());
    for (name, variant) in contenders {
        let mut branches = Vec::new();
        for &seed in &seeds {
            let (name, number) = (format!("{name}-{seed}"), results.len() * seeds.len() + branches.len() + 1);
            console.say(&format!("branch {number} of {count}: {name}"));
            branches.push(comparison.branch(name, variant, seed, console)?);
        }
        results.push(Contender { name, branches });
    }
    table::conclude(results, &out.join("report.html"), console)
}

/// The baseline, and then each other variant once, with the names of their rows.
fn contenders(CompareArgs { recipes, optimizers, train, .. }: &CompareArgs) -> Result<Vec<(String, Variant)>> {
    let RecipeChoice::Named(own) = train.step.recipe else {
        return Err(Failure::input(
            "a comparison takes named recipes; `fp8 plan --recipe auto` prints the flags to give",
        ));
    };
    let usual: Vec<_> = [own].into_iter().chain(USUAL).filter(|&recipe| recipe != BASELINE).collect();
    let recipes = [&BASELINE].into_iter().chain(if recipes.is_empty() { &usual } else { recipes });
    let named: Vec<_> = match optimizers[..] {
        [] => recipes.map(|&recipe| (recipe.name(), Variant::Recipe(recipe))).collect(),
        [_] => return Err(Failure::input("a comparison needs two optimizers; give --optimizers adamw,muon")),
        _ => optimizers.iter().map(|&optimizer| (optimizer.name(), Variant::Optimizer(optimizer))).collect(),
    };
    let mut contenders = Vec::<(String, Variant)>::new();
    for (name, variant) in named {
        let is_the_baseline_again = contenders.first().is_some_and(|baseline| baseline.1 == variant);
        let name = if is_the_baseline_again { format!("{name}-again") } else { name.into() };
        contenders.extend(Some((name, variant)).filter(|contender| !contenders.contains(contender)));
    }
    Ok(contenders)
}

impl Comparison<'_> {
    /// Trains at a constant learning rate, and makes the branches a phase in which that decays.
    fn grow_trunk(&mut self, branch_steps: Option<u64>, console: &mut Console) -> Result<()> {
        let (args, folder) = (&mut self.args, self.out.join(TRUNK));
        (args.decay_start, args.decay_share, args.schedule_offset) = (None, None, None);
        let mut trunk = TrainArgs { schedule: Some(Decay::Constant), ..args.clone() };
        trunk.step.recipe = RecipeChoice::Named(BASELINE);
        self.train(trunk, &folder, console)?;

        let (args, log) = (&mut self.args, RunLog::read(&folder, TRUNK.into())?);
        follow(&mut args.step, &log.config);
        args.steps = Some(branch_steps.unwrap_or(log.steps.div_ceil(TRUNK_PER_BRANCH)));
        args.schedule.get_or_insert(Decay::Linear);
        (args.init_from, args.epochs, args.lr, args.warmup) = (Some(folder), None, None, None);
        Ok(())
    }

    fn branch(&mut self, name: String, variant: Variant, seed: u64, console: &mut Console) -> Result<Branch> {
        let (mut args, folder) = (self.args.clone(), self.out.join(&name));
        variant.apply(&mut args.step);
        args.step.given.set("seed", seed.cast_signed());
        if args.resume && result_in(&folder).is_some() {
            console.say(&format!("note: {name} has finished before"));
        }
        match self.train(args, &folder, console) {
            Err(failure) if failure.diverged && self.first.is_some() => {
                console.say(&format!("warning: {}", failure.message))
            }
            outcome => outcome?,
        }
        let log = RunLog::read(&folder, name)?;
        let own = || FirstBranch { name: log.name.clone(), config: log.config.clone(), compared: variant.key() };
        let first = self.first.get_or_insert_with(own);
        first.admit(&folder, &log.config)?;
        follow(&mut self.args.step, &first.config);
        let loss = result_in(&folder).map(|result| self.evaluate(&result, &log.config, console)).transpose()?;
        Ok(Branch { log, loss: loss.filter(|loss| loss.is_finite()) })
    }

    fn train(&mut self, mut args: TrainArgs, folder: &Path, console: &mut Console) -> Result<()> {
        let begun = RunConfig::saved(folder)?.filter(|_| run_config::has_saved(folder));
        if let Some(schedule) = begun.as_ref().and_then(RunConfig::schedule) {
            keep_schedule(&mut args, schedule);
        }
        let admit = |config: &RunConfig| {
            begun.iter().try_for_each(|begun| refuse_change(folder, begun, config))?;
            self.first.iter().try_for_each(|first| first.admit(folder, config))
        };
        train::attempt(&TrainArgs { out: Some(folder.into()), ..args }, &mut self.corpora, admit, console)?;
        if console.signals.received() { Err(Failure::stopped()) } else { Ok(()) }
    }

    /// The validation loss in `bf16`, so that it shows what a recipe did to the weights, and not its forward pass.
    fn evaluate(&mut self, result: &Path, config: &RunConfig, console: &mut Console) -> Result<f64> {
        let (step, is_adapter) = (&self.args.step, result.ends_with("adapter"));
        let model = if is_adapter { step.model.as_str().into() } else { result.to_string_lossy() };
        let adapter = AdapterArgs { adapter: is_adapter.then(|| result.into()) };
        let source = step.template.apply(adapter.open(&model, step.tokenizer.as_deref(), console)?, console)?;
        let mut source = step.rope.apply(source)?;
        let [seq_len, batch] = ["seq_len", "batch"].map(|key| config.text(key).parse().unwrap_or(1));
        if self.corpora.is_none() {
            // All runs so far had finished before.
            source.adopt_tokenizer(&self.args.data)?;
            let mut reader = SharedReader::new(self.out, &console.ranks());
            self.corpora = Some(train::corpora(&self.args, &source, seq_len, &mut reader, console)?);
        }
        let validation = self.corpora.as_ref().and_then(|(_, validation)| validation.as_ref());
        let stream = step.device.open(Some(BASELINE), console)?;
        let model = Model::load(&stream, &source, BASELINE, 0, console)?;
        Ok(model.evaluate(validation.expect("a comparison has validation data"), batch, console)?.loss)
    }
}

/// The keys in which two runs differ although they must not.
fn differences<'a>(one: &'a RunConfig, other: &'a RunConfig) -> impl Iterator<Item = &'a str> {
    one.differences(other).filter(|key| !FREE.contains(key))
}

/// A run that was changed or extended on its way ends with the same config as one that was not, and with another loss.
fn refuse_change(run: &Path, begun: &RunConfig, config: &RunConfig) -> Result<()> {
    let Some(key) = differences(config, begun).next() else { return Ok(()) };
    let run = run.display();
    Err(Failure::input(format!("{run} has begun with another `{key}`; give the flags that it had, or change --out")))
}

/// Takes what no flag has set from the `schedule` of a run that resumes. A branch got it from its origin, only as it began.
fn keep_schedule(args: &mut TrainArgs, schedule: Schedule) {
    if args.epochs.is_none() {
        args.steps.get_or_insert(schedule.steps);
    }
    args.lr.get_or_insert(schedule.lr);
    args.min_lr.get_or_insert(schedule.min_lr);
    args.warmup.get_or_insert(Warmup::Steps(schedule.warmup));
    args.schedule.get_or_insert(schedule.decay);
    args.decay_start = args.decay_start.or(schedule.decay_start);
    args.decay_share = args.decay_share.or(schedule.decay_share);
    args.schedule_offset = args.schedule_offset.or(schedule.schedule_offset);
}

/// What a run has saved at its end, if it got there.
fn result_in(run: &Path) -> Option<PathBuf> {
    ["model", "adapter"].into_iter().map(|name| run.join(name)).find(|result| result.exists())
}

/// Takes from the `first` run what no flag has set. Left to itself, each would take the state and the micro-batches that
/// it has room for, and the defaults of the release that starts it.
fn follow(step: &mut StepArgs, first: &RunConfig) {
    let mut keys = vec!["state", "aux_loss", "fp8_swiglu_input", "bf16_head", "power_of_two_scales"];
    if !step.has_size() {
        step.sequences.batch = first.text("batch").parse().ok();
        keys.extend(["grad_accum", "global_batch"]);
    }
    for key in keys {
        if let Some(value) = first.get(key).filter(|_| !step.given.has(key)) {
            step.given.set(key, value.clone());
        }
    }
}

fn check(train: &TrainArgs) -> Result<&Path> {
    if train.step.ranks.gpus.is_some_and(|count| count > 1) {
        return Err(Failure::input("a comparison runs on one device; leave out --gpus"));
    }
    if train.no_shuffle {
        return Err(Failure::input(
            "the seeds of a comparison differ in the order of the data; leave out --no-shuffle",
        ));
    }
    if train.val.is_empty() && train.val_fraction.is_none() {
        return Err(Failure::input("a comparison is of validation losses; give --val, or --val-fraction 0.01"));
    }
    if train.given.has("stop_at") {
        return Err(Failure::input("a comparison needs whole runs; give --steps instead of --stop-at"));
    }
    if train.given.has("patience") {
        return Err(Failure::input("a comparison needs runs of one length; leave out --patience"));
    }
    train.out.as_deref().ok_or_else(|| Failure::input("a comparison leaves its runs and a report; give --out"))
}
