//! Our own GEMM for Hopper: the launch code of `kernels/sm90_gemm.cu`.

mod tensor_map;

use std::fmt::Write;
use std::ptr;

use cudarc::driver::sys::CUtensorMap;
use fp8_backend_gpu::{Grouping, Runtime, address};
use fp8_core::abi::{Gemm, Stream, View};
use fp8_core::{DType, ScaleLayout, Unit};
use fp8_sdk::{Error, Result};
use tensor_map::{is_copyable, tensor_map};

use crate::modules::{Function, Modules};

#[repr(C)]
struct Scales {
    data: u64,
    matrix_stride: u64,
    step_stride: u64,
    block_stride: u64,
}

impl Scales {
    fn of(view: &View) -> Self {
        let (grid, unit) = (view.scale_grid(), view.scales.scaling.unit);
        Self {
            data: view.scales.buffer.0 + view.scales.offset,
            matrix_stride: grid.len,
            step_stride: if unit.columns == 0 { 0 } else { grid.column_stride },
            block_stride: if unit.rows == 0 { 0 } else { grid.row_stride },
        }
    }
}

#[repr(C)]
struct Problem {
    maps: [CUtensorMap; 4],
    scales: [Scales; 2],
    groups: u64,
    group_count: u32,
    m: u32,
    n: u32,
    k: u32,
    accumulate: u32,
}

pub(crate) struct HopperGemm {
    function: Function,
    blocks: u32,
}

impl HopperGemm {
    pub fn new(modules: &Modules, op: &Gemm<View>) -> Result<Self> {
        let function = modules.function("sm90_gemm", source(op)?, 384)?;
        Ok(Self { function, blocks: modules.geometry().multiprocessors / 2 * 2 })
    }

    /// # Safety
    /// It was made for this op, whose views are live device memory.
    pub unsafe fn launch(&self, stream: Stream, op: &Gemm<View>) -> Result<()> {
        let operand = |view: &View| tensor_map(view, if view.has_packed_rows() { 128 } else { 64 });
        let out = tensor_map(&op.out, 16)?;
        let addend = op.addend.map_or(Ok(out), |addend| tensor_map(&addend, 128))?;
        let [_, m, n] = op.out.as_stack();
        let problem = Problem {
            maps: [operand(&op.a)?, operand(&op.b)?, out, addend],
            scales: [Scales::of(&op.a), Scales::of(&op.b)],
            groups: op.groups.as_ref().map_or(0, address),
            group_count: op.groups.map_or(1, |groups| groups.shape[0] as u32),
            m: m as u32,
            n: n as u32,
            k: op.a.shape[1] as u32,
            accumulate: op.accumulate.is_set().into(),
        };
        // SAFETY: the caller's promise.
        unsafe { self.function.launch(stream, self.blocks, ptr::from_ref(&problem).cast()) }
    }
}

/// The kernel's text for an op, or why it cannot take it.
fn source(op: &Gemm<View>) -> Result<String> {
    let grouping = Grouping::of(op);
    let whole_runs = (op.out.as_stack()[2] * op.out.dtype.bytes()).is_multiple_of(16);
    if !whole_runs || ![op.a, op.b, op.out].iter().chain(&op.addend).all(is_copyable) {
        return Err(Error::unsupported("Hopper's tensor cores need rows that are aligned to 16 bytes"));
    }
    if op.addend.is_some() && op.out.dtype != DType::BF16 {
        return Err(Error::unsupported("the Hopper kernel takes an addend only in bf16"));
    }
    let ([a_by_row, a_by_step], [b_by_row, b_by_step]) = (scale_kind(&op.a, grouping)?, scale_kind(&op.b, grouping)?);
    let (a_transposed, b_transposed) = (u32::from(!op.a.has_packed_rows()), u32::from(!op.b.has_packed_rows()));
    let promote = op.a.dtype.is_fp8() && (a_by_step || b_by_step || !op.fast_accumulation.is_set());

    let (depth, tail) =
        if op.a.dtype.is_fp8() { (32, String::new()) } else { (16, format!(", {a_transposed}, {b_transposed}")) };
    let (a, b) = (ptx_type(op.a.dtype)?, ptx_type(op.b.dtype)?);
    let mut source = format!("#define WGMMA_TYPES \"k{depth}.f32.{a}.{b}\"\n#define WGMMA_TAIL \"{tail}\"\n");
    for (name, value) in [
        ("BYTES", op.a.dtype.bytes() as u32),
        ("GROUPING", grouping as u32),
        ("A_TRANSPOSED", a_transposed),
        ("B_TRANSPOSED", b_transposed),
        ("A_BY_ROW", a_by_row.into()),
        ("A_BY_STEP", a_by_step.into()),
        ("B_BY_ROW", b_by_row.into()),
        ("B_BY_STEP", b_by_step.into()),
        ("PROMOTE", promote.into()),
        ("ADDEND", op.addend.is_some().into()),
        ("OUT_F32", (op.out.dtype == DType::F32).into()),
    ] {
        let _ = writeln!(source, "constexpr int {name} = {value};");
    }
    Ok(source + include_str!("../../kernels/sm90.h") + include_str!("../../kernels/sm90_gemm.cu"))
}

