//! Muon, as `torch.optim.Muon` has it under `match_rms_adamw`: Nesterov's momentum, orthogonalized matrix by matrix.
//!
//! The gradients' buffer holds each stage of the update in turn, so Muon needs no buffer but that of its momentum.

use fp8_core::abi::{Nesterov, Sgd};
use fp8_nn::context::Replica;
use fp8_nn::parallel::{Round, rounds};
use fp8_nn::params::{ParamSpec, Placement};

use super::newton_schulz::{NewtonSchulz, padded};
use super::pieces::{Flat, update_in_pieces};
use super::{Optimizer, Update};
use crate::error::Result;

/// The root mean square of AdamW's usual update. Muon's is given the same, so the learning rate and the decay carry over.
const UPDATE_RMS: f64 = 0.2;
/// The elements that a rank orthogonalizes at once, at least and at most. The most keep all multiprocessors busy.
const BATCH_ELEMENTS: [usize; 2] = [1 << 26, 1 << 29];
/// Between those, a batch is this part of a rank's weights, which takes less memory than their second moments would.
const BATCHES: usize = 8;

pub(super) struct Muon {
    placement: Placement,
    /// A rank that owns no matrix in a round only lends its parts.
    rounds: Vec<(Round, Option<NewtonSchulz>)>,
}

impl Muon {
    pub fn new(Replica { stream, store, .. }: &Replica) -> Result<Self> {
        let (layout, [least, most]) = (&store.layout, BATCH_ELEMENTS);
        let weights: usize = layout.linears().map(|weight| layout[weight].elements()).sum();
        let batch = (weights / store.mesh().world.count() / BATCHES).clamp(least, most);
        let rounds = rounds(layout, &store.placement, |shape| (batch / padded(shape).iter().product::<usize>()).max(1));
        let mut made = Vec::<(Round, Option<NewtonSchulz>)>::new();
        for round in rounds {
            let iteration = match made.last() {
                Some((last, iteration)) if (last.count, last.shape) == (round.count, round.shape) => iteration.clone(),
                _ => (round.count > 0).then(|| NewtonSchulz::new(stream, round.count, round.shape)).transpose()?,
            };
            made.push((round, iteration));
        }
        Ok(Self { placement: store.placement.subset(layout, ParamSpec::is_hidden_matrix), rounds: made })
    }

    pub fn update(&self, replica: &Replica, optimizer: &Optimizer, update: Update) -> Result<()> {
        let (stream, hyper, Update { gradients, scalars, sum_squares, .. }) =
            (&replica.stream, &optimizer.hyper, update);
        let flats = [gradients, &optimizer.first_moments].map(Flat::Whole);
        update_in_pieces(replica, &self.placement, flats, |piece, [gradients, momentum]| {
            let op = Nesterov::new(gradients, momentum, scalars, sum_squares).beta(hyper.momentum);
            Ok(stream.run(op.clip(hyper.clip).first_index(piece.logical as u64))?)
        })?;

        for (round, iteration) in &self.rounds {
            // An orthogonal matrix's root mean square is one over the root of its longer side.
            let factor = UPDATE_RMS * (round.shape[0].max(round.shape[1]) as f64).sqrt();
            round.apply(stream, gradients, |stacks| {
                iteration.iter().try_for_each(|it| it.run(stream, stacks, factor))
            })?;
        }

        let flats = [&replica.store.trainable, gradients].map(Flat::Whole);
        update_in_pieces(replica, &self.placement, flats, |piece, [weights, direction]| {
            let op = Sgd::new(weights, direction, scalars, sum_squares).decay(optimizer.decay_of(piece));
            stream.run(op.first_index(piece.logical as u64))?;
            update.leave_copy(stream, weights, direction)
        })
    }
}
