//! The load of each expert of each layer, as a grid.

use fp8_models::Router;

use super::{Html, RunLog, html};

/// Nothing, for a run without experts.
pub fn of(run: &RunLog) -> Html {
    let Some((step, routers)) = &run.routers else { return Html::default() };
    let row = |Router { block, loads, .. }: &Router| {
        let cells: Html = loads.iter().enumerate().map(|(expert, &load)| cell(expert, load)).collect();
        html!("<tr><th>layer {}</th>{}</tr>\n", block.to_string(), cells)
    };
    html!(
        "<h3>{}: each expert's tokens in step {}</h3><div class=\"wide\"><table class=\"map experts\">\
         <caption>Blue is idle, and red has four times the mean or more</caption>{}</table></div>\n",
        &run.name,
        step.to_string(),
        routers.iter().map(row).collect::<Html>(),
    )
}

fn cell(expert: usize, load: f32) -> Html {
    let (hue, depth) = if load < 1.0 { (210, 1.0 - load) } else { (5, (load.log2() / 2.0).min(1.0)) };
    let colour = format!("hsl({hue} 80% {:.0}%)", 95.0 - 40.0 * depth);
    html!("<td style=\"background:{}\" title=\"{}\"></td>", colour, format!("expert {expert}: {load:.2}"))
}
