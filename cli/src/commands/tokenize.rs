//! `fp8 tokenize`

use std::path::PathBuf;
use std::time::Instant;

use clap::Args;
use fp8_models::Progress;
use indicatif::HumanCount;
use serde_json::json;

use crate::args::{RecordArgs, TemplateArgs};
use crate::console::Console;
use crate::failure::Result;

#[derive(Args)]
pub struct TokenizeArgs {
    /// Files or folders of text, JSON Lines or Parquet, perhaps compressed with gzip or zstd
    #[arg(long, value_name = "PATH", num_args = 1.., required = true)]
    pub data: Vec<PathBuf>,
    #[command(flatten)]
    pub records: RecordArgs,
    /// A tokenizer.json, or a folder or hub name that has one [default: bytes]
    #[arg(long, alias = "model")]
    pub tokenizer: Option<String>,
    #[command(flatten)]
    pub template: TemplateArgs,
    /// The folder to make
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
}

pub fn run(
    TokenizeArgs { data, records, tokenizer, template, out }: &TokenizeArgs,
    console: &mut Console,
) -> Result<()> {
    if tokenizer.is_none() {
        console.note("without --tokenizer, each byte is a token");
    }
    // A signal must not leave gigabytes behind in a hidden folder.
    console.signals.catch()?;
    console.signals.defer();
    let start = Instant::now();
    let prepared = fp8_models::prepare(
        data,
        &records.field,
        tokenizer.as_deref(),
        template.chat_template.as_deref(),
        out,
        console,
    )?;
    let (documents, tokens, seconds) = (prepared.documents, prepared.tokens, start.elapsed().as_secs_f64());
    console.result(
        &format!(
            "wrote {} tokens of {} documents to {} in {seconds:.1} s",
            HumanCount(tokens),
            HumanCount(documents),
            out.display()
        ),
        json!({"tokens": tokens, "documents": documents, "seconds": seconds, "out": out.to_string_lossy()}),
    );
    Ok(())
}
