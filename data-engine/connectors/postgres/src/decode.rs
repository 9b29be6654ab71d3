//! Binary COPY into Arrow. A message holds one whole row or more.

use dice_core::{BatchBuilder, ColumnBuilder, Error, RecordBatch, Result, Schema, Unfit, Values};

use crate::types::Wire;
use crate::{EPOCH_DAYS, EPOCH_MICROS, numeric};

/// The signature, then no flags and no extension.
pub const HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
pub const TRAILER: &[u8] = b"\xff\xff";

pub struct Decoder {
    builder: BatchBuilder,
    wires: Vec<Wire>,
    started: bool,
    ended: bool,
}

impl Decoder {
    pub fn new(schema: &Schema, wires: &[Wire]) -> Self {
        Self { builder: BatchBuilder::new(schema), wires: wires.to_vec(), started: false, ended: false }
    }

    /// Takes one message, and says whether a batch is ready.
    #[inline]
    pub fn push(&mut self, mut message: &[u8]) -> Result<bool> {
        if !self.started {
            message = message.strip_prefix(HEADER).ok_or_else(malformed)?;
            self.started = true;
        }
        let mut full = false;
        while let Some((count, rest)) = message.split_first_chunk::<2>() {
            if count == TRAILER {
                self.ended = true;
                return Ok(full);
            }
            let after = self.row(rest).filter(|_| usize::from(u16::from_be_bytes(*count)) == self.wires.len());
            message = after.ok_or_else(malformed)?;
            full |= self.builder.end_row(rest.len() - message.len());
        }
        if message.is_empty() { Ok(full) } else { Err(malformed()) }
    }

    /// Returns what follows the row.
    #[inline]
    fn row<'a>(&mut self, mut rest: &'a [u8]) -> Option<&'a [u8]> {
        let mut refused = Vec::new();
        for (i, (wire, column)) in self.wires.iter().zip(&mut self.builder.columns).enumerate() {
            match field(&mut rest)? {
                Some(bytes) => {
                    if let Err(unfit) = value(wire, column, bytes) {
                        refused.push((i, unfit));
                    }
                }
                None => column.push_null(),
            }
        }
        refused.into_iter().for_each(|(column, unfit)| self.builder.refuse(column, unfit));
        Some(rest)
    }

    pub fn batch(&mut self) -> Result<Option<RecordBatch>> {
        self.builder.finish()
    }

    /// The last rows. Only the trailer proves that they are the last.
    pub fn finish(&mut self) -> Result<Option<RecordBatch>> {
        if self.ended { self.batch() } else { Err(malformed()) }
    }
}

fn malformed() -> Error {
    Error::new(dice_core::ErrorKind::Transient, "the server's COPY data is malformed or cut short")
}

/// A length and as many bytes, or -1 for NULL.
#[inline(always)]
fn field<'a>(rest: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    let (length, after) = rest.split_first_chunk::<4>()?;
    let Ok(length) = usize::try_from(i32::from_be_bytes(*length)) else {
        *rest = after;
        return Some(None);
    };
    let (bytes, after) = after.split_at_checked(length)?;
    *rest = after;
    Some(Some(bytes))
}

#[cold]
fn unreadable() -> Unfit {
    Unfit::Value("the value".to_owned())
}

#[inline(always)]
fn value(wire: &Wire, column: &mut ColumnBuilder, bytes: &[u8]) -> Result<(), Unfit> {
    #[inline(always)]
    fn fixed<const N: usize>(bytes: &[u8]) -> Result<[u8; N], Unfit> {
        bytes.try_into().map_err(|_| unreadable())
    }
    match (wire, &mut column.values) {
        (Wire::Bool, Values::Bool(values)) => values.push(fixed::<1>(bytes)? != [0]),
        (Wire::Int16, Values::I16(values)) => values.push(i16::from_be_bytes(fixed(bytes)?)),
        (Wire::Int32, Values::I32(values)) => values.push(i32::from_be_bytes(fixed(bytes)?)),
        (Wire::Int64, Values::I64(values)) => values.push(i64::from_be_bytes(fixed(bytes)?)),
        (Wire::Float32, Values::F32(values)) => values.push(f32::from_be_bytes(fixed(bytes)?)),
        (Wire::Float64, Values::F64(values)) => values.push(f64::from_be_bytes(fixed(bytes)?)),
        (Wire::Page { shift }, Values::I64(values)) => {
            let [a, b, c, d, _, _] = fixed(bytes)?;
            values.push((u32::from_be_bytes([a, b, c, d]) >> shift).into());
        }
        (Wire::Uuid, Values::Uuid(values)) => values.push(fixed(bytes)?),
        (&Wire::Decimal { nan, scale }, Values::I64(values)) => {
            values.push(numeric::decode(bytes, scale, nan).ok_or_else(unreadable)? as i64);
        }
        (&Wire::Decimal { nan, scale }, Values::I128(values)) => {
            values.push(numeric::decode(bytes, scale, nan).ok_or_else(unreadable)?);
        }
        // The infinities are the extreme integers on both sides.
        (Wire::Date, Values::I32(values)) => values.push(match i32::from_be_bytes(fixed(bytes)?) {
            infinite @ (i32::MIN | i32::MAX) => infinite,
            days => days.wrapping_add(EPOCH_DAYS),
        }),
        (Wire::Timestamp, Values::I64(values)) => values.push(match i64::from_be_bytes(fixed(bytes)?) {
            infinite @ (i64::MIN | i64::MAX) => infinite,
            micros if micros < i64::MAX - EPOCH_MICROS => micros + EPOCH_MICROS,
            _ => return Err(Unfit::NeedsText),
        }),
        (Wire::Raw | Wire::Jsonb, Values::Bytes { offsets, data }) => {
            data.extend_from_slice(if matches!(wire, Wire::Raw) { bytes } else { bytes.get(1..).unwrap_or_default() });
            offsets.push(data.len() as i32);
        }
        (Wire::Array(wire), Values::List { offsets, elements }) => {
            array(wire, elements, bytes)?;
            offsets.push(elements.rows() as i32);
        }
        _ => column.push_text(str::from_utf8(bytes).map_err(|_| unreadable())?)?,
    }
    Ok(())
}

/// Any array column may hold several dimensions or start at another index than 1, and a list cannot.
#[inline(never)]
fn array(wire: &Wire, elements: &mut ColumnBuilder, bytes: &[u8]) -> Result<(), Unfit> {
    let integer = |at: usize| Some(i32::from_be_bytes(*bytes.get(4 * at..)?.first_chunk()?));
    let length = match (integer(0), integer(3), integer(4)) {
        (Some(0), ..) => return Ok(()),
        (Some(1), Some(length), Some(1)) => length,
        _ => return Err(Unfit::NeedsText),
    };
    let mut rest = &bytes[20..];
    for _ in 0..length {
        match field(&mut rest).ok_or_else(unreadable)? {
            Some(bytes) => value(wire, elements, bytes)?,
            None => elements.push_null(),
        }
    }
    Ok(())
}
