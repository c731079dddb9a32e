//! The GEMMs of a recipe, for tests that need no GPU.

use fp8_core::abi::{Buffer, Gemm, Outputs, View};
use fp8_core::{DType, Flavor, Products, Quantization, Recipe, ScaleLayout, Unit};

/// Its three GEMMs: dense, dense with an addend, and grouped.
pub(crate) fn gemms(recipe: Recipe, layout: ScaleLayout) -> Vec<Gemm<View>> {
    let operand = |shape: &[u64], how: Option<Quantization>, transposed: bool| {
        let dtype = how.map_or(DType::BF16, |how| how.role.format(Flavor::OCP).dtype());
        let mut view = View::packed(Buffer(0), 0, dtype, shape);
        match how {
            Some(how) => (view.scales.scaling, view.scales.layout) = (how.scaling, layout.of(how.scaling)),
            None if transposed => view.strides.swap(shape.len() - 2, shape.len() - 1),
            None => {}
        }
        view
    };
    let (square, stack, all) = (&[256, 256][..], &[2, 256, 256][..], recipe.products());
    let mut ops = Vec::new();
    for (index, matmul) in [all.forward, all.input_gradient, all.weight_gradient].into_iter().enumerate() {
        let gemm = |b, out| {
            let a = operand(square, matmul.map(|matmul| matmul.a), index == 2);
            let b = operand(b, matmul.map(|matmul| matmul.b), index > 0);
            let fast = matmul.is_some_and(|matmul| matmul.fast_accumulation);
            Gemm::new(a, b, operand(out, None, false)).fast_accumulation(fast)
        };
        let (dense, mut grouped) =
            (gemm(square, square), if index == 2 { gemm(square, stack) } else { gemm(stack, square) });
        let along_k = |unit: Unit| unit.transposed().within_group().transposed();
        let [a, b] = [&mut grouped.a, &mut grouped.b].map(|view| &mut view.scales.scaling.unit);
        match (matmul, index) {
            (None, _) => {}
            (_, 2) => (*a, *b) = (along_k(*a), along_k(*b)),
            _ => *a = a.within_group(),
        }
        let groups = View::packed(Buffer(0), 0, DType::I32, &[2, 2]);
        ops.extend([dense, dense.addend((index < 2).then_some(dense.out)), grouped.groups(Some(groups))]);
    }
    ops
}

/// Its forward GEMM with SwiGLU, dense and grouped: as it trains, as it trains with the GEMM in FP8, and as it infers.
/// A step that measures health also wants the plain result, and one that recomputes values may want one quantized copy
/// alone. Those with free scales come first, where the chip and the recipe have them.
pub(crate) fn gemms_with_swiglu(recipe: Recipe, layout: ScaleLayout) -> Vec<Gemm<View>> {
    let (free, powers_of_two) = (recipe.products_with_free_scales(), recipe.products());
    let free = Some(free).filter(|&free| layout != ScaleLayout::TILED && free != powers_of_two);
    free.into_iter().chain([powers_of_two]).flat_map(|all| with_swiglu(recipe, all, layout)).collect()
}

fn with_swiglu(recipe: Recipe, all: Products, layout: ScaleLayout) -> Vec<Gemm<View>> {
    let [dense, _, grouped, ..] = gemms(recipe, layout)[..] else { unreachable!() };
    let half = |shape| View::packed(Buffer(0), 0, DType::BF16, shape);
    let quantized = |shape, how: Quantization| {
        let mut view = View::packed(Buffer(0), 0, how.role.format(Flavor::OCP).dtype(), shape);
        (view.scales.scaling, view.scales.layout) = (how.scaling, layout.of(how.scaling));
        view
    };
    let rows = all.forward.map(|matmul| quantized(&[256, 128], matmul.a));
    let transposed = all.weight_gradient.map(|matmul| quantized(&[128, 256], matmul.b));
    let plain = |wanted: bool| wanted.then(|| half(&[256, 128]));
    let inferring = Outputs { plain: plain(rows.is_none()), rows, ..Outputs::default() };
    let training = Outputs { plain: plain(transposed.is_none()), transposed, ..inferring };
    let kept = Recipe::Tilewise.products().forward.map(|matmul| quantized(&[256, 256], matmul.a));
    let of = |op: Gemm<View>| {
        let scratch = op.swiglu(true).outputs(inferring).scratch(true);
        let measuring = |op: Gemm<View>| op.outputs(Outputs { plain: plain(true), ..op.outputs });
        let [both, by_rows, by_columns] =
            [training, inferring, Outputs { rows: None, ..training }].map(|outputs| op.swiglu(true).outputs(outputs));
        [both, measuring(both), by_rows, by_columns, scratch.image(kept), measuring(scratch.image(kept)), scratch]
    };
    [of(dense), of(grouped)].concat()
}

/// Those that only Hopper's kernel takes: the default recipe's with a thin term, and symmetric ones in F16.
pub(crate) fn gemms_of_adapters_and_muon() -> Vec<Gemm<View>> {
    let (plain, fused) =
        (gemms(Recipe::Tilewise, ScaleLayout::ALIGNED), gemms_with_swiglu(Recipe::Tilewise, ScaleLayout::ALIGNED));
    let thin = View::packed(Buffer(0), 0, DType::BF16, &[256, 16]);
    let mut all: Vec<_> = [plain[0], plain[1], fused[5]].map(|op| op.thin_a(thin).thin_b(thin)).into();
    let square = View::packed(Buffer(0), 0, DType::F16, &[256, 256]);
    all.extend([0.0, 1.0].map(|linear| Gemm::new(square, square, square).symmetric(true).linear(linear)));
    all
}
