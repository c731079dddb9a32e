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

/// Whether an op is so large that its kernel matters.
pub fn is_worth_timing(op: &Op<View>) -> bool {
    multiplications(op) >= LEAST_MULTIPLICATIONS
}

/// Which of the plans for such an op is the fastest. One that fails to launch is an error if the plans are `proven`, and
/// else is dropped with a warning.
///
/// # Safety
/// The device prepared each plan for this op, with that many bytes of workspace.
pub(crate) unsafe fn fastest<B: Backend>(
    device: &B,
    op: &Op<View>,
    plans: &[(B::Plan, u64)],
    proven: bool,
) -> Result<usize> {
    let mut scratch = Scratch::new(device)?;
    let op = synthetic(&mut scratch, op)?;
    let workspace = scratch.workspace(plans.iter().map(|plan| plan.1).max().unwrap_or(0))?;
    // SAFETY: the caller's promise, and the op now lies in the scratch memory.
    let launch = |index: usize| unsafe { device.launch(scratch.stream, &plans[index].0, &op, Some(&workspace)) };
    best_of(time_each(&scratch, plans.len(), launch)?, op.name(), proven)
}

fn best_of(times: Vec<Result<f64>>, op_name: &str, proven: bool) -> Result<usize> {
    let all_failed = times.iter().all(Result::is_err);
    let seconds = |time: Result<f64>| match time {
        Err(failure) if !proven && !all_failed => {
            eprintln!("warning: a candidate kernel for {op_name} is not used: {failure}");
            Ok(f64::INFINITY)
        }
        time => time,
    };
    let mut times = times.into_iter().map(seconds).collect::<Result<Vec<_>>>()?;
    times[0] *= 0.99; // The first stays unless it loses by more than noise.
    Ok((0..times.len()).min_by(|&a, &b| times[a].total_cmp(&times[b])).unwrap_or(0))
}

/// The median seconds of each of `count` launches on the scratch stream, or why it failed. They take turns, so that all
/// meet the same clock speeds.
fn time_each<B: Backend>(
    scratch: &Scratch<B>,
    count: usize,
    launch: impl Fn(usize) -> Result<()>,
) -> Result<Vec<Result<f64>>> {
    let (device, mut outcomes) = (scratch.device, vec![Ok(()); count]);
    let (mut events, _quiet) = (Vec::new(), turns::timing());
    // SAFETY: the stream is live, and each event is destroyed once, last.
    unsafe {
        let mut take_turns = || {
            for index in (0..count).cycle().take((1 + ROUNDS) * count) {
                if outcomes[index].is_ok() {
                    outcomes[index] = launch(index);
                }
                events.push(device.record_event(scratch.stream)?);
            }
            let after_warming = events[count - 1..].windows(2);
            after_warming.map(|pair| device.elapsed(pair[0], pair[1])).collect::<Result<Vec<_>>>()
        };
        let times = take_turns();
        events.iter().for_each(|&event| _ = device.destroy_event(event));
        let times = times?;
        let median = |index: usize| {
            let mut own: Vec<f64> = times.iter().copied().skip(index).step_by(count).collect();
            *own.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1
        };
        Ok(outcomes.into_iter().enumerate().map(|(index, outcome)| outcome.map(|()| median(index))).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::thread;
    use std::time::Duration;

    use fp8_backend_cpu::Cpu;
    use fp8_core::DType;
    use fp8_core::abi::{Buffer, Gemm};
    use fp8_sdk::Error;

    use super::*;

    fn waits_for<Turn>(turn: Turn) {
        let cpu = <Cpu>::open(0, &Default::default()).unwrap();
        let square = View::packed(Buffer(0), 0, DType::F32, &[8, 8]);
        let op = Gemm::new(square, square, square).into();
        thread::scope(|scope| {
            // SAFETY: the plans are the CPU's, for this op.
            let best =
                scope.spawn(|| unsafe { fastest(&cpu, &op, &[(); 2].map(|()| cpu.prepare(&op).unwrap()), true) });
            thread::sleep(Duration::from_millis(200));
            let has_waited = !best.is_finished();
            drop(turn);
            assert!(best.join().unwrap().unwrap() < 2 && has_waited);
        });
    }

    #[test]
    fn a_candidate_that_fails_to_launch_does_not_end_autotuning() {
        let cpu = <Cpu>::open(0, &Default::default()).unwrap();
        let launch = |index| if index == 0 { Err(Error::failed("no workspace")) } else { Ok(()) };
        let times = time_each(&Scratch::new(&cpu).unwrap(), 3, launch).unwrap();
        assert_eq!(times.iter().map(Result::is_ok).collect::<Vec<_>>(), [false, true, true]);

        let times = vec![Ok(2.0), times[0].clone(), Ok(1.0)];
        assert_eq!(best_of(times.clone(), "gemm", false).ok(), Some(2));
        assert!(best_of(times[1..2].to_vec(), "gemm", false).is_err() && best_of(times, "gemm", true).is_err());
    }

    #[test]
    fn autotuning_waits_for_other_timings_and_for_compilers() {
        waits_for(Scratch::new(&<Cpu>::open(0, &Default::default()).unwrap()).unwrap());
        waits_for(turns::planning());
    }
}
