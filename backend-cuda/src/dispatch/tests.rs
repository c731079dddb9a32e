//! The plans that `fp8 check` does not see, since another is chosen or its cases are too small.

use fp8_core::abi::{Attention, AttentionBackward, Buffer};
use fp8_core::{DType, Format, Recipe, RoundingNoise, ScaleLayout, round_to_bf16, widen_bf16};
use fp8_sdk::Backend;

use super::*;
use crate::testing::gemms;

fn open() -> (Cuda, Stream) {
    assert!(Cuda::device_count().unwrap() > 0);
    let device = Cuda::open(0, &DeviceOptions::default()).unwrap();
    let stream = device.create_stream().unwrap();
    (device, stream)
}

fn upload(device: &Cuda, stream: Stream, bytes: &[u8]) -> Buffer {
    let buffer = device.allocate(bytes.len() as u64).unwrap();
    // SAFETY: the buffer has that many bytes.
    unsafe { device.upload(stream, buffer, 0, bytes) }.unwrap();
    buffer
}

/// Runs a plan for an op whose views have buffers, and gives the bytes of the `result`.
fn run(device: &Cuda, stream: Stream, (plan, bytes): &(Plan, u64), op: &Op<View>, result: &View) -> Vec<u8> {
    let workspace = View::packed(upload(device, stream, &vec![0xFF; *bytes as usize + 1]), 0, DType::U8, &[*bytes]);
    let mut out = vec![0; result.span() as usize];
    // SAFETY: the plan is for this op, and the workspace is as large as it asks.
    unsafe {
        device.launch(stream, plan, op, Some(&workspace)).unwrap();
        device.download(stream, result.buffer, 0, &mut out).unwrap();
    }
    out
}

