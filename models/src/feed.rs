//! A batch on the device, where one upload puts it.

use fp8_core::DType;
use fp8_host::{Device, Stream, Tensor};
use fp8_nn::context::{Documents, MicroBatch, Sequences};

use crate::data::Batch;
use crate::error::{Result, refuse};

/// In i32. Parts of equal alignment let the ops of all micro-batches share their plans.
const ALIGNMENT: usize = 4;

/// The parts of a micro-batch's row. It has the last two if documents are masked.
const INPUTS: usize = 0;
const TARGETS: usize = 1;
const POSITIONS: usize = 2;
const OFFSETS: usize = 3;

/// Room for some micro-batches, each of so many `sequences`.
pub(crate) struct Feed {
    /// i32, with a row for each micro-batch.
    numbers: Tensor,
    sequences: usize,
    /// The lengths of a row's parts.
    parts: Vec<usize>,
    /// The entries of each micro-batch's offsets that its ops get.
    entries: Vec<usize>,
}

/// The numbers of documents, per sequence, that a table of offsets may have room for, if a sequence has at `most` so many.
///
/// Empty documents cost a GPU time, so a micro-batch gets the shortest table that holds its own. There are only a few,
/// so that each is planned before the first step.
pub(crate) fn table_sizes(most: usize) -> impl Iterator<Item = usize> {
    (0..).map(|doublings| 1 << doublings).take_while(move |&size| size < most).chain([most])
}

impl Feed {
    /// `documents` is the most that a sequence has, or 0 if they are not masked.
    pub fn new(device: &Device, [micro_batches, sequences, seq_len]: [usize; 3], documents: usize) -> Result<Self> {
        let mut parts = vec![sequences * seq_len; 2];
        if documents > 0 {
            parts.extend([sequences * seq_len, sequences * documents + 1]);
        }
        let entries = vec![sequences * documents + 1; micro_batches];
        let width = parts.iter().map(|length| length.next_multiple_of(ALIGNMENT)).sum();
        Ok(Self { numbers: device.tensor(DType::I32, &[micro_batches, width])?, sequences, parts, entries })
    }

    pub fn upload(&mut self, stream: &Stream, batch: &Batch) -> Result<()> {
        let (tokens, mut numbers) = (self.parts[INPUTS], Vec::with_capacity(self.numbers.elements()));
        for (first, entries) in (0..batch.inputs.len()).step_by(tokens).zip(&mut self.entries) {
            let [inputs, targets, positions] =
                [&batch.inputs, &batch.targets, &batch.positions].map(|all| &all[first..first + tokens]);
            let offsets: Vec<_> = (0..).zip(positions).filter(|(_, at)| **at == 0).map(|(token, _)| token).collect();
            if let Some(longest) = self.parts.get(OFFSETS) {
                let mut tables = table_sizes((longest - 1) / self.sequences).map(|size| size * self.sequences + 1);
                let Some(fitting) = tables.find(|&length| length > offsets.len()) else {
                    refuse!("a micro-batch has {} documents, more than the run has room for", offsets.len());
                };
                *entries = fitting;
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

    pub fn micro_batch(&self, number: usize, rope: &Tensor) -> Result<MicroBatch> {
        let mut documents = None;
        if self.parts.len() > POSITIONS {
            let offsets = self.part(number, OFFSETS)?.slice(0, 0..self.entries[number])?;
            documents = Some(Documents { positions: self.part(number, POSITIONS)?, offsets });
        }
        let sequences = Sequences { count: self.sequences, rope: rope.clone(), kv_cache: None, documents };
        Ok(MicroBatch::new(self.part(number, INPUTS)?, sequences))
    }

    pub fn targets(&self, number: usize) -> Result<Tensor> {
        self.part(number, TARGETS)
    }

    fn part(&self, number: usize, part: usize) -> Result<Tensor> {
        let start = self.parts[..part].iter().map(|length| length.next_multiple_of(ALIGNMENT)).sum();
        Ok(self.numbers.slice(0, number..number + 1)?.flatten()?.slice(0, start..start + self.parts[part])?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_micro_batch_gets_the_shortest_table_that_holds_its_documents() {
        let stream = fp8_host::Backend::named("cpu").unwrap().open(0, &Default::default()).unwrap().stream();
        let (mut feed, mut batch) = (Feed::new(stream.device(), [3, 1, 8], 5).unwrap(), Batch::default());
        for starts in [&[][..], &[2, 7], &[1, 2, 3, 4]] {
            batch.push_documents(&[0; 9], starts.iter().copied());
        }
        feed.upload(&stream, &batch).unwrap();
        let documents = |number| feed.micro_batch(number, &feed.numbers).unwrap().sequences.documents.unwrap();
        let table = |number| stream.download::<i32>(&documents(number).offsets).unwrap();
        assert_eq!([0, 1, 2].map(table), [&[0, 8][..], &[0, 2, 7, 8, 8], &[0, 1, 2, 3, 4, 8]]);
    }
}
