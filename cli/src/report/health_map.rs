//! A run's operands as a grid: a row for each kind, and a column for each block.

use std::collections::BTreeMap;

use fp8_models::{Loss, Reading};

use super::run::lost_percent;
use super::{Html, RunLog, html};

type Cell<'a> = &'a (Reading, Loss);
/// A cell's text, and how bad that is, from 0 to 1.
type Figure = fn(&Loss) -> (String, f64);

const FIGURES: [(&str, Figure); 2] = [
    ("Signal-to-noise ratio, dB", |loss| (format!("{:.0}", loss.snr_db), (32.0 - f64::from(loss.snr_db)) / 24.0)),
    ("Values flushed or saturated, %", |loss| {
        (format!("{:.0}", lost_percent(loss)), (lost_percent(loss) / 60.0).sqrt())
    }),
];

/// Nothing, for a run without FP8.
pub fn of(run: &RunLog) -> Html {
    if run.operands.is_empty() {
        return Html::default();
    }
    let mut rows: Vec<(String, BTreeMap<usize, Cell>)> = Vec::new();
    for cell @ (Reading { layer, operand, .. }, _) in &run.operands {
        let (block, module) = split(layer);
        let kind = format!("{module} {operand}");
        match rows.iter_mut().find(|(other, _)| *other == kind) {
            Some((_, cells)) => _ = cells.insert(block, cell),
            None => rows.push((kind, [(block, cell)].into())),
        }
    }
    // The three operands of a module come together.
    let modules: Vec<_> = run.operands.iter().map(|(reading, _)| split(&reading.layer).1).collect();
    rows.sort_by_key(|(kind, _)| modules.iter().position(|module| kind.split(' ').next() == Some(module)));
    let maps: Html = FIGURES.iter().map(|(title, figure)| map(title, &rows, *figure)).collect();
    let harmed = run.operands.iter().filter_map(|(Reading { layer, operand, .. }, loss)| {
        Some(html!("<li>The {} of <code>{}</code>: {}.</li>", operand, layer, loss.problem()?))
    });
    html!(
        "<h3>{}: the worst step of each operand, by layer</h3><div class=\"maps\">{}</div><ul class=\"harmed\">{}</ul>\n",
        &run.name,
        maps,
        harmed.collect::<Html>(),
    )
}

/// `model.layers.3.mlp.down_proj` is `mlp.down_proj` of block 3.
fn split(layer: &str) -> (usize, &str) {
    let numbered = layer.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.'));
    numbered.and_then(|(number, module)| Some((number.parse().ok()?, module))).unwrap_or((0, layer))
}

fn map(title: &str, rows: &[(String, BTreeMap<usize, Cell>)], figure: Figure) -> Html {
    let mut blocks: Vec<_> = rows.iter().flat_map(|(_, cells)| cells.keys()).collect();
    blocks.sort();
    blocks.dedup();
    let mut lines: Html = blocks.iter().map(|block| html!("<th>{}</th>", block.to_string())).collect();
    lines = html!("<tr><th>layer</th>{}</tr>\n", lines);
    for (kind, cells) in rows {
        let cells = blocks.iter().map(|block| cells.get(block).map_or(html!("<td></td>"), |&it| cell(it, figure)));
        lines += html!("<tr><th>{}</th>{}</tr>\n", kind, cells.collect::<Html>());
    }
    html!("<div class=\"wide\"><table class=\"map\"><caption>{}</caption>{}</table></div>", title, lines)
}

fn cell((Reading { layer, operand, amax, .. }, loss): Cell, figure: Figure) -> Html {
    let (text, badness) = figure(loss);
    let (badness, amax) = (badness.clamp(0.0, 1.0), amax.unwrap_or(f32::NAN));
    let colour = format!("hsl({:.0} 90% {:.0}%)", 55.0 - 50.0 * badness, 97.0 - 35.0 * badness);
    let (saturated, flushed, snr) = (100.0 * loss.saturated, 100.0 * loss.flushed, loss.snr_db);
    let details =
        format!("{operand} of {layer}\namax {amax:.3e}\n{saturated:.3}% saturated\n{flushed:.3}% flushed\n{snr:.1} dB");
    let class = if loss.problem().is_some() { "harmed" } else { "" };
    html!("<td class=\"{}\" style=\"background:{}\" title=\"{}\">{}</td>", class, colour, details, text)
}
