//! It sets the cache's variable, so it has a process to itself.

use std::cell::{Cell, RefCell};

use fp8_backend_cpu::Cpu;
use fp8_backend_gpu::Chooser;
use fp8_core::DType;
use fp8_core::abi::{Buffer, Gemm, Op, View};
use fp8_sdk::{Backend, Error};

#[test]
fn only_the_best_kernel_of_an_earlier_autotuning_is_prepared() {
    let cache = tempfile::tempdir().unwrap();
    // SAFETY: no other thread has started that could read it.
    unsafe { std::env::set_var("FP8_CACHE", cache.path()) };
    let cpu = <Cpu>::open(0, &Default::default()).unwrap();
    let matrix = |shape: &[u64]| View::packed(Buffer(0), 0, DType::F32, shape);
    let groups = View::packed(Buffer(0), 0, DType::I32, &[2, 2]);
    let op = Gemm::new(matrix(&[512, 2048]), matrix(&[2, 512, 2048]), matrix(&[512, 512])).groups(Some(groups)).into();
    let least = cpu.prepare(&op).unwrap().1;
    let (plans_of_a_candidate, outcomes) = (Cell::new(2), || cache.path().join("kernels").read_dir().unwrap().count());
    // The candidates that were asked, and the best plan. Plans differ only in their workspaces.
    let choose = |tier: [&str; 2], refusing: &str| {
        let asked = RefCell::new(String::new());
        let plans = |candidate: &str, _: &Op<View>| {
            asked.borrow_mut().push_str(candidate);
            let plans = [0, 1].map(|number| ((), least + 256 * (2 * u64::from(candidate != "a") + number)));
            if candidate == refusing {
                Err(Error::unsupported("it refuses"))
            } else {
                Ok(plans[..plans_of_a_candidate.get()].to_vec())
            }
        };
        // SAFETY: the plans are the CPU's, with enough workspace.
        let best = unsafe { Chooser::new("cpu".into(), true, true).choose(&cpu, &op, &[tier.to_vec()], plans) };
        (asked.into_inner(), (best.unwrap().1 - least) / 256)
    };

    let (asked, best) = choose(["a", "b"], "");
    let candidate = if best < 2 { "a" } else { "b" };
    assert_eq!((asked.as_str(), choose(["a", "b"], "")), ("ab", (candidate.into(), best)));
    let before = outcomes();
    choose(["a", "b"], candidate);
    assert_eq!(outcomes(), before + 1, "the best has gone, so the others are timed");
    assert_eq!(choose(["a", "c"], "").0, "ac", "another version of a library");
    plans_of_a_candidate.set(1);
    assert_eq!(choose(["a", "b"], "").0, format!("{candidate}ab"), "the best plan's number may now mean another plan");
}
