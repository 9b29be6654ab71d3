//! Arrow into COPY: binary, which the server reads fastest, or text, which every type can read.

use std::io::Write;

use dice_core::{Cells, Error, ErrorKind, RecordBatch, Result, Schema, Storage, Value, batch_bytes};
use dice_sql::TypedColumn;

use crate::decode::{HEADER, TRAILER};
use crate::{EPOCH_DAYS, EPOCH_MICROS, numeric, types};

pub struct Encoder<'a> {
    schema: &'a Schema,
    columns: &'a [TypedColumn],
    pub binary: bool,
}

impl<'a> Encoder<'a> {
    pub fn new(schema: &'a Schema, columns: &'a [TypedColumn]) -> Self {
        let binary =
            schema.columns.iter().zip(columns).all(|(c, typed)| types::writes_binary(&c.logical, &typed.sql_type));
        Self { schema, columns, binary }
    }

    /// What goes before and after the rows.
    pub fn frame(&self) -> (&'static [u8], &'static [u8]) {
        if self.binary { (HEADER, TRAILER) } else { (b"", b"") }
    }

    pub fn encode(&self, batch: &RecordBatch) -> Result<Vec<u8>> {
        let cells = self.schema.cells(batch);
        self.refuse_nul(batch, &cells)?;
        let mut out = Vec::with_capacity(batch_bytes(batch) + 12 * batch.num_rows() * cells.len());
        if self.binary {
            let columns: Vec<_> =
                cells.iter().zip(self.columns).map(|(c, typed)| (c, typed.sql_type == "jsonb")).collect();
            for row in 0..batch.num_rows() {
                out.extend_from_slice(&(cells.len() as u16).to_be_bytes());
                columns.iter().for_each(|(cells, is_jsonb)| binary(&mut out, cells.get(row), *is_jsonb));
            }
        } else {
            for row in 0..batch.num_rows() {
                for (i, (cells, typed)) in cells.iter().zip(self.columns).enumerate() {
                    text(&mut out, cells.get(row), &typed.sql_type);
                    out.push(if i + 1 == self.columns.len() { b'\n' } else { b'\t' });
                }
            }
        }
        Ok(out)
    }

    /// The server would refuse it too, and name only a line of the COPY.
    fn refuse_nul(&self, batch: &RecordBatch, cells: &[Cells]) -> Result<()> {
        for (cells, column) in cells.iter().zip(&self.schema.columns) {
            if let Storage::Text(texts) = cells.storage
                && texts.value_data().contains(&0)
                && let Some(row) = texts.iter().position(|text| text.is_some_and(|text| text.contains('\0')))
            {
                let message = format!("column {}: Postgres cannot store the NUL character in text", column.name);
                let remedy = format!("set \"types\": {{{:?}: \"bytes\"}} for this table", column.name);
                return Err(Error::new(ErrorKind::Data, message)
                    .at(self.schema.describe_row(batch, row))
                    .remedy(remedy));
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn binary(out: &mut Vec<u8>, value: Value, is_jsonb: bool) {
    #[inline(always)]
    fn field(out: &mut Vec<u8>, bytes: &[u8]) {
        out.extend_from_slice(&(bytes.len() as u32).to_be_bytes());
        out.extend_from_slice(bytes);
    }
    match value {
        Value::Null => out.extend_from_slice(&(-1_i32).to_be_bytes()),
        Value::Bool(value) => field(out, &[value.into()]),
        Value::Int16(value) => field(out, &value.to_be_bytes()),
        Value::Int32(value) | Value::Date(value @ (i32::MIN | i32::MAX)) => field(out, &value.to_be_bytes()),
        Value::Date(days) => field(out, &days.wrapping_sub(EPOCH_DAYS).to_be_bytes()),
        Value::Int64(value)
        | Value::Time(value)
        | Value::Timestamp(value @ (i64::MIN | i64::MAX))
        | Value::TimestampTz(value @ (i64::MIN | i64::MAX)) => field(out, &value.to_be_bytes()),
        Value::Timestamp(micros) | Value::TimestampTz(micros) => {
            field(out, &micros.wrapping_sub(EPOCH_MICROS).to_be_bytes())
        }
        Value::Float32(value) => field(out, &value.to_be_bytes()),
        Value::Float64(value) => field(out, &value.to_be_bytes()),
        Value::Decimal { mantissa, scale } => numeric::encode(out, mantissa, scale),
        Value::NotANumber => numeric::encode_nan(out),
        Value::Text(text) if is_jsonb => {
            out.extend_from_slice(&(text.len() as u32 + 1).to_be_bytes());
            out.push(1);
            out.extend_from_slice(text.as_bytes());
        }
        Value::Text(text) => field(out, text.as_bytes()),
        Value::Bytes(bytes) | Value::Uuid(bytes) => field(out, bytes),
        Value::List(..) | Value::Struct(..) => unreachable!("lists and structs are written as text"),
    }
}

fn text(out: &mut Vec<u8>, value: Value, sql_type: &str) {
    match value {
        Value::Null => out.extend_from_slice(b"\\N"),
        Value::Text(text) => escape(out, text),
        Value::Bytes(_) | Value::Struct(..) => escape(out, &value.to_string()),
        Value::List(..) if sql_type == "json" => escape(out, &value.to_string()),
        Value::List(elements, range) => {
            let element = |i| match elements.get(i) {
                Value::Null => "NULL".to_owned(),
                other => format!("\"{}\"", other.to_string().replace('\\', "\\\\").replace('"', "\\\"")),
            };
            // A box has commas of its own, so its arrays use another delimiter.
            let delimiter = if sql_type == "box[]" { ";" } else { "," };
            escape(out, &format!("{{{}}}", range.map(element).collect::<Vec<_>>().join(delimiter)));
        }
        plain => write!(out, "{plain}").expect("writing to memory cannot fail"),
    }
}

fn escape(out: &mut Vec<u8>, text: &str) {
    for piece in text.as_bytes().split_inclusive(|byte| matches!(byte, b'\\' | b'\n' | b'\r' | b'\t')) {
        let escaped = match piece[piece.len() - 1] {
            b'\\' => b"\\\\",
            b'\n' => b"\\n",
            b'\r' => b"\\r",
            b'\t' => b"\\t",
            _ => return out.extend_from_slice(piece),
        };
        out.extend_from_slice(&piece[..piece.len() - 1]);
        out.extend_from_slice(escaped);
    }
}
