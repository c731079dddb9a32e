//! The sizes that a plugin replies with are checked before anything is done with them.

mod common;

use std::cell::Cell;
use std::ffi::c_void;

use common::{CPU, cpu_but};
use fp8_core::DType;
use fp8_core::abi::{self, Fill, OpCode, Plan, Status};
use fp8_host::{Backend, ErrorKind};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

thread_local!(static REPLY: Cell<u64> = const { Cell::new(0) });

unsafe extern "C" fn device_count(count: *mut u32) -> Status {
    // SAFETY: the host gives a place for the result.
    unsafe { count.write(REPLY.get() as u32) };
    Status::OK
}

unsafe extern "C" fn prepare(
    device: abi::Device,
    op: OpCode,
    arguments: *const c_void,
    plan: *mut Plan,
    workspace: *mut u64,
) -> Status {
    // SAFETY: the host's promises, handed on.
    unsafe {
        let status = CPU.prepare.unwrap()(device, op, arguments, plan, workspace);
        workspace.write(REPLY.get());
        status
    }
}

fn replying(number: u64) -> Backend {
    REPLY.set(number);
    // SAFETY: the table keeps the contract.
    unsafe { Backend::from_table(&cpu_but!(device_count: Some(device_count), prepare: Some(prepare))) }.unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn an_absurd_number_of_devices_is_refused(count: u32, shift in 0..32u32) {
        let expected = if count >> shift <= 1024 { Ok(count >> shift) } else { Err(ErrorKind::BadPlugin) };
        prop_assert_eq!(replying((count >> shift).into()).device_count().map_err(|error| error.kind()), expected);
    }

    #[test]
    fn an_absurd_workspace_is_refused_without_allocating(bytes: u64, shift in 0..26u32) {
        let device = replying((bytes >> shift).max((1 << 38) + 65)).open(0, &Default::default()).unwrap();
        let tensor = device.tensor(DType::F32, &[4]).unwrap();
        let before = device.memory().allocations;
        let error = device.stream().run(Fill::new(&tensor)).unwrap_err();
        prop_assert!(error.kind() == ErrorKind::BadPlugin && error.to_string().contains("workspace"), "{error}");
        prop_assert_eq!(device.memory().allocations, before);
    }
}
