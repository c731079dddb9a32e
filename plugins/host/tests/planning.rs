//! Dry runs, reserved memory and the profiler.

mod common;

use std::ffi::c_void;
use std::sync::Mutex;

use common::{CPU, cpu_but};
use fp8_core::abi::{self, Fill, Gemm, Outputs, SwiGlu};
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
        let (x, quantized) =
            (device.tensor(DType::BF16, &[24, 2 * hidden])?, device.quantized(Format::E4M3FN, &[24, hidden], scaling)?);
        stream.run(Fill::new(&x).value(1.0))?;
        stream.run(SwiGlu::new(&x).outputs(Outputs { rows: Some(&quantized), ..Outputs::default() }))?;
        drop(x);
        stream.run(Gemm::new(&quantized, &quantized, &out))?;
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

#[test]
fn a_device_with_a_largest_allocation_reserves_several() {
    const LIMIT: u64 = 20_000;
    unsafe extern "C" fn info(device: abi::Device, info: *mut abi::DeviceInfo) -> abi::Status {
        // SAFETY: the host's promises, handed on.
        unsafe { (CPU.info.unwrap()(device, info), (*info).max_allocation = LIMIT).0 }
    }
    // SAFETY: the table keeps the contract.
    let backend = unsafe { Backend::from_table(&cpu_but!(info: Some(info))) }.unwrap();
    let device = backend.open(0, &Default::default()).unwrap();
    let dry = device.dry_run();
    step(&dry).unwrap();
    device.reserve(dry.memory().peak).unwrap();
    let reserved = device.memory();
    assert!(reserved.allocations > 1 && reserved.held <= reserved.allocations * LIMIT, "{reserved:?}");
    assert_eq!(step(&device).unwrap(), step(&cpu()).unwrap());
    assert_eq!(device.memory().allocations, reserved.allocations);
    assert!(dry.tensor(DType::U8, &[LIMIT as usize + 1]).is_err_and(|error| error.to_string().contains("at once")));
}

#[test]
fn what_was_prepared_ahead_is_not_prepared_again() {
    static PREPARED: Mutex<Vec<abi::OpCode>> = Mutex::new(Vec::new());
    unsafe extern "C" fn info(device: abi::Device, info: *mut abi::DeviceInfo) -> abi::Status {
        // SAFETY: the host's promises, handed on.
        unsafe { (CPU.info.unwrap()(device, info), (*info).host_memory = false.into()).0 }
    }
    unsafe extern "C" fn prepare(
        device: abi::Device,
        op: abi::OpCode,
        arguments: *const c_void,
        plan: *mut abi::Plan,
        workspace: *mut u64,
    ) -> abi::Status {
        PREPARED.lock().unwrap().push(op);
        // SAFETY: as above.
        unsafe { CPU.prepare.unwrap()(device, op, arguments, plan, workspace) }
    }
    // SAFETY: the table keeps the contract.
    let backend = unsafe { Backend::from_table(&cpu_but!(info: Some(info), prepare: Some(prepare))) };
    let device = backend.unwrap().open(0, &Default::default()).unwrap();
    let prepared = || std::mem::take(&mut *PREPARED.lock().unwrap());

    for ops in [9, 0] {
        device.stream().prepare_ahead(|stream| drop(step(stream.device()).unwrap()));
        assert_eq!(prepared().len(), ops);
    }
    assert!(step(&device).unwrap().iter().all(|&value| value > 1.0));
    assert_eq!(prepared(), []);
}
