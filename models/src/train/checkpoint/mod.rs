//! Checkpoints: what one holds, the proof that it is whole, and when they are saved and removed.

mod disk;
mod manager;
mod manifest;
mod saver;
mod state;

pub(crate) use manager::CheckpointManager;
pub(crate) use manifest::RunIdentity;
pub(crate) use saver::{Saver, without_way_back};
pub(crate) use state::TrainingState;
