//! The hashes by which rows are compared. They are part of the layer's format.
//!
//! Each cell is hashed alone, seeded by its column's id and its type's tag, and a row's hash is the sum of
//! its cells'. A NULL adds nothing. So neither the order of columns nor a new NULL column changes a hash,
//! and no text can run from one column into the next.

use dice_core::short_text::{padded, spans};
use dice_core::{Cells, LogicalType, RecordBatch, Schema, Storage};
use twox_hash::{XxHash3_64, XxHash3_128};

use crate::index::Entry;

/// Exact numbers take the tags from 0 to 38: their scale, once trailing zeros are gone.
#[derive(Clone, Copy)]
enum Tag {
    Bool = 64,
    Float = 65,
    Text = 66,
    Bytes = 67,
    Date = 68,
    Time = 69,
    Timestamp = 70,
    TimestampTz = 71,
    Uuid = 72,
    List = 73,
    NotANumber = 74,
    Struct = 75,
    ShortText = 128,
}

pub struct RowHasher {
    schema: Schema,
    /// For each column its seed, and whether it is part of the row's identity.
    columns: Vec<(u64, bool)>,
}

impl RowHasher {
    pub(crate) fn new(schema: &Schema, salt: u64) -> Self {
        let identity = schema.identity();
        let seed = |id: u32| XxHash3_64::oneshot_with_seed(salt, &id.to_le_bytes());
        let columns = schema.columns.iter().enumerate().map(|(i, column)| (seed(column.id), identity.contains(&i)));
        Self { schema: schema.clone(), columns: columns.collect() }
    }

    /// An entry for each row, with no id yet.
    pub fn hash(&self, batch: &RecordBatch) -> impl Iterator<Item = Entry> + use<> {
        let mut keys = vec![0_u128; batch.num_rows()];
        let mut rows = vec![0_u64; batch.num_rows()];
        for (cells, &(seed, is_key)) in self.schema.cells(batch).iter().zip(&self.columns) {
            if is_key {
                encode(cells, &mut Sums { seed, sums: &mut keys });
            } else {
                encode(cells, &mut Sums { seed, sums: &mut rows });
            }
        }
        keys.into_iter().zip(rows).map(|(key, row)| Entry::new(key, row.wrapping_add(key as u64)))
    }
}

/// Takes the encoding of each cell that is not NULL.
trait Sink {
    fn cell(&mut self, row: usize, tag: u8, bytes: &[u8]);
}

struct Sums<'a, T> {
    seed: u64,
    sums: &'a mut [T],
}

impl<T> Sums<'_, T> {
    #[inline(always)]
    fn seed(&self, tag: u8) -> u64 {
        self.seed.wrapping_add(u64::from(tag).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }
}

impl Sink for Sums<'_, u64> {
    #[inline(always)]
    fn cell(&mut self, row: usize, tag: u8, bytes: &[u8]) {
        self.sums[row] = self.sums[row].wrapping_add(XxHash3_64::oneshot_with_seed(self.seed(tag), bytes));
    }
}

impl Sink for Sums<'_, u128> {
    #[inline(always)]
    fn cell(&mut self, row: usize, tag: u8, bytes: &[u8]) {
        self.sums[row] = self.sums[row].wrapping_add(XxHash3_128::oneshot_with_seed(self.seed(tag), bytes));
    }
}

/// The elements of a list column, or one member of a struct column, end to end: each a tag, a length and its bytes, or the NULL tag alone.
#[derive(Default)]
struct Elements {
    bytes: Vec<u8>,
    starts: Vec<usize>,
}

impl Elements {
    const NULL: u8 = 255;

    fn of(cells: &Cells, count: usize) -> Self {
        let mut all = Self::default();
        encode(cells, &mut all);
        all.advance_to(count);
        all
    }

    fn get(&self, elements: std::ops::Range<usize>) -> &[u8] {
        let start = |element| self.starts.get(element).copied().unwrap_or(self.bytes.len());
        &self.bytes[start(elements.start)..start(elements.end)]
    }

    /// Fills in the NULLs before `element`, and marks where it starts.
    fn advance_to(&mut self, element: usize) {
        while self.starts.len() < element {
            self.starts.push(self.bytes.len());
            self.bytes.push(Self::NULL);
        }
        if self.starts.len() == element {
            self.starts.push(self.bytes.len());
        }
    }
}

impl Sink for Elements {
    fn cell(&mut self, element: usize, tag: u8, bytes: &[u8]) {
        self.advance_to(element);
        self.bytes.push(tag);
        self.bytes.extend((bytes.len() as u32).to_le_bytes().iter().chain(bytes));
    }
}

