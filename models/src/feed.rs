//! A batch on the device, where one upload puts it.

use fp8_core::DType;
use fp8_host::{Device, Stream, Tensor};

use crate::data::Batch;
use crate::error::{Result, refuse};
use crate::layers::mixing::{Documents, Sequences};

/// In i32. Parts of equal alignment let the ops of all micro-batches share their plans.
const ALIGNMENT: usize = 4;

/// Room for some micro-batches, each of so many `windows`.
pub(crate) struct Feed {
    /// i32, with a row for each micro-batch.
    numbers: Tensor,
    windows: usize,
    /// The lengths of a row's parts: inputs, targets and, if documents are masked, positions and offsets.
    parts: Vec<usize>,
}

pub(crate) struct MicroBatch {
    pub inputs: Tensor,
    pub targets: Tensor,
    windows: usize,
    documents: Option<[Tensor; 2]>,
}

impl Feed {
    /// `documents` is the most that a window has, or 0 if they are not masked. The table of their offsets always has
    /// room for so many, so that one plan serves every step.
    pub fn new(device: &Device, [micro_batches, windows, seq_len]: [usize; 3], documents: usize) -> Result<Self> {
        let mut parts = vec![windows * seq_len; 2];
        if documents > 0 {
            parts.extend([windows * seq_len, windows * documents + 1]);
        }
        let width = parts.iter().map(|length| length.next_multiple_of(ALIGNMENT)).sum();
        Ok(Self { numbers: device.tensor(DType::I32, &[micro_batches, width])?, windows, parts })
    }

    pub fn upload(&self, stream: &Stream, batch: &Batch) -> Result<()> {
        let (tokens, mut numbers) = (self.parts[0], Vec::with_capacity(self.numbers.elements()));
        for first in (0..batch.inputs.len()).step_by(tokens) {
            let [inputs, targets, positions] =
                [&batch.inputs, &batch.targets, &batch.positions].map(|all| &all[first..first + tokens]);
            let offsets: Vec<_> = (0..).zip(positions).filter(|(_, at)| **at == 0).map(|(token, _)| token).collect();
            if self.parts.get(3).is_some_and(|&room| offsets.len() >= room) {
                refuse!("a micro-batch has {} documents, more than the run has room for", offsets.len());
            }
            for (part, length) in [inputs, targets, positions, &offsets].into_iter().zip(&self.parts) {
                // The documents that are not needed are empty, and lie at the end.
                let end = numbers.len() + length.next_multiple_of(ALIGNMENT);
                numbers.extend(part);
                numbers.resize(end, tokens as i32);
            }
        }
        Ok(stream.upload(&self.numbers, &numbers)?)
    }

    pub fn micro_batch(&self, number: usize) -> Result<MicroBatch> {
        let row = self.numbers.slice(0, number..number + 1)?.flatten()?;
        let part = |index: usize| {
            let start = self.parts[..index].iter().map(|length| length.next_multiple_of(ALIGNMENT)).sum();
            row.slice(0, start..start + self.parts[index])
        };
        let documents = if self.parts.len() > 2 { Some([part(2)?, part(3)?]) } else { None };
        Ok(MicroBatch { inputs: part(0)?, targets: part(1)?, windows: self.windows, documents })
    }
}

impl MicroBatch {
    pub fn sequences<'a>(&'a self, rope: &'a Tensor) -> Sequences<'a> {
        let documents = self.documents.as_ref().map(|[positions, offsets]| Documents { positions, offsets });
        Sequences { count: self.windows, rope, past: None, documents }
    }
}
