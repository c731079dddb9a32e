//! Rewrites a checkpoint for an inference server. It needs no device, and holds one row of blocks at a time.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs;
use std::path::Path;

use fp8_core::DType;
use fp8_nn::layers::{Decoder, HEAD_WEIGHT};
use fp8_nn::params::{Layout, Parameter, Part, Role, Tuning};
use half::bf16;
use rayon::prelude::*;
use safetensors::Dtype;

use crate::error::{Error, Result, refuse};
use crate::families::{ModelConfig, quantization};
use crate::files::CONFIG;
use crate::files::blocks::{self, BLOCK};
use crate::files::output::Output;
use crate::files::partial::Partial;
use crate::files::reader::Checkpoint;
use crate::files::stacks::Stored;
use crate::files::writer::{SHARD_BYTES, Sink, write_checkpoint};
use crate::progress::Progress;
use crate::setting::{BF16_LAYERS, FORMAT};
use crate::source::Source;
use crate::{pretrained, selection};

/// How an export stores the weights of linear layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExportFormat {
    /// In BF16, like all other weights.
    Bf16,
    /// As DeepSeek-V3 is published: E4M3, with a scale for each block of 128 by 128.
    Fp8,
    /// In f32, like all other weights. Only this keeps all of an adapter's update, which may be smaller than a
    /// step of BF16.
    Fp32,
}

impl ExportFormat {
    /// Every format.
    pub const ALL: &[Self] = &[Self::Bf16, Self::Fp8, Self::Fp32];

    /// The name in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::Fp8 => "fp8",
            Self::Fp32 => "fp32",
        }
    }
}

/// What [`Source::export`] has written.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Exported {
    /// The size of all tensors.
    pub bytes: u64,
    /// The number of weights that are in FP8.
    pub fp8_weights: u64,
}

/// A tensor of the export.
struct Entry {
    name: String,
    shape: Vec<usize>,
    form: Form,
    /// The tensor of the checkpoint that it is made from.
    source: String,
    /// The row of that tensor for each of its own, if their order differs.
    rows: Option<Vec<usize>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Bf16,
    F32,
    Fp8,
    /// Those of the entry before.
    Scales,
}

impl Source {
    /// Writes the model to the new folder `out`, which appears whole or not at all. Adapters are merged into
    /// their weights.
    ///
    /// In FP8, the [layers kept in BF16](Self::keep_in_bf16) stay so, and with a note so do those that are not whole
    /// blocks.
    pub fn export(&self, format: ExportFormat, out: &Path, progress: &mut dyn Progress) -> Result<Exported> {
        let Some(checkpoint) = &self.checkpoint else {
            refuse!("the model is only a shape, and has no weights to export; name a folder, such as a run's `model`");
        };
        Partial::check(out)?;
        let (decoder, layout) = self.config.decoder_with(&Tuning::All);
        pretrained::check(checkpoint, &layout, &self.config, progress)?;
        let (plain, dtype) =
            if format == ExportFormat::Fp32 { (Form::F32, "float32") } else { (Form::Bf16, "bfloat16") };
        let mut config = self.config.to_json(dtype, self.config.context);
        if self.config.blocks.iter().any(|block| block.latent().is_some()) {
            config["rope_interleave"] = true.into();
        }
        let mut in_fp8 = HashSet::new();
        if format == ExportFormat::Fp8 {
            if self.config.stacks_experts() {
                refuse!(
                    "this kind of model stores its experts in stacks, for which FP8 has no layout; use {FORMAT} bf16"
                );
            }
            in_fp8 = self.quantizable(&decoder, &layout, progress)?;
        }
        let entries = self.entries(&layout, &in_fp8, plain)?;
        if format == ExportFormat::Fp8 {
            config[quantization::KEY] = quantization::describe(&plain_modules(&entries));
        }

        out.parent().map_or(Ok(()), fs::create_dir_all).map_err(|cause| Error::writing(out, cause))?;
        let mut output = Output::new(out, Output::SMALL_BACKLOG)?;
        output.json(CONFIG, &config)?;
        self.save_companions(&mut output)?;
        let bytes = convert((self, checkpoint), &entries, &mut output, progress)?;
        output.commit()?;
        let quantized = entries.iter().filter(|entry| entry.form == Form::Fp8);
        Ok(Exported { bytes, fp8_weights: quantized.map(Entry::bytes).sum() })
    }

