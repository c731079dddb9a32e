//! Reads a folder of safetensors, one tensor at a time.

mod tensor;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::Metadata;

pub(crate) use self::tensor::StoredTensor;
#[cfg(test)]
pub(super) use self::tensor::floats;
use self::tensor::{Scales, Shard};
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
/// Well below the 1,024 files that a process may usually have open.
const MAX_OPEN_SHARDS: usize = 256;
/// The values of MXFP4 that share a scale.
const MXFP4_BLOCK: usize = 32;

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
            let file = Arc::new(Shard::new(folder.join(name)));
            shards.push(file.clone());
            let (base, header) = read_header(&file.path)?;
            for (name, info) in header.tensors() {
                let tensor = StoredTensor::new(file.clone(), base, info);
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

    use half::{bf16, f16};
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