/// The one encoding that feeds every hash. Equal numbers encode alike whatever their type's width.
fn encode(cells: &Cells, sink: &mut impl Sink) {
    macro_rules! each {
        ($values:expr, |$row:ident, $value:pat_param| $body:expr) => {
            for ($row, $value) in $values.enumerate() {
                if cells.nulls.is_none_or(|nulls| nulls.is_valid($row)) {
                    $body
                }
            }
        };
    }
    let tag = match cells.logical {
        LogicalType::Date => Tag::Date as u8,
        LogicalType::Time => Tag::Time as u8,
        LogicalType::Timestamp => Tag::Timestamp as u8,
        LogicalType::TimestampTz => Tag::TimestampTz as u8,
        _ => 0,
    };
    let float = |value: f64| if value.is_nan() { f64::NAN } else { value }.to_le_bytes();
    match (&cells.storage, &cells.logical) {
        (Storage::I64(values), &LogicalType::Decimal { precision, scale }) => {
            let nan = dice_core::special::decimal_nan(precision) as i64;
            each!(values.iter(), |row, &value| match value == nan {
                true => sink.cell(row, Tag::NotANumber as u8, &[]),
                false => small_decimal(sink, row, value, scale),
            });
        }
        (Storage::I128(values), &LogicalType::Decimal { precision, scale }) => {
            let nan = dice_core::special::decimal_nan(precision);
            each!(values.iter(), |row, &value| match value == nan {
                true => sink.cell(row, Tag::NotANumber as u8, &[]),
                false => large_decimal(sink, row, value, scale),
            });
        }
        (Storage::I128(_), _) => unreachable!("only decimals take 128 bits"),
        (Storage::Bool(values), _) => each!(values.iter(), |row, v| sink.cell(row, Tag::Bool as u8, &[v.into()])),
        (Storage::I16(values), _) => each!(values.iter(), |row, &v| sink.cell(row, tag, &i64::from(v).to_le_bytes())),
        (Storage::I32(values), _) => each!(values.iter(), |row, &v| sink.cell(row, tag, &i64::from(v).to_le_bytes())),
        (Storage::I64(values), _) => each!(values.iter(), |row, v| sink.cell(row, tag, &v.to_le_bytes())),
        (Storage::F32(values), _) => each!(values.iter(), |row, &v| sink.cell(row, Tag::Float as u8, &float(v.into()))),
        (Storage::F64(values), _) => each!(values.iter(), |row, &v| sink.cell(row, Tag::Float as u8, &float(v))),
        (Storage::Text(values), _) => {
            each!(spans(values.value_offsets()), |row, at| text(sink, row, values.value_data(), at));
        }
        (Storage::Bytes(values), _) => {
            each!(spans(values.value_offsets()), |row, at| sink.cell(row, Tag::Bytes as u8, &values.value_data()[at]));
        }
        (Storage::Uuid(values), _) => {
            each!(values.iter(), |row, value| sink.cell(row, Tag::Uuid as u8, value.unwrap_or_default()));
        }
        (Storage::List { offsets, elements }, _) => {
            let all = Elements::of(elements, offsets[offsets.len() - 1] as usize);
            each!(spans(offsets), |row, at| sink.cell(row, Tag::List as u8, all.get(at)));
        }
        (Storage::Struct { rows, members }, _) => {
            let members: Vec<_> = members.iter().map(|(_, member)| Elements::of(member, *rows)).collect();
            let mut bytes = Vec::new();
            each!(0..*rows, |row, _| {
                bytes.clear();
                members.iter().for_each(|member| bytes.extend_from_slice(member.get(row..row + 1)));
                sink.cell(row, Tag::Struct as u8, &bytes);
            });
        }
    }
}

/// A short text has its length in its tag, and is padded to a fixed width.
#[inline(always)]
fn text(sink: &mut impl Sink, row: usize, data: &[u8], at: std::ops::Range<usize>) {
    match padded(data, at.clone()) {
        Some(short) => sink.cell(row, Tag::ShortText as u8 + at.len() as u8, &short),
        None => sink.cell(row, Tag::Text as u8, &data[at]),
    }
}

#[inline(always)]
fn small_decimal(sink: &mut impl Sink, row: usize, mut mantissa: i64, mut scale: u8) {
    while scale > 0 && mantissa % 10 == 0 {
        (mantissa, scale) = (mantissa / 10, scale - 1);
    }
    sink.cell(row, scale, &mantissa.to_le_bytes());
}

fn large_decimal(sink: &mut impl Sink, row: usize, mut mantissa: i128, mut scale: u8) {
    loop {
        match i64::try_from(mantissa) {
            Ok(small) => return small_decimal(sink, row, small, scale),
            Err(_) if scale > 0 && mantissa % 10 == 0 => (mantissa, scale) = (mantissa / 10, scale - 1),
            Err(_) => return sink.cell(row, scale, &mantissa.to_le_bytes()),
        }
    }
}
