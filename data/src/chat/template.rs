//! Runs a chat template as transformers does.

use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, Error, ErrorKind};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};
use serde_json::{Map, Value};

const NAME: &str = "the chat template";
/// The date that templates are told, which is the one that Llama 3's falls back on. Today's would give a resumed run
/// other tokens than it began with.
const DATE: [(&str, &str); 12] = [
    ("%Y", "2024"),
    ("%y", "24"),
    ("%B", "July"),
    ("%b", "Jul"),
    ("%m", "07"),
    ("%d", "26"),
    ("%-d", "26"),
    ("%A", "Friday"),
    ("%a", "Fri"),
    ("%H", "12"),
    ("%M", "00"),
    ("%S", "00"),
];

pub(super) struct Template(Environment<'static>);

impl Template {
    /// `tokens` has the texts of `bos_token` and its like.
    pub fn new(source: &str, tokens: Map<String, Value>) -> Result<Self, String> {
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(words)?);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_filter("tojson", to_json);
        jinja.add_test("iterable", |value: minijinja::Value| !value.is_none() && value.try_iter().is_ok());
        jinja.add_function("raise_exception", |why: String| Err::<(), _>(Error::new(ErrorKind::InvalidOperation, why)));
        jinja.add_function("strftime_now", |format: String| {
            DATE.iter().fold(format, |text, (code, value)| text.replace(code, value))
        });
        tokens.into_iter().for_each(|(name, text)| jinja.add_global(name, Serde(text)));
        jinja.add_template_owned(NAME, without_generation_tags(source)).map_err(words)?;
        Ok(Self(jinja))
    }

    /// With `prompting`, the text ends where the assistant's next turn begins.
    pub fn render(&self, messages: &[Value], tools: &Value, prompting: bool) -> Result<String, String> {
        let context = minijinja::context! {
            messages => Serde(messages),
            tools => Serde(tools),
            documents => (),
            add_generation_prompt => prompting,
        };
        self.0.get_template(NAME).and_then(|template| template.render(context)).map_err(words)
    }
}

fn words(error: Error) -> String {
    let line = error.line().map(|line| format!(" in its line {line}")).unwrap_or_default();
    format!("{NAME} fails{line}: {:.300}", error.detail().map_or_else(|| error.kind().to_string(), str::to_owned))
}

/// transformers' own `{% generation %}` only marks text, so a block that always runs can stand in for it.
fn without_generation_tags(source: &str) -> String {
    let replace = |piece: &str| match piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+', ' '])) {
        Some(tag @ "generation") => piece.replacen(tag, "if true", 1),
        Some(tag @ "endgeneration") => piece.replacen(tag, "endif", 1),
        _ => piece.to_owned(),
    };
    source.split("{%").map(replace).collect::<Vec<_>>().join("{%")
}

/// Python's `json.dumps`, where Jinja's own filter would escape HTML.
fn to_json(value: minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let (indent, mut json) = (options.get::<Option<usize>>("indent")?, Vec::new());
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(Error::new(ErrorKind::InvalidOperation, "`tojson` lacks `ensure_ascii`"));
    }
    options.assert_all_used()?;
    let written = match indent.map(|width| " ".repeat(width)) {
        Some(indent) => {
            value.serialize(&mut Serializer::with_formatter(&mut json, PrettyFormatter::with_indent(indent.as_bytes())))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut json, Spaced)),
    };
    written.map_err(|cause| Error::new(ErrorKind::InvalidOperation, cause.to_string()))?;
    Ok(String::from_utf8_lossy(&json).into_owned())
}

/// A space after each comma and colon.
struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + io::Write>(&mut self, to: &mut W, first: bool) -> io::Result<()> {
        to.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + io::Write>(&mut self, to: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(to, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, to: &mut W) -> io::Result<()> {
        to.write_all(b": ")
    }
}
