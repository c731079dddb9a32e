//! Each collective through the host, on values whose results are known.

use std::panic;

use fp8_core::DType;
use fp8_core::abi::{Piece, Reduction};
use fp8_host::{Stream, Tensor};

use crate::backend::on_ranks;

fn vector(stream: &Stream, dtype: DType, values: &[f32]) -> Tensor {
    let tensor = stream.device().tensor(dtype, &[values.len()]).unwrap();
    stream.upload_f32(&tensor, values).unwrap();
    tensor
}

#[test]
fn uneven_and_empty_shares_are_scattered_and_gathered() {
    let counts = [3, 0, 1];
    for dtype in [DType::F32, DType::BF16] {
        let gathered = on_ranks(3, |stream| {
            let (ranks, rank) = (stream.ranks(), stream.ranks().rank());
            let whole = vector(stream, dtype, &[1.0, 2.0, 3.0, 4.0].map(|value| value * (rank + 1) as f32));
            let share = (counts[rank] > 0).then(|| vector(stream, dtype, &vec![0.0; counts[rank] as usize]));
            ranks.reduce_scatter(&whole, share.as_ref(), &counts).unwrap().wait().unwrap();
            ranks.all_gather(share.as_ref(), &whole, &counts).unwrap().wait().unwrap();
            stream.download_f32(&whole).unwrap()
        });
        assert_eq!(gathered, [[6.0, 12.0, 18.0, 24.0]; 3]);
    }
}

#[test]
fn the_pieces_of_an_all_to_all_pair_up_in_order() {
    let received = on_ranks(3, |stream| {
        let rank = stream.ranks().rank() as u64;
        let from = vector(stream, DType::F32, &[0.0, 1.0, 2.0, 3.0].map(|value| value + 10.0 * rank as f32));
        let to = vector(stream, DType::F32, &[0.0; 4]);
        let piece = |ahead, start, length| Piece { rank: (rank + ahead) % 3, start, length };
        let sends = [piece(1, 2, 2), piece(0, 1, 1), piece(1, 0, 1)];
        let receives = [piece(0, 0, 1), piece(2, 1, 2), piece(2, 3, 1)];
        stream.ranks().all_to_all(&from, &sends, &to, &receives).unwrap().wait().unwrap();
        stream.download_f32(&to).unwrap()
    });
    assert_eq!(received, [[1.0, 22.0, 23.0, 20.0], [11.0, 2.0, 3.0, 0.0], [21.0, 12.0, 13.0, 10.0]]);
}

#[test]
fn a_split_group_reduces_among_its_own_ranks() {
    let reduced = on_ranks(4, |stream| {
        let [neighbours, replicas] = stream.ranks().split(2).unwrap();
        let [mut sum, mut largest] = [[stream.ranks().rank() as i32]; 2];
        neighbours.reduce(&mut sum, Reduction::SUM).unwrap();
        replicas.reduce(&mut largest, Reduction::MAX).unwrap();
        (sum[0], largest[0])
    });
    assert_eq!(reduced, [(1, 2), (1, 3), (5, 2), (5, 3)]);
}

#[test]
fn ranks_that_make_different_calls_get_an_error() {
    let errors = on_ranks(2, |stream| {
        let how = if stream.ranks().is_first() { Reduction::SUM } else { Reduction::MAX };
        stream.ranks().reduce(&mut [1], how).unwrap_err().to_string()
    });
    assert!(errors.iter().all(|error| error.contains("sent 4 bytes for all_reduce")), "{errors:?}");
}

#[test]
fn a_rank_that_panics_fails_the_test_and_ends_the_others() {
    let job = || {
        on_ranks(3, |stream| {
            assert!(stream.ranks().rank() != 2, "the planted fault");
            let error = stream.ranks().any(false).unwrap_err().to_string();
            assert!(error.contains("rank 2 has left"), "{error}");
        })
    };
    assert_eq!(panic::catch_unwind(job).unwrap_err().downcast_ref(), Some(&"the planted fault"));
}
