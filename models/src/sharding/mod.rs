//! Spreads a model over ranks, without the layers knowing.
//!
//! A rank holds some rows of each matrix, and some of the experts: see [`Placement`]. A [`Gathering`] makes the matrices
//! of one block whole just before it runs. Experts stay where they are, and tokens go to them through a
//! [`TokenDispatcher`].

mod collector;
mod gathering;
mod placement;
mod token_dispatcher;

use std::sync::{Arc, OnceLock};

pub(crate) use collector::Collector;
use fp8_core::abi::Reduction;
use fp8_host::Ranks;
pub(crate) use gathering::Gathering;
pub(crate) use placement::{Cut, Placement, Segment};
pub(crate) use token_dispatcher::{AllToAllPlan, TokenDispatcher};

use crate::error::{Error, Result, refuse};

/// The groups that a rank belongs to. By default it is alone.
#[derive(Clone, Default)]
pub(crate) struct Mesh {
    pub all: Ranks,
    /// For each [`Cut`]: the ranks that hold a parameter between them, and those that hold the same part as this one.
    axes: [[Ranks; 2]; 3],
    /// The tokens that a rank's experts can take, over their even share.
    capacity: f64,
    /// Why the tokens of a layer did not fit that capacity. Its results are then NaN, so that its step changes nothing.
    overflow: Arc<OnceLock<String>>,
}

impl Mesh {
    /// Runs of `shard_ranks` hold the matrices, and runs of `expert_ranks` the experts.
    pub fn new(all: &Ranks, [shard_ranks, expert_ranks]: [usize; 2], capacity: f64) -> Result<Self> {
        let whole = [Ranks::default(), all.clone()];
        let axis = |length| if length == 1 { Ok(whole.clone()) } else { all.split(length) };
        Ok(Self {
            all: all.clone(),
            axes: [axis(shard_ranks)?, axis(expert_ranks)?, axis(1)?],
            capacity,
            overflow: Arc::default(),
        })
    }

    /// Fails on all ranks if the experts of any were sent more tokens than they have room for.
    pub fn check_capacity(&self) -> Result<()> {
        on_all_ranks(&self.all, self.overflow.get().cloned().map(Error::Run).map_or(Ok(()), Err))
    }

    /// The ranks that hold a parameter between them.
    pub fn holders(&self, cut: Cut) -> &Ranks {
        &self.axes[cut as usize][0]
    }

    /// The ranks that hold the same part of it as this one.
    pub fn replicas(&self, cut: Cut) -> &Ranks {
        &self.axes[cut as usize][1]
    }
}

/// Raises each magnitude to the largest of any rank. A NaN is the largest.
pub(crate) fn largest(ranks: &Ranks, magnitudes: &[f32]) -> Result<Vec<f32>> {
    let mut bits: Vec<_> = magnitudes.iter().map(|value| value.abs().to_bits() as i32).collect();
    ranks.reduce(&mut bits, Reduction::MAX)?;
    Ok(bits.into_iter().map(|bits| f32::from_bits(bits as u32)).collect())
}

/// The sum of each rank's `term`, in their order.
pub(crate) fn total(ranks: &Ranks, term: f64) -> Result<f64> {
    Ok(ranks.each(term.to_bits())?.into_iter().map(f64::from_bits).sum())
}

/// Fails on all ranks if the `outcome` of any is a failure, so that they can still save a checkpoint together.
pub(crate) fn on_all_ranks<T>(ranks: &Ranks, outcome: Result<T>) -> Result<T> {
    if !ranks.any(outcome.is_err())? {
        return outcome;
    }
    let messages = ranks.exchange(&outcome.as_ref().err().map(Error::to_string).unwrap_or_default())?;
    let (rank, message) = messages.iter().enumerate().find(|(_, message)| !message.is_empty()).unzip();
    outcome.and(Err(Error::Run(format!("rank {}: {}", rank.unwrap_or(0), message.map_or("", String::as_str)))))
}

/// Refuses to go on unless every rank gives the same `lines`, each of which names what it holds.
#[doc(hidden)]
pub fn agree(ranks: &Ranks, lines: &str) -> Result<()> {
    let all = ranks.exchange(lines)?;
    let Some(rank) = all.iter().position(|other| *other != all[0]) else { return Ok(()) };
    let [first, other] = [0, rank].map(|rank| all[rank].lines().map(|line| line.trim().trim_end_matches(',')));
    let mut pairs = first.map(Some).chain([None]).zip(other.map(Some).chain([None]));
    let (first, other) = pairs.find(|(first, other)| first != other).unwrap_or_default();
    let [first, other] = [first, other].map(|line| line.map_or("nothing".into(), |line| format!("`{line}`")));
    refuse!("the ranks differ: rank 0 has {first} where rank {rank} has {other}; give all the same flags and files");
}
