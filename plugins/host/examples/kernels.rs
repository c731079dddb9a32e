//! Multiplies two matrices of the caller's own memory in FP8, as another framework would.

use fp8_backend_cpu as _;
use fp8_core::abi::{Buffer, DeviceOptions, Gemm, Outputs, Quantize, View};
use fp8_core::{DType, Quantization, Recipe};
use fp8_host::{Backend, Result, Tensor};

const TOKENS: usize = 4;
const INPUTS: usize = 256;
const OUTPUTS: usize = 2;

fn main() -> Result<()> {
    let (mut x, mut w, mut y) = ([0.5; TOKENS * INPUTS], [3.0; OUTPUTS * INPUTS], [0.0; TOKENS * OUTPUTS]);

    // On a GPU, `open_on` takes the framework's stream as well.
    let device = Backend::named("cpu")?.open(0, &DeviceOptions::default())?;
    let stream = device.stream();
    let wrap = |values: &mut [f32], rows: usize| {
        let shape = [rows as u64, (values.len() / rows) as u64];
        // SAFETY: the arrays are apart, and are left alone until the stream has been waited for.
        unsafe { device.wrap(&View::packed(Buffer(values.as_mut_ptr() as u64), 0, DType::F32, &shape)) }
    };
    let quantize = |values: Tensor, how: Quantization| {
        let quantized = device.quantized(how.role.format(device.info().flavor), &values.shape(), how.scaling)?;
        stream
            .run(Quantize::new(&values).outputs(Outputs { rows: Some(&quantized), ..Outputs::default() }))
            .map(|()| quantized)
    };

    let matmul = Recipe::Tilewise.products().forward.expect("an FP8 recipe");
    let (x8, w8) = (quantize(wrap(&mut x, TOKENS)?, matmul.a)?, quantize(wrap(&mut w, OUTPUTS)?, matmul.b)?);
    stream.run(Gemm::new(&x8, &w8, &wrap(&mut y, TOKENS)?))?;
    stream.wait()?;
    println!("{y:?}");
    Ok(())
}
