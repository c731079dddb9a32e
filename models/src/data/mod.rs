//! Token ids from files, and the windows that a model sees of them.

mod batch;
mod npy;
mod order;

use std::fs;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

pub(crate) use self::batch::Batch;
pub(crate) use self::order::Order;
use crate::error::{Error, Result, refuse};
use crate::files::BYTE_ORDER_MARK;
use crate::progress::Progress;
use crate::source::Source;

/// The first bytes of files that are not text, though a byte-level model would train on them without complaint.
const NOT_TEXT: [(&[u8], &str); 7] = [
    (b"\xFF\xFE", "UTF-16; save it as UTF-8"),
    (b"\xFE\xFF", "UTF-16; save it as UTF-8"),
    (b"\x1F\x8B", "compressed with gzip; unpack it"),
    (b"\x28\xB5\x2F\xFD", "compressed with zstd; unpack it"),
    (b"PK\x03\x04", "a zip or .npz archive; unpack it"),
    (b"PAR1\x15", "Parquet; give text or a .npy of token ids"),
    (b"%PDF-", "a PDF; give its text"),
];

/// A stream of token ids, each within the vocabulary, cut into windows.
///
/// Window `i` is the tokens `i * seq_len ..= i * seq_len + seq_len`: its inputs, and one more for the last target.
pub struct Corpus {
    tokens: Vec<u32>,
    seq_len: usize,
}

/// Tells one corpus from another, whatever files hold its tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    pub tokens: u64,
    /// Of all the ids, held out or not, each as four bytes, little-endian.
    pub crc32c: u32,
    pub held_out_documents: u64,
}

impl Corpus {
    /// Joins the files in order. A `.npy` of ids is used as it is, and any other file is one document of text.
    pub fn read(paths: &[PathBuf], source: &Source, seq_len: usize, progress: &mut dyn Progress) -> Result<Self> {
        let files: Vec<_> = paths.par_iter().map(|path| read_file(path, source)).collect();
        let files = files.into_iter().collect::<Result<Vec<_>>>()?;
        if files.iter().any(|file| file.is_text) {
            source.note_missing_tokenizer(progress);
        }
        let name = match paths {
            [only] => only.display().to_string(),
            _ => format!("the data of {} files", paths.len()),
        };
        Self::new(&name, files.into_iter().flat_map(|file| file.tokens).collect(), seq_len)
    }

    /// Joins documents that are already in memory. Errors call them `name`.
    pub fn from_documents(
        name: &str,
        documents: &[&str],
        source: &Source,
        seq_len: usize,
        progress: &mut dyn Progress,
    ) -> Result<Self> {
        source.note_missing_tokenizer(progress);
        let documents = documents.iter().map(|text| document(text, source)).collect::<Result<Vec<_>>>();
        Self::new(name, documents.map_err(|problem| Error::Input(format!("{name}: {problem}")))?.concat(), seq_len)
    }

    fn new(name: &str, tokens: Vec<u32>, seq_len: usize) -> Result<Self> {
        if seq_len == 0 {
            refuse!("--seq-len must be at least 1");
        }
        if tokens.len() <= seq_len {
            let (count, needed) = (tokens.len(), seq_len + 1);
            refuse!(
                "{name} is too short: it has {count} tokens, and one window of --seq-len {seq_len} takes {needed}; \
                 give more data or a smaller --seq-len"
            );
        }
        Ok(Self { tokens, seq_len })
    }

    /// The number of tokens.
    pub fn tokens(&self) -> usize {
        self.tokens.len()
    }

    /// The number of whole windows, which is at least 1.
    pub fn windows(&self) -> usize {
        (self.tokens.len() - 1) / self.seq_len
    }

    pub(crate) fn fingerprint(&self) -> Fingerprint {
        let crc32c = self.tokens.iter().fold(0, |crc, id| crc32c::crc32c_append(crc, &id.to_le_bytes()));
        Fingerprint { tokens: self.tokens.len() as u64, crc32c, held_out_documents: 0 }
    }

    pub(crate) fn seq_len(&self) -> usize {
        self.seq_len
    }

    pub(crate) fn window(&self, index: usize) -> &[u32] {
        &self.tokens[index * self.seq_len..][..=self.seq_len]
    }
}

struct DataFile {
    tokens: Vec<u32>,
    is_text: bool,
}

fn read_file(path: &Path, source: &Source) -> Result<DataFile> {
    if path.is_dir() {
        return Err(Error::in_file(path, "is a folder; name the files in it"));
    }
    let bytes = fs::read(path).map_err(|cause| Error::reading(path, cause))?;
    let is_text = !bytes.starts_with(npy::MAGIC) && path.extension().is_none_or(|extension| extension != "npy");
    let tokens = match is_text {
        true => text(&bytes).and_then(|text| document(text, source)),
        false => npy::integers(&bytes).and_then(|ids| within_vocabulary(ids, source.config.vocab)),
    };
    Ok(DataFile { tokens: tokens.map_err(|problem| Error::in_file(path, problem))?, is_text })
}

fn text(bytes: &[u8]) -> Result<&str> {
    if let Some((_, what)) = NOT_TEXT.iter().find(|(magic, _)| bytes.starts_with(magic)) {
        refuse!("is {what}");
    }
    let bytes = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes);
    str::from_utf8(bytes).or_else(|cause| {
        let line = 1 + bytes[..cause.valid_up_to()].iter().filter(|&&byte| byte == b'\n').count();
        refuse!("line {line} is not UTF-8; save the text as UTF-8, or give a .npy of token ids")
    })
}

fn document(text: &str, source: &Source) -> Result<Vec<u32>> {
    let ids = source.tokenizer.encode(text)?.into_iter().chain(source.tokenizer.end());
    within_vocabulary(ids.map(i128::from), source.config.vocab)
}

pub(crate) fn within_vocabulary(ids: impl Iterator<Item = i128>, vocab: usize) -> Result<Vec<u32>> {
    ids.enumerate()
        .map(|(position, id)| match u32::try_from(id) {
            Ok(id) if (id as usize) < vocab => Ok(id),
            _ => refuse!(
                "token id {id} at position {position} is outside the model's vocabulary of {vocab}; use the model's \
                 own tokenizer, or a model with a larger `vocab_size`"
            ),
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_share_their_ends_and_a_short_rest_is_dropped() {
        let corpus = Corpus::new("data", (0..9).collect(), 3).unwrap();
        assert_eq!((corpus.windows(), corpus.window(0), corpus.window(1)), (2, &[0, 1, 2, 3][..], &[3, 4, 5, 6][..]));
        assert_eq!(Corpus::new("data", (0..10).collect(), 3).unwrap().windows(), 3);
        assert!(Corpus::new("data", (0..3).collect(), 3).is_err());
    }

    #[test]
    fn text_loses_its_byte_order_mark_and_other_encodings_are_named() {
        assert_eq!(text(b"\xEF\xBB\xBFone\r\n").unwrap(), "one\r\n");
        assert!(text(b"\xFF\xFEo\0").unwrap_err().to_string().contains("UTF-16"));
        assert!(text(b"one\ncaf\xE9").unwrap_err().to_string().contains("line 2"));
    }
}
