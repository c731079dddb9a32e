//! Looking up recipes, architectures and cards by the names that users and drivers give.

use fp8_core::abi::{DeviceInfo, Name};
use fp8_core::{Architecture, Flavor, Peaks, Recipe, ScaleLayout, ScaleRule, Unit};

#[test]
fn recipe_names_ignore_case_and_dashes() {
    assert!(Recipe::ALL.iter().all(|&recipe| recipe.to_string().parse() == Ok(recipe)));
    assert_eq!("Rowwise-With-GW_hp".parse(), Ok(Recipe::RowwiseWithGwHp));
    assert!("row".parse::<Recipe>().unwrap_err().to_string().contains("tensorwise, delayed, rowwise"));
}

#[test]
fn only_forward_gemms_without_blocks_accumulate_fast() {
    for gemms in Recipe::ALL.iter().map(|recipe| recipe.products()) {
        let mut gradients = [gemms.input_gradient, gemms.weight_gradient].into_iter().flatten();
        assert!(gradients.all(|matmul| !matmul.fast_accumulation));
        if let Some(forward) = gemms.forward {
            assert_eq!(forward.fast_accumulation, [Unit::TENSOR, Unit::ROW].contains(&forward.a.scaling.unit));
        }
    }
}

#[test]
fn only_the_forward_input_of_tilewise_has_free_scales() {
    for &recipe in Recipe::ALL {
        let mut expected = recipe.products();
        if recipe == Recipe::Tilewise {
            expected.forward.as_mut().unwrap().a.scaling.rule = ScaleRule::ANY;
        }
        assert_eq!(recipe.products_with_free_scales(), expected, "{recipe}");
    }
}

#[test]
fn blackwell_and_mi350_apply_scales() {
    let applies = |architecture, scale_layout| {
        let mut info = DeviceInfo::default();
        (info.architecture, info.scale_layout) = (Name::new(architecture), scale_layout);
        info.applies_scales()
    };
    assert!(applies("sm_100", ScaleLayout::TILED) && applies("a chip to come", ScaleLayout::TILED));
    assert!(applies("gfx950:sramecc+:xnack-", ScaleLayout::ALIGNED));
    assert!(!["sm_89", "sm_90", "gfx942", "x86_64"].into_iter().any(|name| applies(name, ScaleLayout::ALIGNED)));
}

#[test]
fn only_mi300_is_fnuz() {
    let flavor = |target| Architecture::find(target).map(|architecture| architecture.flavor);
    assert_eq!(flavor("gfx942:sramecc+:xnack-"), Some(Some(Flavor::FNUZ)));
    assert_eq!([flavor("gfx950"), flavor("sm_90a"), flavor("sm_100")], [Some(Some(Flavor::OCP)); 3]);
    assert_eq!([flavor("gfx90a"), flavor("sm_80"), flavor("sm_9")], [Some(None), Some(None), None]);
}

#[test]
fn a_card_is_known_by_whole_words() {
    let bf16 = |name| Peaks::of_card(name).map(|peaks| peaks.bf16);
    assert_eq!([bf16("NVIDIA H100 80GB HBM3"), bf16("NVIDIA H100 PCIe")], [Some(989.0), Some(756.0)]);
    assert_eq!([bf16("NVIDIA A100-SXM4-80GB"), bf16("NVIDIA RTX A1000")], [Some(312.0), None]);
    assert_eq!(bf16("NVIDIA H100 80GB HBM3 MIG 1g.10gb"), None);
    assert_eq!([bf16("NVIDIA B300 SXM6 AC"), bf16("NVIDIA GB300")], [Some(2250.0), Some(2500.0)]);
    assert_eq!([bf16("NVIDIA GeForce RTX 4090"), bf16("NVIDIA GeForce RTX 5090")], [Some(165.0), Some(210.0)]);
    assert_eq!([bf16("NVIDIA GeForce RTX 4090 D"), bf16("NVIDIA GeForce RTX 5090 Laptop GPU")], [None; 2]);
    let editions = ["Server", "Max-Q Workstation"].map(|edition| format!("NVIDIA RTX PRO 6000 Blackwell {edition}"));
    assert_eq!([bf16(&editions[0]), bf16(&editions[1])], [Some(504.0), Some(439.0)]);
    assert_eq!(bf16("NVIDIA RTX 6000 Ada Generation"), None);
}
