//! Training. A [`Trainer`] takes one step, and `run` has the loop of steps over a [`RunFolder`].

mod benchmark;
mod checkpoint;
mod config;
mod folder;
mod metrics;
mod optim;
mod planner;
mod run;
mod slots;
#[cfg(test)]
mod tests;
mod trainer;

pub use benchmark::Benchmark;
pub use checkpoint::Origin;
pub use config::{Course, Key, KeyKind, Settings, State};
pub use folder::RunFolder;
pub(crate) use folder::check_shared;
pub use metrics::{Health, Mlflow, StepMetrics, Summary, read_health, read_metrics};
pub use optim::{Decay, OptimizerKind, Schedule};
pub use planner::{HostPlan, MemoryPlan, PlannedValue, Projection, StageProjection, stand_in};
pub use trainer::Trainer;
