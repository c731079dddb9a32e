//! Keeps the ranks of a job in agreement.

use fp8_host::Ranks;

use crate::error::{Error, Result, refuse};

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
