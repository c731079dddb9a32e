//! The settings of a step, and the training plan around the steps.

mod course;
mod settings;

pub use course::Course;
pub use settings::{Settings, State};
