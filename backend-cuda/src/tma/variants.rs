//! The source of the variant of `sm90_gemm.cu` or `sm100_gemm.cu` that takes a GEMM.

use std::fmt::Write;

use fp8_backend_gpu::own::{has_scales_by_steps, stored_addend};
use fp8_backend_gpu::{Grouping, NVIDIA_ARITHMETIC};
use fp8_core::abi::{Gemm, View};
use fp8_core::{DType, ScaleLayout, Unit};
use fp8_sdk::{Error, Result};

use super::Engine;
use super::tensor_map::is_copyable;

const SHARED: &str = concat!(
    include_str!("../../kernels/tma.h"),
    include_str!("../../kernels/turns.h"),
    include_str!("../../kernels/tile_stream.h"),
    include_str!("../../kernels/planner.h"),
    include_str!("../../kernels/swiglu_epilogue.h"),
);
const SM90: &str = concat!(include_str!("../../kernels/wgmma.h"), include_str!("../../kernels/sm90_gemm.cu"));
const SM100: &str = concat!(include_str!("../../kernels/tcgen05.h"), include_str!("../../kernels/sm100_gemm.cu"));
pub(super) const SOURCES: &[&str] = &[SHARED, SM90, SM100];

pub(super) fn sm90(op: &Gemm<View>) -> Result<String> {
    let ([a_by_row, a_by_step], [b_by_row, b_by_step]) = (scale_kind(op, &op.a)?, scale_kind(op, &op.b)?);
    let promote = op.a.dtype.is_fp8() && (a_by_step || b_by_step || !op.fast_accumulation.is_set());
    if op.swiglu.is_set() && b_by_row && b_by_step {
        return Err(Error::unsupported("the scales of `b` take the room that the Hopper kernel's epilogue needs"));
    }
    if op.thin_a.iter().chain(&op.thin_b).any(|thin| thin.dtype != DType::BF16 || !is_copyable(thin)) {
        return Err(Error::unsupported("the Hopper kernel takes a thin term in bf16, in rows aligned to 16 bytes"));
    }
    let thin_is_transposed = op.thin_b.is_some_and(|thin| !thin.has_packed_rows());
    let flags = [
        ("LINEAR", op.linear != 0.0),
        ("THIN", op.thin_a.is_some()),
        ("THIN_TRANSPOSED", thin_is_transposed),
        ("A_BY_ROW", a_by_row),
        ("A_BY_STEP", a_by_step),
        ("B_BY_ROW", b_by_row),
        ("B_BY_STEP", b_by_step),
        ("PROMOTE", promote),
        ("TILED", false),
    ];
    let constants = constants(op, Engine::Wgmma, &flags)?;

    let [a, b] = [op.a, op.b].map(|view| u32::from(!view.has_packed_rows()));
    let (depth, tail) = if op.a.dtype.is_fp8() { (32, String::new()) } else { (16, format!(", {a}, {b}")) };
    let (a, b) = (element(&op.a)?.0, element(&op.b)?.0);
    let types = format!("#define WGMMA_TYPES \"k{depth}.f32.{a}.{b}\"\n#define WGMMA_TAIL \"{tail}\"\n");
    let thin = format!("#define THIN_TAIL \", 0, {}\"\n", u32::from(thin_is_transposed));
    Ok(constants + &types + &thin + NVIDIA_ARITHMETIC + SHARED + SM90)
}

pub(super) fn sm100(op: &Gemm<View>) -> Result<String> {
    let tiled = [op.a, op.b].iter().all(|view| view.scales.layout == ScaleLayout::TILED);
    let is_uniform = |view| scale_kind(op, view).is_ok_and(|kind| kind == [false; 2]);
    let has_one_scale = is_uniform(&op.a) && is_uniform(&op.b) && op.b.scales.scaling.unit.rows == 0;
    if !(tiled || has_one_scale) {
        return Err(Error::unsupported("the sm_100 kernel takes only tiled scales, or one for each matrix"));
    }
    Ok(constants(op, Engine::Tcgen05, &[("TILED", tiled)])? + NVIDIA_ARITHMETIC + SHARED + SM100)
}

