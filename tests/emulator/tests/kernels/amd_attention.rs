//! Faults in AMD's own attention are caught. `fp8 check` runs its cases, through the stand-in.

use fp8_backend_rocm::launch_attention;

use crate::faults::is_caught;

#[test]
#[ignore = "needs Clang"]
fn a_stage_that_is_filled_too_late_and_a_dropped_barrier() {
    chip!(Late, Gfx950, ALIGNED with launch_attention, "fill(step + 1 + lag)" => "fill(step + 1)", "if (lag) fill(1);" => "");
    chip!(Unordered, Gfx950, ALIGNED with launch_attention, "end_half_phase();  // This step's rows have been read" => "//");
    assert!(is_caught::<Late>("attention/bf16/1x136") && is_caught::<Unordered>("attention_backward/bf16/1x136"));
}
