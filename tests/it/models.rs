//! `shortlist models` against a hub on the loopback interface that can misbehave.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use tempfile::TempDir;

const REVISION: &str = "0123456789abcdef0123456789abcdef01234567";
const WEIGHTS: &[u8] = b"GGUF followed by what stands in for the weights";

/// How the hub answers one request.
enum Reply {
    Sound,
    /// Sends the whole file, whatever range was asked for.
    Whole,
    /// Hangs up after this many bytes.
    Cut(usize),
    /// Sends this many bytes, and the rest once the channel is closed.
    Held(usize, Receiver<()>),
    Damaged,
    Status(u16),
    /// Answers 429 with this header.
    Limited(&'static str),
}

/// A user with empty caches and the manifest `tiny.toml`, and a hub that gives `replies` and then goes away.
struct Scene {
    home: TempDir,
    endpoint: String,
    requests: Receiver<String>,
}

impl Scene {
    fn new(replies: impl IntoIterator<Item = Reply>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}/", listener.local_addr().unwrap());
        let (seen, requests) = mpsc::channel();
        let mut replies = Vec::from_iter(replies).into_iter();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let Some(reply) = replies.next() else { continue };
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let request = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
                let _ = seen.send(request.clone());
                thread::spawn(move || answer(stream, &request, reply));
            }
        });
        let scene = Self { home: TempDir::new().unwrap(), endpoint, requests };
        scene.write_manifest(WEIGHTS.len() as u64);
        scene
    }

    fn write_manifest(&self, size: u64) {
        let sha256 = crate::support::sha256(WEIGHTS);
        let manifest = format!(
            "version = 1\nname = 'tiny'\ndescription = ''\nlicense = 'MIT'\nrepository = 'acme/tiny'\n\
             revision = '{REVISION}'\nmemory_mb = 1\nllm.budget = 100\n\
             files.'tiny.gguf' = {{ size = {size}, sha256 = '{sha256}' }}"
        );
        fs::write(self.home.path().join("tiny.toml"), manifest).unwrap();
    }

    fn models(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_shortlist"));
        command.arg("models").args(arguments).current_dir(&self.home);
        command.env_clear().env("HOME", self.home.path()).env("HF_ENDPOINT", &self.endpoint);
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn pull(&self) -> Command {
        self.models(&["pull", "tiny.toml"])
    }

    fn pulled_path(&self) -> String {
        succeeds(&mut self.models(&["path", "tiny.toml"])).trim_end().to_owned()
    }

    fn assert_pulled(&self) {
        assert_eq!(fs::read(self.pulled_path()).unwrap(), WEIGHTS);
    }

    fn assert_not_pulled(&self) {
        fails(&mut self.models(&["path", "tiny.toml"]), "run `shortlist models pull tiny.toml`");
    }

    /// Where each request so far asked to start.
    fn starts(&self) -> Vec<usize> {
        self.requests.try_iter().map(|request| range_start(&request)).collect()
    }
}

fn range_start(request: &str) -> usize {
    request.split_once("range: bytes=").unwrap().1.split_once('-').unwrap().0.parse().unwrap()
}

fn answer(mut stream: TcpStream, request: &str, reply: Reply) -> std::io::Result<()> {
    let rest = &WEIGHTS[range_start(request)..];
    let (status, body) = match reply {
        Reply::Whole => (200, WEIGHTS.to_vec()),
        Reply::Damaged => (206, vec![b'x'; rest.len()]),
        Reply::Status(status) => (status, b"no".to_vec()),
        Reply::Limited(_) => (429, Vec::new()),
        _ => (206, rest.to_vec()),
    };
    let header = if let Reply::Limited(header) = reply { header } else { "server: test" };
    write!(
        stream,
        "HTTP/1.1 {status} X\r\n{header}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n",
        body.len()
    )?;
    match reply {
        Reply::Cut(bytes) => stream.write_all(&body[..bytes]),
        Reply::Held(bytes, release) => {
            stream.write_all(&body[..bytes])?;
            let _ = release.recv();
            stream.write_all(&body[bytes..])
        }
        _ => stream.write_all(&body),
    }
}

#[track_caller]
fn succeeds(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

#[track_caller]
fn fails(command: &mut Command, expected: &str) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&stderr);
    assert!(stderr.contains(expected), "{stderr}");
    assert_eq!((status.code(), stdout), (Some(1), Vec::new()), "{stderr}");
}