/// Those of both kernels, and these `flags`.
fn constants(op: &Gemm<View>, engine: Engine, flags: &[(&str, bool)]) -> Result<String> {
    if op.addend.is_some() && op.out.dtype != DType::BF16 {
        return Err(Error::unsupported("our tensor-core kernels take an addend only in bf16"));
    }
    let whole_runs = (op.out.as_stack()[2] * op.out.dtype.bytes()).is_multiple_of(16);
    if !whole_runs || ![op.a, op.b, op.out].iter().chain(&stored_addend(op)).all(is_copyable) {
        return Err(Error::unsupported("the tensor memory accelerator needs rows that are aligned to 16 bytes"));
    }
    let common = [
        ("JOINT", (engine != Engine::Wgmma).into()),
        ("BYTES", op.a.dtype.bytes() as u32),
        ("GROUPING", Grouping::of(op) as u32),
        ("A_FORMAT", element(&op.a)?.1),
        ("B_FORMAT", element(&op.b)?.1),
        ("A_TRANSPOSED", (!op.a.has_packed_rows()).into()),
        ("B_TRANSPOSED", (!op.b.has_packed_rows()).into()),
        ("SWIGLU", op.swiglu.is_set().into()),
        ("ACTIVATION", op.activation.0 as u32),
        ("ADDEND", (op.addend.is_some() || op.linear != 0.0).into()),
        ("OUT_F32", (op.out.dtype == DType::F32).into()),
        ("OUT_F16", (op.out.dtype == DType::F16).into()),
        ("SYMMETRIC", (engine == Engine::Wgmma && is_mirrored(op)).into()),
    ];
    let mut source = String::new();
    let flags = flags.iter().map(|&(name, flag)| (name, flag.into()));
    for (name, value) in common.into_iter().chain(engine.epilogue(op)?).chain(flags) {
        let _ = writeln!(source, "constexpr int {name} = {value};");
    }
    Ok(source)
}

/// Whether Hopper's kernel computes only the lower half of a symmetric result, which it does in squares of 256.
fn is_mirrored(op: &Gemm<View>) -> bool {
    let is_plain = op.addend.or(op.thin_a).is_none()
        && !op.swiglu.is_set()
        && [op.a, op.out].iter().all(|view| view.dtype.bytes() == 2);
    op.symmetric.is_set() && is_plain && op.out.as_stack()[2].is_multiple_of(256)
}

/// Its type's name in `wgmma`, and its number in `tcgen05`.
fn element(view: &View) -> Result<(&'static str, u32)> {
    match view.dtype {
        DType::F16 => Ok(("f16", 0)),
        DType::BF16 => Ok(("bf16", 1)),
        DType::E4M3FN => Ok(("e4m3", 0)),
        DType::E5M2 => Ok(("e5m2", 1)),
        other => Err(Error::unsupported(format!("our tensor-core kernels do not multiply {other}"))),
    }
}

