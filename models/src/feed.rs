//! A batch on the device, where one upload puts it.

use std::ops::Range;

use fp8_core::DType;
use fp8_host::{Device, Stream, Tensor};
use fp8_nn::context::{MicroBatch, Sequences};
use fp8_nn::layers::{Lookahead, Targets, TargetsFirst};
use fp8_nn::mesh::{Mesh, own_share};

use crate::data::Batch;
use crate::error::{Result, refuse};

/// In i32. Parts of equal alignment let the ops of all micro-batches share their plans.
const ALIGNMENT: usize = 4;

/// The parts of a micro-batch's row. It has only the first two unless documents are masked, as chats are, or its tokens
/// are shared among ranks.
#[derive(Clone, Copy)]
enum Part {
    Inputs,
    Targets,
    Positions,
    /// Those of [`TargetsFirst`].
    SortedTokens,
    SortedRows,
    /// The only one that has not an entry for each token.
    Offsets,
}

/// Room for some micro-batches.
pub(crate) struct Feed {
    /// i32, with a row for each micro-batch, and then as many again for each layer of multi-token prediction.
    numbers: Tensor,
    micro_batches: usize,
    /// Of one micro-batch.
    sequences: usize,
    tokens: usize,
    /// This rank's share of those, and the wider one that its attention's projections see.
    own: Range<usize>,
    in_context: Range<usize>,
    /// The most documents that a sequence has, or 0 if they are not masked.
    documents: usize,
    /// The entries of each row's offsets that its ops get.
    offsets: Vec<usize>,
    /// Each one's tokens with a target.
    scored: Vec<usize>,
}

/// The numbers of documents, per sequence, that a table of offsets may have room for, if one has at `most` so many.
///
/// Empty documents cost a GPU time, so a micro-batch gets the shortest table that holds its own. There are only a few,
/// so that each is planned before the first step.
pub(crate) fn table_sizes(most: usize) -> impl Iterator<Item = usize> {
    (0..).map(|doublings| 1 << doublings).take_while(move |&size| size < most).chain([most])
}

impl Feed {
    pub fn new(
        device: &Device,
        mesh: &Mesh,
        [micro_batches, sequences, seq_len]: [usize; 3],
        documents: usize,
        predictors: usize,
    ) -> Result<Self> {
        let (tokens, offsets) = (sequences * seq_len, sequences * documents + 1);
        let (own, in_context) = (own_share(tokens, &mesh.sequence), own_share(tokens, &mesh.context));
        let width = match documents {
            0 if own.len() == tokens => Part::Positions.start(tokens),
            0 => Part::SortedTokens.start(tokens),
            _ => Part::Offsets.start(tokens) + offsets.next_multiple_of(ALIGNMENT),
        };
        let rows = (1 + predictors) * micro_batches;
        let numbers = device.tensor(DType::I32, &[rows, width])?;
        let (offsets, scored) = (vec![offsets; rows], vec![own.len(); rows]);
        Ok(Self { numbers, micro_batches, sequences, tokens, own, in_context, documents, offsets, scored })
    }

    pub fn upload(&mut self, stream: &Stream, batch: &Batch) -> Result<()> {
        let ([_, width], tokens) = (self.numbers.dims()?, self.tokens);
        // The documents that are not needed are empty, and lie at the end.
        let mut numbers = vec![tokens as i32; self.numbers.elements()];
        for (number, row) in numbers.chunks_mut(width).enumerate() {
            let mut write =
                |part: Part, values: &[i32]| row[part.start(tokens)..][..values.len()].copy_from_slice(values);
            let (depth, first) = (number / self.micro_batches, number % self.micro_batches * tokens);
            let [inputs, targets, positions] =
                [&batch.inputs, &batch.targets, &batch.positions].map(|all| &all[first..][..tokens]);
            let ahead = (depth > 0).then(|| look_ahead([inputs, targets, positions], depth));
            let (inputs, targets) = ahead.as_ref().map_or((inputs, targets), |(inputs, targets)| (inputs, targets));
            let (targets, own) = (&targets[self.own.clone()], self.own.len());
            write(Part::Inputs, &inputs[self.own.clone()]);
            if self.documents == 0 {
                write(Part::Targets, targets);
                if own < tokens {
                    let positions = self.in_context.clone().map(|token| (token % (tokens / self.sequences)) as i32);
                    write(Part::Positions, &positions.collect::<Vec<_>>());
                }
                continue;
            }

            let offsets: Vec<_> = (0..).zip(positions).filter(|(_, at)| **at == 0).map(|(token, _)| token).collect();
            let mut tables = table_sizes(self.documents).map(|size| size * self.sequences + 1);
            let Some(fitting) = tables.find(|&length| length > offsets.len()) else {
                refuse!("a micro-batch has {} documents, more than the run has room for", offsets.len());
            };
            self.offsets[number] = fitting;
            write(Part::Positions, &positions[self.in_context.clone()]);
            write(Part::Offsets, &offsets);

            let (scored, others): (Vec<_>, Vec<_>) = (0..own as i32).partition(|&token| targets[token as usize] >= 0);
            let (sorted, mut rows) = ([&scored[..], &others].concat(), vec![own as i32; own]);
            (0..).zip(&scored).for_each(|(row, &token)| rows[token as usize] = row);
            self.scored[number] = scored.len();
            write(Part::Targets, &sorted.iter().map(|&token| targets[token as usize]).collect::<Vec<_>>());
            write(Part::SortedTokens, &sorted);
            write(Part::SortedRows, &rows);
        }
        Ok(stream.upload(&self.numbers, &numbers)?)
    }

