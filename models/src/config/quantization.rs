//! The keys of a checkpoint in the [published FP8 layout](crate::files::blocks).

use serde_json::{Value, json};

use super::keys::Keys;
use crate::error::{Result, refuse};
use crate::files::blocks::BLOCK;

pub(crate) const KEY: &str = "quantization_config";

fn published() -> [(&'static str, Value); 4] {
    [
        ("quant_method", json!("fp8")),
        ("fmt", json!("e4m3")),
        ("activation_scheme", json!("dynamic")),
        ("weight_block_size", json!([BLOCK, BLOCK])),
    ]
}

/// Refuses any other quantization.
pub(super) fn check(keys: Keys) -> Result<()> {
    let Some(given) = keys.get(KEY) else { return Ok(()) };
    for (key, ours) in published() {
        let (value, optional) = (&given[key], matches!(key, "fmt" | "activation_scheme"));
        if *value != ours && !(optional && value.is_null()) {
            refuse!(
                "`{KEY}` has {value} for `{key}`, and only {ours} is supported; use the model's BF16, F16 or F32 \
                 checkpoint"
            );
        }
    }
    Ok(())
}

/// The value of [`KEY`] for a checkpoint in which the `plain` modules are not quantized.
pub(crate) fn describe(plain: &[&str]) -> Value {
    // transformers reads the first of these, and vLLM the second.
    let lists = ["modules_to_not_convert", "ignored_layers"].map(|key| (key, json!(plain)));
    published().into_iter().chain(lists).collect()
}
