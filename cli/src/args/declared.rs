//! The flags of the keys that the trainer declares. None of them is written in this crate.

use std::marker::PhantomData;

use clap::builder::ValueParser;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, value_parser};
use fp8_models::{Course, Key, KeyKind, Settings};
use serde::{Serialize, Serializer};
use toml::{Table, Value};

use super::keys::flag_of;
use super::values::{count, one_of, pair};

/// A struct of the trainer that declares keys.
pub trait Declares {
    fn keys() -> Vec<Key>;
}

impl Declares for Settings {
    fn keys() -> Vec<Key> {
        Self::keys()
    }
}

impl Declares for Course {
    fn keys() -> Vec<Key> {
        Self::keys()
    }
}

/// Those keys of `T` that flags have set.
#[derive(Clone)]
pub struct Given<T> {
    keys: Table,
    of: PhantomData<T>,
}

impl<T: Declares> Given<T> {
    pub fn get(&self, key: &str) -> Option<&Value> {
        Self::assert_declared(key);
        self.keys.get(key)
    }

    pub fn has(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    /// Whether the key is set, and not to `false`.
    pub fn asks_for(&self, key: &str) -> bool {
        self.get(key).is_some_and(|value| value.as_bool() != Some(false))
    }

    pub fn count(&self, key: &str) -> Option<u64> {
        self.get(key).and_then(Value::as_integer).map(i64::cast_unsigned)
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        Self::assert_declared(key);
        self.keys.insert(key.into(), value.into());
    }

    fn assert_declared(name: &str) {
        debug_assert!(T::keys().iter().any(|key| key.name == name), "`{name}` is not a key");
    }
}

impl<T> Serialize for Given<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.keys.serialize(serializer)
    }
}

impl<T: Declares> Args for Given<T> {
    fn augment_args(command: Command) -> Command {
        command.args(T::keys().into_iter().map(flag))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<T: Declares> FromArgMatches for Given<T> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut given = Self { keys: Table::new(), of: PhantomData };
        given.update_from_arg_matches(matches).map(|()| given)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        for Key { name, kind, .. } in T::keys() {
            let value = match kind {
                KeyKind::Boolean => matches.get_one(name).copied().map(Value::Boolean),
                _ => matches.get_one(name).cloned(),
            };
            self.keys.extend(value.map(|value| (name.into(), value)));
        }
        Ok(())
    }
}

fn flag(key: Key) -> Arg {
    let default = key.default.map(|default| format!(" [default: {default}]")).unwrap_or_default();
    let flag = Arg::new(key.name)
        .long(flag_of(key.name).trim_start_matches('-').to_owned())
        .help(key.help.trim_end_matches('.').to_owned() + &default)
        .help_heading(key.section);
    let (value_name, parser): (String, ValueParser) = match key.kind {
        KeyKind::Boolean => {
            let flag = flag.num_args(0..=1).require_equals(true).default_missing_value("true");
            return flag.value_name("BOOL").value_parser(value_parser!(bool));
        }
        KeyKind::Count => ("N".into(), (|text: &str| count(text).map(Value::Integer)).into()),
        KeyKind::Number => ("X".into(), (|text: &str| text.parse().map(Value::Float)).into()),
        KeyKind::Pair => ("A,B".into(), (|text: &str| pair(text).map(|pair| Value::from(pair.to_vec()))).into()),
        KeyKind::Choice(names) => {
            (key.name.to_uppercase(), (move |text: &str| one_of(text, &names, String::from).map(Value::from)).into())
        }
    };
    flag.value_name(value_name).value_parser(parser)
}
