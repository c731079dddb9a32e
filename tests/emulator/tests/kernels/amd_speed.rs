//! The hot loops of training on AMD, by the static model of `bench/amd_model.py`.
//!
//! Each kernel's source and assembly are left in `target/tmp/amd`, where the model can be run on them again.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use fp8_backend_gpu::{Kernel, Plan, Platform};
use fp8_backend_rocm::{MfmaGemm, launch_attention};
use fp8_core::abi::{Activation, Attention, AttentionBackward, Gemm, Op, Outputs, View};
use fp8_core::{DType, Recipe};
use fp8_emulator::Target;
use serde_json::Value;

use crate::amd_code::{Compiler, Listing, faults, plain, quantized};

/// The model's figures for one kernel by one compiler.
struct Figures(Value);

impl Figures {
    /// The kernel must also be free of faults.
    fn of(name: &str, kernel: &Kernel, target: Target, compiler: Compiler) -> Self {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("amd");
        let file = folder.join(format!("{target:?}-{name}-{compiler:?}.s").to_lowercase());
        let source = kernel.source(Platform::Amd);
        let assembly = compiler.assembly(&source, target);
        fs::create_dir_all(folder).unwrap();
        fs::write(file.with_extension("hip"), source).unwrap();
        fs::write(&file, &assembly).unwrap();
        assert_eq!(faults(kernel, &assembly, target), [""; 0], "{}", file.display());

        let mut model = Command::new(env::var_os("FP8_TEST_PYTHON").expect("set FP8_TEST_PYTHON"));
        model.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../../bench/amd_model.py")).arg("--json").arg(file);
        let output = model.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Self(serde_json::from_slice(&output.stdout).unwrap())
    }

    fn get(&self, key: &str) -> f64 {
        self.0[key].as_f64().expect(key)
    }

    #[track_caller]
    fn assert_within(&self, key: &str, least: f64, most: f64) {
        assert!((least..=most).contains(&self.get(key)), "{key} is not in {least}..={most}: {}", self.0);
    }
}

fn portable(target: Target, op: impl Into<Op<View>>) -> Vec<Kernel> {
    Listing::of(target, |runtime| Plan::new(runtime, &op.into())).unwrap()
}

fn forward_gemm(target: Target, recipe: Recipe) -> Gemm<View> {
    let (gemm, shape) = (recipe.products().forward.unwrap(), [4096, 4096]);
    Gemm::new(quantized(target, gemm.a, &shape), quantized(target, gemm.b, &shape), plain(DType::BF16, &shape))
}

/// The kernels of both passes, for heads of 128 values.
fn attention(target: Target) -> Vec<Kernel> {
    let ([q, k], sums) =
        ([32, 8].map(|heads| plain(DType::BF16, &[1, 8192, heads, 128])), plain(DType::F32, &[1, 32, 8192]));
    [
        portable(target, Attention::new(q, k, k, q, sums)),
        portable(target, AttentionBackward::new(q, k, k, q, sums, q, q, k, k)),
    ]
    .concat()
}

/// The clocks here follow from the kernels' tiles and the chips' rates, and were worked out apart from the model.
#[test]
#[ignore = "needs Clang 22 and 20, hipRTC, and FP8_TEST_PYTHON"]
fn the_model_finds_the_known_clocks_of_the_portable_kernels() {
    for (target, [mfma, lds], attention_share) in
        [(Target::Gfx942, [1024.0, 1024.0], 0.66), (Target::Gfx950, [512.0, 640.0], 0.46)]
    {
        for &compiler in Compiler::all(target) {
            for (recipe, waits) in [(Recipe::Tensorwise, false), (Recipe::Tilewise, true)] {
                let kernel = &portable(target, forward_gemm(target, recipe))[0];
                let gemm = Figures::of(&format!("portable-{recipe}"), kernel, target, compiler);
                gemm.assert_within("mfma", mfma, mfma);
                // Older compilers read some fragments twice.
                gemm.assert_within("lds", lds, if compiler == Compiler::Clang22 { lds } else { 1.5 * lds });
                // Its scales are loaded behind the next tile, and then awaited at once.
                assert_eq!(gemm.get("wait") > 300.0, waits, "{}", gemm.0);
                gemm.assert_within("drains_in_loop", 1.0, 2.0);
                gemm.assert_within("drains_between_stores", 7.0, 7.0);
            }
        }
        let passes = ["forward", "query_gradient", "key_gradient", "value_gradient"].iter().zip(attention(target));
        let figures = passes.map(|(pass, kernel)| {
            Figures::of(&format!("portable-attention_{pass}"), &kernel, target, Compiler::Clang22)
        });
        let forward = &figures.collect::<Vec<_>>()[0];
        assert_eq!(forward.get("mfma"), 2.0 * mfma);
        // That share is of the softmax and the MFMAs alone, and the model also counts the moving of keys and values.
        forward.assert_within("allows", attention_share - 0.1, attention_share);
    }
}

