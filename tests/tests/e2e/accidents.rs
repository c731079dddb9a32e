//! Signals, kills, full disks and damaged files never cost the last whole checkpoint.
#![cfg(unix)]

use std::time::{Duration, Instant};
use std::{fs, thread};

use fp8_tests::Sandbox;

const TRAIN: &str = "train --model llama --data tokens.npy --seq-len 16 --batch 1 --recipe delayed --deterministic";

fn checkpoints(sandbox: &Sandbox, run: &str) -> Vec<u64> {
    let folder = format!("{run}/checkpoints");
    let names = if sandbox.path(&folder).exists() { sandbox.list(&folder) } else { Vec::new() };
    names.iter().filter_map(|name| name.strip_prefix("step-")?.parse().ok()).collect()
}

/// Finishes `run`, and compares it with one that nothing happened to.
fn assert_recovers(sandbox: &Sandbox, run: &str, flags: &str) {
    sandbox.fp8(&format!("{TRAIN} {flags} --resume --out {run}")).exits(0);
    sandbox.fp8(&format!("{TRAIN} {flags} --out {run}-unbroken")).exits(0);
    assert!(sandbox.files(&format!("{run}/model")) == sandbox.files(&format!("{run}-unbroken/model")));
    assert_eq!(sandbox.untimed_metrics(run), sandbox.untimed_metrics(&format!("{run}-unbroken")));
}

#[test]
fn each_signal_saves_and_exits_with_a_status_of_its_own_and_a_live_run_keeps_others_out() {
    let sandbox = Sandbox::default();
    let flags = "--schedule constant --warmup 0";
    let mut reached = 0;
    for signal in ["INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU"] {
        // The tests themselves may run under `nohup`.
        let line = format!("{TRAIN} {flags} --steps 1000000 --resume --out run --json");
        let mut run = sandbox.fp8(&line).through(&["env", "--default-signal=HUP"]).start();
        assert_eq!(run.next_result()["step"], reached + 1);
        sandbox.fp8("train --resume --out run").is_refused(&["in use by a live run"]);
        run.signal(signal);
        let summary = run.exits(3).pop().unwrap();
        reached = summary["steps"].as_u64().unwrap();
        assert!(summary["finished"] == false && checkpoints(&sandbox, "run").last() == Some(&reached));
    }
    assert_recovers(&sandbox, "run", &format!("{flags} --steps {}", reached + 2));
}

#[test]
fn a_run_under_nohup_outlives_its_terminal() {
    let sandbox = Sandbox::default();
    let mut run = sandbox.fp8(&format!("{TRAIN} --steps 1000000 --out run --json")).through(&["nohup"]).start();
    run.next_result();
    run.signal("HUP");
    // More lines than a pipe holds, so some come from after the signal.
    (0..500).for_each(|_| assert!(run.next_result().get("finished").is_none()));
}

#[test]
fn a_run_on_the_users_data_has_a_folder_of_its_own_without_being_given_one() {
    let sandbox = Sandbox::default();
    sandbox.fp8("train --model llama --seq-len 16 --steps 1").exits(0);
    sandbox.fp8(&format!("{TRAIN} --lr -1")).is_refused(&["--lr"]);
    assert!(!sandbox.path("runs").exists());
    let finished = sandbox.fp8(&format!("{TRAIN} --steps 2")).exits(0);
    assert!(finished.stderr.contains("saving to runs/run-1") && finished.stdout.contains("runs/run-1/model"));
    sandbox.fp8("eval --model runs/run-1/model --data tokens.npy").exits(0);

    let mut run = sandbox.fp8(&format!("{TRAIN} --steps 1000000 --json")).start();
    run.next_result();
    run.signal("INT");
    let summary = run.exits(3).pop().unwrap();
    assert!(summary["out"] == "runs/run-2" && summary["steps"] == checkpoints(&sandbox, "runs/run-2")[0]);
}