fn ptx_type(dtype: DType) -> Result<&'static str> {
    match dtype {
        DType::BF16 => Ok("bf16"),
        DType::E4M3FN => Ok("e4m3"),
        DType::E5M2 => Ok("e5m2"),
        other => Err(Error::unsupported(format!("the Hopper kernel does not multiply {other}"))),
    }
}

/// Whether each row has its own scales, and whether they change with each step of 128 along K.
fn scale_kind(view: &View, grouping: Grouping) -> Result<[bool; 2]> {
    let (Unit { rows, columns }, rule) = (view.scales.scaling.unit, view.scales.scaling.rule);
    let known = matches!(rows, 0 | 1 | 128 | Unit::GROUP) && matches!(columns, 0 | 128 | Unit::GROUP);
    if view.dtype.is_fp8() && !(known && rule.dtype() == DType::F32 && view.scales.layout == ScaleLayout::ALIGNED) {
        return Err(Error::unsupported(format!("the Hopper kernel has no mode for {view}")));
    }
    Ok([rows == 1, columns == 128 || columns == Unit::GROUP && grouping != Grouping::K])
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use fp8_core::abi::Buffer;
    use fp8_core::{Flavor, Quantization, Recipe};

    use super::*;

    fn operand(shape: &[u64], how: Option<Quantization>, transposed: bool) -> View {
        let dtype = how.map_or(DType::BF16, |how| how.role.format(Flavor::OCP).dtype());
        let mut view = View::packed(Buffer(0), 0, dtype, shape);
        match how {
            Some(how) => (view.scales.scaling, view.scales.layout) = (how.scaling, ScaleLayout::ALIGNED),
            None if transposed => view.strides.swap(shape.len() - 2, shape.len() - 1),
            None => {}
        }
        view
    }

    /// A few bytes spill in the loader, which has 40 registers. Sums that spill cost a fifth of the speed.
    #[test]
    #[ignore = "needs NVRTC"]
    fn no_variant_spills_its_sums_or_serializes_its_products() {
        let (square, stack) = (&[256, 256][..], &[2, 256, 256][..]);
        let mut sources = HashSet::new();
        for recipe in Recipe::ALL.iter().filter(|recipe| ![Recipe::Fp32, Recipe::Mxfp8].contains(recipe)) {
            let all = recipe.products();
            for (index, product) in [all.forward, all.input_gradient, all.weight_gradient].into_iter().enumerate() {
                let gemm = |b, out| {
                    let a = operand(square, product.map(|product| product.a), index == 2);
                    let b = operand(b, product.map(|product| product.b), index > 0);
                    let fast = product.is_some_and(|product| product.fast_accumulation);
                    Gemm::new(a, b, operand(out, None, false)).fast_accumulation(fast)
                };
                let (dense, grouped) =
                    (gemm(square, square), if index == 2 { gemm(square, stack) } else { gemm(stack, square) });
                let ops = [dense, dense.addend((index < 2).then_some(dense.out)), grouped.groups(Some(dense.out))];
                sources.extend(ops.map(|op| source(&op).unwrap()));
            }
        }
        assert!(sources.len() > 10);
        for source in sources {
            let report = crate::nvrtc::resources(&source, "sm_90a").unwrap();
            let spilled = report.split(" bytes spill stores").next().and_then(|start| start.rsplit(' ').next());
            assert!(
                spilled.unwrap().parse::<u32>().unwrap() <= 32 && !report.contains("Performance Loss"),
                "{report}{}",
                &source[..500]
            );
        }
    }
}
