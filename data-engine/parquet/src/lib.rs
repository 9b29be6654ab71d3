//! Parquet files as dice writes and reads them. The layer and the files target share the format, so that
//! a file can pass from one to the other as bytes.

mod codes;
mod read;
mod write;

pub use read::read;
pub use write::{FileWriter, WrittenFile};

use dice_core::{Error, Schema};

/// The Arrow schema with each column's id, which Parquet stores as the field id.
fn file_schema(schema: &Schema) -> arrow_schema::SchemaRef {
    let with_id = |(field, column): (&arrow_schema::FieldRef, &dice_core::Column)| {
        let mut metadata = field.metadata().clone();
        metadata.insert(parquet::arrow::PARQUET_FIELD_ID_META_KEY.to_owned(), column.id.to_string());
        field.as_ref().clone().with_metadata(metadata)
    };
    let fields: Vec<_> = schema.arrow().fields().iter().zip(&schema.columns).map(with_id).collect();
    arrow_schema::Schema::new(fields).into()
}

/// Files are built in memory and checked before they are read, so neither can fail for an outside reason.
fn bug(error: parquet::errors::ParquetError) -> Error {
    Error::internal(error)
}
