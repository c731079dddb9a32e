//! Brings the singular values of a batch of matrices near one, with Muon's five steps of Newton-Schulz.
//!
//! A step is `X = Z X`, where `Z = a + b R + c R²` and `R = X Xᵀ` is the Gram matrix of the shorter side. The next step's
//! is `Z R Z`, so several steps can run on these small symmetric matrices alone, and meet `X` only with the product of
//! their `Z`. Each such step multiplies the rounding error of `R` by 12. F16 can bear two of those, and BF16 none.
//!
//! A batch is one grouped GEMM, with a group for each matrix.

use fp8_core::DType;
use fp8_core::abi::{Cast, Fill, GROUP_ALIGNMENT, Gemm, Multiply, Normalize};
use fp8_host::{Result, Stream, Tensor};

const A: f64 = 3.4445;
const B: f64 = -4.775;
const C: f64 = 2.0315;
/// The least norm that a matrix is divided by.
const EPSILON: f64 = 1e-7;
/// The steps that follow each Gram matrix that is made from `X`.
const STEP_BY_STEP: &[usize] = &[1; 5];
/// The longer run comes last, where no later step can amplify a value that it has pushed too far.
const ON_GRAM_MATRICES: &[usize] = &[2, 3];

/// Zeros around a matrix change nothing, and make it fill its group.
pub(super) fn padded(shape: [usize; 2]) -> [usize; 2] {
    shape.map(|length| length.next_multiple_of(GROUP_ALIGNMENT as usize))
}

/// For so many matrices of one shape.
#[derive(Clone)]
pub(super) struct NewtonSchulz {
    /// With their padding.
    shape: [usize; 3],
    dtype: DType,
    /// Of the rows of the matrices, and of those of their Gram matrices.
    groups: [Tensor; 2],
}

impl NewtonSchulz {
    pub fn new(stream: &Stream, count: usize, shape: [usize; 2]) -> Result<Self> {
        let [rows, columns] = padded(shape);
        let groups = |length: usize| {
            let table: Vec<_> = (0..count).flat_map(|matrix| [matrix * length, length].map(|row| row as i32)).collect();
            let tensor = stream.device().tensor(DType::I32, &[count, 2])?;
            stream.upload(&tensor, &table).map(|()| tensor)
        };
        let dtype = if stream.device().info().f16_gemm.is_set() { DType::F16 } else { DType::BF16 };
        Ok(Self { shape: [count, rows, columns], dtype, groups: [groups(rows)?, groups(rows.min(columns))?] })
    }

    /// Replaces each matrix of the `stacks`, which are the batch between them, by `factor` times its orthogonal form.
    pub fn run(&self, stream: &Stream, stacks: &[Tensor], factor: f64) -> Result<()> {
        // `X` is kept at this scale, which leaves `R²` without a factor.
        let scale = C.powf(0.25);
        let mut x = stream.device().tensor(self.dtype, &self.shape)?;
        for_each_place(&x, stacks, |stack, place| normalize(stream, stack, place, scale))?;

        let [_, rows, columns] = self.shape;
        let gains = self.dtype == DType::F16 && 2 * rows.max(columns) > 3 * rows.min(columns);
        for &steps in if gains { ON_GRAM_MATRICES } else { STEP_BY_STEP } {
            let mut gram = self.gram(stream, &x)?;
            let mut z = self.polynomial(stream, &gram)?;
            let mut all_z = z.clone();
            for _ in 1..steps {
                gram = self.product(stream, &self.product(stream, &z, &gram)?, &z)?;
                z = self.polynomial(stream, &gram)?;
                all_z = self.product(stream, &z, &all_z)?;
            }
            drop((gram, z));
            x = self.transform(stream, &all_z, &x)?;
        }
        for_each_place(&x, stacks, |stack, place| {
            stream.run(Multiply::new(&corner(place, stack)?, stack).factor(factor / scale))
        })
    }

