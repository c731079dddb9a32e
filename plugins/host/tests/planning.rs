//! Dry runs, reserved memory and the profiler.

use fp8_backend_cpu as _;
use fp8_core::abi::{Fill, Gemm, Outputs, SwiGlu};
use fp8_core::{DType, Format, ScaleRule, Scaling, Unit};
use fp8_host::{Backend, Call, Device, Result};

fn cpu() -> Device {
    Backend::auto(&Default::default()).unwrap().device
}

/// Work with temporaries of several sizes, and an op that needs a workspace.
fn step(device: &Device) -> Result<Vec<f32>> {
    let (stream, scaling) = (device.stream(), Scaling { unit: Unit::ROW, rule: ScaleRule::ANY });
    let out = device.tensor(DType::F32, &[24, 24])?;
    for hidden in [64, 200, 32] {
        let (x, image) =
            (device.tensor(DType::BF16, &[24, 2 * hidden])?, device.quantized(Format::E4M3FN, &[24, hidden], scaling)?);
        stream.run(Fill::new(&x).value(1.0))?;
        stream.run(SwiGlu::new(&x).outputs(Outputs { rows: Some(&image), ..Outputs::default() }))?;
        drop(x);
        stream.run(Gemm::new(&image, &image, &out))?;
    }
    stream.download(&out)
}

#[test]
fn a_dry_run_predicts_the_peak_exactly() {
    let device = cpu();
    let dry = device.dry_run();
    assert_eq!(step(&dry).unwrap(), [0.0; 24 * 24]);
    assert_eq!((dry.memory().held, device.memory().allocations), (0, 0));

    let peak = dry.memory().peak;
    device.reserve(peak).unwrap();
    for _ in 0..3 {
        assert!(step(&device).unwrap().iter().all(|&value| value > 1.0));
    }
    let usage = device.memory();
    assert_eq!((usage.peak, usage.held, usage.allocations, usage.live), (peak, peak, 1, 0));

    device.reserve(peak - 256).unwrap();
    step(&device).unwrap();
    assert_eq!(device.memory().allocations, 3);
    device.reserve(0).unwrap();
    assert_eq!(device.memory().held, 0);
}

#[test]
fn a_dry_run_records_what_it_is_asked() {
    let dry = cpu().dry_run();
    step(&dry).unwrap();
    let launches = ["fill", "swiglu", "gemm"].map(Call::Launch).repeat(3);
    assert_eq!(dry.take_calls(), [launches, vec![Call::Download]].concat());
}

#[test]
fn a_profile_sums_the_launches_of_each_shape() {
    let device = cpu();
    device.stream().start_profile();
    step(&device).and(step(&device)).unwrap();
    let times = device.stream().finish_profile().unwrap();
    assert_eq!(times.len(), 9);
    assert!(times.iter().all(|time| time.launches == 2 && time.seconds > 0.0 && time.signature.starts_with(time.name)));
    assert!(times.is_sorted_by(|a, b| a.seconds >= b.seconds));
}
