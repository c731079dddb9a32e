//! Reads the documents of a file, a little at a time: text, JSON Lines or Parquet, perhaps compressed.

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use flate2::read::MultiGzDecoder;

use super::chunks::Batcher;
use super::json_lines::{self, Omissions};
use super::{ReadOptions, header, inputs, table};
use crate::error::{Error, Result};
use crate::files::{BYTE_ORDER_MARK, wide_encoding};
use crate::setting::FIELD;

const BUFFER_BYTES: usize = 1 << 16;
/// Enough of a file to tell its kind.
const START_BYTES: u64 = 512;

/// Marks, with their offsets, of files that are not text, though a byte-level model might train on them.
const NOT_TEXT: [(usize, &[u8], &str); 10] = [
    (0, b"PK\x03\x04", "a zip or .npz archive; unpack it"),
    (257, b"ustar\0", "a tar archive; unpack it"),
    (257, b"ustar  \0", "a tar archive; unpack it"),
    (0, b"\xFD7zXZ\0", "compressed with xz; unpack it, or use gzip or zstd"),
    (4, b"1AY&SY", "compressed with bzip2; unpack it, or use gzip or zstd"),
    (0, b"ARROW1", "an Arrow file; save it as Parquet"),
    (0, b"\xFF\xFF\xFF\xFF", "an Arrow stream; save it as Parquet"),
    (0, table::MAGIC, "Parquet in a pipe or compressed again; give the plain file"),
    (0, b"%PDF-", "a PDF; give its text"),
    (0, b"version https://git-lfs", "a Git LFS pointer; run `git lfs pull` in its folder"),
];

/// Gives `batcher` each document, and adds to `done` the bytes of the file as they are read.
pub(super) fn read(
    path: &Path,
    options: &ReadOptions,
    batcher: &mut Batcher,
    omissions: &mut Omissions,
    done: &AtomicU64,
) -> Result<()> {
    let reading = |cause| Error::reading(path, cause);
    let file = File::open(path).map_err(reading)?;
    let (start, raw) = peek(Counted(&file, done)).map_err(reading)?;
    if (start.starts_with(table::MAGIC) || path.extension().is_some_and(|name| name == "parquet")) && path.is_file() {
        drop(raw);
        return table::read(path, options.text_field(), batcher, done);
    }
    let (start, mut contents) = unpack(&start, raw).and_then(peek).map_err(reading)?;
    if let Some(what) = not_text(&start) {
        return Err(Error::in_file(path, format_args!("is {what}")));
    }
    let text = start.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&start);
    contents.read_exact(&mut vec![0; start.len() - text.len()]).map_err(reading)?;
    let first_key = text.trim_ascii_start().strip_prefix(b"{").and_then(|rest| rest.iter().find(|&&byte| byte != b' '));
    let looks_like_json = first_key == Some(&b'"') && !inputs::TEXTS.contains(&&inputs::format(path)[..]);
    match inputs::is_named_json_lines(path) || looks_like_json {
        true => json_lines::read(path, BufReader::with_capacity(BUFFER_BYTES, contents), options, batcher, omissions),
        false => plain_text(path, contents, batcher),
    }
}

struct Counted<'a>(&'a File, &'a AtomicU64);

impl Read for Counted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&bytes| _ = self.1.fetch_add(bytes as u64, Ordering::Relaxed))
    }
}

/// The start of a stream, and the whole stream again.
fn peek(mut stream: impl Read) -> io::Result<(Vec<u8>, impl Read)> {
    let mut start = Vec::new();
    stream.by_ref().take(START_BYTES).read_to_end(&mut start)?;
    Ok((start.clone(), Cursor::new(start).chain(stream)))
}

/// Both formats may have several frames, and parallel zstd begins with one that is to be skipped.
fn unpack<'a>(start: &[u8], raw: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    Ok(match start {
        [0x1F, 0x8B, ..] => Box::new(MultiGzDecoder::new(raw)),
        [0x28, 0xB5, 0x2F, 0xFD, ..] | [0x50..=0x5F, 0x2A, 0x4D, 0x18, ..] => {
            let mut decoder = zstd::Decoder::new(raw)?;
            // What `zstd --long=31` writes, as some large corpora have it.
            decoder.window_log_max(31)?;
            Box::new(decoder)
        }
        _ => Box::new(raw),
    })
}

fn not_text(start: &[u8]) -> Option<String> {
    let has = |offset: usize, mark| start.get(offset..).is_some_and(|rest| rest.starts_with(mark));
    let marked = NOT_TEXT.iter().find(|(offset, mark, _)| has(*offset, mark)).map(|(.., what)| what.to_string());
    marked
        .or_else(|| header::is_at(start).then(|| "token ids in a pipe or compressed; give the plain file".into()))
        .or_else(|| wide_encoding(start).map(|name| format!("{name}; save it as UTF-8")))
}

/// One document, of any length.
fn plain_text(path: &Path, mut contents: impl Read, batcher: &mut Batcher) -> Result<()> {
    let (mut bytes, mut line) = (Vec::new(), 1);
    let lines = |bytes: &[u8]| bytes.iter().filter(|&&byte| byte == b'\n').count() as u64;
    loop {
        let added = contents.by_ref().take(BUFFER_BYTES as u64).read_to_end(&mut bytes);
        let ended = added.map_err(|cause| Error::reading(path, cause))? == 0;
        // A character that the buffer has cut waits for the next.
        let cut = |cause: &std::str::Utf8Error| !ended && cause.error_len().is_none();
        let whole = str::from_utf8(&bytes).err().filter(cut).map_or(bytes.len(), |cause| cause.valid_up_to());
        batcher.push(str::from_utf8(&bytes[..whole]).map_err(|cause| {
            let problem = "is not UTF-8; save the text as UTF-8, or give a .npy of token ids";
            Error::at_line(path, line + lines(&bytes[..cause.valid_up_to()]), problem)
        })?)?;
        if ended {
            return batcher.end_document();
        }
        line += lines(&bytes[..whole]);
        bytes.drain(..whole);
    }
}

pub(super) fn missing_field(field: &str, others: impl Iterator<Item = String>) -> String {
    let others: Vec<_> = others.take(10).map(|name| format!("{name:?}")).collect();
    format!("has no `{field}`, only [{:.200}]; {FIELD} names the one that holds the text", others.join(", "))
}
