//! Parquet and Arrow, a batch of rows at a time. A row becomes the JSON that it would be in JSON Lines.

use std::fmt::Display;
use std::fs::File;
use std::hint::black_box;
use std::io::{Read, Seek};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Date32Type, Float16Type, Float32Type, Float64Type, Int8Type, Int16Type, Int32Type, Int64Type,
    TimestampMicrosecondType, TimestampMillisecondType, TimestampNanosecondType, TimestampSecondType, UInt8Type,
    UInt16Type, UInt32Type, UInt64Type,
};
use arrow_array::{Array, RecordBatch, downcast_dictionary_array};
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_schema::{ArrowError, DataType, Field, Schema, TimeUnit};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use serde_json::{Map, Value, json};

use super::{Column, Place, Record, Sink};
use crate::error::{Error, Result};
use crate::setting::DROP_KEYS;

/// With the first byte of the first page's header, which no text has.
pub(super) const PARQUET_MAGIC: &[u8] = b"PAR1\x15";
pub(super) const FILE_MAGIC: &[u8] = b"ARROW1\0\0";
pub(super) const STREAM_MAGIC: &[u8] = b"\xFF\xFF\xFF\xFF";
/// A batch of Parquet has about so many bytes, and at most so many rows.
const BATCH_BYTES: i64 = 1 << 20;
const BATCH_ROWS: i64 = 256;

pub(super) fn read_parquet(path: &Path, sink: &mut dyn Sink, done: &AtomicU64) -> Result<()> {
    let damaged = |cause: &dyn Display| Error::in_file(path, format_args!("cannot be read as Parquet: {cause}"));
    let file = File::open(path).map_err(|cause| Error::reading(path, cause))?;
    let size = file.metadata().map_or(0, |metadata| metadata.len());
    let builder = ParquetRecordBatchReaderBuilder::try_new(file).map_err(|cause| damaged(&cause))?;
    let columns = ProjectionMask::roots(builder.parquet_schema(), choose(path, builder.schema(), sink)?);
    let (groups, expected) = (builder.metadata().row_groups(), builder.metadata().file_metadata().num_rows() as u64);
    let row_bytes = groups.iter().map(|group| group.total_byte_size() / group.num_rows().max(1)).fold(1, i64::max);
    let builder = builder.with_projection(columns).with_batch_size((BATCH_BYTES / row_bytes).clamp(1, BATCH_ROWS) as _);
    let mut rows = 0;
    keep_freed_pages();
    for batch in builder.build().map_err(|cause| damaged(&cause))? {
        let batch = batch.map_err(|cause| damaged(&cause))?;
        give_rows(&batch, &mut rows, sink)?;
        done.fetch_add(size * batch.num_rows() as u64 / expected.max(1), Ordering::Relaxed);
    }
    if rows == expected {
        Ok(())
    } else {
        Err(damaged(&format_args!("it should have {expected} rows, and has {rows}")))
    }
}

/// Each page of Parquet gets new buffers of some megabytes. glibc would give those back to the system, and fault them in again
/// for the next, which costs nearly as much as Snappy does. But it keeps up to twice the largest block that has been freed.
fn keep_freed_pages() {
    drop(black_box(Vec::<u8>::with_capacity(8 << 20)));
}

/// Arrow's file format, which is also Feather.
pub(super) fn read_file(path: &Path, file: impl Read + Seek, sink: &mut dyn Sink) -> Result<()> {
    let reader = FileReader::try_new_buffered(file, None).map_err(|cause| not_arrow(path, &cause))?;
    read_batches(path, &reader.schema(), reader, sink)
}

/// Arrow's stream format, in which `datasets` saves.
pub(super) fn read_stream(path: &Path, contents: impl Read, sink: &mut dyn Sink) -> Result<()> {
    let reader = StreamReader::try_new_buffered(contents, None).map_err(|cause| not_arrow(path, &cause))?;
    read_batches(path, &reader.schema(), reader, sink)
}

fn read_batches(
    path: &Path,
    schema: &Schema,
    batches: impl Iterator<Item = Result<RecordBatch, ArrowError>>,
    sink: &mut dyn Sink,
) -> Result<()> {
    let (columns, mut rows) = (choose(path, schema, sink)?, 0);
    for batch in batches {
        let batch = batch.and_then(|batch| batch.project(&columns)).map_err(|cause| not_arrow(path, &cause))?;
        give_rows(&batch, &mut rows, sink)?;
    }
    Ok(())
}

fn not_arrow(path: &Path, cause: &ArrowError) -> Error {
    Error::in_file(path, format_args!("cannot be read as Arrow: {cause}"))
}

fn choose(path: &Path, schema: &Schema, sink: &dyn Sink) -> Result<Vec<usize>> {
    let column = |field: &Field| {
        let is_list =
            matches!(field.data_type(), DataType::List(_) | DataType::LargeList(_) | DataType::FixedSizeList(..));
        Column { name: field.name().clone(), is_list: is_list || is_json(field) }
    };
    let columns: Vec<_> = schema.fields().iter().map(|field| column(field)).collect();
    sink.choose(&columns).map_err(|problem| Error::in_file(path, problem))
}

