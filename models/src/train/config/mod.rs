//! The settings of a step, and the training plan around the steps. Both serialize under the keys of a run's config.

mod course;
mod keys;
mod settings;

pub use course::Course;
pub use settings::{Settings, State};
