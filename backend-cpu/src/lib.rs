//! The CPU backend of fp8: every op and recipe in both flavors, with real FP8 bytes.
//!
//! It has two paths. The reference path, which [`DeviceOptions::plain`] selects, is each op's formula and nothing else;
//! every backend is checked against it. The default path is threaded and vectorized for the processor that it finds,
//! and its results do not depend on the number of threads (`RAYON_NUM_THREADS`).

mod array;
mod cgroup;
mod copies;
mod documents;
mod groups;
mod machine;
mod reference;
mod simd;

use std::ffi::CStr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{ptr, slice, thread};

use fp8_core::abi::{
    Buffer, DeviceInfo, DeviceOptions, Dispatch, Event, Fill, Name, NormRope, Op, Outputs, Quantize, RopeBackward,
    Stream, View,
};
use fp8_core::{DType, Flavor, ScaleLayout};
use fp8_sdk::{Backend, Error, Result};

use crate::array::Array;
use crate::copies::Copies;
use crate::simd::Isa;

fp8_sdk::register!(Cpu);

/// The processor as a device. `Cpu<true>` keeps to the instructions that every processor has.
pub struct Cpu<const PORTABLE: bool = false> {
    flavor: Flavor,
    /// Absent on the reference path.
    isa: Option<Isa>,
    name: Name,
    opened: Instant,
    /// The number of those that have been made.
    streams: AtomicU64,
    copies: Copies,
}

impl<const PORTABLE: bool> Backend for Cpu<PORTABLE> {
    const NAME: &'static CStr = c"cpu";
    const PRIORITY: i64 = 0;
    const IMPLEMENTS: u32 = 3;

    type Plan = ();

    fn device_count() -> Result<u32> {
        Ok(1)
    }

    fn open(_: u32, options: &DeviceOptions) -> Result<Self> {
        let flavor = if options.flavor == Flavor::FNUZ { Flavor::FNUZ } else { Flavor::OCP };
        let isa = (!options.plain.is_set()).then(|| if PORTABLE { Isa::PORTABLE } else { Isa::detect() });
        let (name, opened) = (Name::new(&machine::processor_name()), Instant::now());
        Ok(Self { flavor, isa, name, opened, streams: AtomicU64::new(0), copies: Copies::default() })
    }

    fn info(&self) -> Result<DeviceInfo> {
        let mut info = DeviceInfo::default();
        info.name = self.name;
        info.architecture = Name::new(self.isa.map_or("reference", Isa::name));
        info.flavor = self.flavor;
        info.scale_layout = ScaleLayout::DENSE;
        (info.host_memory, info.f16_gemm) = (true.into(), true.into());
        (info.total_memory, info.free_memory) = machine::total_and_free_memory();
        Ok(info)
    }

    fn allocate(&self, bytes: u64) -> Result<Buffer> {
        machine::allocate(bytes)
    }

    unsafe fn free(&self, buffer: Buffer, bytes: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { machine::free(buffer, bytes) }
    }

    unsafe fn upload(&self, _: Stream, to: Buffer, offset: u64, from: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { ptr::copy(from.as_ptr(), (to.0 + offset) as *mut u8, from.len()) };
        Ok(())
    }

    unsafe fn download(&self, _: Stream, from: Buffer, offset: u64, to: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { ptr::copy((from.0 + offset) as *const u8, to.as_mut_ptr(), to.len()) };
        Ok(())
    }

    // All but a pinned copy is done when its call returns. So a stream is a number, and an event is the time at which it
    // was recorded.

    fn create_stream(&self) -> Result<Stream> {
        Ok(Stream(self.streams.fetch_add(1, Ordering::Relaxed)))
    }

    unsafe fn destroy_stream(&self, stream: Stream) -> Result<()> {
        self.copies.finish_stream(stream);
        Ok(())
    }

    unsafe fn wait(&self, stream: Stream) -> Result<()> {
        self.copies.finish_stream(stream);
        Ok(())
    }

    unsafe fn record_event(&self, stream: Stream) -> Result<Event> {
        let event = Event(self.opened.elapsed().as_nanos() as u64);
        self.copies.record(stream, event);
        Ok(event)
    }

    unsafe fn destroy_event(&self, _: Event) -> Result<()> {
        Ok(())
    }

    unsafe fn follow_event(&self, _: Stream, event: Event) -> Result<()> {
        self.copies.finish_before(event);
        Ok(())
    }

