//! The collectives of all groups have one order on a device, without which NCCL may deadlock.

use std::cell::RefCell;

use fp8_backend_cpu::Cpu;
use fp8_core::DType;
use fp8_core::abi::{self, Event, Piece, Reduction, Status, Stream, View};
use fp8_host::{Backend, Ranks};
use fp8_sdk::{Collectives, Result};

/// For each stream and event, the number of collectives that it is known to come after.
#[derive(Default)]
struct Timeline {
    streams: Vec<usize>,
    events: Vec<usize>,
    /// The same for each collective.
    collectives: Vec<usize>,
}

thread_local!(static TIMELINE: RefCell<Timeline> = RefCell::default());

unsafe extern "C" fn create_stream(_: abi::Device, made: *mut Stream) -> Status {
    TIMELINE.with_borrow_mut(|timeline| {
        // SAFETY: the host gives a place for the result.
        unsafe { made.write(Stream(timeline.streams.len() as u64)) };
        timeline.streams.push(0);
    });
    Status::OK
}

unsafe extern "C" fn record_event(_: abi::Device, stream: Stream, made: *mut Event) -> Status {
    TIMELINE.with_borrow_mut(|timeline| {
        // SAFETY: the host gives a place for the result.
        unsafe { made.write(Event(timeline.events.len() as u64)) };
        timeline.events.push(timeline.streams[stream.0 as usize]);
    });
    Status::OK
}

unsafe extern "C" fn follow_event(_: abi::Device, stream: Stream, event: Event) -> Status {
    TIMELINE.with_borrow_mut(|Timeline { streams, events, .. }| {
        streams[stream.0 as usize] = streams[stream.0 as usize].max(events[event.0 as usize]);
    });
    Status::OK
}

extern "C" fn ignore<Handle>(_: abi::Device, _: Handle) -> Status {
    Status::OK
}

fn queue(stream: Stream) -> Result<()> {
    TIMELINE.with_borrow_mut(|Timeline { streams, collectives, .. }| {
        collectives.push(streams[stream.0 as usize]);
        streams[stream.0 as usize] = collectives.len();
    });
    Ok(())
}

struct Recorder;

impl Collectives for Recorder {
    type Backend = Cpu;

    fn join(_: &Cpu, _: u32, _: u32, _: &str) -> Result<Self> {
        Ok(Self)
    }
    fn split(&self, _: u32) -> Result<Self> {
        Ok(Self)
    }
    fn ranks(&self) -> usize {
        2
    }
    unsafe fn all_reduce(&self, stream: Stream, _: &View, _: Reduction) -> Result<()> {
        queue(stream)
    }
    unsafe fn reduce_scatter(&self, stream: Stream, _: &View, _: &View, _: &[u64]) -> Result<()> {
        queue(stream)
    }
    unsafe fn all_gather(&self, stream: Stream, _: &View, _: &View, _: &[u64]) -> Result<()> {
        queue(stream)
    }
    unsafe fn all_to_all(&self, stream: Stream, _: (&View, &[Piece]), _: (&View, &[Piece])) -> Result<()> {
        queue(stream)
    }
}

#[test]
fn each_collective_follows_all_earlier_ones_of_any_group() {
    let mut table = fp8_sdk::table_with::<Cpu, Recorder>();
    table.create_stream = Some(create_stream);
    table.destroy_stream = Some(ignore);
    table.record_event = Some(record_event);
    table.follow_event = Some(follow_event);
    table.destroy_event = Some(ignore);
    // SAFETY: the CPU reads nothing from its streams and events.
    let device = unsafe { Backend::from_table(&table) }.unwrap().open(0, &Default::default()).unwrap();
    let matrices = Ranks::join(&device, 0, 2, "").unwrap();
    let [experts, _] = matrices.split(2).unwrap();
    let [share, whole, sent, received] = [1, 2, 1, 1].map(|length| device.tensor(DType::F32, &[length]).unwrap());

    let _gather = matrices.all_gather(Some(&share), &whole, &[1, 1]).unwrap();
    let _exchange = experts.all_to_all(&sent, &[], &received, &[]).unwrap();
    let _scatter = matrices.reduce_scatter(&whole, Some(&share), &[1, 1]).unwrap();
    experts.all_reduce(&sent, Reduction::SUM).unwrap();
    assert_eq!(TIMELINE.with_borrow(|timeline| timeline.collectives.clone()), [0, 1, 2, 3]);
}
