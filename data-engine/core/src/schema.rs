use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{DataType, Field, SchemaRef, TimeUnit};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;

use crate::{Cells, LogicalType};

/// A table's columns and key. Every column may hold NULL.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schema {
    pub columns: Vec<Column>,
    /// Positions in `columns`. Empty for a keyless table.
    pub key: Vec<usize>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    /// Stays with the column as others come and go. The pipeline assigns it; sources leave it 0.
    pub id: u32,
    pub name: String,
    #[serde(rename = "type")]
    pub logical: LogicalType,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub native: Option<NativeType>,
}

/// A column's type in its source, so that a target of the same kind can use it again.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NativeType {
    pub system: String,
    pub name: String,
}

impl Column {
    pub fn new(name: impl Into<String>, logical: LogicalType) -> Self {
        Self { id: 0, name: name.into(), logical, native: None }
    }

    pub fn with_native(self, system: &str, name: Option<String>) -> Self {
        Self { native: name.map(|name| NativeType { system: system.to_owned(), name }), ..self }
    }

    pub fn native_in(&self, system: &str) -> Option<&str> {
        self.native.as_ref().filter(|native| native.system == system).map(|native| native.name.as_str())
    }
}

impl Schema {
    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name == name)
    }

    /// Whether batches and files of both have the same columns.
    pub fn is_stored_like(&self, other: &Self) -> bool {
        let is_same = |(a, b): (&Column, &Column)| a.name == b.name && a.logical == b.logical;
        self.columns.len() == other.columns.len() && self.columns.iter().zip(&other.columns).all(is_same)
    }

    pub fn key_names(&self) -> Vec<&str> {
        self.key.iter().map(|&i| self.columns[i].name.as_str()).collect()
    }

    /// The positions of all columns.
    pub fn positions(&self) -> Vec<usize> {
        (0..self.columns.len()).collect()
    }

    /// The columns that tell rows apart: the key, or all of them.
    pub fn identity(&self) -> Vec<usize> {
        if self.key.is_empty() { self.positions() } else { self.key.clone() }
    }

    /// The given columns alone, in the given order.
    pub fn project(&self, columns: &[usize]) -> Self {
        Self {
            columns: columns.iter().map(|&i| self.columns[i].clone()).collect(),
            key: self.key.iter().filter_map(|key| columns.iter().position(|column| column == key)).collect(),
        }
    }

    pub fn arrow(&self) -> SchemaRef {
        let fields: Vec<_> = self.columns.iter().map(|column| arrow_field(&column.name, &column.logical)).collect();
        Arc::new(arrow_schema::Schema::new(fields))
    }

    pub fn cells<'a>(&self, batch: &'a RecordBatch) -> Vec<Cells<'a>> {
        self.columns.iter().zip(batch.columns()).map(|(column, array)| Cells::new(&column.logical, array)).collect()
    }

    /// Names a row for an error message: by its key, or else by its first values.
    pub fn describe_row(&self, batch: &RecordBatch, row: usize) -> String {
        let cells = self.cells(batch);
        let shown = if self.key.is_empty() { self.identity().into_iter().take(3).collect() } else { self.key.clone() };
        let pair = |&i: &usize| format!("{}={}", self.columns[i].name, cells[i].get(row).abbreviated());
        let pairs = shown.iter().map(pair).collect::<Vec<_>>().join(", ");
        format!("{} ({pairs})", if self.key.is_empty() { "row" } else { "key" })
    }
}

/// The lossless Arrow encoding of a type. [`crate::special`] has the values that Arrow lacks.
pub(crate) fn arrow_field(name: &str, logical: &LogicalType) -> Field {
    use LogicalType::*;
    let data_type = match logical {
        Bool => DataType::Boolean,
        Int16 => DataType::Int16,
        Int32 => DataType::Int32,
        Int64 => DataType::Int64,
        Float32 => DataType::Float32,
        Float64 => DataType::Float64,
        Decimal { precision: precision @ ..=18, scale } => DataType::Decimal64(*precision, *scale as i8),
        Decimal { precision, scale } => DataType::Decimal128(*precision, *scale as i8),
        Numeric | Text | Interval | Json => DataType::Utf8,
        Bytes => DataType::Binary,
        Date => DataType::Date32,
        Time => DataType::Time64(TimeUnit::Microsecond),
        Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
        TimestampTz => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
        Uuid => DataType::FixedSizeBinary(16),
        List(element) => DataType::List(Arc::new(arrow_field("element", element))),
        Struct(members) => DataType::Struct(members.iter().map(|(name, member)| arrow_field(name, member)).collect()),
    };
    let extension = (*logical == Uuid).then(|| ("ARROW:extension:name".to_owned(), "arrow.uuid".to_owned()));
    Field::new(name, data_type, true).with_metadata(HashMap::from_iter(extension))
}

/// A short digest of a value's JSON, for noticing that it changed.
pub fn fingerprint(value: &impl Serialize) -> String {
    format!("{:032x}", XxHash3_128::oneshot(&serde_json::to_vec(value).expect("plain data serialises")))
}
