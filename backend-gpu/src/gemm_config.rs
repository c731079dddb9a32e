//! The tile, waves and stages of the portable GEMM, and which of them a chip can run.

use std::{env, fmt};

use fp8_sdk::{Error, Result};

use crate::Geometry;

/// The bytes of K in one stage.
const STAGE_DEPTH: u32 = 128;
/// With more, a lane spills: it also holds the fragments of both operands, and the next stage on its way.
const MAX_ACCUMULATORS: u32 = 64;

/// How `gemm.cu` divides its work. Every config adds up a result's terms in the same order, so all give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GemmConfig {
    /// The rows and columns of a block's results. No more than 128 rows, so that a tile lies in one group.
    pub(crate) tile: [u32; 2],
    /// The waves, or warps, down and across the tile.
    pub(crate) waves: [u32; 2],
    /// The buffers in shared memory: 1 or 2.
    pub(crate) stages: u32,
}

impl GemmConfig {
    /// Legal on every chip, and taken wherever nothing is timed.
    pub const DEFAULT: Self = Self { tile: [128, 128], waves: [2, 4], stages: 2 };

    const ALL: [Self; 5] = [
        Self::DEFAULT,
        // Reads a quarter less for each result.
        Self { tile: [128, 256], waves: [2, 4], stages: 2 },
        // Reads a third less of shared memory, and leaves room there for a second block.
        Self { tile: [128, 128], waves: [2, 2], stages: 1 },
        // Skips more of the padding of small groups.
        Self { tile: [64, 128], waves: [2, 4], stages: 2 },
        // Fills the multiprocessors where there are few results.
        Self { tile: [64, 64], waves: [2, 2], stages: 2 },
    ];

    /// Those that a chip can run, the default first.
    pub fn legal(chip: Geometry) -> Vec<Self> {
        Self::ALL.into_iter().filter(|config| config.fits(chip)).collect()
    }

    /// The name in `FP8_GEMM_CONFIG`.
    pub fn forced() -> Option<String> {
        env::var("FP8_GEMM_CONFIG").ok().filter(|name| !name.is_empty())
    }

    /// A device's candidates for autotuning: the legal ones, or only the one that is forced.
    pub fn candidates(chip: Geometry) -> Result<Vec<Self>> {
        Self::forced().map_or_else(|| Ok(Self::legal(chip)), |name| Ok(vec![Self::named(&name, chip)?]))
    }

    fn named(name: &str, chip: Geometry) -> Result<Self> {
        let legal = Self::legal(chip);
        legal.iter().copied().find(|config| config.to_string() == name).ok_or_else(|| {
            let names: Vec<_> = legal.iter().map(Self::to_string).collect();
            Error::unsupported(format!("FP8_GEMM_CONFIG is {name}, and this GPU has {}", names.join(", ")))
        })
    }

    pub(crate) fn threads(self, chip: Geometry) -> u32 {
        self.waves[0] * self.waves[1] * chip.lanes
    }

    fn fits(self, chip: Geometry) -> bool {
        let ([m, n], threads) = (self.tile, self.threads(chip));
        let shared_bytes = self.stages * (m + n) * STAGE_DEPTH;
        // Transposing an operand takes two threads for each of its lines.
        shared_bytes <= chip.shared_bytes && m * n / threads <= MAX_ACCUMULATORS && 2 * m.max(n) <= threads
    }
}

/// As in `128x128_w8_s2`.
impl fmt::Display for GemmConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tile: [m, n], waves: [down, across], stages } = self;
        write!(f, "{m}x{n}_w{}_s{stages}", down * across)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chip(lanes: u32, shared_kib: u32) -> Geometry {
        Geometry { lanes, multiprocessors: 100, shared_bytes: shared_kib << 10, mx: false }
    }

    #[test]
    fn each_chip_has_the_configs_that_fit_its_registers_and_shared_memory() {
        let names = |chip| GemmConfig::legal(chip).iter().map(ToString::to_string).collect::<Vec<_>>().join(" ");
        for nvidia in [chip(32, 99), chip(32, 227)] {
            assert_eq!(names(nvidia), "128x128_w8_s2 64x128_w8_s2 64x64_w4_s2");
        }
        assert_eq!(names(chip(64, 64)), "128x128_w8_s2 128x128_w4_s1 64x128_w8_s2 64x64_w4_s2");
        assert_eq!(GemmConfig::legal(chip(64, 160)), GemmConfig::ALL);
    }

    #[test]
    fn a_config_that_the_chip_lacks_is_refused_with_those_that_it_has() {
        assert_eq!(GemmConfig::named("128x256_w8_s2", chip(64, 160)).unwrap().tile, [128, 256]);
        let refusal = GemmConfig::named("128x256_w8_s2", chip(64, 64)).unwrap_err().to_string();
        assert!(refusal.contains("has 128x128_w8_s2, 128x128_w4_s1"), "{refusal}");
    }
}
