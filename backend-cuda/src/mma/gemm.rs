//! Launches `mma_gemm.cu`, the pipelined GEMM on `mma.sync` for Ada and sm_120.

use std::fmt;

use fp8_backend_gpu::own::{File, Launch, gemm_has_vectors, gemm_operands, int};
use fp8_backend_gpu::{Grouping, Runtime, kernel_file, own};
use fp8_core::abi::{Gemm, Stream, View};
use fp8_core::{DType, ScaleLayout, Unit};
use fp8_sdk::{Error, Result};

use super::THREADS;
use crate::counters::Counters;
use crate::modules::{Function, Modules};

pub(super) const FILES: [File; 7] = {
    let [operand, groups, .., gemm] = own::GEMM_HEADERS;
    [
        operand,
        groups,
        gemm,
        kernel_file!("turns.h"),
        kernel_file!("mma_ring.h"),
        kernel_file!("mma_patch.h"),
        kernel_file!("mma_gemm.cu"),
    ]
};

/// How the kernel divides its work. All configs add up a result's terms in the same order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct MmaConfig {
    tile: [u32; 2],
    /// Of K, in each of the `stages`.
    step_bytes: u32,
    stages: u32,
    /// In how many a step's copies are issued.
    parts: u32,
}

impl MmaConfig {
    /// Each fills the 99 KiB of shared memory that these chips have. Where nothing is timed, the first that suits is taken.
    pub const ALL: [Self; 4] = [
        Self { tile: [128, 256], step_bytes: 128, stages: 2, parts: 2 },
        // Its copies have more time to land.
        Self { tile: [128, 256], step_bytes: 64, stages: 4, parts: 2 },
        Self { tile: [128, 128], step_bytes: 128, stages: 3, parts: 2 },
        // For experts with few tokens, and GEMMs with few results.
        Self { tile: [64, 128], step_bytes: 128, stages: 4, parts: 2 },
    ];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|config| config.to_string() == name)
    }

    /// A step of FP8 is a scale block, and the widest tile has no registers for partial sums.
    pub fn suits(self, op: &Gemm<View>, has_scaling_units: bool) -> bool {
        !op.a.dtype.is_fp8() || self.step_bytes == 128 && (self.tile[1] < 256 || !promotes(op, has_scaling_units))
    }
}

/// As in `128x256_k128`.
impl fmt::Display for MmaConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tile: [m, n], step_bytes, .. } = self;
        write!(f, "{m}x{n}_k{step_bytes}")
    }
}

/// Whether sums are taken out of the matrix units as they go: to be scaled, or since Ada's keep too few bits.
fn promotes(op: &Gemm<View>, has_scaling_units: bool) -> bool {
    let changes_by_step = |view: &View| {
        let columns = view.scales.scaling.unit.columns;
        view.scales.dtype() == DType::F32
            && (columns == 128 || columns == Unit::GROUP && Grouping::of(op) != Grouping::K)
    };
    let sums_suffice = has_scaling_units || op.fast_accumulation.is_set();
    op.a.dtype.is_fp8() && ([op.a, op.b].iter().any(changes_by_step) || !sums_suffice)
}

/// The launch, but for its grid.
fn describe(op: &Gemm<View>, config: MmaConfig, has_scaling_units: bool, counters: u64) -> Result<Launch> {
    let [tile_m, tile_n] = config.tile;
    let launch = Launch::new("mma_gemm", &FILES, THREADS, true)
        .constant("TILE_M", tile_m)
        .constant("TILE_N", tile_n)
        .constant("STEP_BYTES", config.step_bytes)
        .constant("STAGES", config.stages)
        .constant("PARTS", config.parts)
        .constant("PROMOTE", promotes(op, has_scaling_units));
    Ok(gemm_operands(launch, op)?.argument("counters", counters))
}

