//! What the ranks of a group do together.
//!
//! Gathers, scatters and all-to-alls run beside the device's work, on a second stream. Each starts after all that was
//! queued before it, and its [`Pending`] holds its tensors until later work is bound to wait for it. So memory that returns
//! to the pool is still free for anything that is queued later.
//!
//! A device's collectives run one after another, in the order of the calls, whatever their groups and streams. NCCL and
//! RCCL may deadlock if ranks start those of two communicators in different orders.

use fp8_core::DType;
use fp8_core::abi::{self, Buffer, Piece, Reduction, View};

use crate::backend::call;
use crate::ranks::{Peers, World, collective};
use crate::{Call, Element, Error, Ranks, Result, Tensor};

/// A collective that a dry run was asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(hidden)]
pub struct Traffic {
    /// As in `all_gather`.
    pub name: &'static str,
    /// The bytes that a rank sends to others: on average, around a ring.
    pub bytes: u64,
    /// The number of ranks in the group.
    pub ranks: usize,
    /// From one of them to the next, in the whole job.
    pub stride: usize,
}

/// A collective that runs beside the device's work. Its tensors are not to be touched until it is waited for or dropped.
#[must_use]
pub struct Pending {
    peers: Peers,
    /// Absent in a dry run.
    end: Option<abi::Event>,
    _held: [Option<Tensor>; 2],
}

impl Pending {
    /// Holds the device's later work back until the collective is done. The host does not wait.
    pub fn wait(mut self) -> Result<()> {
        if let Peers::Recorded(device) = &self.peers {
            device.stream().records(Call::Follow);
        }
        self.follow()
    }

    fn follow(&mut self) -> Result<()> {
        let (Peers::Joined(world, _), Some(end)) = (&self.peers, self.end.take()) else { return Ok(()) };
        // SAFETY: the event is this driver's, and was taken from its only owner.
        world.driver().on_stream(|main| unsafe { world.follow(main, end) })
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        // Whoever drops it without waiting has an error of their own to report.
        let _ = self.follow();
    }
}

impl World {
    /// # Safety
    /// The stream is live, and the caller's alone.
    unsafe fn mark(&self, stream: abi::Stream) -> Result<abi::Event> {
        let (driver, mut event) = (self.driver(), abi::Event::default());
        // SAFETY: the caller's promise.
        unsafe { call!(driver.backend, record_event(driver.device, stream, &mut event)) }.map(|()| event)
    }

    /// # Safety
    /// The same, and the event is not used again.
    unsafe fn follow(&self, stream: abi::Stream, event: abi::Event) -> Result<()> {
        let driver = self.driver();
        // SAFETY: the caller's promise.
        unsafe {
            let followed = call!(driver.backend, follow_event(driver.device, stream, event));
            followed.and(driver.destroy_event(event))
        }
    }

    /// Queues a collective on the main stream, behind those on the side stream.
    fn in_order(&self, queue: impl FnOnce(abi::Stream) -> Result<()>) -> Result<()> {
        self.driver().on_stream(|main| {
            // SAFETY: both streams are live, and holding the first guards the second too.
            unsafe { self.follow(main, self.mark(self.side)?) }?;
            queue(main)
        })
    }
}

impl Ranks {
    /// Queues the reduction of a packed tensor over the ranks, in place.
    pub fn all_reduce(&self, values: &Tensor, how: Reduction) -> Result<()> {
        let view = vector(values)?;
        if self.count() == 1 {
            return Ok(());
        }
        let Some((world, group)) = self.start("all_reduce", 2 * self.of_others(&view), [Some(values), None])? else {
            return Ok(());
        };
        // SAFETY: the view is a live tensor of the group's device.
        world.in_order(|main| unsafe { collective!(world, all_reduce(group, main, &view, how)) })
    }

