//! TensorBoard's event files: `Event` messages of protocol buffers, framed as TFRecords. A few fields serve for scalars.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use crate::error::{Error, Result};

/// The numbers of the fields in TensorBoard's `event.proto` and `summary.proto`.
const EVENT_WALL_TIME: u8 = 1;
const EVENT_STEP: u8 = 2;
const EVENT_FILE_VERSION: u8 = 3;
const EVENT_SUMMARY: u8 = 5;
const EVENT_SESSION_LOG: u8 = 7;
const SESSION_LOG_STATUS: u8 = 1;
const STATUS_START: u64 = 1;
const SUMMARY_VALUE: u8 = 1;
const VALUE_TAG: u8 = 1;
const VALUE_SIMPLE: u8 = 2;

pub(crate) struct Events {
    path: PathBuf,
    file: File,
}

impl Events {
    /// A new file in `folder`. TensorBoard forgets what earlier files say of `first_step` and those after it.
    pub fn create(folder: &Path, first_step: u64) -> Result<Self> {
        let create = || {
            fs::create_dir_all(folder)?;
            // TensorBoard reads files in the order of their names, which clocks that differ must not upset.
            let path = folder.join(format!("events.out.tfevents.{:06}", fs::read_dir(folder)?.count() + 1));
            let path = crate::files::unused(&path);
            io::Result::Ok(Self { file: File::create_new(&path)?, path })
        };
        let mut events = create().map_err(|cause| Error::writing(folder, cause))?;
        events.write(0, &nested(EVENT_FILE_VERSION, b"brain.Event:2"))?;
        events.write(first_step, &nested(EVENT_SESSION_LOG, &integer(SESSION_LOG_STATUS, STATUS_START)))?;
        Ok(events)
    }

    pub fn scalars(&mut self, step: u64, scalars: impl IntoIterator<Item = (String, f64)>) -> Result<()> {
        let value = |(tag, value): (String, f64)| {
            let fields = [nested(VALUE_TAG, tag.as_bytes()), fixed(VALUE_SIMPLE, &(value as f32).to_le_bytes())];
            nested(SUMMARY_VALUE, &fields.concat())
        };
        self.write(step, &nested(EVENT_SUMMARY, &scalars.into_iter().flat_map(value).collect::<Vec<_>>()))
    }

    fn write(&mut self, step: u64, what: &[u8]) -> Result<()> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        let event = [&fixed(EVENT_WALL_TIME, &now.to_le_bytes()), &integer(EVENT_STEP, step), what].concat();
        let length = (event.len() as u64).to_le_bytes();
        let record = [&length[..], &masked_crc(&length), &event, &masked_crc(&event)].concat();
        self.file.write_all(&record).map_err(|cause| Error::writing(&self.path, cause))
    }
}

fn masked_crc(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xA282_EAD8).to_le_bytes()
}

fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    [bytes, vec![value as u8]].concat()
}

fn integer(field: u8, value: u64) -> Vec<u8> {
    [vec![field << 3], varint(value)].concat()
}

/// A double or a float.
fn fixed(field: u8, bytes: &[u8]) -> Vec<u8> {
    [&[field << 3 | if bytes.len() == 8 { 1 } else { 5 }], bytes].concat()
}

/// A string or a message.
fn nested(field: u8, bytes: &[u8]) -> Vec<u8> {
    [&[field << 3 | 2], &varint(bytes.len() as u64)[..], bytes].concat()
}
