//! What a layer declares about a parameter. Nothing else is guessed from its shape or its name.

use std::ops::Range;

use fp8_core::DType;

use crate::mesh::{Sharding, dealt_to};

/// The rows and the columns of the largest block of scales.
pub(super) const SCALE_BLOCK: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The embedding's table or the head's weight, `[vocab, width]`.
    Vocabulary,
    /// A linear layer's weight, `[outputs, inputs]`.
    Linear,
    /// One for each expert, `[experts, outputs, inputs]`.
    Experts,
    /// `[experts, width]`.
    Router,
    Norm,
    Bias,
    /// What steers a router's tokens to idle experts, `[experts]`.
    BalancingBias,
    /// LoRA's `A`, `[rank, inputs]`, or its `B`, `[outputs, rank]`. Experts have a stack of each.
    Adapter,
}

/// The values of a model that is trained from scratch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Init {
    /// With the model's standard deviation.
    Normal,
    /// Within this distance of zero.
    Uniform(f32),
    Constant(f32),
}

/// The parameters that the optimizer treats alike. They lie in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OptimizerGroup {
    Decayed,
    Undecayed,
}

/// How tensor parallelism slices a matrix.
#[derive(Clone, Copy, Debug)]
pub struct Slicing {
    pub axis: Axis,
    /// The equal runs of each part that are never cut, such as groups of heads. Without them, runs of scale blocks are
    /// kept whole where they can be.
    pub units: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axis {
    /// A column-parallel layer: each rank has some rows of each part.
    Outputs,
    /// A row-parallel one: each has some columns.
    Inputs,
}

/// Where in the model a parameter is used, which decides its pipeline stage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Site {
    #[default]
    Embedding,
    Block(usize),
    Head,
    /// By the embedding, and by the head or multi-token prediction.
    Tied,
}

pub struct ParamSpec {
    pub role: Role,
    pub shape: Vec<usize>,
    /// The name and the rows of each tensor of a checkpoint that is packed in it, so that one op serves them all.
    pub parts: Vec<(String, usize)>,
    pub init: Init,
    pub sharding: Sharding,
    pub slicing: Option<Slicing>,
    /// Absent if it is frozen: it then has neither a gradient nor optimizer state.
    pub group: Option<OptimizerGroup>,
    /// A frozen parameter's own type. Without one it has that of the trainable ones.
    pub dtype: Option<DType>,
    /// Whether it is of the base model under adapters. That is never saved, so it is held only as its layer reads it.
    pub is_base: bool,
}

impl ParamSpec {
    /// A matrix whose rows are those of its `parts` in turn.
    pub(crate) fn matrix(role: Role, parts: Vec<(String, usize)>, columns: usize) -> Self {
        let (shape, group) = (vec![rows(&parts), columns], Some(OptimizerGroup::Decayed));
        Self {
            role,
            shape,
            parts,
            init: Init::Normal,
            sharding: Sharding::Rows,
            slicing: None,
            group,
            dtype: None,
            is_base: false,
        }
    }

    /// The matrices of so many experts, one after another. `parts` are those of them all.
    pub(crate) fn experts(count: usize, parts: Vec<(String, usize)>, columns: usize) -> Self {
        let shape = vec![count, rows(&parts) / count, columns];
        Self { shape, sharding: Sharding::Experts, ..Self::matrix(Role::Experts, parts, columns) }
    }

    /// A vector that is its `parts` in turn, and starts with one `value` everywhere.
    pub(crate) fn vector(role: Role, parts: Vec<(String, usize)>, value: f32) -> Self {
        let (shape, group) = (vec![rows(&parts)], Some(OptimizerGroup::Undecayed));
        Self {
            role,
            shape,
            parts,
            init: Init::Constant(value),
            sharding: Sharding::Replicated,
            slicing: None,
            group,
            dtype: None,
            is_base: false,
        }
    }

    pub(crate) fn frozen_in(self, dtype: DType) -> Self {
        Self { group: None, dtype: Some(dtype), ..self }
    }

    /// The rows or the columns that one of so many tensor-parallel `ranks` has, in runs that do not touch.
    pub(crate) fn slice_of(&self, rank: usize, ranks: usize) -> Vec<Range<usize>> {
        let Some(Slicing { axis, units }) = self.slicing.filter(|_| ranks > 1) else {
            return Vec::from_iter(Some(0..self.shape[0]));
        };
        let lengths = match axis {
            Axis::Outputs => self.parts.iter().map(|(_, rows)| *rows).collect(),
            Axis::Inputs => vec![self.shape[1]],
        };
        let mut start = 0;
        let run = |length: usize| {
            let mut sizes = (0..=SCALE_BLOCK.ilog2()).rev().map(|doublings| 1 << doublings);
            let size = sizes.find(|&size| length.is_multiple_of(size) && length / size >= ranks).unwrap_or(1);
            let size = units.map_or(size, |units| length / units);
            let (own, first) = (dealt_to(rank, length / size, ranks), start);
            start += length;
            first + own.start * size..first + own.end * size
        };
        lengths.into_iter().map(run).collect()
    }

    pub fn is_trainable(&self) -> bool {
        self.group.is_some()
    }

    /// Whether it lies outside the flat buffer of the weights.
    pub fn has_own_buffer(&self) -> bool {
        self.dtype.is_some() || self.is_base
    }

    /// Whether a recipe quantizes it.
    pub fn is_linear(&self) -> bool {
        matches!(self.role, Role::Linear | Role::Experts)
    }

    pub fn may_have_adapter(&self) -> bool {
        self.is_linear() || self.role == Role::Router
    }

    /// Whether it maps hidden values to hidden values, as a block's linear layers and their adapters do.
    pub fn is_hidden_matrix(&self) -> bool {
        self.is_linear() || self.role == Role::Adapter
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The names of its parts.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().map(|(name, _)| &name[..])
    }

    /// The modules that it packs, as in `mlp.gate_proj+up_proj`. Experts are named after the first, without its number.
    pub fn layer_name(&self) -> String {
        let modules: Vec<_> = self.names().filter_map(|name| name.strip_suffix(".weight")?.rsplit_once('.')).collect();
        let parent = modules.first().map_or("", |(parent, _)| parent);
        let leaves: Vec<_> = modules.iter().filter(|(other, _)| *other == parent).map(|(_, leaf)| *leaf).collect();
        format!("{}.{}", parent.strip_suffix(".0").unwrap_or(parent), leaves.join("+"))
    }
}

fn rows(parts: &[(String, usize)]) -> usize {
    parts.iter().map(|(_, rows)| rows).sum()
}
