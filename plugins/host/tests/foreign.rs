//! Memory and streams that belong to somebody else.

mod common;

use std::sync::{Arc, Mutex};

use common::cpu_but;
use fp8_core::DType;
use fp8_core::abi::{self, Add, Buffer, DeviceOptions, Status, View};
use fp8_host::{Backend, ErrorKind};

#[test]
fn wrapped_memory_is_used_in_place_at_any_alignment() {
    let device = Backend::named("cpu").unwrap().open(0, &DeviceOptions::default()).unwrap();
    let mut values = [1.0f32, 2.0, 3.0, 4.0, 5.0];
    let start = values.as_mut_ptr() as u64;
    // SAFETY: both lie in `values`, apart, and the CPU is done when `run` returns.
    let [a, b] =
        [4, 12].map(|at| unsafe { device.wrap(&View::packed(Buffer(start + at), 0, DType::F32, &[2])) }.unwrap());
    assert!(a.view().buffer.0 % 16 == 0 && b.view().buffer.0 % 16 == 0);
    device.stream().run(Add::new(&a, &b, &a)).unwrap();
    drop((a, b));
    assert_eq!((values, device.memory().live), ([1.0, 6.0, 8.0, 4.0, 5.0], 0));

    for (address, dtype, length) in
        [(0, DType::F32, 1), (start, DType(99), 1), (start, DType::F32, 0), (start, DType::E5M2, 1)]
    {
        // SAFETY: each is refused.
        let refusal = unsafe { device.wrap(&View::packed(Buffer(address), 0, dtype, &[length])) }.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Invalid);
    }
}

#[test]
fn a_lent_stream_is_used_and_never_destroyed() {
    static CALLS: Mutex<Vec<(&str, u64)>> = Mutex::new(Vec::new());
    extern "C" fn note<const WAIT: bool>(_: abi::Device, stream: abi::Stream) -> Status {
        CALLS.lock().unwrap().push((if WAIT { "wait" } else { "destroy" }, stream.0));
        Status::OK
    }
    let table = cpu_but!(wait: Some(note::<true>), destroy_stream: Some(note::<false>));
    // SAFETY: the table is the CPU's, whose streams are nothing.
    drop(
        unsafe { Backend::from_table(&table).unwrap().open_on(0, &DeviceOptions::default(), abi::Stream(7)) }.unwrap(),
    );
    assert_eq!(*CALLS.lock().unwrap(), [("wait", 7)]);
}

#[test]
fn a_hosted_device_borrows_its_memory_and_captures_only_what_has_run() {
    let (device, loans) = (Backend::named("cpu").unwrap().open(0, &DeviceOptions::default()).unwrap(), Arc::new(()));
    let [eager, captured] = [false, true].map(|capturing| {
        let loans = Arc::downgrade(&loans);
        let allocate = move |bytes: u64| {
            let mut memory = vec![0u128; bytes as usize / 16];
            Some((Buffer(memory.as_mut_ptr() as u64), (memory, loans.upgrade())))
        };
        // SAFETY: the CPU's streams are nothing, and its memory is the host's.
        unsafe { device.hosted(abi::Stream(7), capturing, allocate) }
    });
    drop(device);
    let double = |device: &fp8_host::Device| {
        let x = device.tensor(DType::F32, &[2])?;
        assert_eq!((Arc::strong_count(&loans), device.memory().held), (2, 0));
        device.stream().upload(&x, &[1.0f32, 2.0])?;
        device.stream().run(Add::new(&x, &x, &x))?;
        device.stream().download::<f32>(&x)
    };
    assert!(double(&captured).unwrap_err().to_string().contains("warm up"));
    assert_eq!([double(&eager).unwrap(), double(&captured).unwrap()], [[2.0, 4.0]; 2]);
    assert_eq!(Arc::strong_count(&loans), 1);
}
