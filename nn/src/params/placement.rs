//! Which part of each parameter a rank holds, and where that lies in its flat buffers.
//!
//! A rank that is alone holds everything, just where the [`Layout`] has it.

use std::cmp::Reverse;
use std::ops::Range;

use fp8_host::{Result, Tensor};

use super::layout::ALIGNMENT;
use super::slice::{Holding, Slice};
use super::spec::SCALE_BLOCK;
use super::{Layout, OptimizerGroup, ParamSpec, Parameter, Role, Site};
use crate::mesh::{Mesh, Sharding, deal};

/// Shares of a matrix end at multiples of this many rows, so that no block of scales spans two.
const BAND: usize = SCALE_BLOCK;

pub struct Placement {
    pub mesh: Mesh,
    slots: Vec<Slot>,
    /// The elements of each sharding that has any, in the order of a flat buffer.
    pub sections: Vec<(Sharding, Range<usize>)>,
    /// All of the flat buffer of the trainable parameters.
    pub segments: Vec<Segment>,
    /// The table of an embedding that is also the head, if it trains and two pipeline stages each have a copy.
    pub tied: Option<Parameter>,
    /// The length of the flat buffer of the weights, in which the frozen ones follow those that train.
    pub(super) weight_elements: usize,
}

#[derive(Clone)]
struct Slot {
    sharding: Sharding,
    /// The rank along `pipeline` that has it. Of a tied table, the first.
    pipeline_rank: usize,
    /// Whether this rank's pipeline stages use it. Every rank has all the routers' biases.
    is_here: bool,
    /// Whether the flat buffers of gradients and moments have it, on the ranks that hold it.
    is_included: bool,
    /// One for each tensor-parallel rank, or one for all.
    slices: Vec<Slice>,
    /// Its first element in the layout.
    logical: usize,
    /// That of this rank's share in a flat buffer.
    start: usize,
}

/// Elements of a flat buffer that are numbered one after another.
pub struct Segment {
    pub elements: Range<usize>,
    /// Their start in a buffer of all trainable parameters. That differs only in a [subset](Placement::subset).
    pub start_among_all: usize,
    /// The first one's number, which no other weight has. Without tensor parallelism it is its place in the layout.
    pub logical: usize,
    pub group: OptimizerGroup,
}

impl Placement {
    pub fn new(layout: &Layout, mesh: Mesh) -> Self {
        let mut slots: Vec<_> = layout.parameters().map(|parameter| Slot::new(layout, parameter, &mesh)).collect();
        for pipeline_rank in 0..mesh.pipeline.count() {
            deal_stage(slots.iter_mut().filter(|slot| slot.pipeline_rank == pipeline_rank), &mesh);
        }
        let tied = layout.parameters().find(|&parameter| layout.site_of(parameter) == Site::Tied);
        let tied = tied.filter(|&table| mesh.pipeline.count() > 1 && layout[table].is_trainable());
        let mut placement = Self { mesh, slots, sections: Vec::new(), segments: Vec::new(), tied, weight_elements: 0 };
        for (parameter, group) in placement.order(layout) {
            placement.append(parameter, group, placement.end());
        }

        placement.weight_elements = placement.elements();
        for frozen in layout.parameters().filter(|&each| !layout[each].is_trainable() && !layout[each].has_own_buffer())
        {
            placement.slots[frozen.index()].start = placement.weight_elements;
            placement.weight_elements += placement.numbers(frozen).len().next_multiple_of(ALIGNMENT);
        }
        placement
    }

    /// The places of some of the trainable parameters, in a flat buffer that has only them.
    pub fn subset(&self, layout: &Layout, includes: impl Fn(&ParamSpec) -> bool) -> Self {
        let slots = self.slots.iter().map(|slot| Slot { is_included: false, ..slot.clone() }).collect();
        let (mesh, sections, segments) = (self.mesh.clone(), Vec::new(), Vec::new());
        let mut subset = Self { mesh, slots, sections, segments, tied: None, weight_elements: 0 };
        for (parameter, group) in self.order(layout).into_iter().filter(|&(each, _)| includes(&layout[each])) {
            subset.append(parameter, group, self.held(parameter).start);
        }
        subset
    }

    /// The trainable parameters, as they follow each other in a flat buffer.
    fn order(&self, layout: &Layout) -> Vec<(Parameter, OptimizerGroup)> {
        let mut order: Vec<_> =
            layout.parameters().filter_map(|parameter| Some((parameter, layout[parameter].group?))).collect();
        order.sort_by_key(|&(parameter, _)| (self.sharding(parameter), layout.start(parameter)));
        order
    }

