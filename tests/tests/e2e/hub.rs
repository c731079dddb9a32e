//! The hub client, against a mock of the hub on loopback.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use fp8_tests::{Fp8, Sandbox};
use safetensors::SafeTensors;
use serde_json::{Map, json};
use sha2::{Digest, Sha256};

use crate::text::write_tokenizer;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const BLOBS: &str = "hf/hub/models--acme--small/blobs";
const EVAL: &str = "eval --data tokens.npy --seq-len 48 --model";

#[derive(Default)]
struct State {
    /// The files of `acme/small`, which was once called `acme/old`.
    files: HashMap<String, Vec<u8>>,
    token: Option<&'static str>,
    /// The bytes of weights after which each of the next answers breaks off, the last first.
    cuts: Vec<usize>,
    ignores_ranges: bool,
    /// The bytes of weights that have been sent.
    traffic: usize,
    is_down: bool,
    /// The files whose contents were asked for.
    sent: Vec<String>,
}

struct Hub {
    endpoint: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    /// Serves the sandbox's `llama` folder.
    fn start(sandbox: &Sandbox) -> Self {
        let files =
            sandbox.list("llama").into_iter().map(|name| (name.clone(), sandbox.read(&format!("llama/{name}"))));
        let state = Arc::new(Mutex::new(State { files: files.collect(), ..State::default() }));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), state: state.clone() };
        let endpoint = hub.endpoint.clone();
        thread::spawn(move || listener.incoming().flatten().for_each(|client| serve(client, &endpoint, &state)));
        hub
    }

    fn fp8(&self, sandbox: &Sandbox, line: &str) -> Fp8 {
        let command = sandbox.fp8(line).env("HF_ENDPOINT", &self.endpoint).env("HF_HUB_OFFLINE", "0");
        command.env("NO_PROXY", "127.0.0.1").env("no_proxy", "127.0.0.1")
    }

    fn with<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        change(&mut self.state.lock().unwrap())
    }
}

