//! Fills the weights, at random or from a checkpoint, and saves them. The host holds two pieces at most.

use std::ops::Range;

use fp8_core::DType;
use fp8_host::{Stream, Tensor, Uploader};
use fp8_nn::context::Replica;
use fp8_nn::parallel::Collector;
use fp8_nn::params::{Holding, Init, Lora, ParamSpec, ParamStore, Part, Placement, Role};
use half::bf16;
use rand::Rng;
use rayon::prelude::*;
use safetensors::Dtype;

use crate::adapter::StoredAdapter;
use crate::base::QuantizedWeight;
use crate::error::Result;
use crate::families::ModelConfig;
use crate::files::ADAPTER_WEIGHTS;
use crate::files::output::Output;
use crate::files::reader::{Checkpoint, StoredTensor};
use crate::files::stacks::Stored;
use crate::files::writer::{SHARD_BYTES, Sink, write_checkpoint, write_file, writers};
use crate::progress::Progress;
use crate::random::{Purpose, generator};
use crate::source::Source;
use crate::{normal, prediction};

/// The values that go to or from the device at once.
const PIECE: usize = 1 << 23;
/// The values that come from one random stream. It divides [`PIECE`], and is part of what a seed means.
const RANDOM_CHUNK: usize = 1 << 16;

/// A model's weights, or one kind of the optimizer's state, which is stored under the same names.
pub(crate) struct Weights<'a> {
    stream: &'a Stream,
    store: &'a ParamStore,
    state: Option<Moments<'a>>,
}

/// One kind of the optimizer's state.
#[derive(Clone, Copy)]
pub(crate) struct Moments<'a> {
    pub flat: &'a Tensor,
    /// Of the parameters that have it. A frozen one does not.
    pub placement: &'a Placement,
}

impl<'a> Weights<'a> {
    pub fn of(Replica { stream, store, .. }: &'a Replica) -> Self {
        Self { stream, store, state: None }
    }

    pub fn of_state(replica: &'a Replica, state: Moments<'a>) -> Self {
        Self { state: Some(state), ..Self::of(replica) }
    }

    /// Gives each parameter the values that the `source` has for it, or else its initial ones. Those are the same for any
    /// number of threads or ranks.
    pub fn fill(&self, source: &Source, seed: u64, progress: &mut dyn Progress) -> Result<()> {
        let what = if source.is_pretrained() { "loading weights" } else { "drawing weights" };
        let _shards = source.checkpoint.as_ref().map(Checkpoint::keep_open).transpose()?;
        self.upload(what, source.checkpoint.as_ref(), progress, |index, part, start, mut values| {
            let ParamSpec { role, init, .. } = self.spec_of(part);
            let stored = if *role == Role::Adapter { &source.adapter } else { &source.checkpoint };
            if let Some(stored) = stored.as_ref().filter(|_| !prediction::is_new(&source.config, part.name)) {
                return values.read(stored.tensor(part.name, &part.shape)?, start);
            }
            values.make(|chunk, values| {
                let stream = (index as u64) << 32 | (start / RANDOM_CHUNK + chunk) as u64;
                let mut random = generator(seed, Purpose::Weights, stream);
                match *init {
                    Init::Normal => normal::fill(values, source.config.init_deviation, random),
                    Init::Uniform(bound) => values.fill_with(|| bound * (2.0 * random.random::<f32>() - 1.0)),
                    Init::Constant(value) => values.fill(value),
                }
            });
            Ok(())
        })
    }

    /// Loads those tensors of the optimizer's state that the run `goes_on_with`. The others start as zero.
    pub fn load_state(
        &self,
        saved: &Checkpoint,
        goes_on_with: impl Fn(&Part) -> bool,
        progress: &mut dyn Progress,
    ) -> Result<()> {
        let _shards = saved.keep_open()?;
        self.upload("loading weights", None, progress, |_, part, start, values| {
            if goes_on_with(part) {
                return values.read(saved.tensor(part.name, &part.shape)?, start);
            }
            values.bytes.fill(0);
            Ok(())
        })
    }