    fn append(&mut self, parameter: Parameter, group: OptimizerGroup, start_among_all: usize) {
        let (sharding, held, start) = (self.sharding(parameter), self.numbers(parameter), self.end());
        let end = start + held.len().next_multiple_of(ALIGNMENT);
        let slot = &mut self.slots[parameter.index()];
        (slot.start, slot.is_included) = (start, true);
        if held.is_empty() {
            return;
        }
        match self.sections.last_mut() {
            Some((last, section)) if *last == sharding => section.end = end,
            _ => self.sections.push((sharding, start..end)),
        }
        let goes_on = |last: &Segment| {
            let next = [last.logical, last.start_among_all].map(|first| first + last.elements.len());
            last.group == group && next == [held.start, start_among_all]
        };
        match self.segments.last_mut() {
            Some(last) if goes_on(last) => last.elements.end = end,
            _ => self.segments.push(Segment { elements: start..end, start_among_all, logical: held.start, group }),
        }
    }

    /// Whether a parameter trains, and is in this subset if it is one.
    pub fn includes(&self, parameter: Parameter) -> bool {
        self.slots[parameter.index()].is_included
    }

    /// Whether a parameter belongs to this rank's pipeline stages.
    pub(crate) fn is_here(&self, parameter: Parameter) -> bool {
        self.slots[parameter.index()].is_here
    }

    fn end(&self) -> usize {
        self.segments.last().map_or(0, |segment| segment.elements.end)
    }

    /// The length of a flat buffer of the trainable parameters. It has a gap alone if this rank holds none.
    pub fn elements(&self) -> usize {
        self.end().max(ALIGNMENT)
    }

    /// The elements of the vectors that train, which come last.
    pub fn vectors(&self) -> Range<usize> {
        let first = self.segments.iter().find(|segment| segment.group == OptimizerGroup::Undecayed);
        first.map_or(self.end(), |segment| segment.elements.start)..self.end()
    }

    pub fn sharding(&self, parameter: Parameter) -> Sharding {
        self.slots[parameter.index()].sharding
    }

    /// The shape of this rank's slice, once that is gathered.
    pub fn shape(&self, parameter: Parameter) -> &[usize] {
        &self.own_slice(parameter).0.shape
    }

    /// The rows, or the experts, of each holder of that slice.
    pub fn shares(&self, parameter: Parameter) -> &[usize] {
        &self.own_slice(parameter).0.shares
    }

    /// The shape of this rank's share.
    pub fn share_shape(&self, parameter: Parameter) -> Vec<usize> {
        let (slice, holder) = self.own_slice(parameter);
        [&[slice.shares[holder]], &slice.shape[1..]].concat()
    }

    /// The elements of a flat buffer that are this rank's share.
    pub fn held(&self, parameter: Parameter) -> Range<usize> {
        let start = self.slots[parameter.index()].start;
        start..start + self.numbers(parameter).len()
    }

    /// What this rank has of these `elements` of the layout. It starts at a place in a flat buffer.
    pub fn locate(&self, parameter: Parameter, elements: &Range<usize>) -> Option<Holding> {
        let (slot, (slice, holder)) = (&self.slots[parameter.index()], self.own_slice(parameter));
        let holding = slice.holding(holder, slot.logical, elements).filter(|_| slot.is_here)?;
        Some(Holding { start: slot.start + holding.start, ..holding })
    }

    /// The ranks of the whole job that hold one copy of a parameter between them. `near` is a rank that chooses the copy.
    pub fn holders(&self, parameter: Parameter, near: usize) -> Range<usize> {
        let (slot, stage) = (&self.slots[parameter.index()], self.mesh.stage.count());
        let count = self.mesh.holders(slot.sharding).count();
        let first = slot.pipeline_rank * stage + near % stage / count * count;
        first..first + count
    }

    /// What the `holder` with this place among those has of these `elements` of the layout.
    pub fn holding(&self, parameter: Parameter, holder: usize, elements: &Range<usize>) -> Option<Holding> {
        let slot = &self.slots[parameter.index()];
        slot.slices[holder % slot.slices.len()].holding(holder / slot.slices.len(), slot.logical, elements)
    }

    /// The place along `expert` of the rank that holds the expert with these `elements` of the layout.
    pub(crate) fn holder_of_expert(&self, parameter: Parameter, elements: &Range<usize>) -> usize {
        let (slot, mut end) = (&self.slots[parameter.index()], 0);
        let expert = (elements.start - slot.logical) / slot.slices[0].width();
        let is_before = |&&share: &&usize| {
            end += share;
            end <= expert
        };
        slot.slices[0].shares.iter().take_while(is_before).count()
    }

