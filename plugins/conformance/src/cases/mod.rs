//! The list. A case is a script that builds its tensors, runs ops, and says what to compare.

mod attention;
mod elementwise;
mod faults;
mod gemm;
mod gemm_swiglu;
mod grouped_gemm;
mod grouped_producers;
mod inspect;
mod muon;
mod optimizer;
mod producers;
mod rope;
mod routing;
mod thin_gemm;
mod tokens;

use std::fmt;

use fp8_core::abi::Activation;
use fp8_core::{DType, Products, Quantization, Recipe};
use fp8_host::Device;
pub(crate) use producers::KEPT;

use crate::groups::{Groups, within_groups};
use crate::rig::{Checked, Rig};

const FLOATS: [DType; 2] = [DType::BF16, DType::F32];
/// Those beside SiLU.
const ACTIVATIONS: [(&str, Activation); 2] = [("gelu", Activation::GELU), ("clamped", Activation::CLAMPED)];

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

    /// Whether it takes many tiles, gigabytes or a thousand launches. All the others together take a few seconds on a CPU.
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
    let dense = [
        elementwise::add,
        producers::add,
        gemm::add,
        thin_gemm::add,
        optimizer::add,
        muon::add,
        tokens::add,
        rope::add,
        attention::add,
        faults::add,
    ];
    let grouped = [routing::add, grouped_producers::add, grouped_gemm::add, gemm_swiglu::add, inspect::add];
    for add in dense.into_iter().chain(grouped) {
        add(&mut list);
    }
    list.0.sort_by_key(Case::is_heavy);
    list.0
}

struct List(Vec<Case>);

impl List {
    fn add(&mut self, name: impl Into<String>, script: impl Fn(&mut Rig) -> Checked + Send + Sync + 'static) {
        self.push(name, false, script);
    }

    fn add_heavy(&mut self, name: impl Into<String>, script: impl Fn(&mut Rig) -> Checked + Send + Sync + 'static) {
        self.push(name, true, script);
    }

    fn push(
        &mut self,
        name: impl Into<String>,
        heavy: bool,
        script: impl Fn(&mut Rig) -> Checked + Send + Sync + 'static,
    ) {
        self.0.push(Case { name: name.into(), heavy, script: Box::new(script) });
    }
}

/// As in `3x40`.
pub(crate) fn by(shape: &[usize]) -> String {
    shape.iter().map(usize::to_string).collect::<Vec<_>>().join("x")
}

pub(crate) fn fp8_recipes() -> impl Iterator<Item = Recipe> {
    Recipe::ALL.iter().copied().filter(|recipe| recipe.is_fp8())
}

/// The quantized tensors that a producer is asked for.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct QuantizationSpec {
    pub rows: Option<Quantization>,
    pub transposed: Option<Quantization>,
    /// With `fixed_amax`.
    pub delayed: bool,
    pub groups: Option<Groups>,
}

impl QuantizationSpec {
    /// The same quantized copies of a matrix whose rows are in these groups, if any.
    pub fn in_groups(self, groups: Option<Groups>) -> Self {
        if groups.is_none() {
            return self;
        }
        let rows = self.rows.map(|quantization| within_groups(quantization, false));
        Self {
            rows,
            transposed: self.transposed.map(|quantization| within_groups(quantization, true)),
            delayed: false,
            groups,
        }
    }
}

/// The three matrices of a linear layer.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Matrix {
    Input,
    /// The input as a device has it that does not apply scales itself.
    FreeInput,
    Weight,
    Gradient,
}

impl Matrix {
    pub fn name(self) -> &'static str {
        match self {
            Self::Input => "input",
            Self::FreeInput => "free_input",
            Self::Weight => "weight",
            Self::Gradient => "gradient",
        }
    }

    /// The same as a trainer has it on this device.
    pub fn on(self, device: &Device) -> Self {
        if self == Self::Input && !device.info().applies_scales() { Self::FreeInput } else { self }
    }

    /// The recipe's GEMMs that read this matrix so.
    pub fn products(self, recipe: Recipe) -> Products {
        if self == Self::FreeInput { recipe.products_with_free_scales() } else { recipe.products() }
    }

    /// The quantized copies of this matrix that a training step needs.
    pub fn spec(self, recipe: Recipe) -> QuantizationSpec {
        let all = self.products(recipe);
        let (rows, transposed) = match self {
            Self::Input | Self::FreeInput => {
                (all.forward.map(|matmul| matmul.a), all.weight_gradient.map(|matmul| matmul.b))
            }
            Self::Weight => (all.forward.map(|matmul| matmul.b), all.input_gradient.map(|matmul| matmul.b)),
            Self::Gradient => (all.input_gradient.map(|matmul| matmul.a), all.weight_gradient.map(|matmul| matmul.a)),
        };
        QuantizationSpec { rows, transposed, delayed: recipe.is_delayed(), groups: None }
    }
}
