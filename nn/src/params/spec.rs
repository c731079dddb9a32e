//! What a layer declares about a parameter. Nothing else is guessed from its shape or its name.

use fp8_core::DType;

use crate::mesh::Sharding;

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
}

/// The values of a model that is trained from scratch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Init {
    /// With the model's standard deviation.
    Normal,
    Constant(f32),
}

/// The parameters that the optimizer treats alike. They lie in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OptimizerGroup {
    Decayed,
    Undecayed,
}

pub struct ParamSpec {
    pub role: Role,
    pub shape: Vec<usize>,
    /// The name and the rows of each tensor of a checkpoint that is packed in it, so that one op serves them all.
    pub parts: Vec<(String, usize)>,
    pub init: Init,
    pub sharding: Sharding,
    /// Absent if it is frozen: it then has neither a gradient nor optimizer state.
    pub group: Option<OptimizerGroup>,
    /// A frozen parameter's own type. Without one it has that of the trainable ones.
    pub dtype: Option<DType>,
}

impl ParamSpec {
    /// A matrix whose rows are those of its `parts` in turn.
    pub(crate) fn matrix(role: Role, parts: Vec<(String, usize)>, columns: usize) -> Self {
        let (shape, group) = (vec![rows(&parts), columns], Some(OptimizerGroup::Decayed));
        Self { role, shape, parts, init: Init::Normal, sharding: Sharding::Rows, group, dtype: None }
    }

    /// The matrices of so many experts, one after another. `parts` are those of them all.
    pub(crate) fn experts(count: usize, parts: Vec<(String, usize)>, columns: usize) -> Self {
        let shape = vec![count, rows(&parts) / count, columns];
        Self { shape, sharding: Sharding::Experts, ..Self::matrix(Role::Experts, parts, columns) }
    }

    /// A vector that is its `parts` in turn, and starts with one `value` everywhere.
    pub(crate) fn vector(role: Role, parts: Vec<(String, usize)>, value: f32) -> Self {
        let (shape, group) = (vec![rows(&parts)], Some(OptimizerGroup::Undecayed));
        Self { role, shape, parts, init: Init::Constant(value), sharding: Sharding::Replicated, group, dtype: None }
    }

    pub(crate) fn frozen_in(self, dtype: DType) -> Self {
        Self { group: None, dtype: Some(dtype), ..self }
    }

    pub fn is_trainable(&self) -> bool {
        self.group.is_some()
    }

    /// Whether a recipe quantizes it.
    pub fn is_linear(&self) -> bool {
        matches!(self.role, Role::Linear | Role::Experts)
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
