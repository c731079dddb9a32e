//! What one of many ranks holds and sends, as a dry run records it. The command's tests run real ranks.

use std::collections::VecDeque;

use fp8_core::Recipe;
use fp8_host::{Call, Entry, Ranks, Traffic};
use fp8_nn::mesh::Sharding;
use fp8_nn::params::Placement;
use fp8_nn::recompute::Choices;

use super::{cpu, settings};
use crate::source::Source;
use crate::train::config::{Settings, State};
use crate::train::planner::{MemoryPlan, Plan, Planner};
use crate::train::trainer::Trainer;

fn preset(name: &str) -> Source {
    Source::open(name, None, &mut ()).unwrap()
}

/// The first of four ranks, after a micro-batch of a few tokens.
fn stepped(source: &Source, recipe: Recipe) -> Trainer<'_> {
    let stream = &cpu().dry_run().with_ranks(&Ranks::imaginary(0, 4));
    let mut planner = Planner { stream, source, settings: settings(recipe, [8, 1, 1]), validation: None };
    planner.settings.health_every = 0;
    let mut trainer = Trainer::empty(planner, Plan::new(State::Fp32, Choices::default())).unwrap();
    stream.device().take_calls();
    trainer.step(&planner.blank_batch(0), 0.0).unwrap();
    trainer
}

#[test]
fn each_rank_holds_an_even_share_that_ends_on_blocks() {
    for (name, counts) in
        [("tiny", &[2, 3][..]), ("tiny-moe", &[2, 3]), ("llama3-70b", &[7, 64, 1024]), ("deepseek-v3", &[256])]
    {
        let config = preset(name).config;
        let (_, layout) = config.decoder();
        for (count, rank) in counts.iter().flat_map(|&count| [0, count / 2, count - 1].map(|rank| (count, rank))) {
            let mesh = settings(Recipe::Bf16, [8, 1, 1]).mesh(&config, &Ranks::imaginary(rank, count)).unwrap();
            let placement = Placement::new(&layout, mesh);
            let share = (placement.elements() * count) as f64 / config.parameters() as f64;
            assert!((share - 1.0).abs() < 0.1, "{name}: rank {rank} of {count} holds {share} shares");
            for parameter in layout.parameters().filter(|&parameter| placement.sharding(parameter) == Sharding::Rows) {
                let shares: Vec<_> = placement.shares(parameter).iter().filter(|&&rows| rows > 0).collect();
                assert!(shares[..shares.len() - 1].iter().all(|&rows| rows % 128 == 0));
                assert_eq!(shares.into_iter().sum::<usize>(), layout[parameter].shape[0]);
            }
        }
    }
}

#[test]
fn two_blocks_at_most_are_whole_at_a_time() {
    let [shallow, deep] = [4, 12].map(|layers| preset("llama3-8b").with_layers(layers).unwrap());
    let block = (deep.config.parameters() - shallow.config.parameters()) as f64 / 8.0;
    // A further block costs a quarter of its state and of its quantized copy, so no pass keeps anything of it whole.
    let peak = |source| stepped(source, Recipe::Tilewise).model.stream().device().memory().peak as f64;
    let growth = (peak(&deep) - peak(&shallow)) / 8.0 / block;
    assert!((growth - (16.0 + 1.0) / 4.0).abs() < 0.1, "{growth} bytes for each weight");

    let trainer = stepped(&deep, Recipe::Tilewise);
    let (model, live) = (&trainer.model, || trainer.model.stream().device().memory().live as f64);
    let (units, before, mut ctx) = (model.decoder.block_parameters(), live(), model.inference());
    for index in 0..11 {
        ctx.params.enter(&units[index], &units[index + 1]).unwrap();
        let whole = (live() - before) / block - (index + 2) as f64 / 4.0;
        assert!((whole - 2.0).abs() < 0.01, "{whole} blocks");
    }
}

#[test]
fn the_next_gather_is_issued_before_a_block_computes() {
    let source = preset("tiny");
    let letter = |call| match call {
        Call::Collective(traffic) if traffic.name == "all_gather" => Some('g'),
        Call::Collective(traffic) if traffic.name == "reduce_scatter" => Some('s'),
        Call::Follow => Some('w'),
        Call::Launch("embedding" | "embedding_backward") => Some('E'),
        Call::Launch("attention" | "attention_backward") => Some('B'),
        Call::Launch("cross_entropy") => Some('H'),
        _ => None,
    };
    let calls = stepped(&source, Recipe::Bf16).model.stream().device().take_calls();
    // A block has four matrices. Each unit waits for its own, and for the gradients of the one before the last.
    let forward = "g gggg w E  gggg wwww B  gggg wwww B  gggg wwww B  g wwww B  gggg w H";
    let backward = "gggg s wwww B  w gggg ssss wwww B  wwww gggg ssss wwww B  wwww ssss wwww B  wwww ssss E  wwww s w";
    assert_eq!(calls.into_iter().filter_map(letter).collect::<String>(), [forward, backward].concat().replace(' ', ""));
}

