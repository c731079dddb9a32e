//! Barriers. A phase of an mbarrier ends when its arrivals have come, and the bytes that those told it to expect.

use std::mem;

use super::cluster::{Cluster, Deferred};
use super::{Operands, Outcome, require, unknown};
use crate::lane::{Barrier, Lane, Stop};

#[derive(Default)]
pub(super) struct Mbarrier {
    arrivals: i32,
    /// What this phase still lacks. Bytes may come before they are expected.
    missing_arrivals: i32,
    missing_bytes: i32,
    /// Those that have ended.
    pub phases: u64,
    /// What will signal it, once a thread has to wait for that.
    in_flight: Vec<Deferred>,
}

impl Mbarrier {
    pub fn is_at_rest(&self) -> bool {
        self.in_flight.is_empty()
    }

    fn parity(&self) -> u32 {
        self.phases as u32 % 2
    }

    /// Counts what has come. With a negative number, the phase needs that much more.
    pub fn signal(&mut self, arrivals: i32, bytes: i32) -> Outcome {
        self.missing_arrivals -= arrivals;
        self.missing_bytes -= bytes;
        require(self.missing_arrivals >= 0, "a phase has too many arrivals")?;
        if (self.missing_arrivals, self.missing_bytes) == (0, 0) {
            (self.missing_arrivals, self.phases) = (self.arrivals, self.phases + 1);
        }
        Ok(())
    }
}

impl Cluster {
    pub(super) fn barrier(&mut self, address: u32) -> Outcome<&mut Mbarrier> {
        self.shared(address, 8, 8)?;
        self.barriers.get_mut(&address).ok_or_else(|| "the barrier has not been initialized".into())
    }

    /// Leaves `work` until a thread waits at the barrier, which then gets these arrivals and bytes.
    pub(super) fn signal_after(&mut self, barrier: u32, [arrivals, bytes]: [i32; 2], work: Deferred) -> Outcome {
        let and_signal = move |cluster: &mut Self| {
            work(cluster)?;
            cluster.barrier(barrier)?.signal(arrivals, bytes)
        };
        self.barrier(barrier)?.in_flight.push(Box::new(and_signal));
        Ok(())
    }
}

pub(super) fn execute(lane: &Lane, opcode: &str, o: &Operands) -> Outcome {
    match opcode {
        "barrier.sync" => lane.stop(Stop::Barrier(Barrier::Named { name: o.word(0), threads: o.get(1) as usize })),
        // Kernels wait right after they have arrived, so both are one stop.
        "barrier.cluster.arrive" => lane.has_arrived.set(true),
        "barrier.cluster.wait" => {
            require(lane.has_arrived.take(), "the thread has not arrived")?;
            lane.stop(Stop::Barrier(Barrier::Cluster));
        }
        "mbarrier.init.shared.b64" => {
            let arrivals = o.word(1) as i32;
            let barrier = Mbarrier { arrivals, missing_arrivals: arrivals, ..Mbarrier::default() };
            lane.cluster().barriers.insert(o.word(0), barrier);
        }
        "mbarrier.arrive.shared.b64"
        | "mbarrier.arrive.shared::cluster.b64"
        | "mbarrier.arrive.relaxed.cluster.shared::cluster.b64" => {
            lane.cluster().barrier(o.word(1))?.signal(1, 0)?;
        }
        "mbarrier.arrive.expect_tx.shared.b64" => lane.cluster().barrier(o.word(1))?.signal(1, -(o.word(2) as i32))?,
        "mbarrier.try_wait.parity.shared.b64" | "mbarrier.try_wait.parity.relaxed.cluster.shared.b64" => {
            let is_over = lane.cluster().barrier(o.word(1))?.parity() != o.word(2);
            if !is_over {
                lane.stop(Stop::Waiting);
                let mut cluster = lane.cluster();
                // Another lane may have seen the phase end meanwhile, and what is in flight is then the next one's.
                let barrier = cluster.barrier(o.word(1))?;
                let due = if barrier.parity() == o.word(2) { mem::take(&mut barrier.in_flight) } else { Vec::new() };
                due.into_iter().try_for_each(|work| work(&mut cluster))?;
            }
            o.set(0, is_over);
        }
        _ => return unknown(),
    }
    Ok(())
}
