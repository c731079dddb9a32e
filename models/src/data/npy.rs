//! NumPy's `.npy` format, for vectors of integers.

use crate::error::{Result, refuse};

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";

/// The elements of a one-dimensional array of any integer type and byte order.
pub(super) fn integers(file: &[u8]) -> Result<impl Iterator<Item = i128>> {
    let Some((header, data)) = split(file) else {
        refuse!("is not a whole .npy file; write it with numpy.save");
    };
    let kind = field(header, "descr", ['\'', '\'']).unwrap_or_default();
    let &[order @ (b'<' | b'>' | b'|'), sign @ (b'i' | b'u'), width @ (b'1' | b'2' | b'4' | b'8')] = kind.as_bytes()
    else {
        refuse!("holds values of type {kind:?}, and token ids are integers; save it with an integer dtype");
    };
    let width = usize::from(width - b'0');
    let shape = field(header, "shape", ['(', ')']).unwrap_or_default();
    let Ok(length) = shape.trim().trim_end_matches(',').parse::<usize>() else {
        refuse!("has the shape ({shape}), and token ids have one dimension; save array.reshape(-1)");
    };
    if length.checked_mul(width) != Some(data.len()) {
        refuse!("should hold {length} values, but has {} bytes of them; write or copy it again", data.len());
    }
    Ok(data.chunks_exact(width).map(move |bytes| {
        let push = |value: i128, &byte: &u8| value << 8 | i128::from(byte);
        let value = if order == b'>' { bytes.iter().fold(0, push) } else { bytes.iter().rfold(0, push) };
        let unused = 128 - 8 * width;
        if sign == b'i' { value << unused >> unused } else { value }
    }))
}

/// The header, which is a Python dictionary, and the data.
fn split(file: &[u8]) -> Option<(&str, &[u8])> {
    let (length, rest) = match *file.strip_prefix(MAGIC)? {
        [1, _, a, b, ref rest @ ..] => (u32::from_le_bytes([a, b, 0, 0]), rest),
        [2 | 3, _, a, b, c, d, ref rest @ ..] => (u32::from_le_bytes([a, b, c, d]), rest),
        _ => return None,
    };
    let (header, data) = rest.split_at_checked(length as usize)?;
    Some((str::from_utf8(header).ok()?, data))
}

/// The value of `key`, without the delimiters around it.
fn field<'a>(header: &'a str, key: &str, [open, close]: [char; 2]) -> Option<&'a str> {
    let value = header.split_once(&format!("'{key}':"))?.1.trim_start().strip_prefix(open)?;
    Some(value.split_once(close)?.0)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn file(kind: &str, shape: &str, data: &[u8]) -> Vec<u8> {
        let header = format!("{{'descr': '{kind}', 'fortran_order': False, 'shape': {shape}, }}  \n");
        [MAGIC, &[1, 0], &(header.len() as u16).to_le_bytes(), header.as_bytes(), data].concat()
    }

    fn read(file: &[u8]) -> Result<Vec<i128>> {
        integers(file).map(Iterator::collect)
    }

    #[test]
    fn every_width_sign_and_order_is_read() {
        assert_eq!(read(&file("|u1", "(2,)", &[255, 1])).unwrap(), [255, 1]);
        assert_eq!(read(&file("<u2", "(1,)", &[1, 255])).unwrap(), [0xFF01]);
        assert_eq!(read(&file(">i4", "(1,)", &258i32.to_be_bytes())).unwrap(), [258]);
        assert_eq!(read(&file("<i8", "(1,)", &(-100i64).to_le_bytes())).unwrap(), [-100]);
    }

    #[test]
    fn other_arrays_are_refused_with_the_reason() {
        for (file, words) in [
            (file("<f4", "(1,)", &[0; 4]), "<f4"),
            (file("<u2", "(1, 2)", &[0; 4]), "(1, 2)"),
            (file("<u2", "(3,)", &[0; 4]), "3 values"),
            (file("<u8", "(18446744073709551615,)", &[]), "0 bytes"),
        ] {
            assert!(read(&file).unwrap_err().to_string().contains(words));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn a_damaged_file_never_gives_more_values_than_it_has_bytes(at in 0..70usize, byte: u8, keep in 0..90usize) {
            let mut file = file("<u2", "(4,)", &[7; 8]);
            file[at] = byte;
            file.truncate(keep);
            prop_assert!(read(&file).map_or(true, |values| values.len() <= 8));
        }
    }
}
