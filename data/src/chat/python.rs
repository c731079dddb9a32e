//! Values as Python writes them, where minijinja would write them otherwise.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

/// A template can build a value that is small in memory and vast as text.
const MAX_BYTES: usize = 1 << 25;
pub(super) const MAX_DEPTH: usize = 256;

/// The options of `json.dumps`.
pub(super) struct Style {
    /// For `repr`, not JSON.
    is_repr: bool,
    indent: Option<String>,
    separators: [String; 2],
    sort_keys: bool,
    ensure_ascii: bool,
    float: fn(f64) -> String,
}

impl Default for Style {
    fn default() -> Self {
        let separators = [", ".into(), ": ".into()];
        Self { is_repr: false, indent: None, separators, sort_keys: false, ensure_ascii: false, float }
    }
}

impl Style {
    /// From the arguments of transformers' `tojson`.
    pub fn of(options: &Kwargs, float: fn(f64) -> String) -> Result<Self, Error> {
        let indent = match options.get::<Option<Value>>("indent")? {
            Some(text) if text.kind() == ValueKind::String => Some(text.to_string()),
            Some(width) => Some(" ".repeat(u8::try_from(width)?.into())),
            None => None,
        };
        let separators = match options.get::<Option<Vec<String>>>("separators")? {
            Some(given) => given.try_into().map_err(|_| invalid("`tojson` takes two `separators`"))?,
            None => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
        };
        let is_set = |name| options.get::<Option<Value>>(name).map(|flag| flag.is_some_and(|flag| flag.is_true()));
        let (sort_keys, ensure_ascii) = (is_set("sort_keys")?, is_set("ensure_ascii")?);
        options.assert_all_used()?;
        Ok(Self { is_repr: false, indent, separators, sort_keys, ensure_ascii, float })
    }

    pub fn dumps(&self, value: &Value) -> Result<String, Error> {
        let mut text = String::new();
        self.write(value, 0, &mut text).map(|()| text)
    }

    fn write(&self, value: &Value, depth: usize, text: &mut String) -> Result<(), Error> {
        if text.len() > MAX_BYTES || depth > MAX_DEPTH {
            return Err(ErrorKind::OutOfFuel.into());
        }
        match value.kind() {
            ValueKind::Map | ValueKind::Seq | ValueKind::Iterable => return self.write_items(value, depth, text),
            ValueKind::Number if value.is_integer() => write!(text, "{value}")?,
            ValueKind::Number => *text += &(self.float)(value.clone().try_into()?),
            _ if self.is_repr => write!(text, "{value:?}")?,
            ValueKind::Undefined | ValueKind::None => *text += "null",
            ValueKind::Bool => write!(text, "{}", value.is_true())?,
            _ => self.write_string(&value.to_string(), text)?,
        }
        Ok(())
    }

    fn write_items(&self, value: &Value, depth: usize, text: &mut String) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let new_line = |depth, text: &mut String| {
            self.indent.iter().for_each(|indent| *text += &format!("\n{}", indent.repeat(depth)));
        };
        let mut items: Vec<_> = value.try_iter()?.take(MAX_BYTES / size_of::<Value>()).collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        text.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            *text += if index > 0 { &self.separators[0] } else { "" };
            new_line(depth + 1, text);
            if is_map {
                self.write(&if self.is_repr { item.clone() } else { item.to_string().into() }, depth + 1, text)?;
                *text += &self.separators[1];
                self.write(&value.get_item(item)?, depth + 1, text)?;
            } else {
                self.write(item, depth + 1, text)?;
            }
        }
        if !items.is_empty() {
            new_line(depth, text);
        }
        text.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn write_string(&self, string: &str, text: &mut String) -> Result<(), Error> {
        let quoted = serde_json::Value::from(string).to_string();
        if !self.ensure_ascii {
            *text += &quoted;
            return Ok(());
        }
        for unit in quoted.encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ ..0x7F) => text.push(byte.into()),
                _ => write!(text, "\\u{unit:04x}")?,
            }
        }
        Ok(())
    }
}

/// Python's `str` of a number, a list or a dictionary. Other values need no help.
pub(super) fn str(value: &Value) -> Option<Result<String, Error>> {
    let needs_help = matches!(value.kind(), ValueKind::Number | ValueKind::Seq | ValueKind::Map) && !value.is_tuple();
    needs_help.then(|| Style { is_repr: true, ..Style::default() }.dumps(value))
}

/// Python's `repr` of a float. Rust turns to exponents at the same sizes, and writes them without sign or padding.
pub(super) fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

pub(super) fn invalid(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, why.into())
}
