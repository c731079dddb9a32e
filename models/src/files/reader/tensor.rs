//! Decodes the values of one stored tensor, whatever its type, its scales and its strides.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use fp8_core::Format;
use half::{bf16, f16};
use rayon::prelude::*;
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;

use crate::error::{Error, Result};
use crate::files::blocks::{self, ScaleGrid};

/// What one thread reads at once.
const READ_BYTES: usize = 1 << 20;
/// What the codes of MXFP4 stand for below the sign bit.
const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

/// A file of tensors. All who read it at one time share one handle, since opening is slow on NFS and FUSE. It is closed
/// after the last, unless it is `held`: an open file keeps its room on the disk when its checkpoint is removed.
pub(super) struct Shard {
    pub(super) path: PathBuf,
    shared: Mutex<Weak<File>>,
    held: OnceLock<Arc<File>>,
    /// The offset and the values of the last tensor whose [scattered](StoredTensor::scattered) parts were read.
    decoded: Mutex<Option<(usize, Arc<[f32]>)>>,
}

impl Shard {
    pub fn new(path: PathBuf) -> Self {
        Self { path, shared: Mutex::default(), held: OnceLock::new(), decoded: Mutex::default() }
    }

    pub fn open(&self) -> Result<Arc<File>> {
        let mut shared = self.shared.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(file) = shared.upgrade() {
            return Ok(file);
        }
        let file = Arc::new(File::open(&self.path).map_err(|cause| Error::reading(&self.path, cause))?);
        *shared = Arc::downgrade(&file);
        Ok(file)
    }
}

/// A tensor of a file, or a part of one.
#[derive(Clone)]
pub(crate) struct StoredTensor {
    pub(super) file: Arc<Shard>,
    /// Where the file's data begins, after its header.
    pub(super) base: u64,
    pub(super) info: TensorInfo,
    /// Its own shape, and its first element within `info`'s.
    pub(super) shape: Vec<usize>,
    pub(super) first: usize,
    /// The stored elements from one row to the next, and from one column to the next, unless it is packed.
    pub(super) strides: Option<[usize; 2]>,
    /// Whether those take it through all of the file's tensor.
    pub(super) is_scattered: bool,
    /// Whether each byte holds two values, the first in its low bits.
    pub(super) is_fp4: bool,
    /// Those of a tensor in FP8 or FP4.
    pub(super) scales: Option<Arc<Scales>>,
    /// A row of a matrix, and the row that reads as a copy of it.
    pub(super) copied_row: Option<[usize; 2]>,
    /// Of a matrix that has grown: the rows that are stored, and what each later one reads as.
    pub(super) added_rows: Option<(usize, Arc<[f32]>)>,
}

pub(super) struct Scales {
    pub(super) name: String,
    pub(super) stored: StoredTensor,
    /// Absent if they do not fit their tensor.
    pub(super) grid: Option<ScaleGrid>,
}

/// A tensor as it is stored in E4M3, with a scale for each block of 128 by 128.
pub(crate) struct InBlocks {
    pub codes: Vec<u8>,
    scales: Vec<f32>,
    grid: ScaleGrid,
    /// Its first element within the matrices that the grid lies over.
    first: usize,
}

impl InBlocks {
    pub fn scale_of(&self, element: usize) -> f32 {
        self.scales[self.grid.index(self.first + element)]
    }
}

impl StoredTensor {
    /// All of one in a `file` whose data begins at `base`.
    pub(super) fn new(file: Arc<Shard>, base: u64, info: &TensorInfo) -> Self {
        Self {
            file,
            base,
            info: info.clone(),
            shape: info.shape.clone(),
            first: 0,
            strides: None,
            is_scattered: false,
            is_fp4: false,
            scales: None,
            copied_row: None,
            added_rows: None,
        }
    }

