//! The list. A case is a script that builds its tensors, runs ops, and says what to compare.

mod attention;
mod elementwise;
mod faults;
mod gemm;
mod optimizer;
mod producers;
mod tokens;

use std::fmt;

use fp8_core::{DType, Quantization, Recipe};

use crate::rig::{Checked, Rig};

const FLOATS: [DType; 2] = [DType::BF16, DType::F32];

type Script = dyn Fn(&mut Rig) -> Checked + Send + Sync;

/// One seeded check.
pub struct Case {
    name: String,
    heavy: bool,
    script: Box<Script>,
}

impl Case {
    /// Its name: the op, then what sets the case apart, as in `gemm/tilewise/forward/bf16/3x40x136`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it takes gigabytes or a thousand launches. All the others together take a few seconds on a CPU.
    pub fn is_heavy(&self) -> bool {
        self.heavy
    }

    pub(crate) fn play(&self, rig: &mut Rig) -> Checked {
        (self.script)(rig)
    }
}

impl fmt::Debug for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// Every case, the heavy ones last.
pub fn cases() -> Vec<Case> {
    let mut list = List(Vec::new());
    for add in [elementwise::add, producers::add, gemm::add, optimizer::add, tokens::add, attention::add, faults::add] {
        add(&mut list);
    }
    list.0.sort_by_key(Case::is_heavy);
    list.0
}

struct List(Vec<Case>);

impl List {
    fn add(&mut self, name: impl Into<String>, script: impl Fn(&mut Rig) -> Checked + Send + Sync + 'static) {
        self.0.push(Case { name: name.into(), heavy: false, script: Box::new(script) });
    }

    fn add_heavy(&mut self, name: impl Into<String>, script: impl Fn(&mut Rig) -> Checked + Send + Sync + 'static) {
        self.0.push(Case { name: name.into(), heavy: true, script: Box::new(script) });
    }
}

/// As in `3x40`.
pub(crate) fn by(shape: &[usize]) -> String {
    shape.iter().map(usize::to_string).collect::<Vec<_>>().join("x")
}

pub(crate) fn fp8_recipes() -> impl Iterator<Item = Recipe> {
    Recipe::ALL.iter().copied().filter(|recipe| recipe.is_fp8())
}

/// The images that a producer is asked for.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Images {
    pub rows: Option<Quantization>,
    pub transposed: Option<Quantization>,
    /// With `fixed_amax`.
    pub delayed: bool,
}

/// The three matrices of a linear layer.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Matrix {
    Input,
    Weight,
    Gradient,
}

impl Matrix {
    pub fn name(self) -> &'static str {
        match self {
            Self::Input => "input",
            Self::Weight => "weight",
            Self::Gradient => "gradient",
        }
    }

    /// The images of this matrix that a training step needs.
    pub fn images(self, recipe: Recipe) -> Images {
        let all = recipe.products();
        let (rows, transposed) = match self {
            Self::Input => (all.forward.map(|product| product.a), all.weight_gradient.map(|product| product.b)),
            Self::Weight => (all.forward.map(|product| product.b), all.input_gradient.map(|product| product.b)),
            Self::Gradient => {
                (all.input_gradient.map(|product| product.a), all.weight_gradient.map(|product| product.a))
            }
        };
        Images { rows, transposed, delayed: recipe.is_delayed() }
    }
}
