//! Fills a flat buffer of weights, at random or from a checkpoint, and saves it. The host holds two pieces at most.

use std::ops::Range;

use fp8_core::DType;
use fp8_core::abi::Fill;
use fp8_host::{Stream, Tensor};
use half::bf16;
use rand::Rng;
use rand_distr::StandardNormal;
use rayon::prelude::*;
use safetensors::Dtype;

use crate::decoder::HEAD_WEIGHT;
use crate::error::Result;
use crate::files::output::Output;
use crate::files::reader::Checkpoint;
use crate::files::writer::{SHARD_BYTES, write_checkpoint, writers};
use crate::layers::bias;
use crate::layout::{Layout, Part};
use crate::progress::Progress;
use crate::random::{Purpose, generator};
use crate::sharding::{Collector, Placement};

/// The values that go to or from the device at once.
const PIECE: usize = 1 << 23;
/// The values that come from one random stream. It divides [`PIECE`], and is part of what a seed means.
const RANDOM_CHUNK: usize = 1 << 16;

pub(crate) struct Weights<'a> {
    pub stream: &'a Stream,
    pub layout: &'a Layout,
    pub placement: &'a Placement,
    pub flat: &'a Tensor,
}

impl Weights<'_> {
    /// Matrices are normal, norms are one and biases zero, the same for any number of threads or ranks.
    pub fn randomize(&self, seed: u64, deviation: f32, progress: &mut dyn Progress) -> Result<()> {
        self.upload("drawing weights", progress, |index, part, start, values| {
            if part.shape.len() == 1 {
                values.fill(if part.name.ends_with(bias::SUFFIX) { 0.0 } else { 1.0 });
                return Ok(());
            }
            values.par_chunks_mut(RANDOM_CHUNK).enumerate().for_each(|(chunk, values)| {
                let stream = (index as u64) << 32 | (start / RANDOM_CHUNK + chunk) as u64;
                let mut random = generator(seed, Purpose::Weights, stream);
                values.fill_with(|| deviation * random.sample::<f32, _>(StandardNormal));
            });
            Ok(())
        })
    }

    pub fn load(&self, checkpoint: &Checkpoint, progress: &mut dyn Progress) -> Result<()> {
        self.upload("loading weights", progress, |_, part, start, values| {
            checkpoint.tensor(part.name, &part.shape)?.read(start, values)
        })
    }

    /// `fill(index, part, start, values)` gives the values of the `index`th part from `start` on. It fills each piece
    /// while the one before is uploaded.
    fn upload(
        &self,
        what: &str,
        progress: &mut dyn Progress,
        fill: impl Fn(usize, &Part, usize, &mut [f32]) -> Result<()> + Sync,
    ) -> Result<()> {
        self.stream.run(Fill::new(self.flat))?;
        let (parts, dtype) = (self.layout.parts(), self.flat.dtype());
        let own = parts.iter().filter_map(|part| self.placement.locate(part.parameter, &part.range));
        let mut meter = self.meter(what, own.map(|(own, _)| own.len()).sum(), progress);
        let (mut ready, mut next) = (StagingBuffer::default(), StagingBuffer::default());
        for (index, part) in parts.iter().enumerate() {
            for piece in pieces(part) {
                let Some((own, place)) = self.placement.locate(part.parameter, &piece) else { continue };
                // A random stream is drawn from its beginning, also where this rank's share begins later.
                let (skipped, mut filled) = ((own.start - piece.start) % RANDOM_CHUNK, Ok(()));
                let fill = |values: &mut _| fill(index, part, own.start - skipped - part.range.start, values);
                rayon::in_place_scope(|scope| {
                    scope.spawn(|_| filled = next.fill(place..place + own.len(), skipped, dtype, fill));
                    ready.upload(self.stream, self.flat)
                })?;
                filled?;
                std::mem::swap(&mut ready, &mut next);
                meter(own.len());
            }
        }
        ready.upload(self.stream, self.flat)
    }

    pub fn save(&self, output: &mut Output, progress: &mut dyn Progress) -> Result<()> {
        self.save_with(false, &[], output, progress)
    }

    /// After the weights it saves the embedding once more as a `tied_head`, if asked to, and some named f32 vectors.
    pub fn save_with(
        &self,
        tied_head: bool,
        vectors: &[(&str, &[f32])],
        output: &mut Output,
        progress: &mut dyn Progress,
    ) -> Result<()> {
        let mut parts = self.layout.parts();
        if tied_head {
            let Part { parameter, shape, range, .. } = &parts[0];
            parts.push(Part { name: HEAD_WEIGHT, parameter: *parameter, shape: shape.clone(), range: range.clone() });
        }
        let lengths: Vec<_> = vectors.iter().map(|(name, values)| (*name, [values.len()])).collect();
        let tensors = parts.iter().map(|part| (part.name, &part.shape[..]));
        let tensors: Vec<_> = tensors.chain(lengths.iter().map(|(name, length)| (*name, &length[..]))).collect();
        let dtype =
            |index| if index < parts.len() && self.flat.dtype() == DType::BF16 { Dtype::BF16 } else { Dtype::F32 };
        let ([writer, count], &Self { stream, placement, flat, .. }) = (output.writer, self);
        let mut wanted = vec![Vec::new(); count];
        for (part, writer) in parts.iter().zip(writers(dtype, &tensors, count)) {
            wanted[writer].extend(pieces(part).map(|piece| (part.parameter, piece)));
        }
        let mut meter =
            self.meter("saving weights", wanted[writer].iter().map(|(_, piece)| piece.len()).sum(), progress);
        let mut collector = Collector::new(stream, placement, flat, wanted);
        write_checkpoint(output, dtype, &tensors, SHARD_BYTES, |index, sink| {
            if let Some(vector) = index.checked_sub(parts.len()) {
                return sink(vectors[vector].1.iter().flat_map(|value| value.to_le_bytes()).collect());
            }
            pieces(&parts[index]).try_for_each(|piece| {
                sink(collector.next()?)?;
                meter(piece.len());
                Ok(())
            })
        })?;
        collector.finish()
    }

    /// A function that reports so many more values as moved, out of `all`.
    fn meter<'p>(&self, what: &'p str, all: usize, progress: &'p mut dyn Progress) -> impl FnMut(usize) + use<'p> {
        let width = self.flat.dtype().bytes();
        let (mut done, total) = (0, all as u64 * width);
        move |values| {
            done += values as u64 * width;
            progress.transfer(what, done, total);
        }
    }
}

