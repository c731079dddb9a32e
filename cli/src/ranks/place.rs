//! What a launcher tells a process of its place in a job.

use std::net::ToSocketAddrs;

use crate::failure::{Failure, Result};

/// The variables that a launcher sets.
struct Launcher {
    /// The rank, the number of ranks, and the rank on its machine.
    place: [&'static str; 3],
    /// The number of ranks on this machine. Slurm's is a plain number if there is one machine.
    neighbours: &'static str,
    /// Those that all ranks of a job have in common, and no other job.
    job: &'static [&'static str],
}

/// A launcher may run inside another, and the inner ones come first: `torchrun`, Open MPI, MPICH and `srun`.
const LAUNCHERS: [Launcher; 4] = [
    Launcher {
        place: ["RANK", "WORLD_SIZE", "LOCAL_RANK"],
        neighbours: "LOCAL_WORLD_SIZE",
        job: &["TORCHELASTIC_RUN_ID"],
    },
    Launcher {
        place: ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"],
        neighbours: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job: &["PMIX_NAMESPACE"],
    },
    Launcher { place: ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"], neighbours: "MPI_LOCALNRANKS", job: &[] },
    // A batch script has `SLURM_PROCID` and `SLURM_NTASKS` too, and is no rank.
    Launcher {
        place: ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"],
        neighbours: "SLURM_STEP_TASKS_PER_NODE",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];
/// Set in the shell of `srun --pty`, which has the variables of a rank and is none.
const INTERACTIVE_SLURM: &str = "SLURM_PTY_PORT";
/// Those that give a job without `MASTER_PORT` its port. The first set that a job has any of counts: within Slurm, Open
/// MPI starts a step for the other machines, so the ranks on its own have no such number.
const JOB_NAMES: [&[&str]; 2] = [&["PMIX_NAMESPACE"], &["SLURM_JOB_ID", "SLURM_STEP_ID"]];

#[derive(Debug, PartialEq)]
pub struct Place {
    pub rank: usize,
    pub count: usize,
    pub local_rank: usize,
    /// `None` if the launcher does not tell.
    pub on_one_machine: Option<bool>,
    /// What the launcher calls the job.
    pub job: String,
    /// Rank 0's `host:port`, if it is known.
    pub address: Option<String>,
}

impl Place {
    /// `None` for a process that is alone.
    pub fn find(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let number = |name: &str| {
            let parse = |text: String| text.trim().parse::<u16>().map(usize::from).map_err(|_| text);
            let bad = |text| Failure::input(format!("the variable {name} must be a number below 65536, not `{text}`"));
            variable(name).map(parse).transpose().map_err(bad)
        };
        let is_set =
            |name: &str| variable(name).is_some() && !(name == "SLURM_PROCID" && variable(INTERACTIVE_SLURM).is_some());
        let is_used = |launcher: &Launcher| launcher.place.into_iter().all(is_set);
        let Some(Launcher { place: names, neighbours, job }) = LAUNCHERS.into_iter().find(is_used) else {
            return match number("WORLD_SIZE")?.zip(variable("RANK")) {
                Some((2.., _)) => Err(Failure::input("RANK and WORLD_SIZE are set, and LOCAL_RANK is not; set it too")),
                _ => Ok(None),
            };
        };
        let [rank, count, local_rank] = names.map(|name| number(name).map(Option::unwrap_or_default));
        let (rank, count, local_rank) = (rank?, count?, local_rank?);
        if rank >= count {
            return Err(Failure::input(format!("{} is {rank}, and must be below {}, {count}", names[0], names[1])));
        }
        let on_one_machine = variable(neighbours).map(|neighbours| neighbours == count.to_string());
        let job = job.iter().filter_map(|name| variable(name)).collect::<Vec<_>>().join(".");
        let jobs = JOB_NAMES.map(|names| names.iter().filter_map(|name| variable(name)).collect::<String>());
        let name = jobs.into_iter().find(|job| !job.is_empty()).unwrap_or_default().into_bytes().into_iter();
        let port = match number("MASTER_PORT")? {
            // torchrun listens there itself.
            Some(port) => port + usize::from(variable("TORCHELASTIC_RUN_ID").is_some()),
            None => 20_000 + name.fold(9500, |hash, byte| (31 * hash + usize::from(byte)) % 10_000),
        };
        let host = if on_one_machine == Some(true) { Some("127.0.0.1".into()) } else { variable("MASTER_ADDR") };
        let address =
            host.map(|host| if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") });
        Ok((count > 1).then_some(Self { rank, count, local_rank, on_one_machine, job, address }))
    }

    /// Refuses an address at which ranks on other machines could not reach rank 0.
    pub fn check_address(&self) -> Result<()> {
        let Some(address) = &self.address else {
            return Err(Failure::input("the ranks are on several machines; set MASTER_ADDR to the name of rank 0's"));
        };
        // Debian gives a machine's own name such an address.
        let is_loopback = || address.to_socket_addrs().is_ok_and(|mut all| all.all(|own| own.ip().is_loopback()));
        if self.rank == 0 && self.on_one_machine == Some(false) && is_loopback() {
            return Err(Failure::input(format!(
                "{address} is a loopback address on rank 0's machine, which the other machines cannot reach; set \
                 MASTER_ADDR to its IP address in their network"
            )));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(variables: &str) -> Result<Option<Place>> {
        Place::find(|name| {
            variables.split(' ').find_map(|pair| pair.strip_prefix(&format!("{name}="))).map(String::from)
        })
    }

    #[test]
    fn rank_0_of_several_machines_refuses_a_loopback_address() {
        let check = |more: &str| {
            let place = find(&format!("RANK=0 WORLD_SIZE=4 LOCAL_RANK=0 MASTER_ADDR=127.0.1.1 {more}"));
            place.and_then(|place| place.unwrap().check_address()).map_err(|failure| failure.message)
        };
        assert!(check("LOCAL_WORLD_SIZE=2").unwrap_err().contains("set MASTER_ADDR to its IP address"));
        assert_eq!([check("LOCAL_WORLD_SIZE=4"), check("")], [Ok(()), Ok(())]);
    }

    fn place(variables: &str) -> std::result::Result<String, String> {
        let text = |Place { rank, count, local_rank, address, .. }| {
            format!("{rank}/{count} {local_rank} {}", address.unwrap_or_default())
        };
        find(variables).map(|place| place.map(text).unwrap_or_default()).map_err(|failure| failure.message)
    }

    #[test]
    fn each_launcher_is_understood_and_one_machine_stays_on_loopback() {
        let srun =
            "SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=16 SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=8(x2) MASTER_ADDR=n1";
        let torchrun = "RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_PORT=400 TORCHELASTIC_RUN_ID=a";
        for (variables, expected) in [
            (format!("{srun} PMI_RANK=9 PMI_SIZE=16"), "9/16 1 n1:29500"),
            (format!("{srun} {torchrun}"), "1/2 1 127.0.0.1:401"),
            ("PMI_RANK=2 PMI_SIZE=3 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1".into(), "2/3 0 "),
            ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0".into(), ""),
            (format!("{srun} SLURM_PTY_PORT=4000"), ""),
            (format!("{srun} SLURM_PTY_PORT=4000 {torchrun}"), "1/2 1 127.0.0.1:401"),
            ("RANK=0 WORLD_SIZE=1 LOCAL_RANK=0".into(), ""),
        ] {
            assert_eq!(place(&variables).unwrap(), expected, "{variables}");
        }
        let mpirun = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=0 MASTER_ADDR=n1";
        let [here, there, other] = ["PMIX_NAMESPACE=1", "PMIX_NAMESPACE=1 SLURM_STEP_ID=0", "PMIX_NAMESPACE=2"]
            .map(|job| place(&format!("{mpirun} SLURM_JOB_ID=7 {job}")).unwrap());
        assert!(here == there && here != other, "{here}, {there}, {other}");
        for (variables, words) in [
            ("RANK=2 WORLD_SIZE=2 LOCAL_RANK=0", "below WORLD_SIZE"),
            ("RANK=x WORLD_SIZE=2 LOCAL_RANK=0", "not `x`"),
            ("RANK=1 WORLD_SIZE=2", "LOCAL_RANK is not"),
        ] {
            assert!(place(variables).unwrap_err().contains(words), "{variables}");
        }
    }
}
