//! A dictionary for columns of a few short codes. Given one, Parquet's writer hashes and compares each
//! code once, and not once a row.

use std::sync::Arc;

use arrow_array::{Array, ArrayRef, DictionaryArray, StringArray, UInt8Array};
use dice_core::short_text::{SHORT_BYTES, padded, spans};

const MAX_CODES: usize = 250;
const SLOTS: usize = 1 << 12;
const EMPTY: u8 = u8::MAX;

pub struct Codes {
    /// An open-addressed table of positions in `codes`, so sparse that a second probe is rare.
    slots: Box<[u8; SLOTS]>,
    codes: Vec<([u8; SHORT_BYTES], usize)>,
    values: ArrayRef,
}

impl Codes {
    pub fn new() -> Self {
        Self { slots: Box::new([EMPTY; SLOTS]), codes: Vec::new(), values: Arc::new(StringArray::new_null(0)) }
    }

    /// `None` once the column turns out to have long values, or too many.
    pub fn encode(&mut self, texts: &StringArray) -> Option<ArrayRef> {
        let mut keys = vec![0; texts.len()];
        for (key, at) in keys.iter_mut().zip(spans(texts.value_offsets())) {
            *key = self.position((padded(texts.value_data(), at.clone())?, at.len()))?;
        }
        if self.values.len() < self.codes.len() {
            let texts = self.codes.iter().map(|(bytes, length)| str::from_utf8(&bytes[..*length]).ok());
            self.values = Arc::new(texts.collect::<StringArray>());
        }
        let keys = UInt8Array::new(keys.into(), texts.nulls().cloned());
        Some(Arc::new(DictionaryArray::try_new(keys, self.values.clone()).ok()?))
    }

    #[inline(always)]
    fn position(&mut self, code: ([u8; SHORT_BYTES], usize)) -> Option<u8> {
        let words = code.0.as_chunks::<8>().0.iter().map(|word| u64::from_le_bytes(*word));
        let folded = words.fold(0_u64, |folded, word| folded.rotate_left(19) ^ word);
        let mut slot = (folded.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOTS.ilog2())) as usize;
        loop {
            match self.codes.get(usize::from(self.slots[slot])) {
                Some(known) if *known == code => return Some(self.slots[slot]),
                Some(_) => slot = (slot + 1) % SLOTS,
                None if self.codes.len() == MAX_CODES => return None,
                None => {
                    self.slots[slot] = self.codes.len() as u8;
                    self.codes.push(code);
                }
            }
        }
    }
}