fn serve(mut client: TcpStream, endpoint: &str, state: &Mutex<State>) {
    let request: Vec<_> =
        BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let [method, path, _] = request[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{request:?}") };
    let mut state = state.lock().unwrap();
    let denied =
        state.token.is_some_and(|token| !request.iter().any(|line| line.ends_with(&format!("Bearer {token}"))));
    let name = path.rsplit('/').next().unwrap();
    let file = state.files.get(name).cloned();
    let start: Option<usize> = request
        .iter()
        .find_map(|line| line.to_lowercase().strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok());
    let (status, headers, mut body) = match file {
        _ if state.is_down => (503, String::new(), Vec::new()),
        _ if denied => (401, String::new(), Vec::new()),
        _ if path.starts_with("/acme/old/") => {
            (307, format!("Location: {}\r\n", path.replace("old", "small")), Vec::new())
        }
        Some(body) if path.starts_with("/storage/") => match start.filter(|_| !state.ignores_ranges) {
            Some(start) => (206, String::new(), body[start..].to_vec()),
            None => (200, "ETag: \"of-the-storage\"\r\n".into(), body),
        },
        Some(body) if path.starts_with("/acme/small/resolve/") && name.ends_with(".safetensors") => {
            let linked = format!("X-Linked-Etag: \"{}\"\r\nX-Linked-Size: {}\r\n", tag(name, &body), body.len());
            (302, format!("{linked}X-Repo-Commit: {COMMIT}\r\nLocation: {endpoint}/storage/{name}\r\n"), Vec::new())
        }
        Some(body) if path.starts_with("/acme/small/resolve/") => {
            (200, format!("ETag: W/\"{}\"\r\nX-Repo-Commit: {COMMIT}\r\n", tag(name, &body)), body)
        }
        _ => (404, String::new(), Vec::new()),
    };
    let head = format!("HTTP/1.1 {status} X\r\n{headers}Content-Length: {}\r\nConnection: close\r\n\r\n", body.len());
    if method == "HEAD" {
        body.clear();
    } else if status == 200 {
        state.sent.push(name.into());
    }
    if path.starts_with("/storage/") {
        body.truncate(state.cuts.pop().unwrap_or(usize::MAX));
        state.traffic += body.len();
    }
    let _ = client.write_all(&[head.as_bytes(), &body].concat());
}

fn tag(name: &str, contents: &[u8]) -> String {
    if name.ends_with(".safetensors") { format!("{:x}", Sha256::digest(contents)) } else { format!("tag-{name}") }
}

/// Splits the sandbox's `llama` into two shards and an index.
fn shard(sandbox: &Sandbox) {
    let file = sandbox.read("llama/model.safetensors");
    std::fs::remove_file(sandbox.path("llama/model.safetensors")).unwrap();
    let mut map = Map::new();
    for (number, tensors) in SafeTensors::deserialize(&file).unwrap().tensors().chunks(11).enumerate() {
        let name = format!("model-{number}.safetensors");
        map.extend(tensors.iter().map(|(tensor, _)| (tensor.clone(), name.clone().into())));
        sandbox.write(&format!("llama/{name}"), safetensors::serialize(tensors.to_vec(), None).unwrap());
    }
    sandbox.write("llama/model.safetensors.index.json", json!({"weight_map": map}).to_string());
}

#[test]
fn a_sharded_model_is_downloaded_once_into_the_hubs_own_layout() {
    let sandbox = Sandbox::default();
    let expected = sandbox.fp8(&format!("{EVAL} llama")).result();
    shard(&sandbox);
    write_tokenizer(&sandbox, "llama");
    let hub = Hub::start(&sandbox);
    for _ in 0..2 {
        assert_eq!(hub.fp8(&sandbox, &format!("{EVAL} acme/small")).result(), expected);
    }
    assert_eq!(hub.with(|state| state.sent.len()), 6);
    let cache = "hf/hub/models--acme--small";
    assert_eq!(sandbox.read(&format!("{cache}/refs/main")), COMMIT.as_bytes());
    assert_eq!(sandbox.list(&format!("{cache}/snapshots/{COMMIT}")), sandbox.list("llama"));
    let mut tags: Vec<_> = hub.with(|state| state.files.iter().map(|(name, file)| tag(name, file)).collect());
    tags.sort();
    assert_eq!(sandbox.list(BLOBS), tags);

    assert_eq!(hub.fp8(&sandbox, &format!("{EVAL} acme/old")).result(), expected, "a renamed model is followed");
    hub.with(|state| state.is_down = true);
    assert!(hub.fp8(&sandbox, &format!("{EVAL} acme/small")).exits(0).stderr.contains("cached copy"));
    assert_eq!(hub.fp8(&sandbox, &format!("{EVAL} acme/small")).env("HF_HUB_OFFLINE", "1").result(), expected);
    let at_home = hub.fp8(&sandbox, &format!("{EVAL} acme/small")).env("HOME", sandbox.path("")).env("HF_HOME", "~/hf");
    assert_eq!(at_home.result(), expected);
}

#[test]
fn weights_are_fetched_neither_for_a_tokenizer_nor_for_a_model_that_we_refuse() {
    let sandbox = Sandbox::default();
    write_tokenizer(&sandbox, "llama");
    sandbox.write("llama/config.json", r#"{"model_type": "gpt2"}"#);
    let hub = Hub::start(&sandbox);
    hub.fp8(&sandbox, &format!("{EVAL} llama/../llama/absent")).is_refused(&["no model"]);
    hub.fp8(&sandbox, "eval --model tiny --tokenizer acme/small --data tokens.npy --seq-len 500").exits(0);
    hub.fp8(&sandbox, &format!("{EVAL} acme/small")).is_refused(&["gpt2"]);
    assert_eq!(hub.with(|state| state.sent.clone()), ["tokenizer.json", "tokenizer_config.json", "config.json"]);
}

#[test]
fn a_download_that_breaks_off_goes_on_and_never_joins_damaged_pieces() {
    for (is_damaged, ignores_ranges) in [(false, false), (true, false), (true, true)] {
        let sandbox = Sandbox::default();
        let (hub, weights) = (Hub::start(&sandbox), sandbox.read("llama/model.safetensors"));
        let (eval, name) = (|| hub.fp8(&sandbox, &format!("{EVAL} acme/small")), tag("model.safetensors", &weights));
        hub.with(|state| state.cuts = vec![0, 500, 1000]);
        eval().fails(1, &["model.safetensors", "try again"]);
        let partial = format!("{BLOBS}/{name}.fp8-partial");
        assert_eq!(sandbox.read(&partial), weights[..1500]);

        hub.with(|state| state.ignores_ranges = ignores_ranges);
        if is_damaged {
            sandbox.write(&partial, [0; 1500]);
        }
        if is_damaged && !ignores_ranges {
            eval().fails(1, &["model.safetensors", "damaged", "try again"]);
        }
        eval().exits(0);
        assert_eq!(sandbox.list(BLOBS), [&name, "tag-config.json"]);
        assert!(sandbox.read(&format!("{BLOBS}/{name}")) == weights);
        assert_eq!(hub.with(|state| state.traffic) == weights.len(), !is_damaged);
    }
}

#[test]
fn runs_that_share_a_cache_download_the_weights_once() {
    let sandbox = Sandbox::default();
    let hub = Hub::start(&sandbox);
    let runs = [(); 4].map(|()| hub.fp8(&sandbox, &format!("{EVAL} acme/small")).start());
    runs.into_iter().for_each(|run| drop(run.ends(0)));
    assert_eq!(hub.with(|state| state.traffic), sandbox.read("llama/model.safetensors").len());
    assert_eq!(sandbox.list(BLOBS).len(), 2);
}

#[test]
fn a_missing_gated_or_unreachable_model_names_the_remedy() {
    let sandbox = Sandbox::default();
    let hub = Hub::start(&sandbox);
    let eval = |name: &str| hub.fp8(&sandbox, &format!("{EVAL} {name}"));
    eval("acme/absent").is_refused(&["acme/absent", "check the name"]);
    eval("acme/small").env("HF_HUB_OFFLINE", "1").is_refused(&["not in the cache", "HF_HUB_OFFLINE"]);
    hub.with(|state| state.is_down = true);
    eval("acme/small").fails(1, &["503", "try again"]);
    hub.with(|state| (state.is_down, state.token) = (false, Some("made-up")));
    eval("acme/small").is_refused(&["gated", "HF_TOKEN"]);
    eval("acme/small").env("HF_TOKEN", "made-up").exits(0);
}
