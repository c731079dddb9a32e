//! Which rows an all-to-all of expert parallelism sends to whom, and how many a rank has room for.

use std::sync::OnceLock;

use fp8_core::DType;
use fp8_core::abi::{Cast, Fill, GROUP_ALIGNMENT, Piece, Reduction, group_capacity};
use fp8_host::{Ranks, Result, Stream};

use super::Routing;
use crate::mesh::Mesh;
use crate::params::deal_experts;

/// The room of each rank's experts. No token is dropped: a layer that overflows gives NaN, so its step changes nothing.
#[derive(Default)]
pub struct ExpertCapacity {
    /// The tokens that they can take, over their even share.
    factor: f64,
    overflow: OnceLock<Overflow>,
}

#[derive(Clone, Copy)]
pub struct Overflow {
    /// In the whole job.
    pub rank: usize,
    /// The tokens that its experts were sent, over their even share.
    pub load: f64,
    /// The same for those that they have room for.
    pub capacity: f64,
}

impl ExpertCapacity {
    pub fn new(factor: f64) -> Self {
        Self { factor, overflow: OnceLock::new() }
    }

    /// The first that this rank's group has seen.
    pub fn overflow(&self) -> Option<Overflow> {
        self.overflow.get().copied()
    }

    /// The rows to plan for on a rank with `own` of the experts, if each of the `ranks` has a `routing` of this size.
    pub(super) fn rows(&self, ranks: &Ranks, routing: &Routing, own: usize) -> Result<usize> {
        let ([tokens, top_k], [experts, _]) = (routing.slots.dims()?, routing.groups.dims()?);
        let tokens = tokens * ranks.count();
        let planned = (self.factor * (tokens * top_k * own) as f64 / experts as f64).ceil() as usize;
        Ok(group_capacity(planned.min(tokens * top_k.min(own)) as u64, own as u64) as usize)
    }
}

/// Who gets which rows. The host learns it once for each micro-batch and router.
#[derive(Default)]
pub(crate) struct AllToAllPlan {
    /// Of this rank's assignments. There are none if the exchange is called off, and then every result is NaN.
    pub assignments: Vec<Piece>,
    /// Of the rows of its experts.
    pub rows: Vec<Piece>,
    /// The first row and the length of each of its experts' groups.
    pub groups: Vec<i32>,
}

impl AllToAllPlan {
    /// Waits for the routing of all the ranks that share the experts.
    pub fn exchange_counts(stream: &Stream, mesh: &Mesh, capacity: &ExpertCapacity, routing: &Routing) -> Result<Self> {
        let (ranks, [experts, _]) = (&mesh.expert, routing.groups.dims()?);
        let table = stream.device().tensor(DType::I32, &[ranks.count(), experts])?;
        let own = table.slice(0, ranks.rank()..ranks.rank() + 1)?.flatten()?;
        stream.run(Fill::new(&table))?;
        stream.run(Cast::new(&routing.groups.slice(1, 1..2)?.flatten()?, &own))?;
        ranks.all_reduce(&table, Reduction::SUM)?;
        let mut counts: Vec<_> = stream.download::<i32>(&table)?.into_iter().map(|count| count as u64).collect();
        if stream.device().is_dry_run() {
            counts.fill((capacity.factor.min(1.0) * (routing.slots.elements() / experts) as f64) as u64);
        }

        let mut loads = (0..experts).map(|expert| counts[expert..].iter().step_by(experts).sum::<u64>());
        for (rank, own) in deal_experts(experts, ranks.count()).enumerate() {
            let loads: Vec<_> = loads.by_ref().take(own).collect();
            let rows: u64 = loads.iter().map(|load| load.next_multiple_of(GROUP_ALIGNMENT)).sum();
            if rows <= capacity.rows(ranks, routing, own)? as u64 {
                continue;
            }
            // Tokens that are not finite all choose the same experts. Their step is skipped, which is no overflow.
            if !ranks.any(stream.download::<f32>(&routing.weights)?.iter().any(|weight| weight.is_nan()))? {
                let share = (ranks.count() * routing.slots.elements() * own) as f64 / experts as f64;
                let (rank, load) = (mesh.world.rank() - ranks.rank() + rank, loads.iter().sum::<u64>() as f64 / share);
                capacity.overflow.get_or_init(|| Overflow { rank, load, capacity: capacity.factor });
            }
            return Ok(Self::new(&vec![0; counts.len()], ranks));
        }
        Ok(Self::new(&counts, ranks))
    }

    /// `counts` has the assignments of each rank for each expert.
    fn new(counts: &[u64], ranks: &Ranks) -> Self {
        let (experts, me) = (counts.len() / ranks.count(), ranks.rank());
        let holders = deal_experts(experts, ranks.count()).enumerate().flat_map(|(rank, own)| vec![rank; own]);
        let (mut plan, mut assignment, mut row) = (Self::default(), 0, 0);
        for (expert, holder) in holders.enumerate() {
            let length = counts[me * experts + expert];
            plan.assignments.push(Piece { rank: holder as u64, start: assignment, length });
            assignment += length.next_multiple_of(GROUP_ALIGNMENT);
            if holder == me {
                let first = row;
                for (rank, &length) in (0..).zip(counts[expert..].iter().step_by(experts)) {
                    plan.rows.push(Piece { rank, start: row, length });
                    row += length;
                }
                plan.groups.extend([first as i32, (row - first) as i32]);
                row = row.next_multiple_of(GROUP_ALIGNMENT);
            }
        }
        [&mut plan.assignments, &mut plan.rows].into_iter().for_each(|pieces| pieces.retain(|piece| piece.length > 0));
        plan
    }
}