    /// The names of the matrices that go to FP8. Servers pack them as we do, so a linear layer goes whole or not at all.
    fn quantizable<'a>(
        &self,
        decoder: &Decoder,
        layout: &'a Layout,
        progress: &mut dyn Progress,
    ) -> Result<HashSet<&'a str>> {
        let chosen = selection::chosen(decoder, layout, &self.config.bf16_layers);
        let ragged = layout.parts().into_iter().filter(|part| part.shape.iter().any(|side| side % BLOCK > 0));
        let ragged: HashMap<_, _> = ragged.map(|part| (part.name, part.shape)).collect();
        let (mut names, mut misfits) = (HashSet::new(), BTreeSet::new());
        for block in decoder.block_parameters() {
            let stays = |weight: &Parameter| {
                let own = layout[*weight].names().filter_map(|name| Some((leaf(name), ragged.get(name)?)));
                let own: Vec<_> = own.map(|(leaf, shape)| format!("{leaf} {shape:?}")).collect();
                let is_chosen = chosen.contains(weight);
                misfits.extend(own.iter().filter(|_| !is_chosen).cloned());
                is_chosen || !own.is_empty()
            };
            let (plain, fitting): (Vec<_>, Vec<_>) =
                block.iter().copied().filter(|&each| layout[each].is_linear()).partition(stays);
            // To a server, all the experts of a block are one module.
            let is_experts = |weight: &Parameter| layout[*weight].role == Role::Experts;
            let experts_stay = plain.iter().any(is_experts);
            let going = fitting.into_iter().filter(|weight| !(is_experts(weight) && experts_stay));
            names.extend(going.flat_map(|weight| layout[weight].names()));
        }
        let misfits = Vec::from_iter(misfits).join(", ");
        let problem =
            format!("not every reader takes FP8 in partial blocks of {BLOCK} by {BLOCK}, as {misfits} would have");
        match (names.is_empty(), misfits.is_empty()) {
            (true, true) => refuse!("{BF16_LAYERS} leaves no layer in FP8; use {FORMAT} bf16"),
            (true, false) => refuse!("{problem}; use {FORMAT} bf16"),
            (false, false) => progress.note(&format!("{problem}; these and what is packed with them stay in BF16")),
            (false, true) => {}
        }
        Ok(names)
    }

    /// All that is not `in_fp8` has the `plain` form, or else a type of its own.
    fn entries(&self, layout: &Layout, in_fp8: &HashSet<&str>, plain: Form) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for Part { parameter, name, shape, .. } in &layout.parts() {
            let plain = if layout[*parameter].dtype == Some(DType::F32) { Form::F32 } else { plain };
            let form = if in_fp8.contains(name) { Form::Fp8 } else { plain };
            let rows = interleaved_rows(&self.config, name, shape[0]);
            entries.push(Entry { rows, ..Entry::new(name, shape.clone(), form) });
            if form == Form::Fp8 {
                entries.push(Entry::new(&blocks::scales_name(name), blocks::scales_shape(shape), Form::Scales));
            }
        }
        for (name, original) in self.config.saved_copies() {
            let copy = Entry::new(&name, vec![self.config.vocab, self.config.hidden], plain);
            entries.push(Entry { source: original.into(), ..copy });
        }
        for tensor in self.carried()? {
            let form = if tensor.dtype() == Dtype::F32 && (tensor.shape.len() == 1 || plain == Form::F32) {
                Form::F32
            } else {
                Form::Bf16
            };
            let rows = interleaved_rows(&self.config, tensor.name, tensor.shape[0]);
            entries.push(Entry { rows, ..Entry::new(tensor.name, tensor.shape.into(), form) });
        }
        Ok(entries)
    }
}

impl Entry {
    fn new(name: &str, shape: Vec<usize>, form: Form) -> Self {
        Self { name: name.into(), shape, form, source: name.into(), rows: None }
    }

    fn dtype(&self) -> Dtype {
        match self.form {
            Form::Bf16 => Dtype::BF16,
            Form::Fp8 => Dtype::F8_E4M3,
            Form::F32 | Form::Scales => Dtype::F32,
        }
    }

    fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    fn bytes(&self) -> u64 {
        (self.elements() * self.dtype().bitsize() / 8) as u64
    }
}