    /// This rank's tokens of a micro-batch.
    pub fn own_tokens(&self) -> usize {
        self.own.len()
    }

    pub fn micro_batch(&self, number: usize, rope: &Tensor) -> Result<MicroBatch> {
        let has_positions = self.documents > 0 || self.own.len() < self.tokens;
        let positions = has_positions.then(|| self.part(number, Part::Positions)).transpose()?;
        let documents = (self.documents > 0).then(|| self.part(number, Part::Offsets)).transpose()?;
        let sequences = Sequences { count: self.sequences, rope: rope.clone(), kv_cache: None, positions, documents };
        Ok(MicroBatch::new(self.part(number, Part::Inputs)?, sequences))
    }

    /// Those of a micro-batch. `losses` has room for those of all rows.
    pub fn targets(&self, number: usize, losses: &Tensor) -> Result<Targets> {
        let lookahead =
            |row| Ok(Lookahead { tokens: self.part(row, Part::Inputs)?, targets: self.targets_in(row, losses)? });
        let further_rows = (number..self.scored.len()).step_by(self.micro_batches).skip(1);
        Ok(Targets {
            lookaheads: further_rows.map(lookahead).collect::<Result<_>>()?,
            ..self.targets_in(number, losses)?
        })
    }

    fn targets_in(&self, number: usize, losses: &Tensor) -> Result<Targets> {
        let losses = losses.slice(0, number * self.own.len()..(number + 1) * self.own.len())?;
        let mut order = None;
        if self.documents > 0 {
            let (tokens, rows) = (self.part(number, Part::SortedTokens)?, self.part(number, Part::SortedRows)?);
            order = Some(TargetsFirst { tokens, rows, count: self.scored[number] });
        }
        Ok(Targets { ids: self.part(number, Part::Targets)?, losses, order, lookaheads: Vec::new() })
    }

    fn part(&self, number: usize, part: Part) -> Result<Tensor> {
        let length = match part {
            Part::Offsets => self.offsets[number],
            Part::Positions => self.in_context.len(),
            _ => self.own.len(),
        };
        let start = part.start(self.tokens);
        Ok(self.numbers.slice(0, number..number + 1)?.flatten()?.slice(0, start..start + length)?)
    }
}

/// For each token, the input and the target that are `depth` places on. Where its document ends before that, it has no
/// target, and keeps its own input, as one token for all of those would crowd a few experts.
fn look_ahead([inputs, targets, positions]: [&[i32]; 3], depth: usize) -> (Vec<i32>, Vec<i32>) {
    let ahead = |token: usize| match positions.get(token + depth) == Some(&(positions[token] + depth as i32)) {
        true => (inputs[token + depth], targets[token + depth]),
        false => (inputs[token], -1),
    };
    (0..inputs.len()).map(ahead).unzip()
}

impl Part {
    /// Its place in the row of a micro-batch of so many `tokens`.
    fn start(self, tokens: usize) -> usize {
        self as usize * tokens.next_multiple_of(ALIGNMENT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_micro_batch_gets_the_shortest_table_that_holds_its_documents() {
        let stream = fp8_host::Backend::named("cpu").unwrap().open(0, &Default::default()).unwrap().stream();
        let (mut feed, mut batch) =
            (Feed::new(stream.device(), &Mesh::default(), [3, 1, 8], 5, 0).unwrap(), Batch::default());
        for starts in [&[][..], &[2, 7], &[1, 2, 3, 4]] {
            batch.push_documents(&[0; 9], starts.iter().copied());
        }
        feed.upload(&stream, &batch).unwrap();
        let documents = |number| feed.micro_batch(number, &feed.numbers).unwrap().sequences.documents.unwrap();
        let table = |number| stream.download::<i32>(&documents(number)).unwrap();
        assert_eq!([0, 1, 2].map(table), [&[0, 8][..], &[0, 2, 7, 8, 8], &[0, 1, 2, 3, 4, 8]]);
    }
}
