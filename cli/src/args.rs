//! The flags, as they are typed. A flag that several commands share is declared once.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use fp8_core::{Flavor, Recipe};
use fp8_host::Stream;
use fp8_models::{Corpus, Decay, ExportFormat, Progress, Settings, Source, State};

use crate::cards::Card;
use crate::console::Console;
use crate::failure::{Failure, Result};

pub const DEFAULT_MODEL: &str = "tiny";
/// The tokens of a document, on average, for a benchmark or a plan, which have no data to tell.
const TYPICAL_DOCUMENT: usize = 512;

/// FP8 training of large language models.
#[derive(Parser)]
#[command(name = "fp8", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print results as JSON lines
    #[arg(long, global = true, display_order = 1000)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Train a model; with no flags, a tiny one on this program's manual
    Train(Box<TrainArgs>),
    /// Measure a model's loss on some data
    Eval(EvalArgs),
    /// Continue a text, or answer in a chat
    Generate(GenerateArgs),
    /// Write a model for an inference server, in BF16 or FP8
    Export(ExportArgs),
    /// Turn text into a corpus of token ids, which runs open at once
    Tokenize(TokenizeArgs),
    /// Show where the memory of a run would go, and what it would make again to fit
    Plan(Box<PlanArgs>),
    /// Train one setup in bf16 and in FP8 recipes, and compare their speed and loss
    Compare(Box<CompareArgs>),
    /// Write one HTML page about some runs
    Report(ReportArgs),
    /// List the devices, and say why a backend has none
    Devices(DevicesArgs),
    /// Check every op of a backend against the CPU's reference
    Check(CheckArgs),
    /// Measure speed
    #[command(subcommand)]
    Bench(Bench),
    /// Print the script that completes this command in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Subcommand)]
pub enum Bench {
    /// Time the step that `train` runs, on random tokens
    Train(Box<BenchTrainArgs>),
    /// Time single ops at the shapes of large models
    Kernels(BenchKernelsArgs),
}

