//! The checks catch faults that are planted in the kernels' source.

use fp8_emulator::Chip;

pub fn is_caught<C: Chip>(cases: &str) -> bool {
    // A text that is not there changes nothing, and a source that does not compile fails for another reason.
    let wrong = |outcome: fp8_conformance::Outcome| outcome.is_failed() && !outcome.to_string().contains("error:");
    crate::check::<C>(cases, false).take(12).any(|(_, outcome)| wrong(outcome))
}

#[test]
#[ignore = "needs Clang"]
fn a_dropped_barrier() {
    chip!(Quantizer, Sm(90), ALIGNED, "barrier();\n    write_quantized" => "write_quantized");
    chip!(Gemm, Gfx942, ALIGNED, "if (!lead) barrier();" => "", "if (lead && fills) barrier();" => "");
    assert!(is_caught::<Quantizer>("quantize/tilewise") && is_caught::<Gemm>("gemm/tilewise"));
}

#[test]
#[ignore = "needs Clang"]
fn a_reduction_over_32_of_64_lanes() {
    chip!(Narrow, Gfx942, ALIGNED, "int TEAM = LANES, class Combine" => "int TEAM = 32, class Combine");
    assert!(is_caught::<Narrow>("sum_squares"));
}

#[test]
#[ignore = "needs Clang"]
fn a_largest_value_of_448_on_gfx942() {
    chip!(Ocp, Gfx942, ALIGNED, "FNUZ ? 240 : 448" => "448");
    assert!(is_caught::<Ocp>("quantize/tensorwise"));
}

/// Both operands are permuted alike, so only scales that differ within a step can show it.
#[test]
#[ignore = "needs Clang"]
fn mx_data_loaded_as_32_contiguous_bytes() {
    chip!(Contiguous, Gfx950, ALIGNED, "4 * half + quarter()" => "2 * quarter() + half");
    assert!(is_caught::<Contiguous>("gemm/mxfp8") && !is_caught::<Contiguous>("gemm/tilewise/whole_tiles"));
}
