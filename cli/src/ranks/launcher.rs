//! `--gpus N`: starts the ranks of one machine as `torchrun` would, and ends them all if one fails.

use std::net::{Ipv4Addr, TcpListener};
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;
use std::{env, io, thread};

use crate::failure::{Failure, Result};
use crate::signals::{Signals, terminate};

const POLL: Duration = Duration::from_millis(20);
/// NCCL lets two ranks share a GPU only if it takes them for different machines.
const HOST_ID: &str = "NCCL_HOSTID";

/// Runs this very command as `count` ranks on so many `devices`, and gives their exit status.
pub fn launch(count: usize, devices: usize, signals: &mut Signals) -> Result<u8> {
    let host = env::var(HOST_ID).ok().filter(|_| count > devices);
    if count > devices && host.is_none() {
        return Err(Failure::input(format!("--gpus {count} is more than the {devices} here; see `fp8 devices`")));
    }
    let commands = || {
        let (program, port) = (env::current_exe()?, TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port());
        let secret = format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?);
        let command = |rank: usize| {
            let mut command = Command::new(&program);
            let place = [("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", count), ("LOCAL_WORLD_SIZE", count)];
            command.args(env::args_os().skip(1)).envs(place.map(|(name, number)| (name, number.to_string())));
            command
                .env("MASTER_PORT", port.to_string())
                .env("FP8_JOB_KEY", &secret)
                .envs(host.iter().map(|host| (HOST_ID, format!("{host}-{rank}"))));
            command
        };
        Ok((0..count).map(command).collect())
    };
    signals.catch()?;
    signals.defer();
    let ended = commands().and_then(|commands| supervise(commands, || signals.received()));
    match ended.map_err(|cause| Failure::run(format!("the ranks cannot be started: {cause}")))? {
        None => Ok(0),
        Some((_, status)) if let Some(code) = status.code() => Ok(code as u8),
        Some(_) if signals.received() => Err(Failure::stopped()),
        Some((rank, status)) => Err(Failure::run(format!("rank {rank} ended by {status}, and the others with it"))),
    }
}

/// Those that still run are killed when it is dropped.
struct Children(Vec<(usize, Child)>);

impl Drop for Children {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|(_, child)| _ = child.kill());
        self.0.iter_mut().for_each(|(_, child)| _ = child.wait());
    }
}

/// Runs the commands until all have succeeded, or else gives the first that has not. Passes on a request to stop.
fn supervise(commands: Vec<Command>, should_stop: impl Fn() -> bool) -> io::Result<Option<(usize, ExitStatus)>> {
    let (mut children, mut told) = (Children(Vec::new()), false);
    for (rank, mut command) in commands.into_iter().enumerate() {
        children.0.push((rank, command.spawn()?));
    }
    while !children.0.is_empty() {
        thread::sleep(POLL);
        if should_stop() && !std::mem::replace(&mut told, true) {
            children.0.iter_mut().for_each(|(_, child)| terminate(child));
        }
        for index in (0..children.0.len()).rev() {
            match children.0[index].1.try_wait()? {
                Some(status) if status.success() => drop(children.0.remove(index)),
                Some(status) => return Ok(Some((children.0[index].0, status))),
                None => {}
            }
        }
    }
    Ok(None)
}

#[cfg(all(test, unix))]
mod tests {
    use std::time::Instant;

    use super::*;

    const LONG: &str = "exec sleep 1000";

    fn outcome(scripts: [&str; 2], should_stop: bool) -> Option<(usize, Option<i32>)> {
        let mut commands = scripts.map(|_| Command::new("sh"));
        commands.iter_mut().zip(scripts).for_each(|(command, script)| _ = command.args(["-c", script]));
        supervise(commands.into(), || should_stop).unwrap().map(|(rank, status)| (rank, status.code()))
    }

    #[test]
    fn the_first_failure_or_a_request_to_stop_ends_every_rank() {
        let start = Instant::now();
        assert_eq!(outcome(["true", "sleep 0.1"], false), None);
        assert_eq!(outcome(["exit 2", LONG], false), Some((0, Some(2))));
        assert_eq!(outcome([LONG, "kill -9 $$"], false), Some((1, None)));
        // Either may be the first to end.
        assert!(matches!(outcome([LONG, LONG], true), Some((_, None))));
        assert!(start.elapsed().as_secs() < 1000, "a rank was left to end by itself");
    }
}
