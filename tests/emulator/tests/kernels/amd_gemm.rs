//! AMD's own GEMM in the emulator. `FP8_CASES=gemm/` gives each of its tiles every case.

use fp8_backend_rocm::MfmaGemm::{Rows128, Rows256};
use fp8_emulator::{Chip, loaded_kernels};

use crate::faults::is_caught;

/// A case for each path, since every further variant takes seconds to compile.
const CASES: &str = "gemm/tilewise/forward/bf16/130x136x160 gemm/tilewise/forward/bf16/16x272x576 \
    gemm/tilewise/forward/bf16/4x16x160 gemm/tilewise/whole_tiles gemm/tilewise/with_swiglu/uneven gemm/mxfp8/with_swiglu/dense/144 \
    gemm/mxfp8/forward/bf16/16x272x576 gemm/rowwise/forward/bf16/260x16x144 gemm/tensorwise/grouped/input_gradient/uneven \
    gemm/blockwise/grouped/weight_gradient/uneven/136x160/f32 gemm/bf16/grouped/weight_gradient/uneven/136x160/f32 \
    gemm/bf16/forward/bf16/130x136x160";
const SHORT_TILE_CASES: &str =
    "gemm/tilewise/grouped/forward/uneven gemm/mxfp8/forward/bf16/130x136x160 gemm/bf16/only_a_transposed";

fn assert_passes<C: Chip>(cases: &str) {
    crate::assert_passes::<C>(cases);
    assert!(loaded_kernels::<C>().iter().any(|kernel| kernel.name() == "mfma_gemm"));
}

#[test]
#[ignore = "needs Clang"]
fn both_tiles_pass_on_gfx942() {
    chip!(Tall, Gfx942, ALIGNED with Rows256.launcher());
    chip!(Short, Gfx942, ALIGNED with Rows128.launcher());
    assert_passes::<Tall>(CASES);
    assert_passes::<Short>(SHORT_TILE_CASES);
}

#[test]
#[ignore = "needs Clang"]
fn both_tiles_pass_on_gfx950() {
    chip!(Tall, Gfx950, ALIGNED with Rows256.launcher());
    chip!(Short, Gfx950, ALIGNED with Rows128.launcher());
    assert_passes::<Tall>(CASES);
    assert_passes::<Short>(SHORT_TILE_CASES);
}

#[test]
#[ignore = "needs Clang"]
fn a_wait_that_is_one_load_short_and_a_slot_that_is_filled_too_early_are_caught() {
    chip!(Short, Gfx950, ALIGNED with Rows256.launcher(), "LATER + AHEAD - 1)>" => "LATER + AHEAD - 1) + 1>");
    chip!(Early, Gfx950, ALIGNED with Rows256.launcher(), "DIRECT ? SLOTS - 1" => "DIRECT ? SLOTS");
    assert!(is_caught::<Short>("gemm/tilewise/whole_tiles") && is_caught::<Early>("gemm/tilewise/whole_tiles"));
}
