//! Which operands of a linear layer are quantized, and how.

use core::{error::Error, fmt, str::FromStr};

use crate::{DType, Role, ScaleRule, Scaling, Unit};

/// A way to compute the three GEMMs of a linear layer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Recipe {
    /// One scale per operand; gradients are E5M2.
    Tensorwise,
    /// As `Tensorwise`, with amaxes from an [`AmaxHistory`](crate::AmaxHistory).
    Delayed,
    /// One scale per row of each operand.
    Rowwise,
    /// As `Rowwise`, with the weight gradient in BF16.
    RowwiseWithGwHp,
    /// DeepSeek-V3's: 1x128 for activations and gradients, 128x128 for weights.
    Blockwise,
    /// As `Blockwise`, but all three GEMMs are 1x128 by 128x128, so one kernel serves them.
    #[default]
    Tilewise,
    /// OCP microscaling: an E8M0 scale per 32 values.
    Mxfp8,
    /// No FP8.
    Bf16,
    /// No FP8, and activations stay in f32.
    Fp32,
}

/// How one operand of a GEMM is quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quantization {
    /// E4M3 or E5M2.
    pub role: Role,
    /// In the operand's own coordinates: its columns are the axis that the GEMM sums over.
    pub scaling: Scaling,
}

/// One FP8 GEMM, `a bᵀ`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Product {
    /// The left operand.
    pub a: Quantization,
    /// The right operand.
    pub b: Quantization,
    /// Whether the matrix units may keep the whole sum in their own, narrower accumulator.
    pub fast_accumulation: bool,
}

/// The GEMMs of `Y = X Wᵀ` with `G = dY`. `None` is a GEMM of unquantized operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Products {
    /// `Y`, from `a = X [tokens, inputs]` and `b = W [outputs, inputs]`.
    pub forward: Option<Product>,
    /// `dX`, from `a = G [tokens, outputs]` and `b = Wᵀ [inputs, outputs]`.
    pub input_gradient: Option<Product>,
    /// `dW`, from `a = Gᵀ [outputs, tokens]` and `b = Xᵀ [inputs, tokens]`.
    pub weight_gradient: Option<Product>,
}

impl Products {
    /// The same as grouped GEMMs, in which no scale block spans the tokens of two experts.
    #[must_use]
    pub fn grouped(self) -> Self {
        let with_block = |how: Quantization, unit| Quantization { scaling: Scaling { unit, ..how.scaling }, ..how };
        let token_rows = |how: Quantization| with_block(how, how.scaling.unit.within_group());
        let token_columns =
            |how: Quantization| with_block(how, how.scaling.unit.transposed().within_group().transposed());
        let over_features = |gemm: Product| Product { a: token_rows(gemm.a), ..gemm };
        let over_tokens = |gemm: Product| Product { a: token_columns(gemm.a), b: token_columns(gemm.b), ..gemm };
        Self {
            forward: self.forward.map(over_features),
            input_gradient: self.input_gradient.map(over_features),
            weight_gradient: self.weight_gradient.map(over_tokens),
        }
    }
}

impl Recipe {
    /// Every recipe.
    pub const ALL: &[Self] = &[
        Self::Tensorwise,
        Self::Delayed,
        Self::Rowwise,
        Self::RowwiseWithGwHp,
        Self::Blockwise,
        Self::Tilewise,
        Self::Mxfp8,
        Self::Bf16,
        Self::Fp32,
    ];

