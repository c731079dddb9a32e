//! The flags, as they are typed. A flag that several commands share is declared once, here, and a command's own are in its file.

mod data;
mod declared;
mod filter;
pub mod keys;
mod model;
mod step;
mod train;
pub mod values;

use clap::{Parser, Subcommand};

pub use self::data::{RecordArgs, SequenceArgs, left_out_line};
pub use self::declared::Given;
pub use self::filter::Filter;
pub use self::model::{AdapterArgs, Bf16Args, InferenceArgs, RopeArgs, TemplateArgs, TuningArgs};
pub use self::step::{DEFAULT_MODEL, StepArgs};
pub use self::train::TrainArgs;
pub use self::values::RecipeChoice;
use crate::commands::bench_inference::BenchInferenceArgs;
use crate::commands::bench_kernels::BenchKernelsArgs;
use crate::commands::bench_train::BenchTrainArgs;
use crate::commands::check::CheckArgs;
use crate::commands::compare::CompareArgs;
use crate::commands::devices::DevicesArgs;
use crate::commands::eval::EvalArgs;
use crate::commands::export::ExportArgs;
use crate::commands::generate::GenerateArgs;
use crate::commands::plan::PlanArgs;
use crate::commands::report::ReportArgs;
use crate::commands::tokenize::TokenizeArgs;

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
    /// Show where the memory of a run would go, and what it would recompute or offload to fit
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
    /// Time loading a model, `eval`, `generate` and saving
    Inference(Box<BenchInferenceArgs>),
    /// Time single ops at the shapes of large models
    Kernels(BenchKernelsArgs),
}
