//! The portable GEMM's other configs, which only autotuning takes. `FP8_CASES=gemm/` gives each of them every case.

use std::marker::PhantomData;

use fp8_backend_gpu::GemmConfig;
use fp8_core::abi::Gemm;
use fp8_core::{DType, Recipe, ScaleLayout};
use fp8_emulator::{Chip, Target, loaded_kernels};

use crate::mfma::random;

/// A case for each path that depends on the config, since every further variant takes seconds to compile: transposed
/// operands in groups of K, scale blocks of 128 lines in groups of rows, rows that are not aligned, and MX scales.
const CASES: &str = "gemm/bf16/grouped/weight_gradient/uneven/136x160/f32 gemm/blockwise/grouped/forward/uneven \
    gemm/bf16/input_gradient/f32/5x130x130 gemm/mxfp8/forward/bf16/16x272x576";

/// A chip with the config of this index.
struct Configured<C, const INDEX: usize>(PhantomData<C>);

impl<C: Chip, const INDEX: usize> Chip for Configured<C, INDEX> {
    const TARGET: Target = C::TARGET;
    const SCALE_LAYOUT: ScaleLayout = C::SCALE_LAYOUT;

    fn gemm_config() -> GemmConfig {
        GemmConfig::ALL[INDEX]
    }
}

/// Those of a dense FP8 GEMM with ragged edges.
fn bits<C: Chip>() -> Vec<u32> {
    let (device, gemm) = (crate::open::<C>(), Recipe::Tilewise.products_with_free_scales().forward.unwrap());
    let [a, b] =
        [(136, gemm.a), (400, gemm.b)].map(|(rows, how)| random(&device, [rows, 400], Some((how.role, how.scaling))));
    let out = device.tensor(DType::F32, &[136, 400]).unwrap();
    device.stream().run(Gemm::new(&a, &b, &out)).unwrap();
    device.stream().download_f32(&out).unwrap().into_iter().map(f32::to_bits).collect()
}

fn assert_passes_and_compiles<C: Chip>(default_bits: &[u32]) {
    crate::assert_passes::<C>(CASES);
    assert!(bits::<C>() == default_bits, "{} has other bits than the default", C::gemm_config());
    let target = match C::TARGET {
        Target::Sm(89) => "sm_89",
        Target::Sm(_) => "sm_120a",
        _ => return crate::amd::assert_compiles::<C>(),
    };
    let gemms = loaded_kernels::<C>().into_iter().filter(|kernel| kernel.name() == "gemm");
    let faults: Vec<_> = gemms.flat_map(|kernel| crate::nvidia::faults(&kernel, target)).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

fn assert_all_pass<C: Chip>() {
    const { assert!(GemmConfig::ALL.len() == 3) };
    let default_bits = bits::<C>();
    assert_passes_and_compiles::<Configured<C, 1>>(&default_bits);
    assert_passes_and_compiles::<Configured<C, 2>>(&default_bits);
}

#[test]
#[ignore = "needs Clang and NVRTC"]
fn each_config_passes_and_compiles_for_sm_89() {
    chip!(Sm89, Sm(89), ALIGNED);
    assert_all_pass::<Sm89>();
}

#[test]
#[ignore = "needs Clang and NVRTC"]
fn each_config_passes_and_compiles_for_sm_120() {
    chip!(Sm120, Sm(120), TILED);
    assert_all_pass::<Sm120>();
}

#[test]
#[ignore = "needs Clang"]
fn each_config_passes_and_compiles_for_gfx942() {
    chip!(Mi300, Gfx942, ALIGNED);
    assert_all_pass::<Mi300>();
}

#[test]
#[ignore = "needs Clang"]
fn each_config_passes_and_compiles_for_gfx950() {
    chip!(Mi350, Gfx950, ALIGNED);
    assert_all_pass::<Mi350>();
}
