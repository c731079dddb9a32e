//! The gradient's norm, and AdamW.

use fp8_core::DType;
use fp8_core::abi::{AdamW, SumSquares};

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
        for (name, update) in updates {
            list.add(format!("adamw/{dtype}/{name}"), move |rig| adamw(rig, dtype, update));
        }
        // More than some backends take in one launch.
        let large = Update { len: (1 << 24) + 999, ..usual };
        list.add_heavy(format!("adamw/{dtype}/large"), move |rig| adamw(rig, dtype, large));
    }
}

fn adamw(rig: &mut Rig, dtype: DType, Update { len, skipped, sum_squares, clip, first_index }: Update) -> Checked {
    let mut vector = |map: fn(f32) -> f32| -> Checked<_> {
        // The first element has had no gradient yet.
        let values: Vec<f32> = [0.0].into_iter().chain(rig.normals(len - 1)).map(map).collect();
        Ok(rig.matrix(dtype, [1, len], skipped, &values)?.flatten()?)
    };
    let (weight, gradient) = (vector(|x| 0.1 + 0.05 * x)?, vector(|x| 0.01 * x)?);
    let (first, second) = (vector(|x| 0.004 * x)?, vector(|x| 2e-5 * x * x)?);
    // The seed's bits are a signalling NaN's, which must not pass through float arithmetic.
    let step = [0.01, 1.0 - 0.9f32.powi(3), 1.0 - 0.95f32.powi(3), f32::from_bits(0xFFA1_2345)];
    let (step, total) = (rig.input(DType::F32, &[4], &step)?, rig.scalar(sum_squares)?);
    let op = AdamW::new(&weight, &gradient, &first, &second, &step, &total);
    rig.run(op.beta1(0.9).beta2(0.95).epsilon(1e-4).decay(0.1).clip(clip).first_index(first_index))?;

    let tolerance = match dtype {
        _ if !sum_squares.is_finite() => Tolerance::EXACT,
        DType::BF16 => Tolerance::rounding(dtype).nearly_all_exact(),
        _ => Tolerance::rounding(dtype),
    };
    rig.compare("weight", &weight, tolerance)?;
    rig.compare("first_moment", &first, tolerance)?;
    rig.compare("second_moment", &second, tolerance)
}
