//! What each GPU architecture computes in, and how fast its cards can be.

use crate::{Flavor, ScaleLayout};

/// A GPU architecture.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Architecture {
    /// The compiler's name for it, as in `sm_90` or `gfx942`.
    pub target: &'static str,
    /// The vendor's name for it, as in `Hopper` or `MI300`.
    pub family: &'static str,
    /// The formats of its FP8 matrix units, if it has any.
    pub flavor: Option<Flavor>,
    /// Whether those units apply MX scales themselves.
    pub mx: bool,
}

const fn architecture(target: &'static str, family: &'static str, flavor: Option<Flavor>, mx: bool) -> Architecture {
    Architecture { target, family, flavor, mx }
}

impl Architecture {
    /// Every known architecture.
    pub const ALL: &[Self] = &[
        architecture("sm_80", "Ampere", None, false),
        architecture("sm_86", "Ampere", None, false),
        architecture("sm_89", "Ada", Some(Flavor::OCP), false),
        architecture("sm_90", "Hopper", Some(Flavor::OCP), false),
        architecture("sm_100", "Blackwell", Some(Flavor::OCP), true),
        architecture("sm_103", "Blackwell", Some(Flavor::OCP), true),
        architecture("sm_120", "Blackwell", Some(Flavor::OCP), true),
        architecture("sm_121", "Blackwell", Some(Flavor::OCP), true),
        architecture("gfx90a", "MI200", None, false),
        architecture("gfx940", "MI300", Some(Flavor::FNUZ), false),
        architecture("gfx941", "MI300", Some(Flavor::FNUZ), false),
        architecture("gfx942", "MI300", Some(Flavor::FNUZ), false),
        architecture("gfx950", "MI350", Some(Flavor::OCP), true),
    ];

    /// Looks a target up. Feature suffixes, as in `sm_90a` and `gfx942:sramecc+:xnack-`, are ignored.
    pub fn find(target: &str) -> Option<Self> {
        let target = target.split_once(':').map_or(target, |(base, _)| base);
        let target = if target.starts_with("sm_") { target.trim_end_matches(['a', 'f']) } else { target };
        Self::ALL.iter().copied().find(|known| known.target == target)
    }

    /// The order in which its matrix units want their scales.
    pub fn scale_layout(&self) -> ScaleLayout {
        if self.family == "Blackwell" { ScaleLayout::TILED } else { ScaleLayout::ALIGNED }
    }
}

/// A card's peak matrix rates without sparsity, in TFLOP/s. Datasheets often lead with twice these.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Peaks {
    /// With BF16 operands.
    pub bf16: f64,
    /// With FP8 operands, if the card has such matrix units.
    pub fp8: Option<f64>,
}

/// The words of a card's name, and its peaks. The first match wins.
const CARDS: &[(&[&str], f64, Option<f64>)] = &[
    (&["A100"], 312.0, None),
    (&["L40S"], 362.0, Some(733.0)),
    (&["H100", "PCIe"], 756.0, Some(1513.0)),
    (&["H100", "NVL"], 835.0, Some(1671.0)),
    (&["H100"], 989.0, Some(1979.0)),
    (&["H200", "NVL"], 835.0, Some(1671.0)),
    (&["H200"], 989.0, Some(1979.0)),
    (&["GH200"], 989.0, Some(1979.0)),
    (&["B200"], 2250.0, Some(4500.0)),
    (&["GB200"], 2500.0, Some(5000.0)),
    (&["MI300X"], 1307.0, Some(2615.0)),
    (&["MI325X"], 1307.0, Some(2615.0)),
    (&["MI350X"], 2307.0, Some(4614.0)),
    (&["MI355X"], 2517.0, Some(5033.0)),
];

impl Peaks {
    /// The peaks of the card that its driver calls `name`. Unknown cards and MIG slices have none.
    pub fn of_card(name: &str) -> Option<Self> {
        let has = |word: &str| name.split([' ', '-']).any(|part| part.eq_ignore_ascii_case(word));
        let &(_, bf16, fp8) = CARDS.iter().find(|(words, ..)| words.iter().all(|word| has(word)))?;
        (!has("MIG")).then_some(Self { bf16, fp8 })
    }
}
