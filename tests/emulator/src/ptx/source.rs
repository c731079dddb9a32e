//! Rewrites what Clang cannot compile for the host in a preprocessed CUDA source: its assembly and its entry point.

use std::sync::LazyLock;

use regex::Regex;

macro_rules! pattern {
    ($text:literal) => {{
        static PATTERN: LazyLock<Regex> = LazyLock::new(|| Regex::new($text).unwrap());
        &*PATTERN
    }};
}

/// A source that exports what [`Program`](crate::Program) looks for, if this one has a kernel.
pub(crate) fn for_the_host(source: &str) -> Option<String> {
    let (source, texts) = without_assembly(source)?;
    let shared = pattern!(r"extern __shared__\s+(\w+) (\w+)\[\];");
    let source = shared.replace(&source, "$1* const $2 = ($1*)current->shared;");
    let head = pattern!(r"(?:__cluster_dims__\((\d+), 1, 1\) )?\w+\(const __grid_constant__ (\w+) (\w+)\)");
    let found = head.captures(&source)?;
    let (blocks, arguments) = (found.get(1).map_or("1", |blocks| blocks.as_str()), &found[2]);
    Some(format!(
        r#"{}
        extern "C" const unsigned argument_bytes = sizeof({arguments}), cluster_blocks = {blocks};
        extern "C" const char* const assembly_texts[] = {{{texts} nullptr}};
        extern "C" void entry(const Lane* lane, const {arguments}* arguments) {{ current = lane, kernel(*arguments); }}"#,
        head.replace(&source, "kernel(const $2& $3)"),
    ))
}

/// Each statement becomes a call of `__assembly`. Also returns a list of their texts, each after its constraints and a `;`.
fn without_assembly(mut rest: &str) -> Option<(String, String)> {
    let (mut source, mut texts, mut count) = (String::new(), String::new(), 0);
    while let Some(start) = pattern!(r"\basm(?: volatile)?\(").find(rest) {
        source += &rest[..start.start()];
        let mut statement;
        (statement, rest) = until_closed(&rest[start.end()..])?;
        let text = pattern!(r#"^(?:\s*"[^"]*")+"#).find(statement)?.as_str();
        if text == "\"\"" {
            source += "(void)0"; // It only holds the compiler back.
            continue;
        }
        let (mut constraints, mut words) = (String::new(), count.to_string());
        while let Some(operand) = pattern!(r#""([=+]?)([a-z])"\("#).captures(statement) {
            let value;
            (value, statement) = until_closed(&statement[operand.get_match().end()..])?;
            constraints += &format!("{}{} ", &operand[1], &operand[2]);
            words += &format!(", __word({}({value}))", if operand[1].is_empty() { "" } else { "&" });
        }
        source += &format!("__assembly({{{words}}})");
        texts += &format!("\"{constraints};\" {text},\n");
        count += 1;
    }
    Some((source + rest, texts))
}

/// What comes before and after the parenthesis that closes one which is open.
fn until_closed(text: &str) -> Option<(&str, &str)> {
    let mut open = 1;
    text.split_once(|character| {
        open += i32::from(character == '(') - i32::from(character == ')');
        open == 0
    })
}