    /// Those of a packed matrix.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        let columns = self.shape[1];
        Self { shape: vec![rows.len(), columns], first: self.first + rows.start * columns, ..self.clone() }
    }

    /// One of many matrices whose elements take turns in all of this tensor, which is decoded once if they are read in a row.
    pub fn scattered(&self, first: usize, shape: [usize; 2], strides: [usize; 2]) -> Self {
        Self { shape: shape.into(), first, strides: Some(strides), is_scattered: true, ..self.clone() }
    }

    /// Fills `values` with the elements from `start` on.
    pub fn read(&self, start: usize, values: &mut [f32]) -> Result<()> {
        self.read_stored(start, values)?;
        let Some([from, to]) = self.copied_row.map(|rows| rows.map(|row| row * self.shape[1])) else { return Ok(()) };
        let (first, end) = (start.max(to), (start + values.len()).min(to + self.shape[1]));
        if first < end { self.read_stored(from + first - to, &mut values[first - start..end - start]) } else { Ok(()) }
    }

    /// Fills `bytes` with the elements from `start` on, if they are stored as just such a run of `dtype`. Says whether they are.
    pub fn copy_as(&self, dtype: Dtype, start: usize, bytes: &mut [u8]) -> Result<bool> {
        let is_plain = self.strides.is_none() && self.copied_row.is_none() && self.added_rows.is_none();
        if !is_plain || self.info.dtype != dtype || self.scales.is_some() {
            return Ok(false);
        }
        self.read_bytes(self.first + start, bytes).map(|()| true)
    }

    fn read_stored(&self, start: usize, mut values: &mut [f32]) -> Result<()> {
        if let Some((rows, mean)) = &self.added_rows {
            let (stored, added) = values.split_at_mut((rows * mean.len()).saturating_sub(start).min(values.len()));
            added.iter_mut().zip(start + stored.len()..).for_each(|(value, index)| *value = mean[index % mean.len()]);
            values = stored;
        }
        let Some([down, across]) = self.strides.filter(|_| !values.is_empty()) else {
            return self.read_run(start, values);
        };
        let columns = self.shape.get(1).copied().unwrap_or(1);
        let [first, last] = [start, start + values.len() - 1].map(|element| element / columns * down);
        let (whole, mut own);
        let run = if self.is_scattered {
            whole = self.decoded()?;
            &whole[self.first + first..]
        } else {
            own = vec![0.0; last - first + (columns - 1) * across + 1];
            self.read_run(first, &mut own)?;
            &own
        };
        let place = |element: usize| element / columns * down + element % columns * across - first;
        values.par_iter_mut().enumerate().for_each(|(offset, value)| *value = run[place(start + offset)]);
        Ok(())
    }

    /// All of the file's tensor.
    fn decoded(&self) -> Result<Arc<[f32]>> {
        let offset = self.info.data_offsets.0;
        // The lock is not held while other threads decode.
        let last = || self.file.decoded.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, values)) = last().clone().filter(|(of, _)| *of == offset) {
            return Ok(values);
        }
        let mut values = vec![0.0; self.info.shape.iter().product()];
        Self { first: 0, ..self.clone() }.read_run(0, &mut values)?;
        let values = Arc::<[f32]>::from(values);
        *last() = Some((offset, values.clone()));
        Ok(values)
    }

    /// Keeps its files open, so that it can still be read once they are removed.
    pub fn hold(&self) -> Result<()> {
        let file = self.file.open()?;
        self.file.held.get_or_init(|| file);
        self.scales.as_ref().map_or(Ok(()), |scales| scales.stored.hold())
    }

    /// Whether it is stored with more precision than BF16 has.
    pub fn exceeds_bf16(&self) -> bool {
        is_wide_float(self.info.dtype) && self.info.dtype != Dtype::BF16
    }

    /// Whether reading a few of its rows takes as long as reading them all.
    pub fn is_transposed(&self) -> bool {
        self.strides.is_some_and(|[_, across]| across > 1)
    }

    /// Consecutive elements of the file, counted from its own first.
    fn read_run(&self, start: usize, values: &mut [f32]) -> Result<()> {
        let start = self.first + start;
        if self.is_fp4 {
            let bytes = self.bytes(start / 2, (start % 2 + values.len()).div_ceil(2))?;
            values.par_iter_mut().enumerate().for_each(|(offset, value)| {
                let place = start % 2 + offset;
                let code = usize::from(bytes[place / 2] >> (place % 2 * 4));
                *value = if code & 8 == 0 { E2M1[code & 7] } else { -E2M1[code & 7] };
            });
        } else {
            floats(self.info.dtype, &self.bytes(start, values.len())?, values);
        }
        if let Some(Scales { stored, grid: Some(grid), .. }) = self.scales.as_deref().filter(|_| !values.is_empty()) {
            let needed = grid.covering(start..start + values.len());
            let mut scales = vec![0.0; needed.len()];
            stored.read(needed.start, &mut scales)?;
            let scale = |offset| scales[grid.index(start + offset) - needed.start];
            values.par_iter_mut().enumerate().for_each(|(offset, value)| *value *= scale(offset));
        }
        Ok(())
    }

    /// Its bytes and its scales, if it is stored so.
    pub fn in_blocks(&self) -> Result<Option<InBlocks>> {
        let Some((scales, grid)) = self.block_scales() else { return Ok(None) };
        let codes = self.bytes(self.first, self.shape.iter().product())?;
        Ok(Some(InBlocks { codes, scales: scales.read_all()?, grid, first: self.first }))
    }

    pub(super) fn block_scales(&self) -> Option<(&Self, ScaleGrid)> {
        let scales = self
            .scales
            .as_deref()
            .filter(|scales| is_wide_float(scales.stored.info.dtype) && self.strides.is_none())?;
        let grid = scales.grid.filter(|grid| grid.has_square_blocks() && self.info.dtype == Dtype::F8_E4M3)?;
        Some((&scales.stored, grid))
    }

    pub fn read_all(&self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.shape.iter().product()];
        self.read(0, &mut values).map(|()| values)
    }

    /// Those of so many elements of the file's tensor from `start` on.
    fn bytes(&self, start: usize, count: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; count * self.info.dtype.bitsize() / 8];
        self.read_bytes(start, &mut bytes).map(|()| bytes)
    }

    fn read_bytes(&self, start: usize, bytes: &mut [u8]) -> Result<()> {
        let offset = self.base + (self.info.data_offsets.0 + start * self.info.dtype.bitsize() / 8) as u64;
        let file = self.file.open()?;
        let read = |(number, bytes)| file.read_exact_at(bytes, offset + (number * READ_BYTES) as u64);
        let outcome = bytes.par_chunks_mut(READ_BYTES).enumerate().try_for_each(read);
        outcome.map_err(|cause| Error::reading(&self.file.path, cause))
    }

    pub(super) fn check(&self, name: &str, shape: &[usize], config: &str) -> Result<()> {
        let (dtype, stored) = (self.info.dtype, &self.shape);
        let problem = match self.scales.as_deref() {
            _ if stored != shape => format!("`{name}` has the shape {stored:?}, but {config} implies {shape:?}"),
            _ if is_wide_float(dtype) => return Ok(()),
            Some(Scales { name: scales, stored, grid: None }) => {
                format!(
                    "`{scales}` has the shape {:?}, which is no grid of blocks over {:?}",
                    stored.shape, self.info.shape
                )
            }
            Some(Scales { name: scales, stored, .. }) => match stored.info.dtype {
                dtype if is_wide_float(dtype) || matches!(dtype, Dtype::F8_E8M0 | Dtype::U8) => return Ok(()),
                dtype => format!("`{scales}` is {dtype}, and scales must be floats or E8M0"),
            },
            None if self.is_fp8() => {
                format!("`{name}` is in FP8, and the checkpoint has no `{}`", blocks::scales_name(name))
            }
            None => format!("`{name}` is {dtype}; use BF16, F16, F32 or FP8 weights"),
        };
        Err(Error::in_file(&self.file.path, problem))
    }

    pub(super) fn is_fp8(&self) -> bool {
        fp8_format(self.info.dtype).is_some() && self.info.shape.len() >= 2
    }
}

