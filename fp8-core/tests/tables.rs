//! Looking up recipes, architectures and cards by the names that users and drivers give.

use fp8_core::{Architecture, Flavor, Peaks, Recipe, Unit};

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
}
