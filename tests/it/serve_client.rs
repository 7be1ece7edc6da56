//! Starts the daemon, and talks to it over plain sockets so that a test can say anything and hang up.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::Home;

pub const CHAT: &str = "/v1/chat/completions";
pub const PATIENCE: Duration = Duration::from_secs(120);

pub struct Daemon {
    child: Child,
    pub address: String,
    stderr: Receiver<String>,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    /// In lower case.
    pub head: String,
    pub body: String,
}

/// `serve` on a free port. It does not warm up unless `flags` say so.
pub fn command(home: &Home, flags: &str) -> Command {
    let mut command = home.command(&format!("serve {flags}"));
    command.env("SHORTLIST_LISTEN", "127.0.0.1:0").env("SHORTLIST_WARM_UP", "false");
    command
}

impl Daemon {
    pub fn start(home: &Home, flags: &str) -> Self {
        Self::spawn(&mut command(home, flags))
    }

    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let (pipe, (lines, stderr)) = (BufReader::new(child.stderr.take().unwrap()), mpsc::channel());
        thread::spawn(move || pipe.lines().map_while(Result::ok).try_for_each(|line| lines.send(line)));
        let mut daemon = Self { child, address: String::new(), stderr };
        daemon.address = daemon.says("listening on ").replace("listening on http://", "");
        daemon
    }

    /// Waits for a line of stderr that holds `text`.
    #[track_caller]
    pub fn says(&self, text: &str) -> String {
        let mut passed = Vec::new();
        while let Ok(line) = self.stderr.recv_timeout(PATIENCE) {
            if line.contains(text) {
                return line;
            }
            passed.push(line);
        }
        panic!("the daemon never said {text:?}, only {passed:?}");
    }

    /// Sends a request, with `Host` unless `headers` has it. HTTP/1.0 keeps the reply unchunked.
    pub fn send(&self, method_and_path: &str, headers: &[&str], body: &str) -> TcpStream {
        let own = [format!("Host: {}", self.address), format!("Content-Length: {}", body.len())];
        let given = |line: &&String| headers.iter().any(|header| header.get(..5) == line.get(..5));
        let lines = own.iter().filter(|line| !given(line)).map(String::as_str).chain(headers.iter().copied());
        let head = lines.collect::<Vec<_>>().join("\r\n");
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(format!("{method_and_path} HTTP/1.0\r\n{head}\r\n\r\n{body}").as_bytes()).unwrap();
        stream
    }

    pub fn get(&self, path: &str, headers: &[&str]) -> Reply {
        Reply::read(self.send(&format!("GET {path}"), headers, ""))
    }

    pub fn post(&self, path: &str, body: impl ToString) -> Reply {
        Reply::read(self.send(&format!("POST {path}"), &[], &body.to_string()))
    }

    pub fn health(&self) -> Value {
        self.get("/health", &[]).json()
    }

    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        let text = self.get("/metrics", &[]).body;
        let value = text.lines().find_map(|line| line.strip_prefix(&format!("shortlist_{series} ")));
        value.unwrap_or_else(|| panic!("no {series} in {text}")).parse().unwrap()
    }

    pub fn signal(&self, signal: libc::c_int) {
        // SAFETY: the child has not been waited for, so its id is still its own.
        assert_eq!(unsafe { libc::kill(self.child.id() as libc::pid_t, signal) }, 0);
    }

    pub fn exits_cleanly(mut self) -> bool {
        self.child.wait().unwrap().success()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

impl Reply {
    pub fn read(mut stream: TcpStream) -> Self {
        let mut text = String::new();
        stream.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap_or_else(|| panic!("no reply: {text:?}"));
        Self { status: head[9..12].parse().unwrap(), head: head.to_lowercase(), body: body.into() }
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{self:?}");
        serde_json::from_str(&self.body).unwrap()
    }

    #[track_caller]
    pub fn assert_refused(&self, status: u16, cause: &str) {
        assert!(self.status == status && self.body.contains(cause), "{self:?}");
    }
}

pub fn said(text: &str) -> Value {
    json!({"messages": [{"role": "user", "content": text}], "max_tokens": 30})
}

/// `request` with further fields.
pub fn with(mut request: Value, fields: Value) -> Value {
    request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    request
}

#[track_caller]
pub fn eventually(holds: impl Fn() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "it never came to hold");
        thread::sleep(Duration::from_millis(20));
    }
}

/// A file in the folder where commands run.
pub fn path(home: &Home, name: &str) -> PathBuf {
    home.command("").get_current_dir().unwrap().join(name)
}
