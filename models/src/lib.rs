//! Llama3, DeepSeek-V3 and Qwen, their optimizer, data, checkpoints and trainer, on any fp8 backend.
//!
//! A [`Source`] is a model on disk and a [`Corpus`] is its data. A [`Trainer`] puts the model on a device, and either
//! [trains](Trainer::train) it or [times](Trainer::benchmark) its step. A [`Model`] evaluates, generates and saves.

#![forbid(unsafe_code)]

mod adapter;
mod balance;
mod base;
mod data;
mod device_memory;
mod error;
mod export;
mod families;
mod feed;
mod files;
mod generate;
mod model;
mod normal;
mod prediction;
mod pretrained;
mod progress;
mod random;
mod ranks;
mod sampling;
mod selection;
mod setting;
mod source;
mod start_up;
mod train;
mod tuning;
mod untrained;
mod weights;

pub use balance::Router;
pub use data::{Corpus, CorpusSummary, LeftOut, Preparation, Prepared, ReadOptions, prepare};
pub use error::{Error, Result};
pub use export::{ExportFormat, Exported};
pub use families::{ModelConfig, RopeScaling};
pub use fp8_nn::quant::{Loss, Reading};
pub use generate::Sampling;
pub use model::{Evaluation, Model};
pub use progress::Progress;
pub use ranks::agree;
pub use source::Source;
pub use start_up::{Needs, SharedReader, downloading_once};
pub use train::{
    Benchmark, Course, Decay, Health, HostPlan, Key, KeyKind, MemoryPlan, Mlflow, OptimizerKind, Origin, PlannedValue,
    Projection, RunFolder, Schedule, Settings, StageProjection, State, StepMetrics, Summary, Trainer, read_health,
    read_metrics, stand_in,
};
