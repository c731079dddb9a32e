//! The CPU backend with collectives over threads. Each rank is a thread, and has a channel to every other.
//!
//! All groups of a job share those channels. So ranks that make different calls, or the same ones in another order, get
//! an error where NCCL would hang, and so do those that wait for a rank that has left.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{panic, slice, thread};

use fp8_backend_cpu::Cpu;
use fp8_core::abi::{self, DeviceOptions, Op, Piece, Reduction, View};
use fp8_core::{DType, round_to_bf16, widen_bf16};
use fp8_host::{Backend, Ranks, Stream};
use fp8_sdk::{Collectives, Error, Result};

/// Only ranks that all wait for each other take so long.
const TIMEOUT: Duration = Duration::from_secs(60);

const PLAIN_TABLE: abi::Backend = fp8_sdk::table_with::<Cpu, Group>();

thread_local! {
    /// The ids that this rank has looked up or scored against, each with the number of rows or classes that they choose from.
    pub static IDS: RefCell<Vec<(u64, Vec<i32>)>> = const { RefCell::new(Vec::new()) };
}

unsafe extern "C" fn launch(
    device: abi::Device,
    stream: abi::Stream,
    plan: abi::Plan,
    code: abi::OpCode,
    arguments: *const c_void,
    workspace: *const View,
) -> abi::Status {
    // SAFETY: the ABI's contract for `launch`, and the CPU's buffers are addresses.
    unsafe {
        let chosen = match Op::decode(code, arguments) {
            Ok(Op::Embedding(op)) => Some((op.table.shape[0], op.tokens)),
            Ok(Op::CrossEntropy(op)) => Some((op.logits.shape[1], op.targets)),
            _ => None,
        };
        if let Some((choices, ids)) = chosen {
            let ids = slice::from_raw_parts((ids.buffer.0 + ids.offset) as *const i32, ids.elements() as usize);
            IDS.with_borrow_mut(|all| all.push((choices, ids.into())));
        }
        PLAIN_TABLE.launch.unwrap()(device, stream, plan, code, arguments, workspace)
    }
}

/// Runs `work` as each of `count` ranks, and gives their results in order. If one panics, so does this.
pub fn on_ranks<T: Send>(count: usize, work: impl Fn(&Stream) -> T + Sync) -> Vec<T> {
    static JOBS: AtomicU64 = AtomicU64::new(0);
    static TABLE: abi::Backend = {
        let mut table = PLAIN_TABLE;
        table.launch = Some(launch);
        table
    };
    let address = JOBS.fetch_add(1, Ordering::Relaxed).to_string();
    let run = |rank| {
        // SAFETY: the SDK made the table, whose `launch` is still called.
        let device = unsafe { Backend::from_table(&TABLE) }.unwrap().open(0, &DeviceOptions::default()).unwrap();
        let ranks = if count == 1 { Ranks::default() } else { Ranks::join(&device, rank, count, &address).unwrap() };
        work(&device.stream().with_ranks(&ranks))
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|rank| scope.spawn(move || run(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))).collect()
    })
}

struct Message {
    /// The collective and its group.
    call: String,
    bytes: Vec<u8>,
}

/// One rank's ends of the channels to and from each rank of the job.
#[derive(Default)]
struct Channels {
    to: Vec<Sender<Message>>,
    from: Vec<Mutex<Receiver<Message>>>,
}

/// Those of each of `count` ranks, by their number.
fn connect(count: usize) -> BTreeMap<usize, Channels> {
    let mut all = BTreeMap::<_, Channels>::new();
    for source in 0..count {
        for target in 0..count {
            let (sender, receiver) = mpsc::channel();
            all.entry(source).or_default().to.push(sender);
            all.entry(target).or_default().from.push(Mutex::new(receiver));
        }
    }
    all
}

struct Group {
    channels: Arc<Channels>,
    /// The number in the job of each of its ranks.
    members: Vec<usize>,
}

impl Group {
    fn call(&self, collective: &str) -> String {
        format!("{collective} among {:?}", self.members)
    }

    /// It does not wait. That a rank has left shows when it is to be heard from.
    fn send(&self, collective: &str, rank: usize, bytes: &[u8]) {
        let _ = self.channels.to[self.members[rank]].send(Message { call: self.call(collective), bytes: bytes.into() });
    }

    fn receive(&self, collective: &str, rank: usize, length: usize) -> Result<Vec<u8>> {
        let (source, expected) = (self.members[rank], self.call(collective));
        let problem = match self.channels.from[source].lock().unwrap().recv_timeout(TIMEOUT) {
            Ok(Message { call, bytes }) if call == expected && bytes.len() == length => return Ok(bytes),
            Ok(Message { call, bytes }) => format!("sent {} bytes for {call}", bytes.len()),
            Err(mpsc::RecvTimeoutError::Disconnected) => "has left".into(),
            Err(mpsc::RecvTimeoutError::Timeout) => "sends nothing".into(),
        };
        Err(Error::failed(format!("{expected} waits for {length} bytes, and rank {source} {problem}")))
    }

    /// Gives all ranks the same bytes.
    fn broadcast(&self, collective: &str, bytes: &[u8]) {
        (0..self.ranks()).for_each(|rank| self.send(collective, rank, bytes));
    }

