//! Where each parameter lies, as if one rank held them all.
//!
//! The trainable ones share a flat buffer, group by group, so the optimizer sees a model as two vectors. Their gradients
//! and the optimizer's state have buffers of the same layout. A frozen parameter counts its elements from zero.

use std::ops::{Index, Range};

use super::logits::{AttentionHeads, LogitFactor};
use super::{OptimizerGroup, ParamSpec, Role, Site, Tuning};

/// Parameters start at multiples of this many elements: 256 bytes or more. The gaps hold zeros, and stay zero.
pub(super) const ALIGNMENT: usize = 128;

/// A parameter's number in its [`Layout`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Parameter(usize);

impl Parameter {
    pub(crate) fn index(self) -> usize {
        self.0
    }
}

#[derive(Default)]
pub struct Layout {
    specs: Vec<ParamSpec>,
    /// Of each parameter, from the start of its group.
    offsets: Vec<usize>,
    sites: Vec<Site>,
    /// That of the parameters which are added next.
    pub(crate) site: Site,
    tuning: Tuning,
    decayed: usize,
    undecayed: usize,
    /// The lowest site that has a trainable parameter.
    first_trained: Option<Site>,
    attention: Vec<AttentionHeads>,
}

/// A tensor of a checkpoint.
#[derive(Clone)]
pub struct Part<'a> {
    pub parameter: Parameter,
    pub name: &'a str,
    pub shape: Vec<usize>,
    /// Its elements in its parameter's buffer.
    pub range: Range<usize>,
}

impl Layout {
    pub(crate) fn new(tuning: Tuning) -> Self {
        Self { tuning, ..Self::default() }
    }

    pub(crate) fn add(&mut self, spec: ParamSpec) -> Parameter {
        let spec = self.tuning.applied_to(spec);
        self.first_trained = self.first_trained.or(spec.is_trainable().then_some(self.site));
        let end = match spec.group {
            Some(OptimizerGroup::Decayed) => &mut self.decayed,
            Some(OptimizerGroup::Undecayed) => &mut self.undecayed,
            None => &mut 0,
        };
        self.offsets.push(*end);
        *end += spec.elements().next_multiple_of(ALIGNMENT);
        self.specs.push(spec);
        self.sites.push(self.site);
        Parameter(self.specs.len() - 1)
    }

    /// Adds a layer of attention whose `heads` share their keys in so many `groups`. Gives its first head's number.
    pub(crate) fn add_attention(&mut self, [heads, groups]: [usize; 2], factors: Vec<LogitFactor>) -> usize {
        let first = self.heads();
        self.attention.push(AttentionHeads { heads: first..first + heads, groups, factors });
        first
    }

    /// The layers of attention, in their order.
    pub fn attention(&self) -> &[AttentionHeads] {
        &self.attention
    }

    /// The heads of queries in all of them together.
    pub fn heads(&self) -> usize {
        self.attention.last().map_or(0, |last| last.heads.end)
    }

    /// In the order in which they were added.
    pub fn parameters(&self) -> impl ExactSizeIterator<Item = Parameter> + use<> {
        (0..self.specs.len()).map(Parameter)
    }

    /// The weights of the blocks' linear layers.
    pub fn linears(&self) -> impl Iterator<Item = Parameter> {
        self.parameters().filter(|&parameter| self[parameter].is_linear())
    }

    pub fn tuning(&self) -> &Tuning {
        &self.tuning
    }

    /// Whether the backward pass comes to a block, which it does if anything trains there or below.
    pub fn has_backward(&self, block: usize) -> bool {
        match self.first_trained {
            Some(Site::Embedding | Site::Tied) => true,
            Some(Site::Block(first)) => first <= block,
            Some(Site::Head) | None => false,
        }
    }

    /// The block that has a parameter, if any.
    pub fn block_of(&self, parameter: Parameter) -> Option<usize> {
        if let Site::Block(block) = self.site_of(parameter) { Some(block) } else { None }
    }

    pub(super) fn site_of(&self, parameter: Parameter) -> Site {
        self.sites[parameter.0]
    }

    /// Its first element in its buffer.
    pub(super) fn start(&self, parameter: Parameter) -> usize {
        let is_second = self[parameter].group == Some(OptimizerGroup::Undecayed);
        self.offsets[parameter.0] + if is_second { self.decayed } else { 0 }
    }

    /// The weights come first, then the adapters and the routers' biases. That order is part of what a seed means.
    pub fn parts(&self) -> Vec<Part<'_>> {
        let mut parts = Vec::new();
        for (parameter, spec) in self.parameters().zip(&self.specs) {
            let mut start = self.start(parameter);
            for (name, rows) in &spec.parts {
                let shape: Vec<_> = [rows].into_iter().chain(spec.shape[1..].last()).copied().collect();
                let end = start + shape.iter().product::<usize>();
                parts.push(Part { parameter, name, shape, range: start..end });
                start = end;
            }
        }
        parts.sort_by_key(|part| [Role::BalancingBias, Role::Adapter].map(|role| self[part.parameter].role == role));
        parts
    }
}

impl Index<Parameter> for Layout {
    type Output = ParamSpec;

    fn index(&self, parameter: Parameter) -> &ParamSpec {
        &self.specs[parameter.0]
    }
}