    /// The name on the command line and in configs.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Tensorwise => "tensorwise",
            Self::Delayed => "delayed",
            Self::Rowwise => "rowwise",
            Self::RowwiseWithGwHp => "rowwise_with_gw_hp",
            Self::Blockwise => "blockwise",
            Self::Tilewise => "tilewise",
            Self::Mxfp8 => "mxfp8",
            Self::Bf16 => "bf16",
            Self::Fp32 => "fp32",
        }
    }

    /// The recipe's row of the table.
    pub const fn products(self) -> Products {
        const fn e4m3(unit: Unit, rule: ScaleRule) -> Quantization {
            Quantization { role: Role::E4M3, scaling: Scaling { unit, rule } }
        }
        const fn exact(a: Quantization, b: Quantization) -> Option<Product> {
            Some(Product { a, b, fast_accumulation: false })
        }
        const fn fast(a: Quantization, b: Quantization) -> Option<Product> {
            Some(Product { a, b, fast_accumulation: true })
        }
        let tensor = e4m3(Unit::TENSOR, ScaleRule::ANY);
        let wide = Quantization { role: Role::E5M2, ..tensor };
        let whole = e4m3(Unit::TENSOR, ScaleRule::POWER_OF_TWO);
        let row = e4m3(Unit::ROW, ScaleRule::POWER_OF_TWO);
        let strip = e4m3(Unit::BLOCK_1X128, ScaleRule::POWER_OF_TWO);
        let tile = e4m3(Unit::BLOCK_128X128, ScaleRule::POWER_OF_TWO);
        let mx = e4m3(Unit::BLOCK_1X32, ScaleRule::MX_CEIL);

        let (forward, input_gradient, weight_gradient) = match self {
            Self::Tensorwise | Self::Delayed => (fast(tensor, tensor), exact(wide, tensor), exact(wide, tensor)),
            Self::Rowwise => (fast(row, row), exact(row, row), exact(row, row)),
            Self::RowwiseWithGwHp => (fast(row, row), exact(row, whole), None),
            Self::Blockwise => (exact(strip, tile), exact(strip, tile), exact(strip, strip)),
            Self::Tilewise => (exact(strip, tile), exact(strip, tile), exact(strip, tile)),
            Self::Mxfp8 => (exact(mx, mx), exact(mx, mx), exact(mx, mx)),
            Self::Bf16 | Self::Fp32 => (None, None, None),
        };
        Products { forward, input_gradient, weight_gradient }
    }

    /// The same, but that `Tilewise` scales the input of its forward GEMM by [`ScaleRule::ANY`].
    ///
    /// That keeps each block's largest value exact. In a pretrained model it is often an outlier, whose rounding would be
    /// most of the GEMM's error. It is for devices that do not [apply scales](crate::abi::DeviceInfo::applies_scales).
    pub const fn products_with_free_scales(self) -> Products {
        let mut products = self.products();
        if let (Self::Tilewise, Some(forward)) = (self, &mut products.forward) {
            forward.a.scaling.rule = ScaleRule::ANY;
        }
        products
    }

    /// Whether any GEMM is in FP8.
    pub const fn is_fp8(self) -> bool {
        self.products().forward.is_some()
    }

    /// Whether amaxes come from a history instead of from the operand.
    pub const fn is_delayed(self) -> bool {
        matches!(self, Self::Delayed)
    }

    /// The type of activations between ops.
    pub const fn activations(self) -> DType {
        if matches!(self, Self::Fp32) { DType::F32 } else { DType::BF16 }
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Recipe {
    type Err = UnknownRecipe;

    /// Ignores case, and reads `-` as `_`.
    fn from_str(name: &str) -> Result<Self, UnknownRecipe> {
        let spelled = || name.bytes().map(|byte| if byte == b'-' { b'_' } else { byte.to_ascii_lowercase() });
        Self::ALL.iter().copied().find(|recipe| spelled().eq(recipe.name().bytes())).ok_or(UnknownRecipe)
    }
}

/// A name that is no recipe's. Its message lists the recipes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UnknownRecipe;

impl fmt::Display for UnknownRecipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "unknown recipe; choose one of {}", Recipe::ALL[0])?;
        Recipe::ALL[1..].iter().try_for_each(|recipe| write!(f, ", {recipe}"))
    }
}

impl Error for UnknownRecipe {}