#[test]
fn a_prefetch_of_another_unit_is_not_taken_for_the_right_one() {
    let source = preset("tiny");
    let trainer = stepped(&source, Recipe::Bf16);
    let (model, mut ctx) = (&trainer.model, trainer.model.inference());
    let (units, batch) = (model.decoder.block_parameters(), trainer.micro_batch(0).unwrap());
    let (x, _) = model.decoder.forward(&mut ctx, &batch, 0..0, None, &units[0]).unwrap();
    model.stream().device().take_calls();
    // The embedding has prefetched block 0. Block 2 gathers its own matrices, and prefetches those of block 3.
    model.decoder.forward(&mut ctx, &batch, 2..3, Some(x), &units[3]).unwrap();
    let calls = model.stream().device().take_calls();
    let gathers = calls.iter().filter(|call| matches!(call, Call::Collective(traffic) if traffic.name == "all_gather"));
    assert_eq!((units.len(), gathers.count()), (4, 2 * 4));
}

#[test]
fn weights_and_tokens_travel_in_fp8_where_the_recipe_allows() {
    let sent = |model: &str, recipe, name| {
        let stream = &cpu().dry_run().with_ranks(&Ranks::imaginary(0, 4));
        let of = |layers| {
            let source = preset(model).with_layers(layers).unwrap();
            let plan = MemoryPlan::new(stream, &source, settings(recipe, [64, 1, 1]), &mut ()).unwrap();
            plan.traffic.iter().find(|kind| kind.name == name).unwrap().bytes as f64
        };
        of(3) - of(2)
    };
    let ratio = |model, recipe, name| sent(model, recipe, name) / sent(model, Recipe::Bf16, name);
    for recipe in [Recipe::Tilewise, Recipe::Blockwise, Recipe::Tensorwise] {
        assert!((0.5..0.501).contains(&ratio("tiny", recipe, "all_gather")), "{recipe}");
    }
    // Results come back in BF16, and the top-k indices and weights travel too.
    for recipe in [Recipe::Tilewise, Recipe::Rowwise, Recipe::Mxfp8] {
        let ratio = ratio("tiny-moe", recipe, "all_to_all");
        assert!((0.75..0.77).contains(&ratio), "{recipe}: {ratio}");
    }
}

/// What each rank records in a step that recomputes all that it can, and so repeats collectives.
fn timelines(source: &Source, settings: Settings, ranks: usize) -> Vec<Vec<Entry>> {
    let record = |rank| {
        let stream = &cpu().dry_run().with_ranks(&Ranks::imaginary(rank, ranks));
        let planner = Planner { stream, source, settings: settings.on_ranks(ranks).unwrap(), validation: None };
        let order = planner.recompute_order(State::Fp32).unwrap();
        let mut trainer =
            Trainer::empty(planner, Plan::new(State::Fp32, order.without(order.candidates.len() / 2))).unwrap();
        trainer.step(&planner.blank_batch(0), 0.0).unwrap();
        stream.device().take_timeline()
    };
    (0..ranks).map(record).collect()
}

fn collectives(timeline: &[Entry]) -> VecDeque<Traffic> {
    let collective = |entry: &Entry| match *entry {
        Entry::Main(Call::Collective(traffic), _) | Entry::Side(Call::Collective(traffic), _) => Some(traffic),
        _ => None,
    };
    timeline.iter().filter_map(collective).collect()
}

/// A collective can run once it is the next of all ranks of its group. Says whether all of them run.
fn run_to_the_end(mut queues: Vec<VecDeque<Traffic>>) -> bool {
    let members = |traffic: Traffic| (0..traffic.ranks).map(move |place| traffic.first + place * traffic.stride);
    let identity = |traffic: &Traffic| (traffic.name, traffic.first, traffic.stride, traffic.ranks);
    loop {
        let is_ready =
            |next: &&Traffic| members(**next).all(|rank| queues[rank].front().map(identity) == Some(identity(next)));
        let Some(&next) = queues.iter().filter_map(VecDeque::front).find(is_ready) else {
            return queues.iter().all(VecDeque::is_empty);
        };
        let calls: Vec<_> = members(next).map(|rank| queues[rank].pop_front().unwrap()).collect();
        let is_received =
            |(place, call): (usize, &Traffic)| call.partners[0].is_none_or(|to| calls[to].partners[1] == Some(place));
        let [sends, receives] = [0, 1].map(|half| calls.iter().filter(|call| call.partners[half].is_some()).count());
        assert!(calls.iter().enumerate().all(is_received) && sends == receives, "{calls:?}");
    }
}