fn require_fit(op: &Gemm<View>, config: MmaConfig, has_scaling_units: bool) -> Result<()> {
    let has_units = has_scaling_units && !promotes(op, has_scaling_units);
    let is_known = |view: &View| match view.scales.layout {
        _ if !view.dtype.is_fp8() => view.dtype == DType::BF16,
        ScaleLayout::TILED => has_units,
        layout => layout == ScaleLayout::ALIGNED && own::has_scales_by_steps(view),
    };
    let refusal = if op.swiglu.is_set() {
        "leaves SwiGLU to a pass of its own".into()
    } else if !gemm_has_vectors(op) {
        "needs rows that are aligned to 16 bytes".into()
    } else if let Some(view) = [op.a, op.b].iter().find(|view| !is_known(view)) {
        format!("has no mode for {view} on this GPU")
    } else if !config.suits(op, has_scaling_units) {
        format!("has no room for these scales as {config}")
    } else {
        return Ok(());
    };
    Err(Error::unsupported(format!("the pipelined GEMM {refusal}")))
}

pub(crate) struct MmaGemm {
    function: Function,
    config: MmaConfig,
    has_scaling_units: bool,
    tiles: u32,
    multiprocessors: u32,
}

impl MmaGemm {
    pub fn new(modules: &Modules, op: &Gemm<View>, config: MmaConfig, has_scaling_units: bool) -> Result<Self> {
        require_fit(op, config, has_scaling_units)?;
        let ([matrices, m, n], [tile_m, tile_n]) = (op.out.as_stack(), config.tile.map(u64::from));
        let tiles = int(matrices * m.div_ceil(tile_m) * n.div_ceil(tile_n))? as u32;
        let function = modules.load(describe(op, config, has_scaling_units, 0)?.kernel())?;
        Ok(Self { function, config, has_scaling_units, tiles, multiprocessors: modules.geometry().multiprocessors })
    }

    /// # Safety
    /// It was made for this op, whose views are live device memory, and the stream is live.
    pub unsafe fn launch(&self, stream: Stream, counters: &Counters, op: &Gemm<View>) -> Result<()> {
        let blocks = self.tiles.min(counters.blocks(self.multiprocessors));
        // SAFETY: the caller's promise, and the kernel has asserted the layout of its arguments.
        unsafe {
            let launch = describe(op, self.config, self.has_scaling_units, counters.of(stream)?)?;
            self.function.launch(stream, blocks, launch.arguments().as_ptr())
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use fp8_backend_gpu::Platform;
    use fp8_core::Recipe;

    use super::*;
    use crate::nvrtc::inspect;
    use crate::testing::gemms;

    /// The configs take turns at the variants.
    #[test]
    #[ignore = "needs NVRTC"]
    fn each_kind_of_gemm_compiles_for_ada_and_sm_120_without_spills() {
        use Recipe::*;
        let (mut seen, mut configs) = (HashSet::new(), MmaConfig::ALL.into_iter().cycle());
        for (target, layout, recipes) in [
            ("sm_89", ScaleLayout::ALIGNED, &[Bf16, Tensorwise, Blockwise, Tilewise][..]),
            ("sm_120a", ScaleLayout::TILED, &[Bf16, Tensorwise, Mxfp8]),
        ] {
            let has_units = target != "sm_89";
            for op in recipes.iter().flat_map(|&recipe| gemms(recipe, layout)).filter(|op| op.groups.is_some()) {
                let config = configs.find(|config| config.suits(&op, has_units)).unwrap();
                require_fit(&op, config, has_units).unwrap();
                let source = describe(&op, config, has_units, 0).unwrap().kernel().source(Platform::Nvidia);
                let built = inspect(&(source + "static_assert(sizeof(Shared) <= 99 << 10);"), target);
                let built = built.unwrap_or_else(|error| panic!("{error}"));
                let multiply = match op.a.dtype.is_fp8() {
                    false => "m16n8k16.row.col.f32.bf16",
                    true if has_units => "m16n8k32.row.col.kind::mxf8f6f4.block_scale",
                    true => "m16n8k32.row.col.f32.e",
                };
                let opcodes = [multiply, "cp.async.cg.shared.global", "ldmatrix.sync.aligned.m8n8.x4"];
                assert!(opcodes.iter().all(|opcode| built.ptx.contains(opcode)), "{config} for {target}: {op:?}");
                assert_eq!(built.spilled_bytes, 0, "{config} for {target}: {op:?}");
                seen.insert(config.to_string());
            }
        }
        assert_eq!(seen.len(), MmaConfig::ALL.len());
    }
}