fn is_wide_float(dtype: Dtype) -> bool {
    matches!(dtype, Dtype::F64 | Dtype::F32 | Dtype::F16 | Dtype::BF16)
}

fn fp8_format(dtype: Dtype) -> Option<Format> {
    match dtype {
        Dtype::F8_E4M3 => Some(Format::E4M3FN),
        Dtype::F8_E5M2 => Some(Format::E5M2),
        _ => None,
    }
}

/// Decodes floats of any width. Plain bytes are taken as E8M0, which is how MXFP8 checkpoints store their scales.
pub(crate) fn floats(dtype: Dtype, bytes: &[u8], values: &mut [f32]) {
    fn decode<const N: usize>(bytes: &[u8], values: &mut [f32], value_of: impl Fn([u8; N]) -> f32 + Sync) {
        values.par_iter_mut().zip(bytes.as_chunks().0).for_each(|(value, &bytes)| *value = value_of(bytes));
    }
    match (dtype, fp8_format(dtype)) {
        (_, Some(format)) => decode(bytes, values, |[code]| format.decode(code)),
        (Dtype::F8_E8M0 | Dtype::U8, _) => decode(bytes, values, |[exponent]| (f32::from(exponent) - 127.0).exp2()),
        (Dtype::BF16, _) => decode(bytes, values, |bytes| bf16::from_le_bytes(bytes).to_f32()),
        (Dtype::F16, _) => decode(bytes, values, |bytes| f16::from_le_bytes(bytes).to_f32()),
        (Dtype::F64, _) => decode(bytes, values, |bytes| f64::from_le_bytes(bytes) as f32),
        _ => decode(bytes, values, f32::from_le_bytes),
    }
}
