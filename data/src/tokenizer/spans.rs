//! Tokens with their places in the text, some of which must stay text whatever it spells.

use std::cell::RefCell;
use std::ops::Range;

use tokenizers::normalizer::Range::{Normalized, Original};
use tokenizers::{Model, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};

use super::{Cut, Tokenizer, Trained};
use crate::error::{Result, refuse};

pub(crate) struct Token {
    pub id: u32,
    /// Whether the text spelled an added token here, and it was read as one.
    pub is_added: bool,
    pub bytes: Range<usize>,
}

/// Whether the added token with an id, which the text spells in some bytes, is to stay text.
pub(crate) type StaysText<'a> = &'a dyn Fn(u32, Range<usize>) -> bool;

impl Tokenizer {
    /// The tokens of `text` alone, of any length.
    pub(crate) fn encode_with_spans(&self, text: &str, stays_text: StaysText) -> Result<Vec<Token>> {
        let Some(trained) = &self.trained else { refuse!("bytes have no tokens for a chat") };
        let encode = |bytes| trained.tokens(text, bytes, stays_text).map_err(|cause| trained.cannot_encode(&cause));
        let (mut tokens, mut start, mut repeated) = (Vec::new(), 0, 0);
        loop {
            let ids = |bytes: Range<usize>| {
                Ok(encode(start + bytes.start..start + bytes.end)?.iter().map(|token| token.id).collect())
            };
            let cut = Cut::find(&text[start..], ids)?;
            let end = cut.as_ref().map_or(text.len(), |cut| start + cut.end);
            tokens.extend(encode(start..end)?.into_iter().skip(repeated));
            let Some(cut) = cut else { return Ok(tokens) };
            (start, repeated) = (start + cut.next, cut.repeated);
        }
    }
}

impl Trained {
    /// The steps of `tokenizers`' own `encode`, which cannot be told where added tokens count.
    fn tokens(&self, whole: &str, bytes: Range<usize>, stays_text: StaysText) -> tokenizers::Result<Vec<Token>> {
        let (tokenizer, text) = (&self.tokenizer, &whole[bytes.clone()]);
        let in_whole = |(start, end): (usize, usize)| bytes.start + start..bytes.start + end;
        let mut splits = tokenizer.get_added_vocabulary().extract_and_normalize(tokenizer.get_normalizer(), text);
        let found = splits.get_splits(OffsetReferential::Original, OffsetType::Byte).into_iter();
        let found = found.filter_map(|(_, offsets, tokens)| Some((tokens.as_ref()?.first()?.id, offsets)));
        let (spelled, added): (Vec<_>, Vec<_>) = found.partition(|&(id, offsets)| stays_text(id, in_whole(offsets)));
        if !spelled.is_empty() {
            splits = split_at(text, &added)?;
            splits.normalize(|split| tokenizer.get_normalizer().map_or(Ok(()), |each| each.normalize(split)))?;
        }
        tokenizer.get_pre_tokenizer().map_or(Ok(()), |each| each.pre_tokenize(&mut splits))?;

        let as_added = |&(id, offsets): &(u32, (usize, usize))| Token { id, is_added: true, bytes: in_whole(offsets) };
        let tokens = RefCell::new(added.iter().map(as_added).collect::<Vec<_>>());
        // Taking the tokens here saves making an `Encoding`, with its seven vectors.
        splits.tokenize(|split| {
            let first = split.offsets_original().0;
            for tokenizers::Token { id, offsets: (start, end), .. } in tokenizer.get_model().tokenize(split.get())? {
                let original = split.convert_offsets(Normalized(start..end)).unwrap_or(start..end);
                let offsets = (first + original.start, first + original.end);
                // Some vocabularies have their control tokens as ordinary words too.
                if spelled.binary_search_by_key(&offsets, |token| token.1).is_ok_and(|index| spelled[index].0 == id) {
                    return Err(format!("it has no way to spell {:?} as text", &text[offsets.0..offsets.1]).into());
                }
                tokens.borrow_mut().push(Token { id, is_added: false, bytes: in_whole(offsets) });
            }
            Ok(Vec::new())
        })?;
        let mut tokens = tokens.into_inner();
        tokens.sort_by_key(|token| token.bytes.start);
        Ok(tokens)
    }
}

/// `text`, split at just these added tokens.
fn split_at(text: &str, added: &[(u32, (usize, usize))]) -> tokenizers::Result<PreTokenizedString> {
    let mut splits = PreTokenizedString::from(text);
    splits.split(|_, whole| {
        let slice = |start, end| whole.slice(Original(start..end)).ok_or("an added token lies within a character");
        let (mut parts, mut done) = (Vec::new(), 0);
        for &(id, (start, end)) in added {
            if done < start {
                parts.push((slice(done, start)?, None));
            }
            let token = tokenizers::Token::new(id, text[start..end].to_owned(), (0, end - start));
            parts.push((slice(start, end)?, Some(vec![token])));
            done = end;
        }
        if done < text.len() {
            parts.push((slice(done, text.len())?, None));
        }
        Ok(parts)
    })?;
    Ok(splits)
}
