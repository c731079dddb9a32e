//! Reads a folder of safetensors, one tensor at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use fp8_core::Format;
use half::{bf16, f16};
use rayon::prelude::*;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::blocks::{BLOCK, ScaleGrid};
use super::{
    CONFIG, Companions, GENERATION_CONFIG, MAX_JSON_BYTES, WEIGHTS, WEIGHTS_INDEX, blocks, is_plain_name, read_json,
};
use crate::error::{Error, Result};

/// What follows the name of a module in that of its scales: in DeepSeek-V3, in compressed-tensors and FBGEMM, in
/// DeepSeek-V4 and in Mistral Large. All of them multiply.
const WEIGHT_SCALES: [&str; 4] = ["weight_scale_inv", "weight_scale", "scale", "qscale_weight"];
/// The static scales of activations and of the KV cache, which only inference has a use for.
const INFERENCE_SCALES: [&str; 6] =
    ["activation_scale", "input_scale", "input_scale_ub", "qscale_act", "k_scale", "v_scale"];
/// More matrices than any stack of experts has.
const MAX_STACK: usize = 1 << 12;
const ROWS_AT_ONCE: usize = 1024;
/// What one thread reads at once.
const READ_BYTES: usize = 1 << 20;
/// Well below the 1,024 files that a process may usually have open.
const MAX_OPEN_SHARDS: usize = 256;
/// The values of MXFP4 that share a scale, and what its codes stand for below the sign bit.
const MXFP4_BLOCK: usize = 32;
const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

/// The checked headers of a checkpoint. No tensor is held in memory.
pub(crate) struct Checkpoint {
    folder: PathBuf,
    shards: Vec<Arc<Shard>>,
    tensors: BTreeMap<String, StoredTensor>,
    /// The file that implies their names and shapes.
    config: &'static str,
    /// The model's `generation_config.json`, if it has one.
    pub companions: Companions,
}

/// A file of tensors. All who read it at one time share one handle, since opening is slow on NFS and FUSE. It is closed
/// after the last, unless it is `held`: an open file keeps its room on the disk when its checkpoint is removed.
struct Shard {
    path: PathBuf,
    shared: Mutex<Weak<File>>,
    held: OnceLock<Arc<File>>,
    /// The offset and the values of the last tensor whose [scattered](StoredTensor::scattered) parts were read.
    decoded: Mutex<Option<(usize, Arc<[f32]>)>>,
}

impl Shard {
    fn open(&self) -> Result<Arc<File>> {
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
    file: Arc<Shard>,
    /// Where the file's data begins, after its header.
    base: u64,
    info: TensorInfo,
    /// Its own shape, and its first element within `info`'s.
    shape: Vec<usize>,
    first: usize,
    /// The stored elements from one row to the next, and from one column to the next, unless it is packed.
    strides: Option<[usize; 2]>,
    /// Whether those take it through all of the file's tensor.
    is_scattered: bool,
    /// Whether each byte holds two values, the first in its low bits.
    is_fp4: bool,
    /// Those of a tensor in FP8 or FP4.
    scales: Option<Arc<Scales>>,
    /// A row of a matrix, and the row that reads as a copy of it.
    copied_row: Option<[usize; 2]>,
    /// Of a matrix that has grown: the rows that are stored, and what each later one reads as.
    added_rows: Option<(usize, Arc<[f32]>)>,
}

struct Scales {
    name: String,
    stored: StoredTensor,
    /// Absent if they do not fit their tensor.
    grid: Option<ScaleGrid>,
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

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self> {
        Self::with_scale_block(folder, [BLOCK; 2])
    }

    /// Opens one whose config says that weights in FP8 have a scale for each `block`.
    pub fn with_scale_block(folder: &Path, block: [usize; 2]) -> Result<Self> {
        let files = if folder.join(WEIGHTS).exists() {
            BTreeSet::from([WEIGHTS.to_owned()])
        } else if folder.join(WEIGHTS_INDEX).exists() {
            shard_names(&folder.join(WEIGHTS_INDEX))?
        } else {
            let problem = format_args!(
                "has no {WEIGHTS} or {WEIGHTS_INDEX}; save the model as safetensors, or name its config.json to \
                 start from random weights"
            );
            return Err(Error::in_file(folder, problem));
        };
        Self::of_files(folder, files, block)
    }

