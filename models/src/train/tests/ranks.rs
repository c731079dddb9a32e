//! What one of many ranks holds and sends, as a dry run records it. The command's tests run real ranks.

use fp8_core::Recipe;
use fp8_host::{Call, Ranks};
use fp8_nn::mesh::Sharding;
use fp8_nn::params::Placement;
use fp8_nn::recompute::Choices;

use super::{cpu, settings};
use crate::source::Source;
use crate::train::config::State;
use crate::train::planner::{MemoryPlan, Plan, Planner};
use crate::train::trainer::Trainer;

fn preset(name: &str) -> Source {
    Source::open(name, None, &mut ()).unwrap()
}

/// The first of four ranks, after a micro-batch of a few tokens.
fn stepped(source: &Source, recipe: Recipe) -> Trainer<'_> {
    let stream = &cpu().dry_run().with_ranks(&Ranks::imaginary(0, 4));
    let planner = Planner { stream, source, settings: settings(recipe, [8, 1, 1]), validation: None };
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
    let x = model.decoder.embed(&mut ctx, &batch).unwrap();
    model.stream().device().take_calls();
    // The embedding has prefetched block 0. Block 2 gathers its own matrices, and prefetches those of block 3.
    model.decoder.forward(&mut ctx, &batch, 2..3, x).unwrap();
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
    // Results come back in BF16.
    for recipe in [Recipe::Tilewise, Recipe::Rowwise, Recipe::Mxfp8] {
        assert!((0.75..0.76).contains(&ratio("tiny-moe", recipe, "all_to_all")), "{recipe}");
    }
}
