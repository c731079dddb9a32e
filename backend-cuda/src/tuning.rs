//! Times several ways to run one op on scratch memory.

use cudarc::driver::sys;
use fp8_core::DType;
use fp8_core::abi::{Buffer, Op, Stream, View};
use fp8_sdk::Result;

use crate::driver::{Check, returned};

const ROUNDS: usize = 5;
/// The driver's own stream, which orders itself with the plain copies below.
const STREAM: Stream = Stream(0);

/// Device memory and events that are released together.
#[derive(Default)]
struct Scratch {
    buffers: Vec<u64>,
    events: Vec<sys::CUevent>,
}

impl Scratch {
    fn allocate(&mut self, bytes: u64) -> Result<u64> {
        // SAFETY: the call writes its result.
        let buffer = unsafe { returned("allocate", |made| sys::cuMemAlloc_v2(made, bytes.max(1) as usize)) }?;
        self.buffers.push(buffer);
        Ok(buffer)
    }

    /// The view on memory of its own, with scales of one. The values are scrambled, as speed depends on them.
    fn stand_in(&mut self, view: &View) -> Result<View> {
        let (mut view, bytes) = (view.signature(), view.offset % 16 + view.span());
        view.buffer = Buffer(self.allocate(bytes)?);
        // Without its second bit from the top, a byte is part of a number below 2 in every type.
        let scrambled = |index: u64| (index.wrapping_mul(index).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as u8 & 0xBF;
        let block: Vec<u8> = (0..bytes.min(65_521 * 4)).map(scrambled).collect();
        // SAFETY: every range is inside an allocation made here.
        unsafe {
            sys::cuMemcpyHtoD_v2(view.buffer.0, block.as_ptr().cast(), block.len()).check("upload")?;
            let mut done = block.len() as u64;
            while done < bytes {
                sys::cuMemcpyDtoD_v2(view.buffer.0 + done, view.buffer.0, done.min(bytes - done) as usize)
                    .check("copy")?;
                done *= 2;
            }
            if view.dtype.is_fp8() {
                view.scales.buffer = Buffer(self.allocate(view.scale_span())?);
                sys::cuMemsetD32_v2(view.scales.buffer.0, 1f32.to_bits(), view.scale_span() as usize / 4)
                    .check("fill")?;
            }
        }
        Ok(view)
    }

    fn mark(&mut self) -> Result<()> {
        // SAFETY: the first call writes its result.
        unsafe {
            let event = returned("make an event", |made| sys::cuEventCreate(made, 0))?;
            self.events.push(event);
            sys::cuEventRecord(event, std::ptr::null_mut()).check("record an event")
        }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: each was made here, and the queued work is over before any is released.
        unsafe {
            sys::cuStreamSynchronize(std::ptr::null_mut());
            self.events.iter().for_each(|&event| _ = sys::cuEventDestroy_v2(event));
            self.buffers.iter().for_each(|&buffer| _ = sys::cuMemFree_v2(buffer));
        }
    }
}

/// The median seconds of each of `count` candidates. They take turns, so that all meet the same clock speeds.
///
/// `launch` gets a candidate's index, and the op and a workspace on live memory. The op must read no indices.
pub(crate) fn race(
    op: &Op<View>,
    workspace_bytes: u64,
    count: usize,
    launch: impl Fn(usize, Stream, &Op<View>, &View) -> Result<()>,
) -> Result<Vec<f32>> {
    let mut scratch = Scratch::default();
    let op = op.try_map(|_, _, view| scratch.stand_in(view))?;
    let workspace = View::packed(Buffer(scratch.allocate(workspace_bytes)?), 0, DType::U8, &[workspace_bytes]);
    (0..count).try_for_each(|candidate| launch(candidate, STREAM, &op, &workspace))?;
    scratch.mark()?;
    for turn in 0..ROUNDS * count {
        launch(turn % count, STREAM, &op, &workspace)?;
        scratch.mark()?;
    }
    let mut times = vec![Vec::new(); count];
    for (turn, pair) in scratch.events.windows(2).enumerate() {
        // SAFETY: both events are recorded, and the second call writes its result.
        times[turn % count].push(unsafe {
            sys::cuEventSynchronize(pair[1]).check("finish its work")?;
            returned("time two events", |time| sys::cuEventElapsedTime_v2(time, pair[0], pair[1]))? / 1e3
        });
    }
    Ok(times.iter_mut().map(|times| *times.select_nth_unstable_by(ROUNDS / 2, f32::total_cmp).1).collect())
}
