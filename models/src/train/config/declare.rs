//! Declares a setting once. Its field, its default, its key in a run's config and its help all follow from that.

use serde::Serialize;
use serde_json::Value;

/// A setting that a run's config holds as it is. A program can make its flags from a list of them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Key {
    /// The name of the field, and of the key.
    pub name: &'static str,
    /// What it means, in a sentence or two.
    pub help: String,
    /// The values that it takes.
    pub kind: KeyKind,
    /// Its default, in words.
    pub default: Option<String>,
    /// The settings that it is listed with.
    pub section: Option<&'static str>,
}

/// The values that a [`Key`] takes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KeyKind {
    /// True or false.
    Boolean,
    /// A whole number, 0 or more.
    Count,
    /// Any number.
    Number,
    /// Two numbers.
    Pair,
    /// One of these names.
    Choice(Vec<&'static str>),
}

/// The type of a field that is a key.
pub(super) trait KeyType {
    fn kind() -> KeyKind;
}

macro_rules! key_types {
    ($($type:ty => $kind:ident),*) => {$(
        impl KeyType for $type {
            fn kind() -> KeyKind {
                KeyKind::$kind
            }
        }
    )*};
}

key_types!(bool => Boolean, u64 => Count, usize => Count, f64 => Number, [f64; 2] => Pair);

impl<T: KeyType> KeyType for Option<T> {
    fn kind() -> KeyKind {
        T::kind()
    }
}

/// A default as a person would type it. One that is off or absent goes without saying.
pub(super) fn in_words<T: Serialize>(default: T) -> Option<String> {
    match serde_json::to_value(default).ok()? {
        Value::Null | Value::Bool(false) => None,
        Value::Number(number) => number.as_f64().map(|number| number.to_string()),
        Value::Array(items) => Some(items.iter().filter_map(in_words).collect::<Vec<_>>().join(",")),
        Value::String(name) => Some(name),
        other => Some(other.to_string()),
    }
}

/// Declares a struct of settings, with a private `defaults` that takes the arguments after its name.
///
/// Each field under `keys` is a [`Key`]: its doc comment is its help, and a text after `=>` describes a default that is no
/// constant. The fields before those are set in ways of their own.
macro_rules! settings {
    (
        $(#[$attribute:meta])*
        pub struct $name:ident($($argument:ident: $argument_type:ty),*) {
            $($(#[$field_attribute:meta])* $field:ident: $field_type:ty = $field_default:expr,)*
        }
        $(keys($section:expr) {
            $($(#[doc = $help:literal])+ $key:ident: $type:ty = $default:expr $(=> $words:literal)?,)*
        })*
    ) => {
        $(#[$attribute])*
        pub struct $name {
            $($(#[$field_attribute])* pub $field: $field_type,)*
            $($($(#[doc = $help])+ $(#[doc = concat!("By default: ", $words, ".")])? pub $key: $type,)*)*
        }

        impl $name {
            fn defaults($($argument: $argument_type),*) -> Self {
                Self { $($field: $field_default,)* $($($key: $default,)*)* }
            }

            /// The fields that a run's config holds as they are.
            pub fn keys() -> Vec<$crate::Key> {
                use $crate::train::config::declare::{KeyType, in_words};
                vec![$($($crate::Key {
                    name: stringify!($key),
                    help: concat!($($help),+).trim().into(),
                    kind: <$type>::kind(),
                    default: settings!(@words $type, $default $(, $words)?),
                    section: $section,
                },)*)*]
            }
        }
    };
    (@words $type:ty, $default:expr, $words:literal) => { Some($words.into()) };
    (@words $type:ty, $default:expr) => { in_words::<$type>($default) };
}

pub(super) use settings;
