//! Which part of each parameter a rank holds, and where that lies in its flat buffers.
//!
//! A rank that is alone holds everything, just where the [`Layout`] has it.

use std::cmp::Reverse;
use std::ops::Range;

use fp8_host::{Result, Tensor};

use super::layout::ALIGNMENT;
use super::{Layout, OptimizerGroup, Parameter};
use crate::mesh::{Mesh, Sharding};

/// Shares of a matrix end at multiples of this many rows, so that no block of scales spans two.
const BAND: usize = 128;

pub struct Placement {
    pub mesh: Mesh,
    slots: Vec<Slot>,
    /// The elements of each sharding that has any, in the order of a flat buffer.
    pub sections: Vec<(Sharding, Range<usize>)>,
    /// All of the flat buffer of the trainable parameters.
    pub segments: Vec<Segment>,
}

struct Slot {
    sharding: Sharding,
    /// Each holder's share of the first axis.
    shares: Vec<usize>,
    /// The parameter's other axes.
    inner: Vec<usize>,
    /// Its first element in the layout.
    logical: usize,
    /// That of this rank's share in a flat buffer.
    start: usize,
}

/// Elements that follow one another both in a flat buffer and in the layout.
pub struct Segment {
    pub elements: Range<usize>,
    /// The first one's place in the layout.
    pub logical: usize,
    pub group: OptimizerGroup,
}

impl Placement {
    pub fn new(layout: &Layout, mesh: Mesh) -> Self {
        let mut slots: Vec<_> = layout.parameters().map(|parameter| Slot::new(layout, parameter, &mesh)).collect();
        deal_bands(&mut slots, mesh.dp_shard.count());
        let mut placement = Self { mesh, slots, sections: Vec::new(), segments: Vec::new() };
        let mut order: Vec<_> =
            layout.parameters().filter_map(|parameter| Some((parameter, layout[parameter].group?))).collect();
        order.sort_by_key(|&(parameter, _)| (placement.sharding(parameter), layout.start(parameter)));
        order.into_iter().for_each(|(parameter, group)| placement.append(parameter, group));
        placement
    }

    fn append(&mut self, parameter: Parameter, group: OptimizerGroup) {
        let (sharding, held, start) = (self.sharding(parameter), self.held(parameter), self.elements());
        let end = start + held.len().next_multiple_of(ALIGNMENT);
        self.slots[parameter.index()].start = start;
        if held.is_empty() {
            return;
        }
        match self.sections.last_mut() {
            Some((last, section)) if *last == sharding => section.end = end,
            _ => self.sections.push((sharding, start..end)),
        }
        match self.segments.last_mut() {
            Some(segment) if segment.group == group && segment.logical + segment.elements.len() == held.start => {
                segment.elements.end = end
            }
            _ => self.segments.push(Segment { elements: start..end, logical: held.start, group }),
        }
    }

    /// The length of a flat buffer.
    pub fn elements(&self) -> usize {
        self.segments.last().map_or(0, |segment| segment.elements.end)
    }

    /// The elements of the vectors, which come last.
    pub fn vectors(&self) -> Range<usize> {
        self.segments
            .iter()
            .find(|segment| segment.group == OptimizerGroup::Undecayed)
            .map_or(0, |segment| segment.elements.start)..self.elements()
    }

    pub fn sharding(&self, parameter: Parameter) -> Sharding {
        self.slots[parameter.index()].sharding
    }

    /// The rows, or the experts, of each of its holders.
    pub fn shares(&self, parameter: Parameter) -> &[usize] {
        &self.slots[parameter.index()].shares
    }

    /// The elements of the layout that each of its holders has.
    pub fn holdings(&self, parameter: Parameter) -> impl Iterator<Item = Range<usize>> {
        let slot = &self.slots[parameter.index()];
        let (mut end, width) = (slot.logical, slot.width());
        slot.shares.iter().map(move |share| {
            end += share * width;
            end - share * width..end
        })
    }

    /// Those that this rank has.
    pub fn held(&self, parameter: Parameter) -> Range<usize> {
        self.holdings(parameter).nth(self.mesh.holders(self.sharding(parameter)).rank()).unwrap_or_default()
    }

    /// Which of these `elements` of the layout this rank has, and where the first of them is in a flat buffer.
    pub fn locate(&self, parameter: Parameter, elements: &Range<usize>) -> Option<(Range<usize>, usize)> {
        let held = self.held(parameter);
        let common = overlap(&held, elements)?;
        Some((common.clone(), self.slots[parameter.index()].start + common.start - held.start))
    }

    /// This rank's share of `parameter` within a flat buffer, unless it has none.
    pub fn view(&self, flat: &Tensor, parameter: Parameter) -> Result<Option<Tensor>> {
        let slot = &self.slots[parameter.index()];
        let share = slot.shares[self.mesh.holders(slot.sharding).rank()];
        let view = || {
            flat.slice(0, slot.start..slot.start + share * slot.width())?.reshape(&[&[share], &slot.inner[..]].concat())
        };
        (share > 0).then(view).transpose()
    }
}

impl Slot {
    /// The rows of a matrix are yet to be dealt.
    fn new(layout: &Layout, parameter: Parameter, mesh: &Mesh) -> Self {
        let (shape, sharding) = (&layout[parameter].shape, layout[parameter].sharding);
        let (sharding, shares) = match (sharding, mesh.holders(sharding).count()) {
            (_, 1) => (Sharding::Replicated, vec![shape[0]]),
            (Sharding::Experts, ranks) => (sharding, deal_experts(shape[0], ranks).collect()),
            _ => (sharding, vec![shape[0]]),
        };
        Self { sharding, shares, inner: shape[1..].to_vec(), logical: layout.start(parameter), start: 0 }
    }

    fn width(&self) -> usize {
        self.inner.iter().product()
    }
}

/// How many experts each rank has, in every layer.
pub(crate) fn deal_experts(experts: usize, ranks: usize) -> impl Iterator<Item = usize> {
    (0..ranks).map(move |rank| (experts + ranks - 1 - rank) / ranks)
}

/// Every rank gets equally many bands of a matrix, and those that are left over go to the ranks that hold least so far.
/// The largest bands are dealt first, so that small ones level what is left.
fn deal_bands(slots: &mut [Slot], ranks: usize) {
    let mut held = vec![0; ranks];
    for experts in
        slots.iter().filter(|slot| slot.sharding == Sharding::Experts && ranks.is_multiple_of(slot.shares.len()))
    {
        held.iter_mut().zip(experts.shares.iter().cycle()).for_each(|(held, share)| *held += share * experts.width());
    }
    let mut slots: Vec<_> = slots.iter_mut().filter(|slot| slot.sharding == Sharding::Rows).collect();
    slots.sort_by_key(|slot| Reverse(slot.shares[0].min(BAND) * slot.width()));
    let mut lightest: Vec<_> = (0..ranks).collect();
    for slot in slots {
        let (mut rows, width) = (slot.shares[0], slot.width());
        slot.shares = vec![rows.div_ceil(BAND) / ranks * BAND; ranks];
        lightest.sort_by_key(|&rank| held[rank]);
        lightest[..rows.div_ceil(BAND) % ranks].iter().for_each(|&rank| slot.shares[rank] += BAND);
        for (share, held) in slot.shares.iter_mut().zip(&mut held) {
            *share = rows.min(*share);
            (rows, *held) = (rows - *share, *held + *share * width);
        }
    }
}

pub(crate) fn overlap(a: &Range<usize>, b: &Range<usize>) -> Option<Range<usize>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|common| !common.is_empty())
}