#[test]
fn in_no_layout_can_ranks_deadlock() {
    let source = preset("tiny-moe").with_layers(5).unwrap();
    let divisors = |count: usize| (1..=count).filter(move |&divisor| count.is_multiple_of(divisor));
    let mut layouts = 0;
    for ranks in [6, 8] {
        for (pipeline, tensor) in
            divisors(ranks).flat_map(|pipeline| divisors(ranks / pipeline).map(move |tensor| (pipeline, tensor)))
        {
            for (context, half) in
                divisors(ranks / pipeline / tensor).flat_map(|context| [(context, None), (context, Some(2))])
            {
                let [pipeline_ranks, tensor_ranks, context_ranks] = [pipeline, tensor, context].map(Some);
                let layout = Settings {
                    pipeline_ranks,
                    tensor_ranks,
                    context_ranks,
                    shard_ranks: half,
                    expert_ranks: half,
                    ..settings(Recipe::Tilewise, [24, 1, 1])
                };
                // Seven micro-batches leave some ranks idle.
                let layout = Settings { global_batch: Some(7), machine_ranks: 2, ..layout };
                if layout.mesh_shape(&source.config, ranks).is_err() {
                    continue;
                }
                let mut queues: Vec<_> =
                    timelines(&source, layout, ranks).iter().map(|timeline| collectives(timeline)).collect();
                assert!(run_to_the_end(queues.clone()), "{layout:?}");
                // The check notices a rank that takes two groups in another order.
                let first = &mut queues[0];
                if let Some(place) = (1..first.len())
                    .find(|&place| first[place].name != first[place - 1].name && first[place].ranks == ranks)
                {
                    first.swap(place - 1, place);
                    assert!(!run_to_the_end(queues), "{layout:?}");
                }
                layouts += 1;
            }
        }
    }
    assert!(layouts > 30, "{layouts}");
}

#[test]
fn one_micro_batch_computes_while_the_tokens_of_another_travel() {
    let source = preset("tiny-moe").with_layers(8).unwrap();
    let stream = &cpu().dry_run().with_ranks(&Ranks::imaginary(0, 4));
    let planner =
        Planner { stream, source: &source, settings: settings(Recipe::Tilewise, [24, 1, 4]), validation: None };
    let timeline = planner.timelines(&Plan::new(State::Fp32, Choices::default())).unwrap().remove(0);
    // The main stream is given attention after the fork of each job that the host must wait for, and before that wait.
    let (mut attention_since_fork, mut job, mut waits) = (Vec::new(), 0, Vec::new());
    for entry in timeline {
        match entry {
            Entry::Fork(number) => attention_since_fork.resize(number + 1, false),
            Entry::Main(Call::Launch("attention_backward"), _) => attention_since_fork.fill(true),
            Entry::Begin(number) => job = number,
            Entry::Side(Call::Download, _) => waits.push(attention_since_fork[job]),
            _ => {}
        }
    }
    // The first of four micro-batches has no other beside it, and the head is not attention.
    let hidden = waits.iter().filter(|&&is_hidden| is_hidden).count() as f64 / waits.len() as f64;
    assert!(hidden > 0.6, "{waits:?}");
}

#[test]
fn a_token_crosses_to_another_machine_once() {
    let source = preset("deepseek-v3").with_layers(4).unwrap();
    let [[flat, _], [across, within]] = [64, 8].map(|machine_ranks| {
        let stream = &cpu().dry_run().with_ranks(&Ranks::imaginary(0, 64));
        let settings = Settings { machine_ranks, ..settings(Recipe::Tilewise, [512, 1, 1]) };
        let planner = Planner { stream, source: &source, settings, validation: None };
        let sent = collectives(&planner.timelines(&Plan::new(State::Bf16, Choices::default())).unwrap()[0]);
        let bytes = |ranks, stride| {
            sent.iter()
                .filter(|each| (each.name, each.ranks, each.stride) == ("all_to_all", ranks, stride))
                .map(|each| each.bytes)
                .sum::<u64>()
        };
        [bytes(64, 1) + bytes(8, 8), bytes(8, 1)]
    });
    // Its eight experts lie on at most four machines.
    assert!(within > across && (0.4..0.5).contains(&(across as f64 / flat as f64)), "{flat}, {across}, {within}");
}

#[test]
fn the_plan_has_room_for_every_micro_batch_of_a_long_step() {
    let source = preset("tiny-moe").with_layers(6).unwrap();
    let stream = &cpu().dry_run().with_ranks(&Ranks::imaginary(0, 4));
    let roomy =
        Planner { stream, source: &source, settings: settings(Recipe::Tilewise, [512, 1, 12]), validation: None };
    let whole = roomy.fit(State::Bf16).unwrap().unwrap().peak_bytes;
    for share in [100, 90, 80] {
        let planner = Planner { settings: Settings { memory: Some(whole * share / 100), ..roomy.settings }, ..roomy };
        let (plan, recorder) = (planner.fit(State::Bf16).unwrap().unwrap(), stream.dry_run());
        let mut trainer = Trainer::empty(Planner { stream: &recorder, ..planner }, plan.clone()).unwrap();
        trainer.step(&planner.blank_batch(0), 0.0).unwrap();
        assert!(recorder.device().memory().peak <= plan.peak_bytes && plan.peak_bytes <= whole * share / 100);
    }
}
