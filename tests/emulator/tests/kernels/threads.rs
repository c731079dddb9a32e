//! Tests share a process, so a kernel's results must not depend on what other threads do.

use std::thread;
use std::time::Duration;

use fp8_emulator::{Chip, Program, loaded_kernels};

chip!(Busy, Gfx942, DENSE);

#[test]
#[ignore = "needs Clang"]
fn loading_kernels_disturbs_none_that_is_running() {
    let failures = || {
        let outcomes = crate::check::<Busy>("gemm/bf16/input_gradient/bf16/260x", false);
        outcomes.filter(|(_, outcome)| outcome.is_failed()).map(|(name, outcome)| format!("{name}: {outcome}"))
    };
    assert_eq!(failures().next(), None);
    let binary = Busy::TARGET.compile(&Busy::TARGET.source(&loaded_kernels::<Busy>()[0])).unwrap();
    let gemms = thread::spawn(move || (0..30).flat_map(|_| failures()).next());
    let mut programs = Vec::new();
    while !gemms.is_finished() && programs.len() < 1000 {
        // SAFETY: it was just compiled.
        programs.push(unsafe { Program::load(&binary, Busy::TARGET) }.unwrap());
        thread::sleep(Duration::from_millis(1));
    }
    assert_eq!(gemms.join().unwrap(), None);
}
