//! Brings each hidden matrix of a flat buffer to one rank, its *owner*, which changes it as a whole, and then back to all
//! that hold a part of it.
//!
//! Matrices of one shape go together, in rounds. An expert is owned by a rank that has it already, and the others are
//! dealt to all ranks of their pipeline stage. Its first rank thus has the most of each shape, and stands for all in a plan.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use fp8_core::abi::{Cast, Piece};
use fp8_host::{Ranks, Result, Stream, Tensor};

use crate::mesh::Sharding;
use crate::params::{Holding, Layout, Part, Placement};

/// What this rank does in one round.
pub struct Round {
    /// Of each matrix.
    pub shape: [usize; 2],
    /// The matrices that this rank owns.
    pub count: usize,
    route: Route,
}

enum Route {
    /// No other rank holds any of them. They are these stacks of the flat buffer.
    InPlace(Vec<Stack>),
    Exchange(Exchange),
}

/// Evenly spaced matrices, such as a layer's experts, or the same projection of all layers.
#[derive(Debug, PartialEq)]
struct Stack {
    start: usize,
    step: usize,
    count: usize,
}

/// The pieces of two all-to-alls, between the flat buffer and a staging buffer that starts with the whole matrices.
#[derive(Default)]
struct Exchange {
    ranks: Ranks,
    to_owners: Vec<Piece>,
    from_holders: Vec<Piece>,
    to_holders: Vec<Piece>,
    from_owners: Vec<Piece>,
    /// They follow the matrices in the staging buffer.
    strips: Vec<Strip>,
    staging_elements: usize,
}

/// Some columns of some rows, as a rank holds them under tensor parallelism.
struct Strip {
    /// Of its packed copy in the staging buffer.
    start: usize,
    /// Counted through all the whole matrices.
    rows: Range<usize>,
    columns: Range<usize>,
}

/// The rounds of all hidden matrices that train. In each, a rank owns at `most` so many of a shape.
pub fn rounds(layout: &Layout, placement: &Placement, most: impl Fn([usize; 2]) -> usize) -> Vec<Round> {
    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    for part in layout.parts() {
        let spec = &layout[part.parameter];
        if spec.is_hidden_matrix() && spec.is_trainable() && placement.is_here(part.parameter) {
            let is_expert = placement.sharding(part.parameter) == Sharding::Experts;
            kinds.entry(([part.shape[0], part.shape[1]], is_expert)).or_default().push(part);
        }
    }
    let (mesh, mut rounds) = (&placement.mesh, Vec::new());
    for ((shape, is_expert), matrices) in kinds {
        let (mut owned, mut of_holder) = (vec![Vec::new(); mesh.stage.count()], vec![0; mesh.expert.count()]);
        for (number, matrix) in matrices.iter().enumerate() {
            let owner = if is_expert {
                let holder = placement.holder_of_expert(matrix.parameter, &matrix.range);
                holder + mesh.expert.count() * (take_turn(&mut of_holder[holder]) % mesh.expert_replicate.count())
            } else {
                number % mesh.stage.count()
            };
            owned[owner].push(matrix);
        }
        let longest = owned.iter().map(Vec::len).max().unwrap_or(0);
        let length = longest.div_ceil(longest.div_ceil(most(shape)));
        let stays = if is_expert { mesh.expert_replicate.count() == 1 } else { mesh.stage.count() == 1 };
        for first in (0..longest).step_by(length) {
            let of = |owner: usize| owned[owner].iter().skip(first).take(length).copied();
            let (own, mut exchange) = (of(mesh.stage.rank()), Exchange::default());
            let count = own.len();
            let route = if stays {
                let starts = own.filter_map(|matrix| Some(placement.locate(matrix.parameter, &matrix.range)?.start));
                Route::InPlace(stacks(starts.collect(), shape[0] * shape[1]))
            } else {
                (exchange.ranks, exchange.staging_elements) = (mesh.stage.clone(), count * shape[0] * shape[1]);
                own.enumerate().for_each(|(place, matrix)| exchange.own(placement, matrix, place));
                for owner in 0..mesh.stage.count() {
                    of(owner).for_each(|matrix| exchange.lend(placement, matrix, owner));
                }
                Route::Exchange(exchange)
            };
            rounds.push(Round { shape, count, route });
        }
    }
    rounds
}

fn take_turn(turns: &mut usize) -> usize {
    std::mem::replace(turns, *turns + 1)
}

/// Few stacks that have the matrices of this `size` with these `starts`, since each stack takes launches of its own.
fn stacks(starts: BTreeSet<usize>, size: usize) -> Vec<Stack> {
    /// A layer has no more dense matrices of one shape.
    const NEIGHBOURS: usize = 8;
    // Each layer's experts come first, since a stack with a longer step would take some and leave the rest in fragments.
    let starts = Vec::from_iter(starts);
    let (experts, dense): (Vec<_>, Vec<_>) = starts.chunk_by(|a, b| a + size == *b).partition(|run| run.len() > 2);
    let mut stacks: Vec<_> = experts.iter().map(|run| Stack { start: run[0], step: size, count: run.len() }).collect();
    let mut starts = BTreeSet::from_iter(dense.concat());
    while let Some(start) = starts.pop_first() {
        let count = |step: usize| 1 + (1..).take_while(|place| starts.contains(&(start + place * step))).count();
        let steps = starts.iter().take(NEIGHBOURS).map(|next| next - start);
        let step = steps.max_by_key(|&step| count(step)).unwrap_or(size);
        let count = count(step);
        (1..count).for_each(|place| _ = starts.remove(&(start + place * step)));
        stacks.push(Stack { start, step, count });
    }
    stacks
}