#[derive(Args, Clone)]
#[command(allow_negative_numbers = true)]
pub struct TrainArgs {
    #[command(flatten)]
    pub step: StepArgs,
    /// Files or folders: text, chats, JSON Lines, Parquet, token ids, or a tokenized corpus [default: this program's manual]
    #[arg(long, value_name = "PATH", num_args = 1.., help_heading = "Run")]
    pub data: Vec<PathBuf>,
    /// Data to validate on
    #[arg(long, value_name = "PATH", num_args = 1.., help_heading = "Run")]
    pub val: Vec<PathBuf>,
    /// Hold out this share of the data's documents to validate on
    #[arg(long, value_name = "X", conflicts_with = "val", help_heading = "Run")]
    pub val_fraction: Option<f64>,
    #[command(flatten, next_help_heading = "Run")]
    pub records: RecordArgs,
    /// The folder for the config, the metrics, checkpoints and the model [default: nothing is written]
    #[arg(long, value_name = "DIR", help_heading = "Run")]
    pub out: Option<PathBuf>,
    /// The length of the run in steps
    #[arg(long, value_name = "N", conflicts_with = "epochs", help_heading = "Run")]
    pub steps: Option<u64>,
    /// The length of the run in passes over the data [default: 1]
    #[arg(long, value_name = "X", help_heading = "Run")]
    pub epochs: Option<f64>,
    /// The highest learning rate [default: 2e-5 for pretrained weights, else by the model's width]
    #[arg(long, value_name = "X", help_heading = "Run")]
    pub lr: Option<f64>,
    /// The rate of the last step [default: a tenth of --lr]
    #[arg(long, value_name = "X", help_heading = "Run")]
    pub min_lr: Option<f64>,
    /// Steps over which the rate rises [default: a tenth of them, at most 2000]
    #[arg(long, value_name = "N", help_heading = "Run")]
    pub warmup: Option<u64>,
    /// How the rate then falls: cosine, linear, wsd or constant [default: cosine]
    #[arg(long, value_parser = decay, help_heading = "Run")]
    pub schedule: Option<Decay>,
    /// Validate after every N steps, as well as after the last
    #[arg(long, value_name = "N", help_heading = "Run")]
    pub eval_every: Option<u64>,
    /// Take windows in the order of the files
    #[arg(long, help_heading = "Run")]
    pub no_shuffle: bool,
    /// Save a checkpoint after every N steps, and after the last [default: every half hour]
    #[arg(long, value_name = "N", help_heading = "Checkpoints")]
    pub save_every: Option<u64>,
    /// The number of checkpoints to keep [default: 2]
    #[arg(long, value_name = "N", help_heading = "Checkpoints")]
    pub keep: Option<usize>,
    /// Save a checkpoint after this step and stop, without changing the schedule
    #[arg(long, value_name = "STEP", help_heading = "Checkpoints")]
    pub stop_at: Option<u64>,
    /// Go on with the run in --out from its newest whole checkpoint, or start it if there is none
    #[arg(long, help_heading = "Checkpoints")]
    pub resume: bool,
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct BenchTrainArgs {
    #[command(flatten)]
    pub step: StepArgs,
    /// Give the model this many layers, and random weights
    #[arg(long, value_name = "N", help_heading = "Timing")]
    pub layers: Option<usize>,
    /// Steps to time; the median counts
    #[arg(long, value_name = "N", default_value_t = 4, help_heading = "Timing")]
    pub steps: usize,
    /// Steps to run before those
    #[arg(long, value_name = "N", default_value_t = 2, help_heading = "Timing")]
    pub untimed: usize,
    /// Run one more step, and print its time by op
    #[arg(long, help_heading = "Timing")]
    pub profile: bool,
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct PlanArgs {
    #[command(flatten)]
    pub step: StepArgs,
    /// Plan for a GPU that need not be there: a100, l40s, h100, h200, b200, mi300x, mi325x or mi355x [default: --backend]
    #[arg(long, value_parser = card)]
    pub card: Option<Card>,
    /// Give the model this many layers
    #[arg(long, value_name = "N")]
    pub layers: Option<usize>,
}

/// Everything that decides the work of a training step.
#[derive(Args, Clone)]
pub struct StepArgs {
    /// A TOML file whose keys are these flags; a flag that is given wins
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// A preset or config.json (random weights), or a Hugging Face folder or hub name
    #[arg(long, default_value = DEFAULT_MODEL)]
    pub model: String,
    /// A tokenizer.json, or a folder or hub name that has one [default: the model's own, else bytes]
    #[arg(long)]
    pub tokenizer: Option<String>,
    #[command(flatten)]
    pub template: TemplateArgs,
    #[arg(long, default_value = Recipe::default().name(), value_parser = recipe_choice)]
    #[arg(help = recipe_help() + "; auto times the layers, and uses FP8 where it is faster")]
    pub recipe: RecipeChoice,
    #[command(flatten)]
    pub bf16: Bf16Args,
    /// The precision of weights, gradients and moments: fp32 or bf16 [default: fp32 where it fits]
    #[arg(long, value_parser = state)]
    pub state: Option<State>,
    #[command(flatten)]
    pub windows: WindowArgs,
    /// Micro-batches in a step, on each rank [default: 1]
    #[arg(long, value_name = "N")]
    pub grad_accum: Option<usize>,
    /// Windows in a step on all ranks together, in place of --grad-accum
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
    /// Leave the routers' balancing biases as they are
    #[arg(long)]
    pub no_balance: bool,
    /// The factor on an auxiliary loss that evens out the experts' load [default: 0]
    #[arg(long, value_name = "X")]
    pub aux_loss: Option<f64>,
    /// Keep SwiGLU's input in FP8 for the backward pass, which halves it and changes the gradients a little
    #[arg(long)]
    pub fp8_swiglu_input: bool,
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
    pub device: StreamArgs,
    #[command(flatten)]
    pub ranks: RankArgs,
}

#[derive(Args, Clone)]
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

#[derive(Clone, Copy, PartialEq)]
pub enum RecipeChoice {
    Auto,
    Named(Recipe),
}

#[derive(Args, Clone)]
pub struct Bf16Args {
    /// Keep these linear layers out of FP8, as in layers.0,down_proj; * stands for one word of a name
    #[arg(long, value_name = "NAME,NAME", value_delimiter = ',', num_args = 1..)]
    pub bf16_layers: Vec<String>,
}

#[derive(Args, Clone)]
pub struct TemplateArgs {
    /// A file of Jinja that renders chats, or a folder or hub name that has one [default: the tokenizer's own]
    #[arg(long, value_name = "TEMPLATE")]
    pub chat_template: Option<String>,
}

#[derive(Args, Clone)]
pub struct WindowArgs {
    /// Tokens in a window [default: 512, or the model's context if that is less]
    #[arg(long, value_name = "N")]
    pub seq_len: Option<usize>,
    /// Windows that the device takes at once [default: 2048 tokens' worth, from 1 to 4]
    #[arg(long, value_name = "N")]
    pub batch: Option<usize>,
    /// Stop attention at the end of each document of text, as is always done for chats
    #[arg(long)]
    pub doc_mask: bool,
}

/// A model that is only run forward.
#[derive(Args)]
pub struct InferenceArgs {
    /// A Hugging Face folder or hub name, or a preset or config.json (random weights)
    #[arg(long)]
    pub model: String,
    /// A tokenizer.json, or a folder or hub name that has one [default: the model's own, else bytes]
    #[arg(long)]
    pub tokenizer: Option<String>,
    #[command(flatten)]
    pub template: TemplateArgs,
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

#[derive(Args)]
pub struct EvalArgs {
    #[command(flatten)]
    pub inference: InferenceArgs,
    /// Files or folders: text, chats, JSON Lines, Parquet, token ids, or a tokenized corpus
    #[arg(long, value_name = "PATH", num_args = 1.., required = true)]
    pub data: Vec<PathBuf>,
    #[command(flatten)]
    pub records: RecordArgs,
    #[command(flatten)]
    pub windows: WindowArgs,
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct GenerateArgs {
    #[command(flatten)]
    pub inference: InferenceArgs,
    /// The text to continue [default: the start of a document]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,
    /// Answer --prompt as the assistant, or without it each line of standard input
    #[arg(long)]
    pub chat: bool,
    /// The system message of the chat [default: the template's own]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, requires = "chat")]
    pub system: Option<String>,
    /// The most tokens to add [default: 200]
    #[arg(long, value_name = "N")]
    pub tokens: Option<usize>,
    /// Divides the logits; 0 always takes the likeliest token [default: 0.7]
    #[arg(long, value_name = "X")]
    pub temperature: Option<f64>,
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct CompareArgs {
    /// The recipes to compare with bf16 [default: that of --recipe, rowwise and tensorwise]
    #[arg(long, value_name = "A,B", value_delimiter = ',', num_args = 1..)]
    pub recipes: Vec<Recipe>,
    #[command(flatten)]
    pub train: TrainArgs,
}

#[derive(Args)]
pub struct ReportArgs {
    /// The folders of the runs, which may be live
    #[arg(value_name = "DIR", required = true)]
    pub runs: Vec<PathBuf>,
    /// The page to write
    #[arg(long, value_name = "FILE", default_value = "report.html")]
    pub out: PathBuf,
}

#[derive(Args)]
pub struct ExportArgs {
    /// A Hugging Face folder, such as a run's `model`, or a hub name
    #[arg(long)]
    pub model: String,
    /// A tokenizer.json, or a folder or hub name that has one [default: the model's]
    #[arg(long)]
    pub tokenizer: Option<String>,
    /// bf16, or fp8 as DeepSeek-V3 is published
    #[arg(long, value_parser = export_format, default_value = "bf16")]
    pub format: ExportFormat,
    #[command(flatten)]
    pub bf16: Bf16Args,
    /// The folder to make
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
}

#[derive(Args)]
pub struct TokenizeArgs {
    /// Files or folders of text, JSON Lines or Parquet, perhaps compressed with gzip or zstd
    #[arg(long, value_name = "PATH", num_args = 1.., required = true)]
    pub data: Vec<PathBuf>,
    #[command(flatten)]
    pub records: RecordArgs,
    /// A tokenizer.json, or a folder or hub name that has one [default: bytes]
    #[arg(long, alias = "model")]
    pub tokenizer: Option<String>,
    #[command(flatten)]
    pub template: TemplateArgs,
    /// The folder to make
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
}

#[derive(Args, Clone)]
pub struct RecordArgs {
    /// The field of JSON Lines, or the column of Parquet, that holds the text, or the messages of a chat
    #[arg(long, value_name = "NAME", default_value = Corpus::FIELD)]
    pub field: String,
}

#[derive(Args)]
pub struct DevicesArgs {
    /// List only this backend's: a name, or a plugin's path [default: all that are built in]
    #[arg(long)]
    pub backend: Option<String>,
}

#[derive(Args)]
pub struct CheckArgs {
    #[command(flatten)]
    pub filter: Filter,
    /// Leave out the heavy cases
    #[arg(long)]
    pub quick: bool,
    /// Print every case, and not only those that fail
    #[arg(long, short)]
    pub verbose: bool,
    #[command(flatten)]
    pub device: DeviceArgs,
}

#[derive(Args)]
pub struct BenchKernelsArgs {
    #[command(flatten)]
    pub filter: Filter,
    #[command(flatten)]
    pub device: DeviceArgs,
}

#[derive(Args)]
pub struct Filter {
    /// Take only the cases whose names contain one of these, as in `rope` or `gemm/tilewise`
    #[arg(value_name = "FILTER")]
    words: Vec<String>,
}

#[derive(Args, Clone)]
pub struct DeviceArgs {
    /// auto, cpu, cuda, rocm, vulkan, or a plugin's name or path; cuda:1 is the second GPU
    #[arg(long, default_value = "auto", help_heading = "Device")]
    pub backend: String,
    /// The FP8 formats: ocp, or fnuz as on an MI300 [default: the device's own]
    #[arg(long, value_parser = flavor, help_heading = "Device")]
    pub flavor: Option<Flavor>,
    /// Give the same bits in every run
    #[arg(long, help_heading = "Device")]
    pub deterministic: bool,
    /// Use the CPU's reference path, or a GPU's portable kernels without vendor libraries
    #[arg(long, help_heading = "Device")]
    pub plain: bool,
}

#[derive(Args, Clone)]
pub struct StreamArgs {
    #[command(flatten)]
    pub device: DeviceArgs,
    /// Run fused ops as their primitives
    #[arg(long, help_heading = "Device")]
    pub no_fuse: bool,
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
        let mut settings = self.windows.settings(source, console)?;
        if let RecipeChoice::Named(recipe) = self.recipe {
            settings.recipe = recipe;
        }
        settings.state = self.state;
        settings.grad_accum = self.grad_accum.unwrap_or(settings.grad_accum);
        (settings.global_batch, settings.shard_ranks) = (self.global_batch, self.ranks.shard_ranks);
        settings.expert_ranks = self.ranks.expert_ranks;
        settings.expert_capacity = self.ranks.expert_capacity.unwrap_or(settings.expert_capacity);
        settings.weight_decay = self.weight_decay.unwrap_or(settings.weight_decay);
        settings.betas = self.betas.unwrap_or(settings.betas);
        settings.clip = self.clip.unwrap_or(settings.clip);
        (settings.balance, settings.aux_loss) = (!self.no_balance, self.aux_loss.unwrap_or(settings.aux_loss));
        settings.fp8_swiglu_input = self.fp8_swiglu_input;
        settings.memory = self.memory.map(|gib| (gib * f64::from(1 << 30)) as u64);
        settings.seed = self.seed.unwrap_or(settings.seed);
        settings.health_every = self.health_every.unwrap_or(settings.health_every);
        self.deal(settings, ranks, console)
    }

    /// Deals a step to so many `ranks`.
    pub fn deal(&self, settings: Settings, ranks: usize, console: &mut Console) -> Result<Settings> {
        let settings = settings.on_ranks(ranks)?;
        if self.grad_accum.is_some_and(|given| given != settings.grad_accum) {
            let (windows, grad_accum) = (settings.windows(), settings.grad_accum);
            console.note(&format!("the global batch of {windows} windows makes --grad-accum {grad_accum}"));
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

impl TemplateArgs {
    fn apply(&self, mut source: Source, console: &mut Console) -> Result<Source> {
        self.chat_template.as_ref().map_or(Ok(()), |name| source.set_chat_template(name, console))?;
        Ok(source)
    }
}

impl WindowArgs {
    pub fn mask(&self, corpus: Corpus, console: &mut Console) -> Result<Corpus> {
        let corpus = if self.doc_mask { corpus.mask_documents()? } else { corpus };
        if corpus.documents_per_window() == 1 {
            console.note("--doc-mask finds no window with two documents; a file of text or of ids is one");
        }
        Ok(corpus)
    }

    pub fn settings(&self, source: &Source, console: &mut Console) -> Result<Settings> {
        let mut settings = Settings::new(source.config(), self.seq_len);
        settings.batch = self.batch.unwrap_or(settings.batch);
        settings.documents = if self.doc_mask { settings.seq_len.div_ceil(TYPICAL_DOCUMENT) } else { 0 };
        settings.check()?;
        let (seq_len, context) = (settings.seq_len, source.config().context());
        if source.is_pretrained() && seq_len > context {
            console.note(&format!("--seq-len {seq_len} is beyond the model's context of {context}"));
        }
        Ok(settings)
    }
}

impl InferenceArgs {
    pub fn source(&self, console: &mut Console) -> Result<Source> {
        let mut source =
            self.template.apply(Source::open(&self.model, self.tokenizer.as_deref(), console)?, console)?;
        source.keep_in_bf16(&self.bf16.bf16_layers, console)?;
        if !source.is_pretrained() {
            console.note(&format!("{} is only a shape, so its weights are random", self.model));
        }
        Ok(source)
    }

    /// Asked after the work, when the device has had its chance to refuse a product.
    pub fn note_emulation(&self, stream: &Stream, console: &mut Console) {
        let device = stream.device();
        if self.recipe.is_fp8() && (!device.info().native_fp8.is_set() || stream.detours().emulated > 0) {
            console.note(&format!("{} is emulated on {device}, with the same bytes", self.recipe));
        }
    }
}

impl Filter {
    /// The chosen cases. A word that matches none is refused, or a typing slip would pass for success.
    pub fn select<T>(&self, mut cases: Vec<T>, name: impl Fn(&T) -> &str) -> Result<Vec<T>> {
        if let Some(word) = self.words.iter().find(|word| !cases.iter().any(|case| name(case).contains(*word))) {
            let example = cases.first().map_or("", &name);
            return Err(Failure::input(format!("no case has `{word}` in its name; names are like `{example}`")));
        }
        cases.retain(|case| self.words.is_empty() || self.words.iter().any(|word| name(case).contains(word)));
        Ok(cases)
    }
}

fn recipe_help() -> String {
    let names: Vec<_> = Recipe::ALL.iter().map(|recipe| recipe.name()).collect();
    format!("How linear layers compute: {}", names.join(", "))
}

type Parsed<T> = std::result::Result<T, String>;

fn one_of<T: Copy>(text: &str, choices: &[T], name: impl Fn(T) -> String) -> Parsed<T> {
    choices
        .iter()
        .copied()
        .find(|&choice| name(choice).eq_ignore_ascii_case(text))
        .ok_or_else(|| format!("choose one of {}", choices.iter().copied().map(&name).collect::<Vec<_>>().join(", ")))
}

fn recipe_choice(text: &str) -> Parsed<RecipeChoice> {
    if text.eq_ignore_ascii_case("auto") {
        return Ok(RecipeChoice::Auto);
    }
    text.parse().map(RecipeChoice::Named).map_err(|unknown| format!("{unknown}, auto"))
}

fn export_format(text: &str) -> Parsed<ExportFormat> {
    one_of(text, ExportFormat::ALL, |format| format.name().into())
}

fn decay(text: &str) -> Parsed<Decay> {
    one_of(text, Decay::ALL, |decay| decay.name().into())
}

pub fn state(text: &str) -> Parsed<State> {
    one_of(text, State::ALL, |state| state.name().into())
}

fn card(text: &str) -> Parsed<Card> {
    one_of(text, Card::ALL, |card| card.name.into())
}

fn positive(text: &str) -> Parsed<f64> {
    text.parse()
        .ok()
        .filter(|number: &f64| *number > 0.0 && number.is_finite())
        .ok_or_else(|| "give a number above 0".into())
}

fn flavor(text: &str) -> Parsed<Flavor> {
    one_of(text, &[Flavor::OCP, Flavor::FNUZ], |flavor| flavor.to_string())
}

fn pair(text: &str) -> Parsed<[f64; 2]> {
    let numbers: Option<Vec<f64>> = text.split(',').map(|number| number.trim().parse().ok()).collect();
    numbers.and_then(|numbers| numbers.try_into().ok()).ok_or_else(|| "give two numbers, as in 0.9,0.95".into())
}
