//! Hands the id of a new communicator from rank 0 to the others, which is all that NCCL leaves to its user.
//!
//! Whoever has the id can join the job, so each side proves that it has the [job's key](JobKey):
//!
//! 1. Rank 0 sends a challenge.
//! 2. The caller sends its rank, the number of ranks and a challenge of its own, and signs them with the first.
//! 3. Rank 0 sends the id, and signs it with the second.

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::{Duration, Instant};

use super::job_key::{JobKey, random_bytes};

const RETRY: Duration = Duration::from_millis(100);
/// For one attempt to connect, and for a caller that says nothing, as a scan of ports does.
const PATIENCE: Duration = Duration::from_secs(5);
/// After this long, a rank says why it still waits.
const QUIET: Duration = Duration::from_secs(30);

/// Fills the `id` of every other rank with that of rank 0, which listens at `address` alone until all have called.
pub(super) fn share(id: &mut [u8], rank: u32, ranks: u32, address: &str, key: &JobKey) -> io::Result<()> {
    // In Kubernetes, a pod's name resolves only some time after the pod has started.
    let resolve = || address.to_socket_addrs().map(Vec::from_iter);
    if rank == 0 {
        serve(&listen(retry(address, resolve)?)?, id, ranks, key)
    } else {
        fetch(retry(address, || connect(&resolve()?))?, id, [rank, ranks], key)
    }
}

/// Tries until it succeeds, unless the address is malformed. Whoever started the rank watches the time.
fn retry<T>(address: &str, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let mut start = Some(Instant::now());
    loop {
        match attempt() {
            Err(cause) if cause.kind() != io::ErrorKind::InvalidInput => {
                if start.take_if(|start| start.elapsed() >= QUIET).is_some() {
                    eprintln!("warning: still waiting for rank 0 at {address}: {cause}");
                }
                thread::sleep(RETRY);
            }
            outcome => return outcome,
        }
    }
}

/// Listens at one of the addresses of rank 0's name, and by preference not at a loopback one.
fn listen(mut addresses: Vec<SocketAddr>) -> io::Result<TcpListener> {
    if addresses.iter().any(|address| address.ip().is_unspecified()) {
        return Err(io::Error::other("that stands for every interface, and rank 0 listens on one"));
    }
    addresses.sort_by_key(|address| (address.ip().is_loopback(), address.is_ipv6()));
    TcpListener::bind(&addresses[..]).map_err(|cause| match cause.kind() {
        io::ErrorKind::AddrNotAvailable => io::Error::other("that is not an address of rank 0's machine"),
        _ => cause,
    })
}

fn connect(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    let mut failure = io::ErrorKind::NotFound.into();
    for address in addresses {
        match TcpStream::connect_timeout(address, PATIENCE) {
            // While nobody listens, the system may give a caller the very port that it calls.
            Ok(stream) if stream.local_addr()? == *address => {}
            Ok(stream) => return Ok(stream),
            Err(cause) => failure = cause,
        }
    }
    Err(failure)
}

fn serve(listener: &TcpListener, id: &[u8], ranks: u32, key: &JobKey) -> io::Result<()> {
    let mut waiting: HashSet<_> = (1..ranks).collect();
    while !waiting.is_empty() {
        let (mut caller, ours) = (listener.accept()?.0, random_bytes()?);
        let mut answer = || {
            let (mut place, mut theirs, mut signature) = ([[0; 4]; 2], [0; 32], [0; 32]);
            caller.set_read_timeout(Some(PATIENCE))?;
            caller.write_all(&ours)?;
            [place.as_flattened_mut(), &mut theirs, &mut signature]
                .into_iter()
                .try_for_each(|field| caller.read_exact(field))?;
            let [rank, count] = place.map(u32::from_le_bytes);
            let is_of_job =
                key.verifies(&[b"call", &ours, place.as_flattened(), &theirs], &signature) && count == ranks;
            if is_of_job && waiting.contains(&rank) {
                caller.write_all(&[id, &key.sign(&[b"answer", &theirs, id])].concat())?;
                waiting.remove(&rank);
            }
            io::Result::Ok(())
        };
        // A caller's failure is its own.
        let _ = answer();
    }
    Ok(())
}

fn fetch(mut first: TcpStream, id: &mut [u8], rank_and_ranks: [u32; 2], key: &JobKey) -> io::Result<()> {
    let (place, ours) = (rank_and_ranks.map(u32::to_le_bytes).concat(), random_bytes()?);
    let mut call = || {
        let (mut theirs, mut signature) = ([0; 32], [0; 32]);
        first.read_exact(&mut theirs)?;
        first.write_all(&[&place[..], &ours, &key.sign(&[b"call", &theirs, &place, &ours])].concat())?;
        first.read_exact(id)?;
        first.read_exact(&mut signature)?;
        io::Result::Ok(key.verifies(&[b"answer", &ours, id], &signature))
    };
    match call() {
        Ok(true) => Ok(()),
        _ => Err(io::Error::other(format!(
            "what listens there is not rank 0 of this job, or has another key ({})",
            JobKey::remedy()
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rank_gets_the_id_whoever_comes_first_and_nobody_else_does() {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let run = |rank, ranks, secret: &str, job: &str| {
            let mut id = [if rank == 0 { 7 } else { 0 }; 128];
            let outcome = share(&mut id, rank, ranks, &address, &JobKey::new(secret.as_bytes(), job.as_bytes()));
            (id, outcome.map_err(|error| error.to_string()))
        };
        thread::scope(|scope| {
            let early = [2, 0].map(|rank| scope.spawn(move || run(rank, 3, "ours", "1")));
            for (id, outcome) in [run(1, 2, "ours", "1"), run(1, 3, "theirs", "1"), run(1, 3, "ours", "2")] {
                assert!(id == [0; 128] && outcome.unwrap_err().contains("not rank 0 of this job"));
            }
            assert_eq!(run(1, 3, "ours", "1"), ([7; 128], Ok(())));
            early.into_iter().for_each(|rank| assert_eq!(rank.join().unwrap(), ([7; 128], Ok(()))));
        });
    }

    #[test]
    fn rank_0_listens_only_where_its_name_points() {
        let listener = listen("localhost:0".to_socket_addrs().unwrap().collect()).unwrap();
        assert!(listener.local_addr().unwrap().ip().is_loopback());
        assert!(listen(vec!["0.0.0.0:0".parse().unwrap()]).unwrap_err().to_string().contains("every interface"));
    }

    #[test]
    fn a_name_that_does_not_resolve_yet_is_waited_for_and_a_malformed_one_is_not() {
        let mut outcomes =
            [Err(io::Error::other("no such name")), Err(io::ErrorKind::TimedOut.into()), Ok(7)].into_iter();
        assert_eq!(retry("", || outcomes.next().unwrap()).unwrap(), 7);
        assert!(share(&mut [], 1, 2, "no port", &JobKey::new(b"", b"")).is_err());
    }
}