impl Round {
    /// Lets `change` work in place on the matrices of `flat` that this rank owns, as stacks of them.
    pub fn apply(&self, stream: &Stream, flat: &Tensor, change: impl FnOnce(&[Tensor]) -> Result<()>) -> Result<()> {
        let [rows, columns] = self.shape;
        let size = rows * columns;
        let view = |buffer: &Tensor, &Stack { start, step, count }: &Stack| {
            let elements = buffer.slice(0, start..start + (count - 1) * step + size)?;
            elements.unfold(size, step)?.reshape(&[count, rows, columns])
        };
        let exchange = match &self.route {
            Route::InPlace(stacks) if stacks.is_empty() => return Ok(()),
            Route::InPlace(stacks) => {
                return change(&stacks.iter().map(|stack| view(flat, stack)).collect::<Result<Vec<_>>>()?);
            }
            Route::Exchange(exchange) => exchange,
        };
        let staging = stream.device().tensor(flat.dtype(), &[exchange.staging_elements.max(1)])?;
        exchange.ranks.all_to_all(flat, &exchange.to_owners, &staging, &exchange.from_holders)?.wait()?;
        if self.count > 0 {
            let whole = view(&staging, &Stack { start: 0, step: size, count: self.count })?;
            let all_rows = whole.reshape(&[self.count * rows, columns])?;
            let strips = exchange.strips.iter().map(|strip| strip.views(&staging, &all_rows));
            let strips = strips.collect::<Result<Vec<_>>>()?;
            strips.iter().try_for_each(|[packed, in_matrix]| stream.run(Cast::new(packed, in_matrix)))?;
            change(&[whole])?;
            strips.iter().try_for_each(|[packed, in_matrix]| stream.run(Cast::new(in_matrix, packed)))?;
        }
        exchange.ranks.all_to_all(&staging, &exchange.to_holders, flat, &exchange.from_owners)?.wait()
    }
}

impl Exchange {
    /// Adds a matrix that this rank owns, at this `place` of its stack. It comes from the holders nearest to this rank.
    fn own(&mut self, placement: &Placement, matrix: &Part, place: usize) {
        let (holders, width) = (holders(placement, matrix), matrix.shape[1]);
        for holder in 0..holders {
            let Some(theirs) = placement.holding(matrix.parameter, holder, &matrix.range) else { continue };
            let mut start = place * matrix.range.len() + theirs.span().start - matrix.range.start;
            if let [first, _, ..] = &theirs.runs[..] {
                let (rows, columns) =
                    (start / width..start / width + theirs.runs.len(), start % width..start % width + first.len());
                start = self.staging_elements;
                self.staging_elements += theirs.elements();
                self.strips.push(Strip { start, rows, columns });
            }
            let theirs = Holding { start, ..theirs };
            self.from_holders.push(piece(self.ranks.rank() / holders * holders + holder, &theirs));
            self.to_holders.extend((holder..self.ranks.count()).step_by(holders).map(|rank| piece(rank, &theirs)));
        }
    }

    /// Adds what this rank holds of a matrix that has this `owner`.
    fn lend(&mut self, placement: &Placement, matrix: &Part, owner: usize) {
        let Some(own) = placement.locate(matrix.parameter, &matrix.range) else { return };
        let holders = holders(placement, matrix);
        self.to_owners.extend((owner / holders == self.ranks.rank() / holders).then(|| piece(owner, &own)));
        self.from_owners.push(piece(owner, &own));
    }
}

impl Strip {
    /// Its packed copy, and its place among the rows of the whole matrices.
    fn views(&self, staging: &Tensor, all_rows: &Tensor) -> Result<[Tensor; 2]> {
        let in_matrix = all_rows.slice(0, self.rows.clone())?.slice(1, self.columns.clone())?;
        let packed = staging.slice(0, self.start..self.start + in_matrix.elements())?.reshape(&in_matrix.shape())?;
        Ok([packed, in_matrix])
    }
}

/// How many neighbouring ranks hold one copy of a matrix between them.
fn holders(placement: &Placement, matrix: &Part) -> usize {
    placement.mesh.holders(placement.sharding(matrix.parameter)).count()
}

fn piece(rank: usize, holding: &Holding) -> Piece {
    Piece { rank: rank as u64, start: holding.start as u64, length: holding.elements() as u64 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_same_matrix_of_all_layers_is_one_stack_and_so_are_neighbours() {
        let of_layers = (0..4).flat_map(|layer| [100 * layer, 100 * layer + 30]);
        let starts = of_layers.chain([1000, 1010, 1020, 1040, 1060, 1080]).collect();
        let expected = [(1000, 10, 3), (0, 100, 4), (30, 100, 4), (1040, 20, 3)];
        assert_eq!(stacks(starts, 10), expected.map(|(start, step, count)| Stack { start, step, count }));
    }

    #[test]
    fn a_shared_expert_leaves_the_routed_ones_in_one_stack() {
        let starts = (0..3).flat_map(|layer| [0, 20, 30, 40, 50, 60, 70, 80, 90].map(|start| 1000 * layer + start));
        let expected = [(20, 10, 8), (1020, 10, 8), (2020, 10, 8), (0, 1000, 3)];
        assert_eq!(stacks(starts.collect(), 10), expected.map(|(start, step, count)| Stack { start, step, count }));
    }
}
