//! Building batches value by value, in the Arrow encoding of a schema.

use std::sync::Arc;

use arrow_array::types::*;
use arrow_array::{
    ArrayRef, BinaryArray, BooleanArray, FixedSizeBinaryArray, ListArray, PrimitiveArray, RecordBatch, StringArray,
    StructArray,
};
use arrow_buffer::{BooleanBufferBuilder, NullBuffer, OffsetBuffer};
use arrow_schema::{DataType, SchemaRef};

use crate::schema::arrow_field;
use crate::{BadRow, Error, ErrorKind, LogicalType, Result, Schema, Value, parse};

/// A batch ends at this many rows or bytes, so that it stays in the processor's cache.
pub const BATCH_ROWS: usize = 1024;
pub const BATCH_BYTES: usize = 2 << 20;

/// Why a value cannot go into its column.
#[derive(Debug)]
pub enum Unfit {
    /// It is not a value of the column's type. Holds the value as a message shows it.
    Value(String),
    /// The same, for a value that is this text.
    Text(String),
    /// It is valid, but only the column's text can express it. The table is read again that way.
    NeedsText,
}

impl Unfit {
    pub(crate) fn error(self, crate::Column { name, logical, .. }: &crate::Column) -> Error {
        let remedy = format!("to read the column as text, set \"types\": {{{name:?}: \"text\"}} for this table");
        let error = match self {
            Unfit::Text(text) => Error::new(
                ErrorKind::Data,
                format!("{} does not fit the type {logical}", Value::Text(&text).abbreviated()),
            ),
            Unfit::Value(shown) => Error::new(ErrorKind::Data, format!("{shown} does not fit the type {logical}")),
            Unfit::NeedsText => Error {
                needs_text: Some(name.clone()),
                ..Error::new(ErrorKind::Data, format!("the value does not fit the type {logical}"))
            },
        };
        error.at(format!("column {name}")).remedy(remedy)
    }
}

/// The values of a column being built. Decoders push straight into these.
pub enum Values {
    Bool(Vec<bool>),
    I16(Vec<i16>),
    I32(Vec<i32>),
    I64(Vec<i64>),
    I128(Vec<i128>),
    F32(Vec<f32>),
    F64(Vec<f64>),
    Uuid(Vec<[u8; 16]>),
    /// Text or bytes. `offsets` starts with 0 and gains the end of each value.
    Bytes {
        offsets: Vec<i32>,
        data: Vec<u8>,
    },
    List {
        offsets: Vec<i32>,
        elements: Box<ColumnBuilder>,
    },
    Struct(Vec<ColumnBuilder>),
}

pub struct ColumnBuilder {
    pub logical: LogicalType,
    pub values: Values,
    null_rows: Vec<usize>,
}

impl ColumnBuilder {
    pub fn new(logical: &LogicalType) -> Self {
        use LogicalType::*;
        let values = match logical {
            Bool => Values::Bool(Vec::new()),
            Int16 => Values::I16(Vec::new()),
            Int32 | Date => Values::I32(Vec::new()),
            Int64 | Time | Timestamp | TimestampTz | Decimal { precision: ..=18, .. } => Values::I64(Vec::new()),
            Decimal { .. } => Values::I128(Vec::new()),
            Float32 => Values::F32(Vec::new()),
            Float64 => Values::F64(Vec::new()),
            Uuid => Values::Uuid(Vec::new()),
            Numeric | Text | Interval | Json | Bytes => Values::Bytes { offsets: vec![0], data: Vec::new() },
            List(element) => Values::List { offsets: vec![0], elements: Box::new(Self::new(element)) },
            Struct(members) => Values::Struct(members.iter().map(|(_, member)| Self::new(member)).collect()),
        };
        Self { logical: logical.clone(), values, null_rows: Vec::new() }
    }

    pub fn rows(&self) -> usize {
        match &self.values {
            Values::Bool(values) => values.len(),
            Values::I16(values) => values.len(),
            Values::I32(values) => values.len(),
            Values::I64(values) => values.len(),
            Values::I128(values) => values.len(),
            Values::F32(values) => values.len(),
            Values::F64(values) => values.len(),
            Values::Uuid(values) => values.len(),
            Values::Bytes { offsets, .. } | Values::List { offsets, .. } => offsets.len() - 1,
            Values::Struct(members) => members[0].rows(),
        }
    }

    pub fn push_null(&mut self) {
        self.null_rows.push(self.rows());
        match &mut self.values {
            Values::Bool(values) => values.push(false),
            Values::I16(values) => values.push(0),
            Values::I32(values) => values.push(0),
            Values::I64(values) => values.push(0),
            Values::I128(values) => values.push(0),
            Values::F32(values) => values.push(0.0),
            Values::F64(values) => values.push(0.0),
            Values::Uuid(values) => values.push([0; 16]),
            Values::Bytes { offsets, data } => offsets.push(data.len() as i32),
            Values::List { offsets, elements } => offsets.push(elements.rows() as i32),
            Values::Struct(members) => members.iter_mut().for_each(Self::push_null),
        }
    }