    unsafe fn elapsed(&self, start: Event, end: Event) -> Result<f64> {
        self.copies.finish_before(end);
        Ok((end.0 as f64 - start.0 as f64) * 1e-9)
    }

    fn allocate_pinned(&self, bytes: u64) -> Result<Buffer> {
        machine::allocate(bytes)
    }

    unsafe fn free_pinned(&self, buffer: Buffer, bytes: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { machine::free(buffer, bytes) }
    }

    unsafe fn upload_pinned(&self, stream: Stream, to: Buffer, offset: u64, from: *const [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copies.queue(stream, from.cast(), (to.0 + offset) as *mut u8, from.len()) };
        Ok(())
    }

    unsafe fn download_pinned(&self, stream: Stream, from: Buffer, offset: u64, to: *mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copies.queue(stream, (from.0 + offset) as *const u8, to.cast(), to.len()) };
        Ok(())
    }

    fn prepare(&self, op: &Op<View>) -> Result<((), u64)> {
        if let Op::NormRope(NormRope { x: heads, table, .. })
        | Op::RopeBackward(RopeBackward { grad_out: heads, table, .. }) = op
            && (self.isa.is_some() || 2 * table.shape[1] < heads.shape[2])
        {
            return Err(Error::unsupported(
                "the threaded path rotates in a pass of its own, and so does a part of a head",
            ));
        }
        if let Op::Quantize(Quantize { requantize, .. }) | Op::Dispatch(Dispatch { requantize, .. }) = op
            && requantize.is_set()
        {
            return Err(Error::unsupported("the CPU dequantizes in a pass of its own"));
        }
        if matches!(op, Op::ThinBackward(_)) {
            return Err(Error::unsupported("the CPU takes those two GEMMs apart"));
        }
        if matches!(op, Op::Gemm(gemm) if gemm.linear != 0.0) {
            return Err(Error::unsupported("the CPU writes a linear term in a pass of its own"));
        }
        if op.has_key_tail() && self.isa.is_some() {
            return Err(Error::unsupported("the threaded path reads each key as one run"));
        }
        let (passes, values) = passes(op, Buffer(0), 0);
        let floats = passes.iter().flatten().filter(|_| self.isa.is_some()).map(simd::workspace_floats).max();
        Ok(((), values + 4 * floats.unwrap_or(0) as u64))
    }

    unsafe fn launch(&self, _: Stream, (): &(), op: &Op<View>, workspace: Option<&View>) -> Result<()> {
        let (buffer, offset, bytes) =
            workspace.map_or((Buffer(0), 0, 0), |view| (view.buffer, view.offset, view.span()));
        let (passes, values) = passes(op, buffer, offset);
        let rest = match bytes.checked_sub(values) {
            None => return Err(Error::failed("the workspace is smaller than the plan asked for")),
            Some(0) => &mut [],
            // SAFETY: the workspace is this launch's alone, and `values` keeps its alignment.
            Some(rest) => unsafe {
                slice::from_raw_parts_mut((buffer.0 + offset + values) as *mut f32, rest as usize / 4)
            },
        };
        for pass in passes.iter().flatten() {
            // SAFETY: the caller's promise; the op is valid, and the arrays end with this call.
            let pass = pass.map(|_, _, view| unsafe { Array::new(view) });
            for dense in groups::split(pass) {
                match self.isa {
                    Some(isa) => simd::run(isa, &dense, rest)?,
                    None => reference::run(&dense)?,
                }
            }
        }
        Ok(())
    }

    unsafe fn simulate_transfer(&self, _: Stream, [from, to]: [&View; 2], _: u32, seconds: f64) -> Result<()> {
        let [source, target] = [from, to].map(|view| (view.buffer.0 + view.offset) as *mut u8);
        let (period, length) = (from.elements() as usize, to.elements() as usize);
        for start in (0..length).step_by(period.max(1)) {
            // SAFETY: the caller's promise.
            unsafe { ptr::copy(source, target.add(start), period.min(length - start)) };
        }
        thread::sleep(Duration::from_secs_f64(seconds));
        Ok(())
    }
}

