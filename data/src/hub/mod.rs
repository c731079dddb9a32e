//! Downloads from the Hugging Face hub into the cache that its own clients use.
//!
//! ```text
//! models--OWNER--NAME/refs/main               the commit that `main` last named
//!                     blobs/ETAG              the contents of a file
//!                     snapshots/COMMIT/FILE   a link to its blob
//! ```

mod download;

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};

use self::download::Download;
use crate::error::{Error, Result, refuse};
use crate::files::is_plain_name;
use crate::progress::Progress;

const PATIENCE: Duration = Duration::from_secs(120);
const MAX_REDIRECTS: usize = 5;

/// One commit of a model on the hub, of which the files asked for so far lie in [`Snapshot::folder`].
pub struct Snapshot {
    repository: Repository,
    commit: String,
    online: bool,
}

struct Repository {
    name: String,
    endpoint: String,
    token: Option<String>,
    cache: PathBuf,
    agent: Agent,
}

/// What the hub says of a file before sending it.
struct RemoteFile {
    commit: String,
    etag: String,
    size: Option<u64>,
}

/// Whether `name` is one for the hub, and not a path, whole or mistyped, that is no business of the hub's.
pub fn means_hub(name: &str) -> bool {
    is_name(name) && !name.ends_with(".json") && !Path::new(name).parent().is_some_and(Path::exists)
}

