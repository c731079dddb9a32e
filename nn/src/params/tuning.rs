//! Which weights of a model train.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::Arc;

use super::{ParamSpec, Role};

/// Tensors are named as in a checkpoint.
#[derive(Clone, Default, PartialEq)]
pub enum Tuning {
    #[default]
    All,
    /// All but these tensors. Those that are packed together are named together.
    AllBut(Arc<BTreeSet<String>>),
    /// Only adapters.
    Lora(Lora),
}

/// Low-rank adaptation: a weight `W` acts as `W + alpha / rank * B A`.
#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    /// What the adapters are said to have. Some may have others.
    pub default: RankAndAlpha,
    /// The weights that have an adapter. The experts of a block all have the same ones, and those that are packed together
    /// have one rank and alpha.
    pub targets: Arc<BTreeMap<String, RankAndAlpha>>,
    /// Whether experts and routers are adapted as PEFT adapts parameters, and not as modules. The modules that an expert
    /// packs then share one `A`, which is named after the first.
    pub is_stacked: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RankAndAlpha {
    pub rank: usize,
    pub alpha: f64,
}

impl Tuning {
    pub fn lora(&self) -> Option<&Lora> {
        if let Self::Lora(lora) = self { Some(lora) } else { None }
    }

    /// Freezes a parameter that does not train.
    pub(super) fn applied_to(&self, spec: ParamSpec) -> ParamSpec {
        match self {
            Self::AllBut(frozen) if spec.names().all(|name| frozen.contains(name)) => ParamSpec { group: None, ..spec },
            Self::Lora(_) if spec.is_trainable() && spec.role != Role::Adapter => {
                ParamSpec { group: None, is_base: true, ..spec }
            }
            _ => spec,
        }
    }
}

/// Ranks compare this text, and thousands of experts have too many names for it.
impl fmt::Debug for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn in_short(tensors: impl Iterator<Item: Hash>) -> String {
            let tensors = Vec::from_iter(tensors);
            format!(
                "{} tensors ({:x})",
                tensors.len(),
                BuildHasherDefault::<DefaultHasher>::default().hash_one(&tensors)
            )
        }
        match self {
            Self::All => f.write_str("all weights"),
            Self::AllBut(frozen) => write!(f, "all but {}", in_short(frozen.iter())),
            Self::Lora(Lora { default: RankAndAlpha { rank, alpha }, targets, is_stacked }) => {
                let targets = targets.iter().map(|(name, own)| (name, own.rank, own.alpha.to_bits(), is_stacked));
                write!(f, "rank {rank} and alpha {alpha} on {}", in_short(targets))
            }
        }
    }
}

impl RankAndAlpha {
    /// The factor on `B A`.
    pub fn scale(&self) -> f64 {
        self.alpha / self.rank as f64
    }
}

impl Lora {
    /// Those of `A` and `B`, for the weight with this name.
    pub fn names(weight: &str) -> [String; 2] {
        let module = weight.strip_suffix(".weight").unwrap_or(weight);
        ["A", "B"].map(|matrix| format!("{module}.lora_{matrix}.weight"))
    }
}
