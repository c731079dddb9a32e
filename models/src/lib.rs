//! Llama3, DeepSeek-V3 and Qwen, their optimizer, data, checkpoints and trainer, on any fp8 backend.
//!
//! A [`Source`] is a model on disk and a [`Corpus`] is its data. A [`Trainer`] puts the model on a device, and either
//! [trains](Trainer::train) it or [times](Trainer::benchmark) its step. A [`Model`] evaluates, generates and saves.

#![forbid(unsafe_code)]

mod balance;
mod data;
mod decoder;
mod delayed;
mod device_memory;
mod error;
mod export;
mod families;
mod feed;
mod files;
mod generate;
mod layers;
mod layout;
mod memory;
mod model;
mod operand;
mod pretrained;
mod probe;
mod progress;
mod random;
mod rope;
mod selection;
mod setting;
mod sharding;
mod source;
mod step;
mod train;
mod untrained;
mod weights;

pub use balance::Router;
pub use data::{Corpus, CorpusSummary, LeftOut, Preparation, Prepared, ReadOptions, prepare};
pub use error::{Error, Result};
pub use export::{ExportFormat, Exported};
pub use families::ModelConfig;
pub use generate::Sampling;
pub use model::{Evaluation, Model};
pub use probe::{Loss, Reading};
pub use progress::Progress;
pub use sharding::agree;
pub use source::Source;
pub use train::{
    Benchmark, Course, Decay, Health, MemoryPlan, PlannedValue, RunFolder, Schedule, Settings, State, StepMetrics,
    Summary, Trainer, read_health, read_metrics,
};
