//! Our own kernels on the tensor memory accelerator. This file launches the GEMMs, `sm90_gemm.cu` and `sm100_gemm.cu`.

pub(crate) mod attention;
mod epilogue;
pub(crate) mod split_k;
mod tensor_map;
mod variants;

use std::{mem, ptr};

use cudarc::driver::sys::{self, CUtensorMap};
use fp8_backend_gpu::own::matrix;
use fp8_backend_gpu::{Runtime, address};
use fp8_core::abi::{Gemm, Outputs, Stream, View};
use fp8_sdk::{Error, Result};
use tensor_map::tensor_map;

use crate::counters::Counters;
use crate::driver::{Check, raw};
use crate::modules::{Function, Modules};

/// Of a block of either GEMM.
const THREADS: u32 = 384;

/// Those of all these kernels.
pub(crate) fn sources() -> Vec<&'static str> {
    [variants::SOURCES, &[split_k::SOURCE], &attention::sources()].concat()
}

#[repr(C)]
#[derive(Default)]
struct Scales {
    data: u64,
    matrix_stride: u64,
    step_stride: u64,
    block_stride: u64,
}

impl Scales {
    fn of(view: &View) -> Self {
        let grid = view.scale_grid();
        Self {
            data: view.scales.buffer.0 + view.scales.offset,
            matrix_stride: grid.len,
            step_stride: if grid.unit.columns == 0 { 0 } else { grid.column_stride },
            block_stride: if grid.unit.rows == 0 { 0 } else { grid.row_stride },
        }
    }
}

#[repr(C)]
struct Problem {
    maps: [CUtensorMap; 10],
    scales: [Scales; 5],
    groups: u64,
    counters: u64,
    group_count: u32,
    m: u32,
    n: u32,
    k: u32,
    accumulate: u32,
    rank: u32,
    linear: f32,
    diagonal: f32,
    addend_rows: [u64; 2],
    finishers: u64,
}

/// Which GEMM it is.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Engine {
    Wgmma,
    Tcgen05,
    /// One pair of blocks takes all tiles, and a thread that waits in vain exits. The launch waits to see whether any did.
    Tcgen05OnTrial,
}

impl Engine {
    pub fn workspace_bytes(self) -> u64 {
        if self == Self::Tcgen05OnTrial { 4 } else { 0 }
    }
}

pub(crate) struct TmaGemm {
    pub engine: Engine,
    function: Function,
    multiprocessors: u32,
}

impl TmaGemm {
    pub fn new(modules: &Modules, op: &Gemm<View>, engine: Engine) -> Result<Self> {
        let function = match engine {
            Engine::Wgmma => modules.function("sm90_gemm", variants::sm90(op)?, THREADS)?,
            _ => modules.function("sm100_gemm", variants::sm100(op)?, THREADS)?,
        };
        Ok(Self { engine, function, multiprocessors: modules.geometry().multiprocessors })
    }

    /// # Safety
    /// It was made for this op, whose views and workspace are live device memory, and the stream is live.
    pub unsafe fn launch(&self, stream: Stream, counters: &Counters, op: &Gemm<View>, workspace: u64) -> Result<()> {
        let operand = |view: &View| tensor_map(view, if view.has_packed_rows() { 128 } else { 64 });
        let addend = if op.linear == 0.0 { op.addend.unwrap_or(op.out) } else { op.a };
        let (out, addend) = (tensor_map(&op.out, 16)?, tensor_map(&addend, 128)?);
        let [_, m, n] = op.out.as_stack();
        let Outputs { plain, rows, transposed, .. } = op.outputs;
        // SAFETY: a map is plain bytes, and the kernel reads none that the op lacks.
        let result = |view: Option<View>| view.map_or(Ok(unsafe { mem::zeroed() }), |view| tensor_map(&view, 16));
        let (a, b) = (operand(&op.a)?, operand(&op.b)?);
        let [thin_a, thin_b] = [op.thin_a, op.thin_b].map(|view| view.as_ref().map_or(Ok(a), operand));
        let copies = [Some(op.a), Some(op.b), rows, transposed, op.image];
        let problem = Problem {
            maps: [
                a,
                b,
                out,
                addend,
                result(plain)?,
                result(rows)?,
                result(transposed)?,
                result(op.image)?,
                thin_a?,
                thin_b?,
            ],
            scales: copies.map(|quantized| quantized.as_ref().map(Scales::of).unwrap_or_default()),
            groups: op.groups.as_ref().map_or(0, address),
            // SAFETY: the caller's promise.
            counters: unsafe { counters.of(stream) }?,
            group_count: op.groups.map_or(1, |groups| groups.shape[0] as u32),
            m: m as u32,
            n: n as u32,
            k: op.a.shape[1] as u32,
            accumulate: op.accumulate.is_set().into(),
            rank: op.thin_a.map_or(0, |thin| thin.shape[1] as u32),
            linear: op.linear as f32,
            diagonal: op.diagonal as f32,
            addend_rows: op.addend.as_ref().map_or([0; 2], matrix),
            finishers: if self.engine == Engine::Tcgen05OnTrial { workspace } else { 0 },
        };
        // SAFETY: the caller's promise.
        unsafe {
            if self.engine == Engine::Tcgen05OnTrial {
                return self.try_out(stream, &problem);
            }
            self.function.launch(stream, counters.blocks(self.multiprocessors) / 2 * 2, ptr::from_ref(&problem).cast())
        }
    }

    /// # Safety
    /// As for [`Self::launch`], of which this is the problem.
    unsafe fn try_out(&self, stream: Stream, problem: &Problem) -> Result<()> {
        let mut finishers = 0u32;
        // SAFETY: the caller's promise, and the copy is over before its result is read.
        unsafe {
            sys::cuMemsetD32Async(problem.finishers, 0, 1, raw(stream)).check("clear memory")?;
            self.function.launch(stream, 2, ptr::from_ref(problem).cast())?;
            // A fault ends the context, and so the process.
            sys::cuStreamSynchronize(raw(stream)).check("run its tcgen05 GEMM, which FP8_CUDA_TCGEN05=0 turns off")?;
            sys::cuMemcpyDtoHAsync_v2((&raw mut finishers).cast(), problem.finishers, 4, raw(stream))
                .check("download")?;
            sys::cuStreamSynchronize(raw(stream)).check("finish its work")?;
        }
        match 2 * THREADS - finishers {
            0 => Ok(()),
            lost => Err(Error::unsupported(format!("it would hang, as {lost} of its threads waited in vain"))),
        }
    }
}
