//! The safe API refuses whatever would reach outside a tensor, and says why.

use std::fmt::Debug;

use fp8_backend_cpu as _;
use fp8_core::abi::{Add, Attention, AttentionBackward, Cast, Fill, Gemm};
use fp8_core::{DType, Format, ScaleRule, Scaling, Unit};
use fp8_host::{Backend, Device, ErrorKind, Result, Tensor};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

const BY_ROW: Scaling = Scaling { unit: Unit::ROW, rule: ScaleRule::ANY };

fn cpu() -> Device {
    Backend::named("CPU").unwrap().open(0, &Default::default()).unwrap()
}

#[track_caller]
fn assert_invalid<T: Debug>(result: Result<T>, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(words), "{error:?}");
}

#[test]
fn views_stay_inside_their_tensor() {
    let device = cpu();
    let x = device.tensor(DType::F32, &[4, 6]).unwrap();
    assert_invalid(x.slice(1, 3..7), "f32[4, 6] cannot be sliced to 3..7 along axis 1");
    assert_invalid(x.slice(2, 0..1), "axis 2");
    assert_invalid(x.slice(0, 2..2), "2..2");
    assert_invalid(x.transpose(0, 2), "swap axes");
    assert_invalid(x.reshape(&[5, 5]), "reshaped");
    assert_invalid(x.slice(1, 0..3).unwrap().flatten(), "reshaped");
    let vector = x.flatten().unwrap();
    assert_eq!([4, 5].map(|length| vector.unfold(length, 10).unwrap().shape()), [[3, 4], [2, 5]]);
    assert_invalid(vector.unfold(4, 3), "runs of 4 that are 3 apart");
    assert_invalid(vector.unfold(25, 30), "unfolded");
    assert_invalid(x.reinterpret(DType::BF16, &[49]), "98 bytes");
    assert_invalid(x.dims::<3>(), "3 axes");
    assert_invalid(device.quantized(Format::E4M3FN, &[4, 6], BY_ROW).unwrap().slice(0, 0..1), "quantized");
    assert_invalid(device.quantized_in(&x, &x, Format::E4M3FN, &[40, 6], BY_ROW), "640 bytes");
    assert_invalid(
        device.quantized_in(&x, &x.bytes().slice(0, 0..24).unwrap(), Format::E4M3FN, &[6, 16], BY_ROW),
        "overlap",
    );
}

#[test]
fn impossible_tensors_are_refused() {
    let device = cpu();
    assert_invalid(device.tensor(DType::F32, &[3, 0]), "[3, 0]");
    assert_invalid(device.tensor(DType::F32, &[usize::MAX, 2]), "2^48");
    assert_invalid(device.tensor(DType::F32, &[1; 5]), "4 axes");
    assert_invalid(device.tensor(DType::E4M3FN, &[4, 4]), "without scales");
    assert_invalid(device.quantized(Format::E4M3FNUZ, &[4, 4], BY_ROW), "computes in ocp");
    assert_eq!(device.tensor(DType::F32, &[1 << 47]).unwrap_err().kind(), ErrorKind::OutOfMemory);
}

#[test]
fn transfers_match_in_type_and_size() {
    let device = cpu();
    let (stream, x) = (device.stream(), device.tensor(DType::F32, &[2, 2]).unwrap());
    assert_invalid(stream.upload(&x, &[0f32; 5]), "5 packed values");
    assert_invalid(stream.download::<i32>(&x), "i32");
    assert_invalid(stream.download::<f32>(&x.transpose(0, 1).unwrap()), "strides");
    assert_invalid(cpu().stream().download::<f32>(&x), "another device");
    assert_invalid(
        device.stream().run(Fill::new(&device.dry_run().tensor(DType::F32, &[1]).unwrap())),
        "another device",
    );
}

#[test]
fn an_op_that_breaks_its_contract_is_named_with_its_shapes() {
    let device = cpu();
    let [a, b, out] = [[3, 4], [5, 6], [3, 5]].map(|shape| device.tensor(DType::BF16, &shape).unwrap());
    assert_invalid(
        device.stream().run(Gemm::new(&a, &b, &out)),
        "gemm(a: bf16[3, 4], b: bf16[5, 6], out: bf16[3, 5]): `b`",
    );
}

