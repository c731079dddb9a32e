//! One module for each command.

pub mod bench_inference;
pub mod bench_kernels;
pub mod bench_train;
pub mod check;
pub mod compare;
pub mod completions;
pub mod devices;
pub mod eval;
pub mod export;
pub mod generate;
pub mod plan;
pub mod report;
mod simulation;
pub mod tokenize;
pub mod train;
