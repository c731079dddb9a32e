//! Brings each piece of a checkpoint to the rank that writes it.

use std::ops::Range;
use std::vec::IntoIter;

use fp8_core::abi::Piece;
use fp8_host::{Result, Stream, Tensor};

use crate::params::{Parameter, Placement, overlap};

/// Works in rounds, in each of which every rank gets its next piece. So all write at once.
pub struct Collector<'a> {
    stream: &'a Stream,
    placement: &'a Placement,
    flat: &'a Tensor,
    /// For each rank, the pieces that it has yet to get.
    wanted: Vec<IntoIter<Wanted>>,
}

/// Some elements of the layout, all of one parameter.
type Wanted = (Parameter, Range<usize>);

impl<'a> Collector<'a> {
    pub fn new(stream: &'a Stream, placement: &'a Placement, flat: &'a Tensor, wanted: Vec<Vec<Wanted>>) -> Self {
        Self { stream, placement, flat, wanted: wanted.into_iter().map(Vec::into_iter).collect() }
    }

    /// Runs a round, and gives the bytes of this rank's piece.
    pub fn next_piece(&mut self) -> Result<Vec<u8>> {
        let (all, placement) = (&self.placement.mesh.world, self.placement);
        let (mut sends, mut receives, mut length) = (Vec::new(), Vec::new(), 0);
        let piece = |rank: usize, start: usize, length: usize| Piece {
            rank: rank as u64,
            start: start as u64,
            length: length as u64,
        };
        for (writer, wanted) in self.wanted.iter_mut().enumerate() {
            let Some((parameter, elements)) = wanted.next() else { continue };
            // A writer takes its piece from the run of holders that it belongs to.
            let holders = placement.shares(parameter).len();
            let first = writer / holders * holders;
            if (first..first + holders).contains(&all.rank()) {
                sends
                    .extend(placement.locate(parameter, &elements).map(|(own, start)| piece(writer, start, own.len())));
            }
            if writer == all.rank() {
                let parts = (first..).zip(placement.holdings(parameter));
                let parts = parts.filter_map(|(holder, held)| Some((holder, overlap(&held, &elements)?)));
                receives.extend(parts.map(|(holder, part)| piece(holder, part.start - elements.start, part.len())));
                length = elements.len();
            }
        }
        if let (1, [own]) = (all.count(), &sends[..]) {
            return self.stream.download(&self.flat.slice(0, own.start as usize..own.start as usize + length)?.bytes());
        }
        let buffer = self.stream.device().tensor(self.flat.dtype(), &[length.max(1)])?;
        all.all_to_all(self.flat, &sends, &buffer, &receives)?.wait()?;
        self.stream.download(&buffer.bytes())
    }

    /// Serves the ranks that have more to write than this one.
    pub fn finish(mut self) -> Result<()> {
        while self.wanted.iter().any(|wanted| wanted.len() > 0) {
            self.next_piece()?;
        }
        Ok(())
    }
}
