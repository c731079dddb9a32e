//! Checks a candidate kernel for a GEMM or attention against the CPU's reference, for chips on which it has never run.

use std::collections::HashMap;
use std::sync::Mutex;

use fp8_backend_cpu::Cpu;
use fp8_core::abi::{Access, Attention, AttentionBackward, Buffer, DeviceOptions, Gemm, Op, View};
use fp8_core::{DType, Format, RoundingNoise, Unit, round_to_bf16, widen_bf16};
use fp8_sdk::{Backend, Error, Result};

use crate::scratch::Scratch;
use crate::setting::Setting;
use crate::{Grouping, lock};

/// How far a result may be off, as a share of the root mean square of them all. A wrong layout is off by about 1.
const TOLERANCE: f32 = 0.1;
/// A group of one tile, an empty one, and one of two.
const GROUPS: [i32; 6] = [0, 128, 128, 0, 128, 256];
/// Two documents in [`TOKENS`], and an unused entry.
const DOCUMENTS: [i32; 4] = [0, 70, TOKENS as i32, TOKENS as i32];
const TOKENS: u64 = 200;
/// For attention whose sequences are whole tiles, which is all that some libraries take.
const WHOLE_TILES: u64 = 256;

/// Runs a miniature of `op`, with its types, scales and orientations, by each plan that `prepare` makes for it. If any
/// results differ from the CPU's, it warns and answers "unsupported". The outcome is remembered for each `candidate` and
/// `setting`.
///
/// # Safety
/// `prepare` returns plans of this device for the op that it is given, each with the bytes of its workspace.
pub(crate) unsafe fn self_check<B: Backend>(
    device: &B,
    setting: &Setting,
    candidate: &str,
    op: &Op<View>,
    prepare: impl Fn(&Op<View>) -> Result<Vec<(B::Plan, u64)>>,
) -> Result<()> {
    static WARNED: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let Some(small) = miniature(op) else { return Ok(()) };
    let difference = setting.remembered(&format!("self-check {candidate} {small:?}"), || {
        let mut options = DeviceOptions::default();
        (options.plain, options.flavor) = (true.into(), device.info()?.flavor);
        let (cpu, mut contents) = (<Cpu>::open(0, &options)?, Contents::of(&small));
        // SAFETY: the caller's promise, and the CPU's own plans.
        unsafe {
            if let Op::AttentionBackward(op) = &small {
                let forward = Attention::new(op.q, op.k, op.v, op.out, op.log_sum_exp);
                let forward = forward.scale(op.scale).documents(op.documents).into();
                contents = contents.after(&cpu, &cpu.prepare(&forward)?, &forward)?;
            }
            let expected = contents.after(&cpu, &cpu.prepare(&small)?, &small)?;
            // The real op was accepted, so the user is to hear that it runs on another kernel.
            let plans = prepare(&small)
                .map_err(|refusal| Error::failed(format!("{candidate} cannot be checked: {refusal}")))?;
            for plan in &plans {
                if let Some(difference) = contents.after(device, plan, &small)?.difference(&expected, &small) {
                    return Ok(difference.into_bytes());
                }
            }
            Ok(Vec::new())
        }
    })?;
    if difference.is_empty() {
        return Ok(());
    }
    let (what, how) = (format!("{} by {candidate}", op.name()), String::from_utf8_lossy(&difference));
    let refusal = Error::unsupported(format!("{what} failed its self-check on {}: {how}", setting.machine));
    let mut warned = lock(&WARNED);
    if !warned.contains(&what) {
        eprintln!("warning: {refusal}; what fails is not used");
        warned.push(what);
    }
    Err(refusal)
}

