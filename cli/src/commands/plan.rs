//! `fp8 plan`

use clap::Args;
use fp8_core::Recipe;
use fp8_host::{Ranks, Traffic};
use fp8_models::{HostPlan, MemoryPlan, PlannedValue, Progress, Projection};
use serde_json::{Value, json};

use crate::args::StepArgs;
use crate::args::values::card;
use crate::cards::PlannedCard;
use crate::console::{Console, gib, speed};
use crate::device::DeviceArgs;
use crate::failure::{Failure, Result};

/// Smaller values are left out of the text, where they would only be noise.
const NOTABLE_SHARE: u64 = 50;
/// What a card that is not there is taken to have of its host's memory.
const ASSUMED_HOST_BYTES: u64 = 100 << 30;

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct PlanArgs {
    #[command(flatten)]
    pub step: StepArgs,
    #[arg(long, value_parser = card, help = PlannedCard::help())]
    pub card: Option<PlannedCard>,
    /// Give the model this many layers
    #[arg(long, value_name = "N", conflicts_with = "adapter")]
    pub layers: Option<usize>,
}

pub fn run(args: &PlanArgs, console: &mut Console) -> Result<()> {
    let mut source = args.step.source(console)?;
    if let Some(layers) = args.layers {
        source = source.with_layers(layers)?;
    }
    let ranks = Ranks::imaginary(0, args.step.ranks.gpus.map_or(1, usize::from));
    let mut settings = args.step.settings_on(ranks.count(), &mut source, console)?;
    let stream = match args.card {
        Some(_) if settings.recipe == Recipe::Fp32 => {
            return Err(Failure::input("only the CPU computes the fp32 recipe; leave out --card"));
        }
        Some(card) => {
            let DeviceArgs { ref backend, flavor, plain, .. } = args.step.device.device;
            if !backend.eq_ignore_ascii_case("auto") || flavor.is_some() || plain {
                console.note("--card stands for the whole device, so --backend, --flavor and --plain are ignored");
            }
            settings.host_memory.get_or_insert(ASSUMED_HOST_BYTES);
            card.stand_in()?.stream().with_fusion(!args.step.device.no_fuse)
        }
        None => args.step.device.open(Some(settings.recipe), console)?,
    }
    .with_ranks(&ranks);
    settings = args.step.size_step(&stream, &source, settings, None)?;
    settings = args.step.lay_out(&stream, &source, settings, console)?;
    settings.recipe = args.step.choose_recipe(&stream, &mut source, settings, console)?;
    let plan = MemoryPlan::new(&stream, &source, settings, console)?;

    let (model, device, recipe, state) = (&args.step.model, stream.device(), settings.recipe, plan.state.name());
    let work = format!("{} x {} x {}", settings.seq_len, settings.batch, settings.grad_accum);
    let each = if ranks.count() > 1 { format!("each of {} x ", ranks.count()) } else { String::new() };
    let HostPlan { room, peak, weights, gradients, moments, activations, link_rate, duplex_link_rate, .. } = plan.host;
    let kinds = [
        ("weights", plan.weights, Some(weights)),
        ("gradients", plan.gradients, Some(gradients)),
        ("moments", plan.moments, Some(moments)),
        ("cached weights", plan.cached_weights, None),
        ("activations", plan.activations, Some(activations)),
        ("working", plan.working, None),
        ("peak", plan.peak, Some(peak)),
        ("room", plan.room, Some(room)),
    ];
    let mut text =
        format!("{model}, {} layers, {work}, {recipe}, {state} state, on {each}{device}\n\n", source.config().layers());
    if settings.pipeline_ranks.is_some_and(|ranks| ranks > 1) {
        text += &format!("rank {} along the pipeline takes the most memory:\n", plan.pipeline_rank);
    }
    let column = |bytes: u64| format!("{:>9.2} GiB", gib(bytes));
    if peak > 0 {
        text += &format!("{:16}{:>13}{:>13}\n", "", "device", "host");
    }
    for (kind, on_device, on_host) in kinds {
        let on_host = on_host.filter(|&bytes| bytes > 0 && peak > 0).map_or(String::new(), column);
        text += &format!("{kind:<16}{}{on_host}\n", column(on_device));
    }
    text += &table(&plan.values);
    if plan.borrowed > 0 {
        text += &format!("\nanother {:.2} GiB of activations borrow the place of gradients", gib(plan.borrowed));
    }
    text += &match plan.values.iter().all(|value| value.remade_in.is_empty()) {
        true => "\nnothing is recomputed".to_owned(),
        false => format!(
            "\nwhat is recomputed takes about {:.0}% of the time of a forward pass",
            100.0 * plan.recomputed_share
        ),
    };

    let mut json = json!({
        "card": device.info().name.as_str(),
        "model": model,
        "layers": source.config().layers(),
        "batch": settings.batch,
        "grad_accum": settings.grad_accum,
        "recipe": recipe.name(),
        "bf16_layers": source.bf16_layers(),
        "lora_rank": source.lora().map(|(rank, _)| rank),
        "trainable_weights": source.config().trainable_parameters(),
        "state": state,
        "borrowed_gib": gib(plan.borrowed),
        "recomputed_share": plan.recomputed_share,
    });
    for (kind, on_device, on_host) in kinds {
        json[format!("{}_gib", kind.replace(' ', "_"))] = gib(on_device).into();
        if let Some(bytes) = on_host {
            json[format!("host_{kind}_gib")] = gib(bytes).into();
        }
    }
    json["values"] = json!(plan.values);
    if let Some((rate, duplex)) = link_rate.zip(duplex_link_rate) {
        json["host_link_gb_per_s"] = (rate / 1e9).into();
        json["host_duplex_gb_per_s"] = (duplex / 1e9).into();
        text += &format!("\nthe link to the host is taken to move {:.0} GB/s each way", rate / 1e9);
        if duplex < rate {
            text += &format!(", and {:.0} while both are busy", duplex / 1e9);
        }
    }
    if ranks.count() > 1 {
        json["ranks"] = ranks.count().into();
        text += &traffic(&plan.traffic, &mut json);
        json["layout"] = settings.layout(source.config(), ranks.count())?.into();
        text += &match plan.projection.knows_card {
            true => {
                let projected = projection(&plan.projection, settings.tokens(), "the busiest rank", &mut json);
                format!("{projected}\nit assumes that {}", plan.projection.assumptions())
            }
            false => "\n--card adds a projection of the step's time".into(),
        };
    } else if args.card.is_some() {
        let projected = projection(&plan.projection, settings.tokens(), "the device", &mut json);
        text += if peak > 0 { &projected } else { "" };
    }
    console.result(&text, json);
    Ok(())
}

