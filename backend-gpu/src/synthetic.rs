//! Made-up inputs to time an op on, since autotuning comes before there are real ones.

use fp8_core::DType;
use fp8_core::abi::{Attention, AttentionBackward, Buffer, Cast, GROUP_ALIGNMENT, Op, View};
use fp8_sdk::{Backend, Error, Result};

use crate::Grouping;
use crate::scratch::Scratch;

/// A GEMM or attention on memory of its own.
pub(crate) fn synthetic<B: Backend>(scratch: &mut Scratch<B>, op: &Op<View>) -> Result<Op<View>> {
    op.try_map(|name, _, view| {
        let mut view = view.signature();
        if view.dtype != DType::I32 {
            return with_values(scratch, view);
        }
        let table = indices(op, name, &view).ok_or_else(|| Error::failed(format!("autotuning has no `{name}`")))?;
        let mut bytes = vec![0; view.offset as usize];
        bytes.extend(table.into_iter().flat_map(|index| (index as i32).to_le_bytes()));
        view.buffer = scratch.allocate(view.offset + view.span(), &bytes)?;
        Ok(view)
    })
}

/// A valid and typical table for the op's field of that `name`.
fn indices(op: &Op<View>, name: &str, table: &View) -> Option<Vec<u64>> {
    match (op, name) {
        (Op::Gemm(gemm), "groups") => {
            let axis = usize::from(Grouping::of(gemm) == Grouping::K);
            Some(even_groups(table.shape[0], gemm.a.shape[axis]))
        }
        (Op::Attention(Attention { q, .. }) | Op::AttentionBackward(AttentionBackward { q, .. }), "documents") => {
            Some(even_documents(table.shape[0] - 1, q.shape[0], q.shape[1]))
        }
        // The queries are those of the last keys.
        (Op::Attention(Attention { q, k, .. }), "positions") => {
            let (queries, keys) = (q.shape[1], k.shape[1]);
            Some((0..table.elements()).map(|index| (keys + index % queries).saturating_sub(queries)).collect())
        }
        _ => None,
    }
}

/// The start and length of each of `count` equal groups. `rows` is a capacity, which allows for the most padding, so
/// the groups leave that much. Those that find no room are empty.
fn even_groups(count: u64, rows: u64) -> Vec<u64> {
    let length = (rows / count).saturating_sub(GROUP_ALIGNMENT - 1).max(GROUP_ALIGNMENT / 2);
    let starts = (0..count).map(|group| (group * length.next_multiple_of(GROUP_ALIGNMENT)).min(rows));
    starts.flat_map(|start| [start, length.min(rows - start)]).collect()
}

/// The starts of `count` documents, and their end. Each sequence has as many of equal length, and the rest are empty.
fn even_documents(count: u64, batch: u64, tokens: u64) -> Vec<u64> {
    let per_sequence = (count / batch).max(1);
    (0..=count).map(|document| (document * tokens / per_sequence).min(batch * tokens)).collect()
}

/// With scales of one. The values are scrambled, as speed depends on them.
fn with_values<B: Backend>(scratch: &mut Scratch<B>, mut view: View) -> Result<View> {
    // Without its second bit from the top, a byte is part of a number below 2 in every type.
    let scrambled = |index: u64| (index.wrapping_mul(index).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as u8 & 0xBF;
    let without_nan: Vec<u8> = (0..8 * 8191 * 4).map(scrambled).map(|byte| byte + u8::from(byte == 0x80)).collect();
    view.buffer = repeated(scratch, &without_nan, view.offset + view.span())?;
    if view.dtype.is_fp8() {
        let one = if view.scales.dtype() == DType::F32 { 1f32.to_le_bytes() } else { [127; 4] };
        view.scales.buffer = repeated(scratch, &one.repeat(8), view.scale_span())?;
    }
    Ok(view)
}

/// At least `bytes` of this pattern of 32-bit words.
fn repeated<B: Backend>(scratch: &mut Scratch<B>, pattern: &[u8], bytes: u64) -> Result<Buffer> {
    let length = pattern.len() as u64;
    let shape = [bytes.div_ceil(length), length / 4];
    let mut from = View::packed(scratch.allocate(length, pattern)?, 0, DType::I32, &shape);
    from.strides[0] = 0;
    let to = View::packed(scratch.allocate(shape[0] * length, &[])?, 0, DType::I32, &shape);
    let copy = Cast::new(from, to).into();
    // SAFETY: both views lie in the buffers above.
    unsafe { scratch.run(&scratch.device.prepare(&copy)?, &copy) }.map(|()| to.buffer)
}

#[cfg(test)]
mod tests {
    use fp8_backend_cpu::Cpu;
    use fp8_core::abi::{Gemm, group_capacity};

    use super::*;

    #[test]
    fn groups_share_evenly_the_assignments_that_their_rows_are_made_for() {
        assert_eq!(even_groups(2, group_capacity(2 * 257, 2)), [0, 257, 384, 257]);
        assert_eq!(even_groups(4, 256), [0, 64, 128, 64, 256, 0, 256, 0]);
        for (assignments, experts) in [(6 * 4096, 64), (8 * 4096, 256), (1000, 7), (48, 256)] {
            let rows = group_capacity(assignments, experts);
            let mut end = 0;
            for &[start, length] in even_groups(experts, rows).as_chunks().0 {
                assert_eq!(start, end);
                end += length.next_multiple_of(GROUP_ALIGNMENT);
            }
            assert!((rows / 2..=rows).contains(&end), "{end} of {rows} rows");
        }
    }

    #[test]
    fn each_sequence_starts_a_document() {
        assert_eq!(even_documents(7, 2, 100), [0, 33, 66, 100, 133, 166, 200, 200]);
    }

    #[test]
    fn every_index_input_gets_its_table_at_its_offset() {
        let cpu = <Cpu>::open(0, &Default::default()).unwrap();
        let floats = |shape: &[u64]| View::packed(Buffer(0), 0, DType::F32, shape);
        let table = |shape: &[u64]| Some(View::packed(Buffer(0), 8, DType::I32, shape));
        let (tall, wide, stack) = (floats(&[512, 8]), floats(&[8, 512]), floats(&[2, 8, 8]));
        let (queries, keys) = (floats(&[2, 2, 1, 8]), floats(&[2, 6, 1, 8]));
        let attention = |q: View| Attention::new(q, keys, keys, q, floats(&[2, 1, q.shape[1]]));
        let cases: [(Op<View>, &[i32]); 4] = [
            (Gemm::new(tall, stack, tall).groups(table(&[2, 2])).into(), &[0, 129, 256, 129]),
            (Gemm::new(wide, wide, stack).groups(table(&[2, 2])).into(), &[0, 129, 256, 129]),
            (attention(keys).documents(table(&[5])).into(), &[0, 3, 6, 9, 12]),
            (attention(queries).positions(table(&[2, 2])).into(), &[4, 5, 4, 5]),
        ];
        for (op, expected) in cases {
            let (mut scratch, mut bytes) = (Scratch::new(&cpu).unwrap(), vec![0; 4 * expected.len()]);
            synthetic(&mut scratch, &op).unwrap().map(|_, _, view| {
                if view.dtype == DType::I32 {
                    // SAFETY: the view has that many bytes.
                    unsafe { cpu.download(scratch.stream, view.buffer, view.offset, &mut bytes) }.unwrap();
                }
            });
            let found: Vec<_> = bytes.as_chunks().0.iter().map(|&word| i32::from_le_bytes(word)).collect();
            assert_eq!(found, expected);
        }
    }
}
