//! From a chat to its tokens and its loss mask.
//!
//! Most templates do not mark the assistant's part, and many rewrite or drop what they are given. So nothing is taken
//! on trust: `record` reads a chat, `markers` and `rendering` find each of its texts in what the `template` wrote, and
//! `mask` takes each answer from its generation prompt to its end token. A chat is refused unless all that it says was
//! found, and each answer's tokens hold all of that answer and nothing of another message.

mod conventions;
mod dialects;
mod first_edition;
mod forms;
mod keys;
mod markers;
mod mask;
mod python;
mod record;
mod rendering;
mod template;
#[cfg(test)]
mod tests;

use serde_json::Value;

use self::conventions::Conventions;
use self::forms::Form;
pub use self::record::Chat;
pub(crate) use self::record::DEFAULT_FIELD;
use self::record::VARIABLES;
use self::rendering::{Rendering, current_answer};
use self::template::Template;
use crate::error::{Error, refuse};
use crate::setting::{CHAT_TEMPLATE, DROP_KEYS, TOKENIZER};
use crate::tokenizer::Tokenizer;

/// The error is what is wrong with a chat or its template, for the caller to say where.
type Result<T, E = String> = std::result::Result<T, E>;

/// A tokenizer with its chat template.
pub struct ChatFormat<'a> {
    tokenizer: &'a Tokenizer,
    template: Template,
    conventions: Conventions,
}

pub(crate) struct Encoded {
    pub ids: Vec<u32>,
    /// For each token, whether it is one to predict.
    pub mask: Vec<bool>,
}

impl<'a> ChatFormat<'a> {
    /// Refuses a tokenizer without a template that works.
    pub fn new(tokenizer: &'a Tokenizer) -> crate::Result<Self> {
        let Some(source) = tokenizer.chat_template() else {
            match tokenizer.is_bytes() {
                true => refuse!("chats need a tokenizer with a chat template; give {TOKENIZER}"),
                false => refuse!("the model has no chat template; give one with {CHAT_TEMPLATE}"),
            }
        };
        let template = Template::new(&source, tokenizer.named_tokens(), tokenizer.edition()).map_err(Error::Input)?;
        let conventions = Conventions::of(&source, &template, tokenizer).map_err(Error::Input)?;
        Ok(Self { tokenizer, template, conventions })
    }

    /// The tokens after which the assistant's answer comes.
    pub fn prompt(&self, chat: &Chat) -> crate::Result<Vec<u32>> {
        let renderer = self.template.renderer(chat.messages.len(), chat.bytes());
        let rendering =
            Rendering::new(&renderer, &self.conventions, (&chat.messages, &chat.tools), Form::default(), true);
        let tokens = rendering.and_then(|rendering| rendering.tokens(self.tokenizer)).map_err(Error::Input)?;
        Ok(tokens.iter().map(|token| token.id).collect())
    }

    /// The token with which the assistant ends its turn.
    pub fn end_of_turn(&self) -> Option<u32> {
        self.conventions.end_of_turn
    }

    /// That one, and any other with which it ends its tool calls.
    pub fn stop_tokens(&self) -> Vec<u32> {
        self.end_of_turn().into_iter().chain(self.conventions.end_of_calls).collect()
    }

    /// Takes the first form of the chat of which the template keeps everything.
    pub(crate) fn encode(&self, chat: &Chat) -> Result<Encoded> {
        if self.tokenizer.edition().is_first() {
            return self.encode_in_first_edition(chat);
        }
        self.check_variables(chat)?;
        let conventions = &self.conventions;
        let renderer = self.template.renderer(chat.messages.len(), chat.bytes()).with_variables(&chat.variables);
        let answer = current_answer(&chat.messages).and_then(|index| chat.messages[index]["content"].as_str());
        // What a template does with a form that it takes says more than its refusal of another.
        let (mut problem, mut failure) = (None, None);
        for form in Form::all(chat, answer.is_some_and(|text| conventions.patterns.has_reasoning_tag(text))) {
            let apply = |message| form.apply(message, conventions.reasoning_key);
            let messages: Vec<Value> = chat.messages.iter().map(apply).collect();
            match Rendering::new(&renderer, conventions, (&messages, &chat.tools), form, false) {
                Ok(rendering) => match self.encode_rendering(rendering, &chat.learned) {
                    Ok(encoded) => return renderer.check().map(|()| encoded),
                    Err(cause) => problem = problem.or(Some(cause)),
                },
                Err(cause) => failure = failure.or(Some(cause)),
            }
        }
        renderer.check()?;
        Err(problem.or(failure).unwrap_or_default())
    }

    /// A switch that the template does not know changes nothing, as in transformers. A text that it does not know is lost.
    fn check_variables(&self, chat: &Chat) -> Result<()> {
        for (key, value) in &chat.variables {
            let spells_control_token = |text: &&str| self.conventions.patterns.control_tokens.is_match(text);
            let is_text = !value.is_boolean() && keys::carries_content(key, value);
            let problem = match self.template.takes(key) {
                false if is_text => "which the chat template does not take",
                true if keys::strings(value).iter().any(spells_control_token) => "which spells a control token",
                _ => continue,
            };
            return Err(format!("has `{key}` in its `{VARIABLES}`, {problem}; give {DROP_KEYS} {key} to leave it out"));
        }
        Ok(())
    }

    fn encode_rendering(&self, mut rendering: Rendering, learned: &[bool]) -> Result<Encoded> {
        rendering.check_whole(learned)?;
        rendering.end_last_turn();
        let tokens = rendering.tokens(self.tokenizer)?;
        let mask = mask::loss_mask(&rendering, &tokens, learned)?;
        Ok(Encoded { ids: tokens.iter().map(|token| token.id).collect(), mask })
    }
}

/// The bytes at the start that two texts have in common.
fn common_prefix(a: &str, b: &str) -> usize {
    a.floor_char_boundary(a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count())
}