#[test]
fn a_run_whose_data_is_deleted_saves_first() {
    for deleted in ["tokens.npy", "val.npy"] {
        let sandbox = Sandbox::default();
        let (tokens, flags) = (sandbox.read(deleted), "--schedule constant --warmup 0 --val val.npy --eval-every 3");
        let mut run = sandbox.fp8(&format!("{TRAIN} {flags} --steps 1000000 --out run --json")).start();
        run.next_result();
        fs::remove_file(sandbox.path(deleted)).unwrap();
        let said = run.ends(2).stderr;
        let reached = sandbox.metrics("run").len() as u64;
        assert!(said.contains(deleted) && said.contains(&format!("--resume goes on from step {reached}\n")), "{said}");

        sandbox.write(deleted, tokens);
        for out in ["run", "unbroken"] {
            sandbox.fp8(&format!("{TRAIN} {flags} --steps {} --resume --out {out}", reached + 2)).exits(0);
        }
        assert!(sandbox.files("run/model") == sandbox.files("unbroken/model"));
    }
}

#[test]
fn a_log_that_cannot_be_written_ends_nothing() {
    let sandbox = Sandbox::default();
    let shape = r#"{"model_type": "llama", "hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1,
        "num_hidden_layers": 1, "vocab_size": 259, "tie_word_embeddings": true}"#;
    sandbox.write("shape.json", shape);
    // The logs outgrow this limit on a file's size, and the weights do not.
    let limited = ["sh", "-c", "ulimit -f 16; exec \"$@\"", "sh"];
    let line = "train --model shape.json --data tokens.npy --seq-len 8 --batch 1 --steps 150 --out run";
    let said = sandbox.fp8(line).through(&limited).exits(0).stderr;
    assert!(
        said.contains("tfevents.000001: cannot be written") && said.matches("metrics.jsonl").count() == 1,
        "{said}"
    );
    assert!(checkpoints(&sandbox, "run") == [150] && sandbox.metrics("run").len() < 150);
    let more = sandbox.fp8("train --resume --out run --steps 151").exits(0).stderr;
    assert!(more.contains("resuming after step 150"), "{more}");
}

#[test]
fn a_run_whose_checkpoints_would_not_fit_the_disk_is_refused_before_its_first_step() {
    let sandbox = Sandbox::default();
    let line = format!("{TRAIN} --steps 4000000000 --keep 4000000000 --out run --json");
    sandbox.fp8(&format!("{line} --save-every 1")).is_refused(&["more of disk", "run has", "lower --keep"]);
    assert!(!sandbox.path("run").exists());
}

#[test]
fn a_report_that_cannot_be_written_keeps_the_earlier_one() {
    let sandbox = Sandbox::default();
    sandbox.fp8(&format!("{TRAIN} --steps 2 --out run")).exits(0);
    sandbox.fp8("report run --out pages/report.html").exits(0);
    let (before, limited) = (sandbox.files("pages"), ["sh", "-c", "trap '' XFSZ; ulimit -f 1; exec \"$@\"", "sh"]);
    sandbox.fp8("report run run --out pages/report.html").through(&limited).fails(1, &["cannot be written"]);
    assert!(sandbox.files("pages") == before);
}

#[test]
fn a_signal_to_tokenize_leaves_nothing() {
    let sandbox = Sandbox::default();
    let endless = ["bash", "-c", "exec \"$@\" < <(yes '{\"text\": \"again\"}')", "bash"];
    let mut run = sandbox.fp8("tokenize --data /dev/stdin --out corpora/endless").through(&endless).start();
    run.wait_until(|| sandbox.path("corpora").exists() && !sandbox.list("corpora").is_empty());
    run.signal("TERM");
    run.exits(1);
    assert!(sandbox.list("corpora").is_empty());
}

