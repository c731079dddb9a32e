//! The gradient's norm, and the ops that update weights and moments.

use fp8_core::DType;
use fp8_core::abi::{AdamW, Nesterov, Sgd, SumSquares};
use fp8_host::Tensor;

use super::{FLOATS, List};
use crate::compare::Tolerance;
use crate::rig::{Checked, Rig};

#[derive(Clone, Copy)]
struct Update {
    len: usize,
    /// Elements before the views, which then are not aligned.
    skipped: usize,
    sum_squares: f32,
    clip: f64,
    first_index: u64,
}

pub fn add(list: &mut List) {
    for dtype in FLOATS {
        for (len, skipped, last) in [(1, 0, 2.0), (130, 1, 2.0), (70_001, 0, 50.0), (136, 0, f32::NAN), (40, 0, 1e30)] {
            list.add(format!("sum_squares/{dtype}/{len}"), move |rig| {
                let values = [rig.normals(len - 1), vec![last]].concat();
                let (x, sum) = (rig.matrix(dtype, [1, len], skipped, &values)?.flatten()?, rig.scalar(3.0)?);
                rig.run(SumSquares::new(&x, &sum))?;
                rig.compare("sum", &sum, Tolerance::rounding(DType::F32))
            });
        }
        let usual = Update { len: 4099, skipped: 0, sum_squares: 0.25, clip: 1.0, first_index: 0 };
        let updates = [
            ("unclipped", usual),
            ("clipped", Update { sum_squares: 9.0, len: 20_000, first_index: 4099, ..usual }),
            ("no_clip", Update { sum_squares: 9.0, clip: 0.0, ..usual }),
            ("unaligned", Update { len: 130, skipped: 1, first_index: 1, ..usual }),
            ("across_index_2^32", Update { first_index: (1 << 32) - 1001, ..usual }),
            ("skipped_for_nan", Update { sum_squares: f32::NAN, ..usual }),
            ("skipped_for_infinity", Update { sum_squares: f32::INFINITY, ..usual }),
        ];
        // More than some backends take in one launch.
        let large = ("large", Update { len: (1 << 24) + 999, ..usual });
        for (name, update) in updates.into_iter().chain([large]) {
            for (op, play) in [("adamw", adamw as fn(&mut Rig, _, _) -> _), ("nesterov", nesterov), ("sgd", sgd)] {
                list.push(format!("{op}/{dtype}/{name}"), name == "large", move |rig| play(rig, dtype, update));
            }
        }
    }
}

impl Update {
    /// Its first element has had no gradient yet.
    fn vector(self, rig: &mut Rig, dtype: DType, of_normal: fn(f32) -> f32) -> Checked<Tensor> {
        let values: Vec<f32> = [0.0].into_iter().chain(rig.normals(self.len - 1)).map(of_normal).collect();
        Ok(rig.matrix(dtype, [1, self.len], self.skipped, &values)?.flatten()?)
    }

    /// The ops' `step` and `sum_squares`.
    fn scalars(self, rig: &mut Rig) -> Checked<[Tensor; 2]> {
        // The seed's bits are a signalling NaN's, which must not pass through float arithmetic.
        let step = [0.01, 1.0 - 0.9f32.powi(3), 1.0 - 0.95f32.powi(3), f32::from_bits(0xFFA1_2345)];
        Ok([rig.input(DType::F32, &[4], &step)?, rig.scalar(self.sum_squares)?])
    }

    fn tolerance(self, dtype: DType) -> Tolerance {
        match dtype {
            _ if !self.sum_squares.is_finite() => Tolerance::EXACT,
            DType::BF16 => Tolerance::rounding(dtype).nearly_all_exact(),
            _ => Tolerance::rounding(dtype),
        }
    }
}

fn adamw(rig: &mut Rig, dtype: DType, update: Update) -> Checked {
    let mut vector = |of_normal| update.vector(rig, dtype, of_normal);
    let (weight, gradient) = (vector(|x| 0.1 + 0.05 * x)?, vector(|x| 0.01 * x)?);
    let (first, second) = (vector(|x| 0.004 * x)?, vector(|x| 2e-5 * x * x)?);
    let [step, total] = update.scalars(rig)?;
    let op = AdamW::new(&weight, &gradient, &first, &second, &step, &total);
    rig.run(op.beta1(0.9).beta2(0.95).epsilon(1e-4).decay(0.1).clip(update.clip).first_index(update.first_index))?;
    rig.compare("weight", &weight, update.tolerance(dtype))?;
    rig.compare("first_moment", &first, update.tolerance(dtype))?;
    rig.compare("second_moment", &second, update.tolerance(dtype))
}

fn nesterov(rig: &mut Rig, dtype: DType, update: Update) -> Checked {
    let (gradient, momentum) = (update.vector(rig, dtype, |x| 0.01 * x)?, update.vector(rig, dtype, |x| 0.004 * x)?);
    let [step, total] = update.scalars(rig)?;
    let op = Nesterov::new(&gradient, &momentum, &step, &total);
    rig.run(op.beta(0.95).clip(update.clip).first_index(update.first_index))?;
    rig.compare("gradient", &gradient, update.tolerance(dtype))?;
    rig.compare("momentum", &momentum, update.tolerance(dtype))
}

fn sgd(rig: &mut Rig, dtype: DType, update: Update) -> Checked {
    let (weight, direction) = (update.vector(rig, dtype, |x| 0.1 + 0.05 * x)?, update.vector(rig, dtype, |x| 0.2 * x)?);
    let [step, total] = update.scalars(rig)?;
    rig.run(Sgd::new(&weight, &direction, &step, &total).decay(0.1).first_index(update.first_index))?;
    rig.compare("weight", &weight, update.tolerance(dtype))
}
