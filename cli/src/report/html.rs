//! Markup, as a type of its own: any other text is escaped on its way in, so a user's names stay text.

use std::fmt;
use std::ops::AddAssign;

#[derive(Default)]
pub struct Html(String);

/// As `format!`, for markup. Arguments must follow the template, which would take names unescaped.
macro_rules! html {
    ($template:literal $(, $argument:expr)* $(,)?) => {
        // Through `concat!`, a template cannot capture names.
        $crate::report::Html::trusted(format!(concat!($template) $(, $crate::report::Html::from($argument))*))
    };
}
pub(crate) use html;

impl Html {
    /// For markup that holds nothing of a user's.
    pub fn trusted(markup: String) -> Self {
        Self(markup)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<T: AsRef<str>> From<T> for Html {
    fn from(text: T) -> Self {
        let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), ('\'', "&#39;")];
        Self(entities.iter().fold(text.as_ref().to_owned(), |text, (sign, entity)| text.replace(*sign, entity)))
    }
}

impl fmt::Display for Html {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl AddAssign for Html {
    fn add_assign(&mut self, more: Self) {
        self.0 += &more.0;
    }
}

impl FromIterator<Html> for Html {
    fn from_iter<I: IntoIterator<Item = Html>>(parts: I) -> Self {
        Self(parts.into_iter().map(|part| part.0).collect())
    }
}

pub fn table(heads: &[&str], rows: impl Iterator<Item = Vec<Html>>) -> Html {
    let heads: Html = heads.iter().map(|head| html!("<th>{}</th>", head)).collect();
    let cells = |row: Vec<Html>| row.into_iter().map(|cell| html!("<td>{}</td>", cell)).collect::<Html>();
    let rows: Html = rows.map(|row| html!("<tr>{}</tr>\n", cells(row))).collect();
    html!("<div class=\"wide\"><table class=\"list\"><tr>{}</tr>\n{}</table></div>\n", heads, rows)
}