#[test]
fn fifty_kills_at_random_moments_lose_no_checkpoint_and_leave_no_lock() {
    let sandbox = Sandbox::default();
    let flags = "--schedule constant --warmup 0";
    let line = format!("{TRAIN} {flags} --steps 1000000 --save-every 1 --keep 1 --resume --out run --json");
    // A run that saves after each of these small steps spends most of its life saving and pruning.
    let (start, mut run) = (Instant::now(), sandbox.fp8(&line).start());
    (0..4).for_each(|_| drop(run.next_result()));
    let (four_steps, mut random) = (start.elapsed().min(Duration::from_millis(500)), 1u64);
    drop(run);
    fs::remove_dir_all(sandbox.path("run")).unwrap();

    let mut newest = None;
    for kill in 0..50 {
        random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        let mut run = sandbox.fp8(&line).start();
        // Every other kill comes during training, however slowly this machine starts a run.
        if kill % 2 == 1 {
            assert_eq!(run.next_result()["step"], newest.unwrap_or(0) + 1);
        }
        // And some come after a save, however slow its disk is: a third step begins only once the first is saved.
        if kill % 10 == 1 {
            (0..2).for_each(|_| drop(run.next_result()));
        }
        thread::sleep(four_steps.mul_f64((random >> 40) as f64 / f64::from(1 << 24)));
        let notes = run.kill();
        assert!(!notes.contains("damaged") && !notes.contains("error"), "{notes}");
        let now = checkpoints(&sandbox, "run").pop();
        assert!(now >= newest, "from {newest:?} to {now:?}");
        newest = now;
    }
    assert_recovers(&sandbox, "run", &format!("{flags} --save-every 1000 --steps {}", newest.unwrap() + 2));
    assert_eq!(sandbox.list("run/checkpoints").len(), 1);
}

#[test]
fn a_cut_altered_or_missing_file_is_passed_over_by_name() {
    let sandbox = Sandbox::default();
    let flags = "--steps 6 --save-every 2";
    sandbox.fp8(&format!("{TRAIN} {flags} --stop-at 4 --out whole")).exits(0);
    let files = sandbox.files("whole");
    let newest: Vec<_> = files.keys().filter_map(|name| name.strip_prefix("checkpoints/step-00000004/")).collect();
    assert_eq!(newest.len(), 7, "{newest:?}");
    for (index, (name, harm)) in newest.iter().flat_map(|name| [0, 1, 2].map(|harm| (name, harm))).enumerate() {
        let run = format!("run{index}");
        files.iter().for_each(|(name, contents)| sandbox.write(&format!("{run}/{name}"), contents));
        let path = format!("{run}/checkpoints/step-00000004/{name}");
        let mut bytes = sandbox.read(&path);
        let last = bytes.len() - 2;
        bytes[last] ^= 4;
        match harm {
            0 => sandbox.write(&path, bytes),
            1 => sandbox.write(&path, &bytes[..last]),
            _ => fs::remove_file(sandbox.path(&path)).unwrap(),
        }
        let notes = sandbox.fp8(&format!("train --resume --stop-at 3 --out {run}")).exits(0).stderr;
        let passed_over = notes.lines().find(|line| line.contains("step-00000004, which is damaged")).expect(&notes);
        assert!(passed_over.contains(name) && notes.contains("resuming after step 2"), "{notes}");
        assert!(
            sandbox.metrics(&run).len() == 3
                && sandbox.path(&format!("{run}/checkpoints/step-00000004.damaged")).exists()
        );
    }
    assert_recovers(&sandbox, "run0", flags);

    ["2", "4"]
        .iter()
        .for_each(|step| sandbox.write(&format!("whole/checkpoints/step-0000000{step}/manifest.json"), ""));
    let before = sandbox.files("whole");
    sandbox.fp8("train --resume --out whole").is_refused(&["no whole checkpoint"]);
    assert!(sandbox.files("whole") == before);
}