/// A producer with quantized outputs runs in two passes: it writes its values, and they are quantized. If the caller
/// does not want the values, they go at the start of the workspace. The quantized copy of SwiGLU's input takes a third,
/// and the GEMM that makes that input comes before them all. Its backward pass with `forward` is two producers, unless
/// it has weights. Returns the passes, and the bytes that they take there.
fn passes(op: &Op<View>, workspace: Buffer, offset: u64) -> ([Option<Op<View>>; 4], u64) {
    let (outputs, dtype, shape) = match op {
        Op::Gemm(op) if let Some((matmul, swiglu)) = op.split() => {
            let ([_, values, quantize, quantized], bytes) = passes(&swiglu.into(), workspace, offset);
            return ([Some(matmul.into()), values, quantize, quantized], bytes);
        }
        Op::SwiGluBackward(op) if let Some(forward) = op.forward_alone() => {
            let [([_, a, b, _], first), ([_, c, d, _], second)] =
                [forward.into(), op.forward(None).into()].map(|half| passes(&half, workspace, offset));
            return ([a, b, c, d], first.max(second));
        }
        Op::SwiGluBackward(op) if let Some(grad_weights) = op.grad_weights => {
            let quantized = op.forward.filter(|forward| forward.dtype.is_fp8());
            let plain = quantized.map(|_| View::packed(workspace, offset, op.grad_out.dtype, op.grad_out.dims()));
            let taken = plain.map_or(0, |plain| plain.span().next_multiple_of(256));
            let [first, second] = [op.forward(plain.or(op.forward)), op.forward(None).grad_weights(None)];
            let ([_, Some(unweighted), quantize, _], bytes) = passes(&second.into(), workspace, offset + taken) else {
                unreachable!("a producer writes its values")
            };
            let values = first.outputs(*unweighted.outputs().expect("it is a producer"));
            let transposed = Outputs { transposed: quantized, ..Outputs::default() };
            let forward = plain.map(|plain| Quantize::new(plain).groups(op.groups).outputs(transposed).into());
            return ([Some(Fill::new(grad_weights).into()), Some(values.into()), quantize, forward], taken + bytes);
        }
        Op::CrossEntropy(op) if let Some((loss, quantize)) = op.split() => {
            return ([None, Some(loss.into()), Some(quantize.into()), None], 0);
        }
        Op::RopeBackward(op) => {
            let [tokens, heads, size] = op.grad_out.as_stack();
            (op.outputs, op.grad_out.dtype, [tokens, heads * size])
        }
        Op::RmsNorm(op) => (op.outputs, op.x.dtype, [op.x.shape[0], op.x.shape[1]]),
        Op::RmsNormBackward(op) => (op.outputs, op.x.dtype, [op.x.shape[0], op.x.shape[1]]),
        // Quantized tensors are made of values rounded to BF16 anyway.
        Op::SwiGlu(op) => (op.outputs, DType::BF16, [op.gate_up.shape[0], op.gate_up.shape[1] / 2]),
        Op::SwiGluBackward(op) => (op.outputs, op.grad_out.dtype, [op.gate_up.shape[0], op.gate_up.shape[1]]),
        Op::Dispatch(op) => (op.outputs, op.x.dtype, [op.sources.shape[0], op.x.shape[1]]),
        _ => return ([Some(*op), None, None, None], 0),
    };
    let values = outputs.plain.unwrap_or_else(|| View::packed(workspace, offset, dtype, &shape));
    let quantize = Quantize::new(values).groups(op.output_groups().copied());
    let quantize = outputs.has_images().then(|| quantize.outputs(Outputs { plain: None, ..outputs }).into());
    let bytes = if outputs.plain.is_some() { 0 } else { values.span().next_multiple_of(256) };
    let quantized = if let Op::SwiGlu(op) = op { op.image_alone().map(Op::from) } else { None };
    ([None, Some(op.with_outputs(Outputs::plain(values))), quantize, quantized], bytes)
}

/// Where a producer's first pass writes.
fn plain(outputs: &Outputs<Array>) -> Array {
    outputs.plain.expect("`passes` gives every producer a plain output")
}

/// The factor on attention scores.
fn score_scale(scale: f64, head_size: usize) -> f32 {
    (if scale == 0.0 { 1.0 / (head_size as f64).sqrt() } else { scale }) as f32
}

/// The first key in a sliding `window` that ends with the `last`.
fn window_start(window: u64, last: usize) -> usize {
    if window == 0 { 0 } else { (last + 1).saturating_sub(window as usize) }
}
