//! The flags of one step of training, and the settings that they make.

use std::path::PathBuf;

use clap::Args;
use fp8_core::Recipe;
use fp8_host::Stream;
use fp8_models::{Corpus, Origin, Progress, Settings, Source, downloading_once};
use serde::Serialize;

use super::values::{not_negative, positive, recipe_choice, recipe_help};
use super::{AdapterArgs, Bf16Args, Given, RecipeChoice, RopeArgs, SequenceArgs, TemplateArgs, TuningArgs, keys};
use crate::console::Console;
use crate::device::StreamArgs;
use crate::failure::Result;

pub const DEFAULT_MODEL: &str = "tiny";

/// Everything that decides the work of a training step.
#[derive(Args, Clone, Serialize)]
pub struct StepArgs {
    /// A TOML file whose keys are these flags; a flag that is given wins
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub config: Option<PathBuf>,
    /// A preset or config.json (random weights), or a Hugging Face folder or hub name
    #[arg(long, default_value = DEFAULT_MODEL)]
    #[serde(serialize_with = "keys::model")]
    pub model: String,
    #[command(flatten)]
    #[serde(flatten)]
    pub adapter: AdapterArgs,
    /// A tokenizer.json, or a folder or hub name that has one [default: the model's own, else bytes]
    #[arg(long)]
    #[serde(serialize_with = "keys::path_or_hub_name")]
    pub tokenizer: Option<String>,
    #[command(flatten)]
    #[serde(flatten)]
    pub template: TemplateArgs,
    #[command(flatten)]
    #[serde(flatten)]
    pub rope: RopeArgs,
    #[arg(long, default_value = Recipe::default().name(), value_parser = recipe_choice)]
    #[arg(help = recipe_help() + "; auto times the layers, and uses FP8 where it is faster")]
    pub recipe: RecipeChoice,
    #[command(flatten)]
    #[serde(flatten)]
    pub bf16: Bf16Args,
    #[command(flatten)]
    #[serde(flatten)]
    pub tuning: TuningArgs,
    #[command(flatten)]
    #[serde(flatten)]
    pub sequences: SequenceArgs,
    #[command(flatten)]
    #[serde(flatten)]
    pub given: Given<Settings>,
    /// Do not balance the experts' load: leave the routers' biases as they are, and add no auxiliary loss
    #[arg(long)]
    pub no_balance: bool,
    /// Take at most so many GiB of the device's memory [default: all that is free]
    #[arg(long, value_name = "GIB", value_parser = positive)]
    pub memory: Option<f64>,
    /// Offload at most so many GiB to the host's memory, for each GPU; 0 for none [default: 80% of what is free]
    #[arg(long, value_name = "GIB", value_parser = not_negative)]
    pub host_memory: Option<f64>,
    #[command(flatten)]
    #[serde(flatten)]
    pub device: StreamArgs,
    #[command(flatten)]
    #[serde(flatten)]
    pub ranks: RankArgs,
}

#[derive(Args, Clone, Serialize)]
pub struct RankArgs {
    /// Start so many ranks on this machine, one for each GPU; a plan may span machines [default: 1, or a launcher's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..), help_heading = "Ranks")]
    pub gpus: Option<u16>,
    /// End with an error after waiting so long for another rank
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = clap::value_parser!(u64).range(1..))]
    #[arg(help_heading = "Ranks")]
    pub timeout: u64,
}

impl StepArgs {
    pub fn source(&self, console: &mut Console) -> Result<Source> {
        self.source_from(None, console)
    }

    /// The model of `--model`, or of the checkpoint that a phase starts from.
    pub fn source_from(&self, origin: Option<&Origin>, console: &mut Console) -> Result<Source> {
        let (model, tokenizer, template) = (&self.model, self.tokenizer.as_deref(), &self.template);
        let adapter = &self.adapter;
        let source = downloading_once(&console.ranks(), console, |progress| {
            let source = match origin {
                Some(origin) => origin.source(tokenizer, progress)?,
                None if adapter.adapter.is_some() => adapter.open(model, tokenizer, progress)?,
                None => Source::open_to_train(model, tokenizer, progress)?,
            };
            template.apply(source, progress)
        })?;
        self.rope.apply(source)
    }

    /// Under `--recipe auto`, their recipe is yet to be [chosen](Self::choose_recipe).
    pub fn settings(&self, source: &mut Source, console: &mut Console) -> Result<Settings> {
        self.settings_on(console.ranks().count(), source, console)
    }

    pub fn settings_on(&self, ranks: usize, source: &mut Source, console: &mut Console) -> Result<Settings> {
        source.set_mtp_loss(self.tuning.mtp_loss.unwrap_or(0.0))?;
        source.keep_in_bf16(&self.bf16.bf16_layers, console)?;
        self.tuning.apply(source)?;
        let mut defaults = self.sequences.settings(source, console)?;
        if self.no_balance {
            defaults.aux_loss = 0.0;
        }
        defaults.machine_ranks = console.machine_ranks.unwrap_or(defaults.machine_ranks);
        let mut settings = keys::overlay(defaults, self)?;
        let bytes = |gib: f64| (gib * f64::from(1 << 30)) as u64;
        (settings.memory, settings.host_memory) = (self.memory.map(bytes), self.host_memory.map(bytes));
        self.deal(settings, ranks, console)
    }

    /// Deals a step to so many `ranks`.
    pub fn deal(&self, settings: Settings, ranks: usize, console: &mut Console) -> Result<Settings> {
        let (given_batch, settings) = (settings.global_batch, settings.on_ranks(ranks)?);
        let is_replaced = self.given.count("grad_accum").is_some_and(|given| given != settings.grad_accum as u64);
        if is_replaced && given_batch.is_some() {
            let (sequences, grad_accum) = (settings.windows(), settings.grad_accum);
            console.note(&format!("the global batch of {sequences} sequences makes --grad-accum {grad_accum}"));
        }
        Ok(settings)
    }

    /// Whether a flag sets the size of the step.
    pub fn has_size(&self) -> bool {
        self.sequences.batch.is_some() || self.given.has("grad_accum") || self.given.has("global_batch")
    }

    /// Fits the step to the device, unless it has a size.
    pub fn size_step(
        &self,
        stream: &Stream,
        source: &Source,
        settings: Settings,
        data: Option<&Corpus>,
    ) -> Result<Settings> {
        Ok(if self.has_size() { settings } else { settings.sized_for(stream, source, data)? })
    }

    /// Chooses the layout of several ranks, unless flags have, and says what it is.
    pub fn lay_out(&self, stream: &Stream, source: &Source, settings: Settings, console: &Console) -> Result<Settings> {
        let (settings, ranks) = (settings.laid_out_for(stream, source)?, stream.ranks().count());
        if ranks > 1 {
            console.say(&format!("layout: {}", settings.layout(source.config(), ranks)?));
        }
        Ok(settings)
    }

    pub fn choose_recipe(
        &self,
        stream: &Stream,
        source: &mut Source,
        settings: Settings,
        console: &mut Console,
    ) -> Result<Recipe> {
        Ok(match self.recipe {
            // Ranks that timed their layers could choose differently.
            RecipeChoice::Auto if stream.ranks().count() > 1 => {
                source.choose_recipe(&stream.dry_run(), settings, console)?
            }
            RecipeChoice::Auto => source.choose_recipe(stream, settings, console)?,
            RecipeChoice::Named(recipe) => recipe,
        })
    }
}
