/// The longest value that [`padded`] takes.
pub const SHORT_BYTES: usize = 32;

/// A short value followed by zeros, or `None` for a long one. Codes and names vary in length at random, so
/// code that branches on the length spends its time on mispredictions. This reads a fixed width and masks it.
#[inline(always)]
pub fn padded(data: &[u8], at: std::ops::Range<usize>) -> Option<[u8; SHORT_BYTES]> {
    const MASKS: [[u8; SHORT_BYTES]; 2] = [[0xff; SHORT_BYTES], [0; SHORT_BYTES]];
    let mask: &[u8; SHORT_BYTES] = MASKS.as_flattened()[SHORT_BYTES.checked_sub(at.len())?..].first_chunk()?;
    let mut bytes = [0; SHORT_BYTES];
    match data[at.start..].first_chunk::<SHORT_BYTES>() {
        Some(wide) => bytes = std::array::from_fn(|i| wide[i] & mask[i]),
        None => bytes[..at.len()].copy_from_slice(&data[at]),
    }
    Some(bytes)
}

/// Where each value lies in the data of a text, bytes or list array.
pub fn spans(offsets: &[i32]) -> impl Iterator<Item = std::ops::Range<usize>> {
    offsets.windows(2).map(|ends| ends[0] as usize..ends[1] as usize)
}