#[test]
fn a_pull_asks_for_the_pinned_revision_with_the_token_and_then_works_offline() {
    let scene = Scene::new([Reply::Sound]);
    fails(scene.pull().env("HF_HUB_OFFLINE", "1"), "HF_HUB_OFFLINE is set");
    succeeds(scene.pull().env("HF_TOKEN", "hf_example"));
    let request = scene.requests.recv().unwrap();
    assert!(request.starts_with(&format!("GET /acme/tiny/resolve/{REVISION}/tiny.gguf ")), "{request}");
    assert!(request.contains("authorization: Bearer hf_example"), "{request}");
    succeeds(&mut scene.pull());
    succeeds(scene.pull().env("HF_HUB_OFFLINE", "1"));
    scene.assert_pulled();
}

#[test]
fn a_pull_succeeds_though_its_log_cannot_be_written() {
    let scene = Scene::new([Reply::Sound]);
    succeeds(scene.pull().stderr(fs::File::options().write(true).open("/dev/full").unwrap()));
    scene.assert_pulled();
}

#[test]
fn files_lie_where_other_hub_clients_keep_them() {
    let scene = Scene::new([Reply::Sound]);
    let home = scene.home.path().join("elsewhere");
    succeeds(scene.pull().env("HF_HOME", &home));
    assert!(home.join(format!("hub/models--acme--tiny/snapshots/{REVISION}/tiny.gguf")).exists());
    scene.assert_not_pulled();
}

#[test]
fn a_dropped_connection_or_a_busy_hub_is_tried_again_from_where_it_stopped() {
    let scene = Scene::new([Reply::Cut(10), Reply::Status(503), Reply::Cut(5), Reply::Sound]);
    succeeds(&mut scene.pull());
    assert_eq!(scene.starts(), [0, 10, 10, 15]);
    scene.assert_pulled();
}

#[test]
fn a_rate_limit_is_waited_out_or_named() {
    let scene = Scene::new([Reply::Limited("ratelimit: \"resolvers\";r=0;t=1"), Reply::Sound]);
    let stderr = String::from_utf8(scene.pull().output().unwrap().stderr).unwrap();
    assert!(stderr.contains("waiting 1 s"), "{stderr}");
    scene.assert_pulled();
    fails(
        &mut Scene::new([Reply::Limited("retry-after: 3600")]).pull(),
        "Try again in 3600 s, or set HF_TOKEN",
    );
    fails(&mut Scene::new([429; 3].map(Reply::Status)).pull(), "rate limit is reached");
}

#[test]
fn a_hub_that_ignores_ranges_still_gives_a_sound_file() {
    let scene = Scene::new([Reply::Cut(10), Reply::Whole]);
    succeeds(&mut scene.pull());
    scene.assert_pulled();
}

#[test]
fn a_killed_pull_is_resumed_by_the_next() {
    let (_hold, release) = mpsc::channel();
    let scene = Scene::new([Reply::Cut(10), Reply::Held(0, release), Reply::Sound]);
    let mut first = scene.pull().spawn().unwrap();
    scene.requests.iter().nth(1).unwrap();
    first.kill().unwrap();
    first.wait().unwrap();
    scene.assert_not_pulled();
    succeeds(&mut scene.pull());
    assert_eq!(scene.starts(), [10]);
    scene.assert_pulled();
}

#[test]
fn a_second_pull_waits_for_the_first_and_downloads_nothing() {
    let (hold, release) = mpsc::channel();
    let scene = Scene::new([Reply::Held(10, release)]);
    let mut first = scene.pull().spawn().unwrap();
    scene.requests.recv().unwrap();
    let mut second = scene.pull().spawn().unwrap();
    let mut said = BufReader::new(second.stderr.take().unwrap()).lines();
    assert!(said.next().unwrap().unwrap().starts_with("Waiting for another pull"));
    drop(hold);
    assert!(first.wait().unwrap().success() && second.wait().unwrap().success());
    scene.assert_pulled();
}

#[test]
fn a_wrong_checksum_is_refused_and_not_kept() {
    let scene = Scene::new([Reply::Damaged, Reply::Sound]);
    fails(&mut scene.pull(), "not the pinned");
    scene.assert_not_pulled();
    succeeds(&mut scene.pull());
    assert_eq!(scene.starts(), [0, 0]);
}