    /// `fill(index, part, start, values)` gives the values of the `index`th part from `start` on. It fills each piece
    /// while the one before is uploaded. A weight that is held in FP8 takes what is `published` in FP8 instead, if it can.
    fn upload(
        &self,
        what: &str,
        published: Option<&Checkpoint>,
        progress: &mut dyn Progress,
        fill: impl Fn(usize, &Part, usize, Values) -> Result<()>,
    ) -> Result<()> {
        self.stream.zero(self.flat())?;
        let (parts, placement) = (self.parts(), self.placement());
        let held = |parts: &[Part]| {
            parts
                .iter()
                .filter_map(|part| placement.locate(part.parameter, &part.range))
                .map(|own| own.elements())
                .sum()
        };
        let mut meter = self.meter(what, held(&parts), progress);
        let longest = parts.iter().map(|part| part.range.len().min(PIECE)).max().unwrap_or(1);
        let mut uploader = Uploader::new(self.stream, longest * size_of::<f32>())?;
        let (mut decoded, mut indices) = (Vec::new(), 0..0);
        for packed in parts.chunk_by(|a, b| a.parameter == b.parameter) {
            indices = indices.end..indices.end + packed.len();
            let quantized = QuantizedWeight::of(self.stream, self.store, packed[0].parameter);
            if let Some((weight, checkpoint)) = quantized.as_ref().zip(published)
                && weight.copy_published(checkpoint, packed)?
            {
                meter(held(packed));
                continue;
            }
            let buffer = match &quantized {
                Some(weight) => weight.room_for_values()?,
                None => self.buffer_of(&packed[0]).clone(),
            };
            for (index, part) in indices.clone().zip(packed) {
                for piece in pieces(part) {
                    let Some(own) = placement.locate(part.parameter, &piece) else { continue };
                    // A random stream is drawn from its beginning, also where this rank's share begins later.
                    let first = own.span().start - (own.span().start - piece.start) % RANDOM_CHUNK;
                    let to = buffer.slice(0, own.start..own.start + own.elements())?;
                    uploader.upload(&to, |bytes| {
                        let fill = |values: Values| fill(index, part, first - part.range.start, values);
                        Values { dtype: to.dtype(), bytes, decoded: &mut decoded }.select(&own, first, fill)
                    })?;
                    meter(own.elements());
                }
            }
            if let Some(weight) = quantized {
                weight.quantize(&buffer)?;
            }
        }
        Ok(())
    }

    /// Saves the tensors as the layers name them, or as the family of a `source` publishes them, with those that it carries.
    pub fn save(&self, source: Option<&Source>, output: &mut Output, progress: &mut dyn Progress) -> Result<()> {
        let copies = source.map_or(Vec::new(), |source| source.config.saved_copies());
        let (mut parts, carried) = (self.parts(), source.map_or(Ok(Vec::new()), Source::carried)?);
        for (name, original) in &copies {
            let original = parts.iter().find(|part| part.name == *original).expect("every model has both tables");
            let (copy, weights) =
                (Part { name, ..original.clone() }, parts.partition_point(|part| !self.spec_of(part).has_own_buffer()));
            parts.insert(weights, copy);
        }
        let tensors: Vec<_> = parts.iter().map(|part| (part.name, &part.shape[..])).collect();
        let stored = Stored::all(&tensors, source.is_some_and(|source| source.config.stacks_experts()));
        let own = stored.iter().map(|tensor| (&tensor.name[..], &tensor.shape[..]));
        let tensors: Vec<_> = own.chain(carried.iter().map(|tensor| (tensor.name, tensor.shape))).collect();
        let dtype = |index: usize| match stored.get(index) {
            Some(tensor) => self.dtype_of(&parts[tensor.parts.start]),
            None => carried[index - stored.len()].dtype(),
        };
        let writers = stored.iter().zip(writers(dtype, &tensors, output.writer[1]));
        let writers: Vec<_> = writers.flat_map(|(tensor, writer)| tensor.parts.clone().map(move |_| writer)).collect();
        self.download(&parts, &writers, output.writer, progress, |contents| {
            write_checkpoint(output, dtype, &tensors, SHARD_BYTES, |index, sink| match stored.get(index) {
                Some(tensor) => tensor.write(contents, sink),
                None => carried[index - stored.len()].write(sink),
            })
        })
    }

    /// Saves only the adapters. PEFT reads no shards, so the first rank writes them all.
    pub fn save_adapters(
        &self,
        lora: &Lora,
        model: &ModelConfig,
        output: &mut Output,
        progress: &mut dyn Progress,
    ) -> Result<()> {
        let mut parts = self.parts();
        parts.retain(|part| self.spec_of(part).role == Role::Adapter);
        let stored = StoredAdapter::all(lora, model, &self.store.layout, &parts);
        let tensors: Vec<_> = stored.iter().map(|tensor| (&tensor.name[..], &tensor.shape[..])).collect();
        let dtype = |index: usize| self.dtype_of(&parts[stored[index].parts.start]);
        self.download(&parts, &vec![0; parts.len()], output.writer, progress, |contents| match output.writer {
            [0, _] => {
                write_file(output, ADAPTER_WEIGHTS, dtype, &tensors, |index, sink| stored[index].write(contents, sink))
            }
            _ => Ok(()),
        })
    }