    fn is_tall(&self) -> bool {
        self.shape[1] > self.shape[2]
    }

    fn new_squares(&self, stream: &Stream) -> Result<Tensor> {
        let [count, rows, columns] = self.shape;
        stream.device().tensor(self.dtype, &[count, rows.min(columns), rows.min(columns)])
    }

    /// `X Xᵀ`, or `Xᵀ X` of tall matrices.
    fn gram(&self, stream: &Stream, x: &Tensor) -> Result<Tensor> {
        let gram = self.new_squares(stream)?;
        let [a, b, out] = match self.is_tall() {
            true => [all_rows(x)?.transpose(0, 1)?, all_rows(x)?.transpose(0, 1)?, gram.clone()],
            false => [all_rows(x)?, x.clone(), all_rows(&gram)?],
        };
        stream.run(Gemm::new(&a, &b, &out).groups(&self.groups[0]).symmetric(true)).map(|()| gram)
    }

    /// `Z`
    fn polynomial(&self, stream: &Stream, gram: &Tensor) -> Result<Tensor> {
        let z = self.new_squares(stream)?;
        let (a, out) = (all_rows(gram)?, all_rows(&z)?);
        let square = Gemm::new(&a, gram, &out).groups(&self.groups[1]).symmetric(true);
        stream.run(square.linear(B / C.sqrt()).diagonal(A)).map(|()| z)
    }

    /// Of two polynomials in the same Gram matrix, which are symmetric and commute.
    fn product(&self, stream: &Stream, left: &Tensor, right: &Tensor) -> Result<Tensor> {
        let product = self.new_squares(stream)?;
        let (a, out) = (all_rows(left)?, all_rows(&product)?);
        stream.run(Gemm::new(&a, right, &out).groups(&self.groups[1]).symmetric(true)).map(|()| product)
    }

    /// `Z X`, or `X Zᵀ` of tall matrices.
    fn transform(&self, stream: &Stream, z: &Tensor, x: &Tensor) -> Result<Tensor> {
        let next = stream.device().tensor(self.dtype, &self.shape)?;
        let (a, b) = if self.is_tall() { (all_rows(x)?, z.clone()) } else { (all_rows(z)?, x.transpose(1, 2)?) };
        stream.run(Gemm::new(&a, &b, &all_rows(&next)?).groups(&self.groups[0])).map(|()| next)
    }
}

/// Gives `visit` each of the `stacks`, and its matrices in the `batch`.
fn for_each_place(batch: &Tensor, stacks: &[Tensor], visit: impl Fn(&Tensor, &Tensor) -> Result<()>) -> Result<()> {
    let mut first = 0;
    for stack in stacks {
        let [count, ..] = stack.dims::<3>()?;
        visit(stack, &batch.slice(0, first..first + count)?)?;
        first += count;
    }
    Ok(())
}

/// Writes each matrix with this Frobenius `norm` to its `place`, and pads it.
fn normalize(stream: &Stream, stack: &Tensor, place: &Tensor, norm: f64) -> Result<()> {
    let (mut stack, [count, rows, columns]) = (stack.clone(), place.dims()?);
    if stack.shape() != place.shape() {
        let padded = stream.device().tensor(DType::BF16, &place.shape())?;
        stream.run(Fill::new(&padded))?;
        stream.run(Cast::new(&stack, &corner(&padded, &stack)?))?;
        stack = padded;
    }
    let (x, out) = (stack.reshape(&[count, rows * columns])?, place.reshape(&[count, rows * columns])?);
    stream.run(Normalize::new(&x, &out).factor(norm).epsilon(EPSILON))
}

/// The part of `padded` matrices that has the shape of the `stack`.
fn corner(padded: &Tensor, stack: &Tensor) -> Result<Tensor> {
    let [_, rows, columns] = stack.dims()?;
    padded.slice(1, 0..rows)?.slice(2, 0..columns)
}

