//! End-to-end tests of the `fp8` command.

mod commands;
mod config;
mod errors;
mod hub;
mod outside;
mod reference;
mod text;
mod training;