/// Of f32 scales: whether each row has its own, and whether they change with each step of 128 along K.
fn scale_kind(op: &Gemm<View>, view: &View) -> Result<[bool; 2]> {
    let Unit { rows, columns } = view.scales.scaling.unit;
    if view.dtype.is_fp8() && !(has_scales_by_steps(view) && view.scales.layout == ScaleLayout::ALIGNED) {
        return Err(Error::unsupported(format!("the Hopper kernel has no mode for {view}")));
    }
    Ok([rows == 1, columns == 128 || columns == Unit::GROUP && Grouping::of(op) != Grouping::K])
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use fp8_core::Recipe;

    use super::*;
    use crate::nvrtc::inspect;
    use crate::testing::{gemms, gemms_of_adapters_and_muon, gemms_with_swiglu};

    /// A few bytes may spill in Hopper's planner and loader, which have 40 registers. Accumulators that spill cost a
    /// fifth of the speed. And where the assembler takes a warp for divergent, it moves every GEMM's descriptors anew.
    #[test]
    #[ignore = "needs NVRTC"]
    fn no_hopper_variant_spills_its_sums_or_serializes_its_gemms() {
        let recipes = Recipe::ALL.iter().filter(|recipe| ![Recipe::Fp32, Recipe::Mxfp8].contains(recipe));
        let ops = recipes.flat_map(|&recipe| gemms(recipe, ScaleLayout::ALIGNED));
        let mut sources: HashSet<_> = ops.map(|op| sm90(&op).unwrap()).collect();
        let without_swiglu = sources.len();
        let fused = Recipe::ALL.iter().flat_map(|&recipe| gemms_with_swiglu(recipe, ScaleLayout::ALIGNED));
        sources.extend(fused.filter_map(|op| sm90(&Engine::Wgmma.divide(&op).0).ok()));
        sources.extend(gemms_of_adapters_and_muon().iter().map(|op| sm90(op).unwrap()));
        assert!(without_swiglu > 10 && sources.len() > without_swiglu + 10);
        for source in sources {
            let built = inspect(&source, "sm_90a").unwrap();
            let is_fast = built.spilled_bytes <= 32 && !built.log.contains("Performance Loss");
            assert!(is_fast && built.ptx.contains("wgmma.mma_async"), "{}{}", built.log, &source[..500]);
            assert!((1..70).contains(&built.uniform_moves()), "{} moves in\n{}", built.uniform_moves(), &source[..800]);
        }
    }

    /// The source itself asserts that its shared memory fits.
    #[test]
    #[ignore = "needs NVRTC"]
    fn every_recipe_has_a_variant_for_sm_100_without_spills() {
        let (mut seen, mut targets) = (HashSet::new(), ["sm_100a", "sm_103a", "sm_110a"].into_iter().cycle());
        for &recipe in Recipe::ALL.iter().filter(|&&recipe| recipe != Recipe::Fp32) {
            // Of SwiGLU's many variants, those that hold the most: grouped, and with all that a step can ask for.
            let mut fused = gemms_with_swiglu(recipe, ScaleLayout::TILED);
            fused.retain(|op| op.groups.is_some() && op.outputs.plain.is_some());
            let fused: Vec<_> =
                fused.iter().map(|op| Engine::Tcgen05.divide(op).0).filter(|op| sm100(op).is_ok()).collect();
            let quantizes = |op: &Gemm<View>| op.outputs.rows.is_some() && op.outputs.transposed.is_some();
            let has_blocks = [Recipe::Blockwise, Recipe::Tilewise, Recipe::Mxfp8].contains(&recipe);
            assert!(!fused.is_empty() && fused.iter().any(quantizes) == has_blocks, "{recipe}");

            for op in gemms(recipe, ScaleLayout::TILED).into_iter().chain(fused) {
                let kind = match recipe {
                    _ if !op.a.dtype.is_fp8() => "f16",
                    Recipe::Tensorwise | Recipe::Delayed => "f8f6f4",
                    _ => "mxf8f6f4.block_scale",
                };
                let source = sm100(&op).unwrap();
                if seen.insert((source.clone(), kind)) {
                    let built = inspect(&source, targets.next().unwrap()).unwrap_or_else(|error| panic!("{error}"));
                    assert!(built.ptx.contains(&format!("tcgen05.mma.cta_group::2.kind::{kind} ")), "{recipe}");
                    // With fewer, the storers would wait for ever for those that the others give up.
                    assert!(built.log.contains("Used 168 registers"), "{recipe}: {}", built.log);
                    assert!(!built.ptx.contains("cta_group::1") && !built.log.contains("Performance Loss"), "{recipe}");
                    // Without a scope, these would order nothing between the two blocks. The emulator cannot tell.
                    let unscoped = ["mbarrier.arrive.shared::cluster", "mbarrier.try_wait.parity.shared"];
                    assert!(!unscoped.iter().any(|opcode| built.ptx.contains(opcode)), "{recipe}");
                    assert_eq!(built.spilled_bytes, 0, "{recipe}: {}", built.log);
                }
            }
        }
    }
}
