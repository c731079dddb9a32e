//! `fp8 tokenize`

use std::time::Instant;

use fp8_models::Progress;
use indicatif::HumanCount;
use serde_json::json;

use crate::args::TokenizeArgs;
use crate::console::Console;
use crate::failure::Result;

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
