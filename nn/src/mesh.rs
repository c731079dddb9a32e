//! The device mesh: the groups of ranks that this one belongs to, by the name of their axis.

use fp8_core::abi::Reduction;
use fp8_host::{Ranks, Result};

/// By default a rank is alone on every axis.
#[derive(Clone, Default)]
pub struct Mesh {
    /// All ranks. They write a checkpoint together, and stop together.
    pub world: Ranks,
    /// Those that take different sequences: `dp_shard` by `dp_replicate`.
    pub data_parallel: Ranks,
    /// Those that hold each matrix between them: FSDP (ZeRO-3).
    pub dp_shard: Ranks,
    /// Those that hold the same rows as this one: HSDP.
    pub dp_replicate: Ranks,
    /// Those that hold a layer's experts between them: expert parallelism.
    pub expert: Ranks,
    /// Those that hold the same experts as this one.
    pub expert_replicate: Ranks,
    alone: Ranks,
}

/// How a parameter is divided among ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sharding {
    /// By bands of rows, along `dp_shard`. It is gathered for use.
    Rows,
    /// By experts, along `expert`. It is used where it is.
    Experts,
    /// Every rank has all of it.
    Replicated,
}

impl Mesh {
    /// Runs of `shard_ranks` neighbours hold the matrices, and runs of `expert_ranks` the experts.
    pub fn new(world: &Ranks, shard_ranks: usize, expert_ranks: usize) -> Result<Self> {
        let split = |length| if length == 1 { Ok([Ranks::default(), world.clone()]) } else { world.split(length) };
        let [dp_shard, dp_replicate] = split(shard_ranks)?;
        let [expert, expert_replicate] = split(expert_ranks)?;
        let (world, data_parallel, alone) = (world.clone(), world.clone(), Ranks::default());
        Ok(Self { world, data_parallel, dp_shard, dp_replicate, expert, expert_replicate, alone })
    }

    /// The ranks that hold a parameter between them.
    pub fn holders(&self, sharding: Sharding) -> &Ranks {
        match sharding {
            Sharding::Rows => &self.dp_shard,
            Sharding::Experts => &self.expert,
            Sharding::Replicated => &self.alone,
        }
    }

    /// The ranks that hold the same part of it as this one.
    pub fn replicas(&self, sharding: Sharding) -> &Ranks {
        match sharding {
            Sharding::Rows => &self.dp_replicate,
            Sharding::Experts => &self.expert_replicate,
            Sharding::Replicated => &self.data_parallel,
        }
    }
}

/// Raises each magnitude to the largest of any rank. A NaN is the largest.
pub fn largest(ranks: &Ranks, magnitudes: &[f32]) -> Result<Vec<f32>> {
    let mut bits: Vec<_> = magnitudes.iter().map(|value| value.abs().to_bits() as i32).collect();
    ranks.reduce(&mut bits, Reduction::MAX)?;
    Ok(bits.into_iter().map(|bits| f32::from_bits(bits as u32)).collect())
}

/// The sum of each rank's `term`, in their order.
pub fn total(ranks: &Ranks, term: f64) -> Result<f64> {
    Ok(ranks.each(term.to_bits())?.into_iter().map(f64::from_bits).sum())
}
