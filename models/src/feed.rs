//! A batch on the device, where one upload puts it.

use fp8_core::DType;
use fp8_host::{Device, Stream, Tensor};

use crate::data::Batch;
use crate::error::{Result, refuse};
use crate::layers::core_attention::{Documents, Sequences};

/// In i32. Parts of equal alignment let the ops of all micro-batches share their plans.
const ALIGNMENT: usize = 4;

/// Room for some micro-batches, each of so many `windows`.
pub(crate) struct Feed {
    /// i32, with a row for each micro-batch.
    numbers: Tensor,
    windows: usize,
    /// The lengths of a row's parts: inputs, targets and, if documents are masked, positions and offsets.
    parts: Vec<usize>,
    /// The entries of each micro-batch's offsets that its ops get.
    entries: Vec<usize>,
}

/// The numbers of documents, per window, that a table of offsets may have room for, if a window has at `most` so many.
///
/// Empty documents cost a GPU time, so a micro-batch gets the shortest table that holds its own. There are only a few,
/// so that each is planned before the first step.
pub(crate) fn table_sizes(most: usize) -> impl Iterator<Item = usize> {
    (0..).map(|doublings| 1 << doublings).take_while(move |&size| size < most).chain([most])
}

pub(crate) struct MicroBatch {
    pub inputs: Tensor,
    pub targets: Tensor,
    windows: usize,
    documents: Option<[Tensor; 2]>,
}

impl Feed {
    /// `documents` is the most that a window has, or 0 if they are not masked.
    pub fn new(device: &Device, [micro_batches, windows, seq_len]: [usize; 3], documents: usize) -> Result<Self> {
        let mut parts = vec![windows * seq_len; 2];
        if documents > 0 {
            parts.extend([windows * seq_len, windows * documents + 1]);
        }
        let entries = vec![windows * documents + 1; micro_batches];
        let width = parts.iter().map(|length| length.next_multiple_of(ALIGNMENT)).sum();
        Ok(Self { numbers: device.tensor(DType::I32, &[micro_batches, width])?, windows, parts, entries })
    }

    pub fn upload(&mut self, stream: &Stream, batch: &Batch) -> Result<()> {
        let (tokens, mut numbers) = (self.parts[0], Vec::with_capacity(self.numbers.elements()));
        for (first, entries) in (0..batch.inputs.len()).step_by(tokens).zip(&mut self.entries) {
            let [inputs, targets, positions] =
                [&batch.inputs, &batch.targets, &batch.positions].map(|all| &all[first..first + tokens]);
            let offsets: Vec<_> = (0..).zip(positions).filter(|(_, at)| **at == 0).map(|(token, _)| token).collect();
            if let Some(longest) = self.parts.get(3) {
                let mut tables = table_sizes((longest - 1) / self.windows).map(|size| size * self.windows + 1);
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

    pub fn micro_batch(&self, number: usize) -> Result<MicroBatch> {
        let row = self.numbers.slice(0, number..number + 1)?.flatten()?;
        let part = |index: usize| {
            let start = self.parts[..index].iter().map(|length| length.next_multiple_of(ALIGNMENT)).sum();
            row.slice(0, start..start + self.parts[index])
        };
        let documents =
            if self.parts.len() > 2 { Some([part(2)?, part(3)?.slice(0, 0..self.entries[number])?]) } else { None };
        Ok(MicroBatch { inputs: part(0)?, targets: part(1)?, windows: self.windows, documents })
    }
}

impl MicroBatch {
    pub fn sequences<'a>(&'a self, rope: &'a Tensor) -> Sequences<'a> {
        let documents = self.documents.as_ref().map(|[positions, offsets]| Documents { positions, offsets });
        Sequences { count: self.windows, rope, past: None, documents }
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
        let table = |number| stream.download::<i32>(&feed.micro_batch(number).unwrap().documents.unwrap()[1]).unwrap();
        assert_eq!([0, 1, 2].map(table), [&[0, 8][..], &[0, 2, 7, 8, 8], &[0, 1, 2, 3, 4, 8]]);
    }
}
