//! The secret by which the ranks of a job know each other.

use std::io::{self, Write};
use std::path::Path;
use std::{env, fs};

use fp8_sdk::{Error, Result};
use hmac::{Hmac, Mac};
use sha2::Sha256;

/// The secret itself, for ranks that share no home folder.
const SECRET: &str = "FP8_JOB_KEY";
/// Tells apart the jobs that have one secret.
const JOB_ID: &str = "FP8_JOB_ID";
/// The user's own secret, within their home folder.
const FILE: &str = ".config/fp8/job-key";

pub(super) type Signature = [u8; 32];

pub(super) struct JobKey(Hmac<Sha256>);

impl JobKey {
    pub fn new(secret: &[u8], job: &[u8]) -> Self {
        let keyed = |key: &[u8]| Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
        Self(keyed(&keyed(secret).chain_update(job).finalize().into_bytes()))
    }

    /// That of this process's job.
    pub fn find() -> Result<Self> {
        let given = env::var_os(SECRET).filter(|secret| !secret.is_empty());
        let of_user = || private_secret(&env::home_dir().ok_or(io::ErrorKind::NotFound)?.join(FILE));
        let secret = given.map_or_else(of_user, |secret| Ok(secret.into_encoded_bytes())).map_err(|cause| {
            Error::unavailable(format!("~/{FILE} cannot be used: {cause}; set {SECRET} to one secret on all ranks"))
        })?;
        Ok(Self::new(&secret, env::var_os(JOB_ID).unwrap_or_default().as_encoded_bytes()))
    }

    pub fn sign(&self, message: &[&[u8]]) -> Signature {
        self.0.clone().chain_update(message.concat()).finalize().into_bytes().into()
    }

    pub fn verifies(&self, message: &[&[u8]], signature: &Signature) -> bool {
        self.0.clone().chain_update(message.concat()).verify_slice(signature).is_ok()
    }

    /// What to do about ranks whose keys differ.
    pub fn remedy() -> String {
        format!("machines that do not share ~/{FILE} need one secret in {SECRET}")
    }
}

pub(super) fn random_bytes() -> io::Result<[u8; 32]> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes)?;
    Ok(bytes)
}

/// The contents of a file that only its owner can read. The first rank to find it missing makes it.
fn private_secret(path: &Path) -> io::Result<Vec<u8>> {
    if let Some(folder) = path.parent().filter(|_| !path.exists()) {
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&random_bytes()?)?;
        file.as_file().sync_all()?;
        match file.persist_noclobber(path) {
            Err(failure) if failure.error.kind() != io::ErrorKind::AlreadyExists => return Err(failure.error),
            _ => {}
        }
    }
    Some(fs::read(path)?).filter(|secret| !secret.is_empty()).ok_or_else(|| io::Error::other("it is empty"))
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::fs::PermissionsExt;
    use std::thread;

    use super::*;

    #[test]
    fn ranks_that_start_at_once_get_one_secret_that_no_other_user_can_read() {
        let homes = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let [path, elsewhere] = homes.each_ref().map(|home| home.path().join(FILE));
        let secrets = thread::scope(|scope| {
            [(); 8].map(|()| scope.spawn(|| private_secret(&path).unwrap())).map(|rank| rank.join().unwrap())
        });
        assert!(secrets.iter().all(|secret| *secret == secrets[0]));
        assert_ne!(private_secret(&elsewhere).unwrap(), secrets[0]);
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o077, 0);
    }
}
