//! The optimizers, and the state that each keeps.

use fp8_nn::params::ParamSpec;
use serde::{Deserialize, Serialize};

use crate::families::ModelConfig;

/// The rule that updates the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OptimizerKind {
    /// PyTorch's AdamW.
    AdamW,
    /// Muon for the matrices of the blocks, and AdamW for embeddings, the head, routers and vectors.
    Muon,
}

impl OptimizerKind {
    /// Every optimizer, the default first.
    pub const ALL: &[Self] = &[Self::AdamW, Self::Muon];

    /// Its name in a config.
    pub fn name(self) -> &'static str {
        match self {
            Self::AdamW => "adamw",
            Self::Muon => "muon",
        }
    }

    pub(super) fn has_second_moments(self, spec: &ParamSpec) -> bool {
        self == Self::AdamW || !spec.is_hidden_matrix()
    }

    /// The moments that it keeps for a model, on all ranks together.
    pub(crate) fn moments(self, config: &ModelConfig) -> u64 {
        let without_second = if self == Self::AdamW { 0 } else { config.trainable_hidden_weights() };
        config.trainable_parameters().saturating_mul(2) - without_second
    }
}
