//! One curve of each run, by step.

use plotters::prelude::*;

use super::{Html, RunLog, html};
use crate::failure::{Failure, Result};

const SIZE: (u32, u32) = (560, 300);
/// A longer curve is drawn as the means of so many stretches.
const MAX_POINTS: usize = 500;
/// Okabe and Ito's, which stay apart for the colour-blind.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(86, 180, 233),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(60, 60, 60),
];

fn colour(index: usize) -> RGBColor {
    COLOURS[index % COLOURS.len()]
}

/// The name of the `index`th run, with its colour.
pub fn label(index: usize, run: &RunLog) -> Html {
    let RGBColor(red, green, blue) = colour(index);
    html!(
        "<span class=\"label\"><i style=\"background:{}\"></i>{}</span>",
        format!("rgb({red},{green},{blue})"),
        &run.name
    )
}

/// Nothing, if no run has the curve.
pub fn of(runs: &[RunLog], key: &str, title: &str) -> Result<Html> {
    let curves = runs.iter().map(|run| thin(run.curve(key))).enumerate();
    let curves: Vec<_> = curves.filter(|(_, points)| !points.is_empty()).collect();
    if curves.is_empty() {
        return Ok(Html::default());
    }
    let steps = runs.iter().map(|run| run.steps).max().unwrap_or(0).max(1);
    let svg = draw(&curves, steps).map_err(|cause| Failure::run(format!("cannot draw a chart: {cause}")))?;
    let legend: Html = curves.iter().map(|&(index, _)| label(index, &runs[index])).collect();
    Ok(html!("<figure><h3>{}</h3>{}<figcaption>{}</figcaption></figure>\n", title, Html::trusted(svg), legend))
}

fn thin(points: &[(f64, f64)]) -> Vec<(f64, f64)> {
    let mean = |points: &[(f64, f64)]| {
        let count = points.len() as f64;
        points.iter().fold((0.0, 0.0), |(x, y), (step, value)| (x + step / count, y + value / count))
    };
    points.chunks(points.len().div_ceil(MAX_POINTS).max(1)).map(mean).collect()
}

/// It holds only numbers.
fn draw(curves: &[(usize, Vec<(f64, f64)>)], steps: u64) -> std::result::Result<String, Box<dyn std::error::Error>> {
    let values = curves.iter().flat_map(|(_, points)| points).map(|&(_, value)| value.clamp(-1e38, 1e38));
    let (low, high) = values.fold((f64::MAX, f64::MIN), |(low, high), value| (low.min(value), high.max(value)));
    let margin = Some((0.05 * (high - low)).max(1e-3 * high.abs())).filter(|&margin| margin > 0.0).unwrap_or(1.0);
    let (bottom, top) = (if low < 0.0 { low - margin } else { (low - margin).max(0.0) }, high + margin);
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .margin(8)
            .margin_right(24)
            .x_label_area_size(36)
            .y_label_area_size(56)
            .build_cartesian_2d(0.0..steps as f64, bottom..top)?;
        (chart.configure_mesh().x_desc("step").x_labels(6.min(steps as usize + 1)).y_labels(6).max_light_lines(0))
            .x_label_formatter(&|&step| short(step))
            .y_label_formatter(&|&value| short(value))
            .bold_line_style(BLACK.mix(0.08))
            .axis_style(BLACK.mix(0.3))
            .label_style(("sans-serif", 15))
            .draw()?;
        for (index, points) in curves {
            let line = LineSeries::new(points.iter().copied(), colour(*index).filled().stroke_width(2));
            chart.draw_series(line.point_size(if points.len() <= 20 { 3 } else { 0 }))?;
        }
        area.present()?;
    }
    Ok(svg)
}

/// To five digits at most, without the zeros that end them.
fn short(value: f64) -> String {
    let rounded: f64 = format!("{value:.4e}").parse().unwrap_or(value);
    if rounded == 0.0 || (1e-3..1e7).contains(&rounded.abs()) { rounded.to_string() } else { format!("{rounded:e}") }
}