    /// Brings each of the `parts` to its one of the `writers`. This one `write`s its own in turn, given their contents.
    fn download(
        &self,
        parts: &[Part],
        writers: &[usize],
        [writer, count]: [usize; 2],
        progress: &mut dyn Progress,
        write: impl FnOnce(&mut dyn FnMut(usize, &mut Sink) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let mut wanted = vec![Vec::new(); count];
        for (part, &writer) in parts.iter().zip(writers).filter(|(part, _)| !self.spec_of(part).has_own_buffer()) {
            wanted[writer].extend(pieces(part).map(|piece| (part.parameter, piece)));
        }
        let mut meter =
            self.meter("saving weights", wanted[writer].iter().map(|(_, piece)| piece.len()).sum(), progress);
        let mut collector = Collector::new(self.stream, self.placement(), self.flat(), wanted);
        write(&mut |index, sink| {
            let part = &parts[index];
            // It is a router's bias, and every rank has all of those.
            if self.spec_of(part).has_own_buffer() {
                return sink(self.stream.download(&self.buffer_of(part).slice(0, part.range.clone())?.bytes())?);
            }
            pieces(part).try_for_each(|piece| {
                sink(collector.next_piece()?)?;
                meter(piece.len());
                Ok(())
            })
        })?;
        Ok(collector.finish()?)
    }

    fn parts(&self) -> Vec<Part<'a>> {
        let mut parts = self.store.layout.parts();
        parts.retain(|part| self.state.is_none_or(|state| state.placement.includes(part.parameter)));
        parts
    }

    fn spec_of(&self, part: &Part) -> &'a ParamSpec {
        &self.store.layout[part.parameter]
    }

    fn dtype_of(&self, part: &Part) -> Dtype {
        stored_as(self.buffer_of(part).dtype())
    }

    fn flat(&self) -> &'a Tensor {
        self.state.map_or(&self.store.weights, |state| state.flat)
    }

    fn placement(&self) -> &'a Placement {
        self.state.map_or(&self.store.placement, |state| state.placement)
    }

    fn buffer_of(&self, part: &Part) -> &'a Tensor {
        self.state.map_or(self.store.buffer_of(part.parameter), |state| state.flat)
    }

    /// A function that reports so many more values as moved, out of `all`.
    fn meter<'p>(&self, what: &'p str, all: usize, progress: &'p mut dyn Progress) -> impl FnMut(usize) + use<'p> {
        let width = self.flat().dtype().bytes();
        let (mut done, total) = (0, all as u64 * width);
        move |values| {
            done += values as u64 * width;
            progress.transfer(what, done, total);
        }
    }
}

/// Room for values on their way to the device, which are BF16 or F32.
struct Values<'a> {
    dtype: DType,
    bytes: &'a mut [u8],
    /// For those that are stored in another way. It serves one piece after another.
    decoded: &'a mut Vec<f32>,
}

impl Values<'_> {
    /// Takes those that are `held` of the values that `fill` gives from the `first` on.
    fn select(self, held: &Holding, first: usize, fill: impl FnOnce(Values) -> Result<()>) -> Result<()> {
        let (count, width) = (held.span().end - first, self.dtype.bytes() as usize);
        if count == held.elements() {
            return fill(self);
        }
        let (mut all, mut end) = (vec![0; count * width], 0);
        fill(Values { dtype: self.dtype, bytes: &mut all, decoded: self.decoded })?;
        for run in &held.runs {
            let own = &all[(run.start - first) * width..(run.end - first) * width];
            self.bytes[end..][..own.len()].copy_from_slice(own);
            end += own.len();
        }
        Ok(())
    }

    /// Takes those of a tensor from `start` on.
    fn read(mut self, stored: &StoredTensor, start: usize) -> Result<()> {
        if !stored.copy_as(stored_as(self.dtype), start, self.bytes)? {
            let mut all = std::mem::take(self.decoded);
            all.resize(self.bytes.len() / self.dtype.bytes() as usize, 0.0);
            stored.read(start, &mut all)?;
            self.make(|chunk, values| values.copy_from_slice(&all[chunk * RANDOM_CHUNK..][..values.len()]));
            *self.decoded = all;
        }
        Ok(())
    }

    /// `give(chunk, values)` gives the [`RANDOM_CHUNK`] with that number. It is rounded while it is in its thread's cache.
    fn make(&mut self, give: impl Fn(usize, &mut [f32]) + Sync) {
        let (dtype, width) = (self.dtype, self.dtype.bytes() as usize);
        self.bytes.par_chunks_mut(RANDOM_CHUNK * width).enumerate().for_each_init(
            Vec::new,
            |values, (chunk, bytes)| {
                values.resize(bytes.len() / width, 0.0);
                give(chunk, values);
                match dtype {
                    DType::BF16 => encode(values, bytes, |value| bf16::from_f32(value).to_le_bytes()),
                    _ => encode(values, bytes, f32::to_le_bytes),
                }
            },
        );
    }
}

fn encode<const N: usize>(values: &[f32], bytes: &mut [u8], bytes_of: impl Fn(f32) -> [u8; N]) {
    bytes.as_chunks_mut().0.iter_mut().zip(values).for_each(|(bytes, &value)| *bytes = bytes_of(value));
}

fn stored_as(dtype: DType) -> Dtype {
    if dtype == DType::BF16 { Dtype::BF16 } else { Dtype::F32 }
}

fn pieces(part: &Part) -> impl Iterator<Item = Range<usize>> {
    let end = part.range.end;
    part.range.clone().step_by(PIECE).map(move |start| start..end.min(start + PIECE))
}
