//! Rows as Parquet, for a load job.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, BooleanArray, ListArray, RecordBatch, StringArray, StructArray};
use arrow_schema::{DataType, SchemaRef};
use dice_core::{Column, Error, LogicalType, Result, Schema};
use dice_google::{Bucket, store_error};
use futures::TryStreamExt;
use futures::stream::BoxStream;
use google_cloud_bigquery_v2::model::TableFieldSchema as Field;
use itertools::Itertools;
use object_store::ObjectStoreExt;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use serde_json::{Value, json};

use super::rows::Piece;
use super::statements::{IS_OLD, Input, parsed};
use crate::api::{BigQuery, JobRequest, TableId};
use crate::sql::{is_plain, quote};
use crate::types::declaration;

/// BigQuery wants row groups of 16 MiB or more. Each file in a bucket is one of them.
const ROW_GROUP_BYTES: usize = 32 << 20;

pub enum Files {
    /// URLs, with or without a wildcard.
    Cloud(Vec<String>),
    Local(Arc<File>),
}

/// A table's columns as a load job can take them.
pub struct Loadable {
    /// It ends in [`IS_OLD`] where there are rows to remove.
    pub schema: Schema,
    /// Whether a load alone gives the table's columns, with no statement after it.
    pub is_final: bool,
    /// Whether the layer stores the same types.
    pub is_as_stored: bool,
}

/// A load cannot make JSON from Parquet, and an unbounded decimal has no Parquet type.
fn needs_parsing(logical: &LogicalType) -> bool {
    logical.contains(&|part| matches!(part, LogicalType::Json | LogicalType::Numeric))
}

fn as_loaded(logical: &LogicalType) -> LogicalType {
    use LogicalType::*;
    match logical {
        Json | Numeric | Uuid => Text,
        List(element) => List(Box::new(as_loaded(element))),
        Struct(members) => Struct(members.iter().map(|(name, member)| (name.clone(), as_loaded(member))).collect()),
        other => other.clone(),
    }
}

impl Loadable {
    pub fn new(table: &Schema, has_old: bool) -> Self {
        let keeps_names = table.columns.iter().all(|column| is_plain(&column.name));
        let column = |(i, column): (usize, &Column)| {
            Column::new(if keeps_names { column.name.clone() } else { format!("c{i}") }, as_loaded(&column.logical))
        };
        let flag = has_old.then(|| Column::new(IS_OLD, LogicalType::Bool));
        let has = |test: fn(&LogicalType) -> bool| table.columns.iter().any(|column| test(&column.logical));
        Self {
            schema: Schema {
                columns: table.columns.iter().enumerate().map(column).chain(flag).collect(),
                key: Vec::new(),
            },
            is_final: keeps_names && !has_old && !has(needs_parsing),
            is_as_stored: keeps_names
                && !has_old
                && !has(|logical| logical.contains(&|part| *part == LogicalType::Uuid)),
        }
    }

    /// How a statement reads the staging table that these columns were loaded into.
    pub fn input(&self, table: &Schema, stage: &str) -> Input {
        let loaded = self.schema.columns.iter().map(|column| format!("_stage.{}", quote(&column.name))).collect_vec();
        let columns = table.columns.iter().zip(&loaded).map(|(column, sql)| converted(&column.logical, sql, "_item"));
        Input {
            from: format!("{stage} AS _stage"),
            columns: columns.collect(),
            is_old: loaded.get(table.columns.len()).cloned(),
        }
    }

    /// Writes the rows to a folder of a bucket, or else to one scratch file.
    pub async fn write(
        &self,
        mut pieces: BoxStream<'_, Result<Piece>>,
        folder: Option<(&Bucket, &str)>,
        scratch: &Path,
    ) -> Result<Files> {
        let arrow = self.schema.arrow();
        let (mut writer, mut stored) = (None, 0);
        let mut next = pieces.try_next().await?;
        while let Some(Piece { batch, is_old }) = next {
            let flags: ArrayRef = Arc::new(BooleanArray::from(vec![is_old; batch.num_rows()]));
            let columns = batch.columns().iter().chain([&flags]).zip(arrow.fields());
            let columns = columns.map(|(array, field)| uuids_as_text(array, field.data_type())).collect();
            let mut open = writer.take().map_or_else(|| start_file(&arrow, scratch), Ok)?;
            open.write(&RecordBatch::try_new(arrow.clone(), columns)?).map_err(unwritable)?;

            next = pieces.try_next().await?;
            let is_full = open.memory_size() >= ROW_GROUP_BYTES;
            match folder {
                Some((bucket, folder)) if is_full || next.is_none() => {
                    let (mut file, mut bytes) = (open.into_inner().map_err(unwritable)?, Vec::new());
                    file.rewind().and_then(|()| file.read_to_end(&mut bytes))?;
                    let path = format!("{folder}/{stored}.parquet").into();
                    bucket.store.put(&path, bytes.into()).await.map_err(store_error)?;
                    stored += 1;
                }
                _ if is_full => writer.insert(open).flush().map_err(unwritable)?,
                _ => writer = Some(open),
            }
            // Lets other tasks on this thread have their turn.
            tokio::task::yield_now().await;
        }
        Ok(match (folder, writer) {
            (Some((bucket, folder)), _) => Files::Cloud(vec![format!("{}/{folder}/*.parquet", bucket.url)]),
            (None, Some(writer)) => Files::Local(Arc::new(writer.into_inner().map_err(unwritable)?)),
            (None, None) => return Err(Error::internal("a load was planned for no rows")),
        })
    }
}