    /// Opens the one file with this `name`, which the file `config` describes.
    pub fn of_file(folder: &Path, name: &str, config: &'static str) -> Result<Self> {
        if !folder.join(name).exists() {
            return Err(Error::in_file(folder, format_args!("has no {name}; save its tensors as safetensors")));
        }
        Ok(Self { config, ..Self::of_files(folder, [name.to_owned()].into(), [BLOCK; 2])? })
    }

    fn of_files(folder: &Path, files: BTreeSet<String>, block: [usize; 2]) -> Result<Self> {
        let (mut shards, mut tensors) = (Vec::new(), BTreeMap::new());
        for name in files {
            let file = Arc::new(Shard {
                path: folder.join(name),
                shared: Mutex::default(),
                held: OnceLock::new(),
                decoded: Mutex::default(),
            });
            shards.push(file.clone());
            let (base, header) = read_header(&file.path)?;
            for (name, info) in header.tensors() {
                let (info, shape) = (info.clone(), info.shape.clone());
                let (strides, is_fp4, scales, copied_row, added_rows) = (None, false, None, None, None);
                let tensor = StoredTensor {
                    file: file.clone(),
                    base,
                    info,
                    shape,
                    first: 0,
                    strides,
                    is_scattered: false,
                    is_fp4,
                    scales,
                    copied_row,
                    added_rows,
                };
                if tensors.insert(name.clone(), tensor).is_some() {
                    return Err(Error::in_file(&file.path, format_args!("`{name}` is in another shard too")));
                }
            }
        }
        attach_scales(&mut tensors, block);
        join_mxfp4(&mut tensors);
        let mut companions = Companions::default();
        companions.take(GENERATION_CONFIG, &folder.join(GENERATION_CONFIG))?;
        Ok(Self { folder: folder.to_owned(), shards, tensors, config: CONFIG, companions })
    }

