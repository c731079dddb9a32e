//! `--config`, and the `config.toml` that a run leaves.

use fp8_tests::{Sandbox, backends, number};

#[test]
fn a_runs_config_repeats_it_from_any_folder() {
    for backend in backends() {
        let (first, second) = (Sandbox::default(), Sandbox::default());
        let line = "train --model llama --data tokens.npy tokens.npy --val val.npy --seq-len 24 --batch 3 \
            --epochs 0.3 --lr 3e-3 --min-lr 1e-3 --warmup 1 --schedule linear --weight-decay 0.3 --betas 0.8,0.9 \
            --clip 2.5 --seed 7 --eval-every 2 --recipe rowwise --state bf16 --flavor fnuz --deterministic --no-fuse \
            --grad-accum 2 --out run";
        first.fp8(line).flag("--backend", backend).exits(0);
        second.write("tokens.npy", "not the data");
        second.fp8("train --out run").flag("--config", first.path("run/config.toml")).exits(0);
        for file in ["run/config.toml", "run/model/model.safetensors"] {
            assert!(first.read(file) == second.read(file), "{file}");
        }
    }
}

#[test]
fn every_flag_that_defines_a_run_is_saved_as_given_and_kept_on_resuming() {
    let sandbox = Sandbox::default();
    let given = r#"recipe = "rowwise"
        bf16_layers = ["o_proj"]
        state = "bf16"
        seq_len = 24
        batch = 2
        doc_mask = true
        global_batch = 4
        weight_decay = 0.3
        betas = [0.8, 0.9]
        clip = 2.5
        no_balance = true
        aux_loss = 0.5
        fp8_swiglu_input = true
        memory = 1.5
        seed = 7
        health_every = 3
        flavor = "fnuz"
        deterministic = true
        no_fuse = true
        expert_capacity = 2.0
        field = "body"
        drop_keys = ["tools"]
        skip_bad_rows = true
        data_weights = [2.0]
        rope_theta = 20000.0
        rope_scaling = "yarn:2"
        patience = 4
        keep_best = true
        decay_start = 2
        steps = 3
        lr = 0.003
        min_lr = 0.001
        warmup = 1
        schedule = "wsd"
        eval_every = 2
        no_shuffle = true
        save_every = 2
        keep = 5"#;
    sandbox.write("run.toml", given);
    sandbox.write("held-out.txt", "Some words that the run does not train on. ".repeat(2));
    sandbox
        .fp8("train --config run.toml --model llama --data tokens.npy --val held-out.txt --stop-at 1 --out run")
        .exits(0);
    let saved = String::from_utf8(sandbox.read("run/config.toml")).unwrap();
    given.lines().for_each(|line| assert!(saved.lines().any(|own| own == line.trim()), "no `{line}` in {saved}"));
    assert!(
        ["stop_at", "timeout", "out ", "resume", "grad_accum", "documents"]
            .iter()
            .all(|key| !saved.contains(&format!("\n{key}"))),
        "{saved}"
    );
    sandbox.fp8("train --resume --out run").exits(0);
    assert_eq!(sandbox.read("run/config.toml"), saved.as_bytes());
    sandbox.fp8("train --steps 1 --decay-start 18446744073709551615").is_refused(&["--decay-start must be at most"]);
    for flag in ["--keep", "--warmup"] {
        let refusal = sandbox.fp8(&format!("train {flag} 18446744073709551615")).exits(2).stderr;
        assert!(refusal.contains(flag) && refusal.contains("must be at most"), "{refusal}");
    }
}

#[test]
fn flags_override_a_file_as_people_save_it() {
    let sandbox = Sandbox::default();
    let keys =
        "model = 'llama'\r\ndata = 'tokens.npy'\r\n\r\nseq-len = 48\r\nsteps = 2e0\r\nlr = 1\r\nbetas = [0.9, 0.99]";
    sandbox.write("run.toml", format!("\u{FEFF}{keys}\r\nrecipe = 'Rowwise-With-GW-HP'\r\nno_shuffle = true"));
    let summary = sandbox.fp8("train --config run.toml --out a").result();
    assert!(summary["steps"] == 2 && summary["recipe"] == "rowwise_with_gw_hp");
    assert_eq!(number(&sandbox.metrics("a")[0], "lr"), 1.0);

    let summary = sandbox.fp8("train --config run.toml --epochs 1 --batch 5 --lr 1e-3 --recipe bf16 --out b").result();
    assert!(summary["steps"] == 4 && summary["recipe"] == "bf16");
    assert_eq!(number(&sandbox.metrics("b")[0], "lr"), 1e-3);

    let bench = sandbox.fp8("bench train --config run.toml").exits(0);
    assert!(
        bench.stdout.contains("48 x 4 x 1, rowwise_with_gw_hp") && bench.stderr.contains("data, steps, lr, no_shuffle")
    );
}