    /// Adds the value that `text` spells, if the column's type holds it exactly.
    pub fn push_text(&mut self, text: &str) -> Result<(), Unfit> {
        self.try_push_text(text).ok_or_else(|| Unfit::Text(text.to_owned()))
    }

    fn try_push_text(&mut self, text: &str) -> Option<()> {
        use LogicalType::*;
        match (&mut self.values, &self.logical) {
            (Values::Bool(values), _) => values.push(parse::boolean(text)?),
            (Values::I16(values), _) => values.push(parse::integer(text)?),
            (Values::I32(values), Date) => values.push(parse::date(text)?),
            (Values::I32(values), _) => values.push(parse::integer(text)?),
            (Values::I64(values), Decimal { precision, scale }) => {
                values.push(parse::decimal(text, *precision, *scale)? as i64);
            }
            (Values::I64(values), Time) => values.push(parse::time(text)?),
            (Values::I64(values), Timestamp) => values.push(parse::timestamp(text, false)?),
            (Values::I64(values), TimestampTz) => values.push(parse::timestamp(text, true)?),
            (Values::I64(values), _) => values.push(parse::integer(text)?),
            (Values::I128(values), Decimal { precision, scale }) => {
                values.push(parse::decimal(text, *precision, *scale)?);
            }
            (Values::F32(values), _) => values.push(parse::float(text)?),
            (Values::F64(values), _) => values.push(parse::float(text)?),
            (Values::Uuid(values), _) => values.push(uuid::Uuid::try_parse(text).ok()?.into_bytes()),
            (Values::Bytes { offsets, data }, logical) => {
                match logical {
                    Numeric if !parse::is_numeric(text) => return None,
                    Json if serde_json::from_str::<serde::de::IgnoredAny>(text).is_err() => return None,
                    Bytes => data.extend(parse::bytes(text)),
                    _ => data.extend_from_slice(text.as_bytes()),
                }
                offsets.push(data.len() as i32);
            }
            (Values::I128(_) | Values::List { .. } | Values::Struct(_), _) => return None,
        }
        Some(())
    }

    /// Takes the values pushed so far, and leaves room for as many again.
    pub(crate) fn finish(&mut self, data_type: &DataType) -> Result<ArrayRef> {
        fn take<T>(values: &mut Vec<T>) -> Vec<T> {
            std::mem::replace(values, Vec::with_capacity(values.len() + values.len() / 16))
        }
        fn take_offsets(offsets: &mut Vec<i32>) -> OffsetBuffer<i32> {
            let taken = take(offsets);
            offsets.push(0);
            OffsetBuffer::new(taken.into())
        }
        fn primitive<T: ArrowPrimitiveType>(
            values: &mut Vec<T::Native>,
            nulls: Option<NullBuffer>,
            data_type: &DataType,
        ) -> ArrayRef {
            Arc::new(PrimitiveArray::<T>::new(take(values).into(), nulls).with_data_type(data_type.clone()))
        }
        let nulls = self.take_nulls();
        Ok(match (&mut self.values, data_type) {
            (Values::Bool(values), _) => Arc::new(BooleanArray::new(take(values).into(), nulls)),
            (Values::I16(values), _) => primitive::<Int16Type>(values, nulls, data_type),
            (Values::I32(values), DataType::Date32) => primitive::<Date32Type>(values, nulls, data_type),
            (Values::I32(values), _) => primitive::<Int32Type>(values, nulls, data_type),
            (Values::I64(values), DataType::Int64) => primitive::<Int64Type>(values, nulls, data_type),
            (Values::I64(values), DataType::Decimal64(..)) => primitive::<Decimal64Type>(values, nulls, data_type),
            (Values::I64(values), DataType::Time64(_)) => primitive::<Time64MicrosecondType>(values, nulls, data_type),
            (Values::I64(values), _) => primitive::<TimestampMicrosecondType>(values, nulls, data_type),
            (Values::I128(values), _) => primitive::<Decimal128Type>(values, nulls, data_type),
            (Values::F32(values), _) => primitive::<Float32Type>(values, nulls, data_type),
            (Values::F64(values), _) => primitive::<Float64Type>(values, nulls, data_type),
            (Values::Uuid(values), _) => {
                Arc::new(FixedSizeBinaryArray::try_new(16, take(values).into_flattened().into(), nulls)?)
            }
            (Values::Bytes { offsets, data }, DataType::Utf8) => {
                Arc::new(StringArray::try_new(take_offsets(offsets), take(data).into(), nulls)?)
            }
            (Values::Bytes { offsets, data }, _) => {
                Arc::new(BinaryArray::try_new(take_offsets(offsets), take(data).into(), nulls)?)
            }
            (Values::List { offsets, elements }, _) => {
                let field = Arc::new(arrow_field("element", &elements.logical));
                let values = elements.finish(field.data_type())?;
                Arc::new(ListArray::try_new(field, take_offsets(offsets), values, nulls)?)
            }
            (Values::Struct(members), _) => {
                let DataType::Struct(fields) = data_type else { unreachable!("a struct is encoded as one") };
                let arrays = members.iter_mut().zip(fields).map(|(member, field)| member.finish(field.data_type()));
                Arc::new(StructArray::try_new(fields.clone(), arrays.collect::<Result<_>>()?, nulls)?)
            }
        })
    }

