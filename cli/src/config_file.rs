//! `--config`: a TOML file whose keys are flags.
//!
//! Each key is turned into its flag and goes through the parser of the command line, so the two cannot drift apart.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::error::Error;
use std::ffi::OsString;
use std::path::Path;
use std::{env, fs};

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::{Spanned, Value};

use crate::console::Console;
use crate::failure::{Failure, Result};

/// A key with the number of its line, and its value.
pub type Line = (usize, String, Value);

type Table = BTreeMap<Spanned<String>, Value>;

/// The name of the tables of a config that are the later phases of its run.
pub const PHASE: &str = "phase";
const MAX_BYTES: u64 = 1 << 24;
/// Keys that set the same thing, and so count as one.
const ALTERNATIVES: [[&str; 2]; 2] = [["steps", "epochs"], ["val", "val_fraction"]];
/// Other trainers' names for our keys, for the error that suggests ours.
const OTHER_NAMES: [(&str, &str); 7] = [
    ("learning_rate", "lr"),
    ("batch_size", "batch"),
    ("max_steps", "steps"),
    ("warmup_steps", "warmup"),
    ("output_dir", "out"),
    ("max_grad_norm", "clip"),
    ("gradient_accumulation_steps", "grad_accum"),
];

/// The flags of `command` that the file sets and the command line does not. A file describes a `run`; a benchmark or a
/// plan takes from it only the flags that both have in common, those of the step.
///
/// `settled` has the keys of the files that win over this one, and gets its own: `false` and `[]` make no flag.
pub fn file_flags(
    (path, lines): (&Path, Vec<Line>),
    command: &Command,
    run: &Command,
    given: &ArgMatches,
    settled: &mut Vec<String>,
    console: &mut Console,
) -> Result<Vec<OsString>> {
    let (mut flags, mut ignored, mut seen) = (Vec::new(), Vec::new(), Vec::new());
    let has_only_a_step = keys(command).all(|arg| arg.get_id() != "data");
    let is_given =
        |id: &str| given.value_source(id) == Some(ValueSource::CommandLine) || settled.iter().any(|key| key == id);
    for (line, key, value) in lines {
        let bad = |problem: String| Failure::input(format!("{}:{line}: {problem}", path.display()));
        let id = key.replace('-', "_");
        let Some(arg) = keys(run).find(|arg| arg.get_id() == &id) else {
            return Err(bad(format!("unknown key `{key}`; {}", suggestion(&id, run))));
        };
        let ids = ALTERNATIVES.iter().find(|ids| ids.contains(&&id[..])).map_or(vec![&id[..]], |ids| ids.to_vec());
        if let Some((_, earlier)) = seen.iter().find(|(other, _): &&(String, _)| ids.contains(&&other[..])) {
            return Err(bad(format!("`{key}` sets what `{earlier}` has set; keep one")));
        }
        seen.push((id.clone(), key.clone()));
        let own = flags_of(arg, &value).map_err(|expected| bad(format!("`{key}` must be {expected}, not {value}")))?;
        if let Err(error) = run.clone().no_binary_name(true).try_get_matches_from(&own) {
            let reason = error.source().map_or_else(|| error.kind().to_string(), ToString::to_string);
            return Err(bad(format!("`{key}` cannot be {value}: {reason}")));
        }
        if has_only_a_step && matches!(arg.get_help_heading(), Some("Run" | "Checkpoints")) {
            ignored.push(key);
        } else if !ids.into_iter().any(is_given) {
            flags.extend(own.into_iter().map(OsString::from));
        }
    }
    settled.extend(seen.into_iter().map(|(id, _)| id));
    if !ignored.is_empty() {
        console.say(&format!(
            "note: this command has no use for these keys of {}: {}",
            path.display(),
            ignored.join(", ")
        ));
    }
    Ok(flags)
}

/// The keys, in the order of the file.
pub fn read(path: &Path) -> Result<Vec<Line>> {
    let text = read_text(path)?;
    Ok(lines_of(parse(path, &text)?, &text))
}

/// Those of each `[[phase]]`.
pub fn read_phases(path: &Path) -> Result<Vec<Vec<Line>>> {
    #[derive(Deserialize)]
    struct Phases {
        phase: Vec<Table>,
    }
    let text = read_text(path)?;
    Ok(parse::<Phases>(path, &text)?.phase.into_iter().map(|table| lines_of(table, &text)).collect())
}

fn read_text(path: &Path) -> Result<String> {
    let bad = |problem: String| Failure::input(format!("{}{problem}", path.display()));
    if fs::metadata(path).is_ok_and(|file| file.len() > MAX_BYTES) {
        return Err(bad(format!(": is larger than the limit of {MAX_BYTES} bytes for a config")));
    }
    let bytes = fs::read(path).map_err(|cause| bad(format!(": cannot be read: {cause}; check the path")))?;
    // UTF-16 without a byte-order mark is valid UTF-8, with a zero in every letter.
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| bad(": is not UTF-8; save it as UTF-8, not UTF-16".into()))?;
    Ok(text.trim_start_matches('\u{FEFF}').into())
}