/// `rows` counts those of the file.
fn give_rows(batch: &RecordBatch, rows: &mut u64, sink: &mut dyn Sink) -> Result<()> {
    for row in 0..batch.num_rows() {
        let mut converter = Converter { bytes: 0 };
        let cells = batch.schema_ref().fields().iter().zip(batch.columns()).map(|(field, column)| {
            let name = field.name();
            let value = converter.value(field, column, row);
            Ok((
                name.clone(),
                value.map_err(|what| format!("its `{name}` has {what}; {DROP_KEYS} {name} leaves it out"))?,
            ))
        });
        let record = match cells.collect() {
            Ok(keys) => Record::Row { keys, bytes: converter.bytes },
            Err(problem) => Record::Damaged(problem),
        };
        *rows += 1;
        sink.record(Place::Row(*rows), record)?;
    }
    Ok(())
}

/// Whether its strings are JSON, as those of the `Json` feature of `datasets` are.
fn is_json(field: &Field) -> bool {
    field.extension_type_name() == Some("arrow.json")
}

struct Converter {
    /// Of the texts so far.
    bytes: usize,
}

impl Converter {
    /// The error says what JSON cannot hold.
    fn value(&mut self, field: &Field, array: &dyn Array, row: usize) -> Result<Value, String> {
        macro_rules! primitive {
            ($type:ty) => {
                array.as_primitive::<$type>().value(row)
            };
        }
        macro_rules! time {
            ($type:ty) => {
                array.as_primitive::<$type>().value_as_datetime(row).map(|time| time.to_string()).into()
            };
        }
        if array.is_null(row) {
            return Ok(Value::Null);
        }
        Ok(match array.data_type() {
            DataType::Utf8 => self.text(field, array.as_string::<i32>().value(row))?,
            DataType::LargeUtf8 => self.text(field, array.as_string::<i64>().value(row))?,
            DataType::Utf8View => self.text(field, array.as_string_view().value(row))?,
            DataType::Binary => self.binary(field, array.as_binary::<i32>().value(row))?,
            DataType::LargeBinary => self.binary(field, array.as_binary::<i64>().value(row))?,
            DataType::BinaryView => self.binary(field, array.as_binary_view().value(row))?,
            DataType::List(item) => self.list(item, &array.as_list::<i32>().value(row))?,
            DataType::LargeList(item) => self.list(item, &array.as_list::<i64>().value(row))?,
            DataType::FixedSizeList(item, _) => self.list(item, &array.as_fixed_size_list().value(row))?,
            DataType::Struct(fields) => {
                let mut keys = Map::new();
                for (field, column) in fields.iter().zip(array.as_struct().columns()) {
                    // A struct has every key that any row has, and null where this one has not.
                    let value = Some(self.value(field, column, row)?).filter(|value| !value.is_null());
                    keys.extend(value.map(|value| (field.name().clone(), value)));
                }
                keys.into()
            }
            DataType::Map(..) => {
                let (entries, mut keys) = (array.as_map().value(row), Map::new());
                for entry in 0..entries.len() {
                    let mut part = |index: usize| self.value(&entries.fields()[index], entries.column(index), entry);
                    let key = part(0)?;
                    keys.insert(key.as_str().map_or_else(|| key.to_string(), str::to_owned), part(1)?);
                }
                keys.into()
            }
            DataType::Dictionary(..) => downcast_dictionary_array! {
                array => array.key(row).map_or(Ok(Value::Null), |key| self.value(field, array.values(), key))?,
                other => return Err(format!("values of the type {other}")),
            },
            DataType::Null => Value::Null,
            DataType::Boolean => array.as_boolean().value(row).into(),
            DataType::Int8 => primitive!(Int8Type).into(),
            DataType::Int16 => primitive!(Int16Type).into(),
            DataType::Int32 => primitive!(Int32Type).into(),
            DataType::Int64 => primitive!(Int64Type).into(),
            DataType::UInt8 => primitive!(UInt8Type).into(),
            DataType::UInt16 => primitive!(UInt16Type).into(),
            DataType::UInt32 => primitive!(UInt32Type).into(),
            DataType::UInt64 => primitive!(UInt64Type).into(),
            DataType::Float16 => primitive!(Float16Type).to_f64().into(),
            DataType::Float32 => primitive!(Float32Type).into(),
            DataType::Float64 => primitive!(Float64Type).into(),
            DataType::Date32 => array.as_primitive::<Date32Type>().value_as_date(row).map(|day| day.to_string()).into(),
            DataType::Timestamp(TimeUnit::Second, _) => time!(TimestampSecondType),
            DataType::Timestamp(TimeUnit::Millisecond, _) => time!(TimestampMillisecondType),
            DataType::Timestamp(TimeUnit::Microsecond, _) => time!(TimestampMicrosecondType),
            DataType::Timestamp(TimeUnit::Nanosecond, _) => time!(TimestampNanosecondType),
            other => return Err(format!("values of the type {other}")),
        })
    }

    fn list(&mut self, item: &Field, items: &dyn Array) -> Result<Value, String> {
        (0..items.len()).map(|index| self.value(item, items, index)).collect()
    }

    fn text(&mut self, field: &Field, text: &str) -> Result<Value, String> {
        self.bytes += text.len();
        if is_json(field) { serde_json::from_str(text).map_err(|_| "damaged JSON".into()) } else { Ok(text.into()) }
    }

    /// Old writers do not mark their strings as such.
    fn binary(&mut self, field: &Field, bytes: &[u8]) -> Result<Value, String> {
        str::from_utf8(bytes)
            .map_or(Ok(json!({"bytes that are not UTF-8": bytes.len()})), |text| self.text(field, text))
    }
}