    /// As many bytes from each rank, in their order.
    fn receive_from_all(&self, collective: &str, length: usize) -> Result<Vec<Vec<u8>>> {
        (0..self.ranks()).map(|rank| self.receive(collective, rank, length)).collect()
    }
}

impl Collectives for Group {
    type Backend = Cpu;

    fn join(_: &Cpu, rank: u32, ranks: u32, address: &str) -> Result<Self> {
        /// For each address, the channels that no rank has taken yet.
        static WAITING: Mutex<BTreeMap<String, BTreeMap<usize, Channels>>> = Mutex::new(BTreeMap::new());
        let mut waiting = WAITING.lock().unwrap();
        let channels =
            waiting.entry(address.into()).or_insert_with(|| connect(ranks as usize)).remove(&(rank as usize));
        let channels = channels.ok_or_else(|| Error::failed(format!("rank {rank} has joined before")))?;
        Ok(Self { channels: channels.into(), members: (0..ranks as usize).collect() })
    }

    fn split(&self, color: u32) -> Result<Self> {
        let color = color.to_le_bytes();
        self.broadcast("split", &color);
        let colors = self.receive_from_all("split", color.len())?;
        let members = self.members.iter().zip(colors).filter(|(_, theirs)| *theirs == color).map(|(&member, _)| member);
        Ok(Self { channels: self.channels.clone(), members: members.collect() })
    }

    fn ranks(&self) -> usize {
        self.members.len()
    }

    unsafe fn all_reduce(&self, _: abi::Stream, values: &View, how: Reduction) -> Result<()> {
        let collective = format!("all_reduce of {} by {how:?}", values.dtype);
        // SAFETY: the caller's promise.
        let own = unsafe { bytes(values, 0, values.elements()) };
        self.broadcast(&collective, own);
        reduce(&self.receive_from_all(&collective, own.len())?, values.dtype, how, own);
        Ok(())
    }

    unsafe fn reduce_scatter(&self, _: abi::Stream, from: &View, to: &View, counts: &[u64]) -> Result<()> {
        for (rank, start, length) in shares(counts) {
            // SAFETY: the caller's promise.
            self.send("reduce_scatter", rank, unsafe { bytes(from, start, length) });
        }
        // SAFETY: as above.
        let own = unsafe { bytes(to, 0, to.elements()) };
        reduce(&self.receive_from_all("reduce_scatter", own.len())?, to.dtype, Reduction::SUM, own);
        Ok(())
    }

    unsafe fn all_gather(&self, _: abi::Stream, from: &View, to: &View, counts: &[u64]) -> Result<()> {
        // SAFETY: the caller's promise.
        self.broadcast("all_gather", unsafe { bytes(from, 0, from.elements()) });
        for (rank, start, length) in shares(counts) {
            // SAFETY: as above.
            let share = unsafe { bytes(to, start, length) };
            share.copy_from_slice(&self.receive("all_gather", rank, share.len())?);
        }
        Ok(())
    }

    unsafe fn all_to_all(&self, _: abi::Stream, from: (&View, &[Piece]), to: (&View, &[Piece])) -> Result<()> {
        for &Piece { rank, start, length } in from.1 {
            // SAFETY: the caller's promise.
            self.send("all_to_all", rank as usize, unsafe { bytes(from.0, start, length) });
        }
        for &Piece { rank, start, length } in to.1 {
            // SAFETY: as above.
            let piece = unsafe { bytes(to.0, start, length) };
            piece.copy_from_slice(&self.receive("all_to_all", rank as usize, piece.len())?);
        }
        Ok(())
    }
}

/// The rank, first element and length of shares that lie one after another.
fn shares(counts: &[u64]) -> impl Iterator<Item = (usize, u64, u64)> {
    (0..counts.len()).map(|rank| (rank, counts[..rank].iter().sum(), counts[rank]))
}

/// # Safety
/// The view is a live vector of the CPU with these elements, which nothing else uses meanwhile.
unsafe fn bytes<'a>(view: &View, start: u64, length: u64) -> &'a mut [u8] {
    if length == 0 {
        return &mut [];
    }
    let address = view.buffer.0 + view.offset + start * view.dtype.bytes();
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts_mut(address as *mut u8, (length * view.dtype.bytes()) as usize) }
}

/// In the order of the ranks, so that all get the same bits. BF16 is summed in f32 and rounded once.
fn reduce(terms: &[Vec<u8>], dtype: DType, how: Reduction, results: &mut [u8]) {
    for (index, result) in results.chunks_mut(dtype.bytes() as usize).enumerate() {
        let words = terms.iter().map(|term| term.as_chunks::<4>().0[index]);
        match (dtype, how) {
            (DType::BF16, _) => {
                let values = terms.iter().map(|term| widen_bf16(u16::from_le_bytes(term.as_chunks().0[index])));
                result.copy_from_slice(&round_to_bf16(values.sum()).to_le_bytes());
            }
            (DType::F32, _) => result.copy_from_slice(&words.map(f32::from_le_bytes).sum::<f32>().to_le_bytes()),
            (_, Reduction::MAX) => result.copy_from_slice(&words.map(i32::from_le_bytes).max().unwrap().to_le_bytes()),
            _ => result.copy_from_slice(&words.map(i32::from_le_bytes).fold(0, i32::wrapping_add).to_le_bytes()),
        }
    }
}