fn all_rows(stack: &Tensor) -> Result<Tensor> {
    let [count, rows, columns] = stack.dims()?;
    stack.reshape(&[count * rows, columns])
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_distr::StandardNormal;

    use super::*;
    use crate::train::tests::{cpu, distance};

    /// What five exact steps make of a singular value.
    fn iterated(value: f64) -> f64 {
        (0..5).fold(value, |value, _| A * value + B * value.powi(3) + C * value.powi(5))
    }

    /// So many orthonormal vectors. Only the first `support` of their elements are not zero.
    fn orthonormal(count: usize, length: usize, support: usize, seed: u64) -> Vec<Vec<f64>> {
        let (mut random, mut vectors) = (rand_pcg::Pcg64::seed_from_u64(seed), Vec::<Vec<f64>>::new());
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        for _ in 0..count {
            let mut vector: Vec<_> =
                (0..length).map(|i| if i < support { random.sample(StandardNormal) } else { 0.0 }).collect();
            for earlier in &vectors {
                let share = dot(earlier, &vector);
                vector.iter_mut().zip(earlier).for_each(|(own, other)| *own -= share * other);
            }
            let norm = dot(&vector, &vector).sqrt();
            vectors.push(vector.iter().map(|value| value / norm).collect());
        }
        vectors
    }

    /// How far the iteration lands from the exact one, on a matrix with these singular `values`.
    fn error(dtype: DType, shape @ [rows, columns]: [usize; 2], values: &[f64], support: usize, seed: u64) -> f64 {
        let short = rows.min(columns);
        let vectors = |length| {
            orthonormal(values.len(), length, if length == short { support } else { length }, seed + length as u64)
        };
        let (left, right, norm) =
            (vectors(rows), vectors(columns), values.iter().map(|value| value * value).sum::<f64>().sqrt());
        let matrix = |map: &dyn Fn(f64) -> f64| -> Vec<f32> {
            let values: Vec<_> = values.iter().copied().map(map).collect();
            let at = |i: usize| {
                (0..values.len()).map(|k| values[k] * left[k][i / columns] * right[k][i % columns]).sum::<f64>()
            };
            (0..rows * columns).map(|i| at(i) as f32).collect()
        };
        let stream = cpu();
        let stack = stream.device().tensor(DType::F32, &[1, rows, columns]).unwrap();
        stream.upload(&stack, &matrix(&|value| 1e-4 * value)).unwrap();
        let iteration = NewtonSchulz { dtype, ..NewtonSchulz::new(&stream, 1, shape).unwrap() };
        iteration.run(&stream, std::slice::from_ref(&stack), 3.0).unwrap();
        distance(&stream.download(&stack).unwrap(), &matrix(&|value| 3.0 * iterated(value / norm)))
    }

    #[test]
    fn it_moves_each_singular_value_as_the_polynomial_does() {
        for shape in [[128, 384], [256, 128], [100, 110], [300, 40]] {
            let short = shape[0].min(shape[1]);
            let values: Vec<_> = (1..=short).map(|rank| 1.0 / rank as f64).collect();
            for (dtype, tolerance) in [(DType::F16, 0.02), (DType::BF16, 0.04)] {
                let error = error(dtype, shape, &values, short, 0);
                assert!(error < tolerance, "{dtype} {shape:?}: {error}");
            }
        }
    }

    /// Outliers put a gradient's largest singular value in a few rows. The Gram matrix then has large entries, whose
    /// rounding can push a small value beside it past the point from which the polynomial returns.
    #[test]
    fn a_few_heavy_rows_do_not_make_it_diverge() {
        for seed in 0..60 {
            let second = 0.02 + 0.005 * (seed % 12) as f64;
            let error = error(DType::F16, [128, 256], &[1.0, second], 2 + seed as usize % 5, seed);
            assert!(error < 0.4, "seed {seed}: {error}");
        }
    }
}