/// Those of a recipe's linear layers, dense or grouped, with their names.
fn gemms_of_training(target: Target, recipe: Recipe, grouped: bool) -> Vec<(&'static str, Gemm<View>)> {
    let products = if target == Target::Gfx942 { recipe.products_with_free_scales() } else { recipe.products() };
    let products = if grouped { products.grouped() } else { products };
    let (square, groups) = (&[4096, 4096][..], grouped.then(|| plain(DType::I32, &[8, 2])));
    let stack = if grouped { &[8, 4096, 4096] } else { square };
    let operand = |how: Option<_>, shape: &[u64], transposed: bool| {
        let mut view = how.map_or(plain(DType::BF16, shape), |how| quantized(target, how, shape));
        if transposed && how.is_none() {
            view.strides.swap(shape.len() - 2, shape.len() - 1);
        }
        view
    };
    let gemm = |product: Option<fp8_core::Product>, transposes: [bool; 2], b_shape, out| {
        let [a, b] = [product.map(|product| product.a), product.map(|product| product.b)];
        Gemm::new(operand(a, square, transposes[0]), operand(b, b_shape, transposes[1]), out).groups(groups)
    };
    let out = plain(DType::BF16, square);
    let forward = gemm(products.forward, [false; 2], stack, out);
    let weight_gradient = |dtype| gemm(products.weight_gradient, [true; 2], square, plain(dtype, stack));
    let mut all = vec![
        ("forward", forward),
        ("input_gradient", gemm(products.input_gradient, [false, true], stack, out)),
        ("weight_gradient", weight_gradient(DType::F32)),
        ("added_weight_gradient", weight_gradient(DType::F32).accumulate(true)),
        ("added_bf16_weight_gradient", weight_gradient(DType::BF16).accumulate(true)),
    ];
    all.extend((!grouped).then(|| ("residual", forward.addend(Some(out)))));
    if let Some(product) = products.forward.filter(|product| product.a.scaling.unit.columns > 0) {
        let kept = quantized(target, Recipe::Tilewise.products().forward.unwrap().a, square);
        let outputs = Outputs { rows: Some(quantized(target, product.a, &[4096, 2048])), ..Outputs::default() };
        let swiglu = forward.swiglu(true).scratch(true).image(Some(kept)).outputs(outputs);
        all.push(("swiglu", swiglu));
        // Gemma's gate is dense, and gpt-oss's grouped.
        let other = if grouped { ("clamped_swiglu", Activation::CLAMPED) } else { ("geglu", Activation::GELU) };
        all.extend((recipe == Recipe::Tilewise).then(|| (other.0, swiglu.activation(other.1))));
    }
    all
}

fn assert_gemms_keep_the_matrix_units_busy(target: Target) {
    let mut recipes = vec![Recipe::Tilewise, Recipe::Tensorwise, Recipe::Rowwise, Recipe::Blockwise, Recipe::Bf16];
    recipes.extend((target == Target::Gfx950).then_some(Recipe::Mxfp8));
    let mut seen = Vec::new();
    for (recipe, grouped) in recipes.into_iter().flat_map(|recipe| [(recipe, false), (recipe, true)]) {
        for (&tile, (pass, op)) in MfmaGemm::ALL
            .iter()
            .flat_map(|tile| gemms_of_training(target, recipe, grouped).into_iter().map(move |gemm| (tile, gemm)))
        {
            let kernel =
                Listing::of(target, |runtime| Plan::with_own(runtime, &op.into(), tile.launcher())).unwrap().remove(0);
            if seen.contains(&kernel) {
                continue;
            }
            let name = format!("{tile}-{recipe}-{}{pass}", if grouped { "grouped_" } else { "" });
            for &compiler in Compiler::all(target) {
                if !crate::is_taken_by(target, &format!("{name} {compiler:?}")) {
                    continue;
                }
                let gemm = Figures::of(&name, &kernel, target, compiler);
                gemm.assert_within("drains_in_loop", 0.0, 0.0);
                gemm.assert_within("drains_between_stores", 0.0, 0.0);
                // Transposed operands come through registers, and two of gfx950's short panels do not cover a latency.
                let may_wait = (target, tile) == (Target::Gfx950, MfmaGemm::Rows128) && !op.b.has_packed_rows();
                gemm.assert_within(if may_wait { "allows" } else { "with_waits" }, 1.0, 1.0);
                // The weight gradient of `blockwise` has a scale for each row of both operands.
                if tile == MfmaGemm::Rows256 && recipe != Recipe::Blockwise {
                    gemm.assert_within("lds", 0.0, 0.65 * gemm.get("mfma"));
                }
            }
            seen.push(kernel);
        }
    }
}