/// Writes the entries, and returns their size.
fn convert(
    (model, checkpoint): (&Source, &Checkpoint),
    entries: &[Entry],
    output: &mut Output,
    progress: &mut dyn Progress,
) -> Result<u64> {
    let _shards = checkpoint.keep_open()?;
    let tensors: Vec<_> = entries.iter().map(|entry| (&entry.name[..], &entry.shape[..])).collect();
    let (total, mut done, mut scales) = (entries.iter().map(Entry::bytes).sum(), 0, Vec::new());
    let f32_bytes = |values: &[f32]| values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>();
    let mut contents = |index: usize, sink: &mut Sink| {
        let mut emit = |bytes: Vec<u8>| {
            if progress.should_stop() {
                return Err(Error::Run("the export was stopped, and has left nothing".into()));
            }
            done += bytes.len() as u64;
            progress.transfer("exporting weights", done, total);
            sink(bytes)
        };
        let entry @ Entry { name, shape, form, source, rows } = &entries[index];
        if *form == Form::Scales {
            return emit(f32_bytes(&std::mem::take(&mut scales)));
        }
        let (tensor, columns) = (checkpoint.tensor(source, shape)?, shape[shape.len() - 1]);
        let update = model.update_of(source, shape)?;
        let band = if tensor.is_transposed() && *form != Form::Fp8 { entry.elements() } else { BLOCK * columns };
        for start in (0..entry.elements()).step_by(band) {
            let mut values = vec![0.0; band.min(entry.elements() - start)];
            match rows {
                None => tensor.read(start, &mut values)?,
                Some(rows) => (values.chunks_mut(columns).zip(&rows[start / columns..]))
                    .try_for_each(|(values, row)| tensor.read(row * columns, values))?,
            }
            if let Some(update) = &update {
                let row_of = |row| rows.as_ref().map_or(row, |rows: &Vec<usize>| rows[row]);
                update.add_to(&mut values, |index| row_of(start / columns + index));
            }
            if !bf16::from_f32(fp8_core::amax(&values)).is_finite() {
                let problem = format_args!("`{name}` is not finite; the weights have diverged or are damaged");
                return Err(Error::in_file(checkpoint.folder(), problem));
            }
            emit(match form {
                Form::Fp8 => {
                    let (codes, band) = blocks::quantize_band(&values, columns);
                    scales.extend(band);
                    codes
                }
                Form::Bf16 => values
                    .par_iter()
                    .map(|&value| bf16::from_f32(value).to_le_bytes())
                    .collect::<Vec<_>>()
                    .into_flattened(),
                Form::F32 | Form::Scales => f32_bytes(&values),
            })?;
        }
        Ok(())
    };
    let stored = Stored::all(&tensors, model.config.stacks_experts());
    let tensors: Vec<_> = stored.iter().map(|tensor| (&tensor.name[..], &tensor.shape[..])).collect();
    let dtype = |index: usize| entries[stored[index].parts.start].dtype();
    write_checkpoint(output, dtype, &tensors, SHARD_BYTES, |index, sink| stored[index].write(&mut contents, sink))?;
    Ok(total)
}

/// vLLM and llama.cpp always rotate neighbouring values, whatever `rope_interleave` says. For a model that rotates
/// halves, this is the order of the `rows` of the matrix `name` in which they compute the same, if that is another.
fn interleaved_rows(config: &ModelConfig, name: &str, rows: usize) -> Option<Vec<usize>> {
    // A layer for multi-token prediction has the attention of the last block.
    let block = pretrained::layer_of(name)?.min(config.layers() - 1);
    let latent = config.blocks[block].latent().filter(|latent| !latent.interleaved)?;
    // The rotated values end each head of the queries, and the compressed keys and values.
    let period = match name.rsplit('.').nth(1)? {
        "q_proj" | "q_b_proj" => latent.key_size(),
        "kv_a_proj_with_mqa" => rows,
        _ => return None,
    };
    let source = |row: usize| match (row % period).checked_sub(period - latent.rotated) {
        Some(place) => row - place + place / 2 + place % 2 * (latent.rotated / 2),
        None => row,
    };
    Some((0..rows).map(source).collect())
}

/// The modules with a matrix that is not in FP8. A tied head is one, and so is a block's set of experts.
fn plain_modules<'a>(entries: &'a [Entry]) -> Vec<&'a str> {
    let matrices = entries.iter().filter(|entry| entry.shape.len() > 1 && entry.form == Form::Bf16);
    let modules = matrices.map(|entry| &entry.name[..]).chain([HEAD_WEIGHT]).map(module);
    let with_set =
        |name: &'a str| [name].into_iter().chain(name.find(".experts.").map(|at| &name[..at + ".experts".len()]));
    Vec::from_iter(modules.flat_map(with_set).collect::<BTreeSet<_>>())
}

fn module(tensor: &str) -> &str {
    tensor.strip_suffix(".weight").unwrap_or(tensor)
}

/// The last word of a tensor's module, as in `q_proj`.
fn leaf(tensor: &str) -> &str {
    module(tensor).rsplit('.').next().unwrap_or(tensor)
}
