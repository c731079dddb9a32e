//! The loss mask: each learned answer, from the end of its generation prompt through its end token.

use std::collections::HashMap;
use std::ops::Range;

use serde_json::{Number, Value};

use super::forms::{calls, function};
use super::keys::leaves;
use super::rendering::Rendering;
use super::{Result, python};
use crate::setting::CHAT_TEMPLATE;
use crate::tokenizer::Token;

/// Where an answer lies among the fragments of the other messages.
struct Place {
    /// The end of the fragment before it, and the start of the one after it.
    room: Range<usize>,
    /// The first byte that the model must write.
    start: usize,
    /// Its own fragments and what is between them. It is empty if it has none.
    said: Range<usize>,
}

struct Masker<'a> {
    rendering: &'a Rendering<'a>,
    tokens: &'a [Token],
    /// The length of the prompt's part of a gap before an answer, by the role before that gap and by its text. This
    /// saves a long chat from being rendered once for each answer.
    prompt_lengths: HashMap<(&'a str, &'a str), usize>,
}

/// For each token, whether it is one to predict. `learned` tells that of each message.
pub(super) fn loss_mask(rendering: &Rendering, tokens: &[Token], learned: &[bool]) -> Result<Vec<bool>> {
    let mut own_spans = vec![Vec::new(); learned.len()];
    for (position, span) in rendering.located.spans.iter().enumerate() {
        rendering.owner(span).into_iter().for_each(|message| own_spans[message].push(position));
    }
    let (opening, prompt_length) = &rendering.conventions.opening;
    // A chat's own variables may move the end of the prompt, as Qwen3's `enable_thinking` does.
    let usual = (!rendering.renderer.has_variables).then_some((("user", &opening[..]), *prompt_length));
    let prompt_lengths = HashMap::from_iter(usual);
    let (mut masker, mut mask) = (Masker { rendering, tokens, prompt_lengths }, vec![false; tokens.len()]);
    for index in (0..learned.len()).filter(|&index| learned[index]) {
        let place = masker.place(index, &own_spans[index]).ok_or_else(|| entangled(index))?;
        mask[masker.tokens_of(index, &place)?].fill(true);
    }
    // Nothing comes before the first token to predict it from.
    if !mask.iter().skip(1).any(|&learned| learned) {
        return Err("the chat template leaves out all that the assistant says".into());
    }
    Ok(mask)
}

impl<'a> Masker<'a> {
    /// `own` are the positions of its spans. There is no place if another message's lie among them.
    fn place(&mut self, index: usize, own: &[usize]) -> Option<Place> {
        let (rendering, text, spans) = (self.rendering, &self.rendering.located.text, &self.rendering.located.spans);
        let room = |within: Range<usize>| {
            let start = within.start.checked_sub(1).map_or(0, |before| spans[before].bytes.end);
            start..spans.get(within.end).map_or(text.len(), |after| after.bytes.start)
        };
        let (Some(&first), Some(&last)) = (own.first(), own.last()) else {
            // An answer without text of its own is known only by where its prompt ends.
            let start = rendering.agreement_with_prompt(index)?.end;
            let next = spans.partition_point(|span| span.bytes.start < start);
            return Some(Place { room: room(next..next), start, said: start..start });
        };
        if last - first + 1 != own.len() {
            return None;
        }
        let room = room(first..last + 1);
        let gap = &text[room.start..spans[first].bytes.start];
        let gap = gap.strip_suffix(rendering.fragments[spans[first].fragment].lead).unwrap_or(gap);
        let role_before = index.checked_sub(1).and_then(|before| rendering.messages[before]["role"].as_str());
        let prompt_length = self.prompt_lengths.entry((role_before.unwrap_or_default(), gap)).or_insert_with(|| {
            let agreement = rendering.agreement_with_prompt(index).filter(|agreement| agreement.end >= room.start);
            let header = &rendering.conventions.header;
            let after_header = gap.rfind(header).filter(|_| !header.is_empty()).map(|start| start + header.len());
            let agreed = agreement.as_ref().map(|agreement| (agreement.end - room.start).min(gap.len()));
            let is_whole = agreement.is_some_and(|agreement| agreement.is_whole);
            // A prompt may end with more than an answer begins with, as with `<think>`.
            if is_whole { agreed } else { agreed.max(after_header) }.unwrap_or(gap.len())
        });
        Some(Place { start: room.start + *prompt_length, said: room.start + gap.len()..spans[last].bytes.end, room })
    }

    fn tokens_of(&self, index: usize, Place { room, start, said }: &Place) -> Result<Range<usize>> {
        let (tokens, text) = (self.tokens, &self.rendering.located.text);
        let token_at = |byte: usize| tokens.partition_point(|token| token.bytes.end <= byte);
        let ends_turn = |token: &Token| token.is_added && self.rendering.conventions.end_tokens.contains(&token.id);
        let mut first = token_at(*start);
        // A header may take the white space after it along.
        let is_header = |token: &Token| token.is_added && text[*start..token.bytes.end].trim().is_empty();
        first += usize::from(tokens.get(first).is_some_and(|token| token.bytes.start < *start && is_header(token)));
        let has_other_text = tokens.get(first).is_some_and(|token| token.bytes.start < room.start);
        if has_other_text || tokens[first..token_at(said.start).max(first)].iter().any(ends_turn) {
            return Err(entangled(index));
        }

        let rest = (token_at(said.end).max(first)..tokens.len()).take_while(|&at| tokens[at].bytes.start < room.end);
        let mut ends = rest.filter(|&at| ends_turn(&tokens[at])).peekable();
        if ends.peek().is_none() {
            return Err(format!(
                "the chat template follows the assistant's turn with {:?}, and not with a token at which the model \
                 stops, so it would not learn to stop; give a {CHAT_TEMPLATE} that does",
                format!("{:.20}", &text[said.end..])
            ));
        }
        let mut ends =
            ends.filter(|&at| self.has_calls(index, &text[tokens[first].bytes.start..tokens[at].bytes.start]));
        let nearest = ends.next().ok_or_else(|| self.rendering.left_out(index, "tool_calls"))?;
        // gpt-oss ends reasoning as it ends an earlier turn, and an answer may be nothing but reasoning.
        let is_last = index + 1 == self.rendering.messages.len();
        let stops = |&at: &usize| is_last && self.rendering.conventions.end_of_turn == Some(tokens[at].id);
        Ok(first..[nearest].into_iter().chain(ends).find(stops).unwrap_or(nearest) + 1)
    }

    /// Whether an answer's text has what no marker can enclose: the names and the numbers of its calls.
    fn has_calls(&self, index: usize, answer: &str) -> bool {
        let functions = || calls(&self.rendering.messages[index]).iter().map(function);
        let mut rest = answer;
        let mut comes_next = |name: &str| rest.split_once(name).map(|(_, after)| rest = after).is_some();
        let has_names = functions().filter_map(|function| function["name"].as_str()).all(&mut comes_next);
        let has_number = |number: &Number| match number.as_f64().filter(|_| number.is_f64()) {
            Some(float) => answer.contains(&python::float(float)) || answer.contains(&float.to_string()),
            None => answer.contains(&number.to_string()),
        };
        let mut numbers = functions().flat_map(|function| leaves(&function["arguments"])).filter_map(Value::as_number);
        has_names && numbers.all(has_number)
    }
}

fn entangled(index: usize) -> String {
    format!(
        "the chat template does not set message {} apart from the others, so it cannot be learned alone; give another \
         {CHAT_TEMPLATE}, or give the message `\"weight\": 0`",
        index + 1
    )
}
