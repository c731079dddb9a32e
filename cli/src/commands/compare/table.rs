//! The result of a comparison, on the console and in its report.

use std::path::Path;

use indicatif::HumanCount;
use serde_json::json;

use super::gap::{Gap, deviation, mean};
use crate::console::Console;
use crate::failure::{Failure, Result};
use crate::report::{self, Html, RunLog, html};

const HEADS: [&str; 6] = ["run", "tokens/s", "speed", "validation loss", "gap", "verdict"];

pub struct Branch {
    pub log: RunLog,
    /// None if it diverged.
    pub loss: Option<f64>,
}

/// A recipe's or an optimizer's branches, one for each seed.
pub struct Contender {
    pub name: String,
    pub branches: Vec<Branch>,
}

impl Contender {
    fn logs(&self) -> impl Iterator<Item = &RunLog> {
        self.branches.iter().map(|branch| &branch.log)
    }

    fn losses(&self) -> Option<Vec<f64>> {
        self.branches.iter().map(|branch| branch.loss).collect()
    }

    fn speed(&self) -> f64 {
        mean(&self.logs().map(RunLog::speed).collect::<Vec<_>>())
    }
}

/// The first is the baseline.
pub fn conclude(contenders: Vec<Contender>, page: &Path, console: &Console) -> Result<()> {
    let Some(baselines) = contenders[0].losses() else {
        let name = &contenders[0].name;
        return Err(Failure::run(format!("{name} has diverged, so nothing compares with it; lower --lr")));
    };
    let mut rows = Vec::new();
    console.text(&line(&HEADS.map(String::from)));
    for (index, contender) in contenders.iter().enumerate() {
        let (losses, speed) = (contender.losses(), contender.speed() / contenders[0].speed());
        let (loss, gap) = (losses.as_deref().map(mean), losses.as_ref().map(|losses| Gap::between(losses, &baselines)));
        let harmed = contender.logs().map(RunLog::harmed).max().unwrap_or(0);
        let skipped: u64 = contender.logs().map(|log| log.skipped).sum();
        let mut verdict = String::from(if index == 0 { "baseline" } else { gap.map_or("diverged", Gap::verdict) });
        verdict.extend((harmed > 0).then(|| format!(", {harmed} operands harmed")));
        verdict.extend((skipped > 0).then(|| format!(", {skipped} steps skipped")));
        let in_percent = |gap: Gap| format!("{:+.3}% ± {:.3}", 100.0 * gap.mean, 100.0 * gap.margin);
        let row = [
            contender.name.clone(),
            HumanCount(contender.speed().round() as u64).to_string(),
            format!("{speed:.2}x"),
            loss.map_or("-".into(), |loss| format!("{loss:.4}")),
            gap.filter(|_| index > 0).map_or("-".into(), in_percent),
            verdict.clone(),
        ];
        let json = json!({
            "run": contender.name, "recipe": contender.branches[0].log.config.text("recipe"),
            "optimizer": contender.branches[0].log.config.text("optimizer"),
            "tokens_per_s": contender.speed(), "speed": speed, "val_loss": loss, "val_losses": losses,
            "gap": gap.map(|gap| gap.mean), "gap_interval": gap.map(Gap::interval),
            "skipped_steps": skipped, "harmed_operands": harmed, "verdict": verdict,
        });
        console.result(line(&row).trim_end(), json);
        rows.push(row.map(Html::from).into());
    }
    let remark = format!(
        "Each gap is the mean of {} pairs, with its 95% confidence interval. More --seeds or longer branches narrow that.",
        baselines.len()
    );
    let top = html!("<h2>Comparison</h2>{}<p>{}</p>", report::table(&HEADS, rows.into_iter()), &remark);
    let first_branches = contenders.into_iter().filter_map(|contender| contender.branches.into_iter().next());
    report::write(page, &first_branches.map(|branch| branch.log).collect::<Vec<_>>(), top)?;
    let json = json!({"noise_floor": deviation(&baselines) / mean(&baselines), "report": page.to_string_lossy()});
    console.result(&format!("\n{remark}\nwrote {}", page.display()), json);
    Ok(())
}

fn line([run, tokens, speed, loss, gap, verdict]: &[String; 6]) -> String {
    format!("{run:<20}{tokens:>10}{speed:>8}{loss:>17}{gap:>19}  {verdict}\n")
}
