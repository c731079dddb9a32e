//! Lends the memory of gradients to activations.
//!
//! A block's gradients are needed in its backward pass and in the update, and activations take most room far from both. So
//! a block may keep values in the place of the gradients of one below, its *lender*. In the first micro-batch nothing lies
//! there yet. After that, the gradients wait on the host, and travel during backward passes, when the link has time to spare.
//!
//! This relies on two things. Nothing that a block's backward pass returns lies in what the block has kept. And a lender has
//! taken the copies of its master weights, which may lie in the same place, by the end of its first forward pass.

use std::collections::HashMap;

use fp8_core::DType;
use fp8_host::{Pending, Result, Stream, Tensor};

use crate::params::LENDER_DISTANCE;
use crate::recompute::{Borrowed, Choices};

const LABEL: &str = "offloaded gradients";

/// Those of one step, by the block that borrows.
#[derive(Default)]
pub(crate) struct Loans(HashMap<usize, Loan>);

struct Loan {
    /// The bytes that each value takes, by its number in the trace.
    rooms: Vec<(usize, Tensor)>,
    /// Pinned memory for the gradients of each room. A step of one micro-batch needs none.
    pinned: Vec<Tensor>,
    is_on_host: bool,
    /// The micro-batches that follow the one in flight.
    later_micro_batches: usize,
    /// The copies that are under way, in either direction.
    pending: Option<Pending>,
}

impl Loans {
    /// `lendable` gives the gradients that a block may borrow.
    pub fn new(
        stream: &Stream,
        choices: &Choices,
        micro_batches: usize,
        lendable: impl Fn(usize) -> Result<Tensor>,
    ) -> Result<Self> {
        let mut loans = Self::default();
        for Borrowed { block, value, bytes } in choices.borrowed() {
            let room = lendable(block)?.bytes().slice(0, bytes.start as usize..bytes.end as usize)?;
            let loan = loans.0.entry(block).or_insert_with(|| Loan::new(micro_batches));
            if micro_batches > 1 {
                loan.pinned.push(stream.device().pinned_tensor(DType::U8, &room.shape())?);
            }
            loan.rooms.push((value, room));
        }
        Ok(loans)
    }

    /// The rooms for the values of a block's forward pass. Later work finds that their gradients have left.
    pub fn before_forward(&mut self, block: usize) -> Result<Vec<(usize, Tensor)>> {
        self.0.get_mut(&block).map_or(Ok(Vec::new()), |loan| loan.wait().map(|()| loan.rooms.clone()))
    }

    /// Later work finds a block's gradients in their place.
    pub fn before_backward(&mut self, block: usize) -> Result<()> {
        self.0.get_mut(&(block + LENDER_DISTANCE)).map_or(Ok(()), Loan::wait)
    }

    /// The gradients that a block has displaced start to return, and its own to leave, if they are lent again.
    pub fn after_backward(&mut self, stream: &Stream, block: usize) -> Result<()> {
        if let Some(loan) = self.0.get_mut(&block).filter(|loan| loan.is_on_host) {
            loan.start_copy(stream)?;
        }
        if let Some(loan) = self.0.get_mut(&(block + LENDER_DISTANCE)).filter(|loan| loan.later_micro_batches > 0) {
            loan.later_micro_batches -= 1;
            loan.start_copy(stream)?;
        }
        Ok(())
    }
}

impl Loan {
    fn new(micro_batches: usize) -> Self {
        let later_micro_batches = micro_batches - 1;
        Self { rooms: Vec::new(), pinned: Vec::new(), is_on_host: false, later_micro_batches, pending: None }
    }

    fn wait(&mut self) -> Result<()> {
        self.pending.take().map_or(Ok(()), Pending::wait)
    }

    /// Starts to copy the gradients to where they are not.
    fn start_copy(&mut self, stream: &Stream) -> Result<()> {
        let pair = |((_, room), pinned): (&(usize, Tensor), &Tensor)| match self.is_on_host {
            true => [pinned.clone(), room.clone()],
            false => [room.clone(), pinned.clone()],
        };
        let pairs: Vec<_> = self.rooms.iter().zip(&self.pinned).map(pair).collect();
        self.pending = Some(stream.copy(LABEL, &pairs)?);
        self.is_on_host = !self.is_on_host;
        Ok(())
    }
}
