//! What a case works with: seeded data in guarded buffers, and a `run` that notices stray writes.

use std::fmt;
use std::iter::zip;

use fp8_core::abi::{Access, Op, ROW_ALIGNMENT, View};
use fp8_core::{DType, round_to_bf16, widen_bf16};
use fp8_host::{Device, Stream, Tensor};
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;
use rand_pcg::Pcg64Mcg;

use crate::compare::{Observed, Tolerance};

/// The bytes on each side of every buffer.
const GUARD: usize = 1024;

/// What outputs hold before an op: NaN as f32, BF16, E8M0 and OCP's FP8.
pub const POISON: u8 = 0xFF;

/// Why a case ended early.
pub enum Stop {
    Host(fp8_host::Error),
    Wrong(String),
}

pub type Checked<T = ()> = Result<T, Stop>;

impl From<fp8_host::Error> for Stop {
    fn from(error: fp8_host::Error) -> Self {
        Self::Host(error)
    }
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host(error) => error.fmt(f),
            Self::Wrong(why) => f.write_str(why),
        }
    }
}

pub struct Rig {
    pub stream: Stream,
    /// The device under test, also in the reference's run. What a case chooses by device, it chooses by this one, so that
    /// both runs do the same work.
    pub tested: Device,
    random: Pcg64Mcg,
    /// Each with its guards.
    buffers: Vec<Tensor>,
    observed: Vec<Observed>,
}

impl Rig {
    /// The case's name is the seed, so a case has the same data whichever others run.
    pub fn new(device: &Device, tested: &Device, name: &str) -> Self {
        let seed = name.bytes().fold(0u64, |seed, byte| seed.wrapping_mul(131).wrapping_add(byte.into()));
        let stream = device.stream().with_cpu_fallback(false).with_workspace_checks(true);
        Self {
            stream,
            tested: tested.clone(),
            random: Pcg64Mcg::seed_from_u64(seed),
            buffers: Vec::new(),
            observed: Vec::new(),
        }
    }

    pub fn into_observed(self) -> Vec<Observed> {
        self.observed
    }

    pub fn device(&self) -> &Device {
        self.stream.device()
    }

    /// A dry run only reads zeros, and must go on to a case's later ops.
    pub fn is_dry(&self) -> bool {
        self.device().is_dry_run()
    }