#[test]
fn a_file_damaged_on_disk_is_fetched_again() {
    let scene = Scene::new([Reply::Sound, Reply::Sound]);
    succeeds(&mut scene.pull());
    fs::write(scene.pulled_path(), "GGUF").unwrap();
    scene.assert_not_pulled();
    succeeds(&mut scene.pull());
    scene.assert_pulled();
}

#[test]
fn a_silent_hub_times_out() {
    let (_holds, replies): (Vec<_>, Vec<_>) =
        (0..3).map(|_| mpsc::channel()).map(|(hold, release)| (hold, Reply::Held(0, release))).unzip();
    fails(Scene::new(replies).pull().env("HF_HUB_DOWNLOAD_TIMEOUT", "1"), "it sent nothing for 1s");
}

#[test]
fn a_hub_that_is_gone_or_refuses_is_an_error_with_advice() {
    fails(&mut Scene::new([]).models(&["pull", "granite-4.0-350m"]), "the hub is out of reach");
    fails(&mut Scene::new([Reply::Status(401)]).pull(), "check HF_TOKEN");
    fails(&mut Scene::new([Reply::Status(404)]).pull(), "404 Not Found");
    fails(Scene::new([]).pull().env("HF_ENDPOINT", "no address"), "HF_ENDPOINT must be an address");
}

#[test]
fn a_model_larger_than_the_disk_is_refused_before_any_download() {
    let scene = Scene::new([Reply::Sound]);
    scene.write_manifest(1 << 62);
    fails(&mut scene.pull(), "the disk is too full");
    assert!(scene.starts().is_empty());
}

#[test]
fn any_gguf_file_is_a_model_and_nothing_else_is() {
    let scene = Scene::new([]);
    fs::write(scene.home.path().join("my model.bin"), WEIGHTS).unwrap();
    fs::write(scene.home.path().join("page.gguf"), "<html>").unwrap();
    let path = succeeds(&mut scene.models(&["path", "my model.bin"]));
    assert_eq!(Path::new(path.trim_end()), scene.home.path().canonicalize().unwrap().join("my model.bin"));
    fails(&mut scene.models(&["path", "page.gguf"]), "page.gguf is not a GGUF file");
    fails(&mut scene.models(&["pull", "granit"]), "one of granite-4.0-350m, ");
}

#[test]
fn the_list_tells_pulled_models_from_the_rest() {
    let row =
        |list: String| list.lines().nth(1).unwrap().split_whitespace().take(4).collect::<Vec<_>>().join(" ");
    let empty = succeeds(&mut Scene::new([]).models(&["list", "all-minilm-l6-v2"]));
    assert_eq!(row(empty), "* all-MiniLM-L6-v2 embedder no");
    let real = |verb| {
        succeeds(Command::new(env!("CARGO_BIN_EXE_shortlist")).args(["models", verb, "all-MiniLM-L6-v2"]))
    };
    real("pull");
    assert_eq!(row(real("list")), "* all-MiniLM-L6-v2 embedder yes");
}

#[test]
fn counting_tokens_on_a_new_machine_needs_no_weights() {
    let (home, new_machine) = (crate::support::Home::new(), TempDir::new().unwrap());
    let embedder = succeeds(&mut home.command("models path all-MiniLM-L6-v2"));
    let hub = Path::new(embedder.trim_end()).ancestors().nth(4).unwrap();
    let manifest: toml::Table = include_str!("../../models/granite-4.0-350m.toml").parse().unwrap();
    let granite =
        format!("models--ibm-granite--granite-4.0-350m/snapshots/{}", manifest["revision"].as_str().unwrap());
    let small_files =
        manifest["files"].as_table().unwrap().keys().filter(|file| *file != "model.safetensors");
    let embedder = "models--sentence-transformers--all-MiniLM-L6-v2".to_owned();
    for present in small_files.map(|file| format!("{granite}/{file}")).chain([embedder]) {
        let link = new_machine.path().join("hub").join(&present);
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(hub.join(&present), link).unwrap();
    }
    let check = || home.command("check --json --tools tools.json --model granite-4.0-350m");
    let mut offline = check();
    offline.env("XDG_CACHE_HOME", new_machine.path()).env("HF_HUB_CACHE", new_machine.path().join("hub"));
    assert_eq!(succeeds(offline.env("HF_HUB_OFFLINE", "1")), succeeds(&mut check()));
}