    /// While the result lives, reads open no shard anew, except those past the first few hundred.
    pub fn keep_open(&self) -> Result<Vec<Arc<File>>> {
        self.shards.iter().take(MAX_OPEN_SHARDS).map(|shard| shard.open()).collect()
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub fn shape_of(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(|tensor| &tensor.shape[..])
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// Whether a matrix has [grown](Self::grow).
    pub fn has_grown(&self) -> bool {
        self.tensors.values().any(|tensor| tensor.added_rows.is_some())
    }

    /// Whether its first tensor [in blocks](StoredTensor::in_blocks) has a scale that is no power of two.
    pub fn has_free_scales(&self) -> Result<bool> {
        let Some((scales, _)) = self.tensors.values().find_map(StoredTensor::block_scales) else { return Ok(false) };
        let mantissa = (1 << (f32::MANTISSA_DIGITS - 1)) - 1;
        Ok(scales.read_all()?.iter().any(|scale| scale.to_bits() & mantissa != 0))
    }

    /// Gives each tensor the name that `rename` makes of its own.
    pub fn rename(&mut self, rename: impl Fn(String) -> String) {
        self.tensors =
            std::mem::take(&mut self.tensors).into_iter().map(|(name, tensor)| (rename(name), tensor)).collect();
    }

    /// Replaces the stack of matrices `name`, if there is one, by the rows of each matrix in so many equal `parts`.
    /// `name_of(matrix, part)` names them.
    pub fn unstack(&mut self, name: &str, parts: usize, name_of: impl Fn(usize, usize) -> String) {
        let Some(stack) = self.tensors.get(name).cloned() else { return };
        let &[count, rows @ (1..), columns @ (1..)] = &stack.shape[..] else { return };
        if !rows.is_multiple_of(parts) || count > MAX_STACK {
            return;
        }
        self.tensors.remove(name);
        for index in 0..count * parts {
            let (shape, first) = (vec![rows / parts, columns], index * (rows / parts) * columns);
            self.tensors.insert(name_of(index / parts, index % parts), StoredTensor { shape, first, ..stack.clone() });
        }
    }

    /// The same for one of the [stacks](super::stacks) in which the outputs of the `parts` take turns.
    pub fn unstack_interleaved(&mut self, name: &str, parts: usize, name_of: impl Fn(usize, usize) -> String) {
        let Some(stack) = self.tensors.get(name).cloned() else { return };
        let (count, outputs, inputs, [down, across]) = match stack.shape[..] {
            [count, outputs] => (count, outputs, None, [1, 0]),
            [count, outputs, inputs] if stack.is_fp4 => (count, outputs, Some(inputs), [inputs, 1]),
            [count, inputs, outputs] => (count, outputs, Some(inputs), [1, outputs]),
            _ => return,
        };
        if stack.shape.contains(&0) || !outputs.is_multiple_of(parts) || count > MAX_STACK {
            return;
        }
        self.tensors.remove(name);
        for (matrix, part) in (0..count).flat_map(|matrix| (0..parts).map(move |part| (matrix, part))) {
            let shape = [outputs / parts].into_iter().chain(inputs).collect();
            let (first, strides) = (matrix * outputs * inputs.unwrap_or(1) + part * down, Some([parts * down, across]));
            self.tensors.insert(name_of(matrix, part), StoredTensor { shape, first, strides, ..stack.clone() });
        }
    }

    /// Removes the [tensor](Self::tensor) `name`, so that its parts can be [inserted](Self::insert).
    pub fn take(&mut self, name: &str, shape: &[usize]) -> Result<StoredTensor> {
        let tensor = self.tensor(name, shape)?.clone();
        self.tensors.remove(name);
        Ok(tensor)
    }

    pub fn insert(&mut self, name: String, tensor: StoredTensor) {
        self.tensors.insert(name, tensor);
    }

    /// Makes the row `to` of the matrix `name` read as its row `from`.
    pub fn copy_row(&mut self, name: &str, from: usize, to: usize) {
        self.tensors.get_mut(name).into_iter().for_each(|matrix| matrix.copied_row = Some([from, to]));
    }

    /// Gives the matrix `name`, if it has one with fewer, so many `rows`. Each new one reads as the mean of the old.
    pub fn grow(&mut self, name: &str, [rows, columns]: [usize; 2]) -> Result<()> {
        let Some(matrix) = self.tensors.get_mut(name) else { return Ok(()) };
        let Some(stored) = matrix.shape.first().copied().filter(|stored| (1..rows).contains(stored)) else {
            return Ok(());
        };
        matrix.check(name, &[stored, columns], self.config)?;
        let (mut sums, mut values) = (vec![0.0; columns], Vec::new());
        for first in (0..stored).step_by(ROWS_AT_ONCE) {
            values.resize(ROWS_AT_ONCE.min(stored - first) * columns, 0.0);
            matrix.read(first * columns, &mut values)?;
            for row in values.chunks(columns) {
                sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value));
            }
        }
        matrix.added_rows = Some((stored, sums.iter().map(|sum| (sum / stored as f64) as f32).collect()));
        matrix.shape[0] = rows;
        Ok(())
    }

    /// All of the tensor `name`, which has one dimension of any length.
    pub fn vector(&self, name: &str) -> Result<Vec<f32>> {
        let length = self.tensors.get(name).map_or(0, |tensor| tensor.shape.iter().product());
        self.tensor(name, &[length])?.read_all()
    }

    /// The tensor `name`, which must hold floats, or FP8 with its scales, in the given shape.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<&StoredTensor> {
        let Some(tensor) = self.tensors.get(name) else {
            return Err(Error::in_file(
                &self.folder,
                format_args!("has no `{name}`, which its {} implies", self.config),
            ));
        };
        tensor.check(name, shape, self.config).map(|()| tensor)
    }
}