#[test]
fn a_config_gives_the_same_run_however_it_is_saved() {
    let sandbox = Sandbox::default();
    let plain =
        "model = 'llama'\ndata = 'tokens.npy'\nseq_len = 8\nsteps = 1000\nlr = 1.0\nrecipe = 'rowwise_with_gw_hp'\n";
    let forms = [
        plain.to_owned(),
        format!("\u{FEFF}{plain}"),
        plain.replace('\n', "\r\n"),
        format!("\n{}", plain.replace('\n', "\n \n\n")),
        plain.trim_end().to_owned(),
        plain.replace("1000", "1e3").replace("1.0", "1").replace("rowwise_with_gw_hp", "ROWWISE-with-GW-hp"),
    ];
    for (run, form) in forms.iter().enumerate() {
        sandbox.write("run.toml", form);
        sandbox.fp8(&format!("train --config run.toml --deterministic --stop-at 1 --out {run}")).exits(0);
        let saved = |run| (sandbox.read(&format!("{run}/config.toml")), sandbox.files(&format!("{run}/checkpoints")));
        assert!(saved(run) == saved(0), "{form:?}");
    }
}

#[test]
fn a_bad_line_is_reported_with_its_number() {
    let sandbox = Sandbox::default();
    for (line, words) in [
        ("learning_rte = 1e-3", "unknown key `learning_rte`; did you mean `lr`?"),
        ("sed = 1", "did you mean `seed`?"),
        ("[training]", "unknown key `training`"),
        ("recipe = 'fp4'", "tilewise"),
        ("batch = 1.5", "`batch` cannot be 1.5"),
        ("no_fuse = 'yes'", "true or false"),
        ("bf16_head = 1", "true or false"),
        ("epochs = 2", "`steps`"),
        ("lr = ", ""),
    ] {
        sandbox.write("run.toml", format!("# A run\nsteps = 1\n{line}\n"));
        sandbox.fp8("train --config run.toml").is_refused(&["run.toml:3: ", words]);
    }
    for mark in [&b"\xFF\xFE"[..], b""] {
        sandbox.write("wide.toml", [mark, b"l\0r\0=\x001\0"].concat());
        sandbox.fp8("train --config wide.toml").is_refused(&["wide.toml", "UTF-16"]);
    }
    sandbox.fp8("train --config absent.toml").is_refused(&["absent.toml", "check the path"]);
}

#[test]
fn false_and_an_empty_list_win_over_the_config_of_a_resumed_run() {
    let sandbox = Sandbox::default();
    let line = "train --model llama --data tokens.npy --seq-len 8 --resume --out run";
    sandbox.fp8(&format!("{line} --no-fuse --bf16-layers o_proj --stop-at 1")).exits(0);
    sandbox.write("run.toml", "no_fuse = false\nbf16_layers = []");
    let said = sandbox.fp8(&format!("{line} --config run.toml --stop-at 2")).exits(0).stderr;
    assert!(
        said.contains("`no_fuse` was true, and is false") && said.contains("[\"o_proj\"], and is not set"),
        "{said}"
    );
}

#[test]
#[cfg(unix)]
fn a_path_may_start_at_home_and_is_no_pattern() {
    let sandbox = Sandbox::default();
    sandbox.write("home/ids.npy", sandbox.read("tokens.npy"));
    let train = |data: &str| {
        sandbox.write("run.toml", format!("model = 'llama'\ndata = {data}\nseq_len = 8\nsteps = 1\nout = '~/run'"));
        sandbox.fp8("train --config run.toml").env("HOME", sandbox.path("home"))
    };
    train("'~/*.npy'").is_refused(&["only a shell expands"]);
    train("[]").is_refused(&["not empty"]);
    train("['~/ids.npy']").exits(0);
    assert!(sandbox.path("home/run/model").exists() && !sandbox.path("~").exists());
}