/// Each view's buffer is a number of its own, and stands for its entry in [`Contents`].
fn miniature(op: &Op<View>) -> Option<Op<View>> {
    let table = |_| View::packed(Buffer(0), 0, DType::I32, &[DOCUMENTS.len() as u64]);
    let small: Op<View> = match op {
        Op::Gemm(op) => small_gemm(op).into(),
        Op::Attention(op) if op.positions.is_none() => {
            let [q, k, v, out, log_sum_exp] = small_heads(&op.q, &op.v, op.documents.is_some());
            Attention::new(q, k, v, out, log_sum_exp).scale(op.scale).documents(op.documents.map(table)).into()
        }
        Op::AttentionBackward(op) => {
            let [q, k, v, out, log_sum_exp] = small_heads(&op.q, &op.v, op.documents.is_some());
            AttentionBackward::new(q, k, v, out, log_sum_exp, out, q, k, v)
                .scale(op.scale)
                .documents(op.documents.map(table))
                .into()
        }
        _ => return None,
    };
    let mut number = 0;
    Some(small.map(|_, _, &(mut view)| {
        number += 2;
        (view.buffer, view.scales.buffer) = (Buffer(number), Buffer(if view.dtype.is_fp8() { number + 1 } else { 0 }));
        view
    }))
}

fn small_gemm(op: &Gemm<View>) -> Gemm<View> {
    let ([_, m, n], k, grouping) = (op.out.as_stack(), op.a.shape[1], Grouping::of(op));
    // Sizes that are no multiple of 8 take other code.
    let m = if grouping == Grouping::Rows { 384 } else { 144 + m % 8 };
    let (n, k) = (144 + n % 8, if grouping == Grouping::K { 384 } else { 272 + k % 8 });
    let like = |view: &View, [rows, columns]: [u64; 2]| {
        let (transposed, last) = (!view.has_packed_rows(), view.rank as usize - 1);
        let shape = if transposed { [3, columns, rows] } else { [3, rows, columns] };
        let mut small = View::packed(Buffer(0), 0, view.dtype, &shape[2 - last..]);
        if transposed {
            small.shape.swap(last - 1, last);
            small.strides.swap(last - 1, last);
        }
        small.scales = view.signature().scales;
        small
    };
    let mut small = *op;
    (small.a, small.b, small.out) = (like(&op.a, [m, k]), like(&op.b, [n, k]), like(&op.out, [m, n]));
    small.addend = op.addend.map(|_| small.out);
    small.groups = op.groups.map(|_| View::packed(Buffer(0), 0, DType::I32, &[3, 2]));
    small
}

/// The views of attention's forward pass, with the sizes of these queries' and values' heads.
fn small_heads(q: &View, v: &View, has_documents: bool) -> [View; 5] {
    let tokens = if q.shape[1].is_multiple_of(128) && !has_documents { WHOLE_TILES } else { TOKENS };
    let heads = |count, like: &View| View::packed(Buffer(0), 0, like.dtype, &[1, tokens, count, like.shape[3]]);
    [heads(2, q), heads(1, q), heads(1, v), heads(2, v), View::packed(Buffer(0), 0, DType::F32, &[1, 2, tokens])]
}

/// The bytes of each buffer of a miniature.
struct Contents(HashMap<Buffer, Vec<u8>>);

impl Contents {
    fn of(op: &Op<View>) -> Self {
        let mut buffers = HashMap::new();
        op.map(|_, _, view| {
            let noise = |index: u64| RoundingNoise::new(view.buffer.0 as u32, index).weight;
            let (line, length) = (view.steps().iter().rev().nth(1).map_or(1, |&stride| stride), view.as_stack()[2]);
            let element = |index: u64| {
                let value = f32::from(noise(index)) / 32768.0 - 1.0;
                match (view.dtype, Format::from_dtype(view.dtype)) {
                    (_, Some(format)) => vec![if index % line < length { format.encode(value) } else { 0 }],
                    (DType::I32, _) if view.rank == 1 => DOCUMENTS[index as usize].to_le_bytes().to_vec(),
                    (DType::I32, _) => GROUPS[index as usize].to_le_bytes().to_vec(),
                    (DType::BF16, _) => round_to_bf16(2.0 * value).to_le_bytes().to_vec(),
                    _ => value.to_le_bytes().to_vec(),
                }
            };
            buffers.insert(view.buffer, (0..view.span() / view.dtype.bytes()).flat_map(element).collect());
            buffers.insert(view.scales.buffer, scales(view, noise));
        });
        Self(buffers)
    }

