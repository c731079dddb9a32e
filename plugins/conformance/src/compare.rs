//! When two results count as the same.

use std::iter::zip;

use fp8_core::DType;

use crate::rig::{Checked, Stop};

/// An element may be off by `relative` times its expected value, plus `absolute` times the usual size of the values in
/// its row and column. Where a value is expected not to be finite, any such value will do.
#[derive(Clone, Copy)]
pub struct Tolerance {
    relative: f64,
    absolute: f64,
    /// The share of the elements that may differ at all.
    inexact: f64,
    /// No element's usual size is below this share of the whole result's.
    floor: f64,
}

impl Tolerance {
    pub const EXACT: Self = Self { relative: 0.0, absolute: 0.0, inexact: 0.0, floor: 0.25 };

    /// For f32 arithmetic in any order, rounded once to `dtype`: in BF16, one step.
    pub fn rounding(dtype: DType) -> Self {
        match dtype {
            DType::BF16 => Self { relative: 1.0 / 128.0, absolute: 1e-3, inexact: 1.0, ..Self::EXACT },
            DType::F16 => Self { relative: 1.0 / 1024.0, absolute: 2e-4, inexact: 1.0, ..Self::EXACT },
            _ => Self { relative: 2e-5, absolute: 5e-5, inexact: 1.0, ..Self::EXACT },
        }
    }

    /// The same for a result of a value that may have been rounded before.
    pub fn rounding_twice(dtype: DType) -> Self {
        let once = Self::rounding(dtype);
        Self { relative: 2.0 * once.relative, ..once }
    }

    /// For sums whose terms or partial results are rounded too.
    pub fn at_least(self, absolute: f64) -> Self {
        Self { absolute: self.absolute.max(absolute), ..self }
    }

    /// For differences of large terms, whose error does not shrink with the result.
    pub fn cancelling(self) -> Self {
        Self { floor: 1.0, ..self }
    }

    /// For results whose zeros must be exact.
    pub fn at_most(self, absolute: f64) -> Self {
        Self { absolute: self.absolute.min(absolute), ..self }
    }

    /// For results that differ only where the last bit of an f32 tips a rounding.
    pub fn nearly_all_exact(self) -> Self {
        Self { inexact: 0.01, ..self }
    }
}

/// A result as it was read from a device.
pub struct Observed {
    pub name: &'static str,
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
    pub tolerance: Tolerance,
}

impl Observed {
    pub fn compare(&self, expected: &[f32]) -> Checked {
        let (Self { name, values, tolerance, .. }, count) = (self, expected.len());
        assert_eq!(values.len(), count, "a case expects one value per element");
        let usual = usual_sizes(expected, self.shape.last().copied().unwrap_or(1), tolerance.floor);
        let allowed = |i: usize| tolerance.relative * f64::from(expected[i].abs()) + tolerance.absolute * usual(i);
        let error = |i: usize| match (values[i].is_finite(), expected[i].is_finite()) {
            (true, true) => (f64::from(values[i]) - f64::from(expected[i])).abs(),
            (false, false) => 0.0,
            _ => f64::INFINITY,
        };

        let wrong: Vec<usize> = (0..count).filter(|&i| error(i) > allowed(i) || error(i).is_infinite()).collect();
        if let Some(&worst) =
            wrong.iter().max_by(|&&a, &&b| (error(a) - allowed(a)).total_cmp(&(error(b) - allowed(b))))
        {
            let (found, wanted, place) = (values[worst], expected[worst], self.index(worst));
            return Err(Stop::Wrong(format!(
                "{name}{place:?} is {found:?}, not {wanted:?} ± {:.1e}; {} of {count} are off, the first at {:?}",
                allowed(worst),
                wrong.len(),
                self.index(wrong[0]),
            )));
        }
        match (0..count).filter(|&i| error(i) > 0.0).count() {
            inexact if inexact as f64 > (tolerance.inexact * count as f64).ceil() => {
                Err(Stop::Wrong(format!("{inexact} of the {count} elements of {name} are rounded the other way")))
            }
            _ => Ok(()),
        }
    }

    fn index(&self, flat: usize) -> Vec<usize> {
        let inner = |axis: usize| self.shape[axis + 1..].iter().product::<usize>();
        (0..self.shape.len()).map(|axis| flat / inner(axis) % self.shape[axis]).collect()
    }
}

/// Estimates each element's size from the root mean squares of its row and its column, so that large rows neither fail
/// for their rounding nor hide faults in small ones. Never below `floor` times the whole's.
fn usual_sizes(values: &[f32], width: usize, floor: f64) -> impl Fn(usize) -> f64 + use<> {
    let (mut rows, mut columns) = (vec![0.0; values.len() / width], vec![0.0; width]);
    for (row, values) in zip(&mut rows, values.chunks(width)) {
        for (column, &value) in zip(&mut columns, values).filter(|(_, value)| value.is_finite()) {
            *row += f64::from(value).powi(2);
            *column += f64::from(value).powi(2);
        }
    }
    let total: f64 = rows.iter().sum();
    let floor = total / values.len() as f64 * floor * floor;
    move |i| (rows[i / width] * columns[i % width] / total).max(floor).sqrt()
}
