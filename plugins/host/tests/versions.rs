//! Hosts and plugins of different minor versions work together.
//!
//! The other version is played by a table that stands between this host and the CPU backend, and hands on each op as
//! that version would have written it.

mod common;

use std::cell::Cell;
use std::ffi::c_void;
use std::slice;

use common::{CPU, cpu_but};
use fp8_core::abi::{self, CrossEntropy, Fill, Gemm, OpCode, Outputs, Plan, Status, View};
use fp8_core::{DType, Format, ScaleRule, Scaling, Unit};
use fp8_host::{Backend, ErrorKind, Result};

/// Changes an op's number, and its argument struct as 8-byte words.
type Rewrite = fn(&mut OpCode, &mut Vec<u64>);

thread_local!(static REWRITE: Cell<Rewrite> = const { Cell::new(|_, _| ()) });

unsafe fn rewritten(mut code: OpCode, arguments: *const c_void) -> (OpCode, Vec<u64>) {
    let words = arguments.cast::<u64>();
    // SAFETY: an argument struct starts with its size.
    let mut words = unsafe { slice::from_raw_parts(words, *words as usize / 8) }.to_vec();
    REWRITE.get()(&mut code, &mut words);
    words[0] = 8 * words.len() as u64;
    (code, words)
}

unsafe extern "C" fn prepare(
    device: abi::Device,
    op: OpCode,
    arguments: *const c_void,
    plan: *mut Plan,
    bytes: *mut u64,
) -> Status {
    // SAFETY: the host's promises, handed on.
    unsafe {
        let (op, words) = rewritten(op, arguments);
        CPU.prepare.unwrap()(device, op, words.as_ptr().cast(), plan, bytes)
    }
}

unsafe extern "C" fn launch(
    device: abi::Device,
    stream: abi::Stream,
    plan: Plan,
    op: OpCode,
    arguments: *const c_void,
    workspace: *const View,
) -> Status {
    // SAFETY: the host's promises, handed on.
    unsafe {
        let (op, words) = rewritten(op, arguments);
        CPU.launch.unwrap()(device, stream, plan, op, words.as_ptr().cast(), workspace)
    }
}

/// `[2, 2] [2, 2]ᵀ + 2`, and the number of ops that were lowered on the way.
fn gemm_through(rewrite: Rewrite) -> Result<(f32, u64)> {
    REWRITE.set(rewrite);
    // SAFETY: the table keeps the contract.
    let backend = unsafe { Backend::from_table(&cpu_but!(prepare: Some(prepare), launch: Some(launch))) }?;
    let device = backend.open(0, &Default::default())?;
    let (stream, x, out) = (
        device.stream().with_cpu_fallback(false),
        device.tensor(DType::F32, &[1, 2])?,
        device.tensor(DType::F32, &[1, 1])?,
    );
    stream.run(Fill::new(&x).value(2.0))?;
    stream.run(Gemm::new(&x, &x, &out).addend(&x.slice(1, 0..1)?))?;
    Ok((stream.download_f32(&out)?[0], stream.detours().lowered))
}

#[test]
fn a_newer_host_is_served_while_its_new_fields_are_absent() {
    assert_eq!(gemm_through(|_, words| words.extend([0, 0])).unwrap(), (10.0, 0));
}

#[test]
fn a_newer_hosts_fields_and_ops_are_refused_and_never_ignored() {
    assert_eq!(gemm_through(|_, words| words.extend([0, 1])).unwrap_err().kind(), ErrorKind::Unsupported);
    assert_eq!(gemm_through(|code, _| code.0 += 1000).unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
fn a_fusion_that_an_older_plugin_does_not_know_is_lowered() {
    // The addend moves to the end, where this version has no field.
    let rewrite: Rewrite = |code, words| {
        let fields = abi::OPS.iter().find(|op| op.code == *code).unwrap().fields;
        if let Some(position) = fields.iter().position(|field| field.name == "addend") {
            let addend = std::mem::take(&mut words[1 + position]);
            words.push(addend);
        }
    };
    assert_eq!(gemm_through(rewrite).unwrap(), (10.0, 1));
}

#[test]
fn a_plugin_is_asked_for_nothing_newer_than_it_implements() {
    let lowered = |implements: u64| -> Result<u64> {
        // SAFETY: the table keeps the contract.
        let device = unsafe { Backend::from_table(&cpu_but!(implements: implements)) }?.open(0, &Default::default())?;
        let (stream, one) = (device.stream().with_cpu_fallback(false), || device.tensor(DType::F32, &[1]));
        let (logits, targets) = (device.tensor(DType::F32, &[1, 16])?, device.tensor(DType::I32, &[1])?);
        let (losses, scale) = (one()?, one()?);
        [&logits, &targets, &scale].into_iter().try_for_each(|input| stream.run(Fill::new(input)))?;
        let gradient = device.quantized(Format::E4M3FN, &[1, 16], Scaling { unit: Unit::ROW, rule: ScaleRule::ANY })?;
        let outputs = Outputs { rows: Some(&gradient), ..Outputs::default() };
        stream.run(CrossEntropy::new(&logits, &targets, &losses).gradient_scale(&scale).outputs(outputs))?;
        Ok(stream.detours().lowered)
    };
    assert_eq!([0, 2, 3].map(|implements| lowered(implements).unwrap()), [1, 1, 0]);
}

#[test]
fn an_older_hosts_shorter_structs_are_served() {
    let rewrite: Rewrite = |_, words| while words.pop_if(|last| *last == 0).is_some() {};
    assert_eq!(gemm_through(rewrite).unwrap(), (10.0, 0));
}

#[test]
fn a_newer_plugins_longer_table_is_read() {
    #[repr(C)]
    struct Longer(abi::Backend, [usize; 3]);
    let table = Longer(cpu_but!(minor: abi::MINOR + 1, size: size_of::<Longer>() as u64), [1; 3]);
    // SAFETY: the table is as long as it says.
    let backend = unsafe { Backend::from_table((&raw const table).cast()) }.unwrap();
    assert_eq!((backend.name(), backend.device_count().unwrap()), ("cpu", 1));
}

#[test]
fn a_table_with_parts_missing_is_refused() {
    // SAFETY: what these tables lack is found before it is used.
    let refusal = |table: abi::Backend| unsafe { Backend::from_table(&table) }.unwrap_err().to_string();
    assert!(refusal(cpu_but!(size: 24)).contains("24 bytes"));
    assert!(refusal(cpu_but!(wait: None)).contains("lacks `wait`"));
    assert!(refusal(cpu_but!(name: std::ptr::null())).contains("no name"));
}
