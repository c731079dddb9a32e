//! AdamW with clipping, over flat buffers.

use fp8_core::abi::{AdamW, Fill, Reduction, SumSquares};
use fp8_host::Tensor;
use rand::Rng;

use crate::error::Result;
use crate::model::Model;
use crate::random::{Purpose, generator};
use crate::sharding::Segment;

const EPSILON: f64 = 1e-8;

#[derive(Clone, Copy)]
pub(crate) struct Hyperparameters {
    pub betas: [f64; 2],
    pub weight_decay: f64,
    /// The largest norm of the gradients; 0 for no clipping.
    pub clip: f64,
    /// Of stochastic rounding.
    pub seed: u64,
}

pub(crate) struct Optimizer {
    pub gradients: Tensor,
    pub first_moments: Tensor,
    pub second_moments: Tensor,
    /// The updates so far. A skipped step makes none.
    pub updates: u64,
}

impl Optimizer {
    /// The length of [`Optimizer::scalars`].
    pub const SCALARS: usize = 4;

    pub fn new(model: &Model) -> Result<Self> {
        let zeros = || -> Result<Tensor> {
            let flat = model.stream.device().tensor(model.weights.dtype(), &model.weights.shape())?;
            model.stream.run(Fill::new(&flat))?;
            Ok(flat)
        };
        Ok(Self { gradients: zeros()?, first_moments: zeros()?, second_moments: zeros()?, updates: 0 })
    }

    /// What the next update reads from device memory.
    pub fn scalars(&self, hyper: Hyperparameters, lr: f64) -> [f32; Self::SCALARS] {
        let [first, second] = hyper.betas.map(|beta| 1.0 - beta.powf((self.updates + 1) as f64));
        let rounding_seed = generator(hyper.seed, Purpose::Rounding, self.updates).random();
        [lr as f32, first as f32, second as f32, f32::from_bits(rounding_seed)]
    }

    /// Sums the gradients over their replicas, adds their squares to `sum_squares`, and updates the weights if that sum is finite.
    pub fn update(&self, model: &Model, hyper: Hyperparameters, scalars: &Tensor, sum_squares: &Tensor) -> Result<()> {
        for (cut, elements) in &model.placement.sections {
            let (gradients, replicas) =
                (self.gradients.slice(0, elements.clone())?, model.placement.mesh.replicas(*cut));
            replicas.all_reduce(&gradients, Reduction::SUM)?;
            if replicas.is_first() {
                model.stream.run(SumSquares::new(&gradients, sum_squares))?;
            }
        }
        model.ranks().all_reduce(sum_squares, Reduction::SUM)?;
        for Segment { elements, logical, decays } in &model.placement.runs {
            let part = |flat: &Tensor| flat.slice(0, elements.clone());
            let (weights, gradients) = (part(&model.weights)?, part(&self.gradients)?);
            let (first, second) = (part(&self.first_moments)?, part(&self.second_moments)?);
            let op = AdamW::new(&weights, &gradients, &first, &second, scalars, sum_squares)
                .beta1(hyper.betas[0])
                .beta2(hyper.betas[1])
                .epsilon(EPSILON)
                .decay(if *decays { hyper.weight_decay } else { 0.0 })
                .clip(hyper.clip)
                .first_index(*logical as u64);
            model.stream.run(op)?;
        }
        Ok(())
    }
}
