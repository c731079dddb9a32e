//! Autotuning: times the candidate kernels for one op.

use fp8_core::abi::{Op, View};
use fp8_sdk::{Backend, Result};

use crate::scratch::Scratch;
use crate::synthetic::synthetic;
use crate::turns;

const ROUNDS: usize = 5;
/// Smaller ops are not worth the time that autotuning takes.
const LEAST_MULTIPLICATIONS: u64 = 1 << 29;

/// The multiplications of a GEMM or of attention, roughly. Other ops have none.
pub(crate) fn multiplications(op: &Op<View>) -> u64 {
    match op {
        Op::Gemm(op) => op.a.elements().saturating_mul(op.b.as_stack()[1]),
        Op::Attention(op) => op.q.elements().saturating_mul(op.k.shape[1]),
        Op::AttentionBackward(op) => op.q.elements().saturating_mul(op.k.shape[1]),
        _ => 0,
    }
}

pub(crate) fn is_worth_timing(op: &Op<View>) -> bool {
    multiplications(op) >= LEAST_MULTIPLICATIONS
}

/// Which of the plans for such an op is the fastest.
///
/// # Safety
/// The device prepared each plan for this op, with that many bytes of workspace.
pub(crate) unsafe fn fastest<B: Backend>(device: &B, op: &Op<View>, plans: &[(B::Plan, u64)]) -> Result<usize> {
    // SAFETY: the caller's promise.
    let mut times = unsafe { time_each(device, op, plans) }?;
    times[0] *= 0.99; // The first stays unless it loses by more than noise.
    Ok((0..times.len()).min_by(|&a, &b| times[a].total_cmp(&times[b])).unwrap_or(0))
}

/// The median seconds of each plan. They take turns, so that all meet the same clock speeds.
unsafe fn time_each<B: Backend>(device: &B, op: &Op<View>, plans: &[(B::Plan, u64)]) -> Result<Vec<f64>> {
    let mut scratch = Scratch::new(device)?;
    let op = synthetic(&mut scratch, op)?;
    let workspace = scratch.workspace(plans.iter().map(|plan| plan.1).max().unwrap_or(0))?;
    let (mut events, _quiet) = (Vec::new(), turns::timing());
    // SAFETY: the caller's promise; the op now lies in the scratch memory, and each event is destroyed once, last.
    unsafe {
        let mut take_turns = || {
            for (plan, _) in plans.iter().cycle().take((1 + ROUNDS) * plans.len()) {
                device.launch(scratch.stream, plan, &op, Some(&workspace))?;
                events.push(device.record_event(scratch.stream)?);
            }
            let after_warming = events[plans.len() - 1..].windows(2);
            after_warming.map(|pair| device.elapsed(pair[0], pair[1])).collect::<Result<Vec<_>>>()
        };
        let times = take_turns();
        events.iter().for_each(|&event| _ = device.destroy_event(event));
        let times = times?;
        let median = |index: usize| {
            let mut own: Vec<f64> = times.iter().copied().skip(index).step_by(plans.len()).collect();
            *own.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1
        };
        Ok((0..plans.len()).map(median).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::thread;
    use std::time::Duration;

    use fp8_backend_cpu::Cpu;
    use fp8_core::DType;
    use fp8_core::abi::{Buffer, Gemm};

    use super::*;

    fn waits_for<Turn>(turn: Turn) {
        let cpu = <Cpu>::open(0, &Default::default()).unwrap();
        let square = View::packed(Buffer(0), 0, DType::F32, &[8, 8]);
        let op = Gemm::new(square, square, square).into();
        thread::scope(|scope| {
            // SAFETY: the plans are the CPU's, for this op.
            let times = scope.spawn(|| unsafe { time_each(&cpu, &op, &[(); 2].map(|()| cpu.prepare(&op).unwrap())) });
            thread::sleep(Duration::from_millis(200));
            let has_waited = !times.is_finished();
            drop(turn);
            assert!(times.join().unwrap().unwrap().len() == 2 && has_waited);
        });
    }

    #[test]
    fn autotuning_waits_for_other_timings_and_for_compilers() {
        waits_for(Scratch::new(&<Cpu>::open(0, &Default::default()).unwrap()).unwrap());
        waits_for(turns::planning());
    }
}
