//! Results do not depend on the number of threads, also where work is cut by it or sums span tasks.

use fp8_backend_cpu as _;
use fp8_core::DType;
use fp8_core::abi::{Attention, AttentionBackward, DeviceOptions, Gemm, Outputs, RmsNormBackward, SumSquares};
use fp8_host::{Backend, Result};

/// What each op wrote. The GEMM spans several blocks along every axis.
fn results(plain: bool) -> Result<Vec<Vec<f32>>> {
    let mut options = DeviceOptions::default();
    options.plain = plain.into();
    let device = Backend::named("cpu")?.open(0, &options)?;
    let stream = device.stream();
    let filled = |shape: &[usize]| {
        let tensor = device.tensor(DType::F32, shape)?;
        let values: Vec<f32> = (0..tensor.elements()).map(|i| (i as f32 * 1.7).sin()).collect();
        stream.upload(&tensor, &values).map(|()| tensor)
    };

    let (a, b, matmul) = (filled(&[800, 300])?, filled(&[300, 270])?.transpose(0, 1)?, filled(&[800, 270])?);
    stream.run(Gemm::new(&a, &b, &matmul).accumulate(true))?;

    let sum = filled(&[1])?;
    stream.run(SumSquares::new(&a.flatten()?, &sum))?;

    let (weight, rstd, grad_weight, grad_x) = (filled(&[300])?, filled(&[800])?, filled(&[300])?, filled(&[800, 300])?);
    stream.run(RmsNormBackward::new(&a, &a, &weight, &rstd, &grad_weight).outputs(Outputs::plain(&grad_x)))?;

    let heads = |count| filled(&[1, 300, count, 16]);
    let (q, k, out, log_sums, grad_q, grad_k, grad_v) =
        (heads(4)?, heads(1)?, heads(4)?, filled(&[1, 4, 300])?, heads(4)?, heads(1)?, heads(1)?);
    stream.run(Attention::new(&q, &k, &k, &out, &log_sums))?;
    stream.run(AttentionBackward::new(&q, &k, &k, &out, &log_sums, &q, &grad_q, &grad_k, &grad_v))?;

    [matmul, sum, grad_weight, grad_x, out, grad_q, grad_k, grad_v]
        .iter()
        .map(|tensor| stream.download(tensor))
        .collect()
}

#[test]
fn any_number_of_threads_gives_the_same_right_bits() {
    let on = |threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(|| results(false));
    let alone = on(1).unwrap();
    for threads in [2, 3, 7] {
        assert!(on(threads).unwrap() == alone, "{threads} threads give other bits than one");
    }
    for (found, expected) in alone.iter().zip(results(true).unwrap()) {
        let largest = fp8_core::amax(&expected);
        assert!(found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() <= 1e-4 * largest));
    }
}
