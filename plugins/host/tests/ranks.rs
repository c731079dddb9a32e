//! What is checked before a collective reaches its engine.

use fp8_backend_cpu as _;
use fp8_core::DType;
use fp8_core::abi::{Piece, Reduction};
use fp8_host::{Backend, Call, ErrorKind, Ranks};

#[test]
fn a_collective_stays_inside_its_tensors() {
    let device = Backend::named("cpu").unwrap().open(0, &Default::default()).unwrap();
    let stream = device.stream().dry_run().with_ranks(&Ranks::imaginary(1, 3));
    let (ranks, vector) = (stream.ranks(), |length| stream.device().tensor(DType::F32, &[length]).unwrap());
    let (share, whole) = (vector(2), vector(6));
    ranks.all_gather(Some(&share), &whole, &[4, 2, 0]).unwrap().wait().unwrap();
    assert!(matches!(stream.device().take_calls()[..], [Call::Collective(sent), Call::Follow] if sent.bytes == 16));

    for counts in [&[4, 2][..], &[3, 3, 0], &[4, 2, 1], &[u64::MAX, 2, 5]] {
        assert!(ranks.all_gather(Some(&share), &whole, counts).is_err(), "{counts:?}");
    }
    assert!(ranks.reduce_scatter(&whole, None, &[4, 2, 0]).is_err());
    assert!(ranks.reduce_scatter(&whole, Some(&whole.slice(0, 4..6).unwrap()), &[4, 2, 0]).is_err());
    assert!(ranks.all_reduce(&whole.reshape(&[2, 3]).unwrap().slice(1, 0..2).unwrap(), Reduction::SUM).is_err());
    let receive = |rank, start, length| ranks.all_to_all(&share, &[], &whole, &[Piece { rank, start, length }]).is_ok();
    assert!(
        receive(2, 5, 1) && !receive(3, 5, 1) && !receive(2, 5, 2) && !receive(2, u64::MAX, 2) && !receive(2, 0, 0)
    );
}

#[test]
fn only_a_backend_with_collectives_joins_and_imaginary_ranks_compute_nothing() {
    let device = Backend::named("cpu").unwrap().open(0, &Default::default()).unwrap();
    assert_eq!(Ranks::join(&device, 0, 2, "").unwrap_err().kind(), ErrorKind::Unsupported);
    let values = device.tensor(DType::F32, &[1]).unwrap();
    assert!(Ranks::imaginary(0, 2).all_reduce(&values, Reduction::SUM).is_err());
}
