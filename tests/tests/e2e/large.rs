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

/// The processor's seconds for making so many corpora, since the clock's are the disk's and the neighbours' as much as
/// ours. All stay until the last is made: memory that a file has just given up is cheaper to fill than fresh memory.
fn seconds_to_tokenize(sandbox: &Sandbox, corpora: usize) -> f64 {
    let timed = ["bash", "-c", "TIMEFORMAT='%3U %3S'; time \"$@\"", "bash"];
    let seconds = |corpus| -> f64 {
        let times = sandbox.fp8(&format!("tokenize --data data.jsonl --out all/{corpus}")).through(&timed).exits(0);
        times.stderr.lines().last().unwrap().split(' ').map(|time| time.parse::<f64>().unwrap()).sum()
    };
    let total = (0..corpora).map(seconds).sum();
    std::fs::remove_dir_all(sandbox.path("all")).unwrap();
    total
}

fn bytes_to_train(sandbox: &Sandbox) -> [u64; 3] {
    sandbox.fp8("tokenize --data data.jsonl --out corpus").exits(0);
    std::fs::hard_link(sandbox.path("data.jsonl"), sandbox.path("data.txt")).unwrap();
    ["corpus --val-fraction 0.01", "corpus/tokens.npy", "data.txt"].map(|data| {
        let mut run = sandbox.fp8(&format!("train --model llama --seq-len 16 --json --data {data}")).start();
        assert_eq!((0..200).map(|_| number(&run.next_result(), "step")).last(), Some(200.0));
        run.peak_memory()
    })
}

#[test]
#[ignore = "takes a minute, and 3 GB of disk"]
fn a_gigabyte_takes_the_memory_of_100_megabytes_and_ten_times_the_time() {
    let [small, large] = [100, 1000].map(|megabytes| {
        let sandbox = Sandbox::default();
        write_corpus(&sandbox, "data.jsonl", megabytes);
        sandbox
    });

    // Two measurements of the same work differ by a fifth on a shared machine. Others' work only ever adds to one, so
    // the least of each side counts.
    let (mut ten_small, mut one_large) = (f64::INFINITY, f64::INFINITY);
    let is_linear = (0..4).any(|_| {
        ten_small = ten_small.min(seconds_to_tokenize(&small, 10));
        one_large = one_large.min(seconds_to_tokenize(&large, 1));
        eprintln!("{ten_small:.2} s for ten times 100 MB, and {one_large:.2} s for 1 GB");
        one_large < 1.2 * ten_small
    });
    assert!(is_linear);

    let [small, large] = [small, large].map(|sandbox| bytes_to_train(&sandbox));
    assert!(small.iter().zip(large).all(|(small, large)| large < small + small / 2), "{small:?} against {large:?}");
}