impl Files {
    /// Without the schema DATETIME would become TIMESTAMP, and without list inference every array would be empty.
    pub fn load(
        &self,
        api: &BigQuery,
        table: &TableId,
        fields: &[Field],
        disposition: &str,
        encryption: &Value,
    ) -> JobRequest {
        // Told that a column is BYTES, the `local-bigquery` emulator takes its values for base64.
        let confuses = api.is_emulator() && fields.iter().any(|field| declaration(field).contains("BYTES"));
        let (uris, upload) = match self {
            Self::Cloud(uris) => (Some(uris), None),
            Self::Local(file) => (None, Some(file.clone())),
        };
        let configuration = json!({ "load": {
            "sourceUris": uris,
            "sourceFormat": "PARQUET",
            "parquetOptions": { "enableListInference": true },
            "decimalTargetTypes": ["NUMERIC", "BIGNUMERIC"],
            "schema": (!confuses).then(|| json!({ "fields": fields })),
            "destinationTable": table,
            "destinationEncryptionConfiguration": encryption,
            "createDisposition": "CREATE_NEVER",
            "writeDisposition": disposition,
        } });
        JobRequest { configuration, upload }
    }
}

/// With Parquet's oldest encodings, which BigQuery is sure to read.
fn start_file(schema: &SchemaRef, scratch: &Path) -> Result<ArrowWriter<File>> {
    let file = tempfile::tempfile_in(scratch).map_err(|error| Error::from(error).at("scratch file"))?;
    // Each column buffers a page, and BigQuery too wants small ones from wide tables.
    let page_bytes = ((8 << 20) / schema.fields().len()).clamp(8 << 10, 512 << 10);
    let properties = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_data_page_size_limit(page_bytes)
        .set_dictionary_page_size_limit(page_bytes);
    let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
    ArrowWriter::try_new_with_options(file, schema.clone(), options).map_err(unwritable)
}

fn unwritable(error: parquet::errors::ParquetError) -> Error {
    Error::new(dice_core::ErrorKind::Transient, error).at("scratch file")
}

/// BigQuery would load a UUID as bytes.
fn uuids_as_text(array: &ArrayRef, wanted: &DataType) -> ArrayRef {
    match wanted {
        _ if array.data_type() == wanted => array.clone(),
        DataType::List(field) => {
            let (_, offsets, elements, nulls) = array.as_list::<i32>().clone().into_parts();
            Arc::new(ListArray::new(field.clone(), offsets, uuids_as_text(&elements, field.data_type()), nulls))
        }
        DataType::Struct(fields) => {
            let members = array.as_struct().columns().iter().zip(fields);
            let members = members.map(|(member, field)| uuids_as_text(member, field.data_type())).collect();
            Arc::new(StructArray::new(fields.clone(), members, array.nulls().cloned()))
        }
        _ => {
            let texts = array.as_fixed_size_binary().iter().map(|uuid| Some(dice_core::Value::Uuid(uuid?).to_string()));
            Arc::new(texts.collect::<StringArray>())
        }
    }
}

/// The SQL that turns a loaded column into the table's. `item` is a free name for an array's elements.
fn converted(logical: &LogicalType, sql: &str, item: &str) -> String {
    match logical {
        _ if !needs_parsing(logical) => sql.to_owned(),
        LogicalType::List(element) => Input::mapped(sql, item, &converted(element, item, &format!("{item}_item"))),
        LogicalType::Struct(members) => {
            let member = |(name, member): &(String, LogicalType)| {
                format!("{} AS {}", converted(member, &format!("{sql}.{}", quote(name)), item), quote(name))
            };
            format!("IF({sql} IS NULL, NULL, STRUCT({}))", members.iter().map(member).join(", "))
        }
        scalar => parsed(scalar, sql),
    }
}
