//! Training: one step, what is decided before the first, and the runs that are made of them.

mod auto;
mod benchmark;
mod checkpoint;
mod course;
mod disk;
#[cfg(test)]
mod expert_tests;
mod folder;
mod health;
mod journal;
mod logs;
mod manifest;
mod memory_plan;
#[cfg(test)]
mod memory_tests;
mod optimizer;
mod plan;
#[cfg(test)]
mod rank_tests;
mod refusal;
mod run;
mod saver;
mod schedule;
mod settings;
mod shelf;
mod tensorboard;
#[cfg(test)]
mod tests;
mod trainer;

pub use benchmark::Benchmark;
pub use course::Course;
pub use folder::RunFolder;
pub use health::Health;
pub use logs::{read_health, read_metrics};
pub use memory_plan::{MemoryPlan, PlannedValue};
pub(crate) use plan::{gib, room};
pub use run::{StepMetrics, Summary};
pub use schedule::{Decay, Schedule};
pub use settings::{Settings, State};
pub use trainer::Trainer;