/// Whether `name` has the form `owner/model`.
fn is_name(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split_once('/').is_some_and(|(owner, model)| is_part(owner) && is_part(model))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// A folder from the environment. As in Hugging Face's clients, `~` is the home folder even where no shell has said so.
fn folder_variable(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    let at_home = path.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    Some(at_home.unwrap_or(path))
}

impl Snapshot {
    /// The newest commit of `name`, which must hold `file`. Without the hub, the commit that is in the cache.
    pub fn open(name: &str, file: &str, progress: &mut dyn Progress) -> Result<Self> {
        let repository = Repository::new(name)?;
        let offline =
            variable("HF_HUB_OFFLINE").is_some_and(|on| ["1", "ON", "YES", "TRUE"].contains(&&*on.to_uppercase()));
        let found = if offline {
            Err(Error::Input(format!(
                "{name} is no file or folder, and is not in the cache; unset HF_HUB_OFFLINE to download it"
            )))
        } else {
            repository.describe("main", file)
        };
        let reference = repository.cache.join("refs/main");
        match found {
            Ok(Some(remote)) => {
                let snapshot = Self { repository, commit: remote.commit, online: true };
                snapshot.require(file, progress)?;
                write_whole(&reference, &snapshot.commit).map_err(|cause| Error::writing(&reference, cause))?;
                Ok(snapshot)
            }
            Ok(None) => refuse!("{name} is no file or folder, nor a model with a {file} on the hub; check the name"),
            Err(error) => {
                let commit = fs::read_to_string(reference).unwrap_or_default().trim().to_owned();
                let snapshot = Self { repository, commit, online: false };
                if !is_plain_name(&snapshot.commit) || !snapshot.folder().join(file).exists() {
                    return Err(error);
                }
                if !offline {
                    progress.note(&format!("the hub did not serve {name}, so its cached copy is used"));
                }
                Ok(snapshot)
            }
        }
    }

    /// Where its files are.
    pub fn folder(&self) -> PathBuf {
        self.repository.cache.join("snapshots").join(&self.commit)
    }

    /// Brings `file` into the folder, and says whether the model has one.
    pub fn fetch(&self, file: &str, progress: &mut dyn Progress) -> Result<bool> {
        let path = self.folder().join(file);
        if path.exists() || !self.online {
            return Ok(path.exists());
        }
        let Some(remote) = self.repository.describe(&self.commit, file)? else {
            return Ok(false);
        };
        let blob = self.repository.cache.join("blobs").join(&remote.etag);
        if !blob.exists() {
            self.repository.download(file, &remote, &blob, progress)?;
        }
        fs::create_dir_all(self.folder())
            .and_then(|()| link(&blob, &path))
            .map_err(|cause| Error::writing(&path, cause))?;
        Ok(true)
    }

    /// Brings a file that the model must have.
    pub fn require(&self, file: &str, progress: &mut dyn Progress) -> Result<()> {
        if self.fetch(file, progress)? { Ok(()) } else { Err(self.lacks(file)) }
    }

    /// The error for a file that it does not have.
    pub fn lacks(&self, file: &str) -> Error {
        let name = &self.repository.name;
        Error::Input(match self.online {
            true => format!("{name} has no {file} on the hub; choose a model that is published as safetensors"),
            false => format!("the cached copy of {name} has no {file}; run once with access to the hub"),
        })
    }
}

impl Repository {
    fn new(name: &str) -> Result<Self> {
        let caches = folder_variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let home = folder_variable("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let Some(cache) = folder_variable("HF_HUB_CACHE").or_else(|| Some(home.as_ref()?.join("hub"))) else {
            refuse!("there is no home folder to download {name} into; set HF_HOME");
        };
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(home?.join("token")).ok());
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        let agent = Agent::config_builder()
            .user_agent(concat!("fp8/", env!("CARGO_PKG_VERSION")))
            // The system's certificates, since bundled ones fail behind a company's proxy.
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(Duration::from_secs(15)))
            .timeout_per_read(Some(PATIENCE))
            .build()
            .into();
        Ok(Self {
            name: name.to_owned(),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            cache: cache.join(format!("models--{}", name.replace('/', "--"))),
            agent,
        })
    }

    fn url(&self, revision: &str, file: &str) -> String {
        format!("{}/{}/resolve/{revision}/{file}", self.endpoint, self.name)
    }

    /// Sends a request. `None` is the hub's answer that there is no such file.
    fn send(&self, mut request: RequestBuilder<ureq::typestate::WithoutBody>) -> Result<Option<Response<Body>>> {
        let Self { name, endpoint, .. } = self;
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        // Uncompressed, so that the length which the hub states is that of the file.
        let response = request.header("Accept-Encoding", "identity").call().map_err(|cause| {
            Error::Run(format!(
                "cannot reach {endpoint} for {name}: {cause}; check the network, or name a local folder"
            ))
        })?;
        match response.status() {
            StatusCode::NOT_FOUND => Ok(None),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => refuse!(
                "{name} is no file or folder, and the hub denies access to it; check the name, and for a private or \
                 gated model set HF_TOKEN"
            ),
            status if status.is_success() || status.is_redirection() => Ok(Some(response)),
            status => Err(Error::Run(format!("{endpoint} answered {status} for {name}; try again later"))),
        }
    }

    fn describe(&self, revision: &str, file: &str) -> Result<Option<RemoteFile>> {
        let mut url = self.url(revision, file);
        for _ in 0..MAX_REDIRECTS {
            // The hub describes a large file in its redirect to the storage, so that redirect is not followed.
            let Some(response) = self.send(self.agent.head(&url).config().max_redirects(0).build())? else {
                return Ok(None);
            };
            let header = |name: &str| response.headers().get(name)?.to_str().ok();
            let redirected = response.status().is_redirection();
            if let Some(path) = header("location").filter(|location| redirected && location.starts_with('/')) {
                let origin: Vec<_> = self.endpoint.split('/').take(3).collect();
                url = origin.join("/") + path;
                continue;
            }
            let etag =
                header("x-linked-etag").or(header("etag")).map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
            let size = header("x-linked-size").or(header("content-length").filter(|_| !redirected));
            let size = size.and_then(|size| size.parse().ok());
            // Both become file names.
            match (header("x-repo-commit"), etag) {
                (Some(commit), Some(etag)) if is_plain_name(commit) && is_plain_name(etag) => {
                    return Ok(Some(RemoteFile { commit: commit.to_owned(), etag: etag.to_owned(), size }));
                }
                _ => break,
            }
        }
        Err(Error::Run(format!("{url} does not answer as a model hub does; check HF_ENDPOINT and any proxy")))
    }

    /// Asks for the rest for as long as each answer brings more.
    fn download(&self, file: &str, remote: &RemoteFile, blob: &Path, progress: &mut dyn Progress) -> Result<()> {
        let failed = |cause| Error::Run(format!("downloading {file} of {} failed: {cause}; try again", self.name));
        let waiting = || progress.note(&format!("another process is downloading {file}, and this one waits for it"));
        let Some(mut download) = Download::open(blob, remote.size, waiting).map_err(failed)? else {
            return Ok(());
        };
        while !download.is_whole() {
            let (before, mut request) = (download.len(), self.agent.get(self.url(&remote.commit, file)));
            if before > 0 {
                request = request.header("Range", format!("bytes={before}-"));
            }
            let response = self.send(request)?.filter(|response| response.status().is_success());
            let response = response.ok_or_else(|| failed(io::ErrorKind::NotFound.into()))?;
            let start = if response.status() == StatusCode::PARTIAL_CONTENT { before } else { 0 };
            let report = |done, size| progress.transfer(&format!("downloading {file}"), done, size);
            match download.receive(start, response.into_body().into_reader(), report) {
                Ok(()) => break,
                Err(_) if download.len() > before => {}
                Err(cause) => return Err(failed(cause)),
            }
        }
        download.finish().map_err(failed)
    }
}

/// Writes a file so that others who share the cache see all of it or nothing.
fn write_whole(path: &Path, contents: &str) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    let mut partial =
        tempfile::Builder::new().suffix(".incomplete").make_in(folder, |path| fs::File::create_new(path))?;
    partial.write_all(contents.as_bytes())?;
    partial.persist(path)?;
    Ok(())
}

fn link(blob: &Path, path: &Path) -> io::Result<()> {
    #[cfg(unix)]
    let linked = std::os::unix::fs::symlink(Path::new("../../blobs").join(blob.file_name().unwrap_or_default()), path);
    #[cfg(not(unix))]
    let linked = fs::hard_link(blob, path);
    // Another process may have made the same link meanwhile.
    if path.exists() { Ok(()) } else { linked }
}
