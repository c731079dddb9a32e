//! `fp8 eval`

use std::path::PathBuf;

use clap::Args;
use fp8_models::{Corpus, Evaluation, Model, Source};
use indicatif::HumanCount;
use serde_json::json;

use crate::args::{InferenceArgs, RecordArgs, SequenceArgs};
use crate::console::Console;
use crate::failure::{Failure, Result};

#[derive(Args)]
pub struct EvalArgs {
    #[command(flatten)]
    pub inference: InferenceArgs,
    /// Files, folders or hf://datasets/OWNER/NAME: text, chats, JSON, CSV, Parquet, Arrow, token ids, or a tokenized corpus
    #[arg(long, value_name = "PATH", num_args = 1.., required = true)]
    pub data: Vec<PathBuf>,
    #[command(flatten)]
    pub records: RecordArgs,
    #[command(flatten)]
    pub sequences: SequenceArgs,
}

impl EvalArgs {
    /// The data, and the sequences of a batch.
    pub fn corpus(&self, source: &Source, console: &mut Console) -> Result<(Corpus, usize)> {
        let Self { data, records, sequences, .. } = self;
        let corpus = Corpus::read_with(data, &records.options(true), source, sequences.seq_len, console)?;
        let settings = sequences.fitted_to(&corpus).settings(source, console)?;
        corpus.report(console);
        Ok((sequences.mask(corpus, console)?, settings.batch))
    }
}

pub fn run(args @ EvalArgs { inference, .. }: &EvalArgs, console: &mut Console) -> Result<()> {
    let (source, recipe) = (inference.source(console)?, inference.recipe);
    let (corpus, batch) = args.corpus(&source, console)?;
    let stream = inference.device.open(Some(recipe), console)?;
    let model = Model::load(&stream, &source, recipe, inference.seed, console)?;
    let Evaluation { loss, tokens, .. } = model.evaluate(&corpus, batch, console)?;
    if !loss.is_finite() {
        return Err(Failure::run("the loss is not finite; the model's weights have diverged or are damaged"));
    }
    inference.note_emulation(&stream, console);
    let perplexity = loss.exp();
    console.result(
        &format!("loss {loss:.5}, perplexity {perplexity:.3}, over {} tokens in {recipe}", HumanCount(tokens)),
        json!({"loss": loss, "perplexity": perplexity, "tokens": tokens, "recipe": recipe.name()}),
    );
    Ok(())
}