    /// This rank's share of `parameter` within a flat buffer, unless it has none.
    pub fn view(&self, flat: &Tensor, parameter: Parameter) -> Result<Option<Tensor>> {
        let held = self.held(parameter);
        let view = || flat.slice(0, held.clone())?.reshape(&self.share_shape(parameter));
        (!held.is_empty()).then(view).transpose()
    }

    /// The slice that this rank uses, and its place among that one's holders.
    fn own_slice(&self, parameter: Parameter) -> (&Slice, usize) {
        let slot = &self.slots[parameter.index()];
        let holder = self.mesh.holders(slot.sharding).rank();
        (&slot.slices[holder % slot.slices.len()], holder / slot.slices.len())
    }

    /// Those of this rank's elements, if the slices are counted one after another.
    fn numbers(&self, parameter: Parameter) -> Range<usize> {
        let (slot, (slice, holder)) = (&self.slots[parameter.index()], self.own_slice(parameter));
        let earlier = &slot.slices[..self.mesh.holders(slot.sharding).rank() % slot.slices.len()];
        let first = slot.logical + earlier.iter().map(|slice| slice.shape[0] * slice.width()).sum::<usize>();
        let share = if slot.is_here { slice.share_of(holder) } else { 0..0 };
        first + share.start..first + share.end
    }
}

impl Slot {
    /// The rows of a matrix are yet to be dealt.
    fn new(layout: &Layout, parameter: Parameter, mesh: &Mesh) -> Self {
        let (spec, tensor_ranks) = (&layout[parameter], mesh.tensor.count());
        let (sharding, slices) = match (spec.sharding, mesh.holders(spec.sharding).count()) {
            (_, 1) => (Sharding::Replicated, 1),
            _ if spec.slicing.is_some() && tensor_ranks > 1 => (Sharding::Slices, tensor_ranks),
            (sharding, _) => (sharding, 1),
        };
        let mut slices: Vec<_> = (0..slices).map(|rank| Slice::new(spec, rank, slices)).collect();
        if sharding == Sharding::Experts {
            slices[0].shares = deal(spec.shape[0], mesh.expert.count()).map(|experts| experts.len()).collect();
        }
        let (site, last) = (layout.site_of(parameter), mesh.pipeline.count() - 1);
        let pipeline_rank = match site {
            Site::Embedding | Site::Tied => 0,
            Site::Block(block) => mesh.pipeline_rank_of(block),
            Site::Head => last,
        };
        let own = mesh.pipeline.rank();
        let is_here = own == pipeline_rank || site == Site::Tied && own == last || spec.role == Role::BalancingBias;
        Self {
            sharding,
            pipeline_rank,
            is_here,
            is_included: false,
            slices,
            logical: layout.start(parameter),
            start: 0,
        }
    }
}

/// Deals the matrices of one rank along `pipeline`.
fn deal_stage<'s>(slots: impl Iterator<Item = &'s mut Slot>, mesh: &Mesh) {
    let mut held = vec![0; mesh.dp_shard.count()];
    let (mut whole, mut sliced) = (Vec::new(), Vec::from_iter((0..mesh.tensor.count()).map(|_| Vec::new())));
    for Slot { sharding, slices, .. } in slots {
        match sharding {
            Sharding::Rows => whole.extend(slices),
            Sharding::Slices => sliced.iter_mut().zip(slices).for_each(|(of_a_rank, slice)| of_a_rank.push(slice)),
            Sharding::Experts if held.len().is_multiple_of(slices[0].shares.len()) => {
                let shares = slices[0].shares.iter().cycle();
                held.iter_mut().zip(shares).for_each(|(held, share)| *held += share * slices[0].width());
            }
            _ => {}
        }
    }
    deal_bands(whole, held);
    sliced.into_iter().for_each(|slices| deal_bands(slices, vec![0; mesh.slice_shard.count()]));
}

/// Every rank gets equally many bands of a matrix, and those that are left over go to the ranks that have `held` least so
/// far. The largest bands are dealt first, so that small ones level what is left.
fn deal_bands(mut slices: Vec<&mut Slice>, mut held: Vec<usize>) {
    let ranks = held.len();
    slices.sort_by_key(|slice| Reverse(slice.shape[0].min(BAND) * slice.width()));
    let mut lightest: Vec<_> = (0..ranks).collect();
    for slice in slices {
        let (mut rows, width) = (slice.shape[0], slice.width());
        slice.shares = vec![rows.div_ceil(BAND) / ranks * BAND; ranks];
        lightest.sort_by_key(|&rank| held[rank]);
        lightest[..rows.div_ceil(BAND) % ranks].iter().for_each(|&rank| slice.shares[rank] += BAND);
        for (share, held) in slice.shares.iter_mut().zip(&mut held) {
            *share = rows.min(*share);
            (rows, *held) = (rows - *share, *held + *share * width);
        }
    }
}
