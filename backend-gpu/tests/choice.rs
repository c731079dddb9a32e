//! It sets the cache's variable, so it has a process to itself.

use std::cell::{Cell, RefCell};

use fp8_backend_cpu::Cpu;
use fp8_backend_gpu::Chooser;
use fp8_core::DType;
use fp8_core::abi::{Buffer, Gemm, Op, View};
use fp8_sdk::{Backend, Error};

#[test]
fn only_the_winner_of_an_earlier_race_makes_plans() {
    let cache = tempfile::tempdir().unwrap();
    // SAFETY: no other thread has started that could read it.
    unsafe { std::env::set_var("FP8_CACHE", cache.path()) };
    let cpu = <Cpu>::open(0, &Default::default()).unwrap();
    let matrix = |shape| View::packed(Buffer(0), 0, DType::F32, shape);
    let op = Gemm::new(matrix(&[512, 2048]), matrix(&[512, 2048]), matrix(&[512, 512])).into();
    let least = cpu.prepare(&op).unwrap().1;
    let (plans_of_a_way, outcomes) = (Cell::new(2), || cache.path().join("kernels").read_dir().unwrap().count());
    // The ways that were asked, and the plan that won. Plans differ only in their workspaces.
    let choose = |tier: [&str; 2], refusing: &str| {
        let asked = RefCell::new(String::new());
        let plans = |way: &str, _: &Op<View>| {
            asked.borrow_mut().push_str(way);
            let plans = [0, 1].map(|number| ((), least + 256 * (2 * u64::from(way != "a") + number)));
            if way == refusing {
                Err(Error::unsupported("it refuses"))
            } else {
                Ok(plans[..plans_of_a_way.get()].to_vec())
            }
        };
        // SAFETY: the plans are the CPU's, with enough workspace.
        let winner = unsafe { Chooser::new("cpu".into(), true, true).choose(&cpu, &op, &[tier.to_vec()], plans) };
        (asked.into_inner(), (winner.unwrap().1 - least) / 256)
    };

    let (asked, winner) = choose(["a", "b"], "");
    let way = if winner < 2 { "a" } else { "b" };
    assert_eq!((asked.as_str(), choose(["a", "b"], "")), ("ab", (way.into(), winner)));
    let before = outcomes();
    choose(["a", "b"], way);
    assert_eq!(outcomes(), before + 1, "the winner has gone, so the others race");
    assert_eq!(choose(["a", "c"], "").0, "ac", "another version of a library");
    plans_of_a_way.set(1);
    assert_eq!(choose(["a", "b"], "").0, format!("{way}ab"), "the winner's number may now mean another plan");
}