    /// Standard normal numbers.
    pub fn normals(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| self.random.sample(StandardNormal)).collect()
    }

    /// A normal matrix whose rows, and whose runs of 32 columns, differ in size, so that a misplaced scale shows.
    pub fn uneven(&mut self, [rows, columns]: [usize; 2]) -> Vec<f32> {
        let mut sizes =
            |count| -> Vec<f32> { (0..count).map(|_| self.random.random_range(-2f32..2.0).exp2()).collect() };
        let (down, across, tiles) = (sizes(rows), sizes(columns.div_ceil(32)), sizes(5));
        let size =
            |row: usize, column: usize| down[row] * across[column / 32] * tiles[(row / 128 * 2 + column / 128) % 5];
        zip(0.., self.normals(rows * columns)).map(|(i, value)| value * size(i / columns, i % columns)).collect()
    }

    pub fn indices(&mut self, count: usize, limit: usize) -> Vec<i32> {
        (0..count).map(|_| self.random.random_range(0..limit as i32)).collect()
    }

    /// Poisoned bytes between guards. The guards are NaNs too, and differ by buffer, so that copying one shows.
    pub fn bytes(&mut self, count: usize) -> Checked<Tensor> {
        let guard = [0x81 + self.buffers.len() as u8 % 63, 0xFF].repeat(GUARD / 2);
        let buffer = self.device().tensor(DType::U8, &[GUARD + count + GUARD])?;
        self.stream.upload(&buffer, &[&guard[..], &vec![POISON; count], &guard].concat())?;
        let inside = buffer.slice(0, GUARD..GUARD + count)?;
        self.buffers.push(buffer);
        Ok(inside)
    }

    /// A poisoned, packed tensor.
    pub fn output(&mut self, dtype: DType, shape: &[usize]) -> Checked<Tensor> {
        Ok(self.bytes(shape.iter().product::<usize>() * dtype.bytes() as usize)?.reinterpret(dtype, shape)?)
    }

    pub fn input(&mut self, dtype: DType, shape: &[usize], values: &[f32]) -> Checked<Tensor> {
        let tensor = self.output(dtype, shape)?;
        self.stream.upload_f32(&tensor, values)?;
        Ok(tensor)
    }

    pub fn normal(&mut self, dtype: DType, shape: &[usize]) -> Checked<Tensor> {
        let values = self.normals(shape.iter().product());
        self.input(dtype, shape, &values)
    }

    pub fn scalar(&mut self, value: f32) -> Checked<Tensor> {
        self.input(DType::F32, &[1], &[value])
    }

    pub fn integers(&mut self, shape: &[usize], values: &[i32]) -> Checked<Tensor> {
        let tensor = self.output(DType::I32, shape)?;
        self.stream.upload(&tensor, values)?;
        Ok(tensor)
    }

    /// An i32 output. Poison would read as -1, which is a result.
    pub fn stale_integers(&mut self, shape: &[usize]) -> Checked<Tensor> {
        self.integers(shape, &vec![-7; shape.iter().product()])
    }

    /// A matrix with `margin` columns of NaN on each side of its rows.
    pub fn matrix(
        &mut self,
        dtype: DType,
        [rows, columns]: [usize; 2],
        margin: usize,
        values: &[f32],
    ) -> Checked<Tensor> {
        let side = vec![f32::NAN; margin];
        let wide: Vec<f32> = values.chunks(columns).flat_map(|row| [&side, row, &side].concat()).collect();
        Ok(self.input(dtype, &[rows, columns + 2 * margin], &wide)?.slice(1, margin..margin + columns)?)
    }

    /// A poisoned matrix with `margin` columns on each side of its rows.
    pub fn output_matrix(&mut self, dtype: DType, [rows, columns]: [usize; 2], margin: usize) -> Checked<Tensor> {
        Ok(self.output(dtype, &[rows, columns + 2 * margin])?.slice(1, margin..margin + columns)?)
    }

    /// Runs an op, and checks that every byte outside the views that it may write is as it was.
    pub fn run<'a>(&mut self, op: impl Into<Op<&'a Tensor>>) -> Checked {
        let op = op.into();
        let snapshot =
            || self.buffers.iter().map(|buffer| self.stream.download::<u8>(buffer)).collect::<Result<Vec<_>, _>>();
        let before = snapshot()?;
        self.stream.run(op)?;
        for (buffer, (mut before, after)) in zip(&self.buffers, zip(before, snapshot()?)) {
            let mut nearest = None;
            op.map(|name, access, tensor| {
                for part in [Some((*tensor).clone()), tensor.scales()].iter().flatten() {
                    let Some(start) = start_within(part.view(), buffer.view()) else { continue };
                    nearest.get_or_insert((name, start));
                    if access == Access::Write {
                        let runs = byte_runs(part.view()).map(|(offset, len)| start + offset..start + offset + len);
                        runs.for_each(|run| before[run.clone()].copy_from_slice(&after[run]));
                    }
                }
            });
            if let Some(stray) = zip(&before, &after).position(|(before, after)| before != after) {
                let place = nearest.map_or("a buffer that is none of its arguments".into(), |(name, start)| {
                    format!("byte {} from the start of `{name}`", stray as i64 - start as i64)
                });
                return Err(Stop::Wrong(format!("{} wrote where it must not: {place}", op.name())));
            }
        }
        Ok(())
    }

    /// The elements of a tensor of any strides, in row-major order.
    pub fn read(&self, tensor: &Tensor) -> Checked<Vec<f32>> {
        let (bytes, dtype) = (tensor.bytes(), tensor.dtype());
        let size = dtype.bytes() as usize;
        let span = bytes.reinterpret(dtype, &[bytes.elements() / size])?;
        let values = match dtype {
            DType::I32 => self.stream.download::<i32>(&span)?.into_iter().map(|value| value as f32).collect(),
            _ => self.stream.download_f32(&span)?,
        };
        Ok(byte_runs(tensor.view()).flat_map(|(offset, len)| &values[offset / size..][..len / size]).copied().collect())
    }

    /// Has the tensor, as it is now, compared with the reference's.
    pub fn compare(&mut self, name: &'static str, tensor: &Tensor, tolerance: Tolerance) -> Checked {
        self.observed.push(Observed { name, shape: tensor.shape(), values: self.read(tensor)?, tolerance });
        Ok(())
    }

    /// Checks that a packed tensor still holds its poison.
    pub fn expect_untouched(&self, what: &str, tensor: &Tensor) -> Checked {
        let untouched =
            self.is_dry() || self.stream.download::<u8>(&tensor.bytes())?.iter().all(|&byte| byte == POISON);
        if untouched { Ok(()) } else { Err(Stop::Wrong(format!("{what} were written"))) }
    }

    /// Compares the tensor with a stated answer, repeated as often as it takes.
    pub fn expect(&self, name: &'static str, tensor: &Tensor, answer: &[f32], tolerance: Tolerance) -> Checked {
        if self.is_dry() {
            return Ok(());
        }
        let answer: Vec<f32> = answer.iter().copied().cycle().take(tensor.elements()).collect();
        Observed { name, shape: tensor.shape(), values: self.read(tensor)?, tolerance }.compare(&answer)
    }
}

pub fn as_bf16(value: f32) -> f32 {
    widen_bf16(round_to_bf16(value))
}

pub fn transposed(values: &[f32], [rows, columns]: [usize; 2]) -> Vec<f32> {
    let of_matrix = |i: usize| i % rows * columns + i / rows;
    values.chunks(rows * columns).flat_map(|matrix| (0..matrix.len()).map(move |i| matrix[of_matrix(i)])).collect()
}

fn start_within(view: &View, buffer: &View) -> Option<usize> {
    let start = view.offset.checked_sub(buffer.offset)?;
    (view.buffer == buffer.buffer && start < buffer.span()).then_some(start as usize)
}

/// The offset and length of each run of bytes that belongs to a view, in the order of its elements.
fn byte_runs(view: &View) -> impl Iterator<Item = (usize, usize)> {
    let (size, rank) = (view.dtype.bytes(), view.dims().len());
    let (outer, run) = if view.has_packed_rows() && rank > 0 { (rank - 1, view.shape[rank - 1]) } else { (rank, 1) };
    let len = if view.dtype.is_fp8() { run.next_multiple_of(ROW_ALIGNMENT) } else { run * size };
    (0..view.elements() / run).map(move |index| {
        let step = |(rest, offset), axis: usize| {
            (rest / view.shape[axis], offset + rest % view.shape[axis] * view.strides[axis])
        };
        (((0..outer).rev().fold((index, 0), step).1 * size) as usize, len as usize)
    })
}
