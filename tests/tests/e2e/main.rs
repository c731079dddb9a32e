//! End-to-end tests of the `fp8` command.

mod accidents;
mod chats;
mod commands;
mod config;
mod data;
mod embedding;
mod emulated;
mod errors;
mod examples;
mod experts;
mod export;
mod frozen;
mod health;
mod hub;
mod large;
mod memory;
mod nvidia;
mod outside;
mod ranks;
mod reference;
mod report;
mod resume;
mod selection;
mod text;
mod training;
mod vulkan;