#[test]
fn a_key_and_its_tail_are_as_wide_as_a_query() {
    let device = cpu();
    let heads = |size| device.tensor(DType::F32, &[1, 3, 2, size]).unwrap();
    let ([q, k, v, out, grad_q, grad_k, grad_v], sums) =
        ([8, 6, 4, 4, 8, 6, 4].map(heads), device.tensor(DType::F32, &[1, 2, 3]).unwrap());
    let forward = |size| device.stream().run(Attention::new(&q, &k, &v, &out, &sums).k_tail(&heads(size)));
    forward(2).unwrap();
    assert_invalid(forward(4), "`k` must be of the shape");
    assert_invalid(forward(10), "`k_tail` must be narrower");
    let backward = AttentionBackward::new(&q, &k, &v, &out, &sums, &out, &grad_q, &grad_k, &grad_v);
    assert_invalid(device.stream().run(backward.k_tail(&heads(2))), "`grad_k_tail` must be given");
}

#[test]
fn written_views_may_interleave_but_not_overlap() {
    let device = cpu();
    let (stream, x) = (device.stream(), device.tensor(DType::F32, &[4, 4]).unwrap());
    let columns = |range| x.slice(1, range).unwrap();
    stream.run(Cast::new(&columns(0..2), &columns(2..4))).unwrap();
    stream.run(Add::new(&columns(0..2), &columns(2..4), &columns(0..2))).unwrap();
    assert_invalid(stream.run(Cast::new(&columns(0..2), &columns(1..3))), "`from` and `to` overlap");
    assert_invalid(stream.run(Cast::new(&x, &x.transpose(0, 1).unwrap())), "overlap");
    assert_invalid(stream.run(Gemm::new(&x, &x, &x)), "overlap");

    let quantized = device.quantized(Format::E4M3FN, &[2, 16], BY_ROW).unwrap();
    let (row, scales) = (device.quantized(Format::E4M3FN, &[1, 16], BY_ROW).unwrap(), quantized.scales().unwrap());
    assert_invalid(stream.run(Gemm::new(&quantized, &row, &scales.reshape(&[2, 1]).unwrap())), "`a` and `out` overlap");
}

#[test]
fn a_view_keeps_its_memory_and_its_device() {
    let device = cpu();
    let (stream, x) = (device.stream(), device.tensor(DType::F32, &[4]).unwrap());
    stream.upload(&x, &[1f32, 2.0, 3.0, 4.0]).unwrap();
    let tail = x.slice(0, 2..4).unwrap();
    drop((x, device));
    stream.run(Fill::new(&stream.device().tensor(DType::F32, &[4]).unwrap())).unwrap();
    assert_eq!(stream.download::<f32>(&tail).unwrap(), [3.0, 4.0]);
    drop(tail);
    assert_eq!(stream.device().memory().live, 0);
}

/// The byte offset of each element, in row-major order.
fn offsets(tensor: &Tensor) -> Vec<u64> {
    let view = tensor.view();
    view.dims().iter().zip(view.steps()).fold(vec![view.offset], |starts, (&length, &stride)| {
        starts.iter().flat_map(|start| (0..length).map(move |i| start + i * stride * view.dtype.bytes())).collect()
    })
}

type Cut = (Index, Index, Index);

fn cut(tensor: &Tensor, cuts: &[Cut]) -> Tensor {
    cuts.iter().fold(tensor.clone(), |tensor, (axis, start, other)| {
        let (axis, shape) = (axis.index(3), tensor.shape());
        tensor.slice(axis, start.index(shape[axis])..shape[axis]).unwrap().transpose(axis, other.index(3)).unwrap()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_reshape_keeps_every_element_in_place(cuts in prop::collection::vec(any::<Cut>(), 0..3), factor in 1..7usize) {
        thread_local!(static X: Tensor = cpu().tensor(DType::F32, &[4, 6, 6]).unwrap());
        let view = X.with(|x| cut(x, &cuts));
        let reshaped = view.reshape(&[view.elements() / factor, 1, factor]);
        prop_assert!(reshaped.is_ok() || !view.view().is_packed() || !view.elements().is_multiple_of(factor));
        prop_assert!(reshaped.iter().all(|reshaped| offsets(reshaped) == offsets(&view)));
    }

    #[test]
    fn no_overlap_goes_unnoticed(starts: [[Index; 3]; 2], lengths in [1..4usize, 1..4usize, 1..4usize]) {
        thread_local!(static DEVICE: Device = cpu().dry_run());
        let device = DEVICE.with(Device::clone);
        let x = device.tensor(DType::F32, &[4, 5, 6]).unwrap();
        let [from, to] = starts.map(|starts| (0..3).fold(x.clone(), |part, axis| {
            let start = starts[axis].index(x.shape()[axis] - lengths[axis] + 1);
            part.slice(axis, start..start + lengths[axis]).unwrap()
        }));
        let overlap = offsets(&from).iter().any(|offset| offsets(&to).contains(offset));
        prop_assert_eq!(device.stream().run(Cast::new(&from, &to)).is_err(), overlap);
    }
}
