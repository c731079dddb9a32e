//! Takes an update through flat buffers of which some may lie on the host.
//!
//! Those pass through the device piece by piece. While one piece is updated, the next arrives and the last leaves, so the
//! link is busy in both directions.

use fp8_host::{Pending, Stream, Tensor};
use fp8_nn::context::Replica;
use fp8_nn::params::{Placement, Segment};

use crate::error::Result;

const LABEL: &str = "offloaded state";
/// The elements of a piece: enough for a copy to last a millisecond or more.
const LONGEST: usize = 1 << 25;
/// A small state has so many pieces, so that the three on the device are a small part of it too.
const FEWEST: usize = 32;
/// Pieces start at multiples of this, as parameters do.
const ALIGNMENT: usize = 128;

/// A piece of each buffer.
struct Arriving<const N: usize> {
    on_device: [Tensor; N],
    /// Each that is pinned, and its copy.
    pairs: Vec<[Tensor; 2]>,
    pending: Pending,
}

/// A flat buffer, and the parameters that it has.
#[derive(Clone, Copy)]
pub(super) enum Flat<'a> {
    /// All that train.
    Whole(&'a Tensor),
    /// Only those that are updated.
    Subset(&'a Tensor),
}

impl Flat<'_> {
    fn part(self, piece: &Segment) -> fp8_host::Result<Tensor> {
        match self {
            Self::Whole(flat) => flat.slice(0, piece.start_among_all..piece.start_among_all + piece.elements.len()),
            Self::Subset(flat) => flat.slice(0, piece.elements.clone()),
        }
    }
}

/// Calls `update` with each piece that a `subset` of the parameters has in the `flats`, on the device. Later work finds
/// all of them back in their places.
pub(super) fn update_in_pieces<const N: usize>(
    Replica { stream, store, .. }: &Replica,
    subset: &Placement,
    flats: [Flat; N],
    update: impl Fn(&Segment, &[Tensor; N]) -> Result<()>,
) -> Result<()> {
    let segments = &subset.segments;
    if !flats.iter().any(|(Flat::Whole(flat) | Flat::Subset(flat))| stream.device().has_pinned(flat)) {
        return segments.iter().try_for_each(|segment| update(segment, &parts(flats, segment)?));
    }
    let length = (store.placement.elements() / FEWEST).clamp(1, LONGEST).next_multiple_of(ALIGNMENT);
    let pieces: Vec<_> = segments.iter().flat_map(|segment| cut(segment, length)).collect();
    let mut fetches = pieces.iter().map(|piece| fetch(stream, parts(flats, piece)?));
    let (mut next, mut leaving) = (fetches.next().transpose()?, None);
    for piece in &pieces {
        let Arriving { on_device, mut pairs, pending } = next.expect("each piece is fetched");
        next = fetches.next().transpose()?;
        pending.wait()?;
        update(piece, &on_device)?;
        pairs.iter_mut().for_each(|pair| pair.reverse());
        leaving.replace(stream.copy(LABEL, &pairs)?).map_or(Ok(()), Pending::wait)?;
    }
    Ok(leaving.map_or(Ok(()), Pending::wait)?)
}

fn cut(
    &Segment { ref elements, start_among_all, logical, group }: &Segment,
    length: usize,
) -> impl Iterator<Item = Segment> {
    elements.clone().step_by(length).map(move |start| Segment {
        elements: start..elements.end.min(start + length),
        start_among_all: start_among_all + start - elements.start,
        logical: logical + start - elements.start,
        group,
    })
}

fn parts<const N: usize>(flats: [Flat; N], piece: &Segment) -> Result<[Tensor; N]> {
    let parts = flats.iter().map(|flat| flat.part(piece)).collect::<fp8_host::Result<Vec<_>>>()?;
    Ok(parts.try_into().expect("there is one for each buffer"))
}

/// Starts to copy those of the `parts` to the device that are not there.
fn fetch<const N: usize>(stream: &Stream, mut parts: [Tensor; N]) -> Result<Arriving<N>> {
    let (device, mut pairs) = (stream.device(), Vec::new());
    for part in parts.iter_mut().filter(|part| device.has_pinned(part)) {
        let copy = device.tensor(part.dtype(), &part.shape())?;
        pairs.push([std::mem::replace(part, copy.clone()), copy]);
    }
    Ok(Arriving { pending: stream.copy(LABEL, &pairs)?, on_device: parts, pairs })
}
