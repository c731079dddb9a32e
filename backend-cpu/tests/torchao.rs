//! Both paths against what torchao computed. `make_casts.py`, beside the fixtures, wrote them.

use std::iter::zip;

use fp8_backend_cpu as _;
use fp8_core::abi::{DeviceOptions, Gemm, Outputs, Quantize};
use fp8_core::{DType, Flavor, Format, Quantization, Recipe, ScaleRule, Scaling, Unit};
use fp8_host::{Backend, Device, Tensor};
use safetensors::SafeTensors;

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/../tests/fixtures/numerics/{name}.safetensors", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn both_paths(flavor: Flavor) -> [Device; 2] {
    [true, false].map(|plain| {
        let mut options = DeviceOptions::default();
        (options.plain, options.flavor) = (plain.into(), flavor);
        Backend::named("cpu").unwrap().open(0, &options).unwrap()
    })
}

fn upload_bf16(device: &Device, file: &SafeTensors, name: &str) -> Tensor {
    let stored = file.tensor(name).unwrap();
    let tensor = device.tensor(DType::BF16, stored.shape()).unwrap();
    device.stream().upload(&tensor.bytes(), stored.data()).unwrap();
    tensor
}

fn quantize(device: &Device, x: &Tensor, format: Format, scaling: Scaling, transpose: bool) -> Tensor {
    let [m, n] = x.dims().unwrap();
    let quantized = device.quantized(format, &if transpose { [n, m] } else { [m, n] }, scaling).unwrap();
    let (rows, transposed) = ((!transpose).then_some(&quantized), transpose.then_some(&quantized));
    device.stream().run(Quantize::new(x).outputs(Outputs { rows, transposed, ..Outputs::default() })).unwrap();
    quantized
}

#[test]
fn every_scaling_gives_the_same_bytes_and_scales() {
    let bytes = fixture("quantize");
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let schemes = [
        ("tensor", Unit::TENSOR, ScaleRule::ANY),
        ("row", Unit::ROW, ScaleRule::POWER_OF_TWO),
        ("column", Unit::COLUMN, ScaleRule::POWER_OF_TWO),
        ("1x128", Unit::BLOCK_1X128, ScaleRule::POWER_OF_TWO),
        ("128x1", Unit::BLOCK_128X1, ScaleRule::POWER_OF_TWO),
        ("128x128", Unit::BLOCK_128X128, ScaleRule::POWER_OF_TWO),
        ("mx_floor", Unit::BLOCK_1X32, ScaleRule::MX_FLOOR),
        ("mx_rceil", Unit::BLOCK_1X32, ScaleRule::MX_CEIL),
    ];
    for (format, schemes) in [(Format::E4M3FN, &schemes[..]), (Format::E4M3FNUZ, &schemes[..6])] {
        for device in both_paths(format.flavor()) {
            let x = upload_bf16(&device, &file, "input");
            for &(scheme, unit, rule) in schemes {
                let quantized = quantize(&device, &x, format, Scaling { unit, rule }, false);
                for (part, tensor) in [("data", quantized.bytes()), ("scales", quantized.scales().unwrap().bytes())] {
                    let name = format!("{format}.{scheme}.{part}");
                    let same = device.stream().download::<u8>(&tensor).unwrap() == file.tensor(&name).unwrap().data();
                    assert!(same, "{name} differs on the {} path", device.info().architecture);
                }
            }
        }
    }
}

#[test]
fn a_linear_layer_matches_in_each_of_its_recipes() {
    let bytes = fixture("linear");
    let file = SafeTensors::deserialize(&bytes).unwrap();
    for device in both_paths(Flavor::OCP) {
        let [x, w, g] = ["x", "w", "dy"].map(|name| upload_bf16(&device, &file, name));
        let operand = |(matrix, transpose): (&Tensor, bool), quantization: Option<Quantization>| match quantization {
            Some(Quantization { role, scaling }) => {
                quantize(&device, matrix, role.format(Flavor::OCP), scaling, transpose)
            }
            None => matrix.transpose(0, usize::from(transpose)).unwrap(),
        };
        for recipe in [Recipe::Tensorwise, Recipe::Rowwise, Recipe::RowwiseWithGwHp] {
            let all = recipe.products();
            let gemms = [
                ("y", all.forward, (&x, false), (&w, false)),
                ("dx", all.input_gradient, (&g, false), (&w, true)),
                ("dw", all.weight_gradient, (&g, true), (&x, true)),
            ];
            for (name, matmul, a, b) in gemms {
                let expected = file.tensor(&format!("{recipe}.{name}")).unwrap();
                let (a, b) = (operand(a, matmul.map(|matmul| matmul.a)), operand(b, matmul.map(|matmul| matmul.b)));
                let out = device.tensor(DType::F32, expected.shape()).unwrap();
                device.stream().run(Gemm::new(&a, &b, &out)).unwrap();

                let expected = expected.data().as_chunks().0.iter().copied().map(f32::from_le_bytes);
                let found = device.stream().download_f32(&out).unwrap();
                let close = zip(&found, expected)
                    .filter(|(found, expected)| (*found - expected).abs() <= 0.01 * expected.abs());
                let share = close.count() as f64 / found.len() as f64;
                assert!(share >= 0.99, "only {share} of {recipe}.{name} is within 1%");
            }
        }
    }
}
