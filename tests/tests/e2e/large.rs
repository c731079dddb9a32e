//! Ten times the data takes ten times as long to tokenize, and no more memory to train on.
#![cfg(target_os = "linux")]

use std::fs::File;
use std::io::Write;

use fp8_tests::{Sandbox, number};

/// Writes JSON Lines, which are also one long document when they are named as text.
fn write_corpus(sandbox: &Sandbox, name: &str, megabytes: usize) {
    let line = |n| format!("{{\"text\": \"{n:04}{}\"}}\n", " and so on".repeat(100).split_at(983).0);
    let (megabyte, mut file) = ((0..1000).map(line).collect::<String>(), File::create(sandbox.path(name)).unwrap());
    assert_eq!(megabyte.len(), 1_000_000);
    (0..megabytes).for_each(|_| file.write_all(megabyte.as_bytes()).unwrap());
}

#[test]
#[ignore = "takes a minute, and 3 GB of disk"]
fn a_gigabyte_takes_the_memory_of_100_megabytes_and_ten_times_the_time() {
    let [small, large] = [100, 1000].map(|megabytes| {
        let sandbox = Sandbox::default();
        write_corpus(&sandbox, "data.jsonl", megabytes);
        std::fs::hard_link(sandbox.path("data.jsonl"), sandbox.path("data.txt")).unwrap();
        // The time on the clock is the disk's and the neighbours' as much as ours.
        let timed = ["bash", "-c", "TIMEFORMAT='%3U %3S'; time \"$@\"", "bash"];
        let times = sandbox.fp8("tokenize --data data.jsonl --out corpus").through(&timed).exits(0).stderr;
        let seconds: f64 = times.lines().last().unwrap().split(' ').map(|time| time.parse::<f64>().unwrap()).sum();
        let kinds = ["corpus --val-fraction 0.01", "corpus/tokens.npy", "data.txt"];
        let peaks = kinds.map(|data| {
            let mut run = sandbox.fp8(&format!("train --model llama --seq-len 16 --json --data {data}")).start();
            assert_eq!((0..200).map(|_| number(&run.next_result(), "step")).last(), Some(200.0));
            run.peak_memory()
        });
        eprintln!("{megabytes} MB: {seconds:.2} s of CPU to tokenize; {peaks:?} bytes to train on {kinds:?}");
        (seconds, peaks)
    });
    // Two measurements of the same work differ by a fifth on a shared machine.
    assert!(large.0 < 1.2 * 10.0 * small.0, "{small:?} against {large:?}");
    assert!(small.1.iter().zip(large.1).all(|(small, large)| large < small + small / 2), "{small:?} against {large:?}");
}
