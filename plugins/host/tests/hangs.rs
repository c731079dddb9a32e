//! A call that could wait for a dead rank is seen to be in progress.

mod common;

use std::cell::RefCell;
use std::ffi::c_void;

use common::{CPU, cpu_but};
use fp8_core::DType;
use fp8_core::abi::{self, Buffer, Event, Fill, OpCode, Plan, Status};
use fp8_host::{Backend, Device};

thread_local! {
    static DEVICE: RefCell<Option<Device>> = const { RefCell::new(None) };
    static SEEN: RefCell<Vec<(&'static str, Option<u64>)>> = const { RefCell::new(Vec::new()) };
}

/// The CPU's functions, which first note what a watching thread would see.
macro_rules! noting {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {{
        $(unsafe extern "C" fn $name($($argument: $type),*) -> Status {
            let seen = DEVICE.with_borrow(|device| device.as_ref().and_then(Device::call_in_progress));
            SEEN.with_borrow_mut(|all| all.push((stringify!($name), seen)));
            // SAFETY: the host's promises, handed on.
            unsafe { CPU.$name.unwrap()($($argument),*) }
        })*
        cpu_but!($($name: Some($name)),*)
    }};
}

#[test]
fn each_call_that_may_wait_has_a_number_of_its_own() {
    let table = noting! {
        allocate(device: abi::Device, bytes: u64, buffer: *mut Buffer);
        prepare(device: abi::Device, op: OpCode, arguments: *const c_void, plan: *mut Plan, workspace: *mut u64);
        elapsed(device: abi::Device, start: Event, end: Event, seconds: *mut f64);
        wait(device: abi::Device, stream: abi::Stream);
        free(device: abi::Device, buffer: Buffer, bytes: u64);
    };
    // SAFETY: the table keeps the contract.
    let device = unsafe { Backend::from_table(&table) }.unwrap().open(0, &Default::default()).unwrap();
    DEVICE.set(Some(device.clone()));
    let (stream, tensor) = (device.stream(), device.tensor(DType::F32, &[4]).unwrap());
    let start = stream.event().unwrap();
    stream.run(Fill::new(&tensor)).unwrap();
    stream.event().unwrap().seconds_since(&start).unwrap();
    drop(tensor);
    device.reserve(0).unwrap();
    DEVICE.set(None);

    let (names, numbers): (Vec<_>, Vec<_>) = SEEN.take().into_iter().unzip();
    assert_eq!(names, ["allocate", "prepare", "elapsed", "wait", "free"]);
    assert!(numbers[0].is_some() && numbers.is_sorted_by(|a, b| a < b), "{numbers:?}");
    assert_eq!(device.call_in_progress(), None);
}