    /// The contents once `op` has run on a copy of them.
    ///
    /// # Safety
    /// The device prepared `plan` for `op`, whose buffers are among these.
    unsafe fn after<B: Backend>(&self, device: &B, plan: &(B::Plan, u64), op: &Op<View>) -> Result<Self> {
        let (mut scratch, mut after) = (Scratch::new(device)?, self.0.clone());
        let copies = self.0.iter().map(|(&number, bytes)| Ok((number, scratch.allocate(0, bytes)?)));
        let copies = copies.collect::<Result<HashMap<_, _>>>()?;
        let op = op.map(|_, _, &(mut view)| {
            view.buffer = copies[&view.buffer];
            view.scales.buffer = if view.dtype.is_fp8() { copies[&view.scales.buffer] } else { Buffer(0) };
            view
        });
        // SAFETY: the caller's promise, and each copy is as large as its contents.
        unsafe {
            scratch.run(plan, &op)?;
            after.iter_mut().try_for_each(|(number, to)| device.download(scratch.stream, copies[number], 0, to))?;
        }
        Ok(Self(after))
    }

    fn difference(&self, expected: &Self, op: &Op<View>) -> Option<String> {
        let mut first = None;
        op.map(|name, access, view| {
            let [found, expected] = [self, expected].map(|contents| contents.floats(view));
            let usual = (expected.iter().map(|value| value * value).sum::<f32>() / expected.len() as f32).sqrt();
            let agrees = |i: usize| (found[i] - expected[i]).abs() <= TOLERANCE * (usual + expected[i].abs() / 4.0);
            if let Some(i) = (0..found.len()).find(|&i| access == Access::Write && !agrees(i)) {
                first
                    .get_or_insert(format!("element {i} of `{name}` is {}, and the CPU has {}", found[i], expected[i]));
            }
        });
        first
    }

    fn floats(&self, view: &View) -> Vec<f32> {
        let bytes = &self.0[&view.buffer];
        match view.dtype {
            DType::BF16 => bytes.as_chunks().0.iter().map(|&bits| widen_bf16(u16::from_le_bytes(bits))).collect(),
            _ => bytes.as_chunks().0.iter().map(|&bits| f32::from_le_bytes(bits)).collect(),
        }
    }
}

/// Powers of two from 1/2 to 4. The third stretch of a scale block that spans a group repeats the second, as they are
/// one group.
fn scales(view: &View, noise: impl Fn(u64) -> u16) -> Vec<u8> {
    let (grid, unit, [matrices, ..]) = (view.scale_grid(), view.scales.scaling.unit, view.as_stack());
    let (size, mut bytes) = (view.scales.dtype().bytes() as usize, vec![0; view.scale_span() as usize]);
    let count = if view.dtype.is_fp8() { matrices * grid.rows * grid.columns } else { 0 };
    for scale in 0..count {
        let (matrix, row, column) =
            (scale / grid.columns / grid.rows, scale / grid.columns % grid.rows, scale % grid.columns);
        let (down, across) = unit.containing(row * u64::from(grid.unit.rows), column * u64::from(grid.unit.columns));
        let merged = |index: u64, size: u32| if size == Unit::GROUP { index.min(1) } else { index };
        let number = (matrix * grid.rows + merged(down, unit.rows)) * grid.columns + merged(across, unit.columns);
        let bits = u32::from(126 + noise(!number) % 4) << if size == 4 { 23 } else { 0 };
        let place = (matrix * grid.len + grid.index(row, column)) as usize;
        bytes[place * size..][..size].copy_from_slice(&bits.to_le_bytes()[..size]);
    }
    bytes
}