fn parse<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        let line = line_at(text, error.span().map_or(0, |span| span.start));
        Failure::input(format!("{}:{line}: {}", path.display(), error.message()))
    })
}

fn lines_of(table: Table, text: &str) -> Vec<Line> {
    let line = |(key, value): (Spanned<String>, _)| (line_at(text, key.span().start), key.into_inner(), value);
    let mut lines: Vec<_> = table.into_iter().map(line).collect();
    lines.sort_by_key(|(line, ..)| *line);
    lines
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

pub fn keys(command: &Command) -> impl Iterator<Item = &Arg> {
    command.get_arguments().filter(|arg| !["config", "help", "json"].contains(&arg.get_id().as_str()))
}

/// The flags that say what `value` says, or else the kind of value that `arg` takes.
fn flags_of(arg: &Arg, value: &Value) -> std::result::Result<Vec<String>, &'static str> {
    let flag = format!("--{}", arg.get_long().unwrap_or_default());
    let text = |value: &Value| match value {
        Value::String(text) => Ok(at_home(text)),
        Value::Integer(number) => Ok(number.to_string()),
        // A whole float prints without a point, so `steps = 1e3` is 1000.
        Value::Float(number) => Ok(number.to_string()),
        _ => Err("a number or a string"),
    };
    let is_boolean = arg.get_value_parser().type_id() == TypeId::of::<bool>();
    let texts = match (arg.get_action(), value) {
        (ArgAction::SetTrue, Value::Boolean(set)) => return Ok(Vec::from_iter(set.then_some(flag))),
        (_, Value::Boolean(set)) if is_boolean => vec![set.to_string()],
        _ if is_boolean => return Err("true or false"),
        // Without data, the run would learn the manual.
        (_, Value::Array(items)) if items.is_empty() && arg.get_id() == "data" => {
            return Err("a list that is not empty");
        }
        (ArgAction::Append, Value::Array(items)) => items.iter().map(text).collect::<std::result::Result<_, _>>()?,
        (_, Value::Array(items)) if arg.get_id() == "betas" => {
            vec![items.iter().map(text).collect::<std::result::Result<Vec<_>, _>>()?.join(",")]
        }
        _ => vec![text(value)?],
    };
    Ok(texts.iter().map(|text| format!("{flag}={text}")).collect())
}

/// Reads `~/` as a shell would in a flag. Otherwise `out` would make a folder of that perilous name.
fn at_home(text: &str) -> String {
    let path = text.strip_prefix("~/").and_then(|rest| Some(env::home_dir()?.join(rest)));
    path.as_deref().and_then(Path::to_str).unwrap_or(text).to_owned()
}

fn suggestion(key: &str, command: &Command) -> String {
    let names = keys(command).map(|arg| arg.get_id().as_str()).map(|id| (id, id)).chain(OTHER_NAMES);
    let scored = names.map(|(name, ours)| (strsim::normalized_damerau_levenshtein(key, name), ours));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((likeness, ours)) if likeness >= 0.6 => format!("did you mean `{ours}`?"),
        _ => "the keys are the flags of `fp8 train --help`, and the only table is [[phase]]".into(),
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::args::Cli;

    fn flags(contents: &[u8]) -> std::result::Result<Vec<OsString>, String> {
        let (folder, root) = (tempfile::tempdir().unwrap(), Cli::command());
        let (path, mut train) = (folder.path().join("run.toml"), root.find_subcommand("train").unwrap().clone());
        fs::write(&path, contents).unwrap();
        let given = train.try_get_matches_from_mut(["train"]).unwrap();
        read(&path)
            .and_then(|lines| {
                file_flags((&path, lines), &train, &train, &given, &mut Vec::new(), &mut Console::default())
            })
            .map_err(|failure| failure.message)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn a_count_is_read_as_meant_or_refused_with_its_line(digit in 1..10u128, exponent in 0..30u32) {
            let count = digit * 10u128.pow(exponent);
            match flags(format!("\n\nsteps = {digit}e{exponent}").as_bytes()) {
                Ok(flags) => prop_assert_eq!(flags, [OsString::from(format!("--steps={count}"))]),
                Err(error) => prop_assert!(count > u64::MAX.into() && error.contains("run.toml:3: `steps`"), "{error}"),
            }
        }

        #[test]
        fn a_damaged_file_loses_no_key_in_silence(at: prop::sample::Index, byte in any::<u8>().prop_filter("a comment", |&b| b != b'#')) {
            let mut file = b"lr = 1\r\ndata = ['a']\nbetas = [0.9, 0.99]\nresume = true".to_vec();
            *at.get_mut(&mut file) = byte;
            match flags(&file) {
                Ok(flags) => prop_assert_eq!(flags.len(), 4),
                Err(error) => prop_assert!(error.contains("run.toml:"), "{error}"),
            }
        }
    }
}
