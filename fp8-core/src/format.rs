//! The four FP8 formats.
//!
//! The casts use selects instead of branches, so that a loop over them vectorizes.

use core::fmt;

use crate::{DType, Flavor};

/// An 8-bit floating-point format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    /// OCP, 3 mantissa bits, up to 448. `7F` and `FF` are NaN; there is no infinity.
    E4M3FN,
    /// OCP, 2 mantissa bits, up to 57,344, with IEEE infinities and NaNs.
    E5M2,
    /// MI300, 3 mantissa bits, up to 240. `80` is NaN; there is no infinity and no negative zero.
    E4M3FNUZ,
    /// MI300, 2 mantissa bits, up to 57,344. `80` is NaN; there is no infinity and no negative zero.
    E5M2FNUZ,
}

/// What a recipe asks for. The device's [`Flavor`] makes it a [`Format`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// The format with the precision.
    E4M3,
    /// The format with the range.
    E5M2,
}

impl Role {
    /// The format that plays this role on a device of `flavor`.
    pub const fn format(self, flavor: Flavor) -> Format {
        match (self, flavor.0 == Flavor::FNUZ.0) {
            (Self::E4M3, false) => Format::E4M3FN,
            (Self::E5M2, false) => Format::E5M2,
            (Self::E4M3, true) => Format::E4M3FNUZ,
            (Self::E5M2, true) => Format::E5M2FNUZ,
        }
    }
}

impl Format {
    /// Every format.
    pub const ALL: [Self; 4] = [Self::E4M3FN, Self::E5M2, Self::E4M3FNUZ, Self::E5M2FNUZ];

    /// The name in lower case, as in `e4m3fn`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::E4M3FN => "e4m3fn",
            Self::E5M2 => "e5m2",
            Self::E4M3FNUZ => "e4m3fnuz",
            Self::E5M2FNUZ => "e5m2fnuz",
        }
    }

    /// The element type of a view in this format.
    pub const fn dtype(self) -> DType {
        match self {
            Self::E4M3FN => DType::E4M3FN,
            Self::E5M2 => DType::E5M2,
            Self::E4M3FNUZ => DType::E4M3FNUZ,
            Self::E5M2FNUZ => DType::E5M2FNUZ,
        }
    }

    /// The format of an element type, if it is an FP8 one.
    pub const fn from_dtype(dtype: DType) -> Option<Self> {
        match dtype {
            DType::E4M3FN => Some(Self::E4M3FN),
            DType::E5M2 => Some(Self::E5M2),
            DType::E4M3FNUZ => Some(Self::E4M3FNUZ),
            DType::E5M2FNUZ => Some(Self::E5M2FNUZ),
            _ => None,
        }
    }

    /// The family of devices that computes in this format.
    pub const fn flavor(self) -> Flavor {
        if self.is_fnuz() { Flavor::FNUZ } else { Flavor::OCP }
    }

    /// The number of stored mantissa bits.
    #[inline(always)]
    pub const fn mantissa_bits(self) -> u32 {
        match self {
            Self::E4M3FN | Self::E4M3FNUZ => 3,
            Self::E5M2 | Self::E5M2FNUZ => 2,
        }
    }

    /// The largest finite value.
    #[inline(always)]
    pub const fn largest(self) -> f32 {
        match self {
            Self::E4M3FN => 448.0,
            Self::E4M3FNUZ => 240.0,
            Self::E5M2 | Self::E5M2FNUZ => 57344.0,
        }
    }

    /// The smallest positive value, which is subnormal.
    #[inline(always)]
    pub const fn smallest(self) -> f32 {
        f32::from_bits((self.rebias() + 1 - self.mantissa_bits()) << 23)
    }

    /// The code nearest to `value`, ties to even. Values past the largest, infinities included, saturate.
    #[inline(always)]
    pub const fn encode(self, value: f32) -> u8 {
        let dropped = 23 - self.mantissa_bits();
        let magnitude = value.to_bits() & !SIGN;
        let largest = self.largest().to_bits();
        let clamped = if magnitude > largest { largest } else { magnitude };

        let rounded = (clamped + (1 << (dropped - 1)) - 1 + ((clamped >> dropped) & 1)) >> dropped;
        let normal = rounded.wrapping_sub(self.rebias() << self.mantissa_bits());
        // The last place of `anchor` is one subnormal step, so the addition does the rounding.
        let anchor = self.smallest() * (1 << 23) as f32;
        let subnormal = (f32::from_bits(clamped) + anchor).to_bits().wrapping_sub(anchor.to_bits());
        let code = if clamped < (self.rebias() + 1) << 23 { subnormal } else { normal };

        let sign = if self.is_fnuz() & (code == 0) { 0 } else { (value.to_bits() & SIGN) >> 24 };
        let nan = if self.is_fnuz() { 0x80 } else { 0x7F };
        (if magnitude > f32::INFINITY.to_bits() { nan } else { code | sign }) as u8
    }

    /// The value of `code`, exactly.
    #[inline(always)]
    pub const fn decode(self, code: u8) -> f32 {
        let code = code as u32;
        let magnitude = code & 0x7F;
        let normal = (magnitude << (23 - self.mantissa_bits())) + (self.rebias() << 23);
        let subnormal = (magnitude as i32 as f32 * self.smallest()).to_bits();
        let finite = if magnitude < 1 << self.mantissa_bits() { subnormal } else { normal };
        let (infinite, nan) = match self {
            Self::E4M3FN => (false, magnitude == 0x7F),
            Self::E5M2 => (magnitude == 0x7C, magnitude > 0x7C),
            Self::E4M3FNUZ | Self::E5M2FNUZ => (false, code == 0x80),
        };
        let unsigned = if infinite { f32::INFINITY.to_bits() } else { finite };
        f32::from_bits(if nan { f32::NAN.to_bits() } else { unsigned | ((code << 24) & SIGN) })
    }

    #[inline(always)]
    const fn is_fnuz(self) -> bool {
        matches!(self, Self::E4M3FNUZ | Self::E5M2FNUZ)
    }

    /// What turns this format's exponent field into an f32's.
    #[inline(always)]
    const fn rebias(self) -> u32 {
        127 - match self {
            Self::E4M3FN => 7,
            Self::E5M2 => 15,
            Self::E4M3FNUZ => 8,
            Self::E5M2FNUZ => 16,
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

const SIGN: u32 = 1 << 31;

/// An MX scale: the byte `b` stands for `2^(b - 127)`, and `FF` for NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct E8M0(pub u8);

impl E8M0 {
    /// The scale of a block that holds a NaN or an infinity.
    pub const NAN: Self = Self(0xFF);

    /// The largest power of two that is at most `|value|`, and no less than `2^-127`. NaN if `value` is not finite.
    #[inline(always)]
    pub const fn encode(value: f32) -> Self {
        Self((value.to_bits() >> 23) as u8)
    }

    /// The value, exactly. The lowest is a subnormal f32, so a shift alone would make it zero.
    #[inline(always)]
    pub const fn decode(self) -> f32 {
        match self.0 {
            0 => f32::from_bits(1 << 22),
            0xFF => f32::NAN,
            exponent => f32::from_bits((exponent as u32) << 23),
        }
    }
}
