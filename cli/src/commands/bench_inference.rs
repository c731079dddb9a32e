//! `fp8 bench inference`

use std::path::PathBuf;
use std::time::Instant;

use clap::Args;
use fp8_data::files::partial::Partial;
use fp8_models::{Model, Sampling};
use serde_json::json;

use super::eval::EvalArgs;
use crate::console::{Console, speed};
use crate::failure::Result;

/// Of the evaluation and of the generation. The first also prepares kernels, and the fastest counts.
const ROUNDS: usize = 3;

#[derive(Args)]
pub struct BenchInferenceArgs {
    #[command(flatten)]
    pub eval: EvalArgs,
    /// The text to continue [default: the start of a document]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,
    /// The most tokens to add
    #[arg(long, value_name = "N", default_value_t = Sampling::default().tokens)]
    pub tokens: usize,
    /// Also time saving the model, to this new folder
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
}

pub fn run(BenchInferenceArgs { eval, prompt, tokens, out }: &BenchInferenceArgs, console: &mut Console) -> Result<()> {
    out.as_deref().map_or(Ok(()), Partial::check).map_err(fp8_models::Error::from)?;
    let (inference, recipe) = (&eval.inference, eval.inference.recipe);
    let (source, opening) = timed(|| inference.source(console))?;
    let (corpus, batch) = eval.corpus(&source, console)?;
    let stream = inference.device.open(Some(recipe), console)?;
    let (model, loading) = timed(|| {
        let model = Model::load(&stream, &source, recipe, inference.seed, console)?;
        Ok(stream.wait().map(|()| model)?)
    })?;

    let (evaluation, [first_eval, evaluating]) = in_rounds(|| Ok(model.evaluate(&corpus, batch, console)?))?;
    let mut sampling = Sampling::default();
    (sampling.tokens, sampling.seed) = (*tokens, inference.seed);
    let prompt = prompt.as_deref().unwrap_or_default();
    let (generated, [first_generate, generating]) = in_rounds(|| Ok(model.generate(prompt, sampling, |_| ())?))?;
    let saving = out.as_ref().map(|out| timed(|| Ok(model.save(out, console)?))).transpose()?.map(|((), time)| time);

    let (loading, eval_rate) = (opening + loading, evaluation.tokens as f64 / evaluating);
    let generate_rate = generated as f64 / generating;
    let mut text = format!(
        "{}, {recipe}: loads in {loading:.2} s, evaluates {}, generates {}",
        inference.model,
        speed(eval_rate, None),
        speed(generate_rate, None),
    );
    text.extend(saving.map(|seconds| format!(", saves in {seconds:.2} s")));
    let json = json!({
        "card": stream.device().info().name.as_str(),
        "recipe": recipe.name(),
        "load_seconds": loading,
        "loss": evaluation.loss,
        "eval_tokens": evaluation.tokens,
        "eval_tokens_per_s": eval_rate,
        "first_eval_seconds": first_eval,
        "generate_tokens": generated,
        "generate_tokens_per_s": generate_rate,
        "first_generate_seconds": first_generate,
        "save_seconds": saving,
    });
    console.result(&text, json);
    Ok(())
}

fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    work().map(|result| (result, start.elapsed().as_secs_f64()))
}

/// The result, with the seconds of the first round and of the fastest.
fn in_rounds<T>(mut work: impl FnMut() -> Result<T>) -> Result<(T, [f64; 2])> {
    let (result, first) = timed(&mut work)?;
    let fastest = (1..ROUNDS).try_fold(first, |least, _| timed(&mut work).map(|(_, seconds)| seconds.min(least)))?;
    Ok((result, [first, fastest]))
}