#[test]
fn a_save_that_the_system_refuses_ends_the_run_and_keeps_the_last_checkpoint() {
    let sandbox = Sandbox::default();
    let flags = "--steps 8 --save-every 2 --keep 1";
    sandbox.fp8(&format!("{TRAIN} {flags} --stop-at 2 --out run")).exits(0);
    let limited = ["sh", "-c", "ulimit -f 100; exec \"$@\"", "sh"];
    let resume = sandbox.fp8("train --resume --out run").through(&limited);
    resume.fails(1, &["step-00000004: cannot be written", "--resume goes on from step 2"]);
    assert_eq!(sandbox.list("run/checkpoints"), ["step-00000002"]);
    assert_recovers(&sandbox, "run", flags);
}

#[test]
#[ignore = "needs `unshare -rm`, to mount a small disk of its own"]
fn a_full_disk_refuses_the_run_and_keeps_the_last_checkpoint() {
    let sandbox = Sandbox::default();
    let flags = "--steps 8 --save-every 2 --keep 1";
    sandbox.fp8(&format!("{TRAIN} {flags} --stop-at 2 --out saved")).exits(0);
    let size: usize = sandbox.files("saved").values().map(Vec::len).sum();
    fs::create_dir(sandbox.path("disk")).unwrap();
    for tenths in [0, 3, 6, 9] {
        // The filler leaves so many tenths of the room that a second checkpoint needs.
        let script = format!(
            "mount -t tmpfs -o size={} none disk && cp -r saved disk/run && head -c {} /dev/zero > room && \
             cp room disk && {{ cat /dev/zero > disk/filler 2> /dev/null; rm disk/room; \"$@\"; status=$?; }} && \
             cp -r disk/run run{tenths} && exit $status",
            3 * size,
            size * tenths / 10,
        );
        let resume =
            sandbox.fp8("train --resume --out disk/run").through(&["unshare", "-rm", "sh", "-c", &script, "sh"]);
        resume.is_refused(&["more of disk", "make room"]);
        assert_eq!(sandbox.list(&format!("run{tenths}/checkpoints")), ["step-00000002"]);
        assert_recovers(&sandbox, &format!("run{tenths}"), flags);
    }
}

#[test]
fn a_run_that_diverges_keeps_its_last_good_checkpoint() {
    let sandbox = Sandbox::default();
    sandbox.fp8(&format!("{TRAIN} --steps 30 --save-every 1 --keep 1 --stop-at 2 --out run")).exits(0);
    // The gradient of step 3 is finite, and its update ruins the weights.
    let ruin = sandbox.fp8("train --resume --out run --lr 1e38");
    ruin.fails(1, &["not finite in every step from 4 to 13", "--resume goes back to step 2"]);
    assert_eq!(sandbox.list("run/checkpoints"), ["step-00000002", "step-00000003.diverged"]);
    assert_eq!(sandbox.fp8("train --resume --out run --lr 2e-5 --steps 5").result()["skipped_steps"], 0);
}

#[test]
fn stops_between_skipped_steps_do_not_cost_the_last_good_checkpoint() {
    let sandbox = Sandbox::default();
    sandbox.fp8(&format!("{TRAIN} --steps 30 --keep 1 --stop-at 2 --out run")).exits(0);
    for flags in ["--lr 1e38 --stop-at 3", "--stop-at 5", "--stop-at 7"] {
        sandbox.fp8(&format!("train --resume --out run {flags}")).exits(0);
    }
    assert_eq!(checkpoints(&sandbox, "run"), [2, 3, 5, 7]);
    sandbox.fp8("train --resume --out run").fails(1, &["--resume goes back to step 2"]);
    assert_eq!(sandbox.fp8("train --resume --out run --lr 2e-5 --steps 5").result()["skipped_steps"], 0);
}

#[test]
fn a_run_that_ends_with_ruined_weights_fails_and_keeps_the_last_good_checkpoint() {
    let sandbox = Sandbox::default();
    sandbox.fp8(&format!("{TRAIN} --steps 8 --save-every 1 --keep 1 --stop-at 2 --out run")).exits(0);
    sandbox.fp8("train --resume --out run --lr 1e38").fails(1, &["every step from 4 on was skipped", "ruined"]);
    assert_eq!(checkpoints(&sandbox, "run"), [2, 3, 8]);
}
