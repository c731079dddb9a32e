#![allow(dead_code, reason = "each test file uses a part")]

use fp8_core::Format;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

pub fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/../tests/fixtures/numerics/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

pub fn seeded() -> ProptestConfig {
    ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

pub fn formats() -> impl Strategy<Value = Format> {
    prop::sample::select(&Format::ALL[..])
}
