//! The flags that name a model, or change one.

use std::path::PathBuf;

use clap::Args;
use fp8_core::Recipe;
use fp8_host::Stream;
use fp8_models::{Progress, RopeScaling, Source};
use serde::Serialize;

use super::keys;
use super::values::{Spelled, not_negative, positive, recipe_help, rope_scaling};
use crate::console::Console;
use crate::device::StreamArgs;
use crate::failure::Result;

#[derive(Args, Clone, Serialize)]
pub struct Bf16Args {
    /// Keep these linear layers out of FP8, as in layers.0,down_proj; * stands for one word of a name
    #[arg(long, value_name = "NAME,NAME", value_delimiter = ',', num_args = 1..)]
    pub bf16_layers: Vec<String>,
}

#[derive(Args, Clone, Serialize)]
pub struct AdapterArgs {
    /// A folder of LoRA adapters for the model: a run's `adapter`, or one of PEFT's
    #[arg(long, value_name = "DIR")]
    #[serde(serialize_with = "keys::path")]
    pub adapter: Option<PathBuf>,
}

impl AdapterArgs {
    pub fn open(
        &self,
        model: &str,
        tokenizer: Option<&str>,
        progress: &mut dyn Progress,
    ) -> fp8_models::Result<Source> {
        match &self.adapter {
            Some(adapter) => Source::open_adapted(model, adapter, tokenizer, progress),
            None => Source::open(model, tokenizer, progress),
        }
    }
}

/// What trains, if not just the model's own weights do.
#[derive(Args, Clone, Serialize)]
pub struct TuningArgs {
    /// Freeze the model, and train LoRA adapters of this rank
    #[arg(long, value_name = "N")]
    pub lora_rank: Option<u32>,
    /// The adapters' results are scaled by this over their rank [default: twice the rank]
    #[arg(long, value_name = "X", value_parser = positive)]
    pub lora_alpha: Option<f64>,
    /// The linear layers that get an adapter, named as for --bf16-layers [default: all of the blocks']
    #[arg(long, value_name = "NAME,NAME", value_delimiter = ',', num_args = 1..)]
    pub lora_targets: Vec<String>,
    /// Do not train these weights, named as for --bf16-layers, as in embed_tokens,layers.0
    #[arg(long, value_name = "NAME,NAME", value_delimiter = ',', num_args = 1..)]
    pub freeze: Vec<String>,
    /// Train DeepSeek's or GLM's layers for multi-token prediction, with this factor on their loss [default: 0]
    #[arg(long, value_name = "X", value_parser = not_negative)]
    pub mtp_loss: Option<f64>,
}

impl TuningArgs {
    pub fn apply(&self, source: &mut Source) -> Result<()> {
        source.add_adapters(self.lora_rank.map(|rank| rank as usize), self.lora_alpha, &self.lora_targets)?;
        Ok(source.freeze(&self.freeze)?)
    }
}

#[derive(Args, Clone, Serialize)]
pub struct TemplateArgs {
    /// A file of Jinja that renders chats, or a folder or hub name that has one [default: the tokenizer's own]
    #[arg(long, value_name = "TEMPLATE")]
    #[serde(serialize_with = "keys::path_or_hub_name")]
    pub chat_template: Option<String>,
}

impl TemplateArgs {
    pub fn apply(&self, mut source: Source, progress: &mut dyn Progress) -> fp8_models::Result<Source> {
        self.chat_template.as_ref().map_or(Ok(()), |name| source.set_chat_template(name, progress))?;
        Ok(source)
    }
}

#[derive(Args, Clone, Serialize)]
pub struct RopeArgs {
    /// The base of the rotary positions; a higher one suits a longer context [default: the model's own]
    #[arg(long, value_name = "X", value_parser = positive)]
    pub rope_theta: Option<f64>,
    /// Extend the context so many times, as in yarn:4 or llama3:8; or none [default: the model's own]
    #[arg(long, value_name = "KIND:FACTOR", value_parser = rope_scaling)]
    pub rope_scaling: Option<Spelled<RopeScaling>>,
}

impl RopeArgs {
    pub fn apply(&self, mut source: Source) -> Result<Source> {
        source.set_rope(self.rope_theta, self.rope_scaling.as_ref().map(|scaling| scaling.value))?;
        Ok(source)
    }
}

/// A model that is only run forward.
#[derive(Args)]
pub struct InferenceArgs {
    /// A Hugging Face folder or hub name, or a preset or config.json (random weights)
    #[arg(long)]
    pub model: String,
    #[command(flatten)]
    pub adapter: AdapterArgs,
    /// A tokenizer.json, or a folder or hub name that has one [default: the model's own, else bytes]
    #[arg(long)]
    pub tokenizer: Option<String>,
    #[command(flatten)]
    pub template: TemplateArgs,
    #[command(flatten)]
    pub rope: RopeArgs,
    #[arg(long, default_value_t = Recipe::Bf16, help = recipe_help())]
    pub recipe: Recipe,
    #[command(flatten)]
    pub bf16: Bf16Args,
    /// Draws samples, and random weights
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    #[command(flatten)]
    pub device: StreamArgs,
}

impl InferenceArgs {
    pub fn source(&self, console: &mut Console) -> Result<Source> {
        let source =
            self.template.apply(self.adapter.open(&self.model, self.tokenizer.as_deref(), console)?, console)?;
        let mut source = self.rope.apply(source)?;
        source.keep_in_bf16(&self.bf16.bf16_layers, console)?;
        if !self.recipe.is_fp8() && !self.bf16.bf16_layers.is_empty() {
            console.note("without a --recipe in FP8, --bf16-layers has no effect");
        }
        if !source.is_pretrained() {
            console.note(&format!("{} is only a shape, so its weights are random", self.model));
        }
        Ok(source)
    }

    /// Asked after the work, when the device has had its chance to refuse a GEMM.
    pub fn note_emulation(&self, stream: &Stream, console: &mut Console) {
        let device = stream.device();
        if self.recipe.is_fp8() && (!device.info().native_fp8.is_set() || stream.detours().emulated > 0) {
            console.note(&format!("{} is emulated on {device}, with the same bytes", self.recipe));
        }
    }
}
