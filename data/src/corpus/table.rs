//! Reads one column of text from a Parquet file, a few rows at a time.

use std::fs::File;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use parquet::column::reader::ColumnReader;
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};

use super::chunks::Batcher;
use super::documents::missing_field;
use crate::error::{Error, Result};
use crate::setting::FIELD;

/// With the first byte of the first page's header, which no text has.
pub(super) const MAGIC: &[u8] = b"PAR1\x15";
const ROWS: usize = 256;

/// One document in each row.
pub(super) fn read(path: &Path, field: &str, batcher: &mut Batcher, done: &AtomicU64) -> Result<()> {
    let damaged = |cause: ParquetError| Error::in_file(path, format_args!("cannot be read as Parquet: {cause}"));
    let file = File::open(path).map_err(|cause| Error::reading(path, cause))?;
    let reader = SerializedFileReader::new(file).map_err(damaged)?;
    let columns = reader.metadata().file_metadata().schema_descr().columns();
    let Some(column) = columns.iter().position(|column| column.path().string() == field) else {
        let problem = missing_field(field, columns.iter().map(|column| column.path().string()));
        return Err(Error::in_file(path, format_args!("{problem}, and chats must be saved as JSON Lines")));
    };
    let (present, is_list) = (columns[column].max_def_level(), columns[column].max_rep_level() > 0);
    let (mut row, mut levels, mut values) = (0, Vec::new(), Vec::new());
    for group in 0..reader.num_row_groups() {
        let group = reader.get_row_group(group).map_err(damaged)?;
        let (ColumnReader::ByteArrayColumnReader(mut texts), false) =
            (group.get_column_reader(column).map_err(damaged)?, is_list)
        else {
            return Err(Error::in_file(
                path,
                format_args!("its `{field}` is not text; {FIELD} names a column that is"),
            ));
        };
        while texts.read_records(ROWS, Some(&mut levels), None, &mut values).map_err(damaged)?.0 > 0 {
            let bad = |row, what| {
                Error::in_file(path, format_args!("the `{field}` of row {row} is {what}; mend or remove it"))
            };
            if let Some(null) = levels.drain(..).position(|level| level < present) {
                return Err(bad(row + 1 + null, "null"));
            }
            for value in values.drain(..) {
                row += 1;
                batcher.push(value.as_utf8().map_err(|_| bad(row, "not UTF-8"))?)?;
                batcher.end_document()?;
            }
        }
        done.fetch_add(group.metadata().compressed_size().try_into().unwrap_or(0), Ordering::Relaxed);
    }
    match reader.metadata().file_metadata().num_rows() {
        rows if rows == row as i64 => Ok(()),
        rows => Err(damaged(ParquetError::General(format!("it should have {rows} rows, and has {row}")))),
    }
}
