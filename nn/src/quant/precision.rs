//! The recipe of each linear layer.

use std::collections::HashSet;

use fp8_core::Recipe;

use crate::params::Parameter;

pub struct Precision {
    pub recipe: Recipe,
    /// The weights of the layers that stay out of FP8.
    pub in_bf16: HashSet<Parameter>,
    /// Whether the GEMMs are those of [`Recipe::products_with_free_scales`].
    pub free_scales: bool,
}

impl Precision {
    /// The recipe of the layer with this weight.
    pub fn recipe_of(&self, weight: Parameter) -> Recipe {
        if self.recipe.is_fp8() && self.in_bf16.contains(&weight) { Recipe::Bf16 } else { self.recipe }
    }
}