    fn take_nulls(&mut self) -> Option<NullBuffer> {
        if self.null_rows.is_empty() {
            return None;
        }
        let mut valid = BooleanBufferBuilder::new(self.rows());
        valid.append_n(self.rows(), true);
        self.null_rows.drain(..).for_each(|row| valid.set_bit(row, false));
        Some(valid.finish().into())
    }
}

/// Gathers rows into batches of bounded size, and turns a refused value into an error that names its row.
pub struct BatchBuilder {
    pub columns: Vec<ColumnBuilder>,
    schema: Schema,
    arrow: SchemaRef,
    rows: usize,
    bytes: usize,
    /// What a row takes however small its values are.
    fixed_row_bytes: usize,
    /// Each with its row and column.
    refusals: Vec<(usize, usize, Unfit)>,
}

impl BatchBuilder {
    pub fn new(schema: &Schema) -> Self {
        Self {
            columns: schema.columns.iter().map(|column| ColumnBuilder::new(&column.logical)).collect(),
            schema: schema.clone(),
            arrow: schema.arrow(),
            rows: 0,
            bytes: 0,
            fixed_row_bytes: 8 * schema.columns.len(),
            refusals: Vec::new(),
        }
    }

    /// Records that a column of the current row could not take its value. The rest of the row is still
    /// to be pushed, so that the error can show the key.
    #[cold]
    pub fn refuse(&mut self, column: usize, unfit: Unfit) {
        self.columns[column].push_null();
        self.refusals.push((self.rows, column, unfit));
    }

    /// Ends a row whose values took `bytes`, and says whether it is time to call [`Self::finish`].
    #[inline]
    pub fn end_row(&mut self, bytes: usize) -> bool {
        self.rows += 1;
        self.bytes += bytes.max(self.fixed_row_bytes);
        self.rows >= BATCH_ROWS || self.bytes >= BATCH_BYTES
    }

    /// The rows gathered since the last call, if there are any.
    pub fn finish(&mut self) -> Result<Option<RecordBatch>> {
        if self.rows == 0 {
            return Ok(None);
        }
        (self.rows, self.bytes) = (0, 0);
        let fields = self.arrow.fields().iter();
        let arrays = self.columns.iter_mut().zip(fields).map(|(column, field)| column.finish(field.data_type()));
        let batch = RecordBatch::try_new(self.arrow.clone(), arrays.collect::<Result<_>>()?)?;
        if self.refusals.is_empty() { Ok(Some(batch)) } else { Err(self.refusal(batch)) }
    }

    /// The error of the first bad row, with them all, unless a column has to be read as text.
    #[cold]
    fn refusal(&mut self, batch: RecordBatch) -> Error {
        let (mut first, mut bad) = (None, Vec::new());
        for (row, column, unfit) in std::mem::take(&mut self.refusals) {
            let column = &self.schema.columns[column];
            let value = match &unfit {
                Unfit::Value(text) | Unfit::Text(text) => Some((column.name.clone(), text.clone())),
                Unfit::NeedsText => None,
            };
            let error = unfit.error(column).at(self.schema.describe_row(&batch, row));
            if error.needs_text.is_some() {
                return error;
            }
            bad.push(BadRow { row, reason: error.message.clone(), value });
            first.get_or_insert(error);
        }
        Error { bad_rows: Some((batch, bad).into()), ..first.expect("there is a refusal") }
    }
}

/// Gives a batch the types of another schema, for a source that cannot be asked for them. A value goes through its
/// text, and is refused if that would change it.
pub fn recast(from: &Schema, to: &Schema, batch: RecordBatch) -> Result<RecordBatch> {
    if from == to {
        return Ok(batch);
    }
    let (arrow, mut arrays) = (to.arrow(), batch.columns().to_vec());
    for (i, (cells, column)) in from.cells(&batch).iter().zip(&to.columns).enumerate() {
        if cells.logical == column.logical {
            continue;
        }
        let mut builder = ColumnBuilder::new(&column.logical);
        for row in 0..batch.num_rows() {
            match cells.get(row) {
                Value::Null => builder.push_null(),
                value => builder
                    .push_text(&value.to_string())
                    .map_err(|unfit| unfit.error(column).at(from.describe_row(&batch, row)))?,
            }
        }
        arrays[i] = builder.finish(arrow.field(i).data_type())?;
    }
    Ok(RecordBatch::try_new(arrow, arrays)?)
}
