//! The optimizer, and the schedule of its learning rate.
//!
//! AdamW updates every parameter, unless Muon takes the hidden matrices from it. Both keep an average of the gradients, so
//! they share the buffer of first moments. Only AdamW has second moments.

mod kind;
mod muon;
mod newton_schulz;
mod pieces;
mod schedule;

use fp8_core::abi::{AdamW, Cast};
use fp8_host::{Stream, Tensor};
use fp8_nn::context::Replica;
use fp8_nn::params::{OptimizerGroup, ParamStore, Placement, Segment};
pub use kind::OptimizerKind;
use rand::Rng;
pub use schedule::{Decay, Schedule};

use self::muon::Muon;
use self::pieces::{Flat, update_in_pieces};
use crate::error::Result;
use crate::random::{Purpose, generator};
use crate::weights::Moments;

const EPSILON: f64 = 1e-8;

#[derive(Clone, Copy)]
pub(crate) struct Hyperparameters {
    pub kind: OptimizerKind,
    /// AdamW's.
    pub betas: [f64; 2],
    /// Muon's.
    pub momentum: f64,
    pub weight_decay: f64,
    /// The largest norm of the gradients; 0 for no clipping.
    pub clip: f64,
    /// Of stochastic rounding.
    pub seed: u64,
}

pub(crate) struct Optimizer {
    hyper: Hyperparameters,
    first_moments: Tensor,
    second_moments: Tensor,
    /// The parameters of AdamW, as the second moments have them.
    of_adamw: Placement,
    muon: Option<Muon>,
    /// The updates so far. A skipped step makes none.
    pub updates: u64,
    /// Those of them that came before AdamW's moments last started from zero.
    pub updates_before_restart: u64,
}

/// What an update is given, on the device.
#[derive(Clone, Copy)]
pub(crate) struct Update<'a> {
    /// Muon leaves anything in them.
    pub gradients: &'a Tensor,
    /// Whether they are to end as a copy of the weights.
    pub leaves_weights: bool,
    /// See [`Optimizer::scalars`].
    pub scalars: &'a Tensor,
    /// Of the gradients of all ranks.
    pub sum_squares: &'a Tensor,
}

impl Update<'_> {
    /// Offloaded `weights` that have just been updated stay in the place of their `gradients`, where the next step finds them.
    fn leave_copy(self, stream: &Stream, weights: &Tensor, gradients: &Tensor) -> Result<()> {
        if self.leaves_weights {
            stream.run(Cast::new(weights, gradients))?;
        }
        Ok(())
    }
}

impl Optimizer {
    /// The length of [`Optimizer::scalars`].
    pub const SCALARS: usize = 4;

    pub fn new(replica @ Replica { stream, store, .. }: &Replica, hyper: Hyperparameters) -> Result<Self> {
        let of_adamw = store.placement.subset(&store.layout, |spec| hyper.kind.has_second_moments(spec));
        let zeros = |placement| store.zeros(stream, placement, store.on_host.has_moments());
        let (first_moments, second_moments) = (zeros(&store.placement)?, zeros(&of_adamw)?);
        let muon = (hyper.kind == OptimizerKind::Muon).then(|| Muon::new(replica)).transpose()?;
        Ok(Self { hyper, first_moments, second_moments, of_adamw, muon, updates: 0, updates_before_restart: 0 })
    }

    /// The first and the second moments, with the names of their folders in a checkpoint.
    pub fn state<'a>(&'a self, store: &'a ParamStore) -> [(&'static str, Moments<'a>); 2] {
        [
            ("first_moments", Moments { flat: &self.first_moments, placement: &store.placement }),
            ("second_moments", Moments { flat: &self.second_moments, placement: &self.of_adamw }),
        ]
    }

    /// What the next update reads from device memory.
    pub fn scalars(&self, lr: f64) -> [f32; Self::SCALARS] {
        let terms = self.updates.saturating_sub(self.updates_before_restart) + 1;
        let [first, second] = self.hyper.betas.map(|beta| 1.0 - beta.powf(terms as f64));
        let rounding_seed = generator(self.hyper.seed, Purpose::Rounding, self.updates).random();
        [lr as f32, first as f32, second as f32, f32::from_bits(rounding_seed)]
    }

    /// Updates the weights, if the gradients are finite.
    pub fn update(&self, replica: &Replica, update: Update) -> Result<()> {
        let Hyperparameters { betas, clip, .. } = self.hyper;
        let [weights, gradients, first] =
            [&replica.store.trainable, update.gradients, &self.first_moments].map(Flat::Whole);
        let flats = [weights, gradients, first, Flat::Subset(&self.second_moments)];
        update_in_pieces(replica, &self.of_adamw, flats, |piece, [weights, gradients, first, second]| {
            let op = AdamW::new(weights, gradients, first, second, update.scalars, update.sum_squares)
                .beta1(betas[0])
                .beta2(betas[1])
                .epsilon(EPSILON)
                .decay(self.decay_of(piece))
                .clip(clip)
                .first_index(piece.logical as u64);
            replica.stream.run(op)?;
            update.leave_copy(&replica.stream, weights, gradients)
        })?;
        self.muon.iter().try_for_each(|muon| muon.update(replica, self, update))
    }

    fn decay_of(&self, piece: &Segment) -> f64 {
        if piece.group == OptimizerGroup::Decayed { self.hyper.weight_decay } else { 0.0 }
    }
}
