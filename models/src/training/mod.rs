//! Training: one step, what is decided before the first, and the runs that are made of them.

mod benchmark;
mod folder;
mod optimizer;
mod plan;
mod run;
mod schedule;
mod settings;
#[cfg(test)]
mod tests;
mod trainer;

pub use benchmark::Benchmark;
pub use folder::RunFolder;
pub(crate) use plan::{gib, room};
pub use run::{Course, StepMetrics, Summary};
pub use schedule::{Decay, Schedule};
pub use settings::{Settings, State};
pub use trainer::Trainer;
