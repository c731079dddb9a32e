//! The flags of one step of training, and the settings that they make.

use std::path::PathBuf;

use clap::Args;
use fp8_core::Recipe;
use fp8_host::Stream;
use fp8_models::{Corpus, Progress, Settings, Source, State};
use serde::Serialize;

use super::values::{pair, positive, recipe_choice, recipe_help, state};
use super::{Bf16Args, RecipeChoice, SequenceArgs, TemplateArgs, keys};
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
    /// A tokenizer.json, or a folder or hub name that has one [default: the model's own, else bytes]
    #[arg(long)]
    #[serde(serialize_with = "keys::path_or_hub_name")]
    pub tokenizer: Option<String>,
    #[command(flatten)]
    #[serde(flatten)]
    pub template: TemplateArgs,
    #[arg(long, default_value = Recipe::default().name(), value_parser = recipe_choice)]
    #[arg(help = recipe_help() + "; auto times the layers, and uses FP8 where it is faster")]
    pub recipe: RecipeChoice,
    #[command(flatten)]
    #[serde(flatten)]
    pub bf16: Bf16Args,
    /// Keep the head's backward GEMMs in BF16, as its forward GEMM is
    #[arg(long)]
    pub bf16_head: bool,
    /// The precision of weights, gradients and moments: fp32 or bf16 [default: fp32 where it fits]
    #[arg(long, value_parser = state)]
    pub state: Option<State>,
    #[command(flatten)]
    #[serde(flatten)]
    pub sequences: SequenceArgs,
    /// Micro-batches in a step, on each rank [default: 1, or as the default --batch needs]
    #[arg(long, value_name = "N")]
    pub grad_accum: Option<usize>,
    /// Sequences in a step on all ranks together, in place of --grad-accum
    #[arg(long, value_name = "N")]
    pub global_batch: Option<usize>,
    /// AdamW's decay of matrices [default: 0.1]
    #[arg(long, value_name = "X")]
    pub weight_decay: Option<f64>,
    /// AdamW's betas [default: 0.9,0.95]
    #[arg(long, value_name = "A,B", value_parser = pair)]
    pub betas: Option<[f64; 2]>,
    /// The largest norm of the gradients; 0 for no clipping [default: 1]
    #[arg(long, value_name = "X")]
    pub clip: Option<f64>,
    /// Do not balance the experts' load: leave the routers' biases as they are, and add no auxiliary loss
    #[arg(long)]
    pub no_balance: bool,
    /// The factor on an auxiliary loss that evens out the experts' load [default: 0.01 from random weights, else the model's]
    #[arg(long, value_name = "X")]
    pub aux_loss: Option<f64>,
    /// Whether SwiGLU's input is kept in FP8 for the backward pass, which halves it [default: in the FP8 layers]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub fp8_swiglu_input: Option<bool>,
    /// Take at most so many GiB of the device's memory [default: all that is free]
    #[arg(long, value_name = "GIB", value_parser = positive)]
    pub memory: Option<f64>,
    /// Draws random weights, the order of the data, and rounding [default: 0]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(..=i64::MAX as u64))]
    pub seed: Option<u64>,
    /// Measure what FP8 does to each layer in the first step and every N; 0 for never [default: 100]
    #[arg(long, value_name = "N")]
    pub health_every: Option<u64>,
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
    /// Shard the weights among so many neighbouring ranks, and repeat them on the rest [default: all]
    #[arg(long, value_name = "N", help_heading = "Ranks")]
    pub shard_ranks: Option<usize>,
    /// The same for the experts [default: as many as can be]
    #[arg(long, value_name = "N", help_heading = "Ranks")]
    pub expert_ranks: Option<usize>,
    /// The tokens that a rank's experts have room for, over their even share [default: 3]
    #[arg(long, value_name = "X", value_parser = positive, help_heading = "Ranks")]
    pub expert_capacity: Option<f64>,
    /// End with an error after waiting so long for another rank
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = clap::value_parser!(u64).range(1..))]
    #[arg(help_heading = "Ranks")]
    pub timeout: u64,
}

impl StepArgs {
    pub fn source(&self, console: &mut Console) -> Result<Source> {
        self.template.apply(Source::open(&self.model, self.tokenizer.as_deref(), console)?, console)
    }

    /// Under `--recipe auto`, their recipe is yet to be [chosen](Self::choose_recipe).
    pub fn settings(&self, source: &mut Source, console: &mut Console) -> Result<Settings> {
        self.settings_on(console.ranks().count(), source, console)
    }

    pub fn settings_on(&self, ranks: usize, source: &mut Source, console: &mut Console) -> Result<Settings> {
        source.keep_in_bf16(&self.bf16.bf16_layers, console)?;
        let mut defaults = self.sequences.settings(source, console)?;
        if self.no_balance {
            defaults.aux_loss = 0.0;
        }
        let mut settings = keys::overlay(defaults, self)?;
        settings.fp8_swiglu_input = self.fp8_swiglu_input == Some(true);
        settings.exact_swiglu_input = self.fp8_swiglu_input == Some(false);
        settings.memory = self.memory.map(|gib| (gib * f64::from(1 << 30)) as u64);
        self.deal(settings, ranks, console)
    }

    /// Deals a step to so many `ranks`.
    pub fn deal(&self, settings: Settings, ranks: usize, console: &mut Console) -> Result<Settings> {
        let settings = settings.on_ranks(ranks)?;
        if self.grad_accum.is_some_and(|given| given != settings.grad_accum) {
            let (sequences, grad_accum) = (settings.windows(), settings.grad_accum);
            console.note(&format!("the global batch of {sequences} sequences makes --grad-accum {grad_accum}"));
        }
        Ok(settings)
    }

    /// Whether a flag sets the size of the step.
    pub fn has_size(&self) -> bool {
        self.sequences.batch.or(self.grad_accum).or(self.global_batch).is_some()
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
