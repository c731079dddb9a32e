//! `fp8 export`

use fp8_models::{ExportFormat, Exported, Progress, Source};
use indicatif::{HumanBytes, HumanCount};
use serde_json::json;

use crate::args::ExportArgs;
use crate::console::Console;
use crate::failure::Result;

pub fn run(ExportArgs { model, tokenizer, format, bf16, out }: &ExportArgs, console: &mut Console) -> Result<()> {
    let mut source = Source::open(model, tokenizer.as_deref(), console)?;
    source.keep_in_bf16(&bf16.bf16_layers, console)?;
    if *format == ExportFormat::Bf16 && !bf16.bf16_layers.is_empty() {
        console.note("without --format fp8, --bf16-layers has no effect");
    }
    // A signal must not leave gigabytes behind in a hidden folder.
    console.signals.catch()?;
    console.signals.defer();
    let Exported { bytes, fp8_weights, .. } = source.export(*format, out, console)?;
    let weights = source.config().parameters();
    let precision = match fp8_weights {
        0 => "in BF16".to_owned(),
        _ => format!("{:.0}% of them in FP8", 100.0 * fp8_weights as f64 / weights as f64),
    };
    console.result(
        &format!("wrote {} weights, {precision}, to {} ({})", HumanCount(weights), out.display(), HumanBytes(bytes)),
        json!({"weights": weights, "fp8_weights": fp8_weights, "bytes": bytes, "out": out.to_string_lossy()}),
    );
    Ok(())
}
