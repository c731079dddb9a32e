//! `--optimizer muon` and `--qk-clip`.

use fp8_tests::{Sandbox, json_lines, number};
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::outside::python;

const SETUP: &str = "--data tokens.npy --seq-len 48 --batch 4 --lr 3e-3 --warmup 0 --schedule constant --no-shuffle";

fn max_logits(sandbox: &Sandbox, run: &str) -> Vec<Vec<f64>> {
    let lines = json_lines(&String::from_utf8(sandbox.read(&format!("{run}/health.jsonl"))).unwrap());
    lines.iter().map(|line| serde_json::from_value(line["max_logits"].clone()).unwrap()).collect()
}

#[test]
#[ignore = "needs Python with transformers"]
fn five_steps_match_pytorchs_muon_and_a_plain_qk_clip() {
    let sandbox = Sandbox::default();
    sandbox.add_model("qwen2");
    sandbox.add_tokens("qwen2");
    let jobs = [("llama", 1, 0), ("deepseek", 1, 0), ("qwen2", 16, 25), ("deepseek", 16, 25)];
    let theirs: Value = serde_json::from_str(&python(&sandbox, "muon_losses.py", &[&json!(jobs).to_string()])).unwrap();

    for (job, (model, _, qk_clip)) in jobs.into_iter().enumerate() {
        let flags = format!("--recipe fp32 --no-balance --aux-loss 0 --health-every 1 --qk-clip {qk_clip}");
        let run = format!("run-{job}");
        sandbox
            .fp8(&format!("train --model steep-{job} {SETUP} {flags} --optimizer muon --steps 5 --out {run}"))
            .exits(0);
        for (step, (line, logits)) in sandbox.metrics(&run).iter().zip(max_logits(&sandbox, &run)).enumerate() {
            let expected = &theirs[job][step];
            assert!((number(line, "loss") - number(expected, "loss")).abs() < 0.01, "{model}: {line} {expected}");
            for (layer, logit) in logits.iter().enumerate() {
                let ratio = logit / expected["max_logits"][layer].as_f64().unwrap();
                assert!((ratio - 1.0).abs() < 0.01, "{model}: {logits:?} {expected}");
            }
        }
        // The loss alone would not show one matrix that has moved in another way.
        let [start, ours, theirs] = [format!("steep-{job}"), format!("{run}/model"), format!("trained-{job}")]
            .map(|model| sandbox.tensors(&model));
        let apart = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt();
        for (name, theirs) in
            theirs.iter().filter(|(name, _)| name.ends_with("proj.weight") && !name.contains("experts"))
        {
            let share = apart(&ours[name], theirs) / apart(&start[name], theirs);
            assert!(share < 0.06, "{model}: {name} is off by {share} of its way");
        }
    }
}

#[test]
fn muon_resumes_bit_for_bit_and_keeps_no_second_moments_of_its_matrices() {
    let sandbox = Sandbox::default();
    let runs = [("deepseek --state bf16 --qk-clip 20", "model"), ("llama --lora-rank 4", "adapter")];
    for (flags, result) in runs {
        let train = format!("train --model {flags} {SETUP} --optimizer muon --steps 3 --out {result}");
        sandbox.fp8(&format!("{train}-whole")).exits(0);
        sandbox.fp8(&format!("{train}-resumed --stop-at 2")).exits(0);
        sandbox.fp8(&format!("train --resume --out {result}-resumed")).exits(0);
        let [whole, resumed] = ["whole", "resumed"].map(|run| sandbox.files(&format!("{result}-{run}/{result}")));
        assert!(whole == resumed, "{flags}");
    }
    let second = sandbox.tensors("model-whole/checkpoints/step-00000003/second_moments");
    assert!(
        second.keys().all(|name| !name.contains("_proj")) && second.keys().any(|name| name.ends_with("gate.weight"))
    );
}

/// Without its bias correction, a step of these betas would be three to six times as long.
#[test]
fn adamw_after_muon_starts_anew_also_across_a_resume() {
    let sandbox = Sandbox::default();
    let flags = format!("{SETUP} --betas 0.9,0.999");
    sandbox.fp8(&format!("train --model llama {flags} --optimizer muon --steps 5 --out first")).exits(0);
    sandbox.fp8("train --init-from first --optimizer adamw --steps 3 --stop-at 1 --out phase").exits(0);
    sandbox.fp8("train --resume --out phase").exits(0);
    sandbox.fp8(&format!("train --model first/model {flags} --steps 3 --out fresh")).exits(0);
    assert!(sandbox.tensors("phase/model") == sandbox.tensors("fresh/model"));
}

#[test]
fn qk_clip_takes_no_sink_for_a_logit() {
    let sandbox = Sandbox::default();
    sandbox.add_model("gpt_oss");
    sandbox.add_tokens("gpt_oss");
    let mut file = sandbox.read("gpt_oss/model.safetensors");
    let (header, tensors) = SafeTensors::read_metadata(&file).unwrap();
    let (start, end) = tensors.info("model.layers.0.self_attn.sinks").unwrap().data_offsets;
    // It is 25 in BF16.
    file[8 + header..][start..end].as_chunks_mut().0.fill(0x41C8u16.to_le_bytes());
    sandbox.write("gpt_oss/model.safetensors", file);
    for qk_clip in [0, 20] {
        sandbox.fp8(&format!("train --model gpt_oss {SETUP} --steps 2 --qk-clip {qk_clip} --out {qk_clip}")).exits(0);
    }
    assert!(sandbox.tensors("0/model") == sandbox.tensors("20/model"));
}

#[test]
fn qk_clip_holds_the_logits_that_a_high_learning_rate_would_let_grow() {
    let sandbox = Sandbox::default();
    for model in ["llama", "deepseek"] {
        let largest = |qk_clip: u32| {
            let run = format!("{model}-{qk_clip}");
            let flags = format!("--lr 0.2 --weight-decay 0 --steps 8 --health-every 8 --qk-clip {qk_clip} --out {run}");
            let setup = SETUP.replace("--lr 3e-3", "");
            sandbox.fp8(&format!("train --model {model} {setup} {flags}")).exits(0);
            max_logits(&sandbox, &run)[1].iter().copied().fold(0.0, f64::max)
        };
        let [free, clipped] = [0, 20].map(largest);
        assert!(free > 100.0 && clipped < free / 2.0, "{model}: {free} {clipped}");
    }
    sandbox.fp8("train --qk-clip 5").is_refused(&["--qk-clip", "20 or more"]);
    sandbox.fp8("train --momentum 1").is_refused(&["--momentum", "below 1"]);
}