#[test]
#[ignore = "needs Clang 22 and 20, hipRTC, and FP8_TEST_PYTHON"]
fn the_gemms_of_training_keep_the_matrix_units_of_gfx942_busy() {
    assert_gemms_keep_the_matrix_units_busy(Target::Gfx942);
}

#[test]
#[ignore = "needs Clang 22 and 20, and FP8_TEST_PYTHON"]
fn the_gemms_of_training_keep_the_matrix_units_of_gfx950_busy() {
    assert_gemms_keep_the_matrix_units_busy(Target::Gfx950);
}

#[test]
#[ignore = "needs Clang 22 and 20, and hipRTC"]
fn the_kernels_before_and_after_attentions_backward_pass_compile() {
    let (heads, sums) = (plain(DType::BF16, &[1, 256, 2, 128]), plain(DType::F32, &[1, 2, 256]));
    let op = AttentionBackward::new(heads, heads, heads, heads, sums, heads, heads, heads, heads).into();
    for target in [Target::Gfx942, Target::Gfx950] {
        let kernels = Listing::of(target, |runtime| Plan::with_own(runtime, &op, launch_attention)).unwrap();
        for kernel in [&kernels[0], &kernels[2]] {
            for compiler in Compiler::all(target) {
                let assembly = compiler.assembly(&kernel.source(Platform::Amd), target);
                assert_eq!(faults(kernel, &assembly, target), [""; 0], "{compiler:?}");
            }
        }
    }
}

#[test]
#[ignore = "needs Clang 22 and 20, hipRTC, and FP8_TEST_PYTHON"]
fn attention_keeps_the_matrix_units_busy() {
    let heads = |count, size| plain(DType::BF16, &[1, 8192, count, size]);
    let (sums, table) = (plain(DType::F32, &[1, 32, 8192]), plain(DType::I32, &[9]));
    for (target, least) in [(Target::Gfx942, 0.8), (Target::Gfx950, 0.65)] {
        let unwindowed = [[128, 128], [192, 128], [64, 64]].map(|sizes| [(sizes, None, 0u64), (sizes, Some(table), 0)]);
        let windowed = [
            ([128, 128], None, 4096),
            ([128, 128], Some(table), 4096),
            ([64, 64], None, 128),
            ([64, 64], Some(table), 128),
        ];
        for ([size, value_size], documents, window) in unwindowed.into_iter().flatten().chain(windowed) {
            let [q, k, v, out] = [heads(32, size), heads(8, size), heads(8, value_size), heads(32, value_size)];
            let forward = Attention::new(q, k, v, out, sums).documents(documents).window(window).into();
            let backward =
                AttentionBackward::new(q, k, v, out, sums, out, q, k, v).documents(documents).window(window).into();
            for (op, index) in [(forward, 0), (backward, 1)] {
                let kernel =
                    &Listing::of(target, |runtime| Plan::with_own(runtime, &op, launch_attention)).unwrap()[index];
                let masks = [documents.map_or("", |_| "-documents"), if window > 0 { "-window" } else { "" }].concat();
                let name = format!("{}-{size}{masks}", kernel.name());
                for &compiler in Compiler::all(target) {
                    if window > 0 && !crate::is_taken_by(target, &format!("{name} {compiler:?}")) {
                        continue;
                    }
                    let figures = Figures::of(&name, kernel, target, compiler);
                    figures.assert_within("drains_in_loop", 0.0, 0.0);
                    figures.assert_within("drains_between_stores", 0.0, 0.0);
                    figures.assert_within("with_waits", least, 1.0);
                }
            }
        }
    }
}