fn traffic(kinds: &[Traffic], json: &mut Value) -> String {
    let entry = |kind: &Traffic| json!({"collective": kind.name, "ranks": kind.ranks, "stride": kind.stride, "bytes": kind.bytes});
    json["traffic"] = kinds.iter().map(entry).collect();
    let line = |&Traffic { name, bytes, ranks, stride, .. }: &Traffic| {
        let apart = if stride > 1 { format!(", {stride} apart") } else { String::new() };
        format!("{name:<16}{:>9.2} GiB among {ranks} ranks{apart}\n", gib(bytes))
    };
    format!("\n\neach rank sends in a step\n{}", kinds.iter().map(line).collect::<String>())
}

fn projection(step: &Projection, tokens: usize, who: &str, json: &mut Value) -> String {
    let (seconds, busiest, assumptions) = (step.seconds, &step.stages[step.busiest()], step.assumptions());
    json["projection"] = json!({
        "step_seconds": seconds,
        "tokens_per_s": tokens as f64 / seconds,
        "compute_seconds": busiest.compute,
        "exposed_seconds": seconds - busiest.compute,
        "waits": busiest.waits,
        "assumptions": assumptions,
    });
    format!(
        "\nprojection, not a measurement: {seconds:.2} s a step, {}\n{who} computes for {:.2} s, and {}",
        speed(tokens as f64 / seconds, None),
        busiest.compute,
        waits(busiest.waits.iter().map(|(reason, waited)| (*reason, waited / seconds)))
    )
}

/// What a rank waits for, with the share of the step for each.
pub fn waits<'a>(shares: impl Iterator<Item = (&'a str, f64)>) -> String {
    let notable =
        shares.filter(|(_, share)| *share >= 0.0005).map(|(reason, share)| format!("{reason} {:.1}%", 100.0 * share));
    let list = notable.collect::<Vec<_>>().join(", ");
    if list.is_empty() { "waits for nothing".into() } else { format!("of the step waits for {list}") }
}

fn table(values: &[PlannedValue]) -> String {
    let largest = values.iter().filter(|value| !value.of_weights).map(|value| value.bytes).max().unwrap_or(0);
    let notable: Vec<_> = values.iter().filter(|value| value.bytes >= largest / NOTABLE_SHARE).collect();
    let width = notable.iter().map(|value| value.name.len()).max().unwrap_or(0);
    let borrows = values.iter().any(|value| !value.borrowing_in.is_empty());
    let offloads = values.iter().any(|value| !value.offloaded_in.is_empty());
    let row = |name: &str, mib: &str, [kept, borrowing, offloaded, recomputed]: [&str; 4]| {
        let column = |is_shown, text| if is_shown { format!("{text:<16} ") } else { String::new() };
        let moved = column(borrows, borrowing) + &column(offloads, offloaded);
        format!("{name:<width$} {mib:>9}  {kept:<16} {moved}{recomputed}\n")
    };
    let heads = ["kept in layers", "borrowing in", "offloaded in", "recomputed in"];
    let mut text = format!("\n{}", row("value", "MiB each", heads));
    for value in notable {
        let mib = format!("{:.1}", value.bytes as f64 / f64::from(1 << 20));
        let blocks =
            [&value.kept_in, &value.borrowing_in, &value.offloaded_in, &value.remade_in].map(|blocks| ranges(blocks));
        text += &row(&value.name, &mib, blocks.each_ref().map(String::as_str));
    }
    text
}

/// As in `0-13,15`.
fn ranges(numbers: &[usize]) -> String {
    let range = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let ranges: Vec<_> = numbers.chunk_by(|a, b| a + 1 == *b).map(range).collect();
    if ranges.is_empty() { "-".into() } else { ranges.join(",") }
}
