//! Which part of each parameter a rank holds, and where that lies in its flat buffers.
//!
//! A rank that is alone holds everything, just where the [`Layout`] has it.

use std::cmp::Reverse;
use std::ops::Range;

use fp8_host::Tensor;

use super::Mesh;
use crate::error::Result;
use crate::layout::{ALIGNMENT, Layout, Parameter, decays};

/// Shares of a matrix end at multiples of this many rows, so that no block of scales spans two.
const BAND: usize = 128;

/// How a parameter is divided among ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cut {
    /// A matrix, by bands of rows. It is gathered for use.
    Rows,
    /// A stack, by experts. It is used where it is.
    Experts,
    /// Every rank has all of it.
    Whole,
}

pub(crate) struct Placement {
    pub mesh: Mesh,
    slots: Vec<Slot>,
    /// The elements of each cut that has any, in the order of a flat buffer.
    pub sections: Vec<(Cut, Range<usize>)>,
    /// All of a flat buffer.
    pub runs: Vec<Segment>,
}

struct Slot {
    cut: Cut,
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
pub(crate) struct Segment {
    pub elements: Range<usize>,
    /// The first one's place in the layout.
    pub logical: usize,
    pub decays: bool,
}

impl Placement {
    pub fn new(layout: &Layout, mesh: Mesh) -> Self {
        let mut slots: Vec<_> = layout.parameters().map(|parameter| Slot::new(layout, parameter, &mesh)).collect();
        deal_bands(&mut slots, mesh.holders(Cut::Rows).count());
        let mut placement = Self { mesh, slots, sections: Vec::new(), runs: Vec::new() };
        let mut order: Vec<_> = layout.parameters().collect();
        order.sort_by_key(|&parameter| (placement.cut(parameter) as usize, layout.start(parameter)));
        for parameter in order {
            placement.append(parameter, decays(layout.shape(parameter)));
        }
        placement
    }

    fn append(&mut self, parameter: Parameter, decays: bool) {
        let (cut, held, start) = (self.cut(parameter), self.held(parameter), self.elements());
        let end = start + held.len().next_multiple_of(ALIGNMENT);
        self.slots[parameter.index()].start = start;
        if held.is_empty() {
            return;
        }
        match self.sections.last_mut() {
            Some((last, section)) if *last == cut => section.end = end,
            _ => self.sections.push((cut, start..end)),
        }
        match self.runs.last_mut() {
            Some(run) if run.decays == decays && run.logical + run.elements.len() == held.start => {
                run.elements.end = end
            }
            _ => self.runs.push(Segment { elements: start..end, logical: held.start, decays }),
        }
    }

    /// The length of a flat buffer.
    pub fn elements(&self) -> usize {
        self.runs.last().map_or(0, |run| run.elements.end)
    }

    /// The elements of the vectors, which come last.
    pub fn vectors(&self) -> Range<usize> {
        self.runs.iter().find(|run| !run.decays).map_or(0, |run| run.elements.start)..self.elements()
    }

    pub fn cut(&self, parameter: Parameter) -> Cut {
        self.slots[parameter.index()].cut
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
        self.holdings(parameter).nth(self.mesh.holders(self.cut(parameter)).rank()).unwrap_or_default()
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
        let share = slot.shares[self.mesh.holders(slot.cut).rank()];
        let view = || {
            flat.slice(0, slot.start..slot.start + share * slot.width())?.reshape(&[&[share], &slot.inner[..]].concat())
        };
        Ok((share > 0).then(view).transpose()?)
    }
}

impl Slot {
    /// The rows of a matrix are yet to be dealt.
    fn new(layout: &Layout, parameter: Parameter, mesh: &Mesh) -> Self {
        let shape = layout.shape(parameter);
        let cut = [Cut::Whole, Cut::Rows, Cut::Experts][shape.len() - 1];
        let (cut, shares) = match (cut, mesh.holders(cut).count()) {
            (_, 1) => (Cut::Whole, vec![shape[0]]),
            (Cut::Experts, ranks) => (cut, deal_experts(shape[0], ranks).collect()),
            _ => (cut, vec![shape[0]]),
        };
        Self { cut, shares, inner: shape[1..].to_vec(), logical: layout.start(parameter), start: 0 }
    }

    fn width(&self) -> usize {
        self.inner.iter().product()
    }
}

/// How many experts each rank has, in every layer.
pub(super) fn deal_experts(experts: usize, ranks: usize) -> impl Iterator<Item = usize> {
    (0..ranks).map(move |rank| (experts + ranks - 1 - rank) / ranks)
}

/// Every rank gets equally many bands of a matrix, and those that are left over go to the ranks that hold least so far.
/// The largest bands are dealt first, so that small ones level what is left.
fn deal_bands(slots: &mut [Slot], ranks: usize) {
    let mut held = vec![0; ranks];
    for experts in slots.iter().filter(|slot| slot.cut == Cut::Experts && ranks.is_multiple_of(slot.shares.len())) {
        held.iter_mut().zip(experts.shares.iter().cycle()).for_each(|(held, share)| *held += share * experts.width());
    }
    let mut slots: Vec<_> = slots.iter_mut().filter(|slot| slot.cut == Cut::Rows).collect();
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

pub(super) fn overlap(a: &Range<usize>, b: &Range<usize>) -> Option<Range<usize>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|common| !common.is_empty())
}
