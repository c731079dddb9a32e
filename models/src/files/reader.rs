//! Reads a folder of safetensors, one tensor at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use half::{bf16, f16};
use rayon::prelude::*;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::{Companions, GENERATION_CONFIG, MAX_JSON_BYTES, WEIGHTS, WEIGHTS_INDEX, blocks, is_plain_name, read_json};
use crate::error::{Error, Result};

/// The checked headers of a checkpoint. No tensor is held in memory.
pub(crate) struct Checkpoint {
    folder: PathBuf,
    tensors: BTreeMap<String, StoredTensor>,
    /// The model's `generation_config.json`, if it has one.
    pub companions: Companions,
}

pub(crate) struct StoredTensor {
    file: Arc<Path>,
    /// Where the file's data begins, after its header.
    base: u64,
    info: TensorInfo,
    /// Those of a matrix in FP8.
    scales: Option<Box<StoredTensor>>,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self> {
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
        let mut tensors = BTreeMap::new();
        for name in files {
            let file: Arc<Path> = folder.join(name).into();
            let (base, header) = read_header(&file)?;
            for (name, info) in header.tensors() {
                let tensor = StoredTensor { file: file.clone(), base, info: info.clone(), scales: None };
                if tensors.insert(name.clone(), tensor).is_some() {
                    return Err(Error::in_file(&file, format_args!("`{name}` is in another shard too")));
                }
            }
        }
        attach_scales(&mut tensors);
        let mut companions = Companions::default();
        companions.take(GENERATION_CONFIG, &folder.join(GENERATION_CONFIG))?;
        Ok(Self { folder: folder.to_owned(), tensors, companions })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// All of the tensor `name`, which has one dimension of any length.
    pub fn vector(&self, name: &str) -> Result<Vec<f32>> {
        let length = self.tensors.get(name).map_or(0, |tensor| tensor.info.shape.iter().product());
        let (tensor, mut values) = (self.tensor(name, &[length])?, vec![0.0; length]);
        tensor.read(0, &mut values).map(|()| values)
    }

    /// The tensor `name`, which must hold floats, or FP8 with its scales, in the given shape.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<&StoredTensor> {
        let Some(tensor) = self.tensors.get(name) else {
            return Err(Error::in_file(&self.folder, format_args!("has no `{name}`, which its config.json implies")));
        };
        tensor.check(name, shape).map(|()| tensor)
    }
}

impl StoredTensor {
    /// Fills `values` with the elements from `start` on.
    pub fn read(&self, start: usize, values: &mut [f32]) -> Result<()> {
        let width = self.info.dtype.bitsize() / 8;
        let mut bytes = vec![0; values.len() * width];
        let mut read = || {
            let mut file = File::open(&self.file)?;
            file.seek(SeekFrom::Start(self.base + (self.info.data_offsets.0 + start * width) as u64))?;
            file.read_exact(&mut bytes)
        };
        read().map_err(|cause| Error::reading(&self.file, cause))?;
        let Some(stored) = &self.scales else {
            floats(self.info.dtype, &bytes, values);
            return Ok(());
        };
        let mut scales = vec![0.0; stored.info.shape.iter().product()];
        stored.read(0, &mut scales)?;
        blocks::dequantize(&bytes, start, self.info.shape[1], &scales, values);
        Ok(())
    }

    fn check(&self, name: &str, shape: &[usize]) -> Result<()> {
        let (TensorInfo { dtype, shape: stored, .. }, scales_name) = (&self.info, blocks::scales_name(name));
        let problem = match (dtype, &self.scales) {
            _ if stored != shape => format!("`{name}` has the shape {stored:?}, but config.json implies {shape:?}"),
            (Dtype::F32 | Dtype::F16 | Dtype::BF16, _) => return Ok(()),
            (_, Some(scales)) => return scales.check(&scales_name, &blocks::scales_shape(shape)),
            _ if self.is_fp8_matrix() => format!("`{name}` is in FP8, and the checkpoint has no `{scales_name}`"),
            _ => format!("`{name}` is {dtype}; use BF16, F16 or F32 weights"),
        };
        Err(Error::in_file(&self.file, problem))
    }

    fn is_fp8_matrix(&self) -> bool {
        self.info.dtype == Dtype::F8_E4M3 && self.info.shape.len() == 2
    }
}

/// Decodes BF16, F16 or F32.
pub(super) fn floats(dtype: Dtype, bytes: &[u8], values: &mut [f32]) {
    let elements = values.par_iter_mut().zip(bytes.par_chunks_exact(dtype.bitsize() / 8));
    match dtype {
        Dtype::BF16 => elements.for_each(|(value, b)| *value = bf16::from_le_bytes([b[0], b[1]]).to_f32()),
        Dtype::F16 => elements.for_each(|(value, b)| *value = f16::from_le_bytes([b[0], b[1]]).to_f32()),
        _ => elements.for_each(|(value, b)| *value = f32::from_le_bytes([b[0], b[1], b[2], b[3]])),
    }
}

/// Makes the scales of each FP8 matrix a part of it. They may lie in another shard.
fn attach_scales(tensors: &mut BTreeMap<String, StoredTensor>) {
    let matrices = tensors.iter().filter(|(_, tensor)| tensor.is_fp8_matrix());
    for name in matrices.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
        let scales = tensors.remove(&blocks::scales_name(&name)).map(Box::new);
        tensors.entry(name).and_modify(|matrix| matrix.scales = scales);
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