impl StoredTensor {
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

    fn block_scales(&self) -> Option<(&Self, ScaleGrid)> {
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

    fn check(&self, name: &str, shape: &[usize], config: &str) -> Result<()> {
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

    fn is_fp8(&self) -> bool {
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
pub(super) fn floats(dtype: Dtype, bytes: &[u8], values: &mut [f32]) {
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

/// Makes the scales of each tensor in FP8 a part of it. They may lie in another shard.
fn attach_scales(tensors: &mut BTreeMap<String, StoredTensor>, block: [usize; 2]) {
    let in_fp8 = tensors.iter().filter(|(_, tensor)| tensor.is_fp8());
    for name in in_fp8.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
        // A stack of experts is a parameter of its own, and no module with a `weight`.
        let candidates = match name.strip_suffix("weight") {
            Some(module) => WEIGHT_SCALES.map(|scales| format!("{module}{scales}")).into(),
            None => vec![blocks::scales_name(&name), format!("{name}_scale")],
        };
        let Some((scales, stored)) = candidates.iter().find_map(|scales| tensors.remove_entry(scales)) else {
            continue;
        };
        tensors.entry(name).and_modify(|tensor| {
            let grid = ScaleGrid::new(&tensor.shape, &stored.shape, block);
            tensor.scales = Some(Arc::new(Scales { name: scales, stored, grid }));
        });
    }
    tensors.retain(|name, _| !INFERENCE_SCALES.iter().any(|scales| name.ends_with(scales)));
}

/// Makes one tensor of each pair in MXFP4: the `_blocks` of codes, and their `_scales`.
fn join_mxfp4(tensors: &mut BTreeMap<String, StoredTensor>) {
    let names: Vec<_> = tensors.keys().filter_map(|name| name.strip_suffix("_blocks")).map(String::from).collect();
    for name in names {
        let [codes, scales] = ["blocks", "scales"].map(|part| format!("{name}_{part}"));
        let (mut tensor, Some(stored)) = (tensors[&codes].clone(), tensors.get(&scales).cloned()) else { continue };
        let &[count, rows, blocks, bytes] = &tensor.shape[..] else { continue };
        if tensor.info.dtype != Dtype::U8 || 2 * bytes != MXFP4_BLOCK || stored.shape != [count, rows, blocks] {
            continue;
        }
        tensors.retain(|name, _| *name != codes && *name != scales);
        (tensor.shape, tensor.is_fp4) = (vec![count, rows, blocks * MXFP4_BLOCK], true);
        let grid = ScaleGrid::new(&tensor.shape, &stored.shape, [1, MXFP4_BLOCK]);
        tensor.scales = Some(Arc::new(Scales { name: scales, stored, grid }));
        tensors.insert(name, tensor);
    }
}

/// The files that an index names, all of which lie beside it.
pub(crate) fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    let keys = read_json(index)?;
    let Some(map) = keys.get("weight_map").and_then(|map| map.as_object()) else {
        return Err(Error::in_file(index, "has no `weight_map`"));
    };
    map.values()
        .map(|file| match file.as_str() {
            Some(name) if is_plain_name(name) => Ok(name.to_owned()),
            _ => Err(Error::in_file(index, format_args!("names {file}, which is not a file in the same folder"))),
        })
        .collect()
}

/// The header of a file, and the offset at which its data begins.
fn read_header(path: &Path) -> Result<(u64, Metadata)> {
    let damaged = |why: &dyn std::fmt::Display| {
        Error::in_file(path, format_args!("is not a whole safetensors file ({why}); download or copy it again"))
    };
    let reading = |cause: io::Error| match cause.kind() {
        io::ErrorKind::UnexpectedEof => damaged(&"it ends within its header"),
        _ => Error::reading(path, cause),
    };
    let mut file = File::open(path).map_err(reading)?;
    let size = file.metadata().map_err(reading)?.len();
    let mut length = [0; 8];
    file.read_exact(&mut length).map_err(reading)?;
    if &length == b"version " {
        return Err(Error::in_file(path, "is a Git LFS pointer; run `git lfs pull` in its folder"));
    }
    let length = u64::from_le_bytes(length);
    if length > MAX_JSON_BYTES.min(size) {
        return Err(damaged(&format_args!("its header claims {length} bytes")));
    }
    let mut header = vec![0; length as usize];
    file.read_exact(&mut header).map_err(reading)?;
    let header: Metadata = serde_json::from_slice(&header).map_err(|cause| damaged(&cause))?;
    let base = 8 + length;
    let expected = base.saturating_add(header.data_len() as u64);
    if expected != size {
        return Err(damaged(&format_args!("it has {size} bytes, and its header implies {expected}")));
    }
    Ok((base, header))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use safetensors::tensor::TensorView;

    use super::*;

    fn folder_with(tensors: &[(&str, Dtype, Vec<u8>)]) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        let views =
            tensors.iter().map(|(name, dtype, bytes)| (*name, TensorView::new(*dtype, vec![2], bytes).unwrap()));
        safetensors::serialize_to_file(views, None, &folder.path().join(WEIGHTS)).unwrap();
        folder
    }

    fn refusal(folder: &Path) -> String {
        Checkpoint::open(folder).err().unwrap().to_string()
    }

    #[test]
    fn one_checkpoint_may_mix_types() {
        let folder = folder_with(&[
            ("a", Dtype::F32, [1.5f32, -2.0].map(f32::to_le_bytes).concat()),
            ("b", Dtype::F16, [1.5, -2.0].map(|x| f16::from_f32(x).to_le_bytes()).concat()),
            ("c", Dtype::BF16, [1.5, -2.0].map(|x| bf16::from_f32(x).to_le_bytes()).concat()),
            ("d", Dtype::I8, vec![1, 2]),
        ]);
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        for name in ["a", "b", "c"] {
            let mut values = [0.0; 3];
            checkpoint.tensor(name, &[2]).unwrap().read(0, &mut values[..2]).unwrap();
            checkpoint.tensor(name, &[2]).unwrap().read(1, &mut values[2..]).unwrap();
            assert_eq!(values, [1.5, -2.0, -2.0]);
        }
        for (name, shape, words) in [("d", 2, "I8"), ("a", 3, "[3]"), ("e", 2, "no `e`")] {
            assert!(checkpoint.tensor(name, &[shape]).err().unwrap().to_string().contains(words));
        }
    }

    #[test]
    fn a_shard_is_opened_once_while_it_is_kept_open_and_is_closed_afterwards() {
        let folder = folder_with(&[("a", Dtype::F32, [1.5f32, -2.0].map(f32::to_le_bytes).concat())]);
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        let open = checkpoint.keep_open().unwrap();
        fs::remove_file(folder.path().join(WEIGHTS)).unwrap();
        assert_eq!(checkpoint.vector("a").unwrap(), [1.5, -2.0]);
        drop(open);
        assert!(checkpoint.vector("a").unwrap_err().to_string().contains(WEIGHTS));
    }

    #[test]
    fn a_file_cut_anywhere_is_refused() {
        let folder = folder_with(&[("a", Dtype::F32, vec![0; 8])]);
        let path = folder.path().join(WEIGHTS);
        let whole = fs::read(&path).unwrap();
        for length in 0..whole.len() {
            fs::write(&path, &whole[..length]).unwrap();
            assert!(refusal(folder.path()).contains("not a whole safetensors file"));
        }
        fs::write(&path, [0xFF; 64]).unwrap();
        assert!(refusal(folder.path()).contains("header claims"));
    }

    #[test]
    fn an_index_cannot_leave_its_folder() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(WEIGHTS_INDEX), r#"{"weight_map": {"a": "../other.safetensors"}}"#).unwrap();
        assert!(refusal(folder.path()).contains("not a file in the same folder"));
    }
}
