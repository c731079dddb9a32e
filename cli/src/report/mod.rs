//! One HTML page about some runs. It has no script and loads nothing.

mod chart;
mod expert_map;
mod health_map;
mod html;
mod run;

use std::fs;
use std::path::Path;

use fp8_data::files::partial;
use indicatif::HumanCount;

pub(crate) use self::html::html;
pub use self::html::{Html, table};
pub use self::run::RunLog;
use crate::failure::{Failure, Result};

/// Marks a page as ours, and so as one that may be written again.
const GENERATOR: &str = r#"<meta name="generator" content="fp8">"#;
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";

/// The key of a curve in a [`RunLog`], and the title of its chart.
const TRAINING: [(&str, &str); 6] = [
    ("loss", "Training loss"),
    ("val_loss", "Validation loss"),
    ("lr", "Learning rate"),
    ("tokens_per_s", "Tokens per second"),
    ("grad_norm", "Gradient norm"),
    (run::LOGIT, "Largest attention logit"),
];
const EXPERTS: [(&str, &str); 2] =
    [("max_expert_load", "Busiest expert, over the mean"), ("min_expert_load", "Idlest expert, over the mean")];
const HEALTH: [(&str, &str); 2] = [
    (run::SNR, "Lowest signal-to-noise ratio of any operand, dB"),
    (run::LOST, "Most values flushed or saturated in any operand, %"),
];

/// Writes the page, with `verdict` at its top.
pub fn write(path: &Path, runs: &[RunLog], verdict: Html) -> Result<()> {
    let failed = |cause| Failure::run(format!("{}: cannot be written: {cause}", path.display()));
    if path.is_file() && !String::from_utf8_lossy(&fs::read(path).map_err(failed)?).contains(GENERATOR) {
        return Err(Failure::input(format!(
            "{} is not a report, and is not overwritten; change --out",
            path.display()
        )));
    }
    let sections = [
        ("Training", &TRAINING[..], Html::default()),
        ("Expert load", &EXPERTS, runs.iter().map(expert_map::of).collect()),
        ("FP8 health", &HEALTH, runs.iter().map(health_map::of).collect()),
    ];
    let mut body = html!("{}<h2>Runs</h2>{}", verdict, overview(runs));
    for (title, curves, rest) in sections {
        let charts = curves.iter().map(|(key, title)| chart::of(runs, key, title)).collect::<Result<Html>>()?;
        if !charts.is_empty() {
            body += html!("<h2>{}</h2><div class=\"charts\">{}</div>{}", title, charts, rest);
        }
    }
    let names = runs.iter().map(|run| &run.name[..]).collect::<Vec<_>>().join(", ");
    let page = format!(
        "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">{GENERATOR}\
         <meta http-equiv=\"Content-Security-Policy\" content=\"{POLICY}\">\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">{}\n<style>\n{}</style></head>\n\
         <body><h1>fp8 report</h1>{body}</body></html>\n",
        html!("<title>fp8: {}</title>", names),
        include_str!("page.css"),
    );
    path.parent().map_or(Ok(()), fs::create_dir_all).map_err(failed)?;
    if path.exists() && !path.is_file() {
        // Such as /dev/stdout.
        return fs::write(path, page).map_err(failed);
    }
    // An earlier report stays until this one is whole, and a link to it stays a link.
    partial::replace(&path.canonicalize().unwrap_or(path.to_owned()), page.as_bytes()).map_err(failed)
}

fn overview(runs: &[RunLog]) -> Html {
    let number = |value: Option<f64>| value.map_or("–".into(), |value| format!("{value:.4}"));
    let row = |(index, run): (usize, &RunLog)| {
        let texts = [
            run.config.text("model"),
            run.config.text("recipe"),
            HumanCount(run.steps).to_string(),
            number(run.last("loss")),
            number(run.last("val_loss")),
            HumanCount(run.speed().round() as u64).to_string(),
            run.skipped.to_string(),
            run.harmed().to_string(),
        ];
        [chart::label(index, run)].into_iter().chain(texts.map(|text| html!("{}", text))).collect()
    };
    let heads =
        ["Run", "Model", "Recipe", "Steps", "Loss", "Validation loss", "Tokens/s", "Skipped steps", "Harmed operands"];
    table(&heads, runs.iter().enumerate().map(row))
}
