//! Hands the id of a new communicator from rank 0 to the others, which is all that NCCL leaves to its user.

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::Duration;

const GREETING: u32 = u32::from_le_bytes(*b"fp8r");
const RETRY: Duration = Duration::from_millis(50);
/// For a caller that says nothing, as a scan of ports does.
const PATIENCE: Duration = Duration::from_secs(5);

/// Fills the `id` of every other rank with that of rank 0, which listens at `address` until all have called.
pub(crate) fn share(id: &mut [u8], rank: u32, ranks: u32, address: &str) -> io::Result<()> {
    let place = address.to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::NotFound)?;
    if rank > 0 {
        return fetch(id, [GREETING, ranks, rank], place);
    }
    // A machine's own name may resolve to loopback there, so only a literal address narrows the listener.
    let anywhere = if place.is_ipv6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    let listener = TcpListener::bind(address.parse().unwrap_or(SocketAddr::new(anywhere, place.port())))?;
    let mut waiting: HashSet<_> = (1..ranks).collect();
    while !waiting.is_empty() {
        let (mut caller, mut words) = (listener.accept()?.0, [[0; 4]; 3]);
        caller.set_read_timeout(Some(PATIENCE))?;
        if caller.read_exact(words.as_flattened_mut()).is_ok()
            && let [GREETING, count, rank] = words.map(u32::from_le_bytes)
            && count == ranks
            && waiting.remove(&rank)
        {
            caller.write_all(id)?;
        }
    }
    Ok(())
}

fn fetch(id: &mut [u8], words: [u32; 3], place: SocketAddr) -> io::Result<()> {
    let mut first = loop {
        match TcpStream::connect(place) {
            // While nobody listens, the system may give a caller the very port that it calls.
            Ok(stream) if stream.local_addr()? == place => {}
            Err(cause) if cause.kind() == io::ErrorKind::ConnectionRefused => thread::sleep(RETRY),
            result => break result?,
        }
    };
    first.write_all(words.map(u32::to_le_bytes).as_flattened())?;
    first.read_exact(id).map_err(|_| io::Error::other("what listens there is not rank 0 of this job"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rank_gets_the_id_whoever_comes_first_and_another_jobs_rank_does_not() {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let run = |rank, ranks| {
            let mut id = [if rank == 0 { 7 } else { 0 }; 128];
            share(&mut id, rank, ranks, &address).map(|()| id)
        };
        thread::scope(|scope| {
            let early = [scope.spawn(|| run(2, 3)), scope.spawn(|| run(0, 3))];
            assert!(run(1, 2).unwrap_err().to_string().contains("not rank 0 of this job"));
            assert_eq!(run(1, 3).unwrap(), [7; 128]);
            early.into_iter().for_each(|rank| assert_eq!(rank.join().unwrap().unwrap(), [7; 128]));
        });
    }
}