/// A matrix like this one, of -1, 0 and 1 with scales of 1 and 2. Sums of those are exact in any order.
fn of_integers(device: &Cuda, stream: Stream, mut view: View, [rows, columns]: [u64; 2], seed: u32) -> View {
    let strides = if view.has_packed_rows() { [columns, 1] } else { [1, rows] };
    view.shape[..2].copy_from_slice(&[rows, columns]);
    view.strides[..2].copy_from_slice(&strides);
    let drawn = |bytes: u64, values: &[Vec<u8>]| {
        let mut all = Vec::new();
        while (all.len() as u64) < bytes {
            all.extend(&values[usize::from(RoundingNoise::new(seed, all.len() as u64).weight) % values.len()]);
        }
        upload(device, stream, &all)
    };
    let format = Format::from_dtype(view.dtype);
    let encode = |x| format.map_or(round_to_bf16(x).to_le_bytes().to_vec(), |format| vec![format.encode(x)]);
    view.buffer = drawn(view.span(), &[-1.0, 0.0, 1.0].map(encode));
    let scales = [1f32, 2.0].map(|scale| scale.to_le_bytes().to_vec());
    view.scales.buffer = if format.is_some() { drawn(view.scale_span(), &scales) } else { Buffer(0) };
    view
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn on_a_gpu_every_number_of_splits_gives_the_whole_gemm() {
    let ((device, stream), [m, n, k]) = (open(), [576, 592, 32768 - 48]);
    for recipe in [Recipe::Bf16, Recipe::Tensorwise, Recipe::Rowwise, Recipe::Blockwise, Recipe::Tilewise] {
        for mut op in gemms(recipe, ScaleLayout::ALIGNED).into_iter().step_by(3) {
            op.a = of_integers(&device, stream, op.a, [m, k], 0);
            op.b = of_integers(&device, stream, op.b, [n, k], 1);
            op.out = of_integers(&device, stream, op.out, [m, n], 2);
            let result = |(plan, seed): (&(Plan, u64), u32)| {
                // Each starts from other values, so that what it leaves unwritten differs.
                let mut op = op;
                op.out = of_integers(&device, stream, op.out, [m, n], seed);
                run(&device, stream, plan, &op.into(), &op.out)
            };
            let plans = device.dispatcher.wgmma_plans(&op).unwrap();
            let results: Vec<_> = plans.iter().zip(3..).map(result).collect();
            let (whole, split_k) = results.split_last().unwrap();
            assert!(split_k.len() > 1 && split_k.iter().all(|sum| sum == whole), "{recipe}: {op:?}");
        }
    }
}

/// Values from -2 to 2.
fn of_noise(device: &Cuda, stream: Stream, shape: [u64; 4], seed: u32) -> View {
    let value = |index| f32::from(RoundingNoise::new(seed, index).weight) / 16384.0 - 2.0;
    let bytes: Vec<_> =
        (0..shape.iter().product()).flat_map(|index| round_to_bf16(value(index)).to_le_bytes()).collect();
    View::packed(upload(device, stream, &bytes), 0, DType::BF16, &shape)
}

/// The worst distance between two heads of this `size`, over the expected one's length. None counts as much shorter than
/// the usual one, as a gradient may cancel.
fn worst_head(found: &[u8], expected: &[u8], size: usize) -> f32 {
    let widen = |bytes: &[u8]| bytes.as_chunks().0.iter().map(|&two| widen_bf16(u16::from_le_bytes(two))).collect();
    let [found, expected]: [Vec<f32>; 2] = [found, expected].map(widen);
    let square = |head: &[f32]| head.iter().map(|x| x * x).sum::<f32>();
    let floor = expected.chunks(size).map(square).sum::<f32>() / (expected.len() / size) as f32 / 100.0;
    let errors = found.chunks(size).zip(expected.chunks(size)).map(|(found, expected)| {
        found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum::<f32>() / square(expected).max(floor)
    });
    errors.max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap().sqrt()
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn on_a_gpu_the_candidates_of_attention_agree_over_many_waves_of_blocks() {
    let (device, stream) = open();
    let starts: &[i32] = &[0, 1, 700, 700, 1024, 2100, 4100, 4200, 4330, 6300, 6300];
    // With the larger scales, later tiles of keys have much higher scores.
    let cases = [(128, 7, 0.0, None), (64, 2, 0.4, None), (128, 14, 0.3, Some(starts)), (64, 7, 0.0, Some(starts))];
    let windowed = [(cases[0], 700), (cases[3], 128u64)];
    for ((size, kv_heads, scale, documents), window) in cases.map(|case| (case, 0)).into_iter().chain(windowed) {
        let [batch, tokens, heads] = [3, 2100, 14];
        let plans = |candidate, op: &_| match device.dispatcher.plans(candidate, op) {
            // An older cuDNN has no backward pass for this length.
            Err(error) if error.to_string().contains("9.15.1") => {
                device.dispatcher.plans(Candidate::Portable, op).unwrap()
            }
            plans => plans.unwrap(),
        };
        let projection = |seed| of_noise(&device, stream, [batch, tokens, heads + 2 * kv_heads, size], seed);
        let split = |all: View| {
            [(0, heads), (heads, kv_heads), (heads + kv_heads, kv_heads)].map(|(first, count)| {
                let mut part = all;
                (part.offset, part.shape[2]) = (2 * first * size, count);
                part
            })
        };
        let [q, k, v] = split(projection(0));
        let [out, grad_out] = [1, 2].map(|seed| of_noise(&device, stream, q.shape, seed));
        let sums =
            View::packed(device.allocate(4 * batch * heads * tokens).unwrap(), 0, DType::F32, &[batch, heads, tokens]);
        let documents = documents.map(|starts| {
            let bytes: Vec<_> = starts.iter().flat_map(|start| start.to_le_bytes()).collect();
            View::packed(upload(&device, stream, &bytes), 0, DType::I32, &[starts.len() as u64])
        });
        // The worst error of a head, in each candidate but the portable one.
        let errors = |result: &dyn Fn(Candidate) -> Vec<u8>| {
            let expected = result(Candidate::Portable);
            let candidates = [Candidate::Wgmma, Candidate::PipelinedAttention, Candidate::Cudnn];
            candidates.map(|candidate| worst_head(&result(candidate), &expected, size as usize))
        };
        // A candidate's gradients come from its own forward pass, which shows that its `log_sum_exp` is right.
        let forward = |candidate| {
            let candidate = if candidate == Candidate::PipelinedAttention { Candidate::Portable } else { candidate };
            let op = Attention::new(q, k, v, out, sums).scale(scale).documents(documents).window(window).into();
            run(&device, stream, &plans(candidate, &op)[0], &op, &out)
        };
        let backward = |candidate| {
            let (_, all) = (forward(candidate), projection(3));
            let [grad_q, grad_k, grad_v] = split(all);
            let op = AttentionBackward::new(q, k, v, out, sums, grad_out, grad_q, grad_k, grad_v);
            let op = op.scale(scale).documents(documents).window(window).into();
            run(&device, stream, &plans(candidate, &op)[0], &op, &all)
        };
        // Where one weight is nearly all, gradients cancel, and cuDNN's are 7% off too.
        for (errors, limit) in [(errors(&forward), 0.01), (errors(&backward), if scale > 0.0 { 0.1 } else { 0.03 })] {
            assert!(
                errors.iter().all(|&error| error < limit),
                "{size}, {kv_heads}, {documents:?}, {window}: {errors:?}"
            );
        }
    }
}