    /// Starts to put each rank's share, `from`, in `to`. `counts` has their lengths, and an empty share is `None`.
    pub fn all_gather(&self, from: Option<&Tensor>, to: &Tensor, counts: &[u64]) -> Result<Pending> {
        // SAFETY: `of_shares` gives live views that fit the counts.
        self.of_shares("all_gather", from, to, counts, |world, group, share, whole| unsafe {
            collective!(world, all_gather(group, world.side, share, whole, counts.as_ptr()))
        })
    }

    /// Starts to sum `from` over the ranks, and to put each rank's share of that in its `to`.
    pub fn reduce_scatter(&self, from: &Tensor, to: Option<&Tensor>, counts: &[u64]) -> Result<Pending> {
        // SAFETY: as above.
        self.of_shares("reduce_scatter", to, from, counts, |world, group, share, whole| unsafe {
            collective!(world, reduce_scatter(group, world.side, whole, share, counts.as_ptr()))
        })
    }

    /// Starts to send pieces of `from`, and to receive pieces of `to`. Between two ranks they pair up in order.
    pub fn all_to_all(&self, from: &Tensor, sends: &[Piece], to: &Tensor, receives: &[Piece]) -> Result<Pending> {
        let (source, target) = (vector(from)?, vector(to)?);
        let fits = |pieces: &[Piece], view: &View| {
            let inside = |piece: &Piece| (1..=view.elements().saturating_sub(piece.start)).contains(&piece.length);
            pieces.iter().all(|piece| piece.rank < self.count() as u64 && inside(piece))
        };
        if !(fits(sends, &source) && fits(receives, &target) && go_together(&source, &target)) {
            return Err(Error::invalid(format!("the pieces of an all-to-all do not fit {from:?} and {to:?}")));
        }
        let leaving = sends.iter().filter(|piece| piece.rank != self.rank() as u64).map(|piece| piece.length);
        let bytes = leaving.sum::<u64>() * source.dtype.bytes();
        let [sent, received] = [sends, receives].map(|pieces| pieces.len() as u64);
        // SAFETY: the views are live tensors of the group's device, and the pieces lie inside them.
        self.beside("all_to_all", bytes, [Some(from), Some(to)], |world, group| unsafe {
            collective!(
                world,
                all_to_all(group, world.side, &source, sends.as_ptr(), sent, &target, receives.as_ptr(), received)
            )
        })
    }

    /// Reduces values that the host holds, and waits. Imaginary ranks leave them as they are.
    pub fn reduce<T: Element>(&self, values: &mut [T], how: Reduction) -> Result<()> {
        let (Peers::Joined(world, _), false) = (&self.peers, values.is_empty()) else { return Ok(()) };
        let (stream, tensor) = (world.device.stream(), world.device.tensor(T::DTYPE, &[values.len()])?);
        stream.upload(&tensor, values)?;
        self.all_reduce(&tensor, how)?;
        stream.download(&tensor).map(|reduced| values.copy_from_slice(&reduced))
    }

    /// Whether any rank says yes. It returns once all have asked, so it is also a barrier.
    pub fn any(&self, yes: bool) -> Result<bool> {
        let mut votes = [i32::from(yes)];
        self.reduce(&mut votes, Reduction::MAX).map(|()| votes != [0])
    }

    /// A number from each rank, in their order. Imaginary ranks give only this one's.
    #[doc(hidden)]
    pub fn each(&self, number: u64) -> Result<Vec<u64>> {
        let Peers::Joined(..) = &self.peers else { return Ok(vec![number]) };
        let mut halves = vec![[0; 2]; self.count()];
        halves[self.rank()] = [number as i32, (number >> 32) as i32];
        self.reduce(halves.as_flattened_mut(), Reduction::SUM)?;
        Ok(halves.into_iter().map(|[low, high]| u64::from(low as u32) | (high as u64) << 32).collect())
    }

