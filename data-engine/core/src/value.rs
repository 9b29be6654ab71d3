//! Reading values out of Arrow arrays.

use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, RecordBatch};
use arrow_buffer::{BooleanBuffer, NullBuffer, ScalarBuffer};
use arrow_schema::DataType;

use crate::{LogicalType, special};

/// One cell. Its `Display` is the canonical text, which [`crate::ColumnBuilder::push_text`] reads back.
#[derive(Clone)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    Int16(i16),
    Int32(i32),
    Int64(i64),
    Float32(f32),
    Float64(f64),
    Decimal {
        mantissa: i128,
        scale: u8,
    },
    /// The NaN that a decimal column may hold.
    NotANumber,
    /// Text, and the types encoded as their text.
    Text(&'a str),
    Bytes(&'a [u8]),
    /// Days since 1970.
    Date(i32),
    /// Microseconds since midnight.
    Time(i64),
    /// Microseconds since 1970.
    Timestamp(i64),
    TimestampTz(i64),
    Uuid(&'a [u8]),
    List(&'a Cells<'a>, Range<usize>),
    /// The named columns of its members, and its row in them.
    Struct(&'a [(String, Cells<'a>)], usize),
}

/// A column's buffers, by physical type.
pub enum Storage<'a> {
    Bool(&'a BooleanBuffer),
    I16(ScalarBuffer<i16>),
    I32(ScalarBuffer<i32>),
    I64(ScalarBuffer<i64>),
    I128(ScalarBuffer<i128>),
    F32(ScalarBuffer<f32>),
    F64(ScalarBuffer<f64>),
    Text(&'a arrow_array::StringArray),
    Bytes(&'a arrow_array::BinaryArray),
    Uuid(&'a arrow_array::FixedSizeBinaryArray),
    List { offsets: &'a [i32], elements: Box<Cells<'a>> },
    Struct { rows: usize, members: Vec<(String, Cells<'a>)> },
}

/// A column of a batch, ready to be read cell by cell.
pub struct Cells<'a> {
    pub logical: LogicalType,
    pub storage: Storage<'a>,
    pub nulls: Option<&'a NullBuffer>,
    /// The mantissa that stands for NaN, if this is a decimal column.
    nan: i128,
}

impl<'a> Cells<'a> {
    /// `array` must be in the Arrow encoding of `logical`.
    pub fn new(logical: &LogicalType, array: &'a ArrayRef) -> Self {
        fn scalars<T: arrow_buffer::ArrowNativeType>(array: &ArrayRef) -> ScalarBuffer<T> {
            let data = array.to_data();
            ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len())
        }
        use LogicalType::*;
        let storage = match logical {
            Bool => Storage::Bool(array.as_boolean().values()),
            Int16 => Storage::I16(scalars(array)),
            Int32 | Date => Storage::I32(scalars(array)),
            Int64 | Time | Timestamp | TimestampTz | Decimal { precision: ..=18, .. } => Storage::I64(scalars(array)),
            Decimal { .. } => Storage::I128(scalars(array)),
            Float32 => Storage::F32(scalars(array)),
            Float64 => Storage::F64(scalars(array)),
            Numeric | Text | Interval | Json => Storage::Text(array.as_string()),
            Bytes => Storage::Bytes(array.as_binary()),
            Uuid => Storage::Uuid(array.as_fixed_size_binary()),
            List(element) => {
                let list = array.as_list::<i32>();
                Storage::List { offsets: list.value_offsets(), elements: Box::new(Self::new(element, list.values())) }
            }
            Struct(members) => {
                let members = members.iter().zip(array.as_struct().columns());
                let members = members.map(|((name, member), array)| (name.clone(), Self::new(member, array))).collect();
                Storage::Struct { rows: array.len(), members }
            }
        };
        let nan = if let Decimal { precision, .. } = logical { special::decimal_nan(*precision) } else { 0 };
        Self { logical: logical.clone(), storage, nulls: array.nulls().filter(|nulls| nulls.null_count() > 0), nan }
    }

    #[inline(always)]
    pub fn get(&self, row: usize) -> Value<'_> {
        if self.nulls.is_some_and(|nulls| nulls.is_null(row)) {
            return Value::Null;
        }
        let decimal =
            |mantissa, scale| if mantissa == self.nan { Value::NotANumber } else { Value::Decimal { mantissa, scale } };
        match (&self.storage, &self.logical) {
            (Storage::Bool(values), _) => Value::Bool(values.value(row)),
            (Storage::I16(values), _) => Value::Int16(values[row]),
            (Storage::I32(values), LogicalType::Date) => Value::Date(values[row]),
            (Storage::I32(values), _) => Value::Int32(values[row]),
            (Storage::I64(values), LogicalType::Decimal { scale, .. }) => decimal(values[row].into(), *scale),
            (Storage::I64(values), LogicalType::Time) => Value::Time(values[row]),
            (Storage::I64(values), LogicalType::Timestamp) => Value::Timestamp(values[row]),
            (Storage::I64(values), LogicalType::TimestampTz) => Value::TimestampTz(values[row]),
            (Storage::I64(values), _) => Value::Int64(values[row]),
            (Storage::I128(values), LogicalType::Decimal { scale, .. }) => decimal(values[row], *scale),
            (Storage::I128(_), _) => unreachable!("only decimals take 128 bits"),
            (Storage::F32(values), _) => Value::Float32(values[row]),
            (Storage::F64(values), _) => Value::Float64(values[row]),
            (Storage::Text(values), _) => Value::Text(values.value(row)),
            (Storage::Bytes(values), _) => Value::Bytes(values.value(row)),
            (Storage::Uuid(values), _) => Value::Uuid(values.value(row)),
            (Storage::Struct { members, .. }, _) => Value::Struct(members, row),
            (Storage::List { offsets, elements }, _) => {
                Value::List(elements, offsets[row] as usize..offsets[row + 1] as usize)
            }
        }
    }
}

/// The size of a batch's values, whatever its buffers have reserved or share with other batches.
pub fn batch_bytes(batch: &RecordBatch) -> usize {
    fn array_bytes(array: &dyn Array) -> usize {
        let span = |offsets: &[i32]| (offsets[0] as usize, (offsets[offsets.len() - 1] - offsets[0]) as usize);
        match array.data_type() {
            DataType::Utf8 => span(array.as_string::<i32>().value_offsets()).1 + 4 * array.len(),
            DataType::Binary => span(array.as_binary::<i32>().value_offsets()).1 + 4 * array.len(),
            DataType::List(_) => {
                let list = array.as_list::<i32>();
                let (start, length) = span(list.value_offsets());
                array_bytes(&list.values().slice(start, length)) + 4 * array.len()
            }
            DataType::Struct(_) => array.as_struct().columns().iter().map(|member| array_bytes(member)).sum(),
            DataType::FixedSizeBinary(width) => *width as usize * array.len(),
            other => other.primitive_width().unwrap_or(1) * array.len(),
        }
    }
    batch.columns().iter().map(|array| array_bytes(array)).sum()
}