/// Values on their way to a `place` in the flat buffer. Its memory serves one after another.
#[derive(Default)]
struct StagingBuffer {
    place: Range<usize>,
    /// Any that were skipped come first.
    values: Vec<f32>,
    rounded: Vec<bf16>,
}

impl StagingBuffer {
    /// Takes the values that `fill` gives after the `skipped` ones, and rounds them to `dtype` on all threads.
    fn fill(
        &mut self,
        place: Range<usize>,
        skipped: usize,
        dtype: DType,
        fill: impl FnOnce(&mut [f32]) -> Result<()>,
    ) -> Result<()> {
        self.values.resize(skipped + place.len(), 0.0);
        self.place = place;
        fill(&mut self.values)?;
        if dtype != DType::F32 {
            self.values[skipped..].par_iter().map(|&value| bf16::from_f32(value)).collect_into_vec(&mut self.rounded);
        }
        Ok(())
    }

    fn upload(&self, stream: &Stream, flat: &Tensor) -> Result<()> {
        let to = || flat.slice(0, self.place.clone());
        Ok(match (self.place.len(), flat.dtype()) {
            (0, _) => Ok(()),
            (count, DType::F32) => stream.upload(&to()?, &self.values[self.values.len() - count..]),
            _ => stream.upload(&to()?, &self.rounded),
        }?)
    }
}

fn pieces(part: &Part) -> impl Iterator<Item = Range<usize>> {
    let end = part.range.end;
    part.range.clone().step_by(PIECE).map(move |start| start..end.min(start + PIECE))
}
