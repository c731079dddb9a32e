//! From the flags of a run to its data.

use std::path::PathBuf;

use fp8_models::{Corpus, ReadOptions, SharedReader, Source};
use indicatif::HumanCount;

use crate::args::TrainArgs;
use crate::console::Console;
use crate::failure::{Failure, Result};

/// The pages of the project's manual.
const MANUAL: &[&str] = include!(concat!(env!("OUT_DIR"), "/manual.rs"));

/// The data to train on, and that to validate on.
pub type Corpora = (Corpus, Option<Corpus>);

pub fn corpora(
    args: &TrainArgs,
    source: &Source,
    seq_len: usize,
    reader: &mut SharedReader,
    console: &mut Console,
) -> Result<Corpora> {
    if args.data.is_empty() && !args.data_weights.is_empty() {
        return Err(Failure::input("--data-weights has nothing to weigh; give --data"));
    }
    let [to_train, to_validate] = read_options(args);
    let mut read = |paths: &[PathBuf], options| {
        (!paths.is_empty())
            .then(|| reader.read(paths, options, source, args.step.sequences.seq_len, console))
            .transpose()
    };
    let (data, validation) = (read(&args.data, &to_train)?, read(&args.val, &to_validate)?);
    let data =
        data.map_or_else(|| Corpus::from_documents("the built-in manual", MANUAL, source, seq_len, console), Ok)?;
    let (data, validation) = match (validation, args.val_fraction) {
        (Some(validation), _) => {
            let seq_len = data.seq_len().max(validation.seq_len());
            let validation = validation.with_seq_len(seq_len)?;
            validation.report(console);
            (data.with_seq_len(seq_len)?.without(&validation)?, Some(validation))
        }
        (None, Some(fraction)) => {
            let (kept, held) = data.hold_out(fraction)?;
            console.say(&format!("held out {} tokens to validate on", HumanCount(held.tokens() as u64)));
            (kept, Some(held))
        }
        (None, None) => (data, None),
    };
    data.report(console);
    let mut mask = |corpus| args.step.sequences.mask(corpus, console);
    Ok((mask(data)?, validation.map(mask).transpose()?))
}

/// Those of `--data` and of `--val`.
pub fn read_options(args: &TrainArgs) -> [ReadOptions; 2] {
    let (mut to_train, mut to_validate) = (args.records.options(false), args.records.options(true));
    (to_train.weights, to_validate.keeps_paths_apart) = (args.data_weights.clone(), true);
    [to_train, to_validate]
}
