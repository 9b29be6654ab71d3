//! The binary format of `numeric`: four 16-bit fields (the number of digits, the weight of the first, the
//! sign, the scale), then digits in base 10,000.

const NEGATIVE: u16 = 0x4000;
const NAN: u16 = 0xC000;
const POWERS: [u16; 5] = [1, 10, 100, 1000, 10_000];

/// The value times 10^`scale`, if that is whole and smaller than `nan`, which stands for NaN.
#[inline(always)]
pub fn decode(bytes: &[u8], scale: u8, nan: i128) -> Option<i128> {
    let (header, digits) = bytes.split_first_chunk::<8>()?;
    let (weight, sign) = (i16::from_be_bytes([header[2], header[3]]), u16::from_be_bytes([header[4], header[5]]));
    if sign & !NEGATIVE != 0 {
        return (sign == NAN).then_some(nan);
    }
    let digits = digits.as_chunks::<2>().0;
    // The power of ten by which the digits, read as one integer, must be multiplied.
    let exponent = 4 * (i32::from(weight) + 1 - digits.len() as i32) + i32::from(scale);
    let magnitude = if digits.len() <= 3 && (-3..=4).contains(&exponent) {
        let all = digits.iter().fold(0, |all, digit| all * 10_000 + u64::from(u16::from_be_bytes(*digit)));
        // Scaling up first leaves a division by a constant, which needs no divide instruction and no branch.
        const SCALED: [u64; 8] = [1, 10, 100, 1000, 10_000, 100_000, 1_000_000, 10_000_000];
        let thousandths = all.checked_mul(SCALED[(exponent + 3) as usize])?;
        (thousandths % 1000 == 0).then_some(i128::from(thousandths / 1000))?
    } else {
        decode_long(digits, exponent)?
    };
    (magnitude < nan).then_some(if sign == NEGATIVE { -magnitude } else { magnitude })
}

fn decode_long(digits: &[[u8; 2]], exponent: i32) -> Option<i128> {
    let Some((last, leading)) = digits.split_last() else { return Some(0) };
    let push = |all: i128, digit: &[u8; 2]| all.checked_mul(10_000)?.checked_add(u16::from_be_bytes(*digit).into());
    let leading = leading.iter().try_fold(0, push)?;
    if let Ok(exponent) = u32::try_from(exponent) {
        return push(leading, last)?.checked_mul(10_i128.checked_pow(exponent)?);
    }
    // The last digit is padded with zeros, which with 38 others would not fit.
    let (padding, last) = (*POWERS.get(-exponent as usize)?, u16::from_be_bytes(*last));
    let shifted = leading.checked_mul((10_000 / padding).into())?;
    shifted.checked_add((last / padding).into()).filter(|_| last % padding == 0)
}

/// Appends the value with its length. The server strips zero digits at either end.
#[inline(always)]
pub fn encode(out: &mut Vec<u8>, mantissa: i128, scale: u8) {
    let (mut digits, mut count) = ([0_u16; 11], 0);
    let (groups, partial) = (i16::from(scale.div_ceil(4)), usize::from(scale % 4));
    let mut rest = mantissa.unsigned_abs();
    if let Some(mut small) =
        u64::try_from(rest).ok().and_then(|rest| rest.checked_mul(POWERS[(4 - partial) % 4].into()))
    {
        while small > 0 {
            (digits[count], small, count) = ((small % 10_000) as u16, small / 10_000, count + 1);
        }
    } else {
        let mut width = if partial == 0 { 4 } else { partial };
        while rest > 0 {
            let base = u128::from(POWERS[width]);
            (digits[count], rest, count, width) = ((rest % base) as u16 * POWERS[4 - width], rest / base, count + 1, 4);
        }
    }
    let sign = if mantissa < 0 { NEGATIVE } else { 0 };
    header(out, count as u16, count as i16 - groups - 1, sign, scale);
    digits[..count].iter().rev().for_each(|digit| out.extend_from_slice(&digit.to_be_bytes()));
}

pub fn encode_nan(out: &mut Vec<u8>) {
    header(out, 0, 0, NAN, 0);
}

#[inline(always)]
fn header(out: &mut Vec<u8>, digits: u16, weight: i16, sign: u16, scale: u8) {
    let fields = [0, 8 + 2 * digits, digits, weight as u16, sign, scale.into()];
    out.extend_from_slice(fields.map(u16::to_be_bytes).as_flattened());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_decimal_survives_encoding_and_decoding() {
        let (mut random, nan) = (fastrand::Rng::with_seed(2), 10_i128.pow(38));
        for _ in 0..50_000 {
            let scale = random.u8(0..=38);
            let mantissa = random.i128(1 - nan..nan) / 10_i128.pow(random.u32(0..=38));
            let mut bytes = Vec::new();
            encode(&mut bytes, mantissa, scale);
            assert_eq!(u32::from_be_bytes(bytes[..4].try_into().unwrap()) as usize, bytes.len() - 4);
            assert_eq!(decode(&bytes[4..], scale, nan), Some(mantissa), "scale {scale}");
            if scale > 0 && mantissa % 10 != 0 {
                assert_eq!(decode(&bytes[4..], scale - 1, nan), None, "{mantissa} must not be rounded");
            }
        }
    }
}