    /// The same for a short text.
    #[doc(hidden)]
    pub fn exchange(&self, text: &str) -> Result<Vec<String>> {
        let Peers::Joined(world, _) = &self.peers else { return Ok(vec![text.to_owned()]) };
        // Each ends with a line feed, so that none is empty.
        let text = format!("{text}\n");
        let counts = self.each(text.len() as u64)?;
        let (stream, bytes) = (world.device.stream(), |length| world.device.tensor(DType::U8, &[length]));
        let (own, all) = (bytes(text.len())?, bytes(counts.iter().sum::<u64>() as usize)?);
        stream.upload(&own, text.as_bytes())?;
        self.all_gather(Some(&own), &all, &counts)?.wait()?;
        let mut all = stream.download::<u8>(&all)?.into_iter();
        let next = |&count: &u64| {
            let bytes: Vec<_> = all.by_ref().take(count as usize).collect();
            String::from_utf8_lossy(bytes.strip_suffix(b"\n").unwrap_or_default()).into_owned()
        };
        Ok(counts.iter().map(next).collect())
    }

    fn of_shares(
        &self,
        name: &'static str,
        share: Option<&Tensor>,
        whole: &Tensor,
        counts: &[u64],
        queue: impl FnOnce(&World, abi::Group, &View, &View) -> Result<()>,
    ) -> Result<Pending> {
        let all = vector(whole)?;
        let own = share.map_or(Ok(View::packed(Buffer(0), 0, all.dtype, &[0])), vector)?;
        let total = counts.iter().fold(0, |sum: u64, &count| sum.saturating_add(count));
        let fits = counts.len() == self.count() && counts[self.rank()] == own.elements() && total == all.elements();
        if !(fits && go_together(&own, &all)) {
            return Err(Error::invalid(format!("{name}: {own} is not this rank's share of {all}, by {counts:?}")));
        }
        self.beside(name, self.of_others(&all), [Some(whole), share], |world, group| queue(world, group, &own, &all))
    }

    /// Queues a collective that sends so many `bytes` on the side stream, behind all that the main one has.
    fn beside(
        &self,
        name: &'static str,
        bytes: u64,
        tensors: [Option<&Tensor>; 2],
        queue: impl FnOnce(&World, abi::Group) -> Result<()>,
    ) -> Result<Pending> {
        let mut pending =
            Pending { peers: self.peers.clone(), end: None, _held: tensors.map(|tensor| tensor.cloned()) };
        if let Some((world, group)) = self.start(name, bytes, tensors)? {
            // SAFETY: both streams are live, and holding the first guards the second too.
            let end = world.driver().on_stream(|main| unsafe {
                world.follow(world.side, world.mark(main)?)?;
                queue(world, group)?;
                world.mark(world.side)
            })?;
            pending.end = Some(end);
        }
        Ok(pending)
    }

    fn of_others(&self, view: &View) -> u64 {
        view.span() - view.span() / self.count() as u64
    }

    /// The group that is to run a collective on these tensors, unless they belong to a dry run, which records it.
    fn start(
        &self,
        name: &'static str,
        bytes: u64,
        tensors: [Option<&Tensor>; 2],
    ) -> Result<Option<(&World, abi::Group)>> {
        let traffic = Traffic { name, bytes, ranks: self.count(), stride: self.stride };
        match &self.peers {
            Peers::Joined(world, group) => {
                tensors.into_iter().flatten().try_for_each(|tensor| world.device.check_owns(tensor))?;
                Ok(Some((world, *group)))
            }
            Peers::Recorded(device) if device.stream().records(Call::Collective(traffic)) => Ok(None),
            _ => Err(Error::invalid(format!("{name} needs ranks that have joined"))),
        }
    }
}

/// The tensor as a packed vector.
fn vector(tensor: &Tensor) -> Result<View> {
    let view = tensor.view();
    tensor.check_holds(view.span())?;
    Ok(View::packed(view.buffer, view.offset, view.dtype, &[view.elements()]))
}

/// Whether they have one type, and lie apart.
fn go_together(a: &View, b: &View) -> bool {
    let apart = a.buffer != b.buffer || a.offset.max(b.offset) >= (a.offset + a.span()).min(b.offset + b.span());
    a.dtype == b.dtype && apart
}
