//! The files of a Hugging Face model, and how its safetensors are read and written.

pub(crate) mod blocks;
pub(crate) mod checksum;
pub(crate) mod joint;
pub(crate) mod output;
pub(crate) mod reader;
#[cfg(test)]
mod tests;
pub(crate) mod writer;

pub(crate) use fp8_data::files::{Companions, MAX_JSON_BYTES, is_plain_name, partial, read_json};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const GENERATION_CONFIG: &str = "generation_config.json";
pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

/// For property tests that try the same cases in every run.
#[cfg(test)]
pub(crate) fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
